use crate::*;
use minimalt_proto::wire::boxing::Version;
use minimalt_proto::{Config, Failure, Identity};
use minimalt_sim::{Conditions, Packet, VICTIM};

#[test]
fn request_takes_one_round_trip_with_the_record_and_two_without() {
    let mut sim = Sim::pair();
    let plan = Plan { own_tunnel: true, with_user: true, ..Plan::sized(900, 900) };
    assert_eq!(sim.complete(plan).latency(), 2 * RTT);
    let user = Identity::of(&sim.user);
    let flow = sim.complete(plan);
    assert_eq!((flow.latency(), flow.caller), (RTT, Some(user)));
}

#[test]
fn address_validation_waits_to_share_a_packet_only_while_the_server_has_credit() {
    for (response, waits) in [(58, true), (5000, false)] {
        let mut sim = Sim::pair();
        sim.learn_record();
        sim.start(Plan { linger: seconds(1), ..Plan::sized(28, response) });
        sim.run_for(RTT + RTT / 2 + Duration::from_micros(100));
        assert_eq!(tunnel(&sim.server).validated, !waits);
        sim.run_for(ms(1));
        assert!(tunnel(&sim.server).validated);
    }
}

#[test]
fn pushed_records_spare_a_client_every_later_probe() {
    let mut sim = Sim::with(Config { ephemeral_interval: seconds(60), ..Config::default() });
    hold_open(&mut sim, seconds(1000));
    for _ in 0..10 {
        sim.run_for(seconds(61));
        assert_eq!(sim.complete(Plan { own_tunnel: true, ..Plan::exchange() }).latency(), RTT);
    }
    assert_eq!(sim.server.endpoint.counters().probes_answered, 1);
}

#[test]
fn wrong_dates_break_nothing() {
    for wall in [Duration::ZERO, seconds(u32::MAX.into())] {
        let mut sim = Sim::pair();
        sim.server.wall = wall;
        sim.learn_record();
        assert_eq!(sim.complete(Plan::exchange()).latency(), RTT);
    }
}

#[test]
fn client_falls_back_to_the_version_that_the_server_accepts() {
    let client = Config { preferred_version: Version::Aegis, ..Config::default() };
    let mut sim = Sim::new(0, client, Config::default(), &[Version::Salsa]);
    sim.complete(Plan::exchange());
    assert_eq!(tunnel(&sim.server).version, Version::Salsa);
}

#[test]
fn replayed_first_packet_reaches_no_service() {
    let mut sim = Sim::pair();
    sim.learn_record();
    let flow = sim.start(Plan::exchange());
    sim.run_until_tunnels_expire();
    sim.deliver(sim.network.capture[0].clone());
    assert_eq!((sim.flows[flow].deliveries, sim.server.endpoint.counters().dropped_replay), (1, 1));
}

#[test]
fn any_opening_packet_can_open_the_tunnel() {
    let mut sim = Sim::pair();
    sim.learn_record();
    sim.network.conditions = Conditions::outage();
    let flow = sim.start(Plan::sized(5000, 10));
    sim.run_for(ms(1));
    sim.deliver(sim.network.capture[3].clone());
    assert_eq!(sim.server.endpoint.tunnel_count(), 1);
    sim.network.conditions = Conditions::default();
    expect_clean(&mut sim, flow);
}

#[test]
fn forged_first_packet_leaves_nothing_behind() {
    let mut sim = Sim::pair();
    sim.learn_record();
    sim.network.conditions = Conditions::outage();
    sim.start(Plan::exchange());
    sim.run_for(ms(1));
    let first = sim.network.capture[0].clone();
    let mut forged = first.clone();
    forged.bytes[500] ^= 1;
    sim.deliver(forged);
    assert_eq!((sim.server.endpoint.tunnel_count(), sim.server.claimed_ids()), (0, 0));
    sim.deliver(first);
    assert_eq!(sim.server.endpoint.tunnel_count(), 1);
}

#[test]
fn copy_that_wins_the_race_from_another_address_does_not_steal_the_tunnel() {
    let mut sim = Sim::pair();
    sim.learn_record();
    let flow = sim.start(Plan::sized(28, 100_000));
    sim.run_for(ms(1));
    sim.deliver(Packet { from: VICTIM, ..sim.network.capture[0].clone() });
    expect_clean(&mut sim, flow);
}

