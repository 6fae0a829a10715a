//! What a gate in the kernel must offer, so that it can be kept in step with the Rust gate.

use crate::bindings::{mlt_config, mlt_sample, mlt_secrets, mlt_tunnel};
use crate::gate::{GateStats, SolutionMemory};
use minimalt_proto::Time;
use minimalt_proto::wire::header::GateKey;
use std::io;

/// `minimalt-xdp` implements this. The packet path calls none of it.
pub trait KernelGate: Send + Sync {
    fn configure(&self, config: &mlt_config, secrets: &mlt_secrets) -> io::Result<()>;

    /// IPv4 prefixes are in their mapped form.
    fn set_blocked(&self, address: [u8; 16], prefix_len: u8, blocked: bool) -> io::Result<()>;

    fn stats(&self) -> GateStats;

    /// When it stops demanding puzzles because of load.
    fn puzzles_until(&self) -> Time;

    /// The sources of some rejected packets.
    fn samples(&self) -> Vec<mlt_sample>;

    /// The memory of `mlt_solutions`.
    fn solutions(&self) -> io::Result<SolutionMemory>;

    fn table(&self) -> io::Result<Box<dyn KernelTable>>;
}

/// One worker's handle on the kernel's tunnel map. It needs no lock.
pub trait KernelTable: Send {
    fn capacity(&self) -> u32;

    /// Prepares for a new key, which [`Self::set`] then gives its entry. False if there is no room.
    fn add(&mut self, key: GateKey) -> bool;

    /// It may take effect only at [`Self::publish`].
    fn set(&mut self, key: GateKey, entry: mlt_tunnel);

    /// False if some entries remain for another try.
    fn publish(&mut self) -> bool;

    /// Each key must have been added.
    fn remove(&mut self, keys: &[GateKey]);
}
