//! `status`, for people.

use super::print;
use anyhow::Result;
use minimalt_api::ApiCommand;
use minimalt_api::status::{AccessRouter, OwnRouter};
use minimalt_api::status::{Interface, Names, Status, Tunnel};
use minimalt_client::Client;
use std::io::IsTerminal;
use std::time::Duration;

const TUNNELS_SHOWN: Option<usize> = Some(20);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

pub async fn status(client: &Client, json: bool, watch: bool) -> Result<()> {
    let clear = if watch && std::io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
    loop {
        if json {
            print(client.status().await?.trim_end())?;
        } else {
            let (_, text) =
                client.command(&ApiCommand::Status { max_tunnels: TUNNELS_SHOWN }).await?;
            print(format!("{clear}{}", render(&serde_json::from_str(&text)?).join("\n")))?;
        }
        if !watch {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

pub(super) fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() as usize / 10).min(4);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power];
    format!("{:.digits$} {unit}", bytes as f64 / 1024f64.powi(power as i32), digits = power.min(1))
}

fn join<T>(items: &[T], separator: &str, show: impl Fn(&T) -> String) -> String {
    items.iter().map(show).collect::<Vec<_>>().join(separator)
}

fn datapath(one: &Interface) -> String {
    let mut name =
        if one.interface.is_empty() { String::new() } else { format!(" on {}", one.interface) };
    name.extend(
        one.device
            .iter()
            .filter(|device| **device != one.interface)
            .map(|device| format!(" ({device})")),
    );
    let mut lines = match &one.mode {
        None => format!("udp{name}"),
        Some(mode) => format!(
            "xdp{name}, {mode} mode, {}, queues: {}, sending by {}, {}",
            if one.zero_copy == Some(true) { "zero-copy" } else { "copying" },
            one.queues.unwrap_or_default(),
            one.send.as_deref().unwrap_or_default(),
            if one.shared == Some(true) { "shared" } else { "not shared" },
        ),
    };
    for (label, reason) in [
        ("fallback", &one.fallback_reason),
        ("copying because", &one.copy_reason),
        ("the daemon sends puzzles because", &one.puzzles_reason),
    ] {
        lines.extend(reason.iter().map(|reason| format!("\n    {label}: {reason}")));
    }
    lines
}

fn tunnel(tunnel: &Tunnel) -> String {
    let Tunnel { peer, connections, box_version, generation, mtu, .. } = tunnel;
    // Version 0 of the daemon has only direct paths.
    let path = if tunnel.path.is_empty() { "direct" } else { &tunnel.path };
    let post_quantum = if tunnel.post_quantum { "yes" } else { "no" };
    let ecn = if tunnel.ecn { ", ECN" } else { "" };
    let addresses = match &tunnel.peer_prefix {
        Some(prefix) => format!(", one-time addresses (the peer's in {prefix})"),
        None if tunnel.one_time_addresses => ", one-time addresses".into(),
        None => String::new(),
    };
    format!(
        "\ntunnel {} {peer}{}\n  \
         connections: {connections}, box version {box_version}, generation {generation}, post-quantum: {post_quantum}\n  \
         path: {path}, {:.3} ms, packets of {mtu} bytes{ecn}{addresses}\n  \
         transfer: {} received, {} sent",
        if tunnel.role == "client" { "to" } else { "from" },
        tunnel.server.as_ref().map(|key| format!("\n  server: {key}")).unwrap_or_default(),
        tunnel.rtt_us as f64 / 1000.0,
        size(tunnel.bytes_received),
        size(tunnel.bytes_sent),
    )
}

fn revocations(names: &Names) -> String {
    let lists = names.revocations.iter().map(|list| {
        format!(
            "list {} of {:.8}, {} keys, issued {}",
            list.number, list.authority, list.keys, list.issued
        )
    });
    Vec::from_iter(lists.chain(names.revocations_problem.clone())).join("; ")
}

fn access_router(AccessRouter { router, prefix, addresses, problem }: &AccessRouter) -> String {
    let ready =
        || format!("ok, {addresses} addresses ready in {}", prefix.as_deref().unwrap_or_default());
    format!("{router} ({})", problem.clone().unwrap_or_else(ready))
}

fn own_router(OwnRouter { inside, outside, prefix, hosts, .. }: &OwnRouter) -> String {
    let [inside, outside] = [inside, outside]
        .map(|side| format!("{} ({})", side.interface, side.mode.as_deref().unwrap_or("detached")));
    format!("{} hosts on {inside}, as {prefix} on {outside}", hosts.len())
}

