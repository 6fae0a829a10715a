//! Measures the access router: its time for a packet, and bulk through two of them.

use crate::bench::service::Service;
use crate::flood::replay::{MAX_PACKETS, Replay};
use crate::table::{self, figure, percentile};
use anyhow::{Context, Result, ensure};
use minimalt_lab::{Daemon, Datapath, Sites, udp_frame};
use minimalt_proto::wire::prefix::{Prefix, Suffix, TRAILER_PORT};
use minimalt_proto::wire::token::Token;
use minimalt_workload::{Plain, Way, Workload};
use minimalt_xdp::router::bindings::PURPOSE_GRANT;
use minimalt_xdp::router::{Interface, Maps, Programs, Side};
use socket2::SockAddr;
use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};
use std::path::Path;
use std::time::Duration;

/// The paper's access network.
const HOSTS: u16 = 1500;

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value_t = 7)]
    rounds: usize,
    /// Of each transfer
    #[arg(long, default_value_t = 1.5)]
    seconds: f64,
}

fn own_address(host: u16) -> SocketAddrV6 {
    SocketAddrV6::new(Ipv6Addr::new(0xfd01, 0, 0, 0, 0, 0, 1, host), 7400, 0, 0)
}

fn token() -> Token {
    Token((fastrand::u128(..) | 3 << 126).to_be_bytes())
}

fn frame(from: SocketAddr, to: SocketAddr, token: Token) -> Vec<u8> {
    udp_frame(from, to, &[&token.0[..], &[0; 80]].concat())
}

/// Call it in the first site's router.
fn packet_costs(rounds: usize) -> Result<()> {
    let prefix = Prefix::new("2001:db8:1::".parse()?, 64).context("it is global")?;
    let (mut replay, (programs, mut maps)) = (Replay::load()?, Programs::load()?);
    maps.set_site(
        prefix,
        &[Interface::find("lan0", Side::Inside)?, Interface::find("wan0", Side::Outside)?],
    )?;
    for host in 0..HOSTS {
        maps.add_host(
            host,
            own_address(host),
            Ipv6Addr::from_bits(prefix.network().to_bits() + u128::from(host)),
        )?;
    }
    let far = || {
        SocketAddr::from((
            Ipv6Addr::from_bits(0x2001_0db8_0002 << 80 | fastrand::u128(..1 << 80)),
            40_000,
        ))
    };
    let (ipv4, host) = (SocketAddr::from(([10, 0, 0, 1], 7400)), || fastrand::u16(..HOSTS));
    let granted = |maps: &Maps| {
        let (suffix, token) =
            (maps.seal(prefix, host(), PURPOSE_GRANT, fastrand::u32(..)), token());
        frame(far(), prefix.join(suffix.bound_to(&token, &maps.binding_key())), token)
    };
    let forged =
        || frame(far(), prefix.join(Suffix::of(fastrand::u128(..).into(), 40_000)), token());
    let cases: [(_, _, _, &dyn Fn() -> Vec<u8>); 5] = [
        ("Other traffic", Side::Outside, "passed", &|| frame(ipv4, ipv4, token())),
        ("Outward, to a site", Side::Inside, "translated_out", &|| {
            frame(own_address(host()).into(), (far().ip(), TRAILER_PORT).into(), token())
        }),
        ("Outward, to any other peer", Side::Inside, "translated_out", &|| {
            frame(own_address(host()).into(), far(), token())
        }),
        ("Inward", Side::Outside, "translated_in", &|| granted(&maps)),
        ("Forged", Side::Outside, "dropped_invalid", &forged),
    ];
    let mut rows = vec![vec![
        "Packet".to_owned(),
        "ns, with the harness".into(),
        "Above other traffic".into(),
    ]];
    let mut floor = None;
    for (name, side, counter, make) in cases {
        let count = || {
            anyhow::Ok(
                maps.counters()?.iter().find(|(it, _)| *it == counter).context("it exists")?.1,
            )
        };
        let (before, program) = (count()?, programs.xdp(side).fd()?);
        let times = (0..rounds).map(|_| replay.nanos(program, MAX_PACKETS, make));
        let nanos = percentile(&times.collect::<Result<Vec<_>>>()?, 0.5);
        ensure!(
            count()? - before == rounds as u64 * u64::from(MAX_PACKETS),
            "{name}: not all were {counter}"
        );
        rows.push(vec![
            name.into(),
            format!("{nanos}"),
            format!("{}", nanos - *floor.get_or_insert(nanos)),
        ]);
    }
    table::print(&rows);
    Ok(())
}

