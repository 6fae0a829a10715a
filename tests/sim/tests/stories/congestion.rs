//! Both controllers on paths with a bottleneck.

use crate::*;
use minimalt_proto::limits::INITIAL_WINDOW;
use minimalt_proto::wire::boxing::Version;
use minimalt_proto::{Algorithm, Config, Ecn};
use minimalt_sim::{Conditions, EcnFault};

fn path(megabits: u64, rtt_ms: u64) -> Conditions {
    Conditions { delay: ms(rtt_ms) / 2, rate: Some(megabits * 1_000_000), ..Conditions::default() }
}

fn on(conditions: Conditions, congestion: Algorithm) -> Sim {
    let mut sim = Sim::with(Config { congestion, ..Config::default() });
    sim.network.conditions = conditions;
    sim
}

fn download(sim: &mut Sim) -> FlowId {
    sim.start(Plan::sized(28, 1 << 40))
}

/// The share of the link's rate that a download gets over the next `span`. Headers take 5%.
fn share(sim: &mut Sim, flow: FlowId, span: Duration) -> f64 {
    let before = sim.flows[flow].received;
    for _ in 0..10 {
        sim.run_for(span / 10);
        sim.network.capture.clear();
    }
    let bits = 8.0 * (sim.flows[flow].received - before) as f64;
    bits / span.as_secs_f64() / sim.network.conditions.rate.unwrap() as f64
}

/// The time of each of some small exchanges, the shortest first.
fn exchanges(sim: &mut Sim) -> [Duration; 40] {
    let mut times = [(); 40].map(|()| {
        sim.run_for(ms(130));
        sim.complete(Plan::exchange()).latency()
    });
    times.sort();
    times
}

/// Returns the simulation too, with the download still running.
fn steady_share(conditions: Conditions, algorithm: Algorithm) -> (f64, Sim) {
    let mut sim = on(conditions, algorithm);
    let flow = download(&mut sim);
    share(&mut sim, flow, seconds(2) + 20 * conditions.delay);
    (share(&mut sim, flow, seconds(8)), sim)
}

#[test]
fn both_fill_clean_paths_and_paths_that_reorder() {
    for conditions in [
        path(1, 50),
        path(2, 600),
        Conditions { queue: Some(ms(2)), ..path(30, 1) },
        Conditions { late: (0.01, ms(10)), ..path(30, 50) },
        Conditions { jitter: ms(10), ..path(20, 50) },
    ] {
        for algorithm in [Algorithm::Bbr, Algorithm::Cubic] {
            let (share, _) = steady_share(conditions, algorithm);
            assert!(share > 0.8, "{share:.2} with {algorithm:?} on {conditions:?}");
        }
    }
}

#[test]
fn bbr_fills_a_path_with_random_loss_or_a_shallow_queue_and_adds_little_loss() {
    for (loss, queue) in [(0.01, None), (0.05, None), (0.0, Some(ms(3)))] {
        let (share, sim) = steady_share(Conditions { loss, queue, ..path(30, 50) }, Algorithm::Bbr);
        let counters = sim.server.endpoint.counters();
        let added = counters.data_frames_lost as f32 / counters.packets_sent as f32 - loss;
        assert!(share > 0.8 && added < 0.02, "{share:.2} and {added:.3} at {loss} with {queue:?}");
    }
}

#[test]
fn bbr_keeps_a_deep_queue_short() {
    let deep = Conditions { queue: Some(seconds(1)), ..path(10, 40) };
    let (share, mut sim) = steady_share(deep, Algorithm::Bbr);
    let times = exchanges(&mut sim);
    assert!(share > 0.85 && times[20] < ms(50) && times[39] < ms(100), "{share:.2} {times:?}");
}

