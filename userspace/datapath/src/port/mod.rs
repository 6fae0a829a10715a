//! One worker's way in and out.

mod handoff;
mod receive;
mod send;
mod sources;

pub use receive::Arrival;
pub use send::SendMode;

use crate::next_hops::NextHops;
use crate::steering::Steering;
use crate::udp::{Udp, bind_socket};
use crate::xsk::{Socket, Xsk};
use handoff::{Inbox, Outbox};
use minimalt_proto::limits::MAX_JUMBO_PACKET;
use minimalt_proto::wire::header::PUZZLE_PACKET;
use minimalt_proto::{Path, Time};
use mio::unix::SourceFd;
use mio::{Interest, Poll, Registry, Token, Waker};
use sources::{Source, Sources};
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

/// Shared among the inboxes of one worker, within the bound for one.
const HANDOFF_PACKETS: usize = 4096;

#[derive(Debug, Clone, Copy, Default)]
pub struct PortCounters {
    pub received_xdp: u64,
    pub received_udp: u64,
    pub sent_xdp: u64,
    pub sent_udp: u64,
    pub handed_over: u64,
    /// Admitted by the gate, but a ring was full.
    pub dropped_overflow: u64,
    /// A frame in an AF_XDP socket that the gate cannot have put there as it is.
    pub dropped_unreadable: u64,
    pub send_errors: u64,
    /// Those of the errors that were the firewall's.
    pub send_refused: u64,
}

impl PortCounters {
    pub fn named(&self) -> [(&'static str, u64); 9] {
        [
            ("received_xdp", self.received_xdp),
            ("received_udp", self.received_udp),
            ("sent_xdp", self.sent_xdp),
            ("sent_udp", self.sent_udp),
            ("handed_over", self.handed_over),
            ("dropped_overflow", self.dropped_overflow),
            ("dropped_unreadable", self.dropped_unreadable),
            ("send_errors", self.send_errors),
            ("send_refused", self.send_refused),
        ]
    }

    fn add_sends_of(&mut self, udp: &Udp) {
        self.send_errors += udp.send_errors;
        self.send_refused += udp.send_refused;
    }
}

/// How to use the socket of one receive queue.
pub(crate) struct Queue {
    pub device: u32,
    /// The configured interface, which is the scope of link-local addresses.
    pub interface: u32,
    pub send: SendMode,
    /// Even for a quiet peer, and past a qdisc or a firewall mark.
    pub sends_on_any_link: bool,
    pub is_generic: bool,
    /// The device has a queue for every worker.
    pub is_spread: bool,
}

pub(crate) enum Order {
    Add(Arc<Socket>, Queue),
    /// Every socket of this device.
    Remove(u32),
}

/// The supervisor's line to one worker.
pub(crate) struct Orders(Sender<Order>, Arc<Waker>);

impl Orders {
    pub fn send(&self, order: Order) {
        // Either fails only once the worker has gone.
        let _ = self.0.send(order).map(|()| self.1.wake());
    }
}

pub struct Port {
    worker: u8,
    steering: Arc<Steering>,
    registry: Registry,
    orders: Receiver<Order>,
    udp: Udp,
    udp_readable: bool,
    sockets: Vec<(Xsk, Queue)>,
    /// By worker; `None` for this one.
    outboxes: Vec<Option<Outbox>>,
    inboxes: Vec<Inbox>,
    /// The packet that was last taken from an inbox.
    parcel: Box<[u8]>,
    puzzles: Vec<(Path, [u8; PUZZLE_PACKET])>,
    /// Kept only while some socket may send.
    sources: Option<Sources>,
    next_hops: NextHops,
    reserved: Option<Path>,
    now: Time,
    counters: PortCounters,
}

/// A port, with the epoll set that its sockets are in and the way to wake it.
pub type Outlet = (Port, Poll, Arc<Waker>);

impl Port {
    /// Epoll tokens. The owner's own start at [`Self::FIRST_FREE_TOKEN`].
    const UDP_TOKEN: Token = Token(0);
    const XDP_TOKEN: Token = Token(1);
    const WAKER_TOKEN: Token = Token(2);
    pub const FIRST_FREE_TOKEN: usize = 3;

