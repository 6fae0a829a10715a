use crate::*;
use minimalt_proto::Config;
use minimalt_proto::wire::boxing::Version;
use minimalt_proto::wire::header::{FirstFields, Kind, KnockKey, TunnelId};
use minimalt_sim::Conditions;

fn rekeys(sim: &Sim) -> u64 {
    sim.server.endpoint.counters().rekeys
}

#[test]
fn either_side_can_time_the_rekeys() {
    let often = Config { rekey_interval: seconds(1), ..classical() };
    for (client, server) in [(often.clone(), Config::default()), (Config::default(), often)] {
        let mut sim = Sim::new(0, client, server, &Version::ALL);
        let flow = hold_open(&mut sim, ms(10_500));
        expect_clean(&mut sim, flow);
        assert_eq!(rekeys(&sim), 10);
        assert_eq!(sim.server.endpoint.counters().handshakes, 2, "a rekey needs no key agreement");
    }
}

#[test]
fn rekey_looks_like_a_first_packet() {
    let mut sim = Sim::pair();
    sim.learn_record();
    sim.start(Plan::sized(1 << 20, 1 << 20));
    sim.run_for(ms(300));
    let (first, before) = (sim.network.capture[0].clone(), sim.network.capture.len());
    sim.client.endpoint.rekey_all();
    sim.run_for(ms(300));
    let rekey = sim.network.capture[before..]
        .iter()
        .find(|packet| packet.header().kind == Kind::First)
        .unwrap();
    let fields = FirstFields::read(&rekey.bytes);
    assert_eq!(
        (rekey.bytes.len(), &rekey.bytes[8..16], &rekey.bytes[32..40]),
        (1200, &first.bytes[8..16], &first.bytes[32..40])
    );
    assert_eq!(rekey.header().id, TunnelId::of(&fields.key));
    assert!(KnockKey::of(&sim.target.identity).admits(&rekey.bytes) && fields.key.0[31] < 0x80);
}

#[test]
fn rekey_survives_the_loss_of_everything_in_either_direction() {
    for (to_server_blocked, to_client_blocked) in [(true, false), (false, true)] {
        let mut sim = Sim::pair();
        let flow = hold_open(&mut sim, seconds(100));
        sim.run_for(seconds(1));
        sim.network.conditions =
            Conditions { to_server_blocked, to_client_blocked, ..Conditions::default() };
        sim.client.endpoint.rekey_all();
        sim.run_for(seconds(60));
        sim.network.conditions = Conditions::default();
        expect_clean(&mut sim, flow);
    }
}

#[test]
fn late_packets_under_the_old_key_cause_no_second_rekey() {
    let mut sim = Sim::with(classical());
    hold_open(&mut sim, seconds(100));
    sim.run_for(seconds(1));
    sim.server.endpoint.rekey_all();
    sim.run_for(seconds(1));
    for packet in sim.network.capture.clone() {
        sim.deliver(packet);
    }
    sim.run_for(seconds(5));
    assert_eq!(rekeys(&sim), 1);
}

#[test]
fn keys_are_erased_in_an_outage_and_the_connection_outlives_them() {
    let mut sim = Sim::pair();
    let flow = hold_open(&mut sim, seconds(2000));
    sim.network.conditions = Conditions::outage();
    sim.run_for(sim.client.config.erasure_window());
    assert_eq!((tunnel(&sim.client).id, tunnel(&sim.server).id), (None, None));
    sim.run_for(seconds(1000));
    sim.network.conditions = Conditions::default();
    expect_clean(&mut sim, flow);
}

#[test]
fn connection_outlives_half_an_hour_of_suspend_and_a_new_address() {
    let mut sim = Sim::pair();
    let flow = hold_open(&mut sim, seconds(1900));
    sim.run_for(seconds(1));
    sim.client.asleep_until = sim.now() + seconds(1800);
    sim.run_for(seconds(1800));
    sim.move_client(false);
    assert!(sim.complete(Plan::exchange()).latency() <= 3 * RTT);
    expect_clean(&mut sim, flow);
}

#[test]
fn move_costs_no_round_trip_even_twice_before_the_server_hears() {
    let mut sim = Sim::pair();
    hold_open(&mut sim, seconds(100));
    sim.run_for(seconds(1));
    sim.network.conditions = Conditions::outage();
    sim.move_client(false);
    sim.run_for(ms(10));
    sim.network.conditions = Conditions::default();
    sim.move_client(true);
    assert_eq!(sim.complete(Plan::exchange()).latency(), RTT);
    assert!(tunnel(&sim.server).peer.is_ipv6());
}

