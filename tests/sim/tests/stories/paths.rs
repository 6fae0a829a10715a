//! Relays, TCP, and servers that move.

use crate::*;
use minimalt_proto::wire::address;
use minimalt_proto::wire::frame::Frame;
use minimalt_proto::wire::puzzle::Solution;
use minimalt_proto::{Config, Failure, PathKind, Seen, Target};
use minimalt_sim::{Conditions, DEAD, Packet, RELAY, Routes, SERVER, SERVER_V6, Spy, VICTIM};

fn hidden(config: Config) -> Sim {
    let mut sim = Sim::with(config);
    sim.hide_server();
    sim
}

#[track_caller]
fn expect_path(sim: &mut Sim, kind: PathKind, limit: Duration) {
    let is_on = |sim: &Sim| [&sim.client, &sim.server].iter().all(|host| tunnel(host).path == kind);
    assert!(sim.run_until(limit, is_on), "{:?}", [tunnel(&sim.client), tunnel(&sim.server)]);
}

#[test]
fn first_answer_through_a_relay_takes_one_round_trip_and_the_tunnel_then_goes_direct() {
    let mut sim = hidden(Config::default());
    sim.learn_record();
    let flow = hold_open(&mut sim, seconds(10));
    assert_eq!((sim.flows[flow].latency(), tunnel(&sim.client).path), (RTT, PathKind::Relay));
    expect_path(&mut sim, PathKind::Direct, ms(400));
    expect_clean(&mut sim, flow);
}

#[test]
fn transfer_outlasts_every_change_of_path() {
    let one_time = Config { one_time_ids: true, ..Config::default() };
    for (config, (request, response)) in [
        (Config::default(), (28, 40 << 20)),
        (Config::default(), (40 << 20, 28)),
        (one_time, (28, 40 << 20)),
    ] {
        let mut sim = hidden(config);
        sim.network.conditions.rate = Some(4_000_000);
        let flow = sim.start(Plan::sized(request, response));
        sim.run_for(ms(100));
        let all = Routes { tcp: true, ..Routes::default() };
        for (routes, kind) in [
            (all, PathKind::Direct),
            (Routes { direct: false, ..all }, PathKind::Relay),
            (Routes { udp: false, ..all }, PathKind::Tcp),
            (all, PathKind::Direct),
        ] {
            sim.network.routes = routes;
            expect_path(&mut sim, kind, seconds(5));
            sim.run_for(seconds(12));
        }
        sim.move_server();
        assert!(sim.run_until(seconds(5), |sim| tunnel(&sim.client).peer == DEAD[0]));
        expect_clean(&mut sim, flow);
    }
}

#[test]
fn download_finds_another_path_when_only_the_clients_packets_are_lost() {
    let mut sim = Sim::pair();
    (sim.network.routes.tcp, sim.network.conditions.rate) = (true, Some(4_000_000));
    sim.start(Plan::sized(28, 1 << 30));
    sim.run_for(seconds(2));
    sim.network.conditions.to_server_blocked = true;
    let tries_tcp = |sim: &Sim| sim.network.capture.last().is_some_and(|packet| packet.by_tcp);
    assert!(sim.run_until(seconds(3), tries_tcp));
}

#[test]
fn open_connection_follows_a_server_that_moves_after_a_long_silence() {
    let mut sim = Sim::pair();
    let flow = hold_open(&mut sim, seconds(1000));
    sim.network.routes.direct = false;
    sim.run_for(seconds(600));
    sim.network.routes.direct = true;
    sim.move_server();
    // Here the lookup waits for the next timer, and in a daemon for the next tick.
    let now = sim.now();
    sim.client.endpoint_at(now).redirect(&sim.target);
    assert!(sim.run_until(seconds(1), |sim| tunnel(&sim.client).peer == DEAD[0]));
    expect_clean(&mut sim, flow);
}

#[test]
fn dead_addresses_cost_a_twentieth_of_a_second_each() {
    let mut sim = Sim::pair();
    let dead = (1..=7).map(|port| (DEAD[0].ip(), port).into());
    sim.target = Target::new(sim.target.identity, dead.chain([SERVER]).collect()).into();
    assert!(sim.complete(Plan::exchange()).latency() < ms(150 + 6 * 50) + 3 * RTT);
}

#[test]
fn failure_leaves_a_list_of_what_was_tried() {
    let mut sim = Sim::pair();
    sim.server.port_is_closed = true;
    assert_eq!(sim.complete(Plan::exchange()).outcome, Some(Outcome::Failed(Failure::Timeout)));
    let attempts = sim.client.endpoint.attempts(&sim.target.identity);
    let seen = Vec::from_iter(attempts.iter().map(|attempt| (attempt.path.remote, attempt.seen)));
    assert_eq!(seen, [(SERVER, Seen::PortClosed), (SERVER, Seen::Nothing)]);
}

