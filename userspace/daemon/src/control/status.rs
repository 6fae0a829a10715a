//! Gathers what `status --json` prints. `docs/api.md` explains the fields.

use super::revocations::RevocationFiles;
use crate::config::file::Keyword;
use crate::server::{Command, Node};
use crate::shared::Shared;
use minimalt_api::status::{self, Counts, ServiceCounts, Status};
use minimalt_directory::{Certificate, Date, Registration, RevocationList};
use minimalt_io::{Counter, GateStats, SetupError, now};
use minimalt_proto::wire::header::Role;
use minimalt_proto::{Time, TunnelInfo};
use minimalt_runtime::engine::relay::RelayCounts;
use minimalt_runtime::engine::{Report, WorkerCommand};
use minimalt_xdp::{InterfaceReport, Losses, XdpHandle};
use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::SetOnce;

const RATE_WINDOW: Duration = Duration::from_secs(1);
const TOP_SOURCES: usize = 5;

pub(super) struct StatusSource {
    pub xdp: Arc<XdpHandle>,
    pub revocation_files: RevocationFiles,
    /// Until then a daemon that has taken over does not know its datapath.
    pub has_attached: SetOnce<()>,
    config: Option<PathBuf>,
    node: Arc<Node>,
    pub shared: Arc<Shared>,
    registration: Arc<Registration>,
    /// The gate's recent counters.
    samples: RefCell<VecDeque<(Time, GateStats)>>,
    started: Time,
}

fn named(stats: GateStats) -> Counts {
    Counter::ALL.into_iter().map(|counter| (counter.name().into(), stats[counter])).collect()
}

fn interface(
    InterfaceReport { interface, device, xdp, fallback }: &InterfaceReport,
) -> status::Interface {
    let (device, xdp) = (device.as_ref(), xdp.as_ref());
    status::Interface {
        interface: interface.clone(),
        device: device.map(|device| device.name.clone()),
        driver: device.map(|device| device.driver.clone()),
        datapath: if xdp.is_some() { "xdp" } else { "udp" }.into(),
        fallback_reason: fallback.as_ref().map(SetupError::on_one_line),
        mode: xdp.map(|xdp| xdp.mode.name().into()),
        shared: xdp.map(|xdp| xdp.alone_reason.is_none()),
        alone_reason: xdp.and_then(|xdp| xdp.alone_reason.clone()),
        queues: xdp.map(|xdp| xdp.queues),
        zero_copy: xdp.map(|xdp| xdp.zero_copy_queues > 0),
        zero_copy_queues: xdp.map(|xdp| xdp.zero_copy_queues),
        copy_reason: xdp.and_then(|xdp| xdp.copy_reason.clone()),
        send: xdp.map(|xdp| Some(xdp.send).word().into()),
        puzzles: xdp.map(|xdp| if xdp.puzzles_reason.is_some() { "daemon" } else { "gate" }.into()),
        puzzles_reason: xdp.and_then(|xdp| xdp.puzzles_reason).map(Into::into),
        max_packet: xdp.map(|xdp| xdp.max_packet),
    }
}

fn tunnel(worker: usize, tunnel: &TunnelInfo) -> status::Tunnel {
    status::Tunnel {
        role: if tunnel.role == Role::Client { "client" } else { "server" }.into(),
        id: tunnel.id.map(|id| format!("{id:?}")),
        server: tunnel.server.map(|server| server.to_string()),
        peer: tunnel.peer.to_string(),
        path: tunnel.path.name().into(),
        validated: tunnel.validated,
        worker,
        box_version: tunnel.version as u8,
        generation: tunnel.generation,
        connections: tunnel.connections,
        rtt_us: tunnel.rtt.as_micros() as u64,
        mtu: tunnel.mtu,
        congestion_window: tunnel.congestion_window,
        ecn: tunnel.ecn,
        post_quantum: tunnel.post_quantum,
        one_time_addresses: tunnel.one_time_addresses,
        peer_prefix: tunnel.peer_prefix.map(|prefix| prefix.to_string()),
        bytes_sent: tunnel.bytes_sent,
        bytes_received: tunnel.bytes_received,
        age_ms: tunnel.age.as_millis() as u64,
        silence_ms: tunnel.silence.as_millis() as u64,
    }
}

fn revocation_list(list: &RevocationList) -> status::RevocationList {
    status::RevocationList {
        authority: list.authority().to_string(),
        number: list.number(),
        keys: list.keys().len(),
        issued: list.issued().to_string(),
        age_s: Date::now().0.saturating_sub(list.issued().0),
    }
}

