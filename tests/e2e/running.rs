//! A daemon as its operator sees it: privileges, checks, metrics, logs, captures and link changes.

use crate::support::*;
use minimalt_lab::{Daemon, Datapath, INTERFACE, Lab, PATIENCE, SERVER, Signal, output, wait_for};
use std::fs;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

/// One field of `/proc/PID/status`, for every thread.
fn of_each_thread(daemon: &Daemon, field: &str) -> Vec<String> {
    let read = |thread: std::io::Result<fs::DirEntry>| {
        let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
        status.lines().find_map(|line| line.strip_prefix(field)).unwrap().trim().to_owned()
    };
    let mut values: Vec<_> =
        fs::read_dir(format!("/proc/{}/task", daemon.process.id())).unwrap().map(read).collect();
    values.dedup();
    values
}

fn helper_of(daemon: &Daemon) -> u32 {
    let children = format!("/proc/{0}/task/{0}/children", daemon.process.id());
    fs::read_to_string(children).unwrap().trim().parse().unwrap()
}

#[test]
fn privileges_go_once_the_gate_is_attached_and_all_still_works() {
    let lab = direct();
    let pair = Pair::start(lab, Datapath::XdpBothWays, "", "run_as = 'nobody'");
    pair.lab.server.run(&format!("chmod 777 {}", pair.lab.path("echo.sock").display())).unwrap();
    let (ipc_lock, dac_override) = (1u64 << 14, 1 << 1);
    let allowed = [(&pair.server, ipc_lock), (&pair.client, ipc_lock | dac_override)];
    for (daemon, allowed) in allowed {
        let [held] = &of_each_thread(daemon, "CapPrm:")[..] else { panic!("the threads differ") };
        assert_eq!(u64::from_str_radix(held, 16).unwrap() & !allowed, 0);
        assert_eq!(of_each_thread(daemon, "NoNewPrivs:"), ["1"]);
    }
    let status = fs::read_to_string(format!("/proc/{}/status", helper_of(&pair.server))).unwrap();
    let net_admin_net_raw_and_bpf = 1u64 << 12 | 1 << 13 | 1 << 39;
    assert!(status.contains(&format!("CapPrm:\t{net_admin_net_raw_and_bpf:016x}")), "{status}");
    assert_eq!(of_each_thread(&pair.server, "Uid:"), ["65534\t65534\t65534\t65534"]);
    for order in [&["puzzle", "always"][..], &["block", "10.9.0.0/16"], &["rekey"]] {
        output(&mut pair.server.cli(order)).unwrap();
    }
    pair.transfer(1 << 20);
    assert!(pair.server.count("gate/puzzles_solved") > 0);
}

#[test]
fn transfer_survives_its_link_going_down_shrinking_and_being_renumbered() {
    for datapath in [Datapath::Xdp, Datapath::XdpBothWays, Datapath::Udp] {
        let pair = Pair::direct(datapath);
        let route = format!("ip route replace 10.0.0.0/8 dev {INTERFACE}");
        for (namespace, change) in [
            (
                &pair.lab.server,
                format!(
                    "ip link set {INTERFACE} down; sleep 0.2; ip link set {INTERFACE} up; {route}"
                ),
            ),
            (
                &pair.lab.client,
                format!(
                    "ip link set {INTERFACE} down; sleep 0.2; ip link set {INTERFACE} up; {route}"
                ),
            ),
            (&pair.lab.server, format!("ip link set {INTERFACE} mtu 1280")),
            (&pair.lab.client, format!("ip link set {INTERFACE} mtu 1280")),
            (
                &pair.lab.client,
                format!(
                    "ip -4 addr flush dev {INTERFACE}; ip addr add 10.78.0.3/24 dev {INTERFACE}; {route}"
                ),
            ),
            (
                &pair.lab.server,
                format!(
                    "ip -4 addr flush dev {INTERFACE}; ip addr add {SERVER}/24 dev {INTERFACE}; {route}"
                ),
            ),
        ] {
            transfer(&pair.open(""), 4 << 20, || drop(namespace.run(&change).unwrap()));
        }
        let in_xdp =
            || pair.server.count("gate/steered") - pair.server.count("gate_in_daemon/steered");
        let before = in_xdp();
        pair.transfer(1 << 20);
        assert_eq!(in_xdp() > before, datapath != Datapath::Udp);
    }
}

