//! One measurement: what was done, in how long, and how busy the two cores were.

use anyhow::{Context, Result, bail};
use std::fmt;
use std::str::FromStr;
use std::time::{Duration, Instant};

/// The unit of `/proc/stat`.
const TICKS_PER_SECOND: f64 = 100.0;

#[derive(Debug, Clone, Copy)]
pub struct Sample {
    /// Operations, or bytes in a bulk transfer.
    pub count: f64,
    pub seconds: f64,
    /// Busy seconds of the client's core and the server's. Whole cores are counted, so that no
    /// transport hides work in the kernel or in another process.
    pub busy: [f64; 2],
    /// The seconds within which 99% of the operations ended, or zero if they were not timed.
    pub p99: f64,
}

impl Sample {
    pub fn rate(&self) -> f64 {
        self.count / self.seconds
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { count, seconds, busy: [client, server], p99 } = self;
        write!(f, "{count} {seconds} {client} {server} {p99}")
    }
}

impl FromStr for Sample {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_whitespace().map(str::parse).collect::<Result<Vec<_>, _>>()?[..] {
            [count, seconds, client, server, p99] => {
                Ok(Self { count, seconds, busy: [client, server], p99 })
            }
            _ => bail!("{text:?} is not a sample"),
        }
    }
}

pub struct Stopwatch {
    idle: [f64; 2],
    pub started: Instant,
}

/// The kernel times idleness exactly, where it only samples the other states.
fn idle_seconds() -> Result<[f64; 2]> {
    let stat = std::fs::read_to_string("/proc/stat")?;
    let idle = |cpu: &str| {
        let line = stat.lines().find_map(|line| line.strip_prefix(cpu));
        let idle_and_waiting = line.context("this needs two CPUs")?.split(' ').skip(3).take(2);
        let ticks: f64 = idle_and_waiting.map(str::parse::<f64>).sum::<Result<_, _>>()?;
        anyhow::Ok(ticks / TICKS_PER_SECOND)
    };
    Ok([idle("cpu0 ")?, idle("cpu1 ")?])
}

impl Stopwatch {
    pub fn start() -> Result<Self> {
        Ok(Self { idle: idle_seconds()?, started: Instant::now() })
    }

    pub fn stop(&self, count: usize) -> Result<Sample> {
        let (seconds, idle) = (self.started.elapsed().as_secs_f64(), idle_seconds()?);
        let busy = [0, 1].map(|cpu| (seconds - (idle[cpu] - self.idle[cpu])).max(0.0));
        Ok(Sample { count: count as f64, seconds, busy, p99: 0.0 })
    }

    /// With the time of each operation, of which there is at least one.
    pub fn stop_with(&self, mut times: Vec<Duration>) -> Result<Sample> {
        let sample = self.stop(times.len())?;
        let rank = (times.len() * 99).div_ceil(100) - 1;
        Ok(Sample { p99: times.select_nth_unstable(rank).1.as_secs_f64(), ..sample })
    }
}
