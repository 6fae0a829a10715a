//! Packets are built into a batch for one path, which leaves by AF_XDP or by the kernel's socket.

use super::{Port, Source};
use crate::ethernet::{self, MAX_HEADERS, NextHop, headers_len};
use minimalt_proto::{PacketSink, Path};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SendMode {
    Udp,
    /// With UDP for any path that did not come in by AF_XDP, or whose next hop is not known to be on
    /// the same device.
    Xdp,
    /// As `Xdp` for a few packets to a busy peer, and by UDP where GSO does better.
    Mixed,
}

impl Port {
    /// Sends what has been committed.
    pub fn flush(&mut self) {
        self.send_batch();
        self.flush_sockets();
    }

    fn flush_sockets(&mut self) {
        self.sockets.iter_mut().for_each(|(xsk, _)| xsk.flush());
    }

    /// Whether packets wait for another [`Self::flush`], which no event will ask for.
    pub fn is_stalled(&self) -> bool {
        self.sockets.iter().any(|(xsk, _)| xsk.is_stalled())
    }

    pub(super) fn add_to_batch(&mut self, path: Path, len: usize) {
        if let Err(misfit) = self.udp.join(path, len) {
            self.send_batch();
            self.udp.begin(misfit);
        }
    }

    fn send_batch(&mut self) {
        if self.sources.is_some() && self.divert_batch().is_none() {
            // What was diverted earlier must not be overtaken.
            self.flush_sockets();
        }
        self.counters.sent_udp += self.udp.flush();
    }

    /// The socket of the queue that the path comes in on, or failing that, one of the same device.
    fn socket_for(&mut self, path: Path) -> Option<usize> {
        let Source::Xdp { device, queue } = self.sources.as_mut()?.of(path) else { return None };
        let usable = (self.sockets.iter().enumerate())
            .filter(|(_, (_, held))| held.device == device && held.send != SendMode::Udp);
        let best = usable.min_by_key(|(_, (xsk, _))| xsk.socket.queue() != u32::from(queue));
        best.map(|(index, _)| index)
    }

    /// Moves the batch to AF_XDP, if it would go the same way and overtake nothing.
    fn divert_batch(&mut self) -> Option<()> {
        let batch = self.udp.batch()?;
        let (path, socket) = (batch.path, self.socket_for(batch.path)?);
        let (xsk, queue) = &mut self.sockets[socket];
        let hop = match queue.send {
            SendMode::Xdp if queue.sends_on_any_link => self.next_hops.get(self.now, path)?,
            SendMode::Mixed if !batch.is_short() => return None,
            _ => self
                .next_hops
                .get_if_busy(self.now, path, batch.packets())
                .filter(|hop| hop.is_plain)?,
        };
        let mut headers = [0; MAX_HEADERS];
        let headers = &mut headers[..headers_len(path.remote.is_ipv6())];
        if hop.interface != queue.device
            || !hop.carries(path, batch.segment)
            || !xsk.has_room_for(batch.packets(), headers.len() + batch.segment)
            || (queue.send == SendMode::Mixed && (xsk.is_stalled() || self.udp.has_queued()))
        {
            return None;
        }
        let port = self.udp.address().port();
        for packet in self.udp.take_batch() {
            if ethernet::write(headers, packet, &hop, path, port).is_some() {
                xsk.send(headers, packet);
                self.counters.sent_xdp += 1;
            } else {
                self.counters.send_errors += 1;
            }
        }
        Some(())
    }

    /// Each must be answered by [`Self::on_resolved`].
    pub fn next_unresolved(&mut self) -> Option<Path> {
        self.next_hops.next_unresolved()
    }

    pub fn on_resolved(&mut self, path: Path, hop: Option<NextHop>) {
        self.next_hops.on_resolved(self.now, path, hop);
    }

    pub fn forget_next_hops(&mut self) {
        self.next_hops.forget();
    }

    pub fn on_network_changed(&mut self) {
        self.forget_next_hops();
        self.udp.retry_segmenting();
    }
}

impl PacketSink for Port {
    fn reserve(&mut self, path: Path, len: usize) -> &mut [u8] {
        self.reserved = Some(path);
        self.udp.reserve(len)
    }

    fn commit(&mut self, len: usize) {
        let path = self.reserved.take().expect("a packet was reserved");
        self.add_to_batch(path, len);
    }

    fn end_batch(&mut self) {
        self.send_batch();
    }
}
