//! Random scenarios, each drawn from a seed.

use crate::{Conditions, EcnFault, Outcome, Packet, Plan, Routes, SERVER, Sim, VICTIM};
use minimalt_proto::wire::boxing::Version;
use minimalt_proto::{Algorithm, Config, Ecn, Failure, Placement, PostQuantum, ResetCode, Time};
use std::time::Duration;

/// The client's and the server's: every pair that can talk, the default most often.
const POST_QUANTUM: [[PostQuantum; 2]; 9] = {
    use PostQuantum::*;
    [
        [Auto, Auto],
        [Auto, Auto],
        [Auto, Auto],
        [Require, Auto],
        [Auto, Require],
        [Require, Require],
        [Off, Auto],
        [Auto, Off],
        [Off, Off],
    ]
};

/// Runs one seed. The error says how to repeat it.
pub fn check(seed: u64) -> Result<(), String> {
    std::panic::catch_unwind(|| drop(run(seed))).map_err(|_| {
        format!("seed {seed} failed; repeat it with: cargo xtask sim --from {seed} --seeds 1")
    })
}

/// Spread evenly over the orders of magnitude, in milliseconds.
fn span(rng: &mut fastrand::Rng, least: f64, most: f64) -> Duration {
    Duration::from_secs_f64(least * (most / least).powf(rng.f64()) / 1000.0)
}

fn sometimes(rng: &mut fastrand::Rng, one_in: u8, most: f32) -> f32 {
    if rng.u8(..one_in) == 0 { rng.f32() * most } else { 0.0 }
}

fn conditions(rng: &mut fastrand::Rng) -> Conditions {
    Conditions {
        delay: span(rng, 0.05, 150.0),
        jitter: span(rng, 0.01, 100.0).mul_f32(sometimes(rng, 2, 1.0)),
        loss: sometimes(rng, 2, 0.35),
        duplication: sometimes(rng, 3, 0.3),
        corruption: sometimes(rng, 4, 0.1),
        long_delay: sometimes(rng, 4, 0.1),
        spoofing: sometimes(rng, 5, 0.3),
        max_packet: [1200, 1252, 1400, 1472, 8973][rng.usize(..5)],
        ecn_fault: match rng.u8(..16) {
            bits @ 0..4 => Some(EcnFault::Rewrites(Ecn::from_bits(bits))),
            4 => Some(EcnFault::Drops),
            _ => None,
        },
        ..Conditions::default()
    }
}

fn plan(rng: &mut fastrand::Rng) -> Plan {
    let mut size = || 2f64.powf(rng.f64() * 17.5) as usize - 1;
    let mut plan = Plan::sized(size(), size());
    plan.answers_after_end = rng.bool();
    plan.with_user = rng.u8(..5) == 0;
    plan.own_tunnel = rng.u8(..6) == 0;
    if rng.u8(..4) == 0 {
        (plan.datagrams, plan.datagram_len) =
            (rng.u16(1..12), 2f64.powf(rng.f64() * 14.0) as usize);
    }
    if rng.u8(..4) == 0 {
        plan.max_delay = span(rng, 0.1, 200.0);
    }
    match rng.u8(..12) {
        0 => plan.service = "missing",
        1 => plan.stall = span(rng, 10.0, 20_000.0),
        11 => plan.pause = (plan.request / 2, span(rng, 29_000.0, 33_000.0)),
        2 => plan.abort_after = Some(span(rng, 0.1, 2000.0)),
        3..6 => plan.linger = span(rng, 10.0, 60_000.0),
        _ => {}
    }
    plan
}

fn config(rng: &mut fastrand::Rng) -> Config {
    Config {
        rekey_interval: span(rng, 1000.0, 120_000.0),
        ephemeral_interval: span(rng, 4000.0, 300_000.0),
        idle_timeout: span(rng, 500.0, 20_000.0),
        peer_timeout: Duration::from_secs(300),
        preferred_version: Version::ALL[rng.usize(..2)],
        tunnel_puzzle_bits: 6,
        ..Config::default()
    }
}

