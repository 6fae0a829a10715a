//! A socket on every queue of every interface, and tunnels on the workers that read them.

use super::client_at;
use crate::gate::dump_map;
use crate::support::*;
use minimalt_lab::{Daemon, Datapath, INTERFACE, Lab, Offloads, SERVER, output, wait_for};
use std::io::Read;

fn check_clients_get_in(pair: &Pair) {
    for port in 40_000..40_012 {
        check_echo(&client_at(&pair.lab, port), &pair.server.host(), "");
    }
}

fn wait_for_queues(daemon: &Daemon, queues: u64) {
    wait_for("a socket on each queue", || daemon.status()["xdp"]["queues"] == queues).unwrap();
}

#[test]
fn clients_on_every_queue_of_a_tap_get_in_through_puzzles_also_after_one_is_added() {
    let (lab, taps) = Lab::tapped(4).unwrap();
    let pair = Pair::start(lab, Datapath::Xdp, "", "puzzle.mode = 'always'");
    assert_eq!(pair.server.count("xdp/queues"), 4);
    check_clients_get_in(&pair);
    taps.add_server_queue(&pair.lab.server).unwrap();
    wait_for_queues(&pair.server, 5);
    check_clients_get_in(&pair);
    assert!(pair.server.count("gate/puzzles_solved") >= 24);
    assert_eq!(pair.server.count("counters/received_udp"), 0);
}

#[test]
fn transfer_goes_on_through_ethtool_adding_queues_and_they_can_be_cut_while_the_link_is_down() {
    let lab = Lab::direct(Offloads::Wire, 4).unwrap();
    lab.client.run(&format!("ethtool -L {INTERFACE} tx 1")).unwrap();
    lab.server.run(&format!("ethtool -L {INTERFACE} rx 1")).unwrap();
    let mut pair = Pair::start(lab, Datapath::Xdp, "", "workers = 2");
    pair.client = client_at(&pair.lab, 39_999);
    let (client, server) = (&pair.lab.client, &pair.lab.server);
    assert_eq!(pair.server.count("xdp/queues"), 1);
    transfer(&pair.open(""), 4 << 20, || {
        server.run(&format!("ethtool -L {INTERFACE} rx 4")).unwrap();
        client.run(&format!("ethtool -L {INTERFACE} tx 4")).unwrap();
    });
    wait_for_queues(&pair.server, 4);
    let by_kernel = pair.server.count("counters/received_udp");
    check_clients_get_in(&pair);
    assert_eq!(pair.server.count("counters/received_udp"), by_kernel);

    client.run(&format!("ethtool -L {INTERFACE} tx 2")).unwrap();
    server.run(&format!("ip link set {INTERFACE} down")).unwrap();
    wait_for("the queues to be free", || {
        server.run(&format!("ethtool -L {INTERFACE} rx 2")).is_ok()
    })
    .unwrap();
    server
        .run(&format!("ip link set {INTERFACE} up; ip route add 10.0.0.0/8 dev {INTERFACE}"))
        .unwrap();
    wait_for_queues(&pair.server, 2);
    pair.check_echo();
}

#[test]
fn every_interface_of_a_list_gets_the_gate_even_one_that_comes_late() {
    let (lab, config) = (direct(), "interface = ['late0', 'lab0']");
    let pair = Pair::start(lab, Datapath::Udp, "", "");
    pair.server.edit_config(|text| text.replace("datapath = 'udp'", config)).unwrap();
    let Pair { mut server, client, lab, echo: _echo } = pair;
    server.restart().unwrap();
    let field = |name: &str| [0, 1].map(|place| server.status()["interfaces"][place][name].clone());
    assert_eq!(field("interface"), ["late0", "lab0"]);
    assert_eq!(field("datapath"), ["udp", "xdp"]);
    assert!(
        output(&mut server.cli(&["status"])).unwrap().contains("fallback: there is no interface")
    );

    lab.server
        .run(&format!("ip link add late0 type veth peer name late0 netns {}", lab.client.path()))
        .unwrap();
    for (end, host) in [(&lab.server, 1), (&lab.client, 2)] {
        end.run(&format!("ip addr add 172.20.0.{host}/24 dev late0; ip link set late0 up"))
            .unwrap();
    }
    wait_for("the second gate", || field("datapath") == ["xdp", "xdp"]).unwrap();
    for address in ["172.20.0.1".into(), SERVER.to_string()] {
        check_echo(&client, &format!("{}@{address}", server.key), "");
    }
    assert_eq!(server.status()["xdp"]["interface"], "late0");
    assert_eq!(server.count("counters/received_udp"), 0);
}

