//! The status, for Prometheus. No name or label comes from a peer.

use super::status::StatusSource;
use anyhow::Result;
use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use minimalt_api::status::{RevocationList, ServiceCounts, Status};
use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

const MAX_SCRAPES: usize = 16;
const MAX_REQUEST: usize = 8192;
const TIMEOUT: Duration = Duration::from_secs(5);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labelled<M> = Family<[(&'static str, String); 1], M>;

/// The encoder writes a value as it is, and an interface's name may hold a quote.
fn label(name: &'static str, value: &str) -> [(&'static str, String); 1] {
    [(name, value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))]
}

fn counters_by<'a>(
    name: &'static str,
    values: impl IntoIterator<Item = (&'a String, u64)>,
) -> Labelled<Counter> {
    let family = Labelled::<Counter>::default();
    values
        .into_iter()
        .for_each(|(key, value)| _ = family.get_or_create(&label(name, key)).inc_by(value));
    family
}

fn gauges_by<'a>(
    name: &'static str,
    values: impl IntoIterator<Item = (&'a String, u64)>,
) -> Labelled<Gauge> {
    let family = Labelled::<Gauge>::default();
    values
        .into_iter()
        .for_each(|(key, value)| _ = family.get_or_create(&label(name, key)).set(value as i64));
    family
}

fn registry(status: &Status) -> Registry {
    let (names, directory) = (&status.names, status.names.directory.as_ref());
    let mut registry = Registry::with_prefix("minimalt");
    for (name, help, value) in [
        ("xdp", "1 while the gate runs in XDP", Some(status.xdp.is_some().into())),
        ("uptime_seconds", "Time since the daemon started", Some(status.uptime_s)),
        ("tunnels", "Open tunnels", Some(status.tunnel_count)),
        ("tunnel_ids", "IDs in the gate's map", Some(status.tunnel_ids)),
        ("connections", "Open connections", Some(status.connections)),
        ("buffered_bytes", "Bytes in connections' buffers", Some(status.buffered_bytes)),
        ("reserved_bytes", "Bytes promised to connections' buffers", Some(status.reserved_bytes)),
        ("puzzles_active", "1 while the gate demands puzzles", Some(status.puzzle.active.into())),
        ("puzzle_bits", "The puzzles' difficulty", Some(status.puzzle.bits.into())),
        ("certificate_expiry_seconds", "Time until our certificate expires", names.expires_in_s),
        (
            "binary_replaced",
            "1 if the daemon's file has changed since it started",
            Some(status.binary_replaced.into()),
        ),
        (
            "registered",
            "1 while some directory has this host's record",
            names
                .name
                .as_ref()
                .map(|_| names.directories.iter().any(|it| it.problem.is_none()).into()),
        ),
        (
            "directories_down",
            "This host's directories that fail",
            Some(names.directories.iter().filter(|it| it.problem.is_some()).count() as u64),
        ),
        (
            "revocations_checked_age_seconds",
            "Time since this host knew that it has the newest lists",
            names.revocations_checked_s,
        ),
        (
            "revocations_problem",
            "1 while lists cannot be read, fetched or stored",
            Some(names.revocations_problem.is_some().into()),
        ),
        ("cached_names", "Verified names that this host holds", Some(names.cached)),
        (
            "relay_hosts",
            "Hosts that have a port here",
            status.relay.as_ref().map(|own| own.hosts.len() as u64),
        ),
        (
            "relays_down",
            "This host's relays that do not answer",
            Some(status.relays.iter().filter(|it| it.problem.is_some()).count() as u64),
        ),
        (
            "router_hosts",
            "Hosts of this access router",
            status.router.as_ref().map(|own| own.hosts.len() as u64),
        ),
        (
            "access_router_down",
            "1 while this host's access router gives no addresses",
            status.access_router.as_ref().map(|it| it.problem.is_some().into()),
        ),
        ("tcp_connections", "Connections to listen_tcp", Some(status.tcp_connections)),
        ("directory_names", "Names registered here", directory.map(|own| own.registered)),
    ] {
        value.into_iter().for_each(|value| registry.register(name, help, ConstGauge::new(value)));
    }
    let counters = status
        .counters
        .iter()
        .map(|(name, count)| (&name[..], "See `counters` in the status", *count));
    let lookups = [("lookups", "Names asked of directories", names.lookups)];
    let requests = directory.map(|own| ("directory_requests", "Names asked here", own.requests));
    for (name, help, value) in counters.chain(lookups).chain(requests) {
        registry.register(name, help, ConstCounter::new(value));
    }
    let verdicts = status.gate.iter().map(|(verdict, count)| (verdict, *count));
    registry.register(
        "gate_packets",
        "Packets by the gate's verdict",
        counters_by("verdict", verdicts),
    );
    if let Some(router) = &status.router {
        let verdicts = router.counters.iter().map(|(verdict, count)| (verdict, *count));
        registry.register(
            "router_packets",
            "Packets by the access router's verdict",
            counters_by("verdict", verdicts),
        );
    }
    let mut fallbacks = BTreeMap::new();
    for one in &status.interfaces {
        *fallbacks.entry(&one.interface).or_default() |= u64::from(one.fallback_reason.is_some());
    }
    registry.register(
        "gate_fallback",
        "1 while the gate is not attached as configured",
        gauges_by("interface", fallbacks),
    );
    register_lists(&mut registry, &names.revocations);
    register_services(&mut registry, &status.by_service);
    registry
}