#[test]
fn bbr_follows_a_rate_that_falls_and_rises_and_comes_back_after_an_outage() {
    let mut sim = on(path(20, 40), Algorithm::Bbr);
    let flow = download(&mut sim);
    for megabits in [20, 2, 0, 20] {
        sim.network.conditions =
            if megabits == 0 { Conditions::outage() } else { path(megabits, 40) };
        sim.run_for(seconds(6));
        assert!(megabits == 0 || share(&mut sim, flow, seconds(5)) > 0.8, "{megabits} Mb/s");
    }
    sim.network.conditions = path(60, 40);
    sim.run_for(seconds(4));
    assert!(share(&mut sim, flow, seconds(3)) > 0.8);
}

#[test]
fn cubic_leaves_slow_start_before_a_deep_queue_overflows() {
    let mut sim = on(Conditions { queue: Some(seconds(1)), ..path(30, 50) }, Algorithm::Cubic);
    sim.complete(Plan::sized(28, 16 << 20));
    assert_eq!(sim.server.endpoint.counters().data_frames_lost, 0);
}

#[test]
fn ecn_marks_keep_a_deep_queue_short_with_no_loss() {
    let marking = Conditions { queue: Some(seconds(1)), marks_after: Some(ms(15)), ..path(10, 40) };
    for algorithm in [Algorithm::Bbr, Algorithm::Cubic] {
        let (share, mut sim) = steady_share(marking, algorithm);
        let times = exchanges(&mut sim);
        assert!(share > 0.85 && times[39] < ms(100), "{share:.2} {times:?} with {algorithm:?}");
        assert!(tunnel(&sim.server).ecn && sim.client.endpoint.counters().congestion_marks > 0);
        assert_eq!(sim.server.endpoint.counters().data_frames_lost, 0);
    }
}

#[test]
fn ecn_is_given_up_on_a_path_that_breaks_it_from_the_start_or_later() {
    let rewrites = [Ecn::NotEct, Ecn::Ect1, Ecn::Ce].map(EcnFault::Rewrites);
    for fault in rewrites.into_iter().chain([EcnFault::Drops]) {
        for works_for in [ms(0), seconds(2)] {
            let mut sim = on(path(10, 40), Algorithm::Cubic);
            let flow = download(&mut sim);
            sim.run_for(works_for);
            assert!(works_for.is_zero() || tunnel(&sim.server).ecn);
            sim.network.conditions.ecn_fault = Some(fault);
            sim.run_for(seconds(5));
            let share = share(&mut sim, flow, seconds(3));
            assert!(share > 0.85 && !tunnel(&sim.server).ecn, "{share:.2} with {fault:?}");
        }
    }
}

#[test]
fn ecn_outlasts_loss_reordering_and_a_move() {
    let untidy = Conditions { loss: 0.02, jitter: ms(10), duplication: 0.05, ..path(10, 40) };
    let (_, mut sim) = steady_share(untidy, Algorithm::Bbr);
    assert!(tunnel(&sim.server).ecn);
    sim.move_client(false);
    sim.run_for(seconds(2));
    assert!(tunnel(&sim.server).ecn);
}

#[test]
fn no_packet_is_marked_if_either_end_has_ecn_off_or_they_use_one_time_ids() {
    let (usual, off) = (Config::default(), Config { ecn: false, ..Config::default() });
    let tokens = Config { one_time_ids: true, ..Config::default() };
    for (client, server) in [(&usual, &off), (&off, &usual), (&tokens, &tokens)] {
        let mut sim = Sim::new(0, client.clone(), server.clone(), &Version::ALL);
        sim.complete(Plan::sized(1 << 20, 1 << 20));
        assert!(sim.network.capture.iter().all(|packet| packet.ecn == Ecn::NotEct));
    }
}

#[test]
fn cold_fetch_takes_no_more_round_trips_than_tcp() {
    // Each takes TCP the handshake, then this many rounds that double from ten packets.
    for (len, rounds) in [(10_000, 1), (40_000, 2), (100_000, 3), (200_000, 4)] {
        let mut sim = on(path(30, 50), Algorithm::Bbr);
        sim.learn_record();
        let latency = sim.complete(Plan::sized(28, len)).latency();
        assert!(latency < ms(50) * (1 + rounds) * 11 / 10, "{latency:?} for {len} bytes");
    }
}

