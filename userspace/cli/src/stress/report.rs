//! What `stress` prints.

use super::honest::Tally;
use crate::commands::table;
use minimalt_api::Status;
use minimalt_api::status::Counts;
use serde::Serialize;
use std::time::Duration;

pub(super) const FORMAT: u32 = 0;

#[derive(Serialize)]
pub(super) struct Report {
    pub format: u32,
    pub config: Option<String>,
    pub datapath: String,
    /// Why it is not XDP, if the configuration asks for that.
    pub fallback_reason: Option<String>,
    pub workers: usize,
    pub floods: Vec<Flood>,
}

#[derive(Serialize)]
pub(super) struct Flood {
    kind: &'static str,
    seconds: f64,
    packets: u64,
    /// The gate's verdicts, those on honest packets included.
    at_gate: u64,
    /// Hostile packets that a worker had to look at.
    reached_daemon: u64,
    /// A share of one core.
    daemon_cpu: f64,
    puzzle_bits: Option<u8>,
    honest_tried: usize,
    honest_served: usize,
    median_ms: Option<f64>,
    p99_ms: Option<f64>,
    /// `None` if the established connection broke.
    stall_ms: Option<f64>,
}

fn sum(counts: &Counts, is_wanted: impl Fn(&str) -> bool) -> u64 {
    counts.iter().filter(|(name, _)| is_wanted(name)).map(|(_, count)| count).sum()
}

fn at_gate(status: &Status) -> u64 {
    sum(&status.gate, |name| !name.starts_with("passed") && name != "solutions_refused")
}

fn reached_daemon(status: &Status) -> u64 {
    let by_protocol = |name: &str| {
        name.starts_with("dropped_") && name != "dropped_duplicate" || name == "first_packets_shed"
    };
    sum(&status.counters, by_protocol)
        + sum(&status.gate_in_daemon, |name| {
            name.starts_with("dropped_") || name == "puzzles_posed"
        })
}

impl Flood {
    pub fn new(
        kind: &'static str,
        (packets, span): (u64, Duration),
        [before, after]: [&Status; 2],
        daemon_cpu: f64,
        honest: Tally,
    ) -> Self {
        let milliseconds = |span: &Duration| span.as_micros() as f64 / 1000.0;
        let percentile = |percent: usize| {
            honest.delays.get(honest.delays.len() * percent / 100).map(milliseconds)
        };
        Self {
            kind,
            seconds: span.as_secs_f64(),
            packets,
            at_gate: at_gate(after) - at_gate(before),
            reached_daemon: reached_daemon(after).saturating_sub(reached_daemon(before)),
            daemon_cpu,
            puzzle_bits: after.puzzle.active.then_some(after.puzzle.bits),
            honest_tried: honest.tried,
            honest_served: honest.delays.len(),
            median_ms: percentile(50),
            p99_ms: percentile(99),
            stall_ms: honest.stall.as_ref().map(milliseconds),
        }
    }

    fn row(&self) -> [String; 9] {
        let rate = |count: u64| format!("{:.0}", count as f64 / self.seconds);
        let time = |value: Option<f64>, none: &str| {
            value.map_or(none.into(), |value| format!("{value:.1}"))
        };
        [
            self.kind.into(),
            rate(self.packets),
            rate(self.reached_daemon),
            format!("{:.0}%", 100.0 * self.daemon_cpu),
            self.puzzle_bits.map_or("-".into(), |bits| bits.to_string()),
            format!("{}/{}", self.honest_served, self.honest_tried),
            time(self.median_ms, "-"),
            time(self.p99_ms, "-"),
            time(self.stall_ms, "broke"),
        ]
    }
}

impl Report {
    pub fn to_text(&self) -> String {
        let heading = [
            "FLOOD",
            "PACKETS/S",
            "TO DAEMON/S",
            "CPU",
            "BITS",
            "SERVED",
            "MEDIAN MS",
            "99% MS",
            "STALL MS",
        ];
        let Self { datapath, workers, .. } = self;
        let settings = self.config.as_deref().unwrap_or("the defaults");
        let reason =
            self.fallback_reason.as_ref().map(|why| format!(" ({why})")).unwrap_or_default();
        let floods = table(heading, self.floods.iter().map(Flood::row));
        format!(
            "settings: {settings}\ndatapath: {datapath}{reason}\nworkers: {workers}\n\n{floods}"
        )
    }
}
