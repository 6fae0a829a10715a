//! The gate on a real interface: what it stops, what it leaves alone, and how it comes and goes.

use crate::support::*;
use minimalt_lab::Signal;
use minimalt_lab::{
    Daemon, Datapath, INTERFACE, Lab, Namespace, SERVER, SERVER_V6, shaped_packet, wait_for,
};
use minimalt_proto::wire::header::{Kind, TunnelId};
use serde_json::Value;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};

on_both_datapaths!(
    junk_is_counted_and_reaches_no_tunnel,
    other_traffic_is_untouched,
    sigterm_drains_then_resets
);

pub fn attached_program(namespace: &Namespace) -> Option<u64> {
    let link: Value =
        serde_json::from_str(&namespace.run(&format!("ip -j link show {INTERFACE}")).unwrap())
            .unwrap();
    link[0]["xdp"]["prog"]["id"].as_u64()
}

fn bpftool(lab: &Lab, line: String) -> Value {
    serde_json::from_str(&lab.server.run(&format!("bpftool {line}")).unwrap()).unwrap()
}

/// Of a map of the server's own gate. Other tests have maps of the same names.
pub fn map_id(lab: &Lab, name: &str) -> u64 {
    let program =
        bpftool(lab, format!("-j prog show id {}", attached_program(&lab.server).unwrap()));
    assert_eq!(program["name"], "mlt_gate");
    let mut ids = program["map_ids"].as_array().unwrap().iter().filter_map(Value::as_u64);
    ids.find(|id| bpftool(lab, format!("-j map show id {id}"))["name"] == name).unwrap()
}

pub fn dump_map(lab: &Lab, name: &str) -> Value {
    bpftool(lab, format!("map dump id {}", map_id(lab, name)))
}

fn junk_is_counted_and_reaches_no_tunnel(datapath: Datapath) {
    let pair = Pair::direct(datapath);
    let socket = pair.outsider();
    let shaped = |kind, len| shaped_packet(kind, TunnelId::from_bits(fastrand::u64(..)), len);
    for round in 1..=100 {
        for packet in [
            Vec::new(),
            shaped(Kind::First, 1199),
            shaped(Kind::ToServer, 500),
            shaped(Kind::First, 1200),
        ] {
            socket.send(&packet).unwrap();
        }
        wait_for("the gate to count", || pair.server.count("gate/dropped_knock") == round).unwrap();
    }
    let expected = [("dropped_malformed", 200), ("dropped_unknown", 100), ("dropped_knock", 100)];
    for (name, count) in expected {
        assert_eq!(pair.server.count(&format!("gate/{name}")), count);
    }
    assert_eq!(pair.server.count("counters/packets_received"), 0);
    if datapath == Datapath::Xdp {
        assert_eq!(
            pair.server.count("counters/received_xdp") + pair.server.count("counters/received_udp"),
            0
        );
        let stats = dump_map(&pair.lab, "mlt_stats");
        for (name, count) in expected {
            let by_cpu = stats[0]["values"]
                .as_array()
                .unwrap()
                .iter()
                .map(|cpu| cpu["value"][name].as_u64().unwrap());
            assert_eq!(by_cpu.sum::<u64>(), count);
        }
    }
    socket.set_nonblocking(true).unwrap();
    assert_eq!(
        socket.recv(&mut [0; 1]).unwrap_err().kind(),
        std::io::ErrorKind::WouldBlock,
        "the port is not dark"
    );
    pair.check_echo();
}

fn other_traffic_is_untouched(datapath: Datapath) {
    let pair = Pair::direct(datapath);
    pair.lab.client.run(&format!("ping -c 1 -w 20 {SERVER}; ping -c 1 -w 20 {SERVER_V6}")).unwrap();

    let (udp, tcp) = pair.lab.server.enter(|| {
        (UdpSocket::bind((SERVER, 7401)).unwrap(), TcpListener::bind((SERVER, 7400)).unwrap())
    });
    pair.lab.client.enter(|| {
        UdpSocket::bind("0.0.0.0:0").unwrap().send_to(b"udp", (SERVER, 7401)).unwrap();
        TcpStream::connect((SERVER, 7400)).unwrap().write_all(b"tcp").unwrap();
    });
    udp.set_read_timeout(Some(minimalt_lab::PATIENCE)).unwrap();
    assert_eq!(udp.recv(&mut [0; 9]).unwrap(), 3);
    assert_eq!(read_rest(tcp.accept().unwrap().0), b"tcp");
}

