//! Runs each workload over each transport in turn, several times, on the same link and cores.

pub mod load;
mod server;

use crate::table::{self, figure, percentile};
use anyhow::{Result, ensure};
pub use load::Way;
use minimalt_lab::{Daemon, Datapath, Lab, Offloads, SERVER};
use server::Server;
pub use server::{BLOCK, BULK};
use socket2::SockAddr;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

const TCP_PORT: u16 = 9000;

#[derive(clap::Args)]
pub struct Options {
    /// One short round instead of five
    #[arg(long)]
    quick: bool,
    /// Use veth's default offloads, which pass 64 KiB packets whole
    #[arg(long)]
    veth: bool,
    /// Only the transports whose names start with this, and TCP
    #[arg(long, value_name = "NAME")]
    transport: Option<String>,
    /// Only the workloads whose names start with this
    #[arg(long, value_name = "NAME")]
    workload: Option<String>,
    /// The length of each measurement
    #[arg(long)]
    seconds: Option<f64>,
}

struct Transport {
    name: &'static str,
    /// `None` is plain TCP.
    datapath: Option<Datapath>,
    config: &'static str,
}

const TRANSPORTS: [Transport; 5] = [
    Transport { name: "TCP, unencrypted", datapath: None, config: "" },
    Transport { name: "XDP", datapath: Some(Datapath::Xdp), config: "" },
    Transport { name: "XDP, sending by AF_XDP", datapath: Some(Datapath::XdpBothWays), config: "" },
    Transport {
        name: "XDP, box version 0",
        datapath: Some(Datapath::Xdp),
        config: "versions = [0]\n",
    },
    Transport { name: "UDP", datapath: Some(Datapath::Udp), config: "" },
];

struct Workload {
    name: &'static str,
    own_tunnel: bool,
    run: fn(&Way, Duration) -> Result<f64>,
}

const WORKLOADS: [Workload; 5] = [
    Workload { name: "bulk Gb/s", own_tunnel: false, run: load::bulk },
    Workload { name: "new tunnels/s", own_tunnel: true, run: load::connections::<1> },
    Workload { name: "connections/s", own_tunnel: false, run: load::connections::<1> },
    Workload { name: "32 at once/s", own_tunnel: false, run: load::connections::<32> },
    Workload { name: "exchanges/s", own_tunnel: false, run: load::exchanges },
];

/// The client's side on CPU 0, and the server's on CPU 1.
pub fn pinned(mut lab: Lab) -> Result<Lab> {
    ensure!(std::thread::available_parallelism()?.get() >= 2, "this needs two CPUs");
    (lab.client.cpu, lab.server.cpu) = (Some(0), Some(1));
    Ok(lab)
}

pub fn plain_tcp(lab: &Lab) -> Result<(impl Drop + use<>, Way)> {
    let address = SockAddr::from(SocketAddr::from((SERVER, TCP_PORT)));
    Ok((Server::start(&lab.server, &address)?, Way { address, line: String::new() }))
}

/// Two daemons, and the benchmark's service behind them.
pub struct Tunnelled {
    pub client: Daemon,
    pub server: Daemon,
    _service: Server,
}

impl Tunnelled {
    pub fn start(
        lab: &Lab,
        binary: &Path,
        datapath: Datapath,
        server_config: &str,
    ) -> Result<Self> {
        let service = "[service.bench]\nto = 'unix:bench.sock'\nallow = ['anyone']";
        Ok(Self {
            _service: Server::start(&lab.server, &SockAddr::unix(lab.path("bench.sock"))?)?,
            server: Daemon::server(
                lab,
                binary,
                &format!("{}{server_config}{service}", datapath.config()),
            )?,
            client: Daemon::client(lab, binary, &datapath.config())?,
        })
    }

    pub fn way(&self, own_tunnel: bool) -> Result<Way> {
        let line = format!(
            "CONNECT {} bench{}\n",
            self.server.host(),
            if own_tunnel { " tunnel=own" } else { "" }
        );
        Ok(Way { address: SockAddr::unix(&self.client.socket)?, line })
    }

    fn allocations_and_packets(&self) -> [u64; 2] {
        let total = |name| {
            self.client.count(&format!("counters/{name}"))
                + self.server.count(&format!("counters/{name}"))
        };
        [total("worker_allocations"), total("packets_sent") + total("packets_received")]
    }
}

/// One figure for each workload, on a link of its own, since XDP changes a veth's offloads.
fn measure(
    binary: &Path,
    transport: &Transport,
    workloads: &[&Workload],
    options: &Options,
) -> Result<Vec<f64>> {
    let lab = pinned(Lab::direct(if options.veth { Offloads::Veth } else { Offloads::Wire }, 1)?)?;
    let span =
        Duration::from_secs_f64(options.seconds.unwrap_or(if options.quick { 0.5 } else { 1.5 }));
    let run = |workload: &Workload, way: Way| {
        lab.client.enter(|| (workload.run)(&way, span / 5).and_then(|_| (workload.run)(&way, span)))
    };
    let Some(datapath) = transport.datapath else {
        let (_server, way) = plain_tcp(&lab)?;
        return workloads.iter().map(|workload| run(workload, way.clone())).collect();
    };
    let pair = Tunnelled::start(&lab, binary, datapath, transport.config)?;
    let measure = |workload: &&Workload| {
        let result = run(workload, pair.way(workload.own_tunnel)?)?;
        if workload.name == WORKLOADS[0].name {
            let [allocations, packets] = pair.allocations_and_packets();
            eprintln!(
                "  bulk: {allocations} allocations since the workers started, for {packets} packets"
            );
        }
        Ok(result)
    };
    workloads.iter().map(measure).collect()
}

pub fn run(binary: &Path, options: &Options) -> Result<()> {
    let chosen = |name: &str, filter: &Option<String>| {
        filter.as_ref().is_none_or(|start| name.starts_with(start))
    };
    let transports: Vec<_> = TRANSPORTS
        .iter()
        .filter(|t| t.datapath.is_none() || chosen(t.name, &options.transport))
        .collect();
    let workloads: Vec<_> =
        WORKLOADS.iter().filter(|workload| chosen(workload.name, &options.workload)).collect();
    let rounds = if options.quick { 1 } else { 5 };
    let mut results = vec![vec![Vec::new(); workloads.len()]; transports.len()];
    for round in 1..=rounds {
        for (transport, results) in transports.iter().zip(&mut results) {
            eprintln!("round {round} of {rounds}: {}", transport.name);
            let figures = measure(binary, transport, &workloads, options)?;
            results.iter_mut().zip(figures).for_each(|(all, figure)| all.push(figure));
        }
    }

    let mut rows = vec![
        [""].into_iter()
            .chain(workloads.iter().map(|workload| workload.name))
            .map(String::from)
            .collect(),
    ];
    for (transport, figures) in transports.iter().zip(&results) {
        let cell = |(ours, tcp): (&Vec<f64>, &Vec<f64>)| {
            let median = percentile(ours, 0.5);
            let spread = 50.0 * (percentile(ours, 1.0) - percentile(ours, 0.0)) / median;
            format!("{} ±{spread:.0}% ({:.2}×)", figure(median), median / percentile(tcp, 0.5))
        };
        rows.push(
            [transport.name.into()]
                .into_iter()
                .chain(figures.iter().zip(&results[0]).map(cell))
                .collect(),
        );
    }
    table::print(&rows);
    println!("\nMedians of {rounds}, ± half the range, and the ratio to TCP.");
    Ok(())
}
