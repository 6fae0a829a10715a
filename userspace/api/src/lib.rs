//! What goes over the daemon's Unix socket, and its one codec. `docs/api.md` is the specification.

pub mod reply;
mod request;
pub mod status;

pub use request::{ApiCommand, Connect, Line, Mode, PuzzleMode, Request, parse_prefix};
pub use status::Status;

use std::path::PathBuf;

pub const SYSTEM_SOCKET: &str = "/run/minimalt/api.sock";

/// An environment variable that names a path. Empty counts as unset.
pub fn path_from_env(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Where a user's own daemon listens.
pub fn user_socket() -> Option<PathBuf> {
    let base = path_from_env("XDG_RUNTIME_DIR").or_else(|| path_from_env("XDG_STATE_HOME"));
    let base = base.or_else(|| Some(path_from_env("HOME")?.join(".local/state")))?;
    Some(base.join("minimalt/api.sock"))
}
