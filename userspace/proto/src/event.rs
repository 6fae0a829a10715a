//! What an endpoint tells its owner.

use crate::Holder;
use crate::Path;
use crate::handles::{Owner, TunnelKey};
use crate::wire::boxing::Version;
use crate::wire::header::{Role, TunnelId};
use crate::wire::prefix::Prefix;
use crate::wire::probe::Question;
use crate::wire::puzzle::Puzzle;
use crate::wire::record::Record;
use crate::{ConnectionKey, Failure, Identity, ResetCode, ServiceName, SessionId};
use minimalt_sodium::Secret;
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;
use std::time::Duration;

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// Answer with `accept` or `reset`, and `release` it in the end.
    Incoming(Incoming),
    /// The connection has a new status or data to read, or the room or flush that was waited for.
    Changed(ConnectionKey),
    /// A connection was refused before the application could see it.
    Rejected {
        service: ServiceName,
        peer: SocketAddr,
        why: Rejection,
    },
    Found(LookupId, Result<Box<Found>, Failure>),
    /// Solve this away from the packet path, then call `solved`.
    Solve(PuzzleJob),
    /// A probe about a tunnel of another worker. Give it to that endpoint's `answer_probe`.
    ForwardProbe {
        worker: usize,
        probe: Box<PendingProbe>,
    },
    /// Another worker reads this tunnel's packets. Give this to `export_tunnel`, or ignore it.
    MoveHint(MoveHint),
}

#[derive(Debug, Clone, Copy, thiserror::Error, Serialize, Deserialize)]
pub enum Rejection {
    /// The caller claimed to be this user.
    #[error("{}", Failure::Refused(ResetCode::BadAuthenticator))]
    Unproved(Identity),
    #[error("post_quantum = \"require\" here, and the caller's release has no post-quantum keys")]
    NotPostQuantum,
}

impl Rejection {
    pub fn claimed_user(self) -> Option<Identity> {
        match self {
            Self::Unproved(user) => Some(user),
            Self::NotPostQuantum => None,
        }
    }
}

/// An authentic probe that is yet to be answered.
#[derive(Debug, Serialize, Deserialize)]
pub struct PendingProbe {
    pub(crate) from: Path,
    pub(crate) id: TunnelId,
    #[serde(with = "crate::snapshot::secret")]
    pub(crate) key: Secret,
    pub(crate) question: Option<Question>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct MoveHint {
    pub(crate) tunnel: TunnelKey,
    pub worker: u8,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Incoming {
    pub connection: ConnectionKey,
    pub service: ServiceName,
    /// Proved by its authenticator.
    pub user: Option<Identity>,
    pub peer: SocketAddr,
    /// Whom it counts against.
    #[serde(default)]
    pub holder: Holder,
    pub session: SessionId,
}

/// Chosen by the caller, to match a lookup with its result.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LookupId(pub u64);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Found {
    pub record: Record,
    pub remaining: Duration,
    pub address: SocketAddr,
    pub by_tcp: bool,
    pub rtt: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct PuzzleJob {
    pub puzzle: Puzzle,
    pub(crate) owner: Owner,
    /// The ID that the gate posed it for; `None` inside a tunnel.
    pub(crate) posed_for: Option<TunnelId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PathKind {
    Direct,
    Relay,
    /// The client uses TCP, to the server or to its relay.
    Tcp,
}

impl PathKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Relay => "relay",
            Self::Tcp => "tcp",
        }
    }
}

#[derive(Debug, Clone)]
pub struct TunnelInfo {
    pub role: Role,
    /// `None` while the tunnel's keys are erased and it waits for a rekey.
    pub id: Option<TunnelId>,
    /// `None` on the server's side, where clients are anonymous.
    pub server: Option<Identity>,
    pub peer: SocketAddr,
    pub path: PathKind,
    pub validated: bool,
    pub version: Version,
    pub generation: u64,
    pub connections: usize,
    pub rtt: Duration,
    pub mtu: usize,
    pub congestion_window: u64,
    /// The peer has confirmed that this end's ECN marks arrive.
    pub ecn: bool,
    /// Its present keys depend on a post-quantum exchange.
    pub post_quantum: bool,
    /// Those of either end.
    pub one_time_addresses: bool,
    /// Set if the peer has them.
    pub peer_prefix: Option<Prefix>,
    pub packets_in_flight: usize,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub age: Duration,
    pub silence: Duration,
}
