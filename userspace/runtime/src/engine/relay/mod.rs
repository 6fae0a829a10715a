//! Relays. A host that cannot be reached keeps a tunnel to one, which lends it a public port and
//! passes packets between that port and the tunnel.

mod callers;
mod client;
mod lease;
mod server;

pub(super) use client::RelayClients;
pub use lease::SavedLease;
pub use server::{Relay, RelayCounts, RelaySettings};

pub const SERVICE: &str = "minimalt.relay";