#[test]
fn window_keeps_ahead_of_slow_start() {
    for algorithm in [Algorithm::Bbr, Algorithm::Cubic] {
        let mut sim = on(path(1000, 100), algorithm);
        sim.learn_record();
        // One round trip proves the address, and seven doublings of 14 KB carry 1.8 MB.
        let latency = sim.complete(Plan::sized(28, 1_600_000)).latency();
        assert!(latency < ms(940), "{latency:?} with {algorithm:?}");
    }
}

#[test]
fn quiet_connection_goes_ahead_of_a_hundred_busy_ones() {
    let mut sim = on(path(5, 40), Algorithm::Bbr);
    (0..100).for_each(|_| _ = download(&mut sim));
    sim.run_for(seconds(3));
    // A turn for each of the others would take 240 ms.
    assert!(exchanges(&mut sim)[20] < ms(60));
}

#[test]
fn idle_connections_give_their_windows_back_and_can_grow_them_again() {
    for loss in [0.0, 0.05] {
        let mut sim = on(Conditions { loss, ..path(100, 100) }, Algorithm::Bbr);
        let pooled = Plan { linger: seconds(600), ..Plan::sized(28, 2 << 20) };
        let flows = [(); 12].map(|()| {
            let flow = sim.start(pooled);
            assert!(sim.run_until(seconds(60), |sim| sim.flows[flow].received == pooled.response));
            flow
        });
        sim.run_for(seconds(40));
        for host in [&sim.client, &sim.server] {
            assert_eq!(host.endpoint.memory().1, 12 * 2 * INITIAL_WINDOW);
        }
        flows.into_iter().for_each(|flow| expect_clean(&mut sim, flow));
    }
}

#[test]
fn window_that_was_given_back_carries_later_bytes_whatever_the_order_of_packets() {
    for seed in 0..12 {
        let mut sim = Sim::new(seed, Config::default(), Config::default(), &Version::ALL);
        // The second half comes just as the receiver asks for the window back.
        let pause = (1 << 20, seconds(30) + ms(100 * seed));
        let flow = sim.start(Plan { pause, ..Plan::sized(2 << 20, 2 << 20) });
        sim.run_for(seconds(20));
        sim.network.conditions =
            Conditions { loss: 0.2, jitter: ms(300), duplication: 0.2, ..Conditions::default() };
        sim.run_for(seconds(14));
        sim.network.conditions = Conditions::default();
        expect_clean(&mut sim, flow);
        sim.check_nothing_is_left();
    }
}

#[test]
fn tunnels_that_all_speak_at_once_take_the_queue_for_no_loss() {
    const TUNNELS: u64 = 500;
    let mut sim = on(Conditions { queue: Some(seconds(5)), ..path(10, 1) }, Algorithm::Bbr);
    sim.learn_record();
    let flows = Vec::from_iter((0..TUNNELS).map(|index| {
        sim.run_for(ms(2));
        let pause = (100, seconds(18) - ms(2 * index));
        sim.start(Plan { pause, own_tunnel: true, linger: seconds(40), ..Plan::sized(300, 200) })
    }));
    sim.run_for(seconds(16));
    assert!(sim.server.endpoint.tunnels().all(|tunnel| tunnel.post_quantum));
    let totals = |sim: &Sim| {
        let [client, server] = [&sim.client, &sim.server].map(|host| host.endpoint.counters());
        (client.packets_sent + server.packets_sent, server.handshakes)
    };
    let before = totals(&sim);
    sim.run_for(seconds(3));
    assert!(flows.iter().all(|flow| sim.flows[*flow].received == 200));
    let (packets, handshakes) = (totals(&sim).0 - before.0, totals(&sim).1 - before.1);
    assert!(packets < 4 * TUNNELS && handshakes < 10, "{packets} packets, {handshakes} handshakes");
}
