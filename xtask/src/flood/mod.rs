//! Applies each load in turn to a server in a lab of its own, while honest clients call it.
//!
//! It takes no target. Every source and destination belongs to its own namespaces, which have no
//! route out, and each load stops after a fixed time.

mod costs;
mod honest;
mod loads;
mod replay;

use crate::bench::{Tunnelled, pinned};
use crate::table::{self, figure, percentile};
use anyhow::{Result, ensure};
use honest::Honest;
use loads::{LOADS, Load};
use minimalt_lab::{Datapath, Lab, Offloads, wait_for};
use serde_json::Value;
use std::path::Path;
use std::time::{Duration, Instant};

/// A rate counts as delivered if the gate sees this share of it.
const DELIVERED: f64 = 0.995;
const TRIAL: Duration = Duration::from_secs(1);
const SERVER_CPU: &str = "cpu1 ";

#[derive(clap::Args)]
pub struct Options {
    /// The length of each load
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u64).range(1..=60))]
    seconds: u64,
    /// Only the loads whose names start with this
    #[arg(long, value_name = "NAME")]
    load: Option<String>,
    /// Leave out the UDP datapath
    #[arg(long)]
    xdp_only: bool,
    /// Queues on the link, and workers in the server
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=16))]
    queues: u32,
}

struct Bench {
    pair: Tunnelled,
    lab: Lab,
}

struct Reading {
    time: Instant,
    status: Value,
    server_idle: Duration,
    daemon_cpu: Duration,
}

/// Rates are for one second, and CPU use is a share of one core.
struct Measured {
    offered: f64,
    /// By the gate, less what the honest clients sent.
    seen: f64,
    /// Hostile packets that the daemon had to look at.
    reached_daemon: f64,
    server_cpu: f64,
    daemon_cpu: f64,
    bits: u64,
    honest: honest::Record,
}

fn sum(status: &Value, table: &str, counts: impl Fn(&str) -> bool) -> u64 {
    let entries = status[table].as_object().into_iter().flatten();
    entries.filter(|(name, _)| counts(name)).filter_map(|(_, count)| count.as_u64()).sum()
}

impl Bench {
    fn read(&self) -> Result<Reading> {
        let stat = std::fs::read_to_string("/proc/stat")?;
        let idle_ticks = stat
            .lines()
            .find_map(|line| line.strip_prefix(SERVER_CPU)?.split(' ').nth(3)?.parse().ok());
        Ok(Reading {
            status: self.pair.server.status(),
            time: Instant::now(),
            server_idle: Duration::from_millis(10) * idle_ticks.unwrap_or(0),
            daemon_cpu: self.pair.server.process.cpu_time(),
        })
    }

    fn apply(&self, load: &Load, rate: f64, span: Duration) -> Result<Measured> {
        let honest_sent = || self.pair.client.count("counters/packets_sent");
        let (sent_before, before) = (honest_sent(), self.read()?);
        let (offered, honest) =
            Honest::new(&self.pair, &self.lab)?.during(|| load.send(self, rate, span));
        let (after, honest_packets) = (self.read()?, honest_sent() - sent_before);
        let grown =
            |count: &dyn Fn(&Value) -> u64| (count(&after.status) - count(&before.status)) as f64;
        let seen = grown(&|status| {
            sum(status, "gate", |name| !["passed", "solutions_refused"].contains(&name))
        });
        let refused_by_daemon = |name: &str| {
            name.starts_with("dropped_") && name != "dropped_duplicate"
                || name == "first_packets_shed"
        };
        let judged_by_daemon = |name: &str| name.starts_with("dropped_") || name == "puzzles_posed";
        let reached = grown(&|status| {
            sum(status, "counters", refused_by_daemon)
                + sum(status, "gate_in_daemon", judged_by_daemon)
        });
        let (seconds, wall) = (span.as_secs_f64(), (after.time - before.time).as_secs_f64());
        Ok(Measured {
            offered: offered? as f64 / seconds,
            seen: (seen - honest_packets as f64) / seconds,
            reached_daemon: reached / seconds,
            server_cpu: (1.0 - (after.server_idle - before.server_idle).as_secs_f64() / wall)
                .max(0.0),
            daemon_cpu: (after.daemon_cpu - before.daemon_cpu).as_secs_f64() / wall,
            bits: after.status["puzzle"]["bits"]
                .as_u64()
                .filter(|_| after.status["puzzle"]["active"] == true)
                .unwrap_or(0),
            honest,
        })
    }