/// One host of each site, and whatever else must keep running.
struct Transfer {
    way: Way,
    _running: (Vec<Daemon>, Service),
    sites: Sites,
}

impl Transfer {
    fn start(binary: &Path, has_routers: bool, config: &str) -> Result<Self> {
        let mut sites = Sites::new(1, 1)?;
        for (cpu, site) in sites.sites.iter_mut().enumerate() {
            site.hosts[0].cpu = Some(cpu);
        }
        (sites.lab.client.cpu, sites.lab.server.cpu) = (Some(0), Some(1));
        let service =
            Service::start(&sites.lab.server, &SockAddr::unix(sites.lab.path("bench.sock"))?)?;
        let config =
            format!("{config}\n[service.bench]\nto = 'unix:bench.sock'\nallow = ['anyone']");
        let (mut daemons, mut routers) = (Vec::new(), Vec::new());
        for site in 0..2 {
            let router = has_routers.then(|| sites.start_router(binary, site)).transpose()?;
            daemons.push(sites.start_host(binary, (site, 0), router.as_ref(), &config)?);
            routers.extend(router);
        }
        let line = format!("CONNECT {} bench\n", daemons[1].address());
        let way = Way { address: SockAddr::unix(&daemons[0].socket)?, line };
        daemons.append(&mut routers);
        Ok(Self { way, _running: (daemons, service), sites })
    }

    /// In Gb/s.
    fn measure(&self, span: Duration) -> Result<f64> {
        let sample = self.sites.lab.client.enter(|| self.way.run(&Plain, Workload::Bulk, span))?;
        Ok(sample.rate() * 8.0 / 1e9)
    }
}

fn bulk(binary: &Path, options: &Options) -> Result<()> {
    let heading = [
        "Hosts on",
        "Plain routing, Gb/s",
        "With one-time IDs",
        "With addresses",
        "Ratio to plain",
        "Ratio to IDs",
    ];
    let mut rows = vec![Vec::from(heading.map(String::from))];
    for (name, datapath) in [("UDP", Datapath::Udp), ("XDP", Datapath::Xdp)] {
        let modes = [(false, ""), (false, "one_time_ids = true"), (true, "")];
        let start =
            |(has_routers, keys)| Transfer::start(binary, has_routers, &(datapath.config() + keys));
        let transfers = modes.into_iter().map(start).collect::<Result<Vec<_>>>()?;
        let round = |_| {
            transfers
                .iter()
                .map(|it| it.measure(Duration::from_secs_f64(options.seconds)))
                .collect()
        };
        let rounds: Vec<Vec<f64>> = (0..options.rounds).map(round).collect::<Result<_>>()?;
        let median = |of: &dyn Fn(&Vec<f64>) -> f64| {
            figure(percentile(&Vec::from_iter(rounds.iter().map(of)), 0.5))
        };
        let (rates, ratios) = (
            [0, 1, 2].map(|mode| median(&|it| it[mode])),
            [0, 1].map(|to| median(&|it| it[2] / it[to])),
        );
        rows.push([name.into()].into_iter().chain(rates).chain(ratios).collect());
    }
    table::print(&rows);
    Ok(())
}

pub fn run(binary: &Path, options: &Options) -> Result<()> {
    let sites = Sites::new(1, 1)?;
    sites.sites[0].router.enter(|| packet_costs(options.rounds))?;
    bulk(binary, options)
}
