use super::*;
use minimalt_proto::PostQuantum::{self, Auto, Off, Require};
use minimalt_proto::wire::boxing::Version;
use minimalt_proto::wire::codec::Writer;
use minimalt_proto::wire::frame::{Ack, Frame, KeyShare};
use minimalt_proto::{Config, Failure};
use minimalt_sim::{Observer, Reading, Spy};
use minimalt_sodium::{Secret, xwing};

const SECOND: Duration = seconds(1);

fn with(client: PostQuantum, server: PostQuantum, one_time_ids: bool) -> Sim {
    let [client, server] = [client, server].map(|post_quantum| Config {
        post_quantum,
        one_time_ids,
        ..Config::default()
    });
    Sim::new(0, client, server, &Version::ALL)
}

fn exchanges(sim: &Sim) -> [u64; 2] {
    [&sim.client, &sim.server].map(|host| host.endpoint.counters().post_quantum_exchanges)
}

fn is_mixed(sim: &Sim) -> bool {
    let hosts = [&sim.client, &sim.server];
    hosts.iter().all(|host| host.endpoint.tunnels().any(|tunnel| tunnel.post_quantum))
}

/// A tunnel with a connection that stays open, and someone who watches it from its first packet.
fn observed(mut sim: Sim) -> (Sim, Observer) {
    sim.learn_record();
    sim.start(Plan { linger: 3600 * SECOND, ..Plan::exchange() });
    sim.run_for(Duration::ZERO);
    let observer = Observer::new(&sim);
    (sim, observer)
}

/// The bytes that the observer reads of a new transfer.
fn overheard(sim: &mut Sim, observer: &mut Observer) -> usize {
    observer.read(sim);
    assert_eq!(sim.complete(Plan::sized(3000, 3000)).outcome, Some(Outcome::Clean));
    observer.read(sim).bytes
}

#[test]
fn first_answer_takes_one_round_trip_and_a_short_tunnel_pays_nothing() {
    let mut sim = with(Auto, Auto, false);
    sim.learn_record();
    let latency = sim.complete(Plan { own_tunnel: true, ..Plan::exchange() }).latency();
    sim.run_until_tunnels_expire();
    assert_eq!((latency, exchanges(&sim)), (RTT, [0, 0]));
    assert_eq!(sim.complete(Plan::exchange()).latency(), RTT);
    assert!(sim.run_until(ms(250) + 2 * RTT, is_mixed));
}

#[test]
fn stolen_state_opens_nothing_after_the_next_exchange_and_everything_without_one() {
    for (mode, one_time_ids, is_client) in [Auto, Require, Off]
        .into_iter()
        .flat_map(|mode| (0..4).map(move |bits| (mode, bits & 1 > 0, bits & 2 > 0)))
    {
        let (mut sim, mut observer) = observed(with(mode, mode, one_time_ids));
        sim.network.conditions.loss = 0.1;
        sim.run_for(10 * SECOND);
        observer.read(&sim);
        observer.seize(if is_client { &sim.client } else { &sim.server });
        assert!(overheard(&mut sim, &mut observer) >= 6000, "the observer lacks the present keys");

        let before = exchanges(&sim);
        sim.run_for(sim.client.config.rekey_interval + 10 * SECOND);
        assert_eq!(exchanges(&sim), before.map(|count| count + u64::from(mode != Off)));
        for _ in 0..2 {
            observer.read(&sim);
            sim.complete(Plan::sized(3000, 3000));
            sim.run_for(sim.client.config.rekey_interval);
            let Reading { packets, opened, bytes } = observer.read(&sim);
            let holds = if mode == Off { bytes >= 6000 } else { opened == 0 && packets > 10 };
            assert!(holds, "{mode:?}: {opened} of {packets} packets were opened");
        }
    }
}

#[test]
fn state_stolen_within_an_exchange_lasts_until_the_one_after() {
    let (mut sim, mut observer) = observed(with(Auto, Auto, false));
    sim.run_for(ms(255));
    assert_eq!(exchanges(&sim), [0, 0]);
    observer.seize(&sim.client);
    assert!(sim.run_until(SECOND, is_mixed));
    assert!(overheard(&mut sim, &mut observer) >= 6000, "it had the X-Wing key");
    sim.client.endpoint.rekey_all();
    sim.run_for(2 * SECOND);
    assert_eq!((exchanges(&sim), overheard(&mut sim, &mut observer)), ([2, 2], 0));
}