#[test]
fn under_a_tenth_of_packets_pass_between_four_workers_at_either_end() {
    let (lab, _taps) = Lab::tapped(4).unwrap();
    let pair = Pair::start(lab, Datapath::Xdp, "workers = 4", "workers = 4");
    let others: Vec<_> = (40_000..40_004).map(|port| client_at(&pair.lab, port)).collect();
    // Tunnels of their own start on each of the client's workers in turn.
    let mut streams: Vec<_> = (0..4).map(|_| pair.open("tunnel=own")).collect();
    for client in &others {
        let mut stream = client.api(format!("CONNECT {} echo\n", pair.server.host())).unwrap();
        expect_ok(&mut stream);
        streams.push(stream);
    }
    streams.iter().for_each(|stream| transfer(stream, 2 << 20, || {}));
    for daemon in [&pair.client, &pair.server] {
        let [handed_over, received] =
            ["handed_over", "received_xdp"].map(|name| daemon.count(&format!("counters/{name}")));
        assert!(handed_over * 10 < received, "{handed_over} of {received}");
    }
    assert_eq!(pair.client.count("counters/tunnels_migrated"), 3);
    assert!((0..4).all(|worker| pair.server.count(&format!("workers/{worker}/tunnels")) > 0));
}

#[test]
fn tunnel_follows_its_queue_with_its_connections_which_a_reload_still_reaches() {
    let (lab, taps) = Lab::tapped(4).unwrap();
    let pair = Pair::start(lab, Datapath::XdpBothWays, "listen = '[::]:40001'", "workers = 4");
    let (mut idle, busy) = (pair.open(""), pair.open(""));
    let worker = || pair.server.count("tunnels/0/worker");
    assert_eq!(worker(), (40_001 + 7400) % 4);
    for queues in [5, 6, 7, 8] {
        taps.add_server_queue(&pair.lab.server).unwrap();
        wait_for_queues(&pair.server, queues);
        wait_for("the tunnel to move", || {
            pair.transfer(1 << 20);
            worker() == (40_001 + 7400) % queues % 4
        })
        .unwrap();
        check_still_echoes(&busy);
    }
    assert!(pair.server.count("counters/tunnels_migrated") >= 2);
    assert_eq!(
        (pair.server.count("counters/tunnels_opened"), pair.client.count("tunnel_count")),
        (1, 1)
    );

    pair.server.edit_config(|text| text.replace("service.echo", "service.other")).unwrap();
    pair.server.reload().unwrap();
    assert_eq!(idle.read(&mut [0]).unwrap_or(0), 0);
    wait_for("every connection to end", || pair.server.count("connections") == 0).unwrap();
}

#[test]
fn packets_that_reach_no_socket_are_counted_and_the_daemon_falls_back() {
    let pair = Pair::direct(Datapath::Xdp);
    pair.check_echo();
    // The gate now counts redirects that no socket sees, as under a driver that hands it down.
    let map = crate::gate::map_id(&pair.lab, "mlt_delivery");
    let words =
        dump_map(&pair.lab, "mlt_delivery")[0]["values"][0]["value"].as_object().unwrap().len();
    wait_for("the fallback", || {
        let rest = " 0".repeat(8 * words - 4);
        let due = pair.server.count("uptime_s") + 1;
        pair.lab
            .server
            .run(&format!("bpftool map update id {map} key 0 0 0 0 value 0 0 {due} 0{rest}"))
            .unwrap();
        pair.server.status()["datapath"] == "udp"
    })
    .unwrap();
    assert!(pair.server.status()["fallback_reason"].to_string().contains("do not reach"));
    assert!(pair.server.count("counters/dropped_undelivered") > 0);
    pair.check_echo();
}

#[test]
fn sockets_outlast_a_want_of_descriptors_and_a_change_during_it_is_made_after_it() {
    let (lab, taps) = Lab::tapped(4).unwrap();
    let pair = Pair::start(lab, Datapath::Xdp, "", "");
    let stream = pair.open("");
    let limit = |soft| {
        pair.lab.server.run(&format!("prlimit --pid {} --nofile={soft}:", pair.server.process.id()))
    };
    limit(3).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(1500));
    check_still_echoes(&stream);
    assert!(!pair.server.process.log().contains("falling back"));
    taps.add_server_queue(&pair.lab.server).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(1500));
    limit(1000).unwrap();
    wait_for_queues(&pair.server, 5);
    check_still_echoes(&stream);
}
