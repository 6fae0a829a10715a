//! Moves packets between the network and the workers.
//!
//! [`Datapath::bind`] opens UDP sockets behind the gate in Rust. `minimalt_xdp::open` returns the same
//! type with a gate in the kernel too. Each worker gets a [`Port`], which reads and sends through
//! its [`Carrier`]s. All threads share the [`Steering`], which configures the gates.

#[doc(hidden)]
#[rustfmt::skip]
pub mod bindings;
mod carrier;
mod datapath;
pub mod descriptors;
mod error;
mod gate;
pub mod handover;
pub mod netlink;
mod port;
mod routes;
mod steering;
mod sys;
mod udp;

pub use carrier::{Batch, Carrier, Ingress, PortCounters, Received};
pub use datapath::{BoundSockets, Datapath, MAX_WORKERS, Options, WorkerIo};
pub use error::SetupError;
pub use gate::{
    Counter, Decision, Gate, GateStats, Mark, PuzzleMode, Secrets, Settings, SolutionMemory,
};
pub use netlink::NetworkWatcher;
pub use port::{Arrival, CarrierId, Port, PortHandle};
pub use routes::{Route, Routes, ip_and_udp_headers};
pub use steering::{
    KernelGate, KernelTable, MAX_BLOCKED_PREFIXES, Steering, TokenState, TunnelTable,
};
pub use sys::{is_signal_ignored, now, raise_with_default_action, set_busy_poll, trim_heap};
pub use udp::{Udp, allow_absent_address};
