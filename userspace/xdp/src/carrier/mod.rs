//! The AF_XDP carrier: the sockets of one device that one worker reads.

mod ethernet;
mod next_hops;
mod resolver;

pub(crate) use ethernet::{MAX_HEADERS, VLAN_TAG};
pub(crate) use next_hops::{NextHopCache, NextHops};
pub(crate) use resolver::Resolver;

use crate::xsk::Xsk;
use minimalt_io::{Batch, Carrier, Ingress, PortCounters, Received, ip_and_udp_headers};
use minimalt_proto::Time;
use minimalt_proto::limits::MAX_PACKET;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use std::io;
use std::os::fd::AsRawFd;

/// Up to here, GSO saves less than the kernel's stack costs.
const SHORT_BATCH_BYTES: usize = 2 * MAX_PACKET;

pub(crate) struct XdpCarrier {
    pub sockets: Vec<Xsk>,
    pub device: u32,
    /// The configured interface, which is the scope of link-local addresses.
    pub interface: u32,
    /// Only the sockets of queues below this number send.
    pub send_queues: u32,
    /// It sends only short batches.
    pub is_mixed: bool,
    pub next_hops: NextHops,
    pub is_generic: bool,
    /// The device has a queue for every worker.
    pub is_spread: bool,
    pub counters: PortCounters,
}

impl XdpCarrier {
    /// Queues the batch if it would take the same way as through the kernel.
    fn try_send(&mut self, now: Time, batch: &Batch) -> Option<()> {
        if self.is_mixed && batch.bytes.len() > SHORT_BATCH_BYTES {
            return None;
        }
        let ingress = batch.ingress.filter(|ingress| ingress.device == self.device)?;
        // The queue that the path arrives on, if this worker reads it.
        let usable = self.sockets.iter_mut().filter(|xsk| xsk.socket.queue < self.send_queues);
        let xsk = usable.min_by_key(|xsk| xsk.socket.queue != u32::from(ingress.queue))?;
        let hop = self.next_hops.get(now, self.device, batch)?;
        let (is_ipv6, mut headers) = (batch.path.remote.is_ipv6(), [0; MAX_HEADERS]);
        let headers = &mut headers[..ethernet::headers_len(is_ipv6)];
        if hop.interface != self.device
            || ip_and_udp_headers(is_ipv6) + batch.segment_len > hop.mtu
            || !xsk.has_room_for(batch.packets().len(), headers.len() + batch.segment_len)
            || (self.is_mixed && (xsk.is_stalled() || (batch.udp_is_busy)()))
        {
            return None;
        }
        for packet in batch.packets() {
            if ethernet::write(headers, packet, &hop, batch).is_some() {
                xsk.send(headers, packet);
                self.counters.sent_xdp += 1;
            } else {
                self.counters.send_errors += 1;
            }
        }
        Some(())
    }
}

impl Carrier for XdpCarrier {
    fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        self.sockets.iter().try_for_each(|xsk| {
            registry.register(&mut SourceFd(&xsk.socket.as_raw_fd()), token, Interest::READABLE)
        })
    }

    fn receive(&mut self, deliver: &mut dyn FnMut(Received)) -> bool {
        let mut more = false;
        for xsk in &mut self.sockets {
            let ingress = Some(Ingress { device: self.device, queue: xsk.socket.queue as u16 });
            more |= xsk.receive(|frame| {
                self.counters.received_xdp += 1;
                match ethernet::read(frame, self.interface) {
                    Some(packet) => {
                        deliver(Received { ingress, is_spread: self.is_spread, ..packet })
                    }
                    None => self.counters.dropped_unreadable += 1,
                }
            });
        }
        more
    }

    fn send(&mut self, now: Time, batch: &Batch) -> bool {
        self.try_send(now, batch).is_some()
    }

    fn flush(&mut self) {
        self.sockets.iter_mut().for_each(Xsk::flush);
    }

    fn is_stalled(&self) -> bool {
        self.sockets.iter().any(Xsk::is_stalled)
    }

    fn can_send(&self) -> bool {
        self.send_queues > 0
    }

    /// Generic XDP runs after GRO, and could not tell small merged datagrams from one.
    fn allows_gro(&self) -> bool {
        !self.is_generic
    }

    fn counters(&self) -> PortCounters {
        self.counters
    }
}
