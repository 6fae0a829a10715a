//! The relay role. Both NATs pick random ports, so tunnels stay on the relay.

use super::*;
use crate::compat::released;
use minimalt_lab::{PATIENCE, Signal, output};
use minimalt_runtime::{Allow, Endpoint, keyfile};

fn world() -> World {
    World::new(Nat::RandomPorts, Nat::RandomPorts)
}

#[test]
fn released_client_reaches_a_hidden_host_and_solves_its_puzzles() {
    let world = world();
    let relay = world.relay("");
    let host = world.hidden(&world.lab.server, "host", &relay, "puzzle.mode = 'always'");
    let client = Daemon::client(&world.lab, released("minimalt"), "").unwrap();
    let mut stream = client.api(format!("CONNECT {} echo\n", address(&host))).unwrap();
    expect_ok(&mut stream);
    transfer(&stream, 4 << 20, || {
        let status = host.status();
        let caller =
            status["tunnels"].as_array().unwrap().iter().find(|it| it["role"] == "server").unwrap();
        assert!(
            caller["path"] == "relay"
                && caller["peer"].as_str().unwrap().starts_with("198.18.2.254:")
        );
    });
    assert!(host.count("gate/puzzles_solved") > 0);
    assert_eq!(client.count("counters/protocol_violations"), 0);
}

#[test]
fn address_and_connections_outlast_a_restart_of_the_relay_and_the_address_one_of_the_host() {
    let world = world();
    let (mut relay, client) = (world.relay(""), world.client(""));
    let mut host = world.hidden(&world.lab.server, "host", &relay, "one_time_ids = true");
    let (before, stream) = (address(&host), open(&client, &address(&host)));
    transfer(&stream, 4 << 20, || relay.restart().unwrap());
    assert_eq!(address(&host), before);
    host.restart().unwrap();
    wait_for("the same address", || address(&host) == before).unwrap();
    check_echo(&client, &before, "");
}

#[test]
fn host_that_stops_tells_its_callers_through_the_relay_and_does_not_wait_for_that() {
    let world = world();
    let (relay, client) = (world.relay(""), world.client(""));
    let mut host = world.hidden(&world.lab.server, "host", &relay, "drain_timeout = '1h'");
    check_echo(&client, &address(&host), "");
    host.process.signal(Signal::SIGTERM);
    assert!(host.process.wait().unwrap().success());
    wait_for("the goodbye", || client.count("tunnel_count") == 0).unwrap();
    wait_for("the host to leave", || relay.status()["relay"]["hosts"][0].is_null()).unwrap();
}

#[test]
fn relay_serves_only_its_list_and_follows_a_reload() {
    let world = world();
    std::fs::write(world.lab.path("hosts.keys"), "").unwrap();
    let relay =
        world.keyed(&world.relay_host, "relay", "roles = 'relay'\nrelay_allow = 'file:hosts.keys'");
    let host = world.keyed(&world.lab.server, "host", &format!("relay = '{}@{RELAY}'", relay.key));
    let is_refused = || {
        host.status()["relays"][0]["problem"]
            .as_str()
            .is_some_and(|why| why.contains("relay_allow"))
    };
    wait_for("the refusal", is_refused).unwrap();
    let client = world.client("");
    assert!(
        read_line(
            &mut client.api(format!("CONNECT {}@{RELAY} minimalt.relay\n", relay.key)).unwrap()
        )
        .starts_with("ERR refused")
    );

    std::fs::write(world.lab.path("hosts.keys"), format!("{} laptop\r\n", host.key)).unwrap();
    relay.reload().unwrap();
    wait_for("a port", || address(&host).contains(RELAY)).unwrap();
    check_echo(&client, &address(&host), "");
    assert_eq!(relay.status()["relay"]["hosts"][0]["label"], "laptop");

    std::fs::write(world.lab.path("hosts.keys"), "").unwrap();
    relay.reload().unwrap();
    wait_for("the refusal", is_refused).unwrap();
}

#[test]
fn junk_at_a_lent_port_stays_at_the_relay() {
    let world = world();
    let relay = world.relay("");
    let host = world.hidden(&world.lab.server, "host", &relay, "");
    let socket = world.lab.client.enter(|| std::net::UdpSocket::bind("0.0.0.0:0")).unwrap();
    socket.connect(address(&host).split_once('@').unwrap().1).unwrap();
    // The second kind is a first packet with no knock.
    for packet in [&[][..], &[0x40; 1200], &[0x60; 40], &[0; 20]].repeat(25) {
        socket.send(packet).unwrap();
    }
    wait_for("the drops", || relay.count("counters/relay_dropped") == 100).unwrap();
    assert_eq!(host.count("counters/received_relayed"), 0);
}

