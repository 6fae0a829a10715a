//! `check`. It attaches nothing and calls no host, so it is safe beside a running daemon.

use super::finding::Finding;
use super::{firewall, interface};
use crate::commands::print;
use anyhow::{Result, ensure};
use caps::{CapSet, Capability};
use minimalt_api::{ApiCommand, Status};
use minimalt_client::Client;
use minimalt_daemon::config::{Config, StreamAddress, read_revocations};
use minimalt_directory::{Date, Distrust, Place};
use minimalt_io::SetupError;
use minimalt_xdp::{AttachMode, Link, Program, Socket};
use nix::sys::resource::{Resource, getrlimit};
use std::io;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::path::PathBuf;

const NEEDED: [Capability; 4] = [
    Capability::CAP_BPF,
    Capability::CAP_NET_ADMIN,
    Capability::CAP_NET_RAW,
    Capability::CAP_PERFMON,
];
/// The frames of AF_XDP sockets, with a margin.
const LOCKED_MIB: u64 = 96;

fn certificate(config: &Config) -> Vec<Finding> {
    let naming = &config.policy.names;
    let Some(own) = &naming.certificate else {
        let lacks_trust = config.policy.has_directory() && !naming.trust.has_authorities();
        return Vec::from_iter(
            lacks_trust.then(|| {
                Finding::warning("no CA is trusted, so no name will verify", "set `trust`")
            }),
        );
    };
    let renew = "issue a new one with `minimalt ca sign` or `minimalt cert`, and reload";
    let finding = match naming.trust.check(own, Date::now()) {
        Err(Distrust::UnknownCa) => Finding::warning(
            format!(
                "the certificate for {} cannot be checked, since its CA is not in `trust`",
                own.name
            ),
            "add the CA's file to `trust`",
        ),
        Err(why) => Finding::obstacle(format!("{}: {why}", own.name), renew),
        Ok(()) if own.expires_soon() => Finding::warning(
            format!("the certificate for {} expires at {}", own.name, own.not_after),
            renew,
        ),
        Ok(()) => return Vec::new(),
    };
    vec![finding]
}

fn revocations(config: &Config) -> impl Iterator<Item = Finding> {
    config.policy.revocation_files.iter().filter_map(|path| match read_revocations(path) {
        Ok(Some(list)) => (!config.policy.names.obeys(&list.authority())).then(|| {
            Finding::obstacle(
                format!("{} is from a CA that is not trusted", path.display()),
                "add the CA's file to `trust`",
            )
        }),
        Ok(None) => Some(Finding::warning(
            format!("{} does not exist yet", path.display()),
            "check the path; the first `minimalt ca revoke` makes it",
        )),
        Err(error) => Some(obstacle(&error, "check `revocations`")),
    })
}

fn obstacle(error: &anyhow::Error, default_fix: &str) -> Finding {
    let text = format!("{error:#}");
    let (problem, fix) = text.split_once("\n  fix: ").unwrap_or((&text, default_fix));
    Finding::obstacle(problem, fix)
}

fn one_time_addresses(config: &Config, running: &Status) -> impl Iterator<Item = Finding> {
    let unfit =
        config.router.as_ref().and_then(|router| minimalt_daemon::check_router(router).err());
    let down = running.access_router.as_ref().and_then(|it| {
        let problem = format!("the access router {}: {}", it.router, it.problem.as_ref()?);
        Some(Finding::warning(
            problem,
            "check `access_router` here, and [router] and the firewall there",
        ))
    });
    unfit.map(|error| obstacle(&error, "check [router]")).into_iter().chain(down)
}

fn port(place: &Place, bind: fn(SocketAddr) -> io::Result<()>) -> Option<Finding> {
    let address = place.resolve_one_blocking().ok()?;
    let SetupError { problem, fix, .. } = SetupError::cannot_listen(address, &bind(address).err()?);
    Some(Finding::obstacle(problem, fix))
}

/// Those that the daemon does not have already. It binds an absent address all the same.
fn proxy_ports(config: &Config, running: &Status) -> impl Iterator<Item = Finding> {
    let is_bound =
        |listen: &StreamAddress| running.proxies.iter().any(|one| one.listen == listen.to_string());
    config.policy.proxies.iter().filter(move |table| !is_bound(&table.listen)).filter_map(|table| {
        let address = table.listen.place()?.resolve_one_blocking().ok()?;
        let error = match table.listen {
            StreamAddress::Udp(_) => UdpSocket::bind(address).err(),
            _ => TcpListener::bind(address).err(),
        };
        let error = error.filter(|error| error.kind() != io::ErrorKind::AddrNotAvailable)?;
        let problem = format!("[{}]: cannot listen on {}: {error}", table.name, table.listen);
        Some(Finding::obstacle(problem, "choose another address or port"))
    })
}

