//! Target 14: the CPU that daemons with their default settings use at a modest rate, beside socat.

use super::link::Link;
use super::report::{Report, Series};
use super::service::LOCAL;
use super::targets::{Bound, Verdict};
use super::{Bench, forwarders, ours};
use crate::table;
use anyhow::Result;
use minimalt_lab::{Datapath, Lab, Process};
use minimalt_workload::Way;
use minimalt_workload::load::exchange;
use nix::time::ClockId;
use nix::unistd::Pid;
use serde_json::json;
use socket2::Socket;
use std::any::Any;
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(1);
/// A round lasts a second, so that it holds all that the daemon does once a second.
const EXCHANGES: u32 = 1000;

struct Relay {
    name: &'static str,
    connection: Socket,
    processes: Vec<u32>,
    /// Microseconds of all the processes for an exchange.
    cpu: Series,
    _running: Box<dyn Any>,
    lab: Lab,
}

impl Relay {
    fn new(name: &'static str, lab: Lab, processes: Vec<u32>, running: impl Any) -> Result<Self> {
        Link::Wire.settle(&lab)?;
        let connection = lab.client.enter(|| Way::tcp(LOCAL).open(None))?;
        let (cpu, _running) = (Series::default(), Box::new(running));
        Ok(Self { name, connection, processes, cpu, _running, lab })
    }

    fn measure(&mut self) -> Result<()> {
        let used = || {
            let of = |id: &u32| ClockId::pid_cpu_clock_id(Pid::from_raw(*id as i32))?.now();
            self.processes.iter().map(|id| Ok(Duration::from(of(id)?))).sum::<Result<Duration>>()
        };
        let (before, started, connection) = (used()?, Instant::now(), &self.connection);
        self.lab.client.enter(|| {
            (0..EXCHANGES).try_for_each(|count| {
                std::thread::sleep((INTERVAL * count).saturating_sub(started.elapsed()));
                exchange(connection)
            })
        })?;
        self.cpu.0.push(1e6 * ((used()? - before) / EXCHANGES).as_secs_f64());
        Ok(())
    }
}

pub(super) fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    bench.progress(format_args!("CPU at 1,000 exchanges a second"));
    let lab = Link::Wire.build()?;
    let socat = forwarders::socat(&lab)?;
    let mut relays =
        vec![Relay::new("socat", lab, socat.0.iter().map(Process::id).collect(), socat)?];
    for (name, datapath) in [("forward-udp", Datapath::Udp), ("forward-xdp", Datapath::Xdp)] {
        let lab = Link::Wire.build()?;
        let forward = ours::forward(bench, &lab, datapath, "")?;
        relays.push(Relay::new(name, lab, forward.processes.clone(), forward)?);
    }
    for _ in 0..bench.options.rounds() {
        relays.iter_mut().try_for_each(Relay::measure)?;
    }

    println!("\nAt 1,000 exchanges a second: µs of CPU for each, in the processes of both ends");
    let mut rows = vec![vec![String::new(), "µs".into()]];
    for Relay { name, cpu, .. } in &relays {
        rows.push(vec![name.to_string(), cpu.to_string()]);
        report.record("modest", json!({ "transport": name, "cpu_us": cpu.json() }));
    }
    table::print(&rows);
    report.verdicts.extend(relays[1..].iter().map(|ours| Verdict {
        item: 14,
        what: format!("{}, µs of CPU at 1,000 exchanges/s", ours.name),
        ours: ours.cpu.clone(),
        against: relays[0].name.into(),
        reference: relays[0].cpu.clone(),
        bound: Bound::AtMost(1.5),
    }));
    Ok(())
}
