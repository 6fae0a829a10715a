//! How `xtask bench` drives a load. Once it has printed `ready`, the load reads lines of `WORKLOAD
//! SECONDS`, and answers each with the number of full handshakes, that of resumed ones, and a sample.

use anyhow::{Context, Result};
use minimalt_workload::{Sample, Workload};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// Full handshakes and resumed ones since the last report. In QUIC, resumed means accepted 0-RTT.
static HANDSHAKES: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

pub fn count_handshake(resumed: bool) {
    HANDSHAKES[usize::from(resumed)].fetch_add(1, Relaxed);
}

pub fn announce() {
    println!("ready");
}

pub fn next() -> Result<Option<(Workload, Duration)>> {
    let Some(line) = std::io::stdin().lines().next().transpose()? else { return Ok(None) };
    let (name, seconds) = line.split_once(' ').context("expected WORKLOAD SECONDS")?;
    let workload = Workload::named(name).context("no such workload")?;
    Ok(Some((workload, Duration::try_from_secs_f64(seconds.parse()?)?)))
}

pub fn report(sample: Sample) {
    let [full, resumed] = HANDSHAKES.each_ref().map(|count| count.swap(0, Relaxed));
    println!("{full} {resumed} {sample}");
}
