//! The helper process, which keeps the privilege to attach the gate when an interface changes.

use crate::privileges;
use anyhow::Result;
use std::io;

pub fn run_helper(interfaces: &[String]) -> Result<()> {
    let drop_privileges = |shares| privileges::keep_for_attaching(shares).map_err(io::Error::other);
    Ok(minimalt_xdp::serve_helper(interfaces, drop_privileges)?)
}
