//! Targets 3 and 8: the server's rate of new tunnels, and their spread over its workers.

use super::crowd::{self, COHORT, Errand, NO_SERVICE};
use super::report::{Report, Series};
use super::targets::{Bound, Verdict};
use super::{Bench, Tunnelled, wire_lab};
use crate::table::{self, figure};
use anyhow::{Context, Result, ensure};
use minimalt_lab::{Datapath, INTERFACE, Lab, Offloads};
use minimalt_sodium::{Secret, SigningKey, agree, public_key};
use minimalt_workload::Sample;
use serde_json::json;
use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Otherwise the gate would pace the generator with puzzles.
pub const NO_PUZZLES: &str = "puzzle.first_packets_per_second = 1000000";
/// Sizes a run. It lasts longer than the span if the server is slower than this.
const NOMINAL_RATE: f64 = 50_000.0;
/// The bare rate is taken for this long before each run, and again after it.
const BARE_SPAN: Duration = Duration::from_millis(60);
const SPREAD_COHORTS: usize = 100;

pub fn anonymous(pair: &Tunnelled) -> Result<Errand> {
    Ok(Errand {
        server: pair.server.key.parse()?,
        service: "bench".parse()?,
        user: None,
        lasting: false,
        post_quantum: minimalt_proto::PostQuantum::default(),
    })
}

/// The server opens the tunnel, checks the user if there is one, and answers with no service's help.
fn tunnel_alone(pair: &Tunnelled) -> Result<Errand> {
    Ok(Errand { service: NO_SERVICE.parse()?, ..anonymous(pair)? })
}

fn agreements_per_second(span: Duration) -> f64 {
    let (secret, public) = (Secret::random(), public_key(&Secret::random()));
    let (started, mut count) = (Instant::now(), 0.0);
    while count == 0.0 || started.elapsed() < span {
        black_box(agree(&secret, black_box(&public)));
        count += 1.0;
    }
    count / started.elapsed().as_secs_f64()
}

/// Every first packet is made before the clock starts. `ready` runs just before it does.
fn burst(
    lab: &Lab,
    pair: &Tunnelled,
    errand: &Errand,
    cohorts: usize,
    ready: impl FnOnce() + Send,
) -> Result<Sample> {
    let opened = || pair.server.count("counters/tunnels_opened");
    let before = opened();
    let sample = lab.client.enter(|| {
        let prepared: Vec<_> = (0..cohorts).map(|_| errand.prepare()).collect::<Result<_>>()?;
        ready();
        // Freeing them is left until the clock has stopped.
        let mut done = Vec::new();
        crowd::drive(prepared.into_iter().map(Ok), usize::MAX, |cohort| done.push(cohort))
    })?;
    let opened = opened() - before;
    ensure!(opened as f64 == sample.count, "{opened} tunnels opened for {}", sample.count);
    Ok(sample)
}