    /// Steps down until nothing is lost ahead of the gate.
    fn apply_at_delivered_rate(
        &self,
        load: &Load,
        full: &Measured,
        span: Duration,
    ) -> Result<Measured> {
        let mut rate = full.seen.min(full.offered);
        loop {
            let delivers = |measured: &Measured| measured.seen >= DELIVERED * measured.offered;
            if delivers(&self.apply(load, rate, TRIAL)?) {
                let measured = self.apply(load, rate, span)?;
                if delivers(&measured) {
                    return Ok(measured);
                }
            }
            rate *= 0.7;
            ensure!(rate > 100.0, "the link loses {} at every rate", load.name);
        }
    }

    fn row(&self, name: &str, measured: &Measured) -> Vec<String> {
        let honest = &measured.honest;
        vec![
            name.into(),
            figure(measured.offered),
            format!("{:.1}%", 100.0 * (measured.seen / measured.offered).min(1.0)),
            if measured.reached_daemon == 0.0 {
                "0".into()
            } else {
                figure(measured.reached_daemon)
            },
            format!("{:.0}% ({:.0}%)", 100.0 * measured.server_cpu, 100.0 * measured.daemon_cpu),
            (self.pair.server.process.memory() >> 20).to_string(),
            if measured.bits > 0 { measured.bits.to_string() } else { String::new() },
            format!("{}/{}", honest.latencies_ms.len(), honest.attempts),
            format!(
                "{} / {}",
                figure(percentile(&honest.latencies_ms, 0.5)),
                figure(percentile(&honest.latencies_ms, 0.99))
            ),
            honest
                .longest_stall
                .map_or("BROKE".into(), |stall| figure(stall.as_secs_f64() * 1000.0)),
        ]
    }

    /// How long puzzles go on after a load, checking that a new tunnel then meets none.
    fn calm_down(&self) -> Result<Duration> {
        let ended = Instant::now();
        wait_for("puzzles to end", || self.pair.server.status()["puzzle"]["active"] == false)?;
        let (calm_after, posed) = (ended.elapsed(), self.pair.server.count("gate/puzzles_posed"));
        self.pair.way(true)?.open(Some(minimalt_lab::PATIENCE))?;
        ensure!(
            self.pair.server.count("gate/puzzles_posed") == posed,
            "a puzzle was posed after they ended"
        );
        Ok(calm_after)
    }
}

pub fn run(binary: &Path, options: &Options) -> Result<()> {
    costs::print()?;
    let span = Duration::from_secs(options.seconds);
    for (name, datapath) in [("XDP", Datapath::Xdp), ("UDP", Datapath::Udp)]
        .into_iter()
        .take(2 - usize::from(options.xdp_only))
    {
        let lab = pinned(Lab::direct(Offloads::Wire, options.queues)?)?;
        let workers = format!("workers = {}\n", options.queues);
        let bench = Bench { pair: Tunnelled::start(&lab, binary, datapath, &workers)?, lab };
        bench.lab.add_crowd().and_then(|()| bench.lab.thread_receive_work())?;
        let heading = [
            name,
            "offered/s",
            "at the gate",
            "to daemon/s",
            "CPU (daemon)",
            "MiB",
            "bits",
            "new in 2 s",
            "median / 99%, ms",
            "stall, ms",
        ];
        let (mut rows, mut longest_calm) =
            (vec![heading.map(String::from).to_vec()], Duration::ZERO);
        for load in LOADS
            .iter()
            .filter(|load| options.load.as_ref().is_none_or(|start| load.name.starts_with(start)))
        {
            eprintln!("{name}: {}", load.name);
            let full = bench.apply(load, f64::INFINITY, span)?;
            rows.push(bench.row(load.name, &full));
            if full.seen < DELIVERED * full.offered {
                rows.push(
                    bench.row("  without loss", &bench.apply_at_delivered_rate(load, &full, span)?),
                );
            }
            longest_calm = longest_calm.max(bench.calm_down()?);
        }
        table::print(&rows);
        println!(
            "\nPuzzles ended at most {:.1} s after a load, and the next tunnel met none.",
            longest_calm.as_secs_f64()
        );
    }
    Ok(())
}
