//! Every workload over every transport. All are up at once and take turns within each round, so that
//! a noisy minute falls on all alike.

use super::driver::Driver;
use super::link::Link;
use super::report::{Report, Series};
use super::transports::{NEWER_WIREGUARD, TRANSPORTS, Transport};
use super::{Bench, Options, targets};
use crate::table::{self, figure};
use anyhow::{Context, Result};
use minimalt_workload::{Sample, Workload, warm_up};
use serde_json::json;
use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

/// For the last transport's connections to finish closing.
const PAUSE: Duration = Duration::from_millis(10);

pub(super) fn heading(workload: Workload) -> &'static str {
    match workload {
        Workload::Tunnels => "new tunnels/s",
        Workload::Connections => "connections/s",
        Workload::Parallel => "32 at once/s",
        Workload::Exchanges => "exchanges/s",
        Workload::Peers => "64 peers, exchanges/s",
        Workload::Bulk => "bulk Gb/s",
    }
}

/// In the unit of the workload's heading.
pub(super) fn rate(workload: Workload, sample: &Sample) -> f64 {
    if workload == Workload::Bulk { sample.rate() * 8e-9 } else { sample.rate() }
}

pub(super) fn take_turn(
    driver: &mut dyn Driver,
    workload: Workload,
    span: Duration,
) -> Result<Sample> {
    std::thread::sleep(PAUSE);
    driver.warm_up(workload, warm_up(span))?;
    driver.measure(workload, span)
}

