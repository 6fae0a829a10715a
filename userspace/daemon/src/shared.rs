//! What the workers and the control plane share, and the messages between them.

use crate::address::Host;
use crate::config::Policy;
use crate::descriptors::{Descriptors, Victim};
use crate::known::{Known, KnownNames};
use crate::request::{Connect, Mode, Order};
use crate::roles::Directory;
use crate::services::Offers;
use crate::worker::Migration;
use arc_swap::{ArcSwap, ArcSwapOption};
use foldhash::HashMap;
use minimalt_client::{Code, Refusal};
use minimalt_directory::{Answer, Question};
use minimalt_io::{Arrival, PortCounters, Steering};
use minimalt_proto::wire::puzzle::Solution;
use minimalt_proto::{
    ConnectionKey, Counters, Failure, Found, HostKeys, Identity, Path, PendingProbe, PuzzleJob,
    ResetCode, ServiceName, Target, TunnelInfo,
};
use minimalt_sodium::SigningKey;
use socket2::Socket;
use std::sync::mpsc::{SyncSender, TrySendError};
use std::sync::{Arc, PoisonError, RwLock};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};

const MAX_HOMES: usize = 65_536;

pub struct Shared {
    pub policy: ArcSwap<Policy>,
    pub names: KnownNames,
    pub directory: Directory,
    pub offers: Offers,
    pub descriptors: Descriptors,
    /// The workers that shared tunnels have moved to.
    pub homes: RwLock<HashMap<Arc<Target>, usize>>,
    pub host_keys: ArcSwapOption<HostKeys>,
    pub steering: Arc<Steering>,
    pub mailboxes: Vec<Mailbox>,
    pub control: mpsc::Sender<Errand>,
    pub solver: SyncSender<(usize, PuzzleJob)>,
}

impl Shared {
    /// All connections to one server share a tunnel, so they go to one worker.
    pub fn mailbox_for(&self, target: &Target) -> usize {
        let moved_to =
            self.homes.read().unwrap_or_else(PoisonError::into_inner).get(target).copied();
        moved_to.unwrap_or(usize::from(target.identity.0[0]) % self.mailboxes.len())
    }

    pub fn set_home(&self, target: Arc<Target>, worker: usize) {
        let mut homes = self.homes.write().unwrap_or_else(PoisonError::into_inner);
        // A server whose home is forgotten gets a second tunnel, and the first goes idle.
        if homes.len() >= MAX_HOMES {
            homes.clear();
        }
        homes.insert(target, worker);
    }
}

/// An application that has sent its line.
pub struct Caller {
    pub socket: Socket,
    pub uid: u32,
    pub mode: Mode,
    /// What it sent after the line.
    pub early: Plaintext,
    /// It came to a `forward`'s listener, and knows nothing of the API.
    pub via: Option<Arc<Forward>>,
}

impl Caller {
    pub fn refuse(&self, refusal: &Refusal) {
        match &self.via {
            Some(forward) => forward.report(refusal),
            None => _ = say(&self.socket, &refusal.to_line()),
        }
    }
}

/// Where the callers of a listener go, whose socket an admin has handed over.
pub struct Forward {
    pub line: Connect,
    pub uid: u32,
    /// Why connections failed, for its owner's log. It is closed once the owner has gone.
    pub reports: mpsc::Sender<String>,
}

impl Forward {
    pub fn report(&self, failure: impl std::fmt::Display) {
        if let Ok(room) = self.reports.try_reserve() {
            room.send(failure.to_string());
        }
    }
}

/// For the first line on a socket, which always fits its buffer. False if the other end has gone.
pub fn say(socket: &Socket, line: &str) -> bool {
    socket.send_with_flags(line.as_bytes(), libc::MSG_NOSIGNAL).is_ok_and(|sent| sent == line.len())
}

/// An application's bytes, wiped when dropped.
#[derive(Default)]
pub struct Plaintext(pub Box<[u8]>);

impl Drop for Plaintext {
    fn drop(&mut self) {
        minimalt_sodium::wipe(&mut self.0);
    }
}

pub fn overloaded() -> Refusal {
    Code::Busy.because("the daemon has too many requests waiting")
}

pub fn refusal_for(failure: Failure) -> Refusal {
    let code = match failure {
        _ if failure.may_have_delivered() => Code::UnknownOutcome,
        Failure::Refused(ResetCode::Busy) => Code::Busy,
        Failure::Refused(_) | Failure::Incompatible | Failure::NeedsOneTimeIds => Code::Refused,
        Failure::KeyLivesTooLong { .. } | Failure::ServerRevoked => Code::Untrusted,
        Failure::Timeout => Code::Timeout,
        Failure::NoRoute => Code::NotFound,
        Failure::InvalidKey => Code::BadRequest,
        _ => Code::Busy,
    };
    code.because(failure)
}

