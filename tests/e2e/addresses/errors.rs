//! ICMPv6 errors, and the path's MTU.

use super::*;
use minimalt_lab::Signal;

fn mtu(host: &Daemon) -> u64 {
    let status = host.status();
    let tunnels = status["tunnels"].as_array().unwrap();
    tunnels.iter().find(|it| it["one_time_addresses"] == true).unwrap()["mtu"].as_u64().unwrap()
}

fn icmp_count(world: &World, name: &str) -> u64 {
    let line = format!("awk '$1 == \"{name}\" {{ print $2 }}' /proc/net/snmp6");
    world.sites.sites[0].hosts[0].run(&line).unwrap().trim().parse().unwrap()
}

#[test]
fn narrow_link_is_found_wherever_it_is_and_its_errors_show_no_own_address() {
    for place in ["core", "outside", "inside"] {
        let sites = Sites::new(1, 1).unwrap();
        let [near, far] = &sites.sites;
        let (namespace, link) = match place {
            "core" => (&sites.core, "site2"),
            "outside" => (&near.router, "wan0"),
            _ => (&far.router, "lan0"),
        };
        namespace.run(&format!("ip link set {link} mtu 1400")).unwrap();
        let world = World::start(sites, [true; 2], "");
        let (sniffer, client) =
            (Sniffer::start(&world.sites.core, "site2").unwrap(), &world.hosts[0][0]);
        let (near_side, stream) = (world.sniff(), open(client, &world.hosts[1][0]));
        transfer(&open(client, &world.hosts[1][0]), 4 << 20, || {});
        let is_found = || {
            check_still_echoes(&stream);
            (1300..=1364).contains(&mtu(client))
        };
        wait_for(place, is_found).unwrap();
        check_no_own_address(&[sniffer.stop(), near_side.stop()].concat(), &[1, 2]);
        match place {
            "inside" => assert!(world.routed(1, "dropped_leak") > 0),
            _ => assert!(icmp_count(&world, "Icmp6InPktTooBigs") > 0, "{place}"),
        }
        assert_eq!(icmp_count(&world, "Icmp6InCsumErrors"), 0);
    }
}

#[test]
fn closed_port_is_reported_to_a_hidden_caller_but_never_by_a_hidden_host() {
    let mut world =
        World::start(Sites::new(1, 1).unwrap(), [true, false], "connect_timeout = '2s'");
    let (sniffer, contact) = (world.sniff(), world.hosts[0][0].address());
    let closed = world.hosts[1][0].address().replace(":7400", ":7401");
    let answer = read_line(&mut world.hosts[0][0].api(format!("CONNECT {closed} echo\n")).unwrap());
    assert!(answer.contains("closed"), "{answer}");
    assert!(world.routed(0, "translated_errors") > 0);

    world.hosts[0][0].process.signal(Signal::SIGKILL);
    world.hosts[0][0].process.wait().unwrap();
    let answer =
        read_line(&mut world.hosts[1][0].api(format!("CONNECT {contact} echo\n")).unwrap());
    assert!(answer.starts_with("ERR timeout") && world.routed(0, "dropped_leak") > 0, "{answer}");
    check_no_own_address(&sniffer.stop(), &[1]);
}
