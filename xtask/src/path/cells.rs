//! The paths of the grid.

use minimalt_lab::Faults;
use std::time::Duration;

pub(super) struct Cell {
    pub name: String,
    pub faults: Faults,
    /// The rate for the second and fourth quarters of the measurement.
    pub other_rate: Option<u64>,
}

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub(super) fn link(megabits: u64, rtt_ms: u64) -> Faults {
    Faults { delay: ms(rtt_ms) / 2, rate: Some(megabits * 1_000_000), ..Faults::default() }
}

fn cell(megabits: u64, rtt_ms: u64, detail: &str, change: impl FnOnce(&mut Faults)) -> Cell {
    let mut faults = link(megabits, rtt_ms);
    change(&mut faults);
    Cell { name: format!("{megabits} Mb/s, {rtt_ms} ms{detail}"), faults, other_rate: None }
}

pub(super) fn all() -> Vec<Cell> {
    vec![
        cell(1, 50, "", |_| {}),
        cell(10, 600, "", |_| {}),
        cell(30, 1, ", 5 ms queue", |path| path.queue = Some(ms(5))),
        cell(30, 50, "", |_| {}),
        cell(30, 50, ", 1% loss", |path| path.loss = 0.01),
        cell(30, 50, ", 5% loss", |path| path.loss = 0.05),
        cell(30, 50, ", 1% loss in bursts of 10", |path| (path.loss, path.loss_burst) = (0.001, 9)),
        cell(30, 50, ", 1% 10 ms late", |path| path.late = (0.01, ms(10))),
        cell(30, 50, ", 10 ms jitter", |path| path.jitter = ms(10)),
        cell(30, 50, ", 5 ms queue", |path| path.queue = Some(ms(5))),
        cell(30, 50, ", 1 s queue", |path| path.queue = Some(ms(1000))),
        cell(30, 50, ", ECN marks from 10 ms", |path| path.marks_after = Some(ms(10))),
        cell(30, 50, ", policer", |path| path.polices = true),
        Cell { other_rate: Some(5_000_000), ..cell(30, 50, ", falling to 5 and back", |_| {}) },
        cell(100, 200, "", |_| {}),
        cell(1000, 10, "", |_| {}),
    ]
}
