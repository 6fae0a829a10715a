//! What the configuration asks of XDP.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Preference {
    /// XDP where it works, and UDP elsewhere.
    #[default]
    Auto,
    /// Failing to attach is an error.
    Xdp,
    Udp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum AttachMode {
    Native,
    Generic,
}

impl AttachMode {
    /// Its bit in the kernel's `XDP_FLAGS`.
    pub(crate) fn flag(self) -> u32 {
        match self {
            Self::Generic => 1 << 1,
            Self::Native => 1 << 2,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Generic => "generic",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SendMode {
    Udp,
    /// AF_XDP for a path that arrived by it and whose next hop is on the same device, else UDP.
    Xdp,
    /// As `Xdp` for a packet or two to a busy peer, and UDP with GSO for longer batches.
    Mixed,
}

/// Who sends the puzzles that the XDP gate demands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PuzzleSender {
    Gate,
    Daemon,
}

/// The version of a dispatcher that the gate creates. libxdp joins only one of its own version.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Sharing {
    Off = 0,
    /// libxdp 1.3 to 1.5.
    #[default]
    Version2 = 2,
    /// libxdp 1.6.
    Version3 = 3,
}

#[derive(Debug, Clone, Default)]
pub struct Options {
    pub interfaces: Vec<String>,
    pub preference: Preference,
    /// `None` is native. With [`Preference::Xdp`] it falls back to generic.
    pub attach: Option<AttachMode>,
    /// `None` is AF_XDP for busy peers in zero-copy mode, and otherwise UDP.
    pub send: Option<SendMode>,
    /// `None` tries it.
    pub zero_copy: Option<bool>,
    /// `None` is the gate on the drivers where that is known to work.
    pub puzzles: Option<PuzzleSender>,
    pub sharing: Sharing,
}

impl Options {
    /// The interfaces that get a gate.
    pub fn gated(&self) -> &[String] {
        if self.preference == Preference::Udp { &[] } else { &self.interfaces }
    }
}
