//! Bad networks, moves and restarts, with the gate in XDP at both ends.
//!
//! A slow machine must not fail these tests, so each waits for a condition or for a least time.
//! Cases that depend on exact times are in the simulator.

use crate::stock;
use crate::support::*;
use minimalt_lab::{
    Captured, Daemon, Datapath, Faults, Lab, PORT, SERVER_V6, Signal, output, wait_for,
};
use minimalt_proto::wire::header::{FirstFields, Header, Kind};
use std::collections::HashSet;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);

fn slow_link() -> Faults {
    Faults { delay: Duration::from_millis(5), rate: Some(40_000_000), ..Faults::default() }
}

fn pair(queues: u32, config: &str) -> Pair {
    let pair = Pair::start(Lab::routed(queues).unwrap(), Datapath::Xdp, config, config);
    pair.lab.hop().set(slow_link());
    pair
}

/// Keeps random bytes flowing through one connection, checking them, for as long as `events` runs.
fn transfer_during(pair: &Pair, events: impl FnOnce()) {
    let (stream, done) = (pair.open(""), AtomicBool::new(false));
    let block = |number: u64| {
        let mut bytes = vec![0; 65_536];
        fastrand::Rng::with_seed(number).fill(&mut bytes);
        bytes
    };
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let blocks = (0..)
                .take_while(|_| !done.load(SeqCst))
                .map(|number| (&stream).write_all(&block(number)).unwrap())
                .count();
            stream.shutdown(Shutdown::Write).unwrap();
            blocks
        });
        let reader = scope.spawn(|| {
            let next =
                |_| Some(read_rest((&stream).take(65_536))).filter(|bytes| !bytes.is_empty());
            (0..)
                .map_while(next)
                .zip(0..)
                .map(|(bytes, number)| assert!(bytes == block(number)))
                .count()
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(events));
        done.store(true, SeqCst);
        assert_eq!(writer.join().unwrap(), reader.join().unwrap());
        outcome.unwrap();
    });
}

/// The client's address, as the server sees it.
fn peer(server: &Daemon) -> String {
    server.status()["tunnels"][0]["peer"].as_str().unwrap().to_owned()
}

/// Waits until the server has had this much more, so that the tunnel is known to carry traffic.
fn wait_for_progress(pair: &Pair) {
    let before = pair.server.count("tunnels/0/bytes_received");
    wait_for("the transfer to go on", || {
        pair.server.count("tunnels/0/bytes_received") > before + 200_000
    })
    .unwrap();
}

#[test]
fn transfer_survives_loss_reordering_and_a_rekey_every_second_on_two_queues_and_workers() {
    let pair = pair(2, "rekey_interval = '1s'\nworkers = 2");
    pair.lab.hop().set(Faults { loss: 0.05, jitter: Duration::from_millis(3), ..slow_link() });
    transfer_during(&pair, || wait_for("six rekeys", || pair.server.count("rekeys") >= 6).unwrap());
    assert_eq!(pair.server.count("xdp/queues"), 2);
    assert!(pair.client.count("counters/data_frames_lost") > 0);
}

#[test]
fn transfer_survives_an_outage_that_outlasts_its_keys() {
    let pair = pair(1, "rekey_interval = '2s'\nephemeral_interval = '2s'");
    transfer_during(&pair, || {
        wait_for_progress(&pair);
        pair.lab.hop().set(Faults { loss: 1.0, ..slow_link() });
        for daemon in [&pair.client, &pair.server] {
            let erased = || daemon.status().pointer("/tunnels/0/id").is_some_and(|id| id.is_null());
            wait_for("the keys to be erased", erased).unwrap();
        }
        pair.lab.hop().set(slow_link());
        wait_for_progress(&pair);
    });
}

#[test]
fn transfer_survives_repeated_address_changes() {
    let pair = pair(1, "");
    transfer_during(&pair, || {
        for host in 20..26 {
            let add = format!("ip addr flush dev lab0; ip addr add 10.78.0.{host}/24 dev lab0");
            pair.lab
                .client
                .run(&format!("{add}; ip route replace 10.0.0.0/8 via 10.78.0.9"))
                .unwrap();
            let has_followed = || peer(&pair.server).starts_with(&format!("10.78.0.{host}:"));
            wait_for("the server to follow", has_followed).unwrap();
            wait_for_progress(&pair);
        }
    });
    assert!(pair.client.count("counters/moves") >= 6);
}

