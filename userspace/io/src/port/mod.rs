//! One worker's way to and from the network: its carriers, and the rings to other workers.

mod handoff;
mod ingress;
mod receive;
mod send;

use crate::carrier::{Carrier, PortCounters};
use crate::steering::Steering;
use crate::udp::Udp;
use foldhash::HashSet;
use handoff::{Inbox, Outbox};
use ingress::IngressCache;
use minimalt_proto::limits::MAX_JUMBO_PACKET;
use minimalt_proto::wire::header::PUZZLE_PACKET;
use minimalt_proto::{Origin, Path, Time};
use mio::{Registry, Token, Waker};
use send::SendBuffer;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

/// Room in one worker's inboxes, which is divided among them.
const HANDOFF_PACKETS: usize = 4096;
const MIN_INBOX_PACKETS: usize = 128;

/// What a worker is told with each packet.
#[derive(Debug, Clone, Copy)]
pub struct Arrival {
    pub origin: Origin,
    /// The gate has charged a budget for a key agreement. No other packet may cost one, not even
    /// one that was steered to a tunnel that has ended since.
    pub may_open: bool,
}

/// Chosen by whoever adds a carrier, to remove it by.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CarrierId(pub &'static str, pub u32);

/// Adds and removes a port's carriers from any thread. Changes apply at its next [`Port::receive`].
#[derive(Clone)]
pub struct PortHandle {
    changes: Sender<(CarrierId, Option<Box<dyn Carrier>>)>,
    waker: Arc<Waker>,
}

impl PortHandle {
    /// Replaces any carrier with the same ID. `None` only removes it.
    pub fn set_carrier(&self, id: CarrierId, carrier: Option<Box<dyn Carrier>>) {
        // Either fails only once the worker has gone.
        let _ = self.changes.send((id, carrier)).map(|()| self.waker.wake());
    }

    /// For a carrier that has packets, and no socket to say so.
    pub fn wake(&self) {
        let _ = self.waker.wake();
    }
}

pub struct Port {
    worker: u8,
    steering: Arc<Steering>,
    registry: Registry,
    handle: PortHandle,
    changes: Receiver<(CarrierId, Option<Box<dyn Carrier>>)>,
    udp: Udp,
    carriers: Vec<(CarrierId, Box<dyn Carrier>)>,
    /// By worker; `None` for this one.
    outboxes: Vec<Option<Outbox>>,
    inboxes: Vec<Inbox>,
    /// Holds the packet that was last taken from an inbox.
    inbox_buffer: Box<[u8]>,
    puzzles: Vec<(Path, [u8; PUZZLE_PACKET])>,
    /// Kept only while a carrier other than UDP can send.
    ingress: Option<IngressCache>,
    outgoing: SendBuffer,
    now: Time,
    /// The port's own, and those of carriers that have been removed.
    counters: PortCounters,
}

impl Port {
    const UDP_TOKEN: Token = Token(0);
    const CARRIER_TOKEN: Token = Token(1);
    const WAKER_TOKEN: Token = Token(2);
    /// Events with a lower token are for [`Self::on_ready`].
    pub const FIRST_FREE_TOKEN: usize = 3;

    pub(crate) fn new(
        worker: u8,
        mut udp: Udp,
        steering: Arc<Steering>,
        registry: &Registry,
    ) -> io::Result<Self> {
        udp.register(registry, Self::UDP_TOKEN)?;
        let (sender, changes) = channel();
        let waker = Arc::new(Waker::new(registry, Self::WAKER_TOKEN)?);
        Ok(Self {
            worker,
            steering,
            registry: registry.try_clone()?,
            handle: PortHandle { changes: sender, waker },
            changes,
            udp,
            carriers: Vec::new(),
            outboxes: Vec::new(),
            inboxes: Vec::new(),
            inbox_buffer: vec![0; MAX_JUMBO_PACKET].into(),
            puzzles: Vec::new(),
            ingress: None,
            outgoing: SendBuffer::new(),
            now: Time::ZERO,
            counters: PortCounters::default(),
        })
    }

    /// Gives every ordered pair of ports a ring.
    pub(crate) fn connect_all(mut ports: Vec<&mut Self>) {
        let count = ports.len();
        let packets = (HANDOFF_PACKETS / count).max(MIN_INBOX_PACKETS);
        for (from, to) in (0..count).flat_map(|from| (0..count).map(move |to| (from, to))) {
            let (outbox, inbox) =
                (from != to).then(|| handoff::channel(packets, ports[to].waker())).unzip();
            ports[from].outboxes.push(outbox);
            ports[to].inboxes.extend(inbox);
        }
    }

    pub(crate) fn waker(&self) -> Arc<Waker> {
        self.handle.waker.clone()
    }

    pub fn handle(&self) -> PortHandle {
        self.handle.clone()
    }

    fn apply_carrier_changes(&mut self) {
        while let Ok((id, carrier)) = self.changes.try_recv() {
            for (_, removed) in self.carriers.extract_if(.., |(other, _)| *other == id) {
                self.counters += removed.counters();
            }
            if let Some(mut carrier) = carrier {
                if let Err(error) = carrier.register(&self.registry, Self::CARRIER_TOKEN) {
                    tracing::error!("cannot wait on the sockets of {}: {error}", id.0);
                }
                self.carriers.push((id, carrier));
            }
            let can_send = self.carriers.iter().any(|(_, carrier)| carrier.can_send());
            self.ingress = can_send.then(|| self.ingress.take().unwrap_or_else(IngressCache::new));
            self.update_gro();
        }
    }

    fn update_gro(&self) {
        self.udp.set_gro(self.carriers.iter().all(|(_, carrier)| carrier.allows_gro()));
    }

    pub fn address(&self) -> SocketAddr {
        self.udp.address()
    }

    pub fn udp_socket(&self) -> BorrowedFd<'_> {
        self.udp.as_fd()
    }

    /// Moves to a new random port, so that the old one cannot link two addresses. Only for a
    /// datapath with one worker.
    pub fn change_port(&mut self) -> io::Result<()> {
        let mut udp = Udp::bind(SocketAddr::new(self.address().ip(), 0), false)?;
        udp.register(&self.registry, Self::UDP_TOKEN)?;
        self.steering.configure(|settings| settings.port = udp.address().port())?;
        self.counters += std::mem::replace(&mut self.udp, udp).counters();
        self.ingress = self.ingress.take().map(|_| IngressCache::new());
        self.update_gro();
        Ok(())
    }

    pub fn on_ready(&mut self, token: Token) {
        match token {
            Self::UDP_TOKEN => self.udp.on_ready(),
            Self::CARRIER_TOKEN => self.carriers.iter_mut().for_each(|(_, one)| one.on_ready()),
            _ => {}
        }
    }

    /// Whether this host's access router gets the packets of a GSO batch one by one.
    pub fn set_router_takes_batches(&mut self, takes: bool) {
        self.udp.batches_leave_subnet = takes;
    }

    /// Call when a [`crate::NetworkWatcher`] reports a change.
    pub fn on_network_changed(&mut self) {
        self.udp.retry_gso();
    }

    /// The peers that have answered with ICMP port unreachable since the last call. Call it once a
    /// second.
    pub fn take_closed_ports(&mut self) -> HashSet<SocketAddr> {
        self.udp.take_closed_ports()
    }

    pub fn counters(&self) -> PortCounters {
        let mut counters = self.counters;
        counters += self.udp.counters();
        self.carriers.iter().for_each(|(_, carrier)| counters += carrier.counters());
        counters
    }
}