fn counters(reports: &[Report], losses: &Losses, relay: &RelayCounts, tcp_refused: u64) -> Counts {
    let own = [
        ("relay_forwarded", relay.forwarded),
        ("relay_dropped", relay.dropped),
        ("tcp_refused", tcp_refused),
        ("dropped_overflow", losses.overflow),
        ("dropped_undelivered", losses.undelivered),
        ("log_lines_dropped", crate::logging::dropped_lines()),
        // A released field. Allocations are not counted.
        ("worker_allocations", 0),
    ];
    let workers = reports.iter().flat_map(|report| {
        let rest = [
            ("first_packets_shed", report.first_packets_shed),
            ("capture_dropped", report.capture_dropped),
        ];
        report.protocol.named().chain(report.port.named()).chain(rest)
    });
    let mut counters = Counts::new();
    workers.chain(own).for_each(|(name, count)| *counters.entry(name.into()).or_default() += count);
    counters
}

impl StatusSource {
    pub fn new(
        node: Arc<Node>,
        shared: Arc<Shared>,
        registration: Arc<Registration>,
        (xdp, revocation_files): (Arc<XdpHandle>, RevocationFiles),
        config: Option<PathBuf>,
    ) -> Self {
        let (has_attached, samples, started) = (SetOnce::new(), RefCell::default(), now());
        Self {
            xdp,
            revocation_files,
            has_attached,
            config,
            node,
            shared,
            registration,
            samples,
            started,
        }
    }

    pub fn sample_rates(&self) {
        let (mut samples, now) = (self.samples.borrow_mut(), now());
        while samples.get(1).is_some_and(|(then, _)| now - *then >= RATE_WINDOW) {
            samples.pop_front();
        }
        samples.push_back((now, self.node.steering.stats()));
    }

    fn per_second(&self, now: Time, stats: GateStats) -> GateStats {
        let (then, earlier) = self.samples.borrow().front().copied().unwrap_or((now, stats));
        let seconds = (now - then).max(RATE_WINDOW).as_secs_f64();
        GateStats(stats.since(&earlier).0.map(|count| (count as f64 / seconds).round() as u64))
    }

    fn names(&self) -> status::Names {
        let policy = self.shared.policy.load();
        let (certificate, (cached, lookups)) =
            (policy.names.certificate.as_ref(), self.shared.resolver.counts());
        let [registered, requests, unpublished] = self.shared.directory.counts();
        let directories = self.registration.directories().into_iter();
        status::Names {
            name: certificate.map(|own| own.name.to_string()),
            expires: certificate.map(|own| own.not_after.to_string()),
            expires_in_s: certificate.map(|own| own.not_after.0.saturating_sub(Date::now().0)),
            expires_soon: certificate.is_some_and(Certificate::expires_soon),
            directories: directories
                .map(|(address, problem)| status::Directory { address, problem })
                .collect(),
            cached,
            lookups,
            directory: policy.directory.as_ref().map(|_| status::OwnDirectory {
                registered,
                requests,
                unpublished,
            }),
            revocations: policy
                .names
                .trust
                .lists()
                .iter()
                .map(|list| revocation_list(list))
                .collect(),
            revocations_checked_s: (!policy.names.directories.is_empty()
                || !policy.revocation_files.is_empty())
            .then(|| {
                (now() - self.revocation_files.checked_at().unwrap_or(self.started)).as_secs()
            }),
            revocations_problem: self.revocation_files.problem(),
        }
    }

    fn relays(&self) -> Vec<status::Relay> {
        let (own, key) = (self.node.whereabouts.load(), self.node.identity());
        let each = own.relays.values().map(|state| status::Relay {
            relay: state.relay.clone(),
            address: key
                .zip(state.lent.as_ref())
                .map(|(key, lent)| format!("{key}@{}", lent.place)),
            problem: state.problem.clone(),
        });
        each.collect()
    }

    fn own_relay(&self, counts: &RelayCounts) -> Option<status::OwnRelay> {
        let policy = self.shared.policy.load();
        let allow = &policy.relay.as_ref()?.allow;
        let hosts = counts.hosts.iter().map(|(key, port)| status::RelayedHost {
            key: key.to_string(),
            label: allow.label(key).map(Into::into),
            port: *port,
        });
        Some(status::OwnRelay { hosts: hosts.collect() })
    }

    fn access_router(&self) -> Option<status::AccessRouter> {
        let (site, state) = (self.node.site.as_ref()?, self.node.whereabouts.load().site.clone()?);
        Some(status::AccessRouter {
            router: site.router.to_string(),
            prefix: state.prefix.map(|prefix| prefix.to_string()),
            addresses: site.count(),
            problem: state.problem,
        })
    }

    fn own_router(&self) -> Option<status::OwnRouter> {
        let policy = self.shared.policy.load();
        Some(
            self.shared
                .router
                .as_ref()?
                .status(|key| Some(policy.router_allow.as_ref()?.label(key)?.into())),
        )
    }

    fn services(&self) -> Vec<String> {
        let (policy, mut names) = (self.shared.policy.load(), self.shared.offers.names());
        names.extend(
            policy
                .services
                .iter()
                .filter_map(|(name, service)| service.to.as_ref().and(Some(name))),
        );
        names.sort();
        names.iter().map(ToString::to_string).collect()
    }

