//! Runs the daemon on emulated NICs in QEMU guests, since veth hides the faults of real drivers.

mod cells;
mod guest;
mod image;
mod packages;
mod trial;
mod trunk;

use anyhow::{Result, ensure};
use cells::{Link, Nic};
use guest::Guest;
use image::Image;
use packages::{Kernel, Packages};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use trial::Trial;

#[derive(clap::Args)]
pub struct Options {
    /// Only these kernels
    #[arg(long, value_delimiter = ',', default_values = ["6.1", "6.12", "newest"])]
    kernel: Vec<Kernel>,
    /// Only these NICs
    #[arg(long, value_delimiter = ',')]
    nic: Vec<Nic>,
    /// Only these set-ups, as the table names them
    #[arg(long, value_delimiter = ',')]
    cell: Vec<String>,
    /// The Debian mirror to fetch from [default: the one that apt uses]
    #[arg(long)]
    mirror: Option<String>,
}

fn selects<T: PartialEq>(chosen: &[T], item: &T) -> bool {
    chosen.is_empty() || chosen.contains(item)
}

pub fn run(binary: &Path, options: &Options) -> Result<()> {
    let nics = Nic::ALL.into_iter().filter(|nic| selects(&options.nic, nic));
    let cells: Vec<_> = (nics.flat_map(|nic| nic.cells().into_iter().map(move |cell| (nic, cell))))
        .filter(|(_, cell)| selects(&options.cell, &cell.name.into()))
        .collect();
    ensure!(!cells.is_empty(), "no cell has that name\n  fix: see the table in docs/drivers.md");
    let packages = Packages::new(options.mirror.clone());
    let tools = packages.tools()?;

    let mut heading = vec!["NIC".to_owned(), "Set-up".to_owned()];
    let mut rows: Vec<_> =
        cells.iter().map(|(nic, cell)| vec![nic.name().to_owned(), cell.name.into()]).collect();
    let (mut reasons, mut failures) = (BTreeMap::<_, BTreeSet<_>>::new(), 0);
    for &kernel in &options.kernel {
        let image = Image::build(binary, &tools, &packages.kernel(kernel)?)?;
        let (mut running, mut release) = (None, String::new());
        for (&(nic, cell), row) in cells.iter().zip(&mut rows) {
            let mut guest = match running.take().filter(|(booted, _)| *booted == nic) {
                Some((_, guest)) => guest,
                None => Guest::boot(&tools, &image, nic)?,
            };
            release = guest.run("uname -r | cut -d . -f 1,2 | grep -o '^[0-9.]*'")?;
            let name = format!("Linux {release}, {}, {}", nic.name(), cell.name);
            match (Trial { guest: &mut guest, binary, image: &image, kernel, nic, cell }).run() {
                Ok(outcome) => {
                    eprintln!("{name}: {}", outcome.summary);
                    row.push(outcome.summary);
                    reasons.entry(nic.name()).or_default().extend(outcome.reasons);
                    // A router's cell leaves the host's side of the NICs changed.
                    running = (cell.link != Link::Routed).then_some((nic, guest));
                }
                // The next cell gets a new guest.
                Err(error) => {
                    eprintln!("{name}: FAILED: {error:#}");
                    row.push("FAILED".into());
                    failures += 1;
                }
            }
        }
        heading.push(format!("Linux {release}"));
    }
    rows.insert(0, heading);
    crate::table::print(&rows);
    println!("\nThe reasons that the daemon gave:");
    for (nic, reasons) in reasons {
        reasons.iter().for_each(|reason| println!("- {nic}: {reason}"));
    }
    ensure!(failures == 0, "cells that failed: {failures}");
    Ok(())
}
