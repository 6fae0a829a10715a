//! Moves packets between the network and the workers: the XDP gate and AF_XDP where they can be
//! had, and always a kernel UDP socket behind the same gate in Rust.

#![allow(unsafe_code, reason = "this crate is the boundary to BPF and AF_XDP")]

mod allocations;
mod batch;
mod busy_poll;
mod descriptors;
mod ethernet;
mod filter;
mod gate;
mod interface;
mod maps;
mod netlink;
mod next_hops;
mod port;
mod program;
mod setup;
mod steering;
mod table;
mod udp;
mod xsk;

pub use allocations::CountingAllocator;
pub use busy_poll::set_busy_poll;
pub use descriptors::receive_descriptor;
pub use ethernet::NextHop;
pub use gate::{Decision, Gate};
pub use maps::{Counter, GateStats, PuzzleMode, Secrets, Settings};
pub use netlink::{Change, Netlink};
pub use port::{Port, PortCounters, SendMode};
pub use program::{AttachMode, Program, TestRun, XdpAction};
pub use setup::{Datapath, MAX_WORKERS, Options, Preference, SetupError, XdpInfo};
pub use steering::{MAX_BLOCKED_PREFIXES, Steering};
pub use table::TunnelTable;
pub use xsk::Xsk;

use minimalt_proto::Time;
use nix::time::{ClockId, clock_gettime};
use std::time::Duration;

/// The clock of the gate and the protocol. It counts suspended time.
pub fn now() -> Time {
    let since_boot = clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has this clock");
    Time::ZERO + Duration::from(since_boot)
}
