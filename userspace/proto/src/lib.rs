//! MinimaLT as a state machine. An [`Endpoint`] takes packets and the time in, and gives packets,
//! events and a deadline out. `docs/protocol.md` is the specification.

#![forbid(unsafe_code)]

mod config;
mod connection;
mod context;
mod endpoint;
mod event;
mod host_keys;
mod identity;
mod lazy;
pub mod limits;
mod platform;
mod probe;
mod ranges;
mod rate_limiter;
mod records;
mod rekey;
mod seen_tokens;
mod shares;
mod spare;
mod stream;
mod time;
mod token_pool;
mod transport;
mod tunnel;
mod users;
pub mod wire;

pub use config::Config;
pub use connection::{ConnectionKey, Request, SendState, Status};
pub use endpoint::{Delivery, Endpoint, MovedTunnel, PendingProbe, Received, SharedState};
pub use event::{
    Counters, Event, Failure, Found, Incoming, LookupId, MoveHint, PuzzleJob, TunnelInfo,
};
pub use host_keys::HostKeys;
pub use identity::{Identity, IdentityError, ServiceName, ServiceNameError, SessionId, Target};
pub use platform::{PacketSink, Path, Platform};
pub use rate_limiter::RateLimiter;
pub use shares::{Admission, Holder, Holdings};
pub use stream::Framing;
pub use time::Time;
pub use wire::rpc::ResetCode;
