//! The carrier for paths that are not UDP. It joins the workers to TCP connections and relays,
//! which tasks look after.

use super::Link;
use super::relay_wire::Message;
use super::tcp::{self, SavedStream, Streams, TcpAcceptor, Terminal};
use foldhash::HashMap;
use minimalt_io::{Batch, Carrier, CarrierId, PortCounters, PortHandle, Received};
use minimalt_proto::{Ecn, Path, Seen, Time, Via};
use mio::{Registry, Token};
use parking_lot::{Mutex, RwLock};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{
    AtomicBool, AtomicU64,
    Ordering::{AcqRel, Acquire, Relaxed},
};
use std::time::Duration;
use tokio::runtime::Handle;

const MAX_WAITING: usize = 4096;
const MAX_OUTCOMES: usize = 4096;

pub struct Bridge {
    pub(super) relays: RwLock<HashMap<u16, Link>>,
    /// What has come of this host's TCP connections since it was last asked.
    outcomes: Mutex<HashMap<Path, Seen>>,
    streams: Streams,
    arrived: Mutex<Vec<(Path, Box<[u8]>)>>,
    has_arrivals: AtomicBool,
    overflows: AtomicU64,
    /// The port that reads for all workers.
    reader: PortHandle,
    runtime: Handle,
    /// A connection that this host made is closed after it has sent nothing for this long.
    idle_timeout: Duration,
}

struct BridgeCarrier {
    bridge: Arc<Bridge>,
    is_reader: bool,
    counters: PortCounters,
}

impl Bridge {
    /// Call inside a tokio runtime.
    pub(super) fn new(ports: &[PortHandle], keepalive_interval: Duration) -> Arc<Self> {
        let bridge = Arc::new(Self {
            relays: RwLock::default(),
            outcomes: Mutex::default(),
            streams: Streams::default(),
            arrived: Mutex::default(),
            has_arrivals: false.into(),
            overflows: 0.into(),
            reader: ports[0].clone(),
            runtime: Handle::current(),
            idle_timeout: 2 * keepalive_interval,
        });
        for (index, port) in ports.iter().enumerate() {
            let (bridge, counters) = (bridge.clone(), PortCounters::default());
            let carrier = BridgeCarrier { bridge, is_reader: index == 0, counters };
            port.set_carrier(CarrierId("the bridge", 0), Some(Box::new(carrier)));
        }
        bridge
    }

    pub(super) fn take_outcomes(&self) -> HashMap<Path, Seen> {
        std::mem::take(&mut self.outcomes.lock())
    }

    /// Gives the last packets of a host that is stopping a moment to leave.
    pub async fn flush(&self) {
        self.streams.flush().await;
    }

    pub(super) fn restore(
        self: &Arc<Self>,
        saved: SavedStream,
        tcp: &Arc<TcpAcceptor>,
    ) -> io::Result<()> {
        let (path, stream, outbox) = self.streams.restore(saved)?;
        let terminal = Arc::downgrade(self);
        match path.via {
            Via::TcpClient { .. } => {
                let connected = std::future::ready(Ok(stream));
                self.runtime.spawn(tcp::dial(terminal, path, connected, outbox, self.idle_timeout));
            }
            _ => tcp.resume(terminal, (path, stream, outbox)),
        }
        Ok(())
    }

    /// False if it is dropped.
    fn send(self: &Arc<Self>, path: Path, packet: &[u8]) -> bool {
        match path.via {
            Via::Relay { link, by_tcp } => {
                let (function, payload) =
                    Message::Packet { caller: path.remote, by_tcp, packet }.encode();
                self.relays.read().get(&link).is_some_and(|link| link.send(function, payload))
            }
            Via::TcpClient { .. } => {
                if let Some(outbox) = self.streams.open_if_absent(path) {
                    let (weak, idle_timeout) = (Arc::downgrade(self), self.idle_timeout);
                    self.runtime.spawn(tcp::dial(
                        weak,
                        path,
                        tcp::connect(path),
                        outbox,
                        idle_timeout,
                    ));
                }
                self.streams.send(path, packet)
            }
            Via::TcpServer | Via::Udp => self.streams.send(path, packet),
        }
    }
}

impl Terminal for Bridge {
    fn streams(&self) -> &Streams {
        &self.streams
    }

    fn deliver(&self, path: Path, packet: &[u8]) {
        let mut arrived = self.arrived.lock();
        if arrived.len() == MAX_WAITING {
            self.overflows.fetch_add(1, Relaxed);
            return;
        }
        arrived.push((path, packet.into()));
        drop(arrived);
        if !self.has_arrivals.swap(true, AcqRel) {
            self.reader.wake();
        }
    }

    fn on_dialled(&self, path: Path, seen: Seen) {
        let mut outcomes = self.outcomes.lock();
        if outcomes.len() < MAX_OUTCOMES {
            outcomes.insert(path, seen);
        }
    }
}

impl Carrier for BridgeCarrier {
    fn register(&mut self, _: &Registry, _: Token) -> io::Result<()> {
        Ok(())
    }

    fn receive(&mut self, deliver: &mut dyn FnMut(Received)) -> bool {
        let Bridge { arrived, has_arrivals, .. } = &*self.bridge;
        if !self.is_reader || !has_arrivals.load(Acquire) || !has_arrivals.swap(false, AcqRel) {
            return false;
        }
        let arrived = std::mem::take(&mut *arrived.lock());
        for (path, mut bytes) in arrived {
            match path.via {
                Via::Relay { .. } => self.counters.received_relayed += 1,
                _ => self.counters.received_tcp += 1,
            }
            let (ecn, bytes) = (Ecn::NotEct, &mut bytes[..]);
            deliver(Received { path, ecn, bytes, admitted: None, ingress: None, is_spread: false });
        }
        false
    }

    fn send(&mut self, _: Time, batch: &Batch) -> bool {
        if batch.path.via == Via::Udp {
            return false;
        }
        for packet in batch.packets() {
            match (self.bridge.send(batch.path, packet), batch.path.via) {
                (false, _) => self.counters.send_errors += 1,
                (true, Via::Relay { .. }) => self.counters.sent_relayed += 1,
                (true, _) => self.counters.sent_tcp += 1,
            }
        }
        true
    }

    fn can_send(&self) -> bool {
        false
    }

    fn counters(&self) -> PortCounters {
        let dropped_overflow = if self.is_reader { self.bridge.overflows.load(Relaxed) } else { 0 };
        PortCounters { dropped_overflow, ..self.counters }
    }
}