#[test]
fn router_with_a_gate_still_forwards_the_same_port() {
    let pair = Pair::routed(Datapath::Xdp);
    keygen(&pair.lab, "router.key");
    let config = "key = 'router.key'\ndatapath = 'xdp'\ninterface = 'near0'";
    let router = Daemon::start(&pair.lab, pair.lab.router(), BINARY, "router", config).unwrap();
    pair.check_echo();
    assert!(router.count("gate/passed") > 0);
    assert_eq!(router.count("gate/dropped_knock"), 0);
}

#[test]
fn sigkill_leaves_nothing_attached_and_an_immediate_restart_works() {
    let mut pair = Pair::direct(Datapath::Xdp);
    for _ in 0..3 {
        pair.check_echo();
        pair.server.restart().unwrap();
        assert_eq!(pair.server.status()["xdp"]["mode"], "native");
    }
    assert!(attached_program(&pair.lab.server).is_some());
    pair.server.process.kill();
    assert_eq!(attached_program(&pair.lab.server), None);
}

fn sigterm_drains_then_resets(datapath: Datapath) {
    let mut pair = Pair::start(direct(), datapath, "", "drain_timeout = '3s'");
    let (finishing, mut staying) = (pair.open(""), pair.open("mode=framed"));
    pair.server.process.signal(Signal::SIGTERM);
    wait_for("the drain to begin", || !pair.server.socket.exists()).unwrap();

    transfer(&finishing, 100_000, || {});
    assert!(read_line(&mut pair.connect("echo", b"")).starts_with("ERR busy"));
    assert_eq!(read_frame(&mut staying).0, 2);
    assert_eq!(staying.read(&mut [0]).unwrap(), 0);
    assert!(pair.server.process.wait().unwrap().success());
    assert_eq!(attached_program(&pair.lab.server), None);
}

#[test]
fn gate_never_replaces_another_program() {
    let pair = Pair::direct(Datapath::Xdp);
    let before = attached_program(&pair.lab.server);
    let second = Daemon::start(
        &pair.lab,
        &pair.lab.server,
        BINARY,
        "second",
        &format!("interface = '{INTERFACE}'"),
    )
    .unwrap();
    assert_eq!(second.status()["datapath"], "udp");
    assert!(second.status()["fallback_reason"].as_str().unwrap().contains("another XDP program"));
    assert_eq!(attached_program(&pair.lab.server), before);
    pair.check_echo();
}

#[test]
fn daemon_steps_down_to_udp_or_if_xdp_is_demanded_to_generic_and_says_why() {
    let lab = direct();
    lab.server.run("ip link add bridge0 type bridge; ip link set bridge0 up").unwrap();
    let start = |config: &str| {
        Daemon::start(&lab, &lab.server, BINARY, "daemon", config).map(|daemon| daemon.status())
    };
    for (interface, asked, datapath, mode, reason) in [
        (INTERFACE, "auto", "xdp", Some("native"), None),
        ("bridge0", "auto", "udp", None, Some("has no native XDP")),
        ("bridge0", "xdp", "xdp", Some("generic"), Some("cannot attach to bridge0 in native mode")),
        ("lo", "auto", "udp", None, Some("not an Ethernet link")),
        ("missing0", "auto", "udp", None, Some("there is no interface")),
    ] {
        let status = start(&format!("interface = '{interface}'\ndatapath = '{asked}'")).unwrap();
        assert_eq!(
            (status["datapath"].as_str(), status["xdp"]["mode"].as_str()),
            (Some(datapath), mode)
        );
        assert_eq!(status["fallback_reason"].is_null(), reason.is_none());
        assert!(
            status["fallback_reason"]
                .as_str()
                .unwrap_or_default()
                .contains(reason.unwrap_or_default()),
            "{status}"
        );
    }
    let strict = start("interface = 'missing0'\ndatapath = 'xdp'").unwrap_err().to_string();
    assert!(strict.contains("error: there is no interface") && strict.contains("fix:"), "{strict}");
}

#[test]
fn gate_guards_an_address_that_is_added_later_and_answers_from_it() {
    for datapath in [Datapath::Xdp, Datapath::Udp] {
        let pair = Pair::direct(datapath);
        pair.lab.server.run(&format!("ip addr add 10.77.0.50/24 dev {INTERFACE}")).unwrap();
        if datapath == Datapath::Xdp {
            wait_for("the gate to learn it", || {
                dump_map(&pair.lab, "mlt_config")[0]["value"]["address_count"] == 4
            })
            .unwrap();
        }
        check_echo(&pair.client, &format!("{}@10.77.0.50:7400", pair.server.key), "");
        // The client's gate would count answers from the server's first address as strays.
        assert_eq!(pair.client.count("gate/steered_stray"), 0);
        assert_eq!(pair.server.count("counters/received_udp") == 0, datapath == Datapath::Xdp);
    }
}