/// Panics if a promise is broken.
pub fn run(seed: u64) -> Sim {
    let mut rng = fastrand::Rng::with_seed(seed);
    let changes_paths = seed % 11 < 4;
    // A tenth have an access router at the client, the server, or both.
    let routers = if changes_paths || seed % 19 > 3 { 0 } else { seed % 19 };
    // A third of the seeds use one-time IDs, and in some others one end alone wants them.
    let [client, server] = [1, 2].map(|alone| Config {
        one_time_ids: seed.is_multiple_of(3) || seed % 30 == alone,
        placement: if routers & alone != 0 { Placement::BehindRouter } else { Placement::Direct },
        pad_packets: rng.u8(..6) == 0,
        congestion: if (seed / 7 + alone).is_multiple_of(4) {
            Algorithm::Cubic
        } else {
            Algorithm::Bbr
        },
        resend_after_restart: seed % 7 != 3,
        post_quantum: POST_QUANTUM[seed as usize / 17 % POST_QUANTUM.len()][alone as usize - 1],
        ..config(&mut rng)
    });
    let mut sim = Sim::new(seed, client, server, &Version::ALL);
    (sim.client.drift_ppm, sim.server.drift_ppm) = (rng.u64(..500), rng.u64(..500));
    (sim.client.migrates, sim.server.migrates) = (seed % 4 == 1, (1..4).contains(&(seed % 8)));
    if seed % 5 < 2 {
        sim.client.set_max_packet(8973, Time::ZERO);
        sim.server.set_max_packet(8973, Time::ZERO);
    }
    sim.network.conditions = conditions(&mut rng);
    // The relay has only IPv4, and so has a server that has moved.
    let may_crash = rng.bool();
    if routers != 0 {
        sim.build_sites(rng.u8(48..=64));
    }
    if changes_paths && rng.bool() {
        sim.hide_server();
    }
    for _ in 0..rng.u8(4..40) {
        if changes_paths && rng.u8(..3) == 0 {
            change_paths(&mut sim, &mut rng);
        }
        if routers != 0 && rng.u8(..3) == 0 {
            disturb_router(&mut sim, &mut rng);
        }
        disturb(&mut sim, &mut rng, may_crash, !changes_paths);
        sim.run_for(span(&mut rng, 0.05, 3000.0));
        if seed % 13 < 4 && rng.bool() {
            let now = sim.now();
            if rng.bool() { &mut sim.client } else { &mut sim.server }.take_over(now);
        }
    }

    sim.network.conditions = Conditions::default();
    sim.network.routes =
        Routes { has_moved: sim.network.routes.has_moved, tcp: changes_paths, ..Routes::default() };
    let all_ended = |sim: &Sim| sim.flows.iter().all(|flow| flow.outcome.is_some());
    let ended = sim.run_until(Duration::from_secs(200), all_ended);
    let hung = Vec::from_iter(sim.flows.iter().filter(|flow| flow.outcome.is_none()));
    assert!(ended, "flows hang on a clean network: {hung:?}");
    let server = sim.server.endpoint.counters();
    for flow in sim.flows.iter() {
        let Some(Outcome::Failed(failure)) = flow.outcome else { continue };
        // A connection that was accepted outlives all but the server's death, or its giving up on a
        // tunnel that was never validated or that it had finished with.
        let excused = match failure {
            Failure::Refused(ResetCode::NoSuchService) => flow.plan.service == "missing",
            Failure::Refused(ResetCode::Busy)
            | Failure::Timeout
            | Failure::ExchangeTimeout
            | Failure::UnknownOutcome(_) => true,
            Failure::Reset(_) => may_crash || server.never_validated + server.idle_collected > 0,
            _ => false,
        };
        assert!(excused, "no cause for {flow:?}");
    }
    sim.run_for(Duration::from_secs(31));
    if !sim.client.config.resend_after_restart {
        // This one may be the first to find that the server has restarted.
        sim.complete(Plan::exchange());
    }
    let outcome = sim.complete(Plan::exchange()).outcome;
    assert_eq!(outcome, Some(Outcome::Clean), "a new request fails on a clean network");
    let is_offered =
        [&sim.client, &sim.server].iter().all(|it| it.config.post_quantum != PostQuantum::Off);
    let lingering = sim.start(Plan { linger: Duration::from_secs(5), ..Plan::exchange() });
    let is_mixed =
        |sim: &Sim| sim.server.endpoint.tunnels().any(|it| it.connections > 0 && it.post_quantum);
    assert_eq!(sim.run_until(Duration::from_secs(4), is_mixed), is_offered, "post-quantum keys");
    sim.finish(lingering);
    sim.check_nothing_is_left();
    sim
}