fn render(status: &Status) -> Vec<String> {
    let Status { listen, names, puzzle, tunnel_count, connections, handshakes, rekeys, .. } =
        status;
    // Version 0 of the daemon has no `interfaces`.
    let only = [Interface {
        fallback_reason: status.fallback_reason.clone(),
        ..status.xdp.clone().unwrap_or_default()
    }];
    let interfaces = if status.interfaces.is_empty() { &only[..] } else { &status.interfaces };
    let renew = if names.expires_soon { "; RENEW IT" } else { "" };
    let name = names
        .name
        .as_ref()
        .zip(names.expires.as_ref())
        .map(|(name, expires)| format!("{name}, certified until {expires}{renew}"));
    let holding = names
        .directory
        .as_ref()
        .map(|own| format!("{} names, {} requests answered", own.registered, own.requests));
    let address = status.key.as_ref().map_or(format!("{listen} (client only)"), |key| {
        let unknown =
            status.access_router.as_ref().map(|_| "none until the access router answers".into());
        status.address.clone().or(unknown).unwrap_or(format!("{key}@{listen}"))
    });
    let tcp = status.tcp_port.map(|port| format!(", TCP port {port}")).unwrap_or_default();
    let listening = status.key.as_ref().map(|_| format!("{listen}{tcp}"));
    let relays = join(&status.relays, ", ", |one| {
        format!("{} ({})", one.relay, one.problem.as_deref().unwrap_or("ok"))
    });
    let lent = status.relay.as_ref().map(|own| {
        let [forwarded, dropped] = ["relay_forwarded", "relay_dropped"]
            .map(|name| status.counters.get(name).unwrap_or(&0));
        format!("{} hosts, {forwarded} packets passed, {dropped} dropped", own.hosts.len())
    });
    let directories = join(&names.directories, ", ", |one| {
        format!("{} ({})", one.address, one.problem.as_deref().unwrap_or("ok"))
    });
    let sources = join(&status.top_sources, ", ", |source| {
        format!("{} ({:.0}%)", source.address, source.share * 100.0)
    });
    let activity = format!(
        "{tunnel_count} tunnels, {connections} connections, {handshakes} handshakes, {rekeys} rekeys"
    );
    let demanded = if puzzle.active { "demanded" } else { "not demanded" };
    let facts = [
        ("address", address),
        ("listening", listening.unwrap_or_default()),
        ("relays", relays),
        ("as a relay", lent.unwrap_or_default()),
        ("access router", status.access_router.as_ref().map(access_router).unwrap_or_default()),
        ("as an access router", status.router.as_ref().map(own_router).unwrap_or_default()),
        ("name", name.unwrap_or_default()),
        ("directories", directories),
        ("revocations", revocations(names)),
        ("as a directory", holding.unwrap_or_default()),
        ("datapath", join(interfaces, "\n  datapath: ", datapath)),
        ("services", status.services.join(", ")),
        ("proxies", join(&status.proxies, ", ", |one| format!("{} on {}", one.name, one.listen))),
        ("activity", activity),
        ("puzzles", format!("{}, {demanded} now, {} bits", puzzle.mode, puzzle.bits)),
        ("blocked", join(&status.blocked, ", ", |block| block.prefix.clone())),
        ("top sources", sources),
    ];
    let stale = if status.binary_replaced { " (its binary has been replaced)" } else { "" };
    let mut lines = vec![format!("minimalt {}{stale}", status.version)];
    lines.extend(
        facts
            .iter()
            .filter(|(_, fact)| !fact.is_empty())
            .map(|(name, fact)| format!("  {name}: {fact}")),
    );
    lines.push(format!("\n{:<23}{:>14}{:>12}", "gate", "packets", "per second"));
    for (name, count) in &status.gate {
        let rate = status.gate_per_second.get(name).unwrap_or(&0);
        lines.push(format!("  {name:<21}{count:>14}{rate:>12}"));
    }
    if let Some(router) = &status.router {
        lines.push(format!("\n{:<23}{:>14}", "access router", "packets"));
        lines
            .extend(router.counters.iter().map(|(name, count)| format!("  {name:<21}{count:>14}")));
    }
    lines.extend(status.tunnels.iter().map(tunnel));
    let hidden = tunnel_count.saturating_sub(status.tunnels.len() as u64);
    lines.extend((hidden > 0).then(|| format!("\n{hidden} more tunnels; --json lists them all")));
    lines
}
