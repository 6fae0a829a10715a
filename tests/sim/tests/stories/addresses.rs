//! One-time addresses.

use minimalt_proto::wire::boxing::Version;
use minimalt_proto::wire::frame::Frame;
use minimalt_proto::wire::header::Kind;
use minimalt_proto::wire::prefix::{GRANT_LEN, Prefix};
use minimalt_proto::{Config, Failure, Placement, PostQuantum, Target};
use minimalt_sim::{Conditions, Outcome, Packet, Plan, SERVER, Sim, Spy};
use std::collections::HashSet;
use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);

fn sites(has_router: [bool; 2]) -> Sim {
    let [client, server] = has_router.map(|has| Config {
        placement: if has { Placement::BehindRouter } else { Placement::Direct },
        one_time_ids: true,
        ..Config::default()
    });
    let mut sim = Sim::new(0, client, server, &Version::ALL);
    sim.build_sites(48);
    sim
}

/// Opens the tunnel, and forgets the packets of its set-up.
fn set_up(sim: &mut Sim) {
    sim.complete(Plan::exchange());
    sim.run_for(SECOND);
    sim.network.capture.clear();
}

#[track_caller]
fn check_no_address_twice(sim: &Sim) {
    let mut seen = HashSet::new();
    for address in sim.network.capture.iter().flat_map(|packet| packet.outside.unwrap()) {
        assert!(seen.insert(address.ip()), "{address} is there twice");
    }
}

#[test]
fn first_answer_still_takes_one_round_trip() {
    for has_router in [[true, true], [true, false], [false, true]] {
        let mut sim = sites(has_router);
        sim.learn_record();
        let flow = sim.start(Plan::sized(28, 600));
        sim.run_for(Duration::from_millis(25));
        assert!(sim.flows[flow].answered.is_some(), "{has_router:?}");
    }
}

#[test]
fn no_address_is_used_twice_through_bursts_loss_rekeys_and_an_hour_of_idleness() {
    let mut sim = sites([true; 2]);
    set_up(&mut sim);
    let pause = (1 << 20, 3600 * SECOND);
    let idle = sim.start(Plan { pause, ..Plan::sized(2 << 20, 2 << 20) });
    sim.network.conditions =
        Conditions { loss: 0.02, rate: Some(100_000_000), ..Conditions::default() };
    assert_eq!(sim.complete(Plan::sized(8 << 20, 8 << 20)).outcome, Some(Outcome::Clean));
    assert_eq!(sim.finish(idle).outcome, Some(Outcome::Clean));
    assert!(sim.server.endpoint.counters().rekeys > 30);
    check_no_address_twice(&sim);
}

#[test]
fn transfer_goes_on_soon_after_either_router_restarts_or_both() {
    for restarts in [[true, false], [false, true], [true, true]] {
        for plan in [Plan::sized(4 << 20, 10), Plan::sized(10, 4 << 20)] {
            let mut sim = sites([true; 2]);
            sim.network.conditions.rate = Some(50_000_000);
            let flow = sim.start(plan);
            sim.run_for(SECOND / 2);
            let now = sim.now();
            let hosts = [&mut sim.client, &mut sim.server].into_iter().zip(restarts);
            hosts.filter(|(_, does)| *does).for_each(|(host, _)| host.restart_router(now));
            sim.run_for(4 * SECOND);
            assert_eq!(sim.flows[flow].outcome, Some(Outcome::Clean), "{restarts:?} {plan:?}");
        }
    }
}

#[test]
fn host_without_addresses_delays_its_peer_and_does_not_spin() {
    let mut sim = sites([true; 2]);
    set_up(&mut sim);
    sim.server.with_router(|router| router.is_dry = true);
    let flow = sim.start(Plan::sized(1 << 20, 10));
    sim.run_for(10 * SECOND);
    assert!(
        sim.flows[flow].outcome.is_none() && sim.network.capture.len() < 1000,
        "{}",
        sim.network.capture.len()
    );
    sim.server.with_router(|router| router.is_dry = false);
    sim.run_for(3 * SECOND);
    assert_eq!(sim.flows[flow].outcome, Some(Outcome::Clean));
}

#[test]
fn peer_cannot_aim_packets_outside_the_prefix_that_it_has_proved() {
    let mut sim = Sim::with(Config {
        one_time_ids: true,
        post_quantum: PostQuantum::Off,
        ..Config::default()
    });
    sim.build_sites(64);
    let flow = sim.start(Plan { pause: (5, SECOND), ..Plan::sized(10, 20_000) });
    sim.run_for(SECOND / 5);
    let grants = Vec::from_iter((0..40).map(|index| [0xc0 + index; GRANT_LEN]));
    let prefix = Prefix::new("2001:db8:bad::".parse().unwrap(), 48).unwrap();
    let lie = Spy::new(&sim)
        .packet(true, &[Frame::SiteTokens { first: 1 << 20, prefix, grants: &grants }]);
    sim.network.capture.clear();
    sim.deliver(lie);
    sim.run_until(2 * SECOND, |sim| sim.flows[flow].outcome.is_some());
    let from_server = || sim.network.capture.iter().filter(|packet| !packet.is_to_server());
    assert!(from_server().any(|packet| packet.token().is_some_and(|it| it.0 == [0xc0; 16])));
    assert!(from_server().all(|packet| packet.to == sim.client.address));
}

#[test]
fn server_that_runs_out_of_addresses_shows_none_again_and_goes_on_at_the_next_keepalive() {
    let mut sim = sites([true; 2]);
    set_up(&mut sim);
    sim.client.with_router(|router| router.is_dry = true);
    let flow = sim.start(Plan::sized(10, 1 << 20));
    sim.run_for(10 * SECOND);
    let shows_id = |packet: &&Packet| !packet.is_to_server() && packet.token().is_none();
    assert!(sim.network.capture.iter().filter(shows_id).all(|it| it.header().kind == Kind::Answer));
    sim.client.with_router(|router| router.is_dry = false);
    sim.run_for(21 * SECOND);
    assert_eq!(sim.flows[flow].outcome, Some(Outcome::Clean));
}

#[test]
fn hidden_client_never_falls_back_to_ipv4_for_a_server_with_global_ipv6() {
    let mut sim = sites([true, false]);
    sim.client.add_address([10, 1, 0, 0].into());
    let dead = "[2001:db8::1]:7400".parse().unwrap();
    sim.target = Target::new(sim.target.identity, vec![SERVER, dead]).into();
    sim.client.with_router(|router| router.is_down = true);
    assert_eq!(sim.complete(Plan::exchange()).outcome, Some(Outcome::Failed(Failure::Timeout)));
    assert_eq!(sim.network.capture, []);
}