#[derive(Default)]
pub(super) struct Cells(BTreeMap<(&'static str, Workload), Vec<Sample>>);

impl Cells {
    pub fn rates(&self, name: &'static str, workload: Workload) -> Option<Series> {
        Some(self.0.get(&(name, workload))?.iter().map(|sample| rate(workload, sample)).collect())
    }

    /// In microseconds.
    fn p99(&self, name: &'static str, workload: Workload) -> Option<Series> {
        let samples = self.0.get(&(name, workload)).filter(|_| workload != Workload::Bulk)?;
        Some(samples.iter().map(|sample| 1e6 * sample.p99).collect())
    }

    /// Microseconds on the client's core and the server's, for an operation or a megabyte.
    fn cpu(&self, name: &'static str, workload: Workload) -> Option<[f64; 2]> {
        let samples = self.0.get(&(name, workload))?;
        let unit = if workload == Workload::Bulk { 1e6 } else { 1.0 };
        let done: f64 = samples.iter().map(|sample| sample.count / unit).sum();
        Some([0, 1].map(|cpu| 1e6 * samples.iter().map(|s| s.busy[cpu]).sum::<f64>() / done))
    }

    fn print(&self, bench: &Bench, cell: impl Fn(&'static str, Workload) -> Option<String>) {
        let has_cells =
            |workload: &_| self.0.keys().any(|(name, _)| cell(name, *workload).is_some());
        let workloads = Vec::from_iter(Workload::ALL.into_iter().filter(has_cells));
        let headings = workloads.iter().map(|workload| heading(*workload));
        let mut rows = vec![[""].into_iter().chain(headings).map(String::from).collect()];
        for (name, Transport { about, .. }, _) in self::rows(bench) {
            let cells: Vec<_> = workloads.iter().map(|workload| cell(name, *workload)).collect();
            if cells.iter().any(Option::is_some) {
                let cells = cells.into_iter().map(Option::unwrap_or_default);
                rows.push([format!("{name}: {about}")].into_iter().chain(cells).collect());
            }
        }
        table::print(&rows);
    }
}

fn workloads_of(transport: &Transport, link: Link, options: &Options) -> Vec<Workload> {
    let name = transport.name;
    let wanted = |workload: &Workload| {
        (options.transport.is_empty() || options.transport.iter().any(|chosen| chosen == name))
            && (options.workload.is_empty() || options.workload.contains(workload))
            && (options.item.is_empty() || targets::need(&options.item, link, name, *workload))
            && (options.names_cells() || link.has_cell(name, *workload))
            && (name != NEWER_WIREGUARD || options.wireguard_go.is_some())
    };
    transport.workloads.iter().copied().filter(wanted).collect()
}

/// Each row's name and transport, and the build of the daemon that it runs.
fn rows<'a>(bench: &Bench<'a>) -> Vec<(&'static str, &'static Transport, &'a Path)> {
    let mut rows = Vec::new();
    for transport in TRANSPORTS {
        rows.push((transport.name, transport, bench.daemon));
        for build in bench.options.compare.iter().filter(|_| transport.runs_daemon()) {
            let name = format!("{}@{}", transport.name, build.display());
            rows.push((name.leak(), transport, build));
        }
    }
    rows
}

fn measure(bench: &Bench, link: Link) -> Result<Cells> {
    let link_name = link.name();
    let (options, mut running, mut cells) = (bench.options, Vec::new(), Cells::default());
    for (name, transport, daemon) in rows(bench) {
        let workloads = workloads_of(transport, link, options);
        if workloads.is_empty() {
            continue;
        }
        let lab = link.build()?;
        let driver = transport
            .start(&Bench { daemon, ..*bench }, &lab)
            .with_context(|| format!("starting {name}"))?;
        link.settle(&lab)?;
        let ids = driver.processes().into_iter().chain([std::process::id()]);
        let ids: Vec<_> = ids.map(|id| id.to_string()).collect();
        bench.progress(format_args!("{link_name}: {name} is up, in processes {}", ids.join(",")));
        running.push((name, workloads, driver, lab));
    }
    let rounds = options.rounds();
    for round in 1..=rounds {
        for workload in Workload::ALL {
            let mut seen = Vec::new();
            for (name, _, driver, _) in running.iter_mut().filter(|run| run.1.contains(&workload)) {
                let sample = take_turn(driver.as_mut(), workload, options.span())
                    .with_context(|| format!("{} over {name}", workload.name()))?;
                seen.push(format!("{name} {}", figure(rate(workload, &sample))));
                cells.0.entry((name, workload)).or_default().push(sample);
            }
            if !seen.is_empty() {
                let (what, seen) = (heading(workload), seen.join("; "));
                bench.progress(format_args!("{link_name} {round}/{rounds}, {what}: {seen}"));
            }
        }
        // So that nobody always follows the same neighbour.
        running.reverse();
    }
    Ok(cells)
}

pub(super) fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    for &link in bench.options.links() {
        let link_name = link.name();
        let cells = measure(bench, link)?;
        if cells.0.is_empty() {
            continue;
        }
        let rounds = bench.options.rounds();
        println!("\nOn the {link_name} link: medians of {rounds}, ± half the range (ratio to TCP)");
        cells.print(bench, |name, workload| {
            let rates = cells.rates(name, workload)?;
            let ratio = |tcp: Series| format!(" ({:.2}×)", rates.ratio_to(&tcp));
            Some(format!("{rates}{}", cells.rates("tcp", workload).map(ratio).unwrap_or_default()))
        });
        if cells.0.keys().any(|(_, workload)| *workload != Workload::Bulk) {
            println!("\nµs within which 99% of the operations end");
            cells.print(bench, |name, workload| Some(figure(cells.p99(name, workload)?.median())));
        }
        println!("\nµs of CPU for an operation, or a MB in bulk: client's core + server's");
        cells.print(bench, |name, workload| {
            Some(cells.cpu(name, workload)?.map(figure).join(" + "))
        });

        for (&(name, workload), samples) in &cells.0 {
            let rates: Series = samples.iter().map(|sample| rate(workload, sample)).collect();
            report.record(
                "cells",
                json!({
                    "link": link_name, "transport": name, "workload": workload.name(),
                    "unit": heading(workload), "rate": rates.json(),
                    "p99_us": cells.p99(name, workload).map(|p99| p99.json()),
                    "cpu_us": cells.cpu(name, workload),
                }),
            );
        }
        report.verdicts.extend(targets::compare(link, &cells));
    }
    Ok(())
}
