//! How each interface is served, for the status and the log.

use crate::nic::Device;
use crate::{AttachMode, SendMode};
use minimalt_io::SetupError;
use std::fmt;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct XdpInfo {
    pub mode: AttachMode,
    /// Why the gate is not in a dispatcher, which other programs could join.
    pub alone_reason: Option<String>,
    pub queues: u32,
    pub zero_copy_queues: u32,
    /// Why the others copy.
    pub copy_reason: Option<String>,
    /// Why the daemon sends the gate's puzzles.
    pub puzzles_reason: Option<&'static str>,
    pub send: SendMode,
    pub max_packet: usize,
}

/// One device of a configured interface, or an interface that has none.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct InterfaceReport {
    pub interface: String,
    pub device: Option<DeviceName>,
    pub xdp: Option<XdpInfo>,
    /// Why it did not get the mode that was asked for.
    pub fallback: Option<SetupError>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceName {
    pub index: u32,
    pub name: String,
    pub driver: String,
}

impl From<&Device> for DeviceName {
    fn from(Device { link, driver, .. }: &Device) -> Self {
        Self { index: link.index, name: link.name.clone(), driver: driver.name.clone() }
    }
}

impl InterfaceReport {
    /// For the log.
    pub fn warning(&self, reason: &SetupError) -> String {
        let is_native = self.xdp.as_ref().is_some_and(|xdp| xdp.mode == AttachMode::Native);
        format!(
            "{} {self}: {}",
            if is_native { "using" } else { "falling back to" },
            reason.on_one_line()
        )
    }

    pub(crate) fn by_udp(interface: &str, reason: SetupError) -> Self {
        Self { interface: interface.into(), device: None, xdp: None, fallback: Some(reason) }
    }
}

impl fmt::Display for InterfaceReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.device.as_ref().map_or(&self.interface, |device| &device.name);
        match &self.xdp {
            Some(xdp) => write!(f, "{} XDP on {name}", xdp.mode.name()),
            None => write!(f, "UDP on {name}"),
        }
    }
}

/// Packets that the gate let in and that no worker read.
#[derive(Debug, Clone, Copy, Default)]
pub struct Losses {
    /// A socket's ring was full.
    pub overflow: u64,
    /// They reached no socket, or one that was closed before they were read.
    pub undelivered: u64,
}

#[derive(Debug, Default)]
pub struct Report {
    /// In the order of the configuration.
    pub interfaces: Vec<InterfaceReport>,
    pub losses: Losses,
}
