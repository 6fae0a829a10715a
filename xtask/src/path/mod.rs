//! Us beside the kernel's TCP and quinn, on slow and bad paths.

mod cells;
mod service;
mod transports;

use crate::table::{self, figure, percentile};
use anyhow::Result;
use cells::{Cell, link};
use minimalt_lab::{Faults, Lab};
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};
use transports::{QuinnUpload, Route, Transport};

const NAMES: [&str; 4] = ["minimalt", "TCP, CUBIC", "TCP, BBR", "quinn"];
const TRANSPORTS: [Transport; 3] =
    [Transport::Ours, Transport::Tcp("cubic"), Transport::Tcp("bbr")];
/// Up to this rate the transports run at the same time, each in a lab of its own.
const MAX_PARALLEL_RATE: u64 = 30_000_000;
const REPLY_LEN: u64 = 58;

#[derive(clap::Args)]
pub struct Options {
    /// Run only the rows whose names contain this; may be repeated
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// How long each transfer is measured, after it has got up to speed
    #[arg(long, default_value_t = 12)]
    seconds: u64,
}

struct Grid<'a> {
    binary: &'a Path,
    peers: &'a Path,
    span: Duration,
}

/// The figure of each column, measured one after another or all at once.
fn columns(
    count: usize,
    at_once: bool,
    measure: impl Fn(usize) -> Result<f64> + Sync,
) -> Result<Vec<f64>> {
    if !at_once {
        return (0..count).map(measure).collect();
    }
    std::thread::scope(|scope| {
        let measure = &measure;
        let threads = Vec::from_iter((0..count).map(|column| scope.spawn(move || measure(column))));
        threads.into_iter().map(|thread| thread.join().expect("it does not panic")).collect()
    })
}

fn milliseconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let started = Instant::now();
    work().map(|()| started.elapsed().as_secs_f64() * 1000.0)
}

fn warm_up(faults: Faults) {
    sleep(Duration::from_secs(2) + 24 * faults.delay);
}

fn lab(faults: Faults) -> Result<Lab> {
    let lab = Lab::routed(1)?;
    lab.client.run(&format!("ping -c1 {}", minimalt_lab::SERVER))?;
    lab.hop().set(faults);
    Ok(lab)
}

