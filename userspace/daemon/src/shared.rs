//! What the workers and the control plane share, and the messages between them.

use crate::address::NamedHost;
use crate::config::Policy;
use crate::request::{Mode, Order};
use crate::services::Offers;
use arc_swap::ArcSwapOption;
use minimalt_client::{Code, Refusal};
use minimalt_datapath::{NextHop, PortCounters, Steering};
use minimalt_proto::wire::puzzle::Solution;
use minimalt_proto::{
    ConnectionKey, Counters, Failure, Found, HostKeys, Inquiry, Path, PuzzleJob, Request,
    ResetCode, Target, TunnelInfo,
};
use socket2::Socket;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, TrySendError};
use tokio::sync::{mpsc, oneshot};

pub struct Shared {
    pub policy: Policy,
    pub offers: Offers,
    pub host_keys: ArcSwapOption<HostKeys>,
    pub steering: Arc<Steering>,
    pub mailboxes: Vec<Mailbox>,
    pub control: mpsc::Sender<Errand>,
    pub solver: SyncSender<(usize, PuzzleJob)>,
}

impl Shared {
    /// All connections to one server share a tunnel, so they go to one worker.
    pub fn mailbox_for(&self, target: &Target) -> usize {
        usize::from(target.identity.0[0]) % self.mailboxes.len()
    }
}

/// An application that has sent its line.
pub struct Caller {
    pub socket: Socket,
    pub uid: u32,
    pub mode: Mode,
    /// What it sent after the line.
    pub early: Plaintext,
}

impl Caller {
    pub fn refuse(&self, refusal: &Refusal) {
        say(&self.socket, &refusal.to_line());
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
        Failure::Refused(_) | Failure::Incompatible => Code::Refused,
        Failure::Timeout => Code::Timeout,
        Failure::NoRoute => Code::NotFound,
        Failure::InvalidKey => Code::BadRequest,
        _ => Code::Busy,
    };
    code.because(failure)
}

/// To a worker.
pub enum Mail {
    Connect(Caller, Request),
    /// An ACCEPT, matched with one of this worker's connections in a backlog.
    Accept(Caller, minimalt_proto::ServiceName, ConnectionKey),
    /// The service that a connection was waiting for has gone.
    Withdrawn(ConnectionKey),
    Lookup(Arc<Target>, oneshot::Sender<Result<Box<Found>, Failure>>),
    Inquiry(Box<Inquiry>),
    Solved(PuzzleJob, Option<Solution>),
    NextHop(Path, Option<NextHop>),
    NetworkChanged,
    NeighboursChanged,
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
    /// First packets dropped because key agreements could not keep up.
    pub first_packets_shed: u64,
    pub allocations: u64,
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
    /// A CONNECT whose host must be found in the DNS first.
    Resolve(Caller, NamedHost, Box<dyn FnOnce(Arc<Target>) -> Request + Send>),
    NextHop {
        worker: usize,
        path: Path,
    },
}