#[test]
fn interface_that_is_removed_and_made_again_gets_its_gate_back() {
    let pair = Pair::start(direct(), Datapath::XdpBothWays, "", "run_as = 'nobody'");
    pair.lab.server.run(&format!("chmod 777 {}", pair.lab.path("echo.sock").display())).unwrap();
    transfer(&pair.open(""), 4 << 20, || {
        let (client, server) = (&pair.lab.client, &pair.lab.server);
        server.run(&format!("ip link del {INTERFACE}; ip link add {INTERFACE} type veth peer name {INTERFACE} netns {}", client.path())).unwrap();
        for (namespace, address) in [(server, SERVER), (client, minimalt_lab::CLIENT)] {
            namespace
                .run(&format!(
                    "ip addr add {address}/8 dev {INTERFACE}; ip link set {INTERFACE} up"
                ))
                .unwrap();
        }
    });
    wait_for("packets to come by XDP again", || {
        let before = pair.server.count("counters/received_xdp");
        pair.check_echo();
        pair.server.count("counters/received_xdp") > before
    })
    .unwrap();
    assert!(pair.server.status()["fallback_reason"].is_null());
}

fn check(lab: &Lab, binary: &std::path::Path, config: &str) -> (bool, String) {
    fs::write(lab.path("check.toml"), format!("socket = 'check.sock'\n{config}")).unwrap();
    let checked = lab
        .server
        .command(binary)
        .args(["check", "--config"])
        .arg(lab.path("check.toml"))
        .output()
        .unwrap();
    (
        checked.status.success(),
        String::from_utf8([checked.stdout, checked.stderr].concat()).unwrap(),
    )
}

#[test]
fn check_names_each_obstacle_and_leaves_a_running_daemon_alone() {
    let pair = Pair::direct(Datapath::Xdp);
    let (lab, held) = (&pair.lab, pair.open(""));
    let beside =
        output(lab.server.command(BINARY).args(["check", "--config"]).arg(lab.path("server.toml")))
            .unwrap();
    assert!(
        beside.contains("daemon is running")
            && beside.contains("ok: XDP on lab0")
            && !beside.contains("warning"),
        "{beside}"
    );
    lab.server.run("ip link add big mtu 9001 type veth peer name port; ip link add bridge type bridge; ip link set port master bridge").unwrap();
    for (config, passes, parts) in [
        ("interface = 'lab0'", false, &["already has XDP program", "xdp off"][..]),
        ("listen = '0.0.0.0:7400'", false, &["cannot listen", "listen on another"]),
        ("interface = 'nothing'", false, &["no interface", "ip link"]),
        ("interface = 'lo'", false, &["not an Ethernet link"]),
        ("interface = 'big'", true, &["is down", "ip link set big up"]),
        ("interface = 'bridge'\nxdp.mode = 'native'", false, &["no native XDP"]),
        ("interface = 'big'\nxdp.mode = 'generic'", true, &["generic XDP", "firewall"]),
        ("interface = 'big'\nxdp.zero_copy = true", false, &["no zero-copy"]),
        ("interface = 'bridge'", true, &["no native XDP", "generic"]),
        ("interface = 'port'", true, &["port of bridge"]),
    ] {
        let (passed, said) = check(lab, BINARY.as_ref(), config);
        assert!(
            passed == passes && parts.iter().all(|part| said.contains(part)),
            "{config}: {said}"
        );
    }
    let (_, said) = check(lab, BINARY.as_ref(), "interface = 'bridge'");
    assert!(!said.contains("ok: XDP"), "{said}");
    let powerless =
        wrapped_binary(lab, "prlimit --memlock=65536 setpriv --bounding-set -all --inh-caps -all");
    let (passed, said) = check(lab, &powerless, "interface = 'big'");
    assert!(!passed && said.contains("lacks CAP_BPF") && said.contains("memlock"), "{said}");
    check_still_echoes(&held);
}

