//! What an endpoint tells its owner.

use crate::context::{Owner, TunnelKey};
use crate::wire::boxing::Version;
use crate::wire::header::{Role, TunnelId};
use crate::wire::puzzle::Puzzle;
use crate::wire::record::Record;
use crate::{ConnectionKey, Identity, PendingProbe, ResetCode, ServiceName, SessionId};
use std::net::SocketAddr;
use std::time::Duration;

#[derive(Debug)]
pub enum Event {
    /// Answer with `accept` or `reset`, and `release` it in the end.
    Incoming(Incoming),
    /// The connection has a new status, bytes or datagrams to read, or the room or flush that was waited for.
    Changed(ConnectionKey),
    /// A connection was refused because its user's authenticator did not hold.
    AuthenticationFailed {
        service: ServiceName,
        claimed: Identity,
        peer: SocketAddr,
    },
    Found(LookupId, Result<Box<Found>, Failure>),
    /// Solve this away from the packet path, then call `solved`.
    Solve(PuzzleJob),
    /// A probe about a tunnel of another worker. Hand it to that endpoint's `answer`.
    ForwardProbe {
        worker: usize,
        probe: Box<PendingProbe>,
    },
    /// Another worker reads this tunnel's packets. It may be given to `export_tunnel`, or ignored.
    MoveHint(MoveHint),
}

#[derive(Debug, Clone, Copy)]
pub struct MoveHint {
    pub(crate) tunnel: TunnelKey,
    pub worker: u8,
}

#[derive(Debug, Clone, Copy)]
pub struct Incoming {
    pub connection: ConnectionKey,
    pub service: ServiceName,
    /// Proved by its authenticator.
    pub user: Option<Identity>,
    pub peer: SocketAddr,
    pub session: SessionId,
}

/// The caller's name for a lookup.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct LookupId(pub u64);

#[derive(Debug, Clone)]
pub struct Found {
    pub record: Record,
    pub remaining: Duration,
    pub address: SocketAddr,
    pub rtt: Duration,
}

#[derive(Debug, Clone, Copy)]
pub struct PuzzleJob {
    pub puzzle: Puzzle,
    pub(crate) owner: Owner,
    /// The ID that the gate posed it for; `None` inside a tunnel.
    pub(crate) posed_for: Option<TunnelId>,
}

/// Why a connection or lookup failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("{}", refusal(*.0))]
    Refused(ResetCode),
    #[error(
        "no answer from the server; check its key, address and port, and that UDP gets through"
    )]
    Timeout,
    #[error("this host has no route to the server's address")]
    NoRoute,
    #[error("that is not a valid public key; check it for typing errors")]
    InvalidKey,
    #[error("the server offers no box version or key that this host can use")]
    Incompatible,
    #[error(
        "the server's ephemeral key lives for {lifetime:?}, and max_key_lifetime allows {limit:?}; \
         raise that, or shorten the server's ephemeral_interval"
    )]
    KeyLivesTooLong { lifetime: Duration, limit: Duration },
    #[error(
        "the server does not offer one-time IDs; set one_time_ids = true there, or turn \
         require_one_time_ids off here"
    )]
    NeedsOneTimeIds,
    #[error("the server's key is revoked")]
    ServerRevoked,
    #[error("this daemon is at its limit of {0}")]
    LocalLimit(&'static str),
    #[error("the server takes no new tunnels at present")]
    ServerFull,
    #[error("the server demands a {bits}-bit puzzle; raise puzzle.max_bits to solve it")]
    PuzzleTooHard { bits: u8, sent: bool },
    #[error("the request may or may not have reached the service: {0}")]
    UnknownOutcome(&'static str),
    #[error("the connection was reset: {0}")]
    Reset(&'static str),
}

impl Failure {
    /// False promises that the service got nothing, so that a retry is safe.
    pub fn may_have_delivered(&self) -> bool {
        matches!(
            self,
            Self::UnknownOutcome(_) | Self::Reset(_) | Self::PuzzleTooHard { sent: true, .. }
        )
    }
}

fn refusal(code: ResetCode) -> &'static str {
    match code {
        ResetCode::NoSuchService => "the server offers no such service",
        ResetCode::NotAllowed => "the service does not allow this user",
        ResetCode::BadAuthenticator => "the server could not verify this user's key",
        ResetCode::ServiceDown => "the server could not reach the service",
        ResetCode::Busy => "the server is too busy or is shutting down",
        ResetCode::Revoked => "the server has revoked this user's key",
        ResetCode::Aborted | ResetCode::TargetDead => "the server gave up",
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
    pub validated: bool,
    pub version: Version,
    pub generation: u64,
    pub connections: usize,
    pub rtt: Duration,
    pub mtu: usize,
    pub congestion_window: u64,
    pub packets_in_flight: usize,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub age: Duration,
    pub silence: Duration,
}

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
        pub struct Counters {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Counters {
            pub fn named(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($name), self.$name)),*].into_iter()
            }
        }
    };
}

counters! {
    packets_received,
    packets_sent,
    /// Key agreements done as a server, for first packets and probes.
    handshakes,
    /// Key agreements done as a server, for users not seen before.
    user_handshakes,
    probes_answered,
    records_verified,
    tunnels_opened,
    /// Tunnels ended because the client never proved its address.
    never_validated,
    /// Idle tunnels whose client did not answer the liveness puzzle.
    idle_collected,
    connections_opened,
    /// Connections moved to a new tunnel after the old one proved gone.
    connections_resent,
    datagrams_sent,
    datagrams_received,
    /// By this end: a queue was full, a fragment was missing, or the connection had ended.
    datagrams_dropped,
    rekeys,
    moves,
    /// Tunnels that came to this worker because it reads their packets.
    tunnels_migrated,
    /// Ended to make room for a caller that held less.
    connections_evicted,
    tunnels_evicted,
    /// Packets sent under a one-time token.
    tokens_used,
    /// Packets sent under a tunnel's ID, with no data, because its pool was dry.
    token_recoveries,
    data_frames_lost,
    tolls_posed,
    ids_throttled,
    protocol_violations,
    dropped_malformed,
    dropped_unknown,
    dropped_forged,
    dropped_duplicate,
    dropped_replay,
    dropped_full,
    /// Left unacknowledged because a cap was reached; the peer sends their contents again.
    dropped_over_cap,
}
