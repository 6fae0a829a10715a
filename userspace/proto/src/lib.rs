//! MinimaLT as a state machine. An [`Endpoint`] takes packets and the time in, and gives packets,
//! events and a deadline out. `docs/protocol.md` is the specification.

#![forbid(unsafe_code)]

mod chunk;
mod config;
mod connection;
mod context;
mod counters;
mod endpoint;
mod error;
mod event;
mod exchange_budget;
mod handles;
mod holdings;
mod host;
mod host_keys;
mod identity;
mod key_share;
mod lazy;
pub mod limits;
mod memory;
mod platform;
mod probe;
mod ranges;
mod rate_limiter;
mod records;
mod rekey;
mod searches;
pub mod snapshot;
mod stream;
mod time;
mod timers;
mod token_pool;
mod transport;
mod tunnel;
mod users;
pub mod wire;

pub use config::{Algorithm, Config, Placement};
pub use connection::{Request, SendState, Status};
pub use counters::Counters;
pub use endpoint::{Delivery, Endpoint, MovedTunnel, Received, SharedState};
pub use error::Failure;
pub use event::{
    Event, Found, Incoming, LookupId, MoveHint, PathKind, PendingProbe, PuzzleJob, Rejection,
    TunnelInfo,
};
pub use handles::ConnectionKey;
pub use holdings::{Admission, Holder, Holdings};
pub use host_keys::{EphemeralKeys, HostKeys};
pub use identity::{Identity, IdentityError, ServiceName, ServiceNameError, SessionId, Target};
pub use platform::{Addresses, Ecn, Origin, PacketSink, Path, Platform, Via};
pub use rate_limiter::RateLimiter;
pub use searches::{Attempt, Seen};
pub use stream::Framing;
pub use time::Time;
pub use wire::record::PostQuantum;
pub use wire::rpc::ResetCode;
