//! Runs the arm64 package's daemon under qemu-user, against this machine's, on the loopback.
//! qemu-user passes on neither `bpf` nor AF_XDP, so this tries the UDP datapath alone.

use super::check::{check_echo, write_script};
use super::target::ARM64_ROOT;
use anyhow::{Context, Result, ensure};
use minimalt_lab::{Daemon, Echo, Lab, output};
use std::path::Path;
use std::process::Command;

const TRANSFER_BYTES: usize = 4 << 20;

fn transfer(client: &Path, server: &Path, version: u8) -> Result<()> {
    let lab = Lab::loopback()?;
    let echo = Echo::start(lab.path("echo.sock"))?;
    let both = format!("versions = [{version}]\npost_quantum = 'require'\n");
    let config = format!("listen = '127.0.0.1:0'\n{both}{}", echo.config());
    let (server, client) =
        (Daemon::server(&lab, server, &config)?, Daemon::client(&lab, client, &both)?);
    let address = server.address();
    check_echo(&client, &address, TRANSFER_BYTES)?;
    output(&mut client.cli(&["rekey"]))?;
    check_echo(&client, &address, TRANSFER_BYTES)?;
    let tunnel = &server.status()["tunnels"][0];
    let is_as_asked = tunnel["box_version"] == version && tunnel["post_quantum"] == true;
    ensure!(is_as_asked, "the tunnel is not as configured: {tunnel}");
    Ok(())
}

pub fn run(package: &Path, native: &Path) -> Result<()> {
    output(Command::new("qemu-aarch64").arg("--version")).context("apt install qemu-user")?;
    let root = tempfile::tempdir()?;
    output(Command::new("dpkg-deb").arg("--extract").arg(package).arg(root.path()))?;
    let (binary, emulated) = (root.path().join("usr/bin/minimalt"), root.path().join("emulated"));
    write_script(&emulated, &format!("qemu-aarch64 -L {ARM64_ROOT} '{}'", binary.display()))?;
    for version in [0, 1] {
        println!("Box version {version}, with arm64 as the server and then as the client:");
        transfer(native, &emulated, version)?;
        transfer(&emulated, native, version)?;
    }
    Ok(())
}