/// Where a host is. A certified name comes with its record, which spares the probe.
#[derive(Clone)]
pub enum Route {
    Bare(Arc<Target>),
    Certified(Arc<Known>),
}

impl Route {
    pub fn target(&self) -> &Arc<Target> {
        match self {
            Self::Bare(target) => target,
            Self::Certified(known) => &known.target,
        }
    }
}

/// What is asked of a host, once it has been found.
pub struct Wish {
    pub service: ServiceName,
    pub user: Option<Arc<SigningKey>>,
    pub own_tunnel: bool,
}

/// A packet as it is on the wire.
pub struct Tapped {
    pub at: std::time::SystemTime,
    pub path: Path,
    pub outgoing: bool,
    pub bytes: Box<[u8]>,
}

/// To a worker.
pub enum Mail {
    Connect(Caller, Route, Wish),
    /// A connection of the daemon's own. With no question, it only keeps the tunnel warm.
    Call(Route, Wish, Option<Question>, oneshot::Sender<Result<Answer, Refusal>>),
    /// To an [`Errand::Question`].
    Answer(ConnectionKey, Answer),
    /// There is a new policy. Answered with the number of connections reset.
    Reloaded(oneshot::Sender<usize>),
    Forward(Socket, Arc<Forward>),
    ForwardEnded(Arc<Forward>),
    Tap(mpsc::Sender<Tapped>),
    /// An ACCEPT, matched with one of this worker's connections in a backlog.
    Accept(Caller, ServiceName, ConnectionKey),
    /// The service that a connection was waiting for has gone.
    Withdrawn(ConnectionKey),
    /// A newcomer on another worker needs its descriptor.
    Evict(Victim),
    Lookup(Arc<Target>, oneshot::Sender<Result<Box<Found>, Failure>>),
    Inquiry(Box<PendingProbe>),
    Migration(Box<Migration>),
    /// One that reached another worker while its tunnel was opening or moving.
    Packet(Arrival, Box<[u8]>),
    Solved(PuzzleJob, Option<Solution>),
    NetworkChanged,
    /// Their tunnels are to end.
    Blocked(Arc<[ipnet::IpNet]>),
    PortsClosed(Arc<foldhash::HashSet<std::net::SocketAddr>>),
    KeysRotated,
    Rekey(oneshot::Sender<usize>),
    Report {
        max_tunnels: usize,
        reply: oneshot::Sender<Report>,
    },
    Drain,
    Stop,
}

#[derive(Default)]
pub struct Report {
    pub protocol: Counters,
    pub port: PortCounters,
    pub tunnel_count: usize,
    pub tunnels: Vec<TunnelInfo>,
    pub connections: usize,
    pub buffered_bytes: u64,
    pub reserved_bytes: u64,
    /// Free buffers, which outlast even a short burst by a second.
    pub pooled_bytes: u64,
    /// First packets dropped because key agreements could not keep up.
    pub first_packets_shed: u64,
    /// Packets that a capture was too slow for.
    pub capture_dropped: u64,
}

pub struct Mailbox {
    pub sender: SyncSender<Box<Mail>>,
    pub waker: Arc<mio::Waker>,
}

impl Mailbox {
    /// For the control plane and the solver. A worker never waits for them, so this wait is short.
    pub fn send(&self, mail: Mail) {
        if self.sender.send(Box::new(mail)).is_ok() {
            self.wake();
        }
    }

    /// For workers, which must not wait for each other.
    pub fn try_send(&self, mail: Mail) -> Result<(), Box<Mail>> {
        self.sender.try_send(Box::new(mail)).map(|()| self.wake()).map_err(|error| match error {
            TrySendError::Full(mail) | TrySendError::Disconnected(mail) => mail,
        })
    }

    fn wake(&self) {
        // An eventfd fails only once its worker has gone.
        let _ = self.waker.wake();
    }
}

/// From a worker to the control plane.
pub enum Errand {
    Order(Caller, Order),
    /// A CONNECT whose host must be found first.
    Resolve(Caller, Host, Wish),
    /// What a peer asks of this directory, where the store alone cannot answer.
    Question {
        worker: usize,
        connection: ConnectionKey,
        asker: Option<Identity>,
        question: Question,
        turn: OwnedSemaphorePermit,
    },
}
