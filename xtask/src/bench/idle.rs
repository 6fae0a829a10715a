//! Target 7: what idle tunnels cost a server.

use super::crowd::{self, COHORT, Cohort, Errand};
use super::handshakes::{NO_PUZZLES, anonymous};
use super::matrix::{heading, rate, take_turn};
use super::report::{Report, Series};
use super::targets::{Bound, Verdict};
use super::{Bench, Tunnelled, wire_lab};
use crate::table::{self, figure};
use anyhow::{Context, Result, ensure};
use minimalt_lab::{Daemon, Datapath, Lab};
use minimalt_proto::PostQuantum;
use minimalt_workload::Workload;
use serde_json::json;
use std::fs;
use std::time::{Duration, Instant};

/// No timer fires during the run. What rekeying would cost is measured by itself, and added.
const NO_TIMERS: &str = "idle_timeout = '1h'\nrekey_interval = '1h'\nephemeral_interval = '1h'";
/// The timer for proving an address fires once even if it was proved. That is a cost of opening, so
/// rest begins after it.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// Room for the active tunnel.
const SPARE_TUNNELS: usize = 64;
/// About this many cohorts, from the oldest to the newest, keep their keys and later rekey.
const WITNESSES: usize = 150;
const REKEYING_AT_ONCE: usize = 8;
const MIXING_AT_ONCE: usize = 48;
/// The size that the limits on memory and CPU are for. Larger crowds are compared with it.
const JUDGED: usize = 100_000;
const ACTIVE: [Workload; 2] = [Workload::Exchanges, Workload::Bulk];

struct Costs {
    tunnels: usize,
    /// For each tunnel.
    daemon_bytes: f64,
    map_bytes: f64,
    /// Percentages of one core: at rest, and for rekeying each tunnel at the default interval.
    resting_cpu: f64,
    rekeying_cpu: f64,
    /// For each active workload: with the idle tunnels, and without.
    active: [[Series; 2]; 2],
}

/// The kernel's account of the daemon's largest map, which is that of the tunnels.
fn map_memory(daemon: &Daemon) -> Result<f64> {
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", daemon.process.id()))?;
    let locked = descriptors.flatten().filter_map(|descriptor| {
        let info =
            fs::read_to_string(descriptor.path()).ok().filter(|i| i.contains("map_type:"))?;
        info.lines().find_map(|line| line.strip_prefix("memlock:")?.trim().parse::<u64>().ok())
    });
    Ok(locked.max().context("the daemon holds no map")? as f64)
}

/// Returns the witnesses. The other clients fall silent, which is all that the server sees of any.
fn populate(bench: &Bench, lab: &Lab, errand: &Errand, cohorts: usize) -> Result<Vec<Cohort>> {
    // Their sockets close, and ICMP would have the server end their tunnels a minute later.
    lab.client.run(
        "nft 'add table ip lab; add chain ip lab out { type filter hook output priority 0; };
         add rule ip lab out icmp type destination-unreachable drop'",
    )?;
    let (mut witnesses, mut settled) = (Vec::new(), 0usize);
    let mut retire = |cohort| {
        if settled.is_multiple_of(cohorts.div_ceil(WITNESSES)) {
            witnesses.push(cohort);
        }
        settled += 1;
        if settled.is_multiple_of(cohorts.div_ceil(5)) {
            bench.progress(format_args!("{} idle tunnels", settled * COHORT));
        }
    };
    // A server gives one source 1,000 exchanges a second, so only the first tunnels have one.
    let (mixed, classical) = (
        cohorts.min(JUDGED.div_ceil(COHORT)),
        Errand { post_quantum: PostQuantum::Off, ..errand.clone() },
    );
    crowd::drive((0..mixed).map(|_| errand.prepare()), MIXING_AT_ONCE, &mut retire)
        .and_then(|_| {
            crowd::drive((mixed..cohorts).map(|_| classical.prepare()), usize::MAX, retire)
        })
        .with_context(|| fs::read_to_string(lab.path("server.log")).unwrap_or_default())?;
    Ok(witnesses)
}

