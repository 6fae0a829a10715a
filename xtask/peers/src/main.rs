//! The benchmark's two ends over rustls and quinn. It is a program of its own so that neither the
//! daemon nor `xtask` is built with them.
//!
//! `minimalt-peers serve|load tls|quic full|resumed ADDRESS FOLDER`, where the folder holds
//! `cert.pem` and `key.pem`. The load reads lines of `WORKLOAD SECONDS`, and answers each with the
//! number of full handshakes, that of resumed ones, and a sample. For `xtask path`, `upload` sends
//! until it is killed, and `count` serves and prints the bytes that have come. For `xtask flood`, `retry`
//! serves only proven addresses, and `bridge` carries each caller of `FOLDER/quic.sock`.

mod quic;
mod settings;
mod tls;

use anyhow::{Context, Result, bail};
use minimalt_workload::{Sample, Workload};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// Full handshakes and resumed ones since the last report. In QUIC, resumed means accepted 0-RTT.
static HANDSHAKES: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

fn count_handshake(resumed: bool) {
    HANDSHAKES[usize::from(resumed)].fetch_add(1, Relaxed);
}

fn orders() -> impl Iterator<Item = Result<(Workload, Duration)>> {
    std::io::stdin().lines().map(|line| {
        let line = line?;
        let (name, seconds) = line.split_once(' ').context("expected WORKLOAD SECONDS")?;
        let workload = Workload::named(name).context("no such workload")?;
        Ok((workload, Duration::try_from_secs_f64(seconds.parse()?)?))
    })
}

fn report(sample: Sample) {
    let [full, resumed] = HANDSHAKES.each_ref().map(|count| count.swap(0, Relaxed));
    println!("{full} {resumed} {sample}");
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [role, protocol, handshake, address, folder] = &arguments[..] else {
        bail!("`cargo xtask bench` runs this program");
    };
    let (address, folder, resume) = (address.parse()?, Path::new(folder), handshake == "resumed");
    match (role.as_str(), protocol.as_str()) {
        ("serve", "tls") => tls::serve(address, settings::server(folder, resume)?),
        ("load", "tls") => tls::load(address, settings::client(folder, resume)?),
        ("serve", "quic") => quic::run(quic::serve(address, settings::server(folder, resume)?)),
        ("load", "quic") => quic::run(quic::load(address, settings::client(folder, resume)?)),
        ("count", "quic") => quic::run(quic::count(address, settings::server(folder, resume)?)),
        ("upload", "quic") => quic::run(quic::upload(address, settings::client(folder, resume)?)),
        ("retry", "quic") => quic::run(quic::retry(address, settings::server(folder, resume)?)),
        ("bridge", "quic") => quic::run(quic::bridge(
            &folder.join("quic.sock"),
            address,
            settings::client(folder, resume)?,
        )),
        _ => bail!("cannot {role} {protocol}"),
    }
}