fn change_paths(sim: &mut Sim, rng: &mut fastrand::Rng) {
    let routes = &mut sim.network.routes;
    match rng.u8(..9) {
        0..3 => routes.direct ^= true,
        3..5 => (routes.udp, routes.tcp) = (!routes.udp, true),
        5 => routes.relay ^= true,
        6 | 7 => routes.tcp ^= true,
        _ => sim.move_server(),
    }
}

fn disturb_router(sim: &mut Sim, rng: &mut fastrand::Rng) {
    let (is_client, is_down, is_dry) = (rng.bool(), rng.bool(), rng.bool());
    let set = |sim: &Sim, state| {
        let host = if is_client { &sim.client } else { &sim.server };
        host.with_router(|router| (router.is_down, router.is_dry) = state);
    };
    set(sim, (is_down, is_dry));
    sim.run_for(span(rng, 1.0, 20_000.0));
    set(sim, (false, false));
    let now = sim.now();
    if is_down {
        if is_client { &mut sim.client } else { &mut sim.server }.restart_router(now);
    }
}

fn disturb(sim: &mut Sim, rng: &mut fastrand::Rng, may_crash: bool, may_use_ipv6: bool) {
    let now = sim.now();
    let client_awake = now >= sim.client.asleep_until;
    let may_move = sim.client.config.placement != Placement::BehindRouter;
    match rng.u8(..24) {
        0..8 if client_awake => (0..rng.u8(1..4)).for_each(|_| _ = sim.start(plan(rng))),
        8..10 => sim.network.conditions = conditions(rng),
        10 | 11 => {
            let before = sim.network.conditions;
            let (to_server_blocked, to_client_blocked) =
                [(true, true), (true, false), (false, true)][rng.usize(..3)];
            sim.network.conditions = Conditions { to_server_blocked, to_client_blocked, ..before };
            if rng.bool() {
                sim.run_for(span(rng, 10.0, 20_000.0));
                sim.network.conditions = before;
            }
        }
        12..15 if client_awake && may_move => sim.move_client(rng.u8(..4) == 0 && may_use_ipv6),
        15 if may_move => sim.rebind_nat(),
        16 | 17 if may_crash => sim.crash_server(span(rng, 0.01, 2000.0)),
        18 if client_awake => sim.client.asleep_until = now + span(rng, 100.0, 30_000.0),
        19 => sim.server.wall = Duration::from_secs(rng.u64(..4_000_000_000)),
        20 => sim.server.puzzle_bits = rng.bool().then(|| rng.u8(..8)),
        21 if client_awake => drop(sim.client.endpoint_at(now).rekey_all()),
        _ => replay(sim, rng),
    }
}

/// An attacker repeats packets from the past, lost ones too, some from a victim's address.
fn replay(sim: &mut Sim, rng: &mut fastrand::Rng) {
    for _ in 0..sim.network.capture.len().min(8) {
        let horizon = if rng.bool() { 8 } else { usize::MAX };
        let packet =
            sim.network.capture[rng.usize(..sim.network.capture.len().min(horizon))].clone();
        let from = if packet.to == SERVER && rng.bool() { VICTIM } else { packet.from };
        sim.deliver(Packet { from, ..packet });
    }
}