pub(super) fn rate(bench: &Bench, report: &mut Report) -> Result<()> {
    let (lab, span, rounds) = (wire_lab()?, bench.options.span(), bench.options.rounds());
    let pair = Tunnelled::for_bench(bench, &lab, Datapath::Xdp, "", NO_PUZZLES)?;
    let user = Some(Arc::new(SigningKey::from_seed(Secret::random())));
    let errands =
        [tunnel_alone(&pair)?, Errand { user, ..tunnel_alone(&pair)? }, anonymous(&pair)?];
    // This puts the user in the server's cache.
    burst(&lab, &pair, &errands[1], 1, || ())?;

    let cohorts = (span.as_secs_f64() * NOMINAL_RATE / COHORT as f64).max(1.0) as usize;
    let mut bare: [Series; 3] = Default::default();
    let mut samples = [Vec::new(), Vec::new(), Vec::new()];
    for round in 1..=rounds {
        for ((errand, samples), bare) in errands.iter().zip(&mut samples).zip(&mut bare) {
            let bare_rate = || lab.server.enter(|| agreements_per_second(BARE_SPAN));
            let mut before = 0.0;
            samples.push(burst(&lab, &pair, errand, cohorts, || {
                let (id, count) = (pair.server.process.id(), cohorts * COHORT);
                bench.progress(format_args!("{round}/{rounds}: {count} tunnels to process {id}"));
                before = bare_rate();
            })?);
            bare.0.push(before.midpoint(bare_rate()));
        }
    }
    let all_bare: Series = bare.iter().flat_map(|rates| rates.0.clone()).collect();

    let headings = ["", "a second", "server's core busy", "generator's core busy"];
    let mut rows = vec![
        headings.map(String::from).to_vec(),
        vec!["bare X25519".into(), all_bare.to_string(), String::new(), String::new()],
    ];
    report.record("handshakes", json!({ "case": "bare X25519", "rate": all_bare.json() }));
    let [beside_anonymous, _, beside_service] = bare;
    let cases = [
        ("anonymous", 0.65, "bare X25519", beside_anonymous),
        ("cached user", 0.9, "anonymous", samples[0].iter().map(Sample::rate).collect()),
        ("with a service on that core", 0.65, "bare X25519", beside_service),
    ];
    for ((case, least, against, reference), samples) in cases.into_iter().zip(samples) {
        let rates: Series = samples.iter().map(Sample::rate).collect();
        let busy = [1, 0].map(|cpu| {
            samples.iter().map(|s| 100.0 * s.busy[cpu] / s.seconds).collect::<Series>().median()
        });
        let [server, generator] = busy.map(|percent| format!("{percent:.0}%"));
        rows.push(vec![format!("new tunnels, {case}"), rates.to_string(), server, generator]);
        report.record(
            "handshakes",
            json!({
                "case": case, "rate": rates.json(),
                "server_busy_percent": busy[0], "generator_busy_percent": busy[1],
            }),
        );
        report.verdicts.push(Verdict {
            item: 3,
            what: format!("new tunnels/s on one server core, {case}"),
            ours: rates,
            against: against.into(),
            reference,
            bound: Bound::AtLeast(least),
        });
    }
    println!(
        "\nEach tunnel opens, gets a verdict on one connection, proves its address and closes"
    );
    table::print(&rows);
    Ok(())
}

/// The packets that the gate has seen on each receive queue.
fn queue_packets(lab: &Lab) -> Result<Vec<u64>> {
    let statistics = lab.server.run(&format!("ethtool -S {INTERFACE}"))?;
    let counts = statistics.lines().filter(|line| line.contains("rx_queue_"));
    let counts = counts.filter_map(|line| line.split_once("_xdp_packets: "));
    Ok(counts.map(|(_, count)| count.parse()).collect::<Result<_, _>>()?)
}

pub(super) fn spread(bench: &Bench, report: &mut Report) -> Result<()> {
    bench.progress(format_args!("two workers and two queues"));
    let lab = Lab::direct(Offloads::Wire, 2)?;
    let config = format!("workers = 2\n{NO_PUZZLES}");
    let pair = Tunnelled::for_bench(bench, &lab, Datapath::Xdp, "", &config)?;
    burst(&lab, &pair, &anonymous(&pair)?, SPREAD_COHORTS, || ())?;
    let status = pair.server.status();
    let workers = status["workers"].as_array().context("the status lists no workers")?;
    let counts: Vec<_> = workers.iter().filter_map(|w| w["handshakes"].as_f64()).collect();
    let queues = queue_packets(&lab)?;
    ensure!(queues.len() == 2 && !queues.contains(&0), "packets by queue: {queues:?}");
    let listed: Vec<_> = counts.iter().copied().map(figure).collect();
    println!("\nHandshakes by worker: {}. Packets by queue: {queues:?}.", listed.join(" and "));
    println!("Whether the packet path shares a lock is a matter of its code, and not measured.");
    report.record("spread", json!({ "handshakes_by_worker": counts, "packets_by_queue": queues }));
    report.verdicts.push(Verdict {
        item: 8,
        what: "handshakes of the less busy worker".into(),
        ours: table::percentile(&counts, 0.0).into(),
        against: "the busier".into(),
        reference: table::percentile(&counts, 1.0).into(),
        bound: Bound::AtLeast(0.9),
    });
    Ok(())
}
