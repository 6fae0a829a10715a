//! The host's own NAT, firewall and routing rules hold, or `check` mends the conflict.

use super::{apply_fixes, check_server};
use crate::support::*;
use minimalt_lab::{Datapath, Lab, Namespace, SERVER, wait_for};

fn add_chain(namespace: &Namespace, hook: &str, body: &str) {
    let kind = if hook == "prerouting" { "nat" } else { "filter" };
    let chain = format!("chain {hook} {{ type {kind} hook {hook} priority 0; {body}; }}");
    namespace.run(&format!("echo 'table inet lab {{ {chain}\n}}' | nft -f -")).unwrap();
}

/// Enough for a daemon to send by AF_XDP if it may.
fn exchange_many(stream: &std::os::unix::net::UnixStream) {
    (0..2000).for_each(|_| check_still_echoes(stream));
}

#[test]
fn what_comes_through_a_redirect_is_answered_through_it() {
    let pair = Pair::direct(Datapath::XdpBothWays);
    add_chain(&pair.lab.server, "prerouting", "udp dport 443 redirect to :7400");
    let mut stream =
        pair.client.api(format!("CONNECT {}@{SERVER}:443 echo\n", pair.server.key)).unwrap();
    expect_ok(&mut stream);
    exchange_many(&stream);
    assert_eq!(pair.server.count("counters/sent_xdp"), 0);
    assert_eq!(pair.client.count("gate/steered_stray"), 0);
}

#[test]
fn firewall_that_lets_out_only_replies_is_logged_and_checks_fix_mends_it() {
    let pair = Pair::direct(Datapath::Xdp);
    add_chain(&pair.lab.server, "output", "policy drop; ct state established,related accept");
    let mut waiting = pair.connect("echo", b"");
    wait_for("a warning", || pair.server.process.log().contains("udp sport 7400 accept")).unwrap();
    assert!(pair.server.count("counters/send_refused") > 0);
    assert_eq!(apply_fixes(&pair.lab), 1);
    assert!(!check_server(&pair.lab).contains("warning"));
    expect_ok(&mut waiting);
}

#[test]
fn check_finds_a_closed_input_chain_and_knows_an_open_one() {
    let pair = Pair::direct(Datapath::GenericXdp);
    for (rules, is_closed) in [
        ("policy drop; udp dport { 53, 7400 } accept", false),
        ("policy drop; udp dport 7000-8000 accept", false),
        ("policy drop; meta l4proto udp th dport vmap { 7400 : accept }", false),
        ("policy accept; tcp dport 23 drop", false),
        ("policy accept; ip saddr 10.1.0.0/16 accept; counter reject", true),
        ("policy drop; tcp dport 7400 accept; udp sport 7400 accept", true),
    ] {
        pair.lab.server.run("nft flush ruleset").unwrap();
        add_chain(&pair.lab.server, "input", rules);
        assert_eq!(apply_fixes(&pair.lab), usize::from(is_closed), "{rules}");
    }
    pair.transfer(4 << 20);
}

#[test]
fn rule_that_routes_by_source_port_holds_for_every_packet() {
    let lab = Lab::routed(1).unwrap();
    lab.client.run("ip route add default via 10.79.0.9 table 9; ip rule add ipproto udp sport 5000 table 9").unwrap();
    // Answers still come in by the gate's link, which is where AF_XDP would send.
    lab.router().run("ip route add 10.79.0.2 via 10.78.0.2").unwrap();
    add_chain(lab.router(), "forward", "iifname near0 udp dport 7400 counter");
    let pair = Pair::start(lab, Datapath::XdpBothWays, "listen = '0.0.0.0:5000'", "");
    exchange_many(&pair.open(""));
    assert_eq!(pair.server.status()["tunnels"][0]["peer"], "10.79.0.2:5000");
    assert!(pair.client.count("counters/received_xdp") >= 2000);
    let rules = pair.lab.router().run("nft list ruleset").unwrap();
    assert!(rules.contains("counter packets 0 "), "{rules}");
}
