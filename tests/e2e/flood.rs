//! Puzzles, budgets and blocks with the real daemon. Rates are for `cargo xtask flood`.

use crate::gate::attached_program;
use crate::support::*;
use minimalt_lab::*;
use minimalt_proto::wire::header::{ClientKey, Header, Kind, KnockKey, TunnelId};
use minimalt_proto::wire::puzzle::{Puzzle, Solution};
use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

on_both_datapaths!(
    client_solves_puzzles_and_names_one_that_is_too_hard,
    solution_buys_three_key_agreements_from_one_address_until_it_expires,
    puzzles_begin_under_load_and_end_after_it,
    disguised_frames_do_not_get_round_puzzles,
    blocked_prefix_is_dropped_until_it_is_lifted_or_expires,
    garbage_from_the_peers_address_is_throttled_and_left_behind,
);

const ALWAYS: &str = "[puzzle]\nmode = 'always'\nbits = 8";

fn knock(pair: &Pair) -> KnockKey {
    KnockKey::of(&pair.server.key.parse().unwrap())
}

fn new_key() -> ClientKey {
    ClientKey(minimalt_sodium::random())
}

fn ask_for_puzzle(socket: &UdpSocket, packet: &[u8]) -> Puzzle {
    let mut reply = [0; 100];
    socket.set_read_timeout(Some(PATIENCE)).and_then(|()| socket.send(packet)).unwrap();
    assert_eq!(socket.recv(&mut reply).unwrap(), 40);
    Puzzle::from_packet(&reply)
}

fn client_solves_puzzles_and_names_one_that_is_too_hard(datapath: Datapath) {
    let pair = Pair::start(
        direct(),
        datapath,
        "connect_timeout = '3s'\npuzzle.max_bits = 16",
        NO_OWN_REKEYS,
    );
    output(&mut pair.server.cli(&["puzzle", "always", "--bits", "16"])).unwrap();
    let stream = pair.open("");
    check_echo(&pair.client, &format!("{}@[{SERVER_V6}]:{PORT}", pair.server.key), "");
    assert!(pair.server.count("gate/puzzles_solved") >= 3);
    assert_eq!(pair.server.count("gate/admitted_first"), 0);

    output(&mut pair.server.cli(&["puzzle", "always", "--bits", "17"])).unwrap();
    expect_error(
        &mut pair.client.cli(&["ping", &pair.server.host()]),
        &["busy", "17-bit puzzle", "max_bits"],
    );
    output(&mut pair.client.cli(&["rekey"])).unwrap();
    wait_for("the rekey to pass the gate", || pair.server.count("rekeys") == 2).unwrap();
    check_still_echoes(&stream);
}

#[test]
fn puzzles_are_posed_while_the_daemon_is_stopped() {
    let mut pair = Pair::start(direct(), Datapath::Xdp, "", "puzzle.first_packets_per_second = 1");
    pair.server.process.signal(Signal::SIGSTOP);
    for server in [SocketAddr::from((SERVER, PORT)), (SERVER_V6, PORT).into()] {
        let socket = pair.lab.client.enter(|| UdpSocket::bind("[::]:0")).unwrap();
        socket.connect(server).unwrap();
        let packet = first_packet(&knock(&pair), new_key(), 0, None);
        (0..50).for_each(|_| drop(socket.send(&packet)));
        assert!(ask_for_puzzle(&socket, &packet).solve().is_some());
    }
}