#[test]
fn named_host_with_two_relays_is_reached_when_either_dies_even_by_tcp_on_another_port() {
    let mut world = World::new(Nat::BlocksUdp, Nat::RandomPorts);
    let run = |arguments: &[&str]| {
        output(std::process::Command::new(BINARY).current_dir(world.lab.path("")).args(arguments))
            .unwrap()
    };
    run(&["ca", "init", "ca"]);
    let key = keygen(&world.lab, "host.key");
    std::fs::write(world.lab.path("host.cert"), run(&["ca", "sign", "ca", "web.test", &key]))
        .unwrap();
    let [second, third] = [(); 2].map(|()| world.relay_site.add_host(1).unwrap());
    let role = "roles = 'relay'\nrelay_allow = 'any-key'\nlisten_tcp = ':443'";
    let mut relays =
        [(&world.relay_host, "a"), (&second, "b")].map(|(at, name)| world.keyed(at, name, role));
    let directory = world.keyed(&third, "directory", "roles = 'directory'\ntrust = 'ca/ca.pem'\ndns.resolvers = []\nlisten_tcp = ':443'\nlisten = ':443'");
    let names = format!("trust = 'ca/ca.pem'\ndirectory = '{}@198.18.1.4:443'\n", directory.key);
    let both = format!("relay = ['{}@{RELAY}', '{}@198.18.1.3']", relays[0].key, relays[1].key);
    let config = format!(
        "key = 'host.key'\ncertificate = 'host.cert'\n{names}{both}\n{}",
        world.echo.config()
    );
    let host = Daemon::start(&world.lab, &world.lab.server, BINARY, "host", &config).unwrap();
    wait_for("both relays", || {
        (0..2).all(|index| host.status()["relays"][index]["address"].is_string())
    })
    .unwrap();
    wait_for("registration", || directory.count("names/directory/registered") == 1).unwrap();

    world.near.block("meta l4proto { tcp, udp } th dport . meta l4proto != { 443 . tcp }").unwrap();
    let client = world.client(&names);
    let stream = open(&client, "web.test");
    transfer(&stream, 4 << 20, || {
        let status = client.status();
        let own =
            status["tunnels"].as_array().unwrap().iter().find(|it| it["server"] == key).unwrap();
        relays[usize::from(!own["peer"].as_str().unwrap().starts_with(RELAY))].process.kill();
    });
}

#[tokio::test]
async fn library_endpoint_is_reached_through_a_relay() {
    let world = world();
    let (relay, client) = (world.relay(""), world.client(""));
    world.lab.server.join();
    let key = keyfile::read_or_create(world.lab.path("app.key")).unwrap();
    let endpoint =
        Endpoint::builder().key(key).relay(format!("{}@{RELAY}", relay.key)).bind_client().unwrap();
    let listener = endpoint.listen("echo", Allow::Anyone).unwrap();
    let call = tokio::task::spawn_blocking(move || {
        wait_for("a port", || endpoint.address().unwrap().contains(RELAY)).unwrap();
        open(&client, &endpoint.address().unwrap());
    });
    let (called, accepted) = tokio::join!(call, tokio::time::timeout(PATIENCE, listener.accept()));
    called.unwrap();
    accepted.unwrap().unwrap();
}

#[test]
fn checks_fixes_open_a_relays_firewall_to_callers_by_udp_and_tcp() {
    let world = World::new(Nat::BlocksUdp, Nat::RandomPorts);
    let chain =
        "chain in { type filter hook input priority 0; policy drop; ct state established accept; }";
    world.relay_host.run(&format!("nft 'table inet own {{ {chain}; }}'")).unwrap();
    let relay = world.relay("");
    let findings =
        output(relay.cli(&["check", "--config"]).arg(world.lab.path("relay.toml"))).unwrap();
    let fixes = Vec::from_iter(findings.split('`').filter(|part| part.starts_with("nft ")));
    assert_eq!(fixes.len(), 4, "{findings}");
    world.relay_host.run(&fixes.join("\n")).unwrap();
    let host = world.hidden(&world.lab.server, "host", &relay, "");
    let near =
        Daemon::start(&world.lab, &world.internet.router, BINARY, "near", "tcp_fallback = false")
            .unwrap();
    for client in [world.client(""), near] {
        check_echo(&client, &address(&host), "");
    }
}
