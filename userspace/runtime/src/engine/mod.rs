//! Workers that drive the protocol over carriers, and what they share. [`crate::Endpoint`] is one
//! [`Application`] of them, and the daemon is another. This module may change in any version.

mod addresses;
mod command;
mod defence;
mod exchanges;
mod frames;
mod mailbox;
mod maintenance;
mod node;
mod plaintext;
pub mod ranges;
mod readiness;
mod refusal;
mod solver;
mod worker;

pub use addresses::{preferred_address, reachable_addresses, wildcard};
pub use command::{Captured, Report, WorkerCommand};
pub use defence::Defence;
pub use exchanges::{ExchangeError, Exchanges, send_last};
pub use frames::FrameWriter;
pub use maintenance::Maintenance;
pub use node::{Node, NodeConfig, WorkerParts};
pub use plaintext::Plaintext;
pub(crate) use readiness::Readiness;
pub use refusal::{parse_service, refusal_for};
pub use worker::{Application, Core, Worker};
