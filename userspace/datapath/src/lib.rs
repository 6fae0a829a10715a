//! Moves packets between the network and the workers: the XDP gate and AF_XDP where they can be
//! had, and always a kernel UDP socket behind the same gate in Rust.

#![allow(unsafe_code, reason = "this crate is the boundary to BPF and AF_XDP")]

mod allocations;
mod attach;
mod batch;
mod busy_poll;
mod crowding;
mod descriptors;
mod error;
mod ethernet;
mod filter;
mod gate;
mod icmp;
mod mapping;
mod maps;
mod netlink;
mod next_hops;
mod nic;
mod options;
mod port;
mod program;
mod request;
mod routes;
mod setup;
mod solutions;
mod steering;
mod supervisor;
mod table;
mod udp;
mod xsk;

pub use allocations::CountingAllocator;
pub use attach::{AttachMode, HELPER_COMMAND, Sharing, is_dispatcher, serve_helper};
pub use busy_poll::set_busy_poll;
pub use descriptors::receive_descriptor;
pub use error::SetupError;
pub use ethernet::NextHop;
pub use gate::{Decision, Gate, Mark};
pub use maps::{Counter, DeviceSettings, GateStats, PuzzleMode, Secrets, Settings};
pub use netlink::{Change, Netlink};
pub use nic::{Device, Feature, Link, Transmit};
pub use options::{Options, Preference, PuzzleSender};
pub use port::{Arrival, Port, PortCounters, SendMode};
pub use program::{Program, TestRun, XdpAction};
pub use routes::Routes;
pub use setup::{Datapath, MAX_WORKERS};
pub use steering::{MAX_BLOCKED_PREFIXES, Steering};
pub use supervisor::{DeviceName, Losses, Report, Served, XdpInfo};
pub use table::TunnelTable;
pub use xsk::Socket;

use minimalt_proto::Time;
use nix::time::{ClockId, clock_gettime};
use std::time::Duration;

/// The clock of the gate and the protocol. It counts suspended time.
pub fn now() -> Time {
    let since_boot = clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has this clock");
    Time::ZERO + Duration::from(since_boot)
}