#[test]
fn path_that_keeps_failing_is_taken_ever_more_seldom() {
    let mut sim = hidden(Config::default());
    sim.network.conditions =
        Conditions { rate: Some(500_000), queue: Some(seconds(1)), ..Conditions::default() };
    sim.start(Plan::sized(1 << 30, 28));
    sim.run_for(ms(100));
    for _ in 0..3000 {
        sim.network.routes.direct = tunnel(&sim.client).path != PathKind::Direct;
        sim.run_for(ms(100));
    }
    let upgrades = sim.client.endpoint.counters().path_upgrades;
    assert!((4..12).contains(&upgrades), "{upgrades}");
}

#[test]
fn either_end_can_keep_a_tunnel_on_the_relay() {
    let off = Config { hole_punching: false, ..Config::default() };
    for (client, server) in [(off.clone(), Config::default()), (Config::default(), off)] {
        let mut sim = Sim::new(0, client, server, &minimalt_proto::wire::boxing::Version::ALL);
        sim.hide_server();
        hold_open(&mut sim, seconds(100));
        sim.run_for(seconds(30));
        assert!(
            sim.network.capture.iter().all(|packet| packet.to == RELAY || packet.from == RELAY)
        );
    }
}

#[test]
fn client_can_cause_few_punches_and_no_bytes_to_an_address_that_it_names() {
    let mut sim = hidden(Config::default());
    sim.network.routes.direct = false;
    hold_open(&mut sim, seconds(100));
    let (mut spy, addresses) = (Spy::new(&sim), [address::encode(VICTIM); 50]);
    let probe = tunnel(&sim.client).id.unwrap();
    for _ in 0..100 {
        sim.deliver(
            spy.packet(true, &[Frame::Punch { probe, is_first: false, addresses: &addresses }]),
        );
    }
    assert!((5..=8 * 5).contains(&sim.server.endpoint.counters().punches_sent));
    assert!(sim.network.capture.iter().all(|packet| packet.to != VICTIM));
}

/// The server also claims an address at which it does not receive.
fn naming_a_third_party() -> Sim {
    let mut sim = hidden(Config::default());
    sim.server.add_address(DEAD[0].ip());
    sim.network.routes.direct = false;
    hold_open(&mut sim, seconds(100));
    assert!(sim.run_until(seconds(1), |sim| {
        sim.network.capture.iter().any(|packet| packet.to == DEAD[0])
    }));
    sim
}

#[test]
fn answer_to_one_address_cannot_move_the_tunnel_to_another() {
    let mut sim = naming_a_third_party();
    let probe = sim.network.capture.iter().find(|packet| packet.to == SERVER).unwrap().clone();
    sim.deliver(probe);
    let answer = sim.network.capture.last().unwrap().clone();
    sim.deliver(Packet { from: DEAD[0], ..answer });
    assert_eq!(tunnel(&sim.client).peer, SERVER);
}

#[test]
fn puzzles_cannot_multiply_the_probes_to_an_address_that_the_server_names() {
    let mut sim = naming_a_third_party();
    let probe = sim.network.capture.iter().find(|packet| packet.to == SERVER).unwrap().clone();
    let bytes = Solution { bits: 0, time: 0, secret: [0; 16] }
        .puzzle()
        .to_packet(probe.header().id)
        .to_vec();
    for _ in 0..100 {
        sim.deliver(Packet { from: SERVER, to: probe.from, bytes: bytes.clone(), ..probe });
        sim.run_for(ms(60));
    }
    assert!(sim.network.capture.iter().filter(|packet| packet.to == DEAD[0]).count() <= 2 * 11);
}

#[test]
fn short_tunnels_go_back_to_udp() {
    let (mut sim, own) = (Sim::pair(), Plan { own_tunnel: true, ..Plan::exchange() });
    sim.network.routes = Routes { udp: false, tcp: true, ..Routes::default() };
    sim.complete(own);
    sim.network.routes.udp = true;
    sim.run_for(seconds(31));
    sim.network.capture.clear();
    sim.complete(own);
    assert!(sim.network.capture.iter().all(|packet| !packet.by_tcp));
}

#[test]
fn client_with_no_route_to_any_old_address_follows_a_new_one() {
    let mut sim = Sim::pair();
    sim.target = Target::new(sim.target.identity, vec![SERVER_V6]).into();
    sim.move_client(true);
    hold_open(&mut sim, seconds(100));
    sim.network.conditions = Conditions::outage();
    sim.move_client(false);
    sim.run_for(seconds(5));
    sim.network.conditions = Conditions::default();
    let (now, found) = (sim.now(), Target::new(sim.target.identity, vec![SERVER]).into());
    sim.client.endpoint_at(now).redirect(&found);
    assert!(sim.run_until(seconds(1), |sim| tunnel(&sim.client).peer == SERVER));
}

#[test]
fn request_that_left_for_an_old_address_reaches_the_new_one() {
    let mut sim = Sim::pair();
    sim.learn_record();
    let old = sim.target.clone();
    sim.move_server();
    let new = std::mem::replace(&mut sim.target, old);
    let flow = sim.start(Plan::exchange());
    sim.target = new;
    expect_clean(&mut sim, flow);
    assert!(sim.flows[flow].latency() < seconds(2));
}