    /// A port for each socket, with a ring for every ordered pair of them.
    pub(crate) fn connect_all(
        sockets: Vec<Udp>,
        steering: &Arc<Steering>,
    ) -> io::Result<(Vec<Outlet>, Vec<Orders>)> {
        let (mut outlets, mut orders) = (Vec::new(), Vec::new());
        for (worker, udp) in (0..).zip(sockets) {
            let (poll, (sender, receiver)) = (Poll::new()?, channel());
            let waker = Arc::new(Waker::new(poll.registry(), Self::WAKER_TOKEN)?);
            let port = Self {
                worker,
                steering: steering.clone(),
                registry: poll.registry().try_clone()?,
                orders: receiver,
                udp,
                udp_readable: true,
                sockets: Vec::new(),
                outboxes: Vec::new(),
                inboxes: Vec::new(),
                parcel: vec![0; MAX_JUMBO_PACKET].into(),
                puzzles: Vec::new(),
                sources: None,
                next_hops: NextHops::new(),
                reserved: None,
                now: Time::ZERO,
                counters: PortCounters::default(),
            };
            port.register(&port.udp, Self::UDP_TOKEN)?;
            orders.push(Orders(sender, waker.clone()));
            outlets.push((port, poll, waker));
        }
        let (count, packets) = (outlets.len(), (HANDOFF_PACKETS / outlets.len()).max(128));
        for (from, to) in (0..count).flat_map(|from| (0..count).map(move |to| (from, to))) {
            let outbox = (from != to).then(|| {
                let (port, _, waker) = &mut outlets[to];
                let (outbox, inbox) = handoff::channel(packets, waker.clone());
                port.inboxes.push(inbox);
                outbox
            });
            outlets[from].0.outboxes.push(outbox);
        }
        Ok((outlets, orders))
    }

    fn register(&self, socket: &impl AsRawFd, token: Token) -> io::Result<()> {
        self.registry.register(&mut SourceFd(&socket.as_raw_fd()), token, Interest::READABLE)
    }

    fn take_orders(&mut self) {
        while let Ok(order) = self.orders.try_recv() {
            match order {
                Order::Add(socket, queue) => {
                    if let Err(error) = self.register(&*socket, Self::XDP_TOKEN) {
                        tracing::error!("cannot wait on an AF_XDP socket: {error}");
                    }
                    self.sockets.push((Xsk::new(socket), queue));
                }
                Order::Remove(device) => {
                    for (xsk, _) in self.sockets.extract_if(.., |(_, queue)| queue.device == device)
                    {
                        let _ = self.registry.deregister(&mut SourceFd(&xsk.socket.as_raw_fd()));
                    }
                }
            }
            let may_send = self.sockets.iter().any(|(_, queue)| queue.send != SendMode::Udp);
            self.sources = may_send.then(|| self.sources.take().unwrap_or_else(Sources::new));
            self.set_merging();
        }
    }

    fn set_merging(&self) {
        // Generic XDP runs after GRO, and could not tell small merged datagrams from one.
        self.udp.set_merging(!self.sockets.iter().any(|(_, queue)| queue.is_generic));
    }

    pub fn address(&self) -> SocketAddr {
        self.udp.address()
    }

    /// Takes a new random port, so that the old one cannot link two addresses. For a lone worker.
    pub fn change_port(&mut self) -> io::Result<()> {
        let udp = Udp::new(bind_socket(SocketAddr::new(self.address().ip(), 0), false)?)?;
        self.steering.configure(|settings| settings.port = udp.address().port())?;
        self.counters.add_sends_of(&std::mem::replace(&mut self.udp, udp));
        self.sources = self.sources.take().map(|_| Sources::new());
        self.set_merging();
        self.register(&self.udp, Self::UDP_TOKEN)
    }

    pub fn on_ready(&mut self, token: Token) {
        self.udp_readable |= token == Self::UDP_TOKEN;
    }

    pub fn counters(&self) -> PortCounters {
        let mut counters = self.counters;
        counters.add_sends_of(&self.udp);
        counters
    }
}
