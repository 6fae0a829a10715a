//! What the configuration asks of the datapath.

use crate::{AttachMode, SendMode, Sharing};
use minimalt_proto::wire::header::KnockKey;
use std::net::SocketAddr;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Preference {
    Auto,
    Xdp,
    Udp,
}

/// Who sends the puzzles that the XDP gate demands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PuzzleSender {
    Gate,
    Daemon,
}

#[derive(Clone)]
pub struct Options {
    pub listen: SocketAddr,
    pub interfaces: Vec<String>,
    pub preference: Preference,
    /// `None` is native, and with [`Preference::Xdp`] generic after that.
    pub attach: Option<AttachMode>,
    /// `None` takes the faster for the socket's mode.
    pub send: Option<SendMode>,
    /// `None` tries it.
    pub zero_copy: Option<bool>,
    /// `None` is the gate on the drivers where that is known to work.
    pub puzzles: Option<PuzzleSender>,
    pub sharing: Sharing,
    /// `None` takes one for each queue, up to the number of CPUs, or one for a client.
    pub workers: Option<u8>,
    /// `None` for a host that only connects.
    pub knock: Option<KnockKey>,
    pub first_packets_per_worker: u32,
    pub max_ids: u32,
    /// Tunnels that may use one-time IDs. With none, the gates take no tokens.
    pub max_slots: u32,
}

impl Options {
    /// The interfaces that get a gate.
    pub fn gated(&self) -> &[String] {
        if self.preference == Preference::Udp { &[] } else { &self.interfaces }
    }
}
