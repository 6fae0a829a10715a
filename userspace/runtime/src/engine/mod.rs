//! Workers that drive the protocol over carriers, and what they share. [`crate::Endpoint`] is one
//! [`Application`] of them, and the daemon is another. This module may change in any version.

mod access_router;
mod addresses;
mod advertising;
mod bridge;
mod command;
mod defence;
mod exchanges;
mod frames;
mod link;
mod mailbox;
mod maintenance;
mod node;
mod plaintext;
pub mod ranges;
mod readiness;
mod refusal;
pub mod relay;
mod relay_wire;
pub mod site;
mod snapshot;
mod solver;
mod tcp;
mod whereabouts;
mod worker;

pub use addresses::{preferred_address, reachable_addresses, wildcard};
pub use command::{Captured, Report, WorkerCommand};
pub use defence::Defence;
pub use exchanges::{ExchangeError, Exchanges, send_last};
pub use frames::FrameWriter;
pub use link::{Link, OnDatagram, Sender};
pub use maintenance::Maintenance;
pub use node::{Node, NodeConfig, WorkerParts};
pub use plaintext::Plaintext;
pub(crate) use readiness::Readiness;
pub use refusal::{explained_refusal, parse_service, refusal_for};
pub use snapshot::SavedNode;
pub use tcp::{TcpAcceptor, Terminal, bind_tcp};
pub use whereabouts::Whereabouts;
pub(crate) use worker::Spin;
pub use worker::{Application, Core, MAX_SPIN, SavedWorker, Worker};
