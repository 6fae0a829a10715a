//! Every workload over every transport. All are up at once and take turns within each round, so that
//! a noisy minute falls on all alike.

use super::options::Link;
use super::report::{Report, Series};
use super::transports::{Class, Driver, NEWER_WIREGUARD, TRANSPORTS, Transport};
use super::{Bench, Options, pinned, targets, use_cubic};
use crate::table::{self, figure};
use anyhow::{Context, Result};
use minimalt_lab::{Lab, Offloads};
use minimalt_workload::{Sample, Workload, warm_up};
use serde_json::json;
use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

/// For the last transport's connections to finish closing.
const PAUSE: Duration = Duration::from_millis(10);
/// Each pair is the same but for the datapath: XDP, then UDP.
const DATAPATH_PAIRS: [[&str; 2]; 3] =
    [["xdp", "udp"], ["xdp-box0", "udp-box0"], ["forward-xdp", "forward-udp"]];

pub(super) fn heading(workload: Workload) -> &'static str {
    match workload {
        Workload::Tunnels => "new tunnels/s",
        Workload::Connections => "connections/s",
        Workload::Parallel => "32 at once/s",
        Workload::Exchanges => "exchanges/s",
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

    /// Microseconds on the client's core and the server's, for an operation or a megabyte.
    fn cpu(&self, name: &'static str, workload: Workload) -> Option<[f64; 2]> {
        let samples = self.0.get(&(name, workload))?;
        let unit = if workload == Workload::Bulk { 1e6 } else { 1.0 };
        let done: f64 = samples.iter().map(|sample| sample.count / unit).sum();
        Some([0, 1].map(|cpu| 1e6 * samples.iter().map(|s| s.busy[cpu]).sum::<f64>() / done))
    }

    fn print(&self, bench: &Bench, cell: impl Fn(&'static str, Workload) -> Option<String>) {
        let workloads: Vec<_> =
            Workload::ALL.into_iter().filter(|w| self.0.keys().any(|(_, had)| had == w)).collect();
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

    /// Where a peer beats our XDP datapath, or our UDP one does.
    fn upsets(&self, workload: Workload) -> Vec<String> {
        let peers = TRANSPORTS.iter().filter_map(|peer| match peer.class {
            Class::Ours => None,
            Class::Library => Some(["xdp", peer.name]),
            Class::Forwarder => Some(["forward-xdp", peer.name]),
        });
        let upset = |[ours, other]: [&'static str; 2]| {
            let ratio = self.rates(other, workload)?.ratio_to(&self.rates(ours, workload)?);
            (ratio > 1.0).then(|| format!("{other} beats {ours} ({ratio:.2}×)"))
        };
        peers.chain(DATAPATH_PAIRS).filter_map(upset).collect()
    }
}

fn workloads_of(transport: &Transport, options: &Options) -> Vec<Workload> {
    let name = transport.name;
    let wanted = |workload: &Workload| {
        (options.transport.is_empty() || options.transport.iter().any(|chosen| chosen == name))
            && (options.workload.is_empty() || options.workload.contains(workload))
            && (options.item.is_empty() || targets::need(&options.item, name, *workload))
            && (name != NEWER_WIREGUARD || options.wireguard_go.is_some())
    };
    transport.workloads.iter().copied().filter(wanted).collect()
}

/// Each row's name and transport, and the build of the daemon that it runs.
fn rows<'a>(bench: &Bench<'a>) -> Vec<(&'static str, &'static Transport, &'a Path)> {
    let mut rows = Vec::new();
    for transport in &TRANSPORTS {
        rows.push((transport.name, transport, bench.daemon));
        for build in bench.options.compare.iter().filter(|_| matches!(transport.class, Class::Ours))
        {
            let name = format!("{}@{}", transport.name, build.display());
            rows.push((name.leak(), transport, build));
        }
    }
    rows
}

fn measure(bench: &Bench, link: Link, link_name: &str) -> Result<Cells> {
    let (options, mut running, mut cells) = (bench.options, Vec::new(), Cells::default());
    for (name, transport, daemon) in rows(bench) {
        let workloads = workloads_of(transport, options);
        if workloads.is_empty() {
            continue;
        }
        // A link of its own, since XDP changes a veth's offloads.
        let offloads = if link == Link::Wire { Offloads::Wire } else { Offloads::Veth };
        let lab = pinned(Lab::direct(offloads, 1)?)?;
        let driver = (transport.start)(&Bench { daemon, ..*bench }, &lab)
            .with_context(|| format!("starting {name}"))?;
        use_cubic(&lab)?;
        let ids = driver.processes().into_iter().chain([std::process::id()]);
        let ids: Vec<_> = ids.map(|id| id.to_string()).collect();
        bench.progress(format_args!("{link_name}: {name} is up, in processes {}", ids.join(",")));
        running.push((name, workloads, driver, lab));
    }
    let rounds = options.rounds_on(link);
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
        let link_name = if link == Link::Wire { "wire" } else { "veth" };
        let cells = measure(bench, link, link_name)?;
        if cells.0.is_empty() {
            continue;
        }
        let rounds = bench.options.rounds_on(link);
        println!("\nOn the {link_name} link: medians of {rounds}, ± half the range (ratio to TCP)");
        cells.print(bench, |name, workload| {
            let rates = cells.rates(name, workload)?;
            let ratio = |tcp: Series| format!(" ({:.2}×)", rates.ratio_to(&tcp));
            Some(format!("{rates}{}", cells.rates("tcp", workload).map(ratio).unwrap_or_default()))
        });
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
                    "cpu_us": cells.cpu(name, workload),
                }),
            );
        }
        for workload in Workload::ALL {
            let upsets = cells.upsets(workload).join(", ");
            if !upsets.is_empty() {
                report.upsets.push(format!("{link_name}, {}: {upsets}", heading(workload)));
            }
        }
        if link == Link::Wire {
            report.verdicts.extend(targets::compare(&cells));
        }
    }
    Ok(())
}