fn solution_buys_three_key_agreements_from_one_address_until_it_expires(datapath: Datapath) {
    let pair = Pair::start(direct(), datapath, "", ALWAYS);
    let (knock, socket, elsewhere) = (knock(&pair), pair.outsider(), pair.outsider());
    let solved = || {
        let key = new_key();
        first_packet(
            &knock,
            key,
            0,
            ask_for_puzzle(&socket, &first_packet(&knock, key, 0, None)).solve(),
        )
    };
    let (fresh, stale) = (solved(), solved());
    ask_for_puzzle(&elsewhere, &fresh);
    (0..3).for_each(|_| drop(socket.send(&fresh)));
    // The rest of a first flight gets in, and is sent back since it opens no tunnel.
    (0..48).for_each(|_| _ = ask_for_puzzle(&socket, &fresh));
    assert_eq!(pair.server.count("gate/admitted_follower"), 28);
    std::thread::sleep(Duration::from_millis(4100));
    ask_for_puzzle(&socket, &stale);
    assert_eq!(
        (pair.server.count("handshakes"), pair.server.count("gate/solutions_refused")),
        (3, 22)
    );
}

fn puzzles_begin_under_load_and_end_after_it(datapath: Datapath) {
    let pair =
        Pair::start(direct(), datapath, "", "[puzzle]\nbits = 2\nfirst_packets_per_second = 20");
    let (knock, socket, puzzle) =
        (knock(&pair), pair.outsider(), || pair.server.status()["puzzle"].clone());
    socket.set_read_timeout(Some(Duration::from_millis(50))).unwrap();
    wait_for("a solver to raise the difficulty", || {
        let keys = [(); 100].map(|()| new_key());
        keys.iter().for_each(|key| drop(socket.send(&first_packet(&knock, *key, 0, None))));
        let mut reply = [0; 40];
        while socket.recv(&mut reply).is_ok() {
            let id = Header::parse(&reply).unwrap().id;
            if let Some(key) = keys.iter().find(|key| TunnelId::of(key) == id) {
                let solution = Puzzle::from_packet(&reply).solve();
                socket.send(&first_packet(&knock, *key, 0, solution)).unwrap();
            }
        }
        puzzle()["bits"].as_u64() > Some(5)
    })
    .unwrap();
    let watched = output(&mut pair.server.cli(&["status"])).unwrap();
    assert!(
        watched.contains("auto, demanded now") && watched.contains("top sources: 10.78.0.2 (100%)"),
        "{watched}"
    );

    wait_for("puzzles to end", || puzzle()["active"] == false && puzzle()["bits"] == 2).unwrap();
    let posed = pair.server.count("gate/puzzles_posed");
    pair.check_echo();
    assert_eq!(pair.server.count("gate/puzzles_posed"), posed);
}

fn disguised_frames_do_not_get_round_puzzles(datapath: Datapath) {
    let pair = Pair::start(direct(), datapath, "", ALWAYS);
    let (knock, inject) = (knock(&pair), pair.lab.injector().unwrap());
    let (mut sent, ends) =
        (0, [(CLIENT.into(), SERVER.into()), (CLIENT_V6.into(), SERVER_V6.into())]);
    fastrand::seed(7);
    for (from, to) in ends.repeat(20) {
        for disguise in Disguise::ALL {
            let guess = fastrand::bool().then(Solution::default);
            let packet = first_packet(&knock, new_key(), fastrand::u8(..3), guess);
            let frame = udp_frame(SocketAddr::new(from, 5000), SocketAddr::new(to, PORT), &packet);
            assert!(disguise.apply(&frame).iter_mut().all(|frame| inject(frame)));
            sent += 1;
        }
        wait_for("the socket's gate", || pair.server.count("gate_in_daemon/puzzles_posed") == sent)
            .unwrap();
    }
    assert_eq!(pair.server.count("counters/packets_received"), 0);
}

