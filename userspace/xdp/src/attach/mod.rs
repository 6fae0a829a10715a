//! Attaches the gate: alone by a BPF link, or beside other programs in a dispatcher. The daemon gives
//! up its privileges, so a small helper process does this for it.

pub(crate) mod dispatcher;
mod helper;

pub use dispatcher::is_dispatcher;
pub(crate) use helper::{Attached, Helper};
pub use helper::{HELPER_COMMAND, serve_helper};
