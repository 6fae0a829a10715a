//! Records that come from a directory, and servers that a client will not deal with.

use crate::*;
use minimalt_proto::wire::record::Record;
use minimalt_proto::{Config, Failure, Target};
use minimalt_sim::{DEAD, SERVER};
use std::sync::Arc;

fn published(sim: &mut Sim) -> Record {
    sim.run_for(ms(1));
    sim.server.record()
}

/// As a daemon does for a name: offers the directory's record, then connects.
fn call(sim: &mut Sim, record: &Record) -> Duration {
    let now = sim.now();
    sim.client.endpoint_at(now).learn_record(&sim.target, record, seconds(500));
    let flow = sim.complete(Plan { own_tunnel: true, ..Plan::exchange() });
    assert_eq!((flow.outcome, flow.deliveries), (Some(Outcome::Clean), 1));
    flow.latency()
}

#[test]
fn record_from_a_directory_spares_the_probe() {
    let mut sim = Sim::pair();
    let record = published(&mut sim);
    assert_eq!(call(&mut sim, &record), RTT);
    assert_eq!(sim.server.endpoint.counters().probes_answered, 0);
}

#[test]
fn dead_addresses_are_passed_over_once_even_if_the_server_has_just_started() {
    for dead in [&DEAD[..1], &DEAD] {
        let mut sim = Sim::pair();
        let addresses = [dead, &[SERVER]].concat();
        sim.target = Arc::new(Target { addresses, ..(*sim.target).clone() });
        let record = published(&mut sim);
        assert!(call(&mut sim, &record) < seconds(dead.len() as u64));
        assert_eq!(call(&mut sim, &record), RTT);

        // The server's own record runs out, but its address is still remembered.
        sim.run_for(seconds(700));
        let record = published(&mut sim);
        assert_eq!(call(&mut sim, &record), RTT);
    }
}

#[test]
fn stale_record_costs_one_probe_and_is_never_taken_again() {
    let mut sim = Sim::pair();
    let stale = published(&mut sim);
    sim.crash_server(ms(10));
    sim.run_for(ms(100));
    assert!(call(&mut sim, &stale) < seconds(1));
    assert_eq!(call(&mut sim, &stale), RTT);
    sim.run_for(seconds(700));
    assert_eq!(call(&mut sim, &stale), 2 * RTT);
    assert_eq!(sim.client.endpoint.counters().connections_resent, 1);
}

#[test]
fn record_of_a_server_that_said_goodbye_is_not_taken_again() {
    let mut sim = Sim::pair();
    let record = published(&mut sim);
    sim.client.endpoint.learn_record(&sim.target, &record, seconds(500));
    sim.complete(Plan::exchange());
    sim.server.endpoint.close_all();
    sim.run_for(RTT);
    sim.crash_server(ms(1));
    assert_eq!(call(&mut sim, &record), 2 * RTT);
}

#[test]
fn server_whose_key_lives_too_long_is_sent_nothing() {
    let lifetime = seconds(525);
    let mut sim = Sim::with(Config { max_key_lifetime: Some(lifetime), ..Config::default() });
    assert_eq!(sim.complete(Plan::exchange()).outcome, Some(Outcome::Clean));

    let limit = seconds(524);
    let mut sim = Sim::with(Config { max_key_lifetime: Some(limit), ..Config::default() });
    let record = published(&mut sim);
    sim.client.endpoint.learn_record(&sim.target, &record, seconds(500));
    let failure = Failure::KeyLivesTooLong { lifetime, limit };
    assert_eq!(sim.complete(Plan::exchange()).outcome, Some(Outcome::Failed(failure)));
    assert_eq!(sim.server.endpoint.counters().tunnels_opened, 0);
    assert!(failure.to_string().contains("525s, and max_key_lifetime allows 524s"));
}

#[test]
fn revoking_a_server_fails_its_connections_and_resends_none() {
    let mut sim = Sim::pair();
    let (server, waiting) = (sim.target.identity, sim.start(Plan::exchange()));
    sim.client.endpoint.close_tunnels_to(|identity| *identity == server);
    assert_eq!(sim.finish(waiting).outcome, Some(Outcome::Failed(Failure::ServerRevoked)));

    let open = hold_open(&mut sim, seconds(100));
    sim.client.endpoint.close_tunnels_to(|identity| *identity != server);
    sim.run_for(RTT);
    assert_eq!(sim.flows[open].outcome, None);

    let unsent = sim.start(Plan::exchange());
    sim.client.endpoint.close_tunnels_to(|identity| *identity == server);
    assert!(matches!(sim.finish(open).outcome, Some(Outcome::Failed(Failure::Reset(_)))));
    assert_eq!(sim.finish(unsent).outcome, Some(Outcome::Failed(Failure::ServerRevoked)));
    assert_eq!(sim.complete(Plan::exchange()).latency(), 2 * RTT, "the record was kept");
    sim.check_nothing_is_left();
}

#[test]
fn probe_that_brings_a_newer_record_leaves_the_first_packets_good() {
    let mut sim = Sim::pair();
    sim.learn_record();
    sim.run_for(seconds(320));
    sim.network.conditions.to_server_blocked = true;
    let flow = sim.start(Plan::exchange());
    let is_probe = |packet: &&minimalt_sim::Packet| {
        minimalt_proto::wire::header::FirstFields::read(&packet.bytes).slot == 2
    };
    sim.network.capture.clear();
    assert!(sim.run_until(seconds(5), |sim| sim.network.capture.iter().any(|p| is_probe(&p))));
    sim.deliver(sim.network.capture.iter().find(is_probe).unwrap().clone());
    sim.run_for(RTT);
    sim.network.conditions.to_server_blocked = false;
    expect_clean(&mut sim, flow);
}

#[test]
fn server_that_was_refused_is_asked_again() {
    let client = Config { max_key_lifetime: Some(seconds(200)), ..Config::default() };
    let mut sim =
        Sim::new(0, client, Config::default(), &minimalt_proto::wire::boxing::Version::ALL);
    assert_ne!(sim.complete(Plan::exchange()).outcome, Some(Outcome::Clean));
    sim.server.config.ephemeral_interval = seconds(100);
    sim.crash_server(ms(1));
    sim.run_for(ms(10));
    assert_eq!(sim.complete(Plan::exchange()).outcome, Some(Outcome::Clean));
}

#[test]
fn record_is_used_no_longer_than_its_signed_dates_allow() {
    let mut sim = Sim::pair();
    sim.run_for(RTT);
    let (record, target) = (sim.server.record(), sim.target.clone());
    sim.client.endpoint.learn_record(&target, &record, seconds(1_000_000));
    sim.run_for(record.lifetime() + seconds(2));
    sim.complete(Plan::exchange());
    let first = minimalt_proto::wire::header::FirstFields::read(&sim.network.capture[0].bytes);
    assert_eq!(first.slot, minimalt_proto::wire::header::LONG_TERM_SLOT, "it sent no probe first");
}