fn blocked_prefix_is_dropped_until_it_is_lifted_or_expires(datapath: Datapath) {
    let pair = Pair::direct(datapath);
    let (stream, run) =
        (pair.open(""), |arguments: &[&str]| output(&mut pair.server.cli(arguments)).unwrap());
    run(&["block", "10.78.0.0/16"]);
    assert!(run(&["status"]).contains("blocked: 10.78.0.0/16"));
    let mut waiting = pair.connect("echo", b"");
    wait_for("drops", || pair.server.count("gate/dropped_blocked") > 0).unwrap();
    assert_eq!(pair.echo.callers(), 1);
    run(&["unblock", "10.78.0.0/16"]);
    expect_ok(&mut waiting);

    let dropped = pair.server.count("gate/dropped_blocked");
    run(&["block", "10.78.0.2", "--for", "2s"]);
    check_still_echoes(&stream);
    assert!(pair.server.count("gate/dropped_blocked") > dropped);
    expect_error(&mut pair.server.cli(&["unblock", "10.78.0.2"]), &["10.78.0.2/32 is not blocked"]);
    expect_error(&mut pair.server.cli(&["block", "everyone"]), &["no address or prefix"]);
}

fn garbage_from_the_peers_address_is_throttled_and_left_behind(datapath: Datapath) {
    let pair = Pair::start(direct(), datapath, NO_OWN_REKEYS, "");
    let (stream, inject) = (pair.open(""), pair.lab.injector().unwrap());
    let tunnel = pair.server.status()["tunnels"][0].clone();
    let id = TunnelId::from_bits(u64::from_str_radix(tunnel["id"].as_str().unwrap(), 16).unwrap());
    let peer = tunnel["peer"].as_str().unwrap().parse().unwrap();
    let mut frames = [shaped_packet(Kind::ToServer, id, 100), shaped_packet(Kind::First, id, 1200)]
        .map(|garbage| udp_frame(peer, (SERVER, PORT).into(), &garbage));
    wait_for("a throttle", || {
        (0..100).for_each(|index| {
            _ = inject(
                &mut frames
                    [usize::from(index == 0 && pair.server.count("counters/dropped_forged") == 0)],
            )
        });
        pair.server.count("counters/ids_throttled") == 1
    })
    .unwrap();
    wait_for("a rekey", || pair.server.count("rekeys") == 1).unwrap();
    check_still_echoes(&stream);
    assert_eq!(pair.server.count("handshakes"), 2, "garbage caused a key agreement");
}

fn bpftool_commands() -> String {
    let (_, section) = include_str!("../../docs/defence.md").split_once("## bpftool").unwrap();
    let block = section.split("```").nth(1).unwrap();
    block.strip_prefix("sh\n").unwrap().replace("eth0", INTERFACE)
}

#[test]
fn documented_bpftool_commands_show_the_named_fields_and_no_secret() {
    let pair = Pair::direct(Datapath::Xdp);
    let _stream = pair.open("");
    let shown = pair.lab.server.run(&bpftool_commands()).unwrap();
    assert!(
        shown.contains(&format!(
            "{}: xdp  name mlt_gate",
            attached_program(&pair.lab.server).unwrap()
        )),
        "{shown}"
    );
    let fields = [
        "steered",
        "dropped_unknown",
        "puzzles_posed",
        "puzzles_solved",
        "peer_port",
        "worker",
        "puzzle_bits",
        "first_budget",
    ];
    assert!(fields.iter().all(|field| shown.contains(&format!("\"{field}\": "))), "{shown}");
    assert!(shown.contains("\"port\": 7400") && shown.contains("xskmap  name mlt_xsks"), "{shown}");
    assert!(!shown.contains("\"knock\"") && !shown.contains("\"puzzle\""));
}

#[test]
fn daemons_clock_counts_suspended_time() {
    // To this daemon the host has slept a day longer, and its puzzles show its clock.
    let (lab, day_ms) = (direct(), 86_400_000);
    let server =
        Daemon::server(&lab, wrapped_binary(&lab, "unshare --time --boottime 86400"), ALWAYS)
            .unwrap();
    let socket = lab.client.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    socket.connect((SERVER, PORT)).unwrap();
    let packet = first_packet(&KnockKey::of(&server.key.parse().unwrap()), new_key(), 0, None);
    let ours = (minimalt_io::now().as_nanos() / 1_000_000) as u32;
    assert_eq!(ask_for_puzzle(&socket, &packet).time.wrapping_sub(ours) / day_ms, 1);
}
