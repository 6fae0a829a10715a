//! Puzzles let honest clients in, at the cost of one round trip.

use crate::support::*;
use minimalt_lab::*;
use minimalt_proto::wire::header::{FirstFields, Header, Kind, KnockKey, LONG_TERM_SLOT};
use std::net::UdpSocket;
use std::time::Duration;

on_both_datapaths!(
    solution_admits_a_whole_first_flight_and_its_datagram,
    first_packets_steered_to_a_tunnel_that_has_ended_cost_no_key_agreement
);

#[test]
fn daemon_sends_the_gates_puzzles_on_a_plain_veth() {
    let lab = Lab::direct(Offloads::Veth, 1).unwrap();
    let echo = Echo::start(lab.path("echo.sock")).unwrap();
    let config = format!("{}puzzle.mode = 'always'\n{}", Datapath::Xdp.config(), echo.config());
    let server = Daemon::server(&lab, BINARY, &config).unwrap();
    check_echo(&Daemon::client(&lab, BINARY, "").unwrap(), &server.host(), "");
    assert_eq!(server.status()["xdp"]["puzzles"], "daemon");
    assert!(server.count("gate/puzzles_solved") > 0);
    assert_eq!(server.count("counters/received_udp"), 0);
    let shown = output(&mut server.cli(&["status"])).unwrap();
    assert!(shown.contains("the daemon sends puzzles because: the other end"), "{shown}");
}

fn solution_admits_a_whole_first_flight_and_its_datagram(datapath: Datapath) {
    let pair = Pair::routed(datapath);
    pair.check_echo();
    output(&mut pair.server.cli(&["puzzle", "always", "--bits", "4"])).unwrap();
    // Long enough that no tunnel opens before the whole flight has reached the gate.
    pair.lab.hop().set(Faults { delay: Duration::from_millis(50), ..Faults::default() });
    let (agreements, request) = (pair.server.count("handshakes"), random_bytes(8000));
    let flight = [frame(0, 0, &request), frame(3, 0, b"datagram"), frame(1, 0, b"")].concat();
    let mut stream = pair.connect("echo tunnel=own mode=framed datagrams=yes", &flight);
    expect_ok(&mut stream);
    let mut answer = Vec::new();
    while let (0, _, part) = read_frame(&mut stream) {
        answer.extend(part);
    }
    assert_eq!(answer, request);
    assert_eq!(pair.server.count("counters/datagrams_received"), 1);
    assert_eq!(pair.server.count("gate/solutions_refused"), 0);
    assert_eq!(pair.server.count("handshakes"), agreements + 1);
}

fn first_packets_steered_to_a_tunnel_that_has_ended_cost_no_key_agreement(datapath: Datapath) {
    let mut pair = Pair::start(Lab::routed(1).unwrap(), datapath, "listen = '0.0.0.0:5000'", "");
    pair.lab.hop().start_capture();
    pair.check_echo();
    let is_first = |sent: &Captured| {
        Header::parse(&sent.payload).is_some_and(|header| header.kind == Kind::First)
    };
    let key =
        FirstFields::read(&pair.lab.hop().captured().into_iter().rfind(is_first).unwrap().payload)
            .key;
    let agreements = pair.server.count("handshakes");

    // The goodbye and the probes wait together, so the gate still knows the ID when it sees them.
    pair.server.process.signal(Signal::SIGSTOP);
    pair.client.process.signal(Signal::SIGTERM);
    pair.client.process.wait().unwrap();
    let socket = pair.lab.client.enter(|| UdpSocket::bind("0.0.0.0:5000")).unwrap();
    pair.lab.hop().start_capture();
    for _ in 0..400 {
        socket
            .send_to(&first_packet(&KnockKey([0; 16]), key, LONG_TERM_SLOT, None), (SERVER, PORT))
            .unwrap();
    }
    wait_for("the probes to pass", || pair.lab.hop().captured().len() >= 400).unwrap();
    pair.server.process.signal(Signal::SIGCONT);
    wait_for("the gate to judge them", || {
        pair.server.count("gate/steered") + pair.server.count("gate/dropped_knock") >= 400
    })
    .unwrap();
    wait_for("the tunnel to end", || pair.server.count("tunnel_count") == 0).unwrap();
    check_echo(&super::client_at(&pair.lab, 5001), &pair.server.host(), "");
    assert_eq!(pair.server.count("handshakes"), agreements + 2);
}
