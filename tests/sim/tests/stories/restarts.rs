use crate::*;
use minimalt_proto::Failure;
use minimalt_sim::Conditions;

#[test]
fn request_after_a_restart_is_resent_unseen() {
    for own_tunnel in [false, true] {
        let mut sim = Sim::pair();
        sim.complete(Plan::exchange());
        sim.crash_server(ms(100));
        sim.run_for(ms(120));
        let flow = sim.complete(Plan { own_tunnel, with_user: true, ..Plan::exchange() });
        assert_eq!((flow.outcome, flow.deliveries), (Some(Outcome::Clean), 1));
        assert!(flow.latency() < ms(500));
        assert_eq!(sim.client.endpoint.counters().connections_resent, 1);
    }
}

#[test]
fn request_that_the_old_server_may_have_had_is_never_resent() {
    let mut sim = Sim::pair();
    sim.complete(Plan::exchange());
    sim.network.conditions.to_client_blocked = true;
    let flow = sim.start(Plan::exchange());
    sim.run_for(RTT);
    sim.crash_server(ms(1));
    sim.network.conditions = Conditions::default();
    let flow = sim.finish(flow);
    assert!(matches!(flow.outcome, Some(Outcome::Failed(Failure::UnknownOutcome(_)))));
    assert_eq!(flow.deliveries, 1);
}

#[test]
fn transfer_cut_by_a_restart_ends_in_a_reset() {
    for plan in [Plan::sized(28, 10 << 20), Plan::sized(10 << 20, 58)] {
        let mut sim = Sim::pair();
        let flow = sim.start(plan);
        sim.run_for(ms(150));
        sim.crash_server(ms(10));
        let started = sim.now();
        assert!(matches!(sim.finish(flow).outcome, Some(Outcome::Failed(Failure::Reset(_)))));
        assert!(sim.now() - started < seconds(2));
    }
}

#[test]
fn request_that_crosses_the_servers_goodbye_is_resent() {
    let mut sim = Sim::pair();
    sim.complete(Plan::exchange());
    sim.run_for(seconds(1));
    sim.server.endpoint.close_all();
    sim.run_for(ms(1));
    sim.crash_server(ms(1));
    let flow = sim.start(Plan::exchange());
    expect_clean(&mut sim, flow);
}

#[test]
fn dead_server_gives_a_timeout_only_if_nothing_was_sent() {
    let mut sim = Sim::pair();
    sim.network.conditions = Conditions::outage();
    assert_eq!(sim.complete(Plan::exchange()).outcome, Some(Outcome::Failed(Failure::Timeout)));
    sim.network.conditions = Conditions::default();
    sim.learn_record();
    sim.network.conditions = Conditions::outage();
    assert!(matches!(
        sim.complete(Plan::exchange()).outcome,
        Some(Outcome::Failed(Failure::UnknownOutcome(_)))
    ));
    sim.check_nothing_is_left();
}

#[test]
fn without_resend_after_restart_no_clock_decides_that_a_request_was_not_delivered() {
    for resend_after_restart in [true, false] {
        let mut sim =
            Sim::with(minimalt_proto::Config { resend_after_restart, ..Default::default() });
        sim.complete(Plan::exchange());
        sim.run_for(seconds(1));
        sim.crash_server(ms(10));
        sim.run_for(seconds(1));
        let outcome = sim.complete(Plan::exchange()).outcome;
        let is_unknown =
            matches!(outcome, Some(Outcome::Failed(minimalt_proto::Failure::UnknownOutcome(_))));
        assert!(
            if resend_after_restart { outcome == Some(Outcome::Clean) } else { is_unknown },
            "{outcome:?}"
        );
        assert_eq!(sim.complete(Plan::exchange()).outcome, Some(Outcome::Clean));
    }
}

#[test]
fn fast_clock_at_the_new_server_does_not_make_an_old_request_look_new() {
    let mut sim = Sim::pair();
    (sim.server.drift_ppm, sim.network.conditions.delay) = (900, ms(1));
    sim.complete(Plan::exchange());
    sim.network.conditions.to_client_blocked = true;
    let flow = sim.start(Plan::exchange());
    sim.run_for(ms(2));
    sim.crash_server(ms(0));
    sim.run_for(seconds(12));
    sim.network.conditions.to_client_blocked = false;
    assert!(matches!(sim.finish(flow).outcome, Some(Outcome::Failed(Failure::UnknownOutcome(_)))));
}

#[test]
fn take_over_at_any_moment_of_a_lossy_transfer_goes_unnoticed() {
    for one_time_ids in [false, true] {
        let mut sim = Sim::with(minimalt_proto::Config { one_time_ids, ..Default::default() });
        sim.network.conditions.loss = 0.02;
        let plan = Plan { with_user: true, datagrams: 20, ..Plan::sized(300_000, 300_000) };
        let flow = sim.start(plan);
        while sim.flows[flow].outcome.is_none() {
            let now = sim.now();
            [&mut sim.client, &mut sim.server].into_iter().for_each(|host| host.take_over(now));
            sim.run_for(ms(3));
        }
        expect_clean(&mut sim, flow);
        assert_eq!(sim.server.endpoint.counters().tunnels_opened, 1);
        sim.check_nothing_is_left();
    }
}
