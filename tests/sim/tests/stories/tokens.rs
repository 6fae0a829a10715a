//! One-time IDs. The simulator checks throughout that no token is used twice.

use crate::*;
use minimalt_proto::wire::boxing::Version;
use minimalt_proto::wire::frame::Frame;
use minimalt_proto::wire::header::Kind;
use minimalt_proto::wire::prefix::GRANT_LEN;
use minimalt_proto::{Config, Failure};
use minimalt_sim::{Conditions, Packet, Spy, VICTIM};

fn on() -> Config {
    Config { one_time_ids: true, ..Config::default() }
}

/// The packets from here on in the capture that show an ID.
fn shown(sim: &Sim, from: usize) -> Vec<&Packet> {
    sim.network.capture[from..].iter().filter(|packet| packet.token().is_none()).collect()
}

fn recoveries(sim: &Sim) -> [u64; 2] {
    [&sim.client, &sim.server].map(|host| host.endpoint.counters().token_recoveries)
}

#[test]
fn only_the_first_packet_shows_an_id_and_the_answer_still_takes_one_round_trip() {
    for pad_packets in [false, true] {
        let mut sim = Sim::with(Config { pad_packets, ..on() });
        sim.learn_record();
        assert_eq!(sim.complete(Plan { with_user: true, ..Plan::sized(850, 850) }).latency(), RTT);
        sim.complete(Plan::sized(300_000, 300_000));
        sim.check_nothing_is_left();
        assert_eq!(shown(&sim, 0), [&sim.network.capture[0]]);
    }
}

#[test]
fn no_id_shows_through_loss_rekeys_idleness_and_new_token_keys() {
    let mut sim = Sim::with(Config { rekey_interval: seconds(2), pad_packets: true, ..on() });
    let held = hold_open(&mut sim, seconds(600));
    let set_up = sim.network.capture.len();
    sim.network.conditions = Conditions { loss: 0.05, jitter: ms(3), ..Conditions::default() };
    for _ in 0..10 {
        let flow = sim.start(Plan::sized(200_000, 200_000));
        expect_clean(&mut sim, flow);
    }
    sim.network.conditions = Conditions::default();
    expect_clean(&mut sim, held);
    assert!(tunnel(&sim.server).generation > 200);
    assert_eq!(shown(&sim, set_up).len(), 0);
    assert!(sim.network.capture[set_up..].iter().all(|packet| packet.bytes.len() == 1200));
}

#[test]
fn idle_tunnel_renews_its_tokens_before_their_key_goes() {
    let quiet = Config { keepalive_interval: seconds(3000), rekey_interval: seconds(3000), ..on() };
    let mut sim = Sim::with(Config { ephemeral_interval: seconds(3000), ..quiet });
    hold_open(&mut sim, seconds(2000));
    let set_up = sim.network.capture.len();
    sim.run_for(seconds(1000));
    assert_eq!(sim.complete(Plan::exchange()).latency(), RTT);
    assert_eq!(shown(&sim, set_up).len(), 0);
}

#[test]
fn pool_grows_with_the_path_and_gives_its_memory_back() {
    for plan in [Plan::sized(28, 30 << 20), Plan::sized(30 << 20, 58)] {
        let [ordinary, by_token] = [Config::default(), on()].map(|config| {
            let mut sim = Sim::with(config);
            sim.network.conditions =
                Conditions { delay: ms(25), rate: Some(500_000_000), ..Conditions::default() };
            let latency = sim.complete(Plan { answers_after_end: true, ..plan }).latency();
            hold_open(&mut sim, seconds(200));
            sim.run_for(seconds(100));
            assert_eq!(recoveries(&sim), [0, 0]);
            assert_eq!(
                [&sim.client, &sim.server].map(|host| host.endpoint.memory().1),
                [1 << 16; 2]
            );
            latency
        });
        println!("{ordinary:?} with IDs, {by_token:?} with tokens");
        assert!(by_token.mul_f32(0.9) < ordinary);
    }
}

#[test]
fn empty_pool_with_its_refills_lost_recovers_and_leaves_the_id_it_showed() {
    for (to_server_blocked, to_client_blocked) in [(true, true), (true, false), (false, true)] {
        for plan in [Plan::sized(28, 3 << 20), Plan::sized(3 << 20, 58)] {
            let mut sim = Sim::with(Config { rekey_interval: seconds(300), ..on() });
            let flow = sim.start(plan);
            sim.run_for(ms(150));
            sim.network.conditions =
                Conditions { to_server_blocked, to_client_blocked, ..Conditions::default() };
            assert!(sim.run_until(seconds(100), |sim| recoveries(sim).iter().any(|n| *n > 3)));
            sim.network.conditions = Conditions::default();
            let mended = sim.now();
            expect_clean(&mut sim, flow);
            assert!(sim.now() - mended < seconds(10));
            sim.run_for(seconds(1));
            let current = tunnel(&sim.client).id;
            let mut headers = shown(&sim, 0).into_iter().map(Packet::header);
            assert!(headers.all(|header| header.kind == Kind::First || Some(header.id) != current));
            let recovered = sim.network.capture.len();
            assert_eq!(sim.complete(Plan::exchange()).latency(), RTT);
            assert_eq!(shown(&sim, recovered).len(), 0);
            sim.check_nothing_is_left();
        }
    }
}

#[test]
fn tunnel_recovers_when_the_tokens_that_either_end_holds_are_worthless() {
    for at_server in [false, true] {
        let mut sim = Sim::with(on());
        let flow = sim.start(Plan::sized(2 << 20, 2 << 20));
        sim.run_for(ms(150));
        if at_server { &mut sim.server } else { &mut sim.client }.lose_token_keys();
        let lost = sim.now();
        expect_clean(&mut sim, flow);
        assert!(sim.now() - lost < seconds(5), "{:?}", sim.now() - lost);
    }
}

