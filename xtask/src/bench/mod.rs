//! Measures us and the peers in turn, on the same link and cores, and judges the targets.

mod crowd;
mod driver;
mod figure;
mod forwarders;
mod handshakes;
mod idle;
mod latency;
mod libraries;
mod link;
mod matrix;
mod modest;
mod options;
mod ours;
mod report;
pub mod service;
mod take_over;
mod targets;
mod transports;

pub use libraries::make_certificate;
pub use minimalt_workload::{Way, load};
pub use options::Options;
pub use ours::Tunnelled;
pub use service::{Service, TCP_PORT, plain_tcp};

use anyhow::{Result, ensure};
use minimalt_lab::{Lab, Offloads};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use report::Report;
use std::path::Path;
use std::time::Instant;

/// What every measurement needs to know.
#[derive(Clone, Copy)]
struct Bench<'a> {
    daemon: &'a Path,
    /// The program that runs the workloads over rustls and quinn.
    peers: &'a Path,
    options: &'a Options,
    started: Instant,
}

impl Bench<'_> {
    fn progress(&self, step: std::fmt::Arguments) {
        eprintln!("[{:4.0} s] {step}", self.started.elapsed().as_secs_f64());
    }
}

/// The client's side on CPU 0, and the server's on CPU 1.
pub fn pinned(mut lab: Lab) -> Result<Lab> {
    ensure!(std::thread::available_parallelism()?.get() >= 2, "this needs two CPUs");
    (lab.client.cpu, lab.server.cpu) = (Some(0), Some(1));
    Ok(lab)
}

fn wire_lab() -> Result<Lab> {
    pinned(Lab::direct(Offloads::Wire, 1)?)
}

pub fn run(daemon: &Path, peers: &Path, options: &Options) -> Result<()> {
    let (_, descriptors) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, descriptors, descriptors)?;
    let bench = Bench { daemon, peers, options, started: Instant::now() };
    let mut report = Report::new(&bench)?;
    type Part = fn(&Bench, &mut Report) -> Result<()>;
    let items: [(u8, Part); 6] = [
        (1, latency::run),
        (3, handshakes::rate),
        (7, idle::run),
        (8, handshakes::spread),
        (9, take_over::run),
        (14, modest::run),
    ];
    let outcome = matrix::run(&bench, &mut report).and_then(|()| {
        let mut wanted = items.iter().filter(|(item, _)| options.wants_item(*item));
        wanted.try_for_each(|(_, part)| part(&bench, &mut report))
    });
    // What was measured before a failure is still shown.
    report.finish(&bench).and(outcome)
}