#[test]
fn moves_stay_unlinkable_when_announced_ids_run_out() {
    let mut sim = Sim::pair();
    let flow = sim.start(Plan::sized(500_000, 500_000));
    sim.run_for(ms(100));
    sim.network.conditions = Conditions::outage();
    for _ in 0..10 {
        sim.move_client(false);
        sim.run_for(ms(300));
    }
    sim.network.conditions = Conditions::default();
    expect_clean(&mut sim, flow);
}

#[test]
fn move_during_the_first_round_trip_delivers_once_whether_or_not_the_packet_got_through() {
    for conditions in [Conditions::default(), Conditions::outage()] {
        let mut sim = Sim::pair();
        sim.learn_record();
        sim.run_for(seconds(1));
        sim.network.conditions = conditions;
        let flow = sim.start(Plan::exchange());
        sim.run_for(ms(1));
        sim.network.conditions = Conditions::default();
        sim.move_client(false);
        expect_clean(&mut sim, flow);
        sim.deliver(sim.network.capture[0].clone());
    }
}

#[test]
fn repeated_nat_rebinding_is_followed_with_a_rekey_and_leaks_nothing() {
    let mut sim = Sim::with(classical());
    let flow = hold_open(&mut sim, seconds(1000));
    for round in 1..=200 {
        sim.rebind_nat();
        sim.complete(Plan::exchange());
        sim.run_for(ms(500));
        assert_eq!((tunnel(&sim.server).peer, rekeys(&sim)), (sim.client.address, round));
        assert!(sim.server.claimed_ids() <= 3);
    }
    expect_clean(&mut sim, flow);
}

#[test]
fn download_resumes_after_a_rebinding_that_the_client_cannot_see() {
    let mut sim = Sim::pair();
    let flow = sim.start(Plan::sized(28, 5 << 20));
    sim.run_for(ms(150));
    sim.rebind_nat();
    assert!(sim.finish(flow).latency() < seconds(4));
}

#[test]
fn server_finds_an_idle_client_after_a_rebinding_within_a_third_of_its_idle_time() {
    for (idle, limit) in [(0, 1), (3, 2), (10, 4), (30, 10), (100, 20)] {
        let mut sim = Sim::pair();
        hold_open(&mut sim, seconds(1000));
        sim.run_for(seconds(idle) + ms(100));
        sim.rebind_nat();
        let is_found = |sim: &Sim| tunnel(&sim.server).peer == sim.client.address;
        assert!(sim.run_until(seconds(limit) + 2 * RTT, is_found), "after {idle} s");
    }
}

#[test]
fn client_learns_to_keep_a_short_lived_nat_mapping_alive() {
    let mut sim = Sim::pair();
    hold_open(&mut sim, seconds(1000));
    let mut rebindings = 0;
    for _ in 0..600 {
        sim.run_for(seconds(1));
        let silence = sim.now() - sim.network.capture.last().unwrap().sent;
        if silence > seconds(8) && tunnel(&sim.server).peer == sim.client.address {
            sim.rebind_nat();
            rebindings += 1;
        }
    }
    assert_eq!(rebindings, 2);
}

#[test]
fn open_connection_keeps_a_nat_mapping_alive() {
    let mut sim = Sim::pair();
    hold_open(&mut sim, seconds(1000));
    sim.run_for(seconds(600));
    let times: Vec<_> = sim
        .network
        .capture
        .iter()
        .filter(|p| p.is_to_server())
        .map(|p| p.sent)
        .chain([sim.now()])
        .collect();
    assert!(times.windows(2).all(|pair| pair[1] - pair[0] < seconds(25)));
    assert!(times.len() < 100, "an idle tunnel sends too much");
}

#[test]
fn probe_that_tries_both_families_links_neither_to_the_other() {
    let mut sim = Sim::pair();
    sim.client.add_address("fd01::2".parse().unwrap());
    sim.network.conditions = Conditions::outage();
    sim.complete(Plan::exchange());
    assert!(
        [false, true].iter().all(|ipv6| sim
            .network
            .capture
            .iter()
            .any(|packet| packet.from.is_ipv6() == *ipv6))
    );
}