#[test]
fn connection_outlives_a_sleep_longer_than_any_token() {
    for sleep in [seconds(70), seconds(300), seconds(1800)] {
        let mut sim = Sim::with(on());
        let held = hold_open(&mut sim, sleep + seconds(10));
        sim.run_for(seconds(1));
        sim.client.asleep_until = sim.now() + sleep;
        sim.run_for(sleep);
        assert!(sim.complete(Plan::exchange()).latency() < seconds(1));
        expect_clean(&mut sim, held);
    }
}

#[test]
fn move_looks_like_a_new_tunnel_and_costs_no_round_trip() {
    let mut sim = Sim::with(on());
    hold_open(&mut sim, seconds(100));
    sim.run_for(seconds(2));
    let before = sim.network.capture.len();
    sim.move_client(true);
    assert_eq!(sim.complete(Plan::exchange()).latency(), RTT);
    sim.run_for(seconds(2));
    let first = &sim.network.capture[before];
    assert_eq!(shown(&sim, before), [first]);
    assert_eq!((first.header().kind, first.header().nonce), (Kind::First, 0));
}

#[test]
fn rebinding_shows_no_id() {
    let mut sim = Sim::with(on());
    let flow = sim.start(Plan::sized(3 << 20, 58));
    sim.run_for(ms(150));
    let before = sim.network.capture.len();
    sim.rebind_nat();
    expect_clean(&mut sim, flow);
    assert_eq!((sim.server.endpoint.counters().moves, shown(&sim, before).len()), (1, 0));
}

#[test]
fn stolen_token_on_garbage_from_elsewhere_does_not_stop_the_real_packet() {
    let mut sim = Sim::with(on());
    hold_open(&mut sim, seconds(100));
    let flow = sim.start(Plan::exchange());
    sim.run_for(ms(1));
    let mut forged = Packet { from: VICTIM, ..sim.network.capture.last().unwrap().clone() };
    forged.bytes[40] ^= 1;
    sim.deliver(forged);
    assert_eq!(sim.server.endpoint.counters().dropped_forged, 1);
    assert_eq!(sim.finish(flow).latency(), RTT);
}

#[test]
fn peer_that_grants_and_wants_without_end_gets_one_window_and_grows_nothing() {
    let mut sim = Sim::with(on());
    hold_open(&mut sim, seconds(100));
    sim.network.conditions = Conditions::outage();
    let (mut spy, memory) = (Spy::new(&sim), sim.server.endpoint.memory());
    let before = sim.network.capture.len();
    for round in 1..2000u64 {
        let tokens: Vec<_> = (0..80)
            .map(|index| (u128::MAX - u128::from(80 * round + index)).to_be_bytes())
            .collect();
        let want = Frame::WantTokens { up_to: 1 << 60, urgent: true };
        sim.deliver(
            spy.packet(true, &[Frame::Tokens { first: round << 10, tokens: &tokens }, want]),
        );
    }
    assert!((5..32).contains(&(sim.network.capture.len() - before)));
    // The pool grows only with the tokens that it has used.
    assert!(sim.server.endpoint.memory().1 <= memory.1 + 128 * GRANT_LEN as u64);
}

#[test]
fn one_end_alone_changes_nothing_unless_it_is_a_client_that_requires_the_mode() {
    let (off, required) =
        (Config::default(), Config { require_one_time_ids: true, ..Config::default() });
    for (client, server) in [(on(), off.clone()), (off.clone(), on())] {
        let mut sim = Sim::new(0, client, server, &Version::ALL);
        assert_eq!(sim.complete(Plan::exchange()).outcome, Some(Outcome::Clean));
        assert_eq!(shown(&sim, 0).len(), sim.network.capture.len());
    }
    let mut sim = Sim::new(0, required.clone(), on(), &Version::ALL);
    assert_eq!(sim.complete(Plan::exchange()).outcome, Some(Outcome::Clean));
    sim.run_for(ms(1));
    assert!(sim.client.endpoint.counters().tokens_used > 0);

    let mut sim = Sim::new(0, required, off, &Version::ALL);
    let outcome = sim.complete(Plan::exchange()).outcome;
    assert_eq!(outcome, Some(Outcome::Failed(Failure::NeedsOneTimeIds)));
    assert_eq!(sim.network.capture.len(), 2, "the probe and its answer");
}

#[test]
fn token_that_is_granted_twice_is_never_a_nonce_twice() {
    let mut sim = Sim::with(on());
    hold_open(&mut sim, seconds(100));
    sim.network.conditions = Conditions::outage();
    let (mut spy, before) = (Spy::new(&sim), sim.server.endpoint.counters().tokens_used);
    for round in 1..300u64 {
        let tokens = [[0xff; 16], (u128::MAX - u128::from(round)).to_be_bytes()];
        let grant = Frame::Tokens { first: round << 10, tokens: &tokens };
        sim.deliver(spy.packet(true, &[grant, Frame::Ping]));
        sim.run_for(ms(6));
    }
    assert!(sim.server.endpoint.counters().tokens_used > before + 200);
}

#[test]
fn tunnel_with_no_memory_to_remember_tokens_rekeys_instead() {
    let mut sim = Sim::with(Config { max_memory: 128 * 1024, ..on() });
    assert_eq!(sim.complete(Plan::sized(3 << 20, 3 << 20)).outcome, Some(Outcome::Clean));
    assert!(sim.client.endpoint.counters().rekeys > 5);
    assert_eq!(recoveries(&sim), [0, 0]);
}