impl Grid<'_> {
    fn start(&self, faults: Faults, column: usize) -> Result<(Route, Lab)> {
        let lab = lab(faults)?;
        Ok((Route::start(&lab, self.binary, TRANSPORTS[column])?, lab))
    }

    /// Megabits a second that reach the service.
    fn goodput(&self, cell: &Cell, column: usize) -> Result<f64> {
        let measure = |lab: &Lab, uploaded: &dyn Fn() -> u64| {
            warm_up(cell.faults);
            let (before, started) = (uploaded(), Instant::now());
            for rate in [None, cell.other_rate, None, cell.other_rate] {
                lab.hop().set(Faults { rate: rate.or(cell.faults.rate), ..cell.faults });
                sleep(self.span / 4);
            }
            Ok(8e-6 * (uploaded() - before) as f64 / started.elapsed().as_secs_f64())
        };
        if column == TRANSPORTS.len() {
            let lab = lab(cell.faults)?;
            let upload = QuinnUpload::start(&lab, self.peers)?;
            return measure(&lab, &|| upload.uploaded());
        }
        let (route, lab) = self.start(cell.faults, column)?;
        let _upload = route.bulk(true)?;
        measure(&lab, &|| route.service.uploaded())
    }

    /// The median time of an exchange on a second connection.
    fn exchange_beside_bulk(&self, is_upload: bool, column: usize) -> Result<f64> {
        let faults = Faults { queue: Some(Duration::from_secs(1)), ..link(10, 40) };
        let (route, _lab) = self.start(faults, column)?;
        let (mut stream, _bulk) = (route.open(0, false)?, route.bulk(is_upload)?);
        warm_up(faults);
        let (until, mut times) = (Instant::now() + self.span, Vec::new());
        while Instant::now() < until {
            times.push(milliseconds(|| stream.ask(REPLY_LEN).and(stream.receive(REPLY_LEN)))?);
            sleep(Duration::from_millis(50));
        }
        Ok(percentile(&times, 0.5))
    }

    /// The median time of a fetch on a new tunnel or TCP connection.
    fn cold_fetch(&self, len: u64, column: usize) -> Result<f64> {
        let (route, _lab) = self.start(link(30, 50), column)?;
        let fetch = |_| {
            sleep(Duration::from_millis(200));
            milliseconds(|| route.open(len, true)?.receive(len))
        };
        Ok(percentile(&(0..3).map(fetch).collect::<Result<Vec<_>>>()?, 0.5))
    }

    /// Our percentage of what we and one TCP flow get through one bottleneck.
    fn share(&self, column: usize) -> Result<f64> {
        let faults = link(30, 50);
        let (theirs, lab) = self.start(faults, column)?;
        let ours = Route::start(&lab, self.binary, Transport::Ours)?;
        let _uploads = (theirs.bulk(true)?, ours.bulk(true)?);
        warm_up(faults);
        let uploaded = || [&ours, &theirs].map(|route| route.service.uploaded() as f64);
        let before = uploaded();
        sleep(3 * self.span);
        let [our_bytes, their_bytes] = [0, 1].map(|flow| uploaded()[flow] - before[flow]);
        Ok(100.0 * our_bytes / (our_bytes + their_bytes))
    }

    /// The longest of five first requests to a server that has been killed and started again.
    fn restart(&self) -> Result<f64> {
        let ((mut route, _lab), mut longest) = (self.start(Faults::default(), 0)?, 0.0);
        for _ in 0..5 {
            route.open(REPLY_LEN, false)?.receive(REPLY_LEN)?;
            route.daemons.as_mut().expect("it is ours").server.restart()?;
            longest =
                milliseconds(|| route.open(REPLY_LEN, false)?.receive(REPLY_LEN))?.max(longest);
        }
        Ok(longest)
    }
}

pub fn run(binary: &Path, peers: &Path, options: &Options) -> Result<()> {
    let grid = Grid { binary, peers, span: Duration::from_secs(options.seconds) };
    let mut rows = vec![[""].into_iter().chain(NAMES).map(String::from).collect()];
    let mut add = |name: String, first: usize, measure: &dyn Fn() -> Result<Vec<f64>>| {
        if options.only.is_empty() || options.only.iter().any(|text| name.contains(text)) {
            let figures = measure()?;
            eprintln!("{name}: {figures:.2?}");
            let cell = |column: usize| figures.get(column.checked_sub(first)?).copied().map(figure);
            let cells = (0..NAMES.len()).map(|column| cell(column).unwrap_or_default());
            rows.push([name].into_iter().chain(cells).collect());
        }
        anyhow::Ok(())
    };
    for cell in cells::all() {
        let at_once = cell.faults.rate <= Some(MAX_PARALLEL_RATE);
        add(format!("Mb/s at {}", cell.name), 0, &|| {
            columns(4, at_once, |column| grid.goodput(&cell, column))
        })?;
    }
    for (name, is_upload) in [("an upload", true), ("a download", false)] {
        let measure = || columns(3, true, |column| grid.exchange_beside_bulk(is_upload, column));
        add(format!("ms for an exchange beside {name}"), 0, &measure)?;
    }
    for kilobytes in [10, 100, 1000, 10_000] {
        let measure = || columns(3, true, |column| grid.cold_fetch(1000 * kilobytes, column));
        add(format!("ms for a cold fetch of {kilobytes} KB"), 0, &measure)?;
    }
    add("Our % of a link shared with one flow".into(), 1, &|| {
        columns(2, true, |peer| grid.share(peer + 1))
    })?;
    add("ms for the first request after the server is killed".into(), 0, &|| {
        Ok(vec![grid.restart()?])
    })?;
    table::print(&rows);
    Ok(())
}
