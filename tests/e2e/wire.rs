//! What an observer or attacker on the path can see and do.

use crate::support::*;
use minimalt_lab::{Captured, Datapath, Faults, output, wait_for};
use minimalt_proto::Identity;
use minimalt_proto::wire::header::{FirstFields, Header, Kind, KnockKey, TunnelId};
use std::io::Read;
use std::net::UdpSocket;
use std::time::Duration;

on_both_datapaths!(
    first_packet_carries_the_request_and_the_answer_takes_one_round_trip,
    capture_holds_no_plaintext,
    replayed_first_packet_reaches_no_service,
    unvalidated_address_gets_no_more_than_it_sent,
);

/// The first packet of a new tunnel that asks `service` for something, sent into a black hole.
fn steal_first_packet(pair: &mut Pair, service: &str) -> Vec<u8> {
    output(&mut pair.client.cli(&["lookup", &pair.server.host()])).unwrap();
    pair.lab.hop().set(Faults { loss: 1.0, ..Faults::default() });
    pair.lab.hop().start_capture();
    let _request = pair.connect(service, b"pay 5");
    wait_for("the first packet", || !pair.lab.hop().captured().is_empty()).unwrap();
    pair.client.restart().unwrap();
    pair.lab.hop().set(Faults::default());
    pair.lab.hop().captured().remove(0).payload
}

/// Sends until the server has counted one more of `counter`, since the first send may wait on ARP.
fn send_and_see(pair: &Pair, socket: &UdpSocket, packet: &[u8], counter: &str) {
    let before = pair.server.count(counter);
    socket.send(packet).unwrap();
    wait_for(counter, || pair.server.count(counter) > before).unwrap();
}

fn first_packet_carries_the_request_and_the_answer_takes_one_round_trip(datapath: Datapath) {
    let pair = Pair::routed(datapath);
    pair.check_echo();
    let delay = Duration::from_millis(100);
    pair.lab.hop().set(Faults { delay, ..Faults::default() });
    output(&mut pair.client.cli(&["lookup", &pair.server.host()])).unwrap();
    pair.lab.hop().start_capture();

    let request = random_bytes(700);
    let mut stream = pair.connect("echo tunnel=own", &request);
    expect_ok(&mut stream);
    let mut answer = vec![0; request.len()];
    stream.read_exact(&mut answer).unwrap();
    assert_eq!(answer, request);

    // By cause and effect, not by the clock: the answer left before any second packet could arrive.
    let capture = pair.lab.hop().captured();
    let first = capture
        .iter()
        .find(|packet| Header::parse(&packet.payload).unwrap().kind == Kind::First)
        .unwrap();
    let id = Header::parse(&first.payload).unwrap().id;
    let of_tunnel =
        capture.iter().filter(|packet| Header::parse(&packet.payload).unwrap().id == id);
    let (sent, answers): (Vec<&Captured>, Vec<_>) = of_tunnel.partition(|packet| packet.to_server);
    let answer = answers.iter().find(|packet| packet.payload.len() > request.len()).unwrap();
    assert_eq!(first.payload.len(), 1200);
    assert_eq!(sent.iter().filter(|packet| packet.time + delay <= answer.time).count(), 1);
}

fn capture_holds_no_plaintext(datapath: Datapath) {
    let lab = minimalt_lab::Lab::routed(1).unwrap();
    let user = keygen(&lab, "user.key");
    let service = format!("[service.confidential]\nto = 'unix:echo.sock'\nallow = ['{user}']");
    let pair = Pair::start(lab, datapath, "[user.me]\nkey = 'user.key'\nuids = [0]", &service);
    pair.lab.hop().start_capture();
    let text = b"attack at dawn ".repeat(10_000);
    let mut connect =
        pair.client.cli(&["connect", &pair.server.host(), "confidential", "--user", "me"]);
    assert!(run_with_input(&mut connect, &text).stdout == text);

    let seen: Vec<u8> =
        pair.lab.hop().captured().into_iter().flat_map(|packet| packet.payload).collect();
    assert!(seen.len() > 2 * text.len());
    let [user, server] = [&user, &pair.server.key].map(|key| key.parse::<Identity>().unwrap().0);
    for secret in [&b"attack at"[..], b"confidential", &user, &server] {
        assert!(!contains(&seen, secret));
    }
}

fn replayed_first_packet_reaches_no_service(datapath: Datapath) {
    let mut pair =
        Pair::start(minimalt_lab::Lab::routed(1).unwrap(), datapath, "", "connect_timeout = '1s'");
    let (first, thief) = (steal_first_packet(&mut pair, "echo"), pair.outsider());
    send_and_see(&pair, &thief, &first, "counters/connections_opened");
    send_and_see(&pair, &thief, &first, "counters/dropped_duplicate");
    wait_for("the tunnel to expire", || pair.server.count("tunnel_count") == 0).unwrap();
    send_and_see(&pair, &thief, &first, "counters/dropped_replay");

    // X25519 ignores the top bit of a key, so this one agrees the same secret under another ID.
    let (mut twin, mut fields) = (first.clone(), FirstFields::read(&first));
    fields.key.0[31] ^= 0x80;
    Header { id: TunnelId::of(&fields.key), ..Header::parse(&first).unwrap() }.write(&mut twin);
    fields.write(&mut twin, &KnockKey::of(&pair.server.key.parse().unwrap()));
    send_and_see(&pair, &thief, &twin, "counters/dropped_forged");

    pair.server.restart().unwrap();
    send_and_see(&pair, &thief, &first, "counters/dropped_forged");
    assert_eq!(pair.echo.callers(), 1);
}

fn unvalidated_address_gets_no_more_than_it_sent(datapath: Datapath) {
    let config =
        "connect_timeout = '3s'\n[service.flood]\nto = 'unix:flood.sock'\nallow = ['anyone']";
    let mut pair = Pair::start(minimalt_lab::Lab::routed(1).unwrap(), datapath, "", config);
    let service = std::os::unix::net::UnixListener::bind(pair.lab.path("flood.sock")).unwrap();
    let (first, victim) = (steal_first_packet(&mut pair, "flood"), pair.outsider());
    pair.lab.hop().start_capture();
    victim.send(&first).unwrap();
    // The service sends until the server gives up on the tunnel.
    std::io::copy(&mut std::io::repeat(7), &mut service.accept().unwrap().0).unwrap_err();

    let to_victim = pair.lab.hop().captured().into_iter().filter(|packet| !packet.to_server);
    let received: usize = to_victim.map(|packet| packet.payload.len()).sum();
    assert!((1000..=first.len()).contains(&received), "{received} bytes for {}", first.len());
}