/// The daemon starts all the same, and looks these up again.
fn unresolved_names(config: &Config) -> impl Iterator<Item = Finding> {
    let targets =
        config.policy.services.values().filter_map(|service| service.to.as_ref()?.place());
    let own = [&config.listen].into_iter().chain(&config.listen_tcp).chain(&config.metrics);
    own.chain(&config.policy.names.advertise).chain(targets).filter_map(|place| {
        let error = place.resolve_blocking().err()?;
        Some(Finding::warning(
            format!("cannot resolve {place}: {error}"),
            "check the name; the daemon keeps trying it",
        ))
    })
}

/// Loads the gate, which puts it through this kernel's verifier.
fn kernel() -> Vec<Finding> {
    let has = |cap| caps::has_cap(None, CapSet::Effective, cap).unwrap_or(false);
    let missing: Vec<_> =
        NEEDED.into_iter().filter(|cap| !has(*cap)).map(|cap| cap.to_string()).collect();
    let mut found = Vec::new();
    if !missing.is_empty() {
        let fix = "run as root or by the systemd unit, or set datapath = \"udp\"";
        found.push(Finding::obstacle(format!("this user lacks {}", missing.join(", ")), fix));
    } else if let Err(error) = Program::load(1, 0) {
        found.push(Finding::obstacle(
            format!("this kernel does not load the gate: {error}"),
            "use Linux 6.1 or later, or set datapath = \"udp\"",
        ));
    } else if let Err(error) = Socket::unbound() {
        found.push(Finding::obstacle(
            format!("AF_XDP is not available: {error}"),
            "use a kernel with CONFIG_XDP_SOCKETS, and allow the address family",
        ));
    }
    let lockable = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |(soft, _)| soft) >> 20;
    if !has(Capability::CAP_IPC_LOCK) && lockable < LOCKED_MIB {
        let problem = format!(
            "the memlock limit is {lockable} MiB, and AF_XDP's frames may need {LOCKED_MIB}"
        );
        found
            .push(Finding::obstacle(problem, "grant CAP_IPC_LOCK, or raise the limit (ulimit -l)"));
    }
    found
}

async fn examine(config: &Config) -> Result<Vec<Finding>> {
    let answer =
        Client::new(&config.socket).command(&ApiCommand::Status { max_tunnels: Some(0) }).await;
    let running: Option<Status> =
        answer.ok().map(|(_, json)| serde_json::from_str(&json)).transpose()?;
    let mut found = certificate(config);
    found.extend(config.policy.warnings.iter().map(|one| Finding::warning(&one.problem, one.fix)));
    match &running {
        Some(status) => print(format!("ok: a daemon is running, on {}", status.datapath))?,
        None => {
            found.extend(port(&config.listen, |address| UdpSocket::bind(address).map(drop)));
            let tcp = config.listen_tcp.as_ref();
            found.extend(
                tcp.and_then(|place| port(place, |address| TcpListener::bind(address).map(drop))),
            );
        }
    }
    found.extend(unresolved_names(config).chain(revocations(config)));
    let running = running.unwrap_or_default();
    found.extend(proxy_ports(config, &running));
    let stale = running.names.revocations_problem.as_ref();
    found.extend(
        stale.map(|why| Finding::warning(format!("revocations: {why}"), "see the daemon's log")),
    );
    let names = config.xdp.gated();
    for relay in &running.relays {
        let warn = |why| {
            Finding::warning(
                format!("the relay {}: {why}", relay.relay),
                "check `relay` here, and `relay_allow` and the firewall there",
            )
        };
        found.extend(relay.problem.as_ref().map(warn));
    }
    found.extend(one_time_addresses(config, &running).chain(firewall::findings(config)));
    if names.is_empty() {
        print(match &config.router {
            Some(_) => "ok: an access router, whose own port is on plain UDP",
            None => "ok: plain UDP; set `interface` for XDP",
        })?;
        return Ok(found);
    }
    // A gate that is attached has passed these, under a user that may not be this one.
    let unfit = if running.xdp.is_some() { Vec::new() } else { kernel() };
    let links = Link::all()?;
    for name in names {
        let own = interface::findings(&links, name, &config.xdp, &running);
        if own.is_empty() && unfit.is_empty() {
            print(format!(
                "ok: XDP on {name}. Packets for our port skip nftables and tcpdump; see `minimalt block` and `minimalt capture`"
            ))?;
        }
        found.extend(own);
    }
    found.extend(unfit);
    if config.xdp.attach == Some(AttachMode::Generic) {
        found.push(Finding::warning(
            "generic XDP runs after the kernel has built and merged packets. It saves much less in a flood, and merged packets meet the firewall",
            "remove xdp.mode, unless the driver has no native XDP",
        ));
    }
    Ok(found)
}

pub async fn run(path: Option<PathBuf>, socket: Option<PathBuf>) -> Result<()> {
    let config = Config::load(path, socket)?;
    match &config.path {
        Some(path) => print(format!("ok: {} and the files that it names", path.display()))?,
        None => print("ok: no configuration file, so an anonymous client")?,
    }
    let found = examine(&config).await?;
    found.iter().try_for_each(print)?;
    let problems = found.iter().filter(|finding| finding.is_obstacle).count();
    ensure!(problems == 0, "problems found: {problems}");
    Ok(())
}