#[test]
fn quantum_observer_reads_the_first_flight_unless_either_end_requires_the_mix() {
    for (client, server) in [(Auto, Auto), (Require, Auto), (Auto, Require), (Require, Require)] {
        let (mut sim, mut observer) = observed(with(client, server, false));
        sim.run_for(SECOND);
        let early = observer.read(&sim);
        assert!(early.opened > 0 && (early.bytes > 0) == ((client, server) == (Auto, Auto)));
        assert_eq!(overheard(&mut sim, &mut observer), 0);
    }
    for (client, server) in [(Off, Auto), (Auto, Off)] {
        let (mut sim, mut observer) = observed(with(client, server, false));
        sim.run_for(SECOND);
        assert!(overheard(&mut sim, &mut observer) >= 6000 && exchanges(&sim) == [0, 0]);
    }
}

#[test]
fn required_mix_costs_two_round_trips_once() {
    let mut sim = with(Require, Auto, false);
    sim.learn_record();
    let latencies = [(); 2].map(|()| sim.complete(Plan::exchange()).latency());
    assert_eq!(latencies, [3 * RTT, RTT]);
}

#[test]
fn held_tunnel_opens_through_a_puzzle() {
    let mut sim = with(Require, Auto, false);
    sim.learn_record();
    sim.server.puzzle_bits = Some(4);
    assert_eq!(sim.complete(Plan::exchange()).latency(), 4 * RTT);
}

#[test]
fn ends_that_disagree_fail_before_any_tunnel_opens() {
    for (client, server, failure) in
        [(Require, Off, Failure::NeedsPostQuantum), (Off, Require, Failure::ServerNeedsPostQuantum)]
    {
        let mut sim = with(client, server, false);
        assert_eq!(sim.complete(Plan::exchange()).outcome, Some(Outcome::Failed(failure)));
        assert_eq!(sim.server.endpoint.counters().tunnels_opened, 0);
    }
}

#[test]
fn server_that_restarts_without_the_mix_gets_no_request_of_a_client_that_requires_it() {
    let mut sim = with(Require, Auto, false);
    sim.complete(Plan::exchange());
    sim.server.config.post_quantum = Off;
    sim.crash_server(SECOND);
    sim.run_for(2 * SECOND);
    let flow = sim.complete(Plan::exchange());
    assert_eq!(
        (flow.outcome, flow.deliveries),
        (Some(Outcome::Failed(Failure::NeedsPostQuantum)), 0)
    );
}

#[test]
fn rekeys_that_never_stop_neither_starve_the_exchange_nor_multiply_it() {
    let (mut sim, _) = observed(with(Auto, Auto, false));
    for _ in 0..200 {
        sim.server.endpoint.rekey_all();
        sim.run_for(SECOND / 20);
    }
    assert!(sim.client.endpoint.counters().rekeys > 50);
    assert!((5..=11).contains(&exchanges(&sim)[1]), "{:?}", exchanges(&sim));
}

#[test]
fn tunnel_without_connections_puts_later_exchanges_off() {
    let mut sim = Sim::with(Config { idle_timeout: 3600 * SECOND, ..Config::default() });
    sim.complete(Plan::exchange());
    sim.run_for(600 * SECOND);
    assert_eq!(exchanges(&sim), [1, 1]);
    sim.complete(Plan::exchange());
    sim.run_for(SECOND);
    assert_eq!(exchanges(&sim), [2, 2]);
}

#[test]
fn crowd_of_tunnels_is_spread_out_and_all_get_their_mix() {
    let mut sim = with(Auto, Auto, false);
    sim.learn_record();
    let plan = Plan { own_tunnel: true, linger: 60 * SECOND, ..Plan::exchange() };
    (0..100).for_each(|_| _ = sim.start(plan));
    sim.run_for(ms(280));
    assert!((1..60).contains(&exchanges(&sim)[1]), "{:?}", exchanges(&sim));
    sim.run_for(7 * SECOND);
    assert!(sim.server.endpoint.tunnels().all(|tunnel| tunnel.post_quantum));
}

