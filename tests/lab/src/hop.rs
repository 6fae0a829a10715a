//! A middle hop that delays, drops, reorders, limits and records frames. It needs no netem, and sees
//! what tcpdump on a host with the gate would miss.

use crate::Namespace;
use anyhow::Result;
use etherparse::{Ethernet2Header, IpEcn, NetSlice, SlicedPacket, TransportSlice};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::Socket;
use std::collections::BTreeMap;
use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const STOP_CHECK: Duration = Duration::from_millis(100);

/// They apply in both directions, to UDP and TCP. Neighbour discovery is only delayed.
#[derive(Debug, Clone, Copy, Default)]
pub struct Faults {
    pub delay: Duration,
    /// A random extra delay, which reorders.
    pub jitter: Duration,
    /// This share of packets is later by this much.
    pub late: (f32, Duration),
    pub loss: f32,
    /// After a random loss, this many more packets in a row are lost.
    pub loss_burst: u32,
    /// Bits a second, behind a queue of one round trip unless `queue` says otherwise.
    pub rate: Option<u64>,
    pub queue: Option<Duration>,
    /// The queue delays nothing, and is only the depth of a token bucket.
    pub polices: bool,
    /// A packet that would wait longer is marked as congested, if it allows ECN.
    pub marks_after: Option<Duration>,
    /// Longer IP packets vanish, with no ICMP.
    pub mtu: Option<usize>,
    pub to_client_blocked: bool,
}

/// A UDP datagram that came to the hop, whatever became of it.
#[derive(Debug, Clone)]
pub struct Captured {
    pub time: Instant,
    pub to_server: bool,
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub payload: Vec<u8>,
}

#[derive(Default)]
struct State {
    faults: Mutex<Faults>,
    capture: Mutex<Option<Vec<Captured>>>,
    stopped: AtomicBool,
}

pub struct Hop {
    state: Arc<State>,
    _namespace: Namespace,
}

impl Hop {
    /// `links` are the one towards the client, and the one towards the server.
    pub(crate) fn start(namespace: Namespace, links: [&str; 2]) -> Result<Self> {
        let [near, far] = links.map(|link| namespace.frame_socket(link));
        let (near, far, state) = (near?, far?, Arc::<State>::default());
        for (from, to, to_server) in
            [(near.try_clone()?, far.try_clone()?, true), (far, near, false)]
        {
            from.set_read_timeout(Some(STOP_CHECK))?;
            setsockopt(&from, sockopt::RcvBufForce, &(16 << 20))?;
            let ((queue, queued), state) = (channel(), state.clone());
            std::thread::spawn(move || receive(&state, &from, to_server, &queue));
            std::thread::spawn(move || release(&queued, &to));
        }
        Ok(Self { state, _namespace: namespace })
    }

    pub fn set(&self, faults: Faults) {
        *self.state.faults.lock().expect("no thread panics") = faults;
    }

    pub fn start_capture(&self) {
        *self.state.capture.lock().expect("no thread panics") = Some(Vec::new());
    }

    /// All since [`Self::start_capture`].
    pub fn captured(&self) -> Vec<Captured> {
        self.state.capture.lock().expect("no thread panics").clone().unwrap_or_default()
    }
}

impl Drop for Hop {
    fn drop(&mut self) {
        self.state.stopped.store(true, Ordering::Relaxed);
    }
}

fn datagram(packet: &SlicedPacket, time: Instant, to_server: bool) -> Option<Captured> {
    let Some(TransportSlice::Udp(udp)) = &packet.transport else { return None };
    let (from, to): (IpAddr, IpAddr) = match packet.net.as_ref()? {
        NetSlice::Ipv4(ip) => {
            (ip.header().source_addr().into(), ip.header().destination_addr().into())
        }
        NetSlice::Ipv6(ip) => {
            (ip.header().source_addr().into(), ip.header().destination_addr().into())
        }
        NetSlice::Arp(_) => return None,
    };
    let (from, to) = ((from, udp.source_port()).into(), (to, udp.destination_port()).into());
    Some(Captured { time, to_server, from, to, payload: udp.payload().to_vec() })
}

/// `ip` starts with a copy of the packet's IP header.
fn mark_congested(packet: &SlicedPacket, ip: &mut [u8]) {
    match &packet.net {
        Some(NetSlice::Ipv4(v4)) if v4.header().ecn() != IpEcn::NotEct => {
            let mut header = v4.header().to_header();
            header.ecn = IpEcn::CongestionExperienced;
            header.header_checksum = header.calc_header_checksum();
            ip[..header.header_len()].copy_from_slice(&header.to_bytes());
        }
        Some(NetSlice::Ipv6(v6)) if v6.header().ecn() != IpEcn::NotEct => ip[1] |= 0x30,
        _ => {}
    }
}

fn receive(state: &State, mut from: &Socket, to_server: bool, queue: &Sender<(Instant, Vec<u8>)>) {
    let (mut buffer, mut link_free_at, mut to_lose) = (vec![0; 65_536], Instant::now(), 0);
    while !state.stopped.load(Ordering::Relaxed) {
        let Ok(len) = from.read(&mut buffer) else { continue };
        let (frame, now, faults) =
            (&buffer[..len], Instant::now(), *state.faults.lock().expect("no thread panics"));
        let Ok(packet) = SlicedPacket::from_ethernet(frame) else { continue };
        if let Some(capture) = state.capture.lock().expect("no thread panics").as_mut() {
            capture.extend(datagram(&packet, now, to_server));
        }
        let (mut leaves, mut sent) = (now, frame.to_vec());
        if matches!(packet.transport, Some(TransportSlice::Udp(_) | TransportSlice::Tcp(_))) {
            let too_long = faults.mtu.is_some_and(|mtu| len > mtu + 14);
            let queue = faults.queue.unwrap_or(2 * faults.delay);
            let queue_full = faults.rate.is_some() && link_free_at > now + queue;
            to_lose = if fastrand::f32() < faults.loss {
                1 + faults.loss_burst
            } else {
                u32::saturating_sub(to_lose, 1)
            };
            if too_long || queue_full || to_lose > 0 || (faults.to_client_blocked && !to_server) {
                continue;
            }
            if faults.marks_after.is_some_and(|wait| link_free_at > now + wait) {
                mark_congested(&packet, &mut sent[Ethernet2Header::LEN..]);
            }
            if let Some(rate) = faults.rate {
                link_free_at =
                    link_free_at.max(now) + Duration::from_secs_f64(8.0 * len as f64 / rate as f64);
                leaves = if faults.polices { now } else { link_free_at };
            }
            if fastrand::f32() < faults.late.0 {
                leaves += faults.late.1;
            }
            leaves += faults.jitter.mul_f32(fastrand::f32());
        }
        let _ = queue.send((leaves + faults.delay, sent));
    }
}

fn release(queued: &Receiver<(Instant, Vec<u8>)>, to: &Socket) {
    // The default slack would add 50 µs to every delay.
    let _ = nix::sys::prctl::set_timerslack(1);
    let mut held = BTreeMap::<(Instant, u64), Vec<u8>>::new();
    for serial in 0.. {
        while let Some(due) = held.first_entry().filter(|entry| entry.key().0 <= Instant::now()) {
            let _ = to.send(&due.remove());
        }
        let wait = held.first_key_value().map_or(STOP_CHECK, |((at, _), _)| *at - Instant::now());
        match queued.recv_timeout(wait) {
            Ok((at, frame)) => drop(held.insert((at, serial), frame)),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
