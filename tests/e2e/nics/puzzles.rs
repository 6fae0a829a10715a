//! Puzzles let honest clients in, at the cost of one round trip.

use crate::support::*;
use minimalt_lab::{Daemon, Datapath, Echo, Faults, Lab, Offloads, output};
use std::time::Duration;

on_both_datapaths!(solution_admits_a_whole_first_flight_and_its_datagram);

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
