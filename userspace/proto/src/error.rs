use crate::snapshot::{Reason, read_reason};
use crate::wire::Malformed;
use crate::wire::rpc::ResetCode;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// Why a connection or lookup failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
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
    #[error(
        "the server does not offer post-quantum keys, and post_quantum = \"require\" here; upgrade \
         the server, or set it to \"auto\" there"
    )]
    NeedsPostQuantum,
    #[error(
        "the server requires post-quantum keys, and post_quantum = \"off\" here; set it to \"auto\""
    )]
    ServerNeedsPostQuantum,
    #[error(
        "the server answered, but then did not finish the post-quantum exchange; it may be \
         overloaded or down, or the path may drop packets of 1,200 bytes"
    )]
    ExchangeTimeout,
    #[error("the server broke the protocol before the request was sent")]
    ServerBrokeProtocol,
    #[error("the server's key is revoked")]
    ServerRevoked,
    #[error("this end is at its limit of {0}")]
    LocalLimit(#[serde(deserialize_with = "read_reason")] Reason),
    #[error("this end aborted it before it was sent")]
    Aborted,
    #[error("the server takes no new tunnels at present")]
    ServerFull,
    #[error("the server demands a {bits}-bit puzzle; raise puzzle.max_bits to solve it")]
    PuzzleTooHard { bits: u8, sent: bool },
    #[error("the request may or may not have reached the service: {0}")]
    UnknownOutcome(#[serde(deserialize_with = "read_reason")] Reason),
    #[error("the connection was reset: {0}")]
    Reset(#[serde(deserialize_with = "read_reason")] Reason),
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

/// Why an authentic packet is not acknowledged.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reject {
    /// A cap is reached. The peer will send the contents again.
    NotNow,
    /// The peer broke the protocol, and the tunnel ends.
    Violation,
}

/// The result of handling an authentic packet, or a part of one.
pub(crate) type Result<T = (), E = Reject> = std::result::Result<T, E>;

impl From<Malformed> for Reject {
    fn from(_: Malformed) -> Self {
        Self::Violation
    }
}
