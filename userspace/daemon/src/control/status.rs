//! What `status --json` prints. `docs/api.md` explains the fields.

use super::Control;
use crate::config::file::Keyword;
use crate::shared::{Mail, Report};
use minimalt_io::{Counter, GateStats, SetupError, now};
use minimalt_proto::wire::header::Role;
use minimalt_proto::{Time, TunnelInfo};
use minimalt_xdp::InterfaceReport;
use serde_json::{Value, json};
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

const FORMAT: u32 = 0;
const RATE_WINDOW: Duration = Duration::from_secs(1);
const TOP_SOURCES: usize = 5;

/// The gate's recent counters.
#[derive(Default)]
pub(super) struct Rates(VecDeque<(Time, GateStats)>);

impl Rates {
    pub fn record(&mut self, now: Time, stats: GateStats) {
        while self.0.get(1).is_some_and(|(then, _)| now - *then >= RATE_WINDOW) {
            self.0.pop_front();
        }
        self.0.push_back((now, stats));
    }

    fn per_second(&self, now: Time, stats: GateStats) -> GateStats {
        let Some((then, earlier)) = self.0.front() else { return GateStats::default() };
        let seconds = (now - *then).max(RATE_WINDOW).as_secs_f64();
        GateStats(stats.since(earlier).0.map(|count| (count as f64 / seconds).round() as u64))
    }
}

fn named(stats: GateStats) -> BTreeMap<&'static str, u64> {
    Counter::ALL.into_iter().map(|counter| (counter.name(), stats[counter])).collect()
}

fn interface(InterfaceReport { interface, device, xdp, fallback }: &InterfaceReport) -> Value {
    let (device, xdp) = (device.as_ref(), xdp.as_ref());
    json!({
        "interface": interface,
        "device": device.map(|device| &device.name),
        "driver": device.map(|device| &device.driver),
        "datapath": if xdp.is_some() { "xdp" } else { "udp" },
        "fallback_reason": fallback.as_ref().map(SetupError::on_one_line),
        "mode": xdp.map(|xdp| xdp.mode.name()),
        "shared": xdp.map(|xdp| xdp.alone_reason.is_none()),
        "alone_reason": xdp.and_then(|xdp| xdp.alone_reason.as_ref()),
        "queues": xdp.map(|xdp| xdp.queues),
        "zero_copy": xdp.map(|xdp| xdp.zero_copy_queues > 0),
        "zero_copy_queues": xdp.map(|xdp| xdp.zero_copy_queues),
        "copy_reason": xdp.and_then(|xdp| xdp.copy_reason.as_ref()),
        "send": xdp.map(|xdp| Some(xdp.send).word()),
        "puzzles": xdp.map(|xdp| if xdp.puzzles_reason.is_some() { "daemon" } else { "gate" }),
        "puzzles_reason": xdp.and_then(|xdp| xdp.puzzles_reason),
        "max_packet": xdp.map(|xdp| xdp.max_packet),
    })
}

fn tunnel(worker: usize, tunnel: &TunnelInfo) -> Value {
    json!({
        "role": if tunnel.role == Role::Client { "client" } else { "server" },
        "id": tunnel.id.map(|id| format!("{id:?}")),
        "server": tunnel.server.map(|server| server.to_string()),
        "peer": tunnel.peer.to_string(),
        "validated": tunnel.validated,
        "worker": worker,
        "box_version": tunnel.version as u8,
        "generation": tunnel.generation,
        "connections": tunnel.connections,
        "rtt_us": tunnel.rtt.as_micros() as u64,
        "mtu": tunnel.mtu,
        "congestion_window": tunnel.congestion_window,
        "bytes_sent": tunnel.bytes_sent,
        "bytes_received": tunnel.bytes_received,
        "age_ms": tunnel.age.as_millis() as u64,
        "silence_ms": tunnel.silence.as_millis() as u64,
    })
}

impl Control {
    fn names_status(&self) -> Value {
        let (naming, today) = (&self.shared.policy.load().naming, minimalt_directory::Date::now());
        let certificate = naming.certificate.as_ref();
        let directory = |(address, problem)| json!({ "address": address, "problem": problem });
        json!({
            "name": certificate.map(|own| own.name.as_str()),
            "expires": certificate.map(|own| own.not_after.to_string()),
            "expires_in_s": certificate.map(|own| own.not_after.0.saturating_sub(today.0)),
            "expires_soon": certificate.is_some_and(super::upkeep::expires_soon),
            "directories": self.upkeep.directories().into_iter().map(directory).collect::<Vec<_>>(),
            "cached": self.shared.names.count(),
            "lookups": self.lookups.started(),
            "directory": naming.is_directory.then(|| json!({
                "registered": self.shared.directory.registered_count(),
                "requests": self.shared.directory.requests(),
                "unpublished": self.publishing.waiting(),
            })),
        })
    }

