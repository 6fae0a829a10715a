//! `cargo xtask`: whatever is too long or too showy to be a test.

mod addresses;
mod bench;
mod delay;
mod dist;
mod drivers;
mod flood;
mod fuzz;
mod names;
mod path;
mod prove;
mod sim;
mod soak;
mod table;
mod vm;
mod wireguard;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use std::env;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Names the daemon once it is built, so that the run as root builds nothing.
const BINARY_VARIABLE: &str = "MINIMALT_BINARY";

#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Measure both datapaths beside TCP, TLS, QUIC and other tunnels
    Bench(Box<bench::Options>),
    /// Measure goodput, delay and fairness on bad paths, beside TCP and quinn
    Path(path::Options),
    /// Flood us, quinn and wireguard-go in a lab of its own, while honest clients call
    Flood(flood::Options),
    /// Measure the access router, and bulk with one-time addresses
    Addresses(addresses::Options),
    /// Measure what max_delay saves in packets, and costs in time
    Delay(delay::Options),
    /// Measure a directory's memory and lookup rate
    Names(names::Options),
    /// Run daemons through churn, rekeys, reloads and link flaps
    Soak(soak::Options),
    /// Build the Debian packages, for this machine and for arm64
    Dist(dist::Options),
    /// The part of `dist --check` that needs root
    #[command(hide = true)]
    TryInstalled { way: dist::Way },
    /// Install and upgrade the package under systemd and Debian's own kernel, in QEMU
    Vm(vm::Options),
    /// Run the daemon on emulated NICs, under several kernels
    Drivers(drivers::Options),
    /// Run the fuzz targets
    Fuzz(fuzz::Options),
    /// Run the simulator over many seeds
    Sim(sim::Options),
    /// Run the symbolic models and the exhaustive checks
    Prove(prove::Options),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Bench(options) => {
            let peers = build_helper("minimalt-peers")?;
            bench::run(&daemon_as_root()?, &peers, &options)
        }
        Task::Path(options) => {
            let peers = build_helper("minimalt-peers")?;
            path::run(&daemon_as_root()?, &peers, &options)
        }
        Task::Flood(options) => {
            let peers = build_helper("minimalt-peers")?;
            flood::run(&daemon_as_root()?, &peers, &options)
        }
        Task::Addresses(options) => addresses::run(&daemon_as_root()?, &options),
        Task::Delay(options) => delay::run(&daemon_as_root()?, &options),
        Task::Names(options) => names::run(&daemon_as_root()?, &options),
        Task::Soak(options) => soak::run(&daemon_as_root()?, &options),
        Task::Dist(options) => dist::run(&options),
        Task::TryInstalled { way } => dist::check::run(&daemon_as_root()?, way),
        Task::Vm(options) => {
            let package = dist::package(dist::Target::Host)?;
            vm::run(&daemon_as_root()?, &package, &options)
        }
        Task::Drivers(options) => drivers::run(&daemon_as_root()?, &options),
        Task::Fuzz(options) => fuzz::run(&options),
        Task::Sim(options) => sim::run(&options),
        Task::Prove(options) => prove::run(&options),
    }
}

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is in the repository")
}

fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(repository());
    cargo
}

fn build_daemon() -> Result<PathBuf> {
    if let Some(binary) = env::var_os(BINARY_VARIABLE) {
        return Ok(binary.into());
    }
    let mut cargo = cargo();
    // The same packages as `cargo build --release`, so that no dependency is built twice.
    cargo.args(["build", "--quiet", "--release", "--bin", "minimalt"]);
    ensure!(cargo.status()?.success(), "the daemon does not build");
    Ok(env::current_exe()?.with_file_name("minimalt"))
}

/// Under sudo, with all that it needs built.
fn has_started_over() -> bool {
    env::var_os(BINARY_VARIABLE).and(env::var_os("SUDO_UID")).is_some()
}

/// One of the workspace's programs, built by itself and in the same profile as this one.
fn build_helper(package: &str) -> Result<PathBuf> {
    let program = env::current_exe()?.with_file_name(package);
    if !has_started_over() {
        let profile = if cfg!(debug_assertions) { "dev" } else { "release" };
        let arguments = ["build", "--quiet", "--profile", profile, "--package", package];
        ensure!(cargo().args(arguments).status()?.success(), "{package} does not build");
    }
    Ok(program)
}

/// Builds as the user, then starts over under sudo if need be.
fn daemon_as_root() -> Result<PathBuf> {
    let binary = build_daemon()?;
    if minimalt_lab::is_privileged() {
        return Ok(binary);
    }
    ensure!(env::var_os("SUDO_UID").is_none(), "even root cannot make network namespaces here");
    let mut sudo = Command::new("sudo");
    sudo.arg(format!("{BINARY_VARIABLE}={}", binary.display())).arg(env::current_exe()?);
    Err(sudo.args(env::args_os().skip(1)).exec())
        .context("the lab needs root, and sudo does not run")
}