#[test]
fn transfer_survives_a_move_from_ipv4_to_ipv6() {
    let pair = pair(1, "");
    // A name with both addresses, in a hosts file that only this daemon sees.
    let hosts = pair.lab.path("hosts");
    std::fs::write(&hosts, format!("10.77.0.1 both\n{SERVER_V6} both\n")).unwrap();
    let mount = format!("mount --bind {} /etc/hosts; exec \"$@\"", hosts.display());
    let wrapper = wrapped_binary(&pair.lab, &format!("unshare --mount sh -ec '{mount}' sh"));
    pair.lab.client.run("ip route del fd00::/8").unwrap();
    let config = "datapath = 'xdp'\ninterface = 'lab0'";
    drop(pair.client);
    let client = Daemon::start(&pair.lab, &pair.lab.client, wrapper, "roaming", config).unwrap();

    let mut stream = client.api(format!("CONNECT {}@both:{PORT} echo\n", pair.server.key)).unwrap();
    expect_ok(&mut stream);
    transfer(&stream, 10 << 20, || {
        assert!(peer(&pair.server).starts_with("10.78.0.2:"));
        pair.lab
            .client
            .run("ip route add fd00::/8 via fd78::9; ip -4 addr flush dev lab0")
            .unwrap();
    });
    assert!(peer(&pair.server).starts_with("[fd78::2]:"));
}

#[test]
fn ecn_marks_reach_the_sender_by_every_carrier_in_both_families() {
    for datapath in [Datapath::Udp, Datapath::XdpBothWays] {
        let config = "congestion = 'cubic'";
        let pair = Pair::start(Lab::routed(1).unwrap(), datapath, config, config);
        let marks_after = Some(Duration::from_millis(3));
        pair.lab.hop().set(Faults { queue: Some(SECOND), marks_after, ..slow_link() });
        for host in [pair.server.host(), format!("{}@[{SERVER_V6}]:{PORT}", pair.server.key)] {
            let marks =
                || [&pair.client, &pair.server].map(|it| it.count("counters/congestion_marks"));
            let before = marks();
            wait_for("marks in both directions", || {
                let mut stream = pair.client.api(format!("CONNECT {host} echo\n")).unwrap();
                expect_ok(&mut stream);
                transfer(&stream, 2 << 20, || {});
                marks().iter().zip(before).all(|(now, before)| *now > before)
            })
            .unwrap();
        }
    }
}

#[test]
fn transfer_survives_a_nat_that_loses_its_mappings() {
    let pair = pair(1, "");
    let rules = "add table ip lab; add chain ip lab out { type nat hook postrouting priority srcnat; }; \
                 add rule ip lab out oifname far masquerade fully-random";
    pair.lab.router().run(&format!("nft '{rules}'")).unwrap();
    transfer_during(&pair, || {
        for _ in 0..4 {
            wait_for_progress(&pair);
            let (before, rekeys) = (peer(&pair.server), pair.server.count("rekeys"));
            assert!(before.starts_with("10.77.0.9:"));
            pair.lab.router().run("conntrack --flush").unwrap();
            wait_for("the server to follow and rekey", || {
                peer(&pair.server) != before && pair.server.count("rekeys") > rekeys
            })
            .unwrap();
        }
    });
}

#[test]
fn transfer_survives_an_mtu_that_falls_to_1280_in_silence() {
    let pair = pair(1, "");
    let sizes = || [&pair.client, &pair.server].map(|daemon| daemon.count("tunnels/0/mtu"));
    transfer_during(&pair, || {
        wait_for("full-sized packets", || sizes() == [1472; 2]).unwrap();
        pair.lab.hop().set(Faults { mtu: Some(1280), ..slow_link() });
        wait_for("the new size", || sizes().iter().all(|size| (1236..=1252).contains(size)))
            .unwrap();
    });
}

/// Every value in the clear that could name a tunnel: IDs, client keys and the client's port.
fn names(packets: &[&Captured]) -> HashSet<Vec<u8>> {
    let of = |packet: &&Captured| {
        let header = Header::parse(&packet.payload).unwrap();
        let key =
            (header.kind == Kind::First).then(|| FirstFields::read(&packet.payload).key.0.to_vec());
        let port = if packet.to_server { packet.from } else { packet.to }.port();
        [header.id.bits().to_be_bytes().to_vec(), port.to_be_bytes().to_vec()]
            .into_iter()
            .chain(key)
    };
    packets.iter().flat_map(of).collect()
}