    pub(super) async fn status(&self, max_tunnels: usize) -> String {
        let reports = self.ask_all(|reply| Mail::Report { max_tunnels, reply }).await;
        let total = |field: fn(&Report) -> u64| reports.iter().map(field).sum::<u64>();
        let minimalt_xdp::Report { interfaces: served, losses } = &*self.xdp.report();
        let mut counters = BTreeMap::from([
            ("dropped_overflow", losses.overflow),
            ("dropped_undelivered", losses.undelivered),
            ("first_packets_shed", total(|report| report.first_packets_shed)),
            ("log_lines_dropped", crate::logging::dropped_lines()),
            ("capture_dropped", total(|report| report.capture_dropped)),
            ("worker_allocations", 0),
        ]);
        for (name, count) in
            reports.iter().flat_map(|report| report.protocol.named().chain(report.port.named()))
        {
            *counters.entry(name).or_default() += count;
        }
        let (now, steering) = (now(), &self.shared.steering);
        let (settings, [in_xdp, in_daemon]) = (steering.settings(), steering.stats_by_gate());
        let gate = [in_xdp, in_daemon].into_iter().sum();
        let listen = std::net::SocketAddr::new(self.address.ip(), settings.port);
        let policy = self.shared.policy.load();
        let mut services = self.shared.offers.names();
        services
            .extend(policy.services.iter().filter(|(_, s)| s.to.is_some()).map(|(name, _)| name));
        services.sort();
        let blocked = |(network, until): (&ipnet::IpNet, &Time)| json!({ "prefix": network.to_string(), "remaining_s": (*until != Time::NEVER).then(|| (*until - now).as_secs()) });
        let source = |(address, share): (std::net::IpAddr, f64)| json!({ "address": address.to_string(), "share": share });
        let worker = |report: &Report| json!({ "tunnels": report.tunnel_count, "handshakes": report.protocol.handshakes });
        let xdp = served.iter().find(|served| served.xdp.is_some());
        let fallback = served.iter().find_map(|served| served.fallback.as_ref());
        let mut status = json!({
            "format": FORMAT,
            "version": env!("CARGO_PKG_VERSION"),
            "key": self.shared.host_keys.load().as_ref().map(|keys| keys.identity().to_string()),
            "listen": listen.to_string(),
            "uptime_s": (now - self.started).as_secs(),
            "datapath": if xdp.is_some() { "xdp" } else { "udp" },
            "fallback_reason": fallback.map(SetupError::on_one_line),
            "xdp": xdp.map(interface),
            "interfaces": served.iter().map(interface).collect::<Vec<_>>(),
            "services": services.iter().map(ToString::to_string).collect::<Vec<_>>(),
            "workers": reports.iter().map(worker).collect::<Vec<_>>(),
            "tunnel_count": total(|report| report.tunnel_count as u64),
            "tunnel_ids": steering.tunnel_ids(),
            "connections": total(|report| report.connections as u64),
            "buffered_bytes": total(|report| report.buffered_bytes),
            "reserved_bytes": total(|report| report.reserved_bytes),
            "secrets_locked": minimalt_sodium::all_secrets_locked(),
            "rekeys": total(|report| report.protocol.rekeys),
            "handshakes": total(|report| report.protocol.handshakes),
            "counters": counters,
            "names": self.names_status(),
            "gate": named(gate),
            "gate_in_daemon": named(in_daemon),
            "gate_per_second": named(self.rates.borrow().per_second(now, gate)),
            "puzzle": {
                "mode": settings.puzzle_mode.word(),
                "active": steering.demands_puzzles(now),
                "bits": settings.puzzle_bits,
            },
            "blocked": self.defence.borrow().blocked.iter().map(blocked).collect::<Vec<_>>(),
            "top_sources": steering.top_sources(now, TOP_SOURCES).into_iter().map(source).collect::<Vec<_>>(),
        })
        .to_string();
        // One at a time: a tree of values for every tunnel would take ten times the memory of the text.
        status.pop();
        status += ",\"tunnels\":[";
        let tunnels = reports
            .iter()
            .enumerate()
            .flat_map(|(worker, r)| r.tunnels.iter().map(move |t| tunnel(worker, t)));
        for (index, tunnel) in tunnels.take(max_tunnels).enumerate() {
            status += if index == 0 { "" } else { "," };
            status += &tunnel.to_string();
        }
        status + "]}"
    }
}