#[test]
fn metrics_logs_and_captures_tell_of_a_connection() {
    let pair =
        Pair::start(direct(), Datapath::Xdp, "", "metrics = '127.0.0.1:9740'\nlog_format = 'JSON'");
    let file = pair.lab.path("gate.pcap");
    let mut capture = pair
        .server
        .background(&["capture", file.to_str().unwrap(), "-c", "4"], "capturing")
        .unwrap();
    expect_error(&mut pair.server.cli(&["capture", "-"]), &["another capture"]);
    check_echo(&pair.client, &pair.server.host(), "");
    assert!(capture.wait().unwrap().success());
    let fields = ["-Tfields", "-eip.src", "-eudp.length", "-r"];
    let read = output(Command::new("tshark").args(fields).arg(&file)).unwrap();
    assert!(
        read.lines().count() == 4 && read.starts_with("10.78.0.2\t1208\n10.77.0.1\t"),
        "{read}"
    );
    assert!(!contains(&fs::read(file).unwrap(), b"hello"));

    let _silent = pair.lab.server.enter(|| std::net::TcpStream::connect("127.0.0.1:9740")).unwrap();
    let metrics = pair.lab.server.run("curl -fsS --noproxy '*' 127.0.0.1:9740/metrics").unwrap();
    for line in [
        "minimalt_handshakes_total 2",
        "minimalt_tunnels 1",
        "minimalt_xdp 1",
        "minimalt_gate_packets_total{verdict=\"puzzles_posed\"} 0",
        "# EOF",
    ] {
        assert!(metrics.lines().any(|found| found == line), "{line} in {metrics}");
    }
    assert!(pair.lab.server.run("curl -fsS --noproxy '*' 127.0.0.1:9740/other").is_err());

    expect_log(&pair.server, &["admitted", "echo", "}"]);
    let log = pair.server.process.log();
    let entries: Vec<serde_json::Value> =
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        entries.iter().any(|entry| entry["message"] == "admitted" && entry["service"] == "echo"),
        "{log}"
    );
}

#[test]
fn systemd_hears_of_readiness_reloads_and_the_stop() {
    let lab = direct();
    let systemd = UnixDatagram::bind(lab.path("notify")).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let binary =
        wrapped_binary(&lab, &format!("env NOTIFY_SOCKET={}", lab.path("notify").display()));
    let mut daemon = Daemon::client(&lab, binary, "").unwrap();
    daemon.reload().unwrap();
    daemon.process.signal(Signal::SIGTERM);
    for expected in ["READY=1", "RELOADING=1\nMONOTONIC_USEC=", "READY=1", "STOPPING=1"] {
        let mut message = [0; 200];
        systemd.recv(&mut message).unwrap();
        assert!(message.starts_with(expected.as_bytes()), "{expected}");
    }
    wait_for("the exit", || daemon.process.has_exited()).unwrap();
}

#[test]
fn death_of_the_helper_is_told_at_once_and_traffic_goes_on() {
    let pair = Pair::direct(Datapath::Xdp);
    pair.lab.server.run(&format!("kill -9 {}", helper_of(&pair.server))).unwrap();
    wait_for("a warning", || pair.server.process.log().contains("helper process has gone"))
        .unwrap();
    assert!(output(&mut pair.server.cli(&["status"])).unwrap().contains("helper process has gone"));
    pair.check_echo();
    assert_eq!(pair.server.count("counters/received_udp"), 0);
}