#[test]
fn ssh_login_survives_a_move_to_another_interface_and_nothing_links_the_two() {
    let pair = Pair::start(Lab::routed(1).unwrap(), Datapath::Xdp, "", stock::SSH_SERVICE);
    let _sshd = stock::sshd(&pair.lab);
    pair.lab.hop().start_capture();
    let mut ssh = stock::ssh(&pair, "cat")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let (mut input, mut echoed) = (ssh.stdin.take().unwrap(), ssh.stdout.take().unwrap());
    for step in ["true", "ip link set lab0 down; ip route add 10.0.0.0/8 via 10.79.0.9"] {
        pair.lab.client.run(step).unwrap();
        for line in 0..20 {
            writeln!(input, "{line}").unwrap();
            assert_eq!(read_line(&mut echoed), line.to_string());
        }
    }
    drop(input);
    assert!(ssh.wait().unwrap().success());

    let capture = pair.lab.hop().captured();
    let at_old_address = |packet: &&Captured| {
        [packet.from.ip(), packet.to.ip()].contains(&minimalt_lab::CLIENT.into())
    };
    let (before, after): (Vec<_>, Vec<_>) = capture.iter().partition(at_old_address);
    assert!(before.len() > 40 && after.len() > 40);
    assert_eq!(names(&before).intersection(&names(&after)).count(), 0);
    for to_server in [true, false] {
        let mut headers = after
            .iter()
            .filter(|packet| packet.to_server == to_server)
            .map(|p| Header::parse(&p.payload).unwrap());
        assert_eq!(
            headers.find(|header| header.kind != Kind::Answer).unwrap().nonce,
            0,
            "a counter runs on"
        );
    }
}

#[test]
fn connection_survives_its_daemon_being_frozen_past_the_erasure_window() {
    let mut pair = pair(1, "rekey_interval = '1s'\nephemeral_interval = '1s'");
    let stream = pair.open("");
    pair.client.process.signal(Signal::SIGSTOP);
    wait_for("the server to erase its keys", || pair.server.status()["tunnels"][0]["id"].is_null())
        .unwrap();
    // The client's own erasure window must pass too.
    sleep(3 * SECOND);
    pair.client.process.signal(Signal::SIGCONT);
    check_still_echoes(&stream);
}

#[test]
fn server_stays_reachable_through_key_rotations() {
    let pair = pair(1, "ephemeral_interval = '1s'");
    let mut keys = HashSet::new();
    wait_for("five keys", || {
        check_echo(&pair.client, &pair.server.host(), "tunnel=own");
        let line =
            expect_ok(&mut pair.client.api(format!("LOOKUP {}\n", pair.server.host())).unwrap());
        keys.insert(field(&line, "ephemeral").to_owned());
        keys.len() == 5
    })
    .unwrap();
}

#[test]
fn rekey_command_works_from_either_end() {
    let pair = pair(1, NO_OWN_REKEYS);
    let stream = pair.open("");
    for (daemon, rekeys) in [(&pair.client, 1), (&pair.server, 2)] {
        assert_eq!(output(&mut daemon.cli(&["rekey"])).unwrap(), "tunnels rekeying: 1\n");
        wait_for("the rekey", || pair.server.count("rekeys") == rekeys).unwrap();
        check_still_echoes(&stream);
    }
}

#[test]
fn after_a_kill_the_next_request_arrives_once_and_those_in_flight_never_end_cleanly() {
    let mut pair = pair(2, "workers = 2");
    let mut accepted = pair.open("mode=framed");
    pair.lab.hop().set(Faults { to_client_blocked: true, ..slow_link() });
    let mut unanswered = pair.connect("echo", b"pay 5");
    wait_for("the request to arrive", || pair.echo.callers() == 2).unwrap();
    pair.server.restart().unwrap();
    // A request is provably undelivered once it is younger than the new daemon by the path's delay.
    sleep(SECOND / 10);

    let next = pair.connect("echo", b"pay 6");
    pair.lab.hop().set(slow_link());
    next.shutdown(Shutdown::Write).unwrap();
    assert!(read_rest(next).ends_with(b"\npay 6"));
    assert!(read_line(&mut unanswered).starts_with("ERR unknown-outcome"));
    assert_eq!(read_frame(&mut accepted).0, 2);
    assert_eq!(pair.echo.callers(), 3);
}
