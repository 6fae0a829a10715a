//! What other threads ask of a worker, and what it answers.

use super::{Link, OnDatagram};
use foldhash::{HashMap, HashSet};
use ipnet::IpNet;
use minimalt_directory::{Answer, Question, Route};
use minimalt_io::{Arrival, PortCounters};
use minimalt_proto::wire::puzzle::Solution;
use minimalt_proto::{
    ConnectionKey, Counters, Found, Identity, Path, PendingProbe, PuzzleJob, Seen, ServiceName,
    Target, TunnelInfo,
};
use minimalt_rpc::Refusal;
use minimalt_sodium::SigningKey;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::SystemTime;
use tokio::sync::{mpsc, oneshot};

pub(crate) type CallReply = oneshot::Sender<Result<Answer, Refusal>>;
pub(crate) type LookupReply = oneshot::Sender<Result<Box<Found>, Refusal>>;

/// `C` is the application's own command. All share one queue, so none overtakes another.
pub enum WorkerCommand<C> {
    Application(C),
    /// As [`minimalt_directory::Transport::call`].
    Call(Route, Option<Arc<SigningKey>>, Option<Question>, CallReply),
    Lookup(Arc<Target>, LookupReply),
    /// Calls as this host, on a tunnel of its own.
    OpenLink(Route, ServiceName, Link, OnDatagram),
    LinkReady(ConnectionKey),
    /// A silent server may be here.
    Redirect(Arc<Target>),
    GiveUpOn(Arc<Target>),
    /// What has come of TCP connections.
    Dialled(Arc<HashMap<Path, Seen>>),
    /// About a tunnel of this worker's.
    Probe(Box<PendingProbe>),
    /// One that reached another worker while its tunnel was opening or moving.
    Packet(Arrival, Box<[u8]>),
    Solved(PuzzleJob, Option<Solution>),
    Capture(mpsc::Sender<Captured>),
    NetworkChanged,
    /// This host's access router has new keys.
    RouterRestarted,
    /// Their tunnels are to end.
    Blocked(Arc<[IpNet]>),
    PortsClosed(Arc<HashSet<SocketAddr>>),
    KeysRotated,
    /// Answered with the number of tunnels.
    Rekey(oneshot::Sender<usize>),
    Report {
        max_tunnels: usize,
        reply: oneshot::Sender<Report>,
    },
    /// Answered with a copy of its UDP socket.
    Socket(oneshot::Sender<io::Result<OwnedFd>>),
    /// Makes [`super::Worker::run`] return, with nothing ended.
    Pause,
    /// Take no new connections.
    Drain,
    /// Ends the tunnels that need a relay to hear of it, before [`Self::Stop`] ends the relays' own.
    CloseRelayed,
    Stop,
}

/// A packet as it is on the wire.
pub struct Captured {
    pub at: SystemTime,
    pub path: Path,
    pub outgoing: bool,
    pub bytes: Box<[u8]>,
}

pub struct Report {
    pub protocol: Counters,
    pub port: PortCounters,
    pub tunnel_count: usize,
    pub tunnels: Vec<TunnelInfo>,
    /// Without those to and from relays.
    pub connections: usize,
    /// Some of the servers that have stopped answering.
    pub silent_servers: Vec<Identity>,
    pub buffered_bytes: u64,
    pub reserved_bytes: u64,
    /// Free buffers, which outlast even a short burst by a second.
    pub pooled_bytes: u64,
    /// First packets dropped because key agreements could not keep up.
    pub first_packets_shed: u64,
    /// Packets that a capture was too slow for.
    pub capture_dropped: u64,
}
