//! `status`, for people.

use super::print;
use anyhow::Result;
use minimalt_client::Client;
use serde_json::Value;
use std::io::IsTerminal;
use std::time::Duration;

const TUNNELS_SHOWN: &str = "tunnels=20";
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

pub async fn status(client: &Client, json: bool, watch: bool) -> Result<()> {
    let clear = if watch && std::io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
    loop {
        if json {
            print(client.status().await?.trim_end())?;
        } else {
            let (_, text) = client.request(&["STATUS", TUNNELS_SHOWN]).await?;
            print(format!("{clear}{}", render(&serde_json::from_str(&text)?).join("\n")))?;
        }
        if !watch {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn size(value: &Value) -> String {
    let bytes = value.as_f64().unwrap_or_default();
    let power = (bytes.max(1.0).log2() as usize / 10).min(4);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power];
    format!("{:.digits$} {unit}", bytes / 1024f64.powi(power as i32), digits = power.min(1))
}

fn datapath(served: &Value) -> String {
    let mut name = served["interface"].as_str().map_or(String::new(), |name| format!(" on {name}"));
    if let Some(device) = served["device"].as_str().filter(|device| served["interface"] != *device)
    {
        name += &format!(" ({device})");
    }
    let mut lines = match served["mode"].as_str() {
        None => format!("udp{name}"),
        Some(mode) => format!(
            "xdp{name}, {mode} mode, {}, queues: {}, sending by {}, {}",
            if served["zero_copy"] == true { "zero-copy" } else { "copying" },
            served["queues"],
            text(&served["send"]),
            if served["shared"] == true { "shared" } else { "not shared" },
        ),
    };
    for (label, field) in [
        ("fallback", "fallback_reason"),
        ("copying because", "copy_reason"),
        ("the daemon sends puzzles because", "puzzles_reason"),
    ] {
        lines.extend(served[field].as_str().map(|reason| format!("\n    {label}: {reason}")));
    }
    lines
}

fn render(status: &Value) -> Vec<String> {
    let get = |key: &str| text(&status[key]);
    let list = |key: &str, show: fn(&Value) -> String| {
        items(&status[key]).iter().map(show).collect::<Vec<_>>().join(", ")
    };
    let puzzle = &status["puzzle"];
    // A daemon of the first release has only `xdp`.
    let interfaces = status["interfaces"].as_array().cloned().unwrap_or_else(|| {
        let mut only = status["xdp"].clone();
        only["fallback_reason"] = status["fallback_reason"].clone();
        vec![only]
    });
    let each: Vec<_> = interfaces.iter().map(datapath).collect();
    let datapath = if each.is_empty() { "udp".into() } else { each.join("\n  datapath: ") };
    let names = &status["names"];
    let name = names["name"].as_str().map(|name| {
        let warning = if names["expires_soon"] == true { "; RENEW IT" } else { "" };
        format!("{name}, certified until {}{warning}", text(&names["expires"]))
    });
    let directory = |entry: &Value| {
        format!("{} ({})", text(&entry["address"]), entry["problem"].as_str().unwrap_or("ok"))
    };
    let directories: Vec<_> = items(&names["directories"]).iter().map(directory).collect();
    let holding = names["directory"]
        .as_object()
        .map(|own| format!("{} names, {} requests answered", own["registered"], own["requests"]));
    let demanded = if puzzle["active"] == true { "demanded" } else { "not demanded" };
    let facts = [
        (
            "address",
            status["key"]
                .as_str()
                .map_or(get("listen") + " (client only)", |key| format!("{key}@{}", get("listen"))),
        ),
        ("name", name.unwrap_or_default()),
        ("directories", directories.join(", ")),
        ("as a directory", holding.unwrap_or_default()),
        ("datapath", datapath),
        ("services", list("services", text)),
        (
            "activity",
            format!(
                "{} tunnels, {} connections, {} handshakes, {} rekeys",
                get("tunnel_count"),
                get("connections"),
                get("handshakes"),
                get("rekeys")
            ),
        ),
        ("puzzles", format!("{}, {demanded} now, {} bits", text(&puzzle["mode"]), puzzle["bits"])),
        ("blocked", list("blocked", |block| text(&block["prefix"]))),
        (
            "top sources",
            list("top_sources", |source| {
                format!(
                    "{} ({:.0}%)",
                    text(&source["address"]),
                    source["share"].as_f64().unwrap_or_default() * 100.0
                )
            }),
        ),
    ];
    let mut lines = vec![format!("minimalt {}", get("version"))];
    lines.extend(
        facts
            .iter()
            .filter(|(_, fact)| !fact.is_empty())
            .map(|(name, fact)| format!("  {name}: {fact}")),
    );
    lines.push(format!("\n{:<23}{:>14}{:>12}", "gate", "packets", "per second"));
    for (name, count) in status["gate"].as_object().into_iter().flatten() {
        lines.push(format!(
            "  {name:<21}{:>14}{:>12}",
            text(count),
            text(&status["gate_per_second"][name])
        ));
    }
    for tunnel in items(&status["tunnels"]) {
        let way = if tunnel["role"] == "client" { "to" } else { "from" };
        lines.push(format!("\ntunnel {way} {}", text(&tunnel["peer"])));
        lines.extend(tunnel["server"].as_str().map(|key| format!("  server: {key}")));
        lines.push(format!(
            "  connections: {}, box version {}, generation {}",
            tunnel["connections"], tunnel["box_version"], tunnel["generation"]
        ));
        lines.push(format!(
            "  path: {:.3} ms, packets of {} bytes",
            tunnel["rtt_us"].as_f64().unwrap_or_default() / 1000.0,
            tunnel["mtu"]
        ));
        lines.push(format!(
            "  transfer: {} received, {} sent",
            size(&tunnel["bytes_received"]),
            size(&tunnel["bytes_sent"])
        ));
    }
    let hidden = status["tunnel_count"]
        .as_u64()
        .unwrap_or_default()
        .saturating_sub(items(&status["tunnels"]).len() as u64);
    lines.extend((hidden > 0).then(|| format!("\n{hidden} more tunnels; --json lists them all")));
    lines
}