fn register_lists(registry: &mut Registry, lists: &[RevocationList]) {
    let each = |field: fn(&RevocationList) -> u64| {
        gauges_by("authority", lists.iter().map(|list| (&list.authority, field(list))))
    };
    registry.register(
        "revocations_number",
        "The number of each CA's list",
        each(|list| list.number),
    );
    registry.register(
        "revocations_age_seconds",
        "Time since each list was issued",
        each(|list| list.age_s),
    );
    registry.register("revoked_keys", "Keys on each list", each(|list| list.keys as u64));
}

fn register_services(registry: &mut Registry, services: &BTreeMap<String, ServiceCounts>) {
    let each = |field: fn(&ServiceCounts) -> u64| {
        services.iter().map(move |(name, counts)| (name, field(counts)))
    };
    registry.register(
        "service_connections",
        "Open connections",
        gauges_by("service", each(|it| it.connections)),
    );
    for (name, help, counts) in [
        ("service_admitted", "Callers that were let in", each(|it| it.admitted)),
        ("service_refused", "Callers that were turned away", each(|it| it.refused)),
        (
            "service_backend_failures",
            "Connections that the target or program failed",
            each(|it| it.backend_failures),
        ),
        ("service_sent_bytes", "Bytes from the service", each(|it| it.bytes_sent)),
        ("service_received_bytes", "Bytes to the service", each(|it| it.bytes_received)),
    ] {
        registry.register(name, help, counters_by("service", counts));
    }
}

async fn scrape(source: &StatusSource, request: Request<Incoming>) -> Result<Response<String>> {
    let (response, mut body) = (Response::builder(), String::new());
    if request.method() != Method::GET || request.uri().path() != "/metrics" {
        return Ok(response
            .status(StatusCode::NOT_FOUND)
            .body("GET /metrics is all there is\n".into())?);
    }
    text::encode(&mut body, &registry(&source.status(0).await))?;
    Ok(response.header(CONTENT_TYPE, OPEN_METRICS).body(body)?)
}

pub(super) async fn serve(listener: TcpListener, source: Rc<StatusSource>) {
    let permits = Arc::new(Semaphore::new(MAX_SCRAPES));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely: trying again at once would spin.
            tokio::time::sleep(TIMEOUT / 10).await;
            continue;
        };
        let source = source.clone();
        tokio::task::spawn_local(async move {
            let mut http = http1::Builder::new();
            http.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST);
            let served = http.serve_connection(
                TokioIo::new(stream),
                service_fn(|request| scrape(&source, request)),
            );
            drop((tokio::time::timeout(TIMEOUT, served).await, permit));
        });
    }
}