    /// Every service that is offered is there, so that its metrics start at zero.
    async fn by_service(&self) -> BTreeMap<String, ServiceCounts> {
        let mut total = BTreeMap::from_iter(
            self.services().into_iter().map(|name| (name, ServiceCounts::default())),
        );
        let by_worker =
            self.node.ask_all(|reply| WorkerCommand::Application(Command::ServiceCounts(reply)));
        for (service, counts) in by_worker.await.into_iter().flatten() {
            *total.entry(service).or_default() += counts;
        }
        total
    }

    /// The oldest first. With `only`, those of that uid.
    pub async fn connections(&self, only: Option<u32>) -> status::Connections {
        let by_worker = self
            .node
            .ask_all(|reply| WorkerCommand::Application(Command::Connections(only, reply)));
        let mut connections = Vec::from_iter(by_worker.await.into_iter().flatten());
        connections.sort_by_key(|connection| Reverse(connection.age_ms));
        status::Connections { format: status::FORMAT, connections }
    }

    pub async fn status(&self, max_tunnels: usize) -> Status {
        self.has_attached.wait().await;
        let by_service = self.by_service().await;
        let reports = self.node.reports(max_tunnels).await;
        let total = |field: fn(&Report) -> u64| reports.iter().map(field).sum::<u64>();
        let (now, steering, xdp) = (now(), &self.node.steering, self.xdp.report());
        let (settings, [in_xdp, in_daemon]) = (steering.settings(), steering.stats_by_gate());
        let gate = [in_xdp, in_daemon].into_iter().sum();
        let interfaces: Vec<_> = xdp.interfaces.iter().map(interface).collect();
        let on_xdp = interfaces.iter().find(|one| one.mode.is_some()).cloned();
        let tunnels = reports.iter().enumerate().flat_map(|(worker, report)| {
            report.tunnels.iter().map(move |info| tunnel(worker, info))
        });
        let worker = |report: &Report| status::Worker {
            tunnels: report.tunnel_count,
            handshakes: report.protocol.handshakes,
        };
        let block = |(prefix, until): (_, &Time)| status::Block {
            prefix: ToString::to_string(prefix),
            remaining_s: (*until != Time::NEVER).then(|| (*until - now).as_secs()),
        };
        let sources = steering.top_sources(now, TOP_SOURCES).into_iter();
        let (relay, (tcp_connections, tcp_refused)) =
            (self.shared.relay.counts(), self.shared.tcp.counts());
        Status {
            format: status::FORMAT,
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            config: self.config.as_ref().map(|path| path.display().to_string()),
            post_quantum: self.node.protocol.post_quantum.word().into(),
            // Linux adds "(deleted)" to the name of a program whose file has gone.
            binary_replaced: std::env::current_exe()
                .is_ok_and(|path| path.to_string_lossy().ends_with(" (deleted)")),
            key: self.node.identity().map(|key| key.to_string()),
            address: self.node.public_address(),
            tcp_port: self.node.whereabouts.load().tcp_port,
            tcp_connections,
            relays: self.relays(),
            relay: self.own_relay(&relay),
            access_router: self.access_router(),
            router: self.own_router(),
            listen: self.node.address().to_string(),
            uptime_s: (now - self.started).as_secs(),
            datapath: if on_xdp.is_some() { "xdp" } else { "udp" }.into(),
            fallback_reason: interfaces.iter().find_map(|one| one.fallback_reason.clone()),
            xdp: on_xdp,
            interfaces,
            services: self.services(),
            by_service,
            proxies: (self.shared.policy.load().proxies.iter())
                .map(|table| status::Proxy {
                    name: table.name.clone(),
                    listen: table.listen.to_string(),
                })
                .collect(),
            workers: reports.iter().map(worker).collect(),
            tunnel_count: total(|report| report.tunnel_count as u64),
            tunnel_ids: steering.tunnel_ids() as u64,
            connections: total(|report| report.connections as u64),
            buffered_bytes: total(|report| report.buffered_bytes),
            reserved_bytes: total(|report| report.reserved_bytes),
            secrets_locked: minimalt_sodium::all_secrets_locked(),
            rekeys: total(|report| report.protocol.rekeys),
            handshakes: total(|report| report.protocol.handshakes),
            counters: counters(&reports, &xdp.losses, &relay, tcp_refused),
            names: self.names(),
            gate: named(gate),
            gate_in_daemon: named(in_daemon),
            gate_per_second: named(self.per_second(now, gate)),
            puzzle: status::Puzzle {
                mode: settings.puzzle_mode.word().into(),
                active: steering.demands_puzzles(now),
                bits: settings.puzzle_bits,
            },
            blocked: self.node.defence().blocked.iter().map(block).collect(),
            top_sources: sources
                .map(|(address, share)| status::Source { address: address.to_string(), share })
                .collect(),
            tunnels: tunnels.take(max_tunnels).collect(),
        }
    }
}
