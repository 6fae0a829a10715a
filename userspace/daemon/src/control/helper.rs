//! The helper process, which keeps the privilege to attach the gate when an interface changes.

use super::privileges;
use anyhow::Result;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use std::io;

pub fn run_helper(interfaces: &[String]) -> Result<()> {
    prctl::set_name(c"minimalt-helper")?;
    prctl::set_dumpable(false)?;
    // A signal to the whole group is for the daemon. The helper must outlast it, to detach the gate.
    SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM])
        .thread_block()?;
    let drop_privileges = |shares| privileges::keep_for_attaching(shares).map_err(io::Error::other);
    Ok(minimalt_datapath::serve_helper(interfaces, drop_privileges)?)
}
