//! Attaches the gate: alone by a BPF link, or beside other programs in a dispatcher. The daemon gives
//! up its privileges, so a small helper process does this for it.

pub(crate) mod dispatcher;
mod helper;
mod syscalls;

pub use dispatcher::{Sharing, is_dispatcher};
pub use helper::{HELPER_COMMAND, serve_helper};
pub(crate) use helper::{Helper, Hold};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AttachMode {
    Native,
    Generic,
}

impl AttachMode {
    /// Of the kernel's `XDP_FLAGS`.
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