/// A client that never proves its address, and whose keys the spy has.
fn unproved(server: PostQuantum) -> (Sim, Spy) {
    let mut sim = with(Off, server, false);
    sim.learn_record();
    sim.network.conditions.to_client_blocked = true;
    sim.start(Plan { linger: 60 * SECOND, ..Plan::exchange() });
    sim.run_for(RTT);
    let spy = Spy::new(&sim);
    (sim, spy)
}

fn send_key(sim: &mut Sim, spy: &mut Spy, exchange: u64, key: &[u8]) {
    for (is_second_half, bytes) in [false, true].into_iter().zip(key.chunks(key.len() / 2)) {
        sim.deliver(
            spy.packet(true, &[Frame::KeyShare(KeyShare { exchange, is_second_half, bytes })]),
        );
    }
}

#[test]
fn server_does_no_exchange_for_an_address_that_is_not_proved() {
    let (mut sim, mut spy) = unproved(Auto);
    send_key(&mut sim, &mut spy, 1, &xwing::public_key(&Secret::random()));
    sim.run_for(60 * SECOND);
    assert_eq!((exchanges(&sim), sim.server.endpoint.counters().protocol_violations), ([0, 0], 0));
}

#[test]
fn shares_that_are_out_of_turn_short_or_not_offered_end_the_tunnel() {
    let key = xwing::public_key(&Secret::random());
    for (server, exchange, key) in [(Auto, 2, &key[..]), (Auto, 1, &key[2..]), (Off, 1, &key[..])] {
        let (mut sim, mut spy) = unproved(server);
        send_key(&mut sim, &mut spy, exchange, key);
        let server = &sim.server.endpoint;
        assert_eq!((server.tunnel_count(), server.counters().protocol_violations), (0, 1));
    }
}

#[test]
fn key_that_is_not_valid_ends_the_tunnel() {
    let (mut sim, _) = observed(with(Off, Auto, false));
    sim.run_for(5 * RTT);
    let mut spy = Spy::new(&sim);
    send_key(&mut sim, &mut spy, 1, &[0; xwing::PUBLIC_KEY_LEN]);
    assert_eq!((sim.server.endpoint.tunnel_count(), exchanges(&sim)), (0, [0, 0]));
}

#[test]
fn bad_ciphertext_fails_a_held_request_and_opens_no_second_tunnel() {
    let mut sim = with(Auto, Require, false);
    sim.learn_record();
    let flow = sim.start(Plan::exchange());
    sim.run_for(RTT + ms(1));
    let mut spy = Spy::new(&sim);
    for is_second_half in [false, true] {
        let share =
            KeyShare { exchange: 1, is_second_half, bytes: &[0; xwing::CIPHERTEXT_LEN / 2] };
        sim.deliver(spy.packet(false, &[Frame::KeyShare(share)]));
    }
    assert_eq!(sim.finish(flow).outcome, Some(Outcome::Failed(Failure::ServerBrokeProtocol)));
    assert_eq!(sim.server.endpoint.counters().tunnels_opened, 2);
}

#[test]
fn servers_rekey_brings_a_new_exchange_whenever_it_comes() {
    for delay in (260..320).step_by(5) {
        let (mut sim, _) = observed(with(Auto, Auto, false));
        sim.run_for(ms(delay));
        sim.server.endpoint.rekey_all();
        sim.run_for(3 * SECOND);
        assert_eq!(exchanges(&sim), [2, 2], "after {delay} ms");
    }
}

#[test]
fn request_that_waits_for_a_ciphertext_soon_finds_that_the_server_has_restarted() {
    let mut sim = with(Require, Auto, false);
    sim.learn_record();
    let flow = sim.start(Plan::exchange());
    sim.run_for(RTT + ms(1));
    // The key is acknowledged and the ciphertext lost, so the client has nothing to send again.
    sim.network.conditions.to_client_blocked = true;
    sim.run_for(RTT);
    let mut frames = [0; 100];
    let sent = sim.network.capture.iter().filter(|packet| packet.is_to_server()).count() as u64;
    Ack::write(&mut Writer::new(&mut frames), Duration::ZERO, std::iter::once(0..sent));
    sim.deliver(Spy::new(&sim).seal(false, &frames));
    sim.crash_server(ms(1));
    sim.network.conditions = Default::default();
    assert!(sim.finish(flow).latency() < 3 * SECOND);
}
