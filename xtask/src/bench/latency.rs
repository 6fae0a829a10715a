//! Target 1 and the paper's Figure 6: one request's time on a path with delay.

use super::driver::Driver;
use super::figure::{self, Curve};
use super::report::{self, Report, Series};
use super::targets::{Bound, Verdict};
use super::transports::{self, SLEEPING};
use super::{Bench, Tunnelled, libraries, pinned};
use crate::table;
use anyhow::{Context, Result};
use minimalt_lab::{Datapath, Faults, Lab, SERVER, output};
use minimalt_workload::Workload::{self, Connections, Tunnels};
use minimalt_workload::{PATIENCE, REPLY, REQUEST};
use serde_json::{Map, json};
use std::net::UdpSocket;
use std::time::{Duration, Instant};

const LEAST_JUDGED_MS: f64 = 10.0;
/// Short paths are cheap to measure and noisy, so each round repeats for about this long.
const ROUND_MS: f64 = 10.0;

/// Each with the index of its driver.
const CASES: [(&str, usize, Workload); 7] = [
    ("new tunnel", 0, Tunnels),
    ("open tunnel", 0, Connections),
    ("tcp", 1, Tunnels),
    ("rustls", 2, Tunnels),
    ("rustls-resumed", 3, Tunnels),
    ("quinn", 4, Tunnels),
    ("quinn-0rtt", 5, Tunnels),
];

/// The exchange in bare datagrams. The hop adds a delay of its own, which this includes.
fn bare_round_trip_ms(lab: &Lab) -> Result<f64> {
    let server = lab.server.enter(|| UdpSocket::bind((SERVER, 0)))?;
    let client = lab.client.enter(|| UdpSocket::bind("0.0.0.0:0"))?;
    client.connect(server.local_addr()?)?;
    [&client, &server].iter().try_for_each(|socket| socket.set_read_timeout(Some(PATIENCE)))?;
    let ready = std::sync::Barrier::new(2);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            lab.server.join();
            ready.wait();
            server.recv_from(&mut [0; 64]).and_then(|(_, from)| server.send_to(&REPLY, from))
        });
        lab.client.enter(|| {
            ready.wait();
            let started = Instant::now();
            client.send(&REQUEST).and_then(|_| client.recv(&mut [0; 64]))?;
            Ok(1000.0 * started.elapsed().as_secs_f64())
        })
    })
}

/// The path's round trip, and each case's time, in milliseconds.
fn measure(
    bench: &Bench,
    lab: &Lab,
    drivers: &mut [Box<dyn Driver>],
    rtt_ms: f64,
) -> Result<(Series, [Series; CASES.len()])> {
    let (mut path, mut times) = (Series::default(), CASES.map(|_| Series::default()));
    let repeats = (ROUND_MS / rtt_ms).clamp(1.0, 10.0) as u32;
    for _ in 0..bench.options.rounds() * repeats {
        path.0.push(bare_round_trip_ms(lab)?);
        for ((name, driver, workload), times) in CASES.iter().zip(&mut times) {
            let sample = drivers[*driver].measure(*workload, Duration::ZERO).context(*name)?;
            times.0.push(1000.0 * sample.seconds);
        }
    }
    Ok((path, times))
}

pub(super) fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let lab = pinned(Lab::routed(1)?)?;
    let pair = Tunnelled::for_bench(bench, &lab, Datapath::Xdp, SLEEPING, "")?;
    let mut drivers = vec![Box::new(pair.driver(&lab)?), transports::tcp(&lab)?];
    for protocol in ["tls", "quic"] {
        for handshake in ["full", "resumed"] {
            drivers.push(libraries::start(bench, &lab, protocol, handshake)?);
        }
    }
    // This also earns the tickets.
    CASES.iter().try_for_each(|(_, driver, workload)| {
        drivers[*driver].warm_up(*workload, Duration::from_millis(50))
    })?;

    let headings = ["delay", "path"].into_iter().chain(CASES.map(|(name, ..)| name));
    let mut rows = vec![headings.map(String::from).collect()];
    let mut curves = CASES.map(|_| Curve::new());
    for &rtt_ms in bench.options.round_trips_ms() {
        bench.progress(format_args!("a request at {rtt_ms} ms"));
        let delay = Duration::try_from_secs_f64(rtt_ms / 2000.0)?;
        lab.hop().set(Faults { delay, ..Faults::default() });
        // The record is known, and with it the round trip.
        output(&mut pair.client.cli(&["ping", "-c", "1", &pair.server.host()]))?;
        let (path, times) = measure(bench, &lab, &mut drivers, rtt_ms)?;

        let cells = [&path].into_iter().chain(&times).map(Series::to_string);
        rows.push([rtt_ms.to_string()].into_iter().chain(cells).collect());
        for (curve, times) in curves.iter_mut().zip(&times) {
            curve.push((path.median(), times.median()));
        }
        let named = CASES.iter().zip(&times).map(|(case, times)| (case.0.into(), times.json()));
        let named = Map::from_iter(named);
        report
            .record("latency", json!({ "delay_ms": rtt_ms, "path_ms": path.json(), "ms": named }));
        if rtt_ms >= LEAST_JUDGED_MS {
            report.verdicts.push(Verdict {
                item: 1,
                what: format!("ms for a request on a new tunnel, at {rtt_ms} ms"),
                ours: times[0].median().into(),
                against: format!("1.05 × {:.2} + 1", path.median()),
                reference: (1.05 * path.median() + 1.0).into(),
                bound: Bound::AtMost(1.0),
            });
        }
    }
    println!(
        "\nms to connect and make one exchange; the path's round trip is measured by bare UDP"
    );
    table::print(&rows);
    let [new, open, tcp, tls, resumed, quic, early] = &curves;
    let svg = figure::draw([new, tcp, tls, quic], [open, tcp, resumed, early]);
    report::save(&bench.options.svg, "figure6.svg", &svg)
}
