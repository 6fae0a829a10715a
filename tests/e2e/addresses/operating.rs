//! Setting a site up, and looking at it.

use super::*;
use minimalt_lab::output;
use serde_json::Value;
use std::fs;
use std::process::Command;

/// In a map of the first site's router, as bpftool shows it.
pub fn entries(world: &World, map: &str) -> usize {
    let router = &world.sites.sites[0].router;
    let json = |line: &str| serde_json::from_str::<Value>(&router.run(line).unwrap()).unwrap();
    let program = &json("ip -j link show lan0")[0]["xdp"]["prog"]["id"];
    let ids = json(&format!("bpftool -j prog show id {program}"))["map_ids"].clone();
    let is_named = |id: &&Value| json(&format!("bpftool -j map show id {id}"))["name"] == map;
    let id = ids.as_array().unwrap().iter().find(is_named).unwrap();
    json(&format!("bpftool -j map dump id {id}")).as_array().unwrap().len()
}

#[test]
fn other_traffic_is_routed_as_usual_and_neighbours_reach_each_other_either_way() {
    let world = World::hidden(2);
    let (site, [near, _]) = (&world.sites.sites[0], &world.hosts);
    site.hosts[1].run("ping -c 1 -W 60 fd02::3").unwrap();
    let sniffer = world.sniff();
    transfer(&open(&near[0], &near[1]), 1 << 20, || {});
    check_echo(&near[1], &site.own_address(0, &near[0].key), "");
    assert!(!sniffer.stop().iter().any(|frame| carries(frame, UDP)));
}

#[test]
fn guess_at_a_hosts_own_address_gets_no_answer() {
    let world = World::start(Sites::new(1, 1).unwrap(), [true, false], "connect_timeout = '1s'");
    let guess = world.sites.sites[0].own_address(0, &world.hosts[0][0].key);
    let answer = read_line(&mut world.hosts[1][0].api(format!("LOOKUP {guess}\n")).unwrap());
    assert!(answer.starts_with("ERR timeout") && world.routed(0, "dropped_leak") > 0, "{answer}");
}

#[test]
fn host_is_known_by_one_of_its_addresses_and_follows_a_change_of_it() {
    let sites = Sites::new(1, 1).unwrap();
    let namespace = sites.sites[0].hosts[0].clone();
    // The kernel would choose this one for every packet that leaves the site.
    namespace.run("ip addr add 2001:db8:99::2/64 dev lab0").unwrap();
    let world = World::start(sites, [true; 2], "");
    let (sniffer, contact) = (world.sniff(), world.hosts[0][0].address());
    let streams = [
        open(&world.hosts[0][0], &world.hosts[1][0]),
        open(&world.hosts[1][0], &world.hosts[0][0]),
    ];
    namespace.run("ip addr add fd01::77/64 dev lab0; ip addr del fd01::2/64 dev lab0").unwrap();
    streams.iter().for_each(check_still_echoes);
    assert_eq!(world.router(0).status()["router"]["hosts"][0]["address"], "[fd01::77]:7400");
    assert_eq!(world.hosts[0][0].address(), contact);
    check_no_own_address(&sniffer.stop(), &[1, 2]);
}

#[test]
fn reload_takes_a_host_away_and_gives_it_back_and_both_say_so() {
    let world = World::hidden(2);
    let (host, router, list) =
        (&world.hosts[0][1], world.router(0), world.sites.lab.path("hosts1.keys"));
    let (stream, keys) = (open(host, &world.hosts[1][0]), fs::read_to_string(&list).unwrap());
    let shown = output(&mut router.cli(&["status"])).unwrap();
    assert!(
        shown.contains("2 hosts on lan0 (native), as 2001:db8:1::/64 on wan0 (native)"),
        "{shown}"
    );
    assert!(
        output(&mut host.cli(&["status"])).unwrap().contains("addresses ready in 2001:db8:1::/64")
    );

    fs::write(&list, keys.replace(&host.key, "")).unwrap();
    router.reload().unwrap();
    expect_log(host, &["the access router", "`router.allow`"]);
    assert_eq!(entries(&world, "mlt_contacts"), 1);
    fs::write(&list, keys).unwrap();
    router.reload().unwrap();
    check_still_echoes(&stream);
    wait_for("its status", || host.status()["access_router"]["problem"].is_null()).unwrap();
}