#[test]
fn full_server_refuses_safely_and_evicts_nothing() {
    for server in [
        Config { max_tunnels: 1, ..Config::default() },
        Config { max_replay_entries: 1, ..Config::default() },
    ] {
        let mut sim = Sim::new(0, Config::default(), server, &Version::ALL);
        let first = hold_open(&mut sim, seconds(5));
        let second = sim.complete(Plan { own_tunnel: true, ..Plan::exchange() });
        assert_eq!(
            (second.outcome, second.deliveries),
            (Some(Outcome::Failed(Failure::ServerFull)), 0)
        );
        expect_clean(&mut sim, first);
    }
}

#[test]
fn puzzle_costs_one_round_trip_and_one_too_hard_is_named() {
    let mut sim = Sim::with(Config { max_puzzle_bits: 12, ..Config::default() });
    sim.learn_record();
    let plan = Plan { own_tunnel: true, ..Plan::exchange() };
    sim.server.puzzle_bits = Some(12);
    assert_eq!(sim.complete(plan).latency(), 2 * RTT);
    sim.server.puzzle_bits = Some(13);
    assert_eq!(
        sim.complete(plan).outcome,
        Some(Outcome::Failed(Failure::PuzzleTooHard { bits: 13, sent: true }))
    );
}

#[test]
fn idle_tunnel_of_a_vanished_client_is_collected_and_that_of_a_present_one_kept() {
    let patient = Config { idle_timeout: seconds(1000), ..Config::default() };
    let mut sim = Sim::new(0, patient, Config::default(), &Version::ALL);
    sim.complete(Plan::exchange());
    sim.run_for(seconds(400));
    assert_eq!(sim.server.endpoint.tunnel_count(), 1);
    assert!(sim.server.endpoint.counters().tolls_posed > 0);
    sim.network.conditions = Conditions::outage();
    sim.run_for(seconds(100));
    assert_eq!((sim.server.endpoint.tunnel_count(), sim.server.claimed_ids()), (0, 0));
}

#[test]
fn lookups_of_servers_that_never_answer_are_evicted_for_a_new_one() {
    let mut sim = Sim::pair();
    let real = sim.target.clone();
    for port in 0..minimalt_proto::limits::MAX_LOOKUPS as u16 {
        let addresses = vec![minimalt_sim::DEAD[0], (minimalt_sim::DEAD[1].ip(), port).into()];
        sim.target = minimalt_proto::Target::new(real.identity, addresses).into();
        sim.start(Plan::exchange());
    }
    sim.target = real;
    assert_eq!(sim.complete(Plan::exchange()).outcome, Some(Outcome::Clean));
}

#[test]
fn idle_tunnels_of_a_full_client_are_evicted_for_a_new_one() {
    let client = Config { max_tunnels: 64, ..Config::default() };
    let mut sim = Sim::new(0, client, Config::default(), &Version::ALL);
    for port in 0..200 {
        let addresses = vec![minimalt_sim::SERVER, (minimalt_sim::DEAD[1].ip(), port).into()];
        sim.target = minimalt_proto::Target::new(sim.target.identity, addresses).into();
        assert_eq!(sim.complete(Plan::exchange()).outcome, Some(Outcome::Clean));
        sim.run_for(ms(200));
    }
}

/// Opens a tunnel that stays busy, and lets the last count of who holds what expire.
fn hold_a_tunnel(sim: &mut Sim) {
    sim.start(Plan { own_tunnel: true, linger: seconds(100), ..Plan::exchange() });
    sim.run_for(seconds(1));
}

#[test]
fn source_that_fills_a_small_server_does_not_lock_others_out() {
    let server = Config { max_tunnels: 8, ..Config::default() };
    let mut sim = Sim::new(0, Config::default(), server, &Version::ALL);
    (0..8).for_each(|_| hold_a_tunnel(&mut sim));
    // The client comes back as another host, and the server still has the first one's tunnels.
    sim.client.restart(sim.now());
    sim.run_for(RTT);
    sim.move_client(false);
    assert_eq!(sim.complete(Plan::exchange()).outcome, Some(Outcome::Clean));
    sim.run_for(RTT);
    assert_eq!(sim.server.endpoint.counters().tunnels_evicted, 1);
}

#[test]
fn small_client_reports_a_shortage_while_it_has_a_tunnel_left_for_another_caller() {
    let client = Config { max_tunnels: 8, ..Config::default() };
    let mut sim = Sim::new(0, client, Config::default(), &Version::ALL);
    // A daemon refuses the caller that holds most once there is a shortage.
    for _ in 0..8 {
        if sim.client.endpoint.shortage().is_none() {
            hold_a_tunnel(&mut sim);
        }
    }
    assert_eq!(sim.client.endpoint.shortage(), Some(Failure::LocalLimit("tunnels")));
    assert_eq!(sim.complete(Plan::exchange()).outcome, Some(Outcome::Clean));
}
