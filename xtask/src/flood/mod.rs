//! Sends the same floods to each server in a lab of its own, while honest clients call it.
//!
//! It takes no target. Every source and destination belongs to its own namespaces, which have no
//! route out, and each flood stops within a fixed time.

mod costs;
mod honest;
pub mod replay;
mod servers;

use crate::bench::pinned;
use crate::table::{self, figure, percentile};
use anyhow::{Context, Result};
use clap::ValueEnum;
use minimalt_flood::{CROWD, Generator, crowd_frames};
use minimalt_lab::{INTERFACE, Lab, Offloads, PORT};
use servers::{Kind, Programs, Server};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const SERVER_CPU: &str = "cpu1 ";
const TICK: Duration = Duration::from_millis(10);
const JUNK_BYTES: usize = 64;
/// The flood runs this long before the clients start, so that they meet the server's defence.
const HEAD_START: Duration = Duration::from_millis(500);
/// Every server's defence is down again after this.
const CALM: Duration = Duration::from_millis(2500);
const SLICE: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Options {
    /// How long honest clients start new tunnels at each rate
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..=60))]
    seconds: u64,
    /// Packets a second; `inf` is as many as the generator can send
    #[arg(long, value_delimiter = ',', default_value = "1e4,1e5,3e5,inf")]
    rate: Vec<f64>,
    /// Only these servers, and not the gate's costs
    #[arg(long, value_delimiter = ',')]
    server: Vec<Kind>,
    #[arg(long, value_name = "PATH", default_value = "wireguard-go")]
    wireguard_go: PathBuf,
}

fn server_idle() -> Result<Duration> {
    let stat = std::fs::read_to_string("/proc/stat")?;
    let ticks = stat
        .lines()
        .find_map(|line| line.strip_prefix(SERVER_CPU)?.split(' ').nth(3)?.parse().ok());
    Ok(TICK * ticks.context("/proc/stat has no second CPU")?)
}

struct Trial<'a> {
    server: &'a Server,
    generator: Generator,
    span: Duration,
}

impl Trial<'_> {
    /// The cells of one row, from the rate that was offered on.
    fn flood(&self, frames: &mut [Vec<u8>], rate: f64) -> Result<[String; 5]> {
        let established = self.server.established()?;
        let mut send = |span| {
            if frames.is_empty() {
                std::thread::sleep(span);
            }
            self.generator.send(frames, rate, span)
        };
        send(HEAD_START);
        let (started, idle_before, mut offered) = (Instant::now(), server_idle()?, 0);
        let mut ended = (started, Ok(idle_before));
        let honest = honest::call(self.server, established, self.span, || {
            offered += send(SLICE);
            ended = (Instant::now(), server_idle());
        });
        let (wall, idle) = (ended.0 - started, ended.1? - idle_before);
        std::thread::sleep(CALM);
        let delays = [0.5, 0.99].map(|share| figure(percentile(&honest.delays_ms, share)));
        Ok([
            figure(offered as f64 / wall.as_secs_f64()),
            format!("{}/{}", honest.delays_ms.len(), honest.attempts),
            if honest.delays_ms.is_empty() { String::new() } else { delays.join(" / ") },
            honest.stall.map_or("broke".into(), |stall| figure(stall.as_secs_f64() * 1000.0)),
            format!("{:.0}%", 100.0 * (1.0 - idle.div_duration_f64(wall)).max(0.0)),
        ])
    }
}

/// Its rows, in the same order for every server.
fn measure(kind: Kind, programs: &Programs, options: &Options) -> Result<Vec<Vec<String>>> {
    let lab = pinned(Lab::direct(Offloads::Wire, 1)?)?;
    lab.add_crowd()?;
    // Answers to the forged sources would otherwise cost the generator's core more than the flood.
    let hook = format!("type filter hook ingress device {INTERFACE} priority 0");
    lab.client.run(&format!(
        "nft 'add table netdev lab; add chain netdev lab early {{ {hook}; }};
         add rule netdev lab early ip daddr {CROWD}/16 ip daddr != {CROWD}/27 drop'"
    ))?;
    let server = kind.start(&lab, programs)?;
    lab.thread_receive_work()?;
    let links = [lab.client.link_address(INTERFACE)?, lab.server.link_address(INTERFACE)?];
    let generator = lab.client.enter(|| Generator::open(&links[0], &links[1]))?;
    let trial = Trial { server: &server, generator, span: Duration::from_secs(options.seconds) };
    let mut handshakes = server.handshakes.iter().cloned().cycle();
    let junk = || (0..JUNK_BYTES).map(|_| fastrand::u8(..)).collect();
    let floods = [
        ("none", Vec::new(), &[0.0][..]),
        ("junk", crowd_frames(PORT, junk), &options.rate),
        ("handshakes", crowd_frames(PORT, || handshakes.next().unwrap_or_default()), &options.rate),
    ];
    let mut rows = Vec::new();
    for (flood, mut frames, rates) in floods {
        for rate in rates {
            let cells = lab.client.enter(|| trial.flood(&mut frames, *rate))?;
            rows.push([&[flood.into(), kind.name().into()], &cells[..]].concat());
            eprintln!("{}", rows[rows.len() - 1].join("  "));
        }
    }
    Ok(rows)
}

pub fn run(daemon: &Path, peers: &Path, options: &Options) -> Result<()> {
    anyhow::ensure!(options.rate.iter().all(|rate| *rate >= 1000.0), "a rate is at least 1000");
    let programs = Programs { daemon, peers, wireguard: &options.wireguard_go };
    let kinds = match &options.server[..] {
        [] => costs::print().map(|()| Kind::value_variants())?,
        chosen => chosen,
    };
    let tables = kinds.iter().map(|kind| measure(*kind, &programs, options));
    let tables = tables.collect::<Result<Vec<_>>>()?;
    let headings =
        ["flood", "server", "offered/s", "served", "median / 99%, ms", "stall, ms", "CPU"];
    let mut rows = vec![headings.map(String::from).to_vec()];
    for row in 0..tables[0].len() {
        rows.extend(tables.iter().map(|table| table[row].clone()));
    }
    table::print(&rows);
    Ok(())
}
