//! Reads the nftables ruleset for chains that would drop the daemon's packets. It judges by policy
//! and port alone, so it gives warnings and no verdict.

use super::finding::Finding;
use minimalt_daemon::config::Config;
use serde_json::Value;
use std::ops::RangeInclusive;
use std::process::{Command, Stdio};

const OUTPUT_HARM: &str = "Packets that XDP takes make no conntrack entry, so the daemon's replies are not \"established\"";
const INPUT_HARM: &str =
    "Packets reach the daemon through it in generic mode, and wherever XDP falls back to UDP";

struct Ruleset<'a>(&'a [Value]);

impl Ruleset<'_> {
    fn all(&self, kind: &str) -> impl Iterator<Item = &Value> {
        self.0.iter().filter_map(move |entry| entry.get(kind))
    }

    fn beside(&self, chain: &Value, kind: &str) -> impl Iterator<Item = &Value> {
        let is_near =
            |entry: &&Value| ["family", "table"].iter().all(|key| entry[key] == chain[key]);
        self.all(kind).filter(is_near)
    }

    fn has_step(&self, is_it: impl Fn(&Value) -> bool) -> bool {
        let rules = self.all("rule").filter(|rule| rule["family"] != "ip");
        rules.filter_map(|rule| rule["expr"].as_array()).flatten().any(is_it)
    }

    /// Whether it tracks every IPv6 flow.
    fn tracks_all(&self) -> bool {
        let tracks = |step: &Value| {
            let subjects = [&step["match"]["left"], &step["vmap"]["key"]];
            subjects.iter().any(|it| it.get("ct").is_some())
                || ["masquerade", "snat", "dnat"].iter().any(|nat| step.get(nat).is_some())
        };
        self.has_step(tracks) && !self.has_step(|step| step.get("notrack").is_some())
    }

    /// By its policy, or by a last rule that takes every packet.
    fn drops_by_default(&self, chain: &Value) -> bool {
        let last = self.beside(chain, "rule").filter(|rule| rule["chain"] == chain["name"]).last();
        let steps = last.and_then(|rule| rule["expr"].as_array()).map_or(&[][..], Vec::as_slice);
        let has = |kind: &str| steps.iter().any(|step| step.get(kind).is_some());
        chain["policy"] == "drop"
            || (has("drop") || has("reject")) && !has("match") && !has("limit") && !has("xt")
    }

    /// Whether a rule of the chain's table picks out packets with this port.
    fn names_port(&self, chain: &Value, (protocol, field): (&str, &str), port: u16) -> bool {
        let mut steps =
            self.beside(chain, "rule").filter_map(|rule| rule["expr"].as_array()).flatten();
        steps.any(|step| {
            let tests = [
                (&step["match"]["left"], &step["match"]["right"]),
                (&step["vmap"]["key"], &step["vmap"]["data"]),
            ];
            tests.into_iter().any(|(subject, values)| {
                let payload = &subject["payload"];
                payload["field"] == field
                    && (payload["protocol"] == protocol || payload["protocol"] == "th")
                    && self.contains(chain, values, port.into())
            })
        })
    }

    fn contains(&self, chain: &Value, values: &Value, port: u64) -> bool {
        match values {
            Value::Number(number) => number.as_u64() == Some(port),
            Value::Array(each) => each.iter().any(|value| self.contains(chain, value, port)),
            Value::String(name) => (self.beside(chain, "set").chain(self.beside(chain, "map")))
                .filter(|set| {
                    set["name"].as_str().is_some_and(|own| Some(own) == name.strip_prefix('@'))
                })
                .any(|set| self.contains(chain, &set["elem"], port)),
            _ => match values["range"][0].as_u64().zip(values["range"][1].as_u64()) {
                Some((first, last)) => (first..=last).contains(&port),
                None => values.get("set").is_some_and(|set| self.contains(chain, set, port)),
            },
        }
    }
}

/// Packets that must pass a hook, and what happens if they do not.
struct Need {
    hook: &'static str,
    protocol: &'static str,
    ports: RangeInclusive<u16>,
    harm: &'static str,
}

fn needs(config: &Config) -> Vec<Need> {
    let need = |hook, protocol, ports, harm| Need { hook, protocol, ports, harm };
    let (port, has_relay) = (config.listen.port(), !config.policy.names.relays.is_empty());
    let mut needs = match (config.xdp.gated().is_empty(), has_relay) {
        (false, _) => vec![
            need("input", "udp", port..=port, INPUT_HARM),
            need("output", "udp", port..=port, OUTPUT_HARM),
        ],
        (true, true) => vec![need("output", "udp", port..=port, "Callers will stay on the relay")],
        (true, false) => {
            vec![need("input", "udp", port..=port, "No client can reach the daemon through it")]
        }
    };
    let lent = config.policy.relay.as_ref().map(|relay| relay.settings.ports.clone());
    needs.extend(
        lent.clone()
            .map(|ports| need("input", "udp", ports, "No caller can reach this relay's hosts")),
    );
    if let Some(port) = config.listen_tcp.as_ref().map(|place| place.port()) {
        let each = [port..=port].into_iter().chain(lent);
        needs.extend(
            each.map(|ports| need("input", "tcp", ports, "Clients cannot fall back to TCP")),
        );
    }
    needs.retain(|need| config.host_key.is_some() && *need.ports.start() != 0);
    needs
}

pub fn findings(config: &Config) -> Vec<Finding> {
    let needs = needs(config);
    if needs.is_empty() {
        return Vec::new();
    }
    // Without nft, or without privilege, nothing can be told. The daemon logs sends that are refused.
    let listed =
        Command::new("nft").args(["--json", "list", "ruleset"]).stdin(Stdio::null()).output();
    let listing: Value = listed
        .ok()
        .and_then(|output| serde_json::from_slice(&output.stdout).ok())
        .unwrap_or_default();
    let rules = Ruleset(listing["nftables"].as_array().map_or(&[], Vec::as_slice));
    let finding = |chain: &Value, Need { hook, protocol, ports, harm }: &Need| {
        let [family, table, name] =
            ["family", "table", "name"].map(|key| chain[key].as_str().unwrap_or_default());
        let (field, first, last) =
            (if *hook == "input" { "dport" } else { "sport" }, *ports.start(), *ports.end());
        let is_closed = chain["hook"] == *hook
            && ["ip", "ip6", "inet"].contains(&family)
            && rules.drops_by_default(chain)
            && ![first, last].iter().all(|port| rules.names_port(chain, (protocol, field), *port));
        let ports = if first == last { first.to_string() } else { format!("{first}-{last}") };
        let upper = protocol.to_uppercase();
        is_closed.then(|| Finding::warning(
            format!("the firewall's chain `{family} {table} {name}` drops by default, and no rule names {upper} port {ports}. {harm}"),
            format!("run `nft insert rule {family} {table} {name} {protocol} {field} {ports} accept`, and add it to the saved rules"),
        ))
    };
    let has_addresses = config.router.is_some() || config.access_router.is_some();
    let tracking = (has_addresses && rules.tracks_all()).then(|| Finding::warning(
        "the firewall tracks connections, and with one-time addresses each packet is a new one. Its table will fill, and a NAT would undo the hiding",
        "add the `notrack` rules in docs/one-time-addresses.md",
    ));
    rules
        .all("chain")
        .flat_map(|chain| needs.iter().filter_map(|need| finding(chain, need)))
        .chain(tracking)
        .collect()
}
