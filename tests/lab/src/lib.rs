//! Builds small networks out of namespaces and veth pairs, and runs daemons in them.
//!
//! The namespaces have no names and no route out. They exist only while this process or its children
//! hold them, and the children die with the thread that started them, so nothing outlives a failure.

mod daemon;
mod frames;
mod hop;
mod internet;
mod namespace;
mod process;
mod service;
mod sites;
mod sniffer;
mod taps;
mod topology;

pub use daemon::{Daemon, Datapath};
pub use frames::Disguise;
pub use hop::{Captured, Faults, Hop};
pub use internet::{Internet, Nat, Site};
pub use minimalt_flood::{first_packet, shaped_packet, udp_frame};
pub use namespace::{Namespace, is_privileged};
pub use nix::sys::signal::Signal;
pub use process::{Process, output, pin_thread};
pub use service::Echo;
pub use sites::{RoutedSite, Sites};
pub use sniffer::Sniffer;
pub use taps::Taps;
pub use topology::{CLIENT, CLIENT_V6, INTERFACE, Lab, Offloads, PORT, SERVER, SERVER_V6};

use anyhow::{Result, bail};
use std::time::{Duration, Instant};

/// How long anything may take before it counts as hung. No test measures speed by it.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn wait_for(what: &str, mut holds: impl FnMut() -> bool) -> Result<()> {
    let started = Instant::now();
    while !holds() {
        if started.elapsed() > PATIENCE {
            bail!("gave up waiting for {what}");
        }
        std::thread::sleep(
            (started.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(100)),
        );
    }
    Ok(())
}