#[test]
fn allowed_key_gets_no_addresses_from_the_outside() {
    let world = World::hidden(1);
    let config = format!(
        "key = 'host1-0.key'\naccess_router = '{}@[2001:db8:f1::2]:7400'",
        world.router(0).key
    );
    let outsider =
        Daemon::start(&world.sites.lab, &world.sites.core, BINARY, "outsider", &config).unwrap();
    expect_log(&outsider, &["not on its inside link"]);
    assert!(outsider.status()["address"].is_null());
}

#[test]
fn reload_refuses_a_first_relay_while_the_record_offers_addresses() {
    let pair = Pair::start(direct(), Datapath::Udp, "", "one_time_ids = true");
    let relay = format!("relay = '{}@10.77.0.9'\n", keygen(&pair.lab, "relay.key"));
    pair.server.edit_config(|text| relay + &text).unwrap();
    expect_error(&mut pair.server.cli(&["reload"]), &["first `relay` needs a restart"]);
}

#[test]
fn mistakes_in_the_configuration_are_named() {
    let sites = Sites::new(1, 1).unwrap();
    let (lab, router) = (&sites.lab, &sites.sites[0].router);
    let key = keygen(lab, "own.key");
    let good = format!(
        "key = 'own.key'\nroles = 'access-router'\n[router]\ninside = 'lan0'\noutside = 'wan0'\nprefix = '2001:db8:1::/64'\nallow = '{key}'\n"
    );
    let host = format!("access_router = '{key}@[fd01::1]:7400'\n");
    let run = |command: &str, config: &str| -> Command {
        fs::write(lab.path("wrong.toml"), format!("socket = 'wrong.sock'\n{config}")).unwrap();
        let mut run = router.command(BINARY);
        run.args([command, "--config"]).arg(lab.path("wrong.toml"));
        run
    };
    for (config, expected) in [
        (good.replace("/64", "/80"), "from /48 to /64"),
        (good.replace("1::/64", "1::1/64"), "write \"2001:db8:1::/64\""),
        (good.replace("2001:db8:1::/64", "10.0.0.0/8"), "not an IPv6 prefix"),
        (good.replace("db8:1:", "db8:f1:"), "wan0 has the address 2001:db8:f1::2"),
        (good.replace("lan0", "lan7"), "no interface \"lan7\""),
        (good.replace("lan0", "lo"), "not Ethernet"),
        (good.replace("lan0", "wan0"), "two interfaces"),
        (good.replace("roles = 'access-router'", ""), "in `roles`"),
        (format!("interface = 'wan0'\n{good}"), "remove it from `interface`"),
        (host.clone(), "needs `key`"),
        (
            format!("{}key = 'own.key'", host.replace("fd01::1", "fe80::1%1")),
            "unique local or global",
        ),
        (format!("listen = '0.0.0.0:7400'\n{good}"), "needs IPv6"),
        (format!("{host}key = 'own.key'\nlisten = '0.0.0.0:7400'"), "needs IPv6"),
        (format!("{host}key = 'own.key'\nlisten_tcp = '[::]:7400'"), "`listen_tcp` would show"),
    ] {
        expect_error(&mut run("daemon", &config), &[expected]);
    }
    assert!(!output(&mut run("check", &good)).unwrap().contains("notrack"));
    router.run("nft 'table inet site { chain nat { type nat hook postrouting priority 100; masquerade; }; }'").unwrap();
    assert!(output(&mut run("check", &good)).unwrap().contains("notrack"));
    router.sysctl("ipv6/conf/all/forwarding", "0").unwrap();
    let printed = run("check", &good).output().unwrap().stdout;
    assert!(contains(&printed, b"net.ipv6.conf.all.forwarding=1"));
}