fn measure(bench: &Bench, wanted: usize) -> Result<Costs> {
    let (options, cohorts) = (bench.options, wanted.div_ceil(COHORT).max(1));
    let (tunnels, [lab, empty_lab]) = (cohorts * COHORT, [wire_lab()?, wire_lab()?]);
    // All come from one source, which may not take the reserve of one in 32.
    let capacity = (tunnels + SPARE_TUNNELS) * 32 / 31;
    let config = format!(
        "{NO_TIMERS}\n{NO_PUZZLES}\nmax_tunnels = {capacity}\nconnect_timeout = '{CONNECT_TIMEOUT:?}'"
    );
    let crowded = Tunnelled::for_bench(bench, &lab, Datapath::Xdp, "", &config)?;
    let empty = Tunnelled::for_bench(bench, &empty_lab, Datapath::Xdp, "", NO_TIMERS)?;
    let (server, errand) = (&crowded.server, Errand { lasting: true, ..anonymous(&crowded)? });
    bench.progress(format_args!("{tunnels} tunnels to process {}", server.process.id()));

    // An endpoint cannot leave its thread, so all that needs the witnesses happens here.
    let (daemon_bytes, resting_cpu, rekey_seconds) = lab.client.enter(|| {
        let witnesses = populate(bench, &lab, &errand, cohorts)?;
        std::thread::sleep(CONNECT_TIMEOUT);
        let (started, before) = (Instant::now(), server.process.cpu_time());
        std::thread::sleep(
            (20 * options.span()).clamp(Duration::from_secs(2), Duration::from_secs(10)),
        );
        let resting = (server.process.cpu_time() - before).div_duration_f64(started.elapsed());
        let grown = server.process.memory().saturating_sub(empty.server.process.memory());

        let (expected, rekeys) = (witnesses.len() * COHORT, server.count("rekeys"));
        let before = server.process.cpu_time();
        crowd::drive(witnesses.into_iter().map(|w| Ok(w.rekey())), REKEYING_AT_ONCE, drop)?;
        let (spent, rekeys) = (server.process.cpu_time() - before, server.count("rekeys") - rekeys);
        ensure!(rekeys == expected as u64, "{rekeys} of {expected} idle tunnels rekeyed");
        Ok((grown as f64 / tunnels as f64, 100.0 * resting, spent.as_secs_f64() / rekeys as f64))
    })?;

    let mut drivers = [crowded.driver(&lab)?, empty.driver(&empty_lab)?];
    let mut active: [[Series; 2]; 2] = Default::default();
    for _ in 0..options.rounds() {
        for (workload, rates) in ACTIVE.into_iter().zip(&mut active) {
            for (driver, rates) in drivers.iter_mut().zip(rates) {
                rates.0.push(rate(workload, &take_turn(driver, workload, options.span())?));
            }
        }
    }
    let left = server.count("tunnel_count");
    ensure!(left > tunnels as u64, "only {left} of {tunnels} idle tunnels and one active stayed");
    let interval = minimalt_proto::Config::default().rekey_interval.as_secs_f64();
    Ok(Costs {
        tunnels,
        daemon_bytes,
        map_bytes: map_memory(server)? / capacity as f64,
        resting_cpu,
        rekeying_cpu: 100.0 * rekey_seconds * tunnels as f64 / interval,
        active,
    })
}

impl Costs {
    fn bytes(&self) -> f64 {
        self.daemon_bytes + self.map_bytes
    }

    fn cpu_per_100_000(&self) -> f64 {
        (self.resting_cpu + self.rekeying_cpu) * JUDGED as f64 / self.tunnels as f64
    }

    /// The first crowd is held to the limits, and each later one to the first.
    fn verdicts(&self, first: &Self) -> Vec<Verdict> {
        let verdict = |what: &str, ours, against: &str, reference, bound| Verdict {
            item: 7,
            what: format!("{} idle: {what}", figure(self.tunnels as f64)),
            ours,
            against: against.into(),
            reference,
            bound,
        };
        let (against, bytes, cpu) = match std::ptr::eq(self, first) {
            true => ("the limit".into(), 2000.0, 2.0),
            false => (
                format!("at {}", figure(first.tunnels as f64)),
                first.bytes(),
                first.cpu_per_100_000(),
            ),
        };
        let within = Bound::AtMost(1.0);
        let mut verdicts = vec![
            verdict(
                "bytes each, daemon and map",
                self.bytes().into(),
                &against,
                bytes.into(),
                within,
            ),
            verdict(
                "% CPU per 100,000, with rekeys",
                self.cpu_per_100_000().into(),
                &against,
                cpu.into(),
                within,
            ),
        ];
        verdicts.extend(ACTIVE.into_iter().zip(&self.active).map(|(workload, [with, without])| {
            let (what, least) = (heading(workload), Bound::AtLeast(0.9));
            verdict(what, with.clone(), "with none", without.clone(), least)
        }));
        verdicts
    }
}

pub(super) fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let crowds = bench.options.idle_tunnels().iter().map(|tunnels| measure(bench, *tunnels));
    let crowds = crowds.collect::<Result<Vec<_>>>()?;
    let headings = ["idle tunnels", "daemon, B each", "map, B each", "% CPU at rest", "% to rekey"];
    let headings = headings.into_iter().chain(ACTIVE.map(heading));
    let mut rows = vec![headings.map(String::from).collect()];
    for costs in &crowds {
        let Costs { tunnels, daemon_bytes, map_bytes, resting_cpu, rekeying_cpu, active } = costs;
        let figures = [*tunnels as f64, *daemon_bytes, *map_bytes, *resting_cpu, *rekeying_cpu];
        let rates = active.iter().map(|[with, without]| format!("{with}, from {without}"));
        rows.push(figures.into_iter().map(figure).chain(rates).collect());
        let [exchanges, bulk] = active
            .each_ref()
            .map(|[with, without]| json!({ "with": with.json(), "without": without.json() }));
        report.record(
            "idle",
            json!({
                "tunnels": tunnels, "daemon_bytes_each": daemon_bytes, "map_bytes_each": map_bytes,
                "resting_cpu_percent": resting_cpu, "rekeying_cpu_percent": rekeying_cpu,
                "exchanges": exchanges, "bulk": bulk,
            }),
        );
        report.verdicts.extend(costs.verdicts(&crowds[0]));
    }
    println!(
        "\nIdle tunnels. Rekeying is measured on a sample, and scaled to the default interval"
    );
    table::print(&rows);
    Ok(())
}
