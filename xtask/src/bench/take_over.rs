//! Target 9: how long a take-over holds traffic up.

use super::handshakes::NO_PUZZLES;
use super::report::{Report, Series};
use super::targets::{Bound, Verdict};
use super::{Bench, Tunnelled, wire_lab};
use crate::table::{self, figure, percentile};
use anyhow::{Context, Result, ensure};
use minimalt_lab::{Daemon, Datapath, Lab};
use minimalt_workload::load::exchange;
use serde_json::json;
use socket2::Socket;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Each has a connection open, and so a socket in each daemon.
const TUNNELS: usize = 1000;
const LIMIT_MS: f64 = 100.0;
/// The successor rekeys every tunnel once it runs, which may hold traffic up too.
const AFTERMATH: Duration = Duration::from_secs(1);
const BETWEEN_EXCHANGES: Duration = Duration::from_micros(500);

/// What the successor has logged, in milliseconds.
fn logged_pause(daemon: &Daemon) -> Result<f64> {
    let log = daemon.process.log();
    let (_, rest) = log.rsplit_once("paused_us=").context("the successor logged no pause")?;
    Ok(rest.split_whitespace().next().unwrap_or_default().parse::<f64>()? / 1000.0)
}

/// The slowest exchange from the successor's start until all has settled, in milliseconds.
fn stall(lab: &Lab, server: &mut Daemon, connection: &Socket) -> Result<f64> {
    let is_over = AtomicBool::new(false);
    let keep_talking = || {
        lab.client.join();
        let mut longest = Duration::ZERO;
        while !is_over.load(Relaxed) {
            let started = Instant::now();
            exchange(connection)?;
            longest = longest.max(started.elapsed());
            std::thread::sleep(BETWEEN_EXCHANGES);
        }
        Ok(longest.as_secs_f64() * 1000.0)
    };
    std::thread::scope(|scope| {
        // The successor is started from this thread, since it is killed when its starter ends.
        let (talker, taken) = (scope.spawn(keep_talking), server.take_over());
        std::thread::sleep(AFTERMATH);
        is_over.store(true, Relaxed);
        taken.and(talker.join().expect("it does not panic"))
    })
}

fn measure(bench: &Bench, datapath: Datapath) -> Result<[Series; 2]> {
    let lab = wire_lab()?;
    let mut pair = Tunnelled::for_bench(bench, &lab, datapath, "", NO_PUZZLES)?;
    let way = pair.way(true)?;
    let connections = (0..TUNNELS).map(|_| way.open(None)).collect::<Result<Vec<_>>>()?;
    let [mut pauses, mut stalls] = <[Series; 2]>::default();
    for _ in 0..bench.options.rounds() {
        stalls.0.push(stall(&lab, &mut pair.server, &connections[0])?);
        pauses.0.push(logged_pause(&pair.server)?);
        connections.iter().try_for_each(exchange).context("a connection was lost")?;
    }
    let left = pair.server.count("tunnel_count");
    ensure!(left == TUNNELS as u64, "there are {left} tunnels");
    Ok([pauses, stalls])
}

pub(super) fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let headings = ["datapath", "pause, ms", "longest", "slowest exchange, ms", "longest"];
    let mut rows = vec![headings.map(String::from).to_vec()];
    for (name, datapath) in [("xdp", Datapath::Xdp), ("udp", Datapath::Udp)] {
        bench.progress(format_args!("take-overs on {name}"));
        let [pauses, stalls] = measure(bench, datapath)?;
        let cells = [&pauses, &stalls].map(|it| [it.to_string(), figure(percentile(&it.0, 1.0))]);
        rows.push([&[name.into()], cells.as_flattened()].concat());
        let entry =
            json!({ "datapath": name, "pause_ms": pauses.json(), "stall_ms": stalls.json() });
        report.record("take_over", entry);
        report.verdicts.push(Verdict {
            item: 9,
            what: format!("{name}, slowest exchange in any take-over, ms"),
            ours: percentile(&stalls.0, 1.0).into(),
            against: "the limit".into(),
            reference: LIMIT_MS.into(),
            bound: Bound::AtMost(1.0),
        });
    }
    println!("\nTaking over a server with {TUNNELS} tunnels, each with a connection");
    table::print(&rows);
    Ok(())
}
