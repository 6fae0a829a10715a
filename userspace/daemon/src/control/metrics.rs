//! The status, for Prometheus. No name or label comes from a peer.

use super::status::StatusSource;
use anyhow::Result;
use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use minimalt_api::Status;
use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

const MAX_SCRAPES: usize = 16;
const MAX_REQUEST: usize = 8192;
const TIMEOUT: Duration = Duration::from_secs(5);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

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
    let gate = Family::<_, Counter>::default();
    for (verdict, count) in &status.gate {
        gate.get_or_create(&[("verdict", verdict.clone())]).inc_by(*count);
    }
    registry.register("gate_packets", "Packets by the gate's verdict", gate);
    registry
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
