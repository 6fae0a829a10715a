//! One worker's way in and out.

use crate::ethernet::{self, NextHop, headers_len};
use crate::gate::Decision;
use crate::next_hops::NextHops;
use crate::steering::Steering;
use crate::udp::{Udp, bind_socket};
use crate::xsk::Xsk;
use minimalt_proto::limits::MAX_PACKET;
use minimalt_proto::wire::header::PUZZLE_PACKET;
use minimalt_proto::{PacketSink, Path, Time};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token, Waker};
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;

const HANDOFF_BATCH: usize = 128;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SendMode {
    Udp,
    /// With UDP for any address whose next hop is not known to be on the interface.
    Xdp,
    /// As `Xdp` for a few packets to a busy peer on an unshaped link, and by UDP where GSO does better.
    Mixed,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct PortCounters {
    pub received_xdp: u64,
    pub received_udp: u64,
    pub sent_xdp: u64,
    pub sent_udp: u64,
    pub handed_over: u64,
    /// Admitted by the gate, but a ring was full.
    pub dropped_overflow: u64,
    pub send_errors: u64,
}

impl PortCounters {
    pub fn named(&self) -> [(&'static str, u64); 7] {
        [
            ("received_xdp", self.received_xdp),
            ("received_udp", self.received_udp),
            ("sent_xdp", self.sent_xdp),
            ("sent_udp", self.sent_udp),
            ("handed_over", self.handed_over),
            ("dropped_overflow", self.dropped_overflow),
            ("send_errors", self.send_errors),
        ]
    }
}

/// A packet on its way to the worker that owns its tunnel.
pub(crate) struct Parcel {
    path: Path,
    len: usize,
    bytes: [u8; MAX_PACKET],
}

pub(crate) struct Outbox {
    pub ring: rtrb::Producer<Parcel>,
    pub waker: Arc<Waker>,
    pub unannounced: bool,
}

pub struct Port {
    pub(crate) worker: u8,
    pub(crate) steering: Arc<Steering>,
    pub(crate) udp: Udp,
    pub(crate) sockets: Vec<Xsk>,
    pub(crate) interface: u32,
    pub(crate) send_mode: SendMode,
    pub(crate) merging: bool,
    /// By worker; `None` for this one.
    pub(crate) outboxes: Vec<Option<Outbox>>,
    pub(crate) inboxes: Vec<rtrb::Consumer<Parcel>>,
    udp_readable: bool,
    puzzles: Vec<(Path, [u8; PUZZLE_PACKET])>,
    next_hops: NextHops,
    reserved: Option<(Path, Option<NextHop>)>,
    now: Time,
    counters: PortCounters,
}

impl Port {
    /// Epoll tokens. The owner's own start at [`Self::FIRST_FREE_TOKEN`].
    const UDP_TOKEN: Token = Token(0);
    const XDP_TOKEN: Token = Token(1);
    pub(crate) const WAKER_TOKEN: Token = Token(2);
    pub const FIRST_FREE_TOKEN: usize = 3;

    pub(crate) fn new(worker: u8, steering: Arc<Steering>, udp: Udp) -> Self {
        Self {
            worker,
            steering,
            udp,
            sockets: Vec::new(),
            interface: 0,
            send_mode: SendMode::Udp,
            merging: true,
            outboxes: Vec::new(),
            inboxes: Vec::new(),
            udp_readable: true,
            puzzles: Vec::new(),
            next_hops: NextHops::new(),
            reserved: None,
            now: Time::ZERO,
            counters: PortCounters::default(),
        }
    }

    pub(crate) fn register_udp(&self, registry: &Registry) -> io::Result<()> {
        if !self.merging {
            self.udp.disable_merging()?;
        }
        registry.register(&mut SourceFd(&self.udp.as_raw_fd()), Self::UDP_TOKEN, Interest::READABLE)
    }

    pub(crate) fn register_xdp(&self, registry: &Registry) -> io::Result<()> {
        self.sockets.iter().try_for_each(|socket| {
            registry.register(
                &mut SourceFd(&socket.as_raw_fd()),
                Self::XDP_TOKEN,
                Interest::READABLE,
            )
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.udp.address()
    }

    /// Takes a new random port, so that the old one cannot link two addresses. For a lone worker.
    pub fn change_port(&mut self, registry: &Registry) -> io::Result<()> {
        let udp = Udp::new(bind_socket(SocketAddr::new(self.address().ip(), 0), false)?)?;
        self.steering.configure(|settings| settings.port = udp.address().port())?;
        self.counters.send_errors += std::mem::replace(&mut self.udp, udp).send_errors;
        self.register_udp(registry)
    }

    pub fn on_ready(&mut self, token: Token) {
        self.udp_readable |= token == Self::UDP_TOKEN;
    }

    /// Lends `deliver` one batch of this worker's packets from each source. True if more may wait.
    pub fn receive(&mut self, now: Time, mut deliver: impl FnMut(Path, &mut [u8])) -> bool {
        self.now = now;
        let Self { worker, outboxes, counters, interface, .. } = self;
        let mut more = false;
        for inbox in &mut self.inboxes {
            for mut parcel in std::iter::from_fn(|| inbox.pop().ok()).take(HANDOFF_BATCH) {
                deliver(parcel.path, &mut parcel.bytes[..parcel.len]);
            }
            more |= !inbox.is_empty();
        }
        let (mut from_xdp, mut from_udp) = (0, 0);
        let mut route =
            |owner: u8, path, packet: &mut [u8]| match outboxes.get_mut(usize::from(owner)) {
                Some(Some(outbox)) => outbox.hand_over(path, packet, counters),
                _ => deliver(path, packet),
            };
        for socket in &mut self.sockets {
            more |= socket.receive(|frame| {
                from_xdp += 1;
                if let Some(steered) = ethernet::read(frame, *interface) {
                    route(steered.owner, steered.path, &mut frame[steered.payload]);
                }
            });
        }
        if self.udp_readable {
            self.udp_readable = self.udp.receive(|path, packet| {
                from_udp += 1;
                match self.steering.gate().decide(*worker, now, path.remote, packet) {
                    Decision::Steer { worker } => route(worker, path, packet),
                    Decision::Reply(puzzle) => self.puzzles.push((path, puzzle)),
                    Decision::Drop => {}
                }
            });
        }
        self.counters.received_xdp += from_xdp;
        self.counters.received_udp += from_udp;
        while let Some((path, puzzle)) = self.puzzles.pop() {
            self.udp.reserve(puzzle.len()).copy_from_slice(&puzzle);
            self.add_to_batch(path, puzzle.len());
        }
        for outbox in self.outboxes.iter_mut().flatten() {
            if std::mem::take(&mut outbox.unannounced) {
                // An eventfd fails only once its worker has gone.
                let _ = outbox.waker.wake();
            }
        }
        more || self.udp_readable
    }

    /// Sends what has been committed.
    pub fn flush(&mut self) {
        self.send_batch();
        self.sockets.iter_mut().take(1).for_each(Xsk::flush);
    }

    /// Whether packets wait for another [`Self::flush`], which no event will ask for.
    pub fn is_stalled(&self) -> bool {
        self.sockets.first().is_some_and(Xsk::is_stalled)
    }

    fn add_to_batch(&mut self, path: Path, len: usize) {
        if let Err(misfit) = self.udp.join(path, len) {
            self.send_batch();
            self.udp.begin(misfit);
        }
    }

    fn send_batch(&mut self) {
        if self.send_mode == SendMode::Mixed && self.divert_batch().is_none() {
            // What was diverted earlier must not be overtaken.
            self.sockets.iter_mut().take(1).for_each(Xsk::flush);
        }
        self.counters.sent_udp += self.udp.flush();
    }

    /// Moves the batch to AF_XDP, if that is quicker and would overtake nothing.
    fn divert_batch(&mut self) -> Option<()> {
        let (path, count, longest) = self.udp.short_batch()?;
        let socket = self.sockets.first_mut()?;
        let hop = self.next_hops.get_if_busy(self.now, path).filter(|hop| hop.unshaped)?;
        if !hop.carries(path, longest) || !socket.has_room_for(count) || self.udp.has_queued() {
            return None;
        }
        let (headers, port) = (headers_len(path.remote.is_ipv6()), self.udp.address().port());
        for packet in self.udp.take_batch() {
            let len = headers + packet.len();
            if socket.reserve(len) {
                socket.reserved()[headers..].copy_from_slice(packet);
                socket.commit(len, |frame| ethernet::write(frame, &hop, path, port).is_some());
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

    pub fn counters(&self) -> PortCounters {
        let mut counters = self.counters;
        counters.dropped_overflow += self.sockets.iter().map(Xsk::overflows).sum::<u64>();
        counters.send_errors += self.udp.send_errors;
        counters
    }
}

impl Outbox {
    fn hand_over(&mut self, path: Path, packet: &[u8], counters: &mut PortCounters) {
        let mut parcel = Parcel { path, len: packet.len().min(MAX_PACKET), bytes: [0; MAX_PACKET] };
        parcel.bytes[..parcel.len].copy_from_slice(&packet[..parcel.len]);
        match self.ring.push(parcel) {
            Ok(()) => counters.handed_over += 1,
            Err(_) => counters.dropped_overflow += 1,
        }
        self.unannounced = true;
    }
}

impl PacketSink for Port {
    fn reserve(&mut self, path: Path, len: usize) -> &mut [u8] {
        let headers = headers_len(path.remote.is_ipv6());
        let by_xdp = self.send_mode == SendMode::Xdp && !self.sockets.is_empty();
        let hop = if by_xdp { self.next_hops.get(self.now, path) } else { None };
        let hop =
            hop.filter(|hop| hop.carries(path, len) && self.sockets[0].reserve(headers + len));
        self.reserved = Some((path, hop));
        match hop {
            Some(_) => &mut self.sockets[0].reserved()[headers..],
            None => self.udp.reserve(len),
        }
    }

    fn commit(&mut self, len: usize) {
        match self.reserved.take().expect("a packet was reserved") {
            (path, Some(hop)) => {
                let (port, len) =
                    (self.udp.address().port(), headers_len(path.remote.is_ipv6()) + len);
                self.sockets[0]
                    .commit(len, |frame| ethernet::write(frame, &hop, path, port).is_some());
                self.counters.sent_xdp += 1;
            }
            (path, None) => self.add_to_batch(path, len),
        }
    }
}
