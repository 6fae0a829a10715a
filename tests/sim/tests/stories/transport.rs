use crate::*;
use minimalt_proto::Config;
use minimalt_proto::limits::{INITIAL_WINDOW, MAX_CONNECTIONS_PER_TUNNEL};
use minimalt_proto::wire::boxing::Version;
use minimalt_sim::Conditions;

fn bottleneck() -> Sim {
    let mut sim = Sim::pair();
    sim.network.conditions =
        Conditions { delay: ms(25), rate: Some(100_000_000), ..Conditions::default() };
    sim
}

#[test]
fn one_transfer_fills_a_long_fat_path_and_congestion_is_not_taken_for_a_black_hole() {
    let (mut sim, len) = (bottleneck(), 150_000_000);
    let latency = sim.complete(Plan::sized(28, len)).latency();
    let rate = 8.0 * len as f64 / latency.as_secs_f64();
    assert!(rate > 85e6, "{rate} bits a second");
    assert!(sim.server.endpoint.counters().data_frames_lost > 0);
    let small = sim
        .network
        .capture
        .iter()
        .filter(|packet| !packet.is_to_server() && packet.bytes.len() == 1200);
    assert!(small.count() < 200);
}

#[test]
fn window_is_paced_over_the_round_trip() {
    let mut sim = Sim::pair();
    sim.network.conditions.delay = ms(100);
    sim.complete(Plan::sized(28, 3 << 20));
    let sent: Vec<_> =
        sim.network.capture.iter().filter(|p| !p.is_to_server()).map(|p| p.sent).collect();
    assert!(sent.chunk_by(|a, b| a == b).all(|burst| burst.len() <= 40));
}

#[test]
fn connections_share_a_tunnel_evenly_and_a_small_one_does_not_wait() {
    let mut sim = bottleneck();
    let flows = [(); 3].map(|()| sim.start(Plan::sized(28, 10 << 20)));
    sim.run_for(seconds(2));
    assert!(sim.complete(Plan::exchange()).latency() < ms(250));
    let times = flows.map(|flow| sim.finish(flow).latency());
    assert!(times.iter().all(|time| time.abs_diff(times[0]) < times[0] / 5), "{times:?}");
}

#[test]
fn stalled_reader_slows_no_other_connection_and_holds_one_window() {
    let mut sim = Sim::pair();
    let stalled = sim.start(Plan { stall: seconds(30), ..Plan::sized(28, 20 << 20) });
    sim.run_for(seconds(10));
    assert_eq!(sim.complete(Plan::exchange()).latency(), RTT);
    assert!(sim.client.endpoint.memory().0 + sim.server.endpoint.memory().0 <= 6 * INITIAL_WINDOW);
    expect_clean(&mut sim, stalled);
}

#[test]
fn half_close_loses_no_response() {
    let mut sim = Sim::pair();
    let flow = sim.start(Plan { answers_after_end: true, ..Plan::sized(100_000, 100_000) });
    expect_clean(&mut sim, flow);
}

#[test]
fn packet_size_finds_the_path_mtu_and_follows_it_down() {
    let mut sim = Sim::pair();
    for (max_packet, found) in
        [(1472, 1472..=1472), (1400, 1384..=1400), (1252, 1236..=1252), (1200, 1200..=1200)]
    {
        let flow = sim.start(Plan::sized(3 << 20, 3 << 20));
        sim.run_for(ms(100));
        sim.network.conditions.max_packet = max_packet;
        expect_clean(&mut sim, flow);
        // The search goes on only while there is something to send.
        (0..10).for_each(|_| _ = sim.complete(Plan::sized(100_000, 0)));
        assert!(found.contains(&tunnel(&sim.client).mtu), "{}", tunnel(&sim.client).mtu);
    }
}

#[test]
fn tunnel_opens_over_a_1280_byte_ipv6_path() {
    let mut sim = Sim::pair();
    sim.move_client(true);
    sim.network.conditions.max_packet = 1280 - 48;
    let flow = sim.start(Plan::sized(100_000, 100_000));
    expect_clean(&mut sim, flow);
}

#[test]
fn more_connections_than_the_credit_wait_their_turn() {
    let mut sim = Sim::pair();
    sim.network.conditions.loss = 0.02;
    let flows: Vec<_> =
        (0..MAX_CONNECTIONS_PER_TUNNEL + 2000).map(|_| sim.start(Plan::exchange())).collect();
    flows.into_iter().for_each(|flow| expect_clean(&mut sim, flow));
    sim.check_nothing_is_left();
}

#[test]
fn one_packet_carries_many_connections() {
    let mut sim = Sim::pair();
    sim.learn_record();
    let flows = [(); 10].map(|()| sim.start(Plan::exchange()));
    sim.run_for(RTT - ms(1));
    assert_eq!(sim.network.capture.len(), 2);
    flows.into_iter().for_each(|flow| expect_clean(&mut sim, flow));
}

#[test]
fn pushed_record_is_taken_however_full_the_clients_buffers_are() {
    let client = Config { max_memory: 4 * INITIAL_WINDOW, ..Config::default() };
    let server = Config { ephemeral_interval: seconds(10), ..Config::default() };
    let mut sim = Sim::new(0, client, server, &Version::ALL);
    let stalled = sim.start(Plan { stall: seconds(30), ..Plan::sized(28, 1 << 20) });
    expect_clean(&mut sim, stalled);
    let counters = sim.client.endpoint.counters();
    assert!(counters.records_verified > 1 && counters.dropped_over_cap == 0);
}

#[test]
fn own_tunnel_ends_at_the_server_though_the_last_acknowledgment_is_lost() {
    let mut sim = Sim::pair();
    sim.learn_record();
    sim.start(Plan { own_tunnel: true, ..Plan::exchange() });
    sim.run_for(RTT - ms(1));
    sim.network.conditions = Conditions::outage();
    sim.run_for(ms(2));
    sim.network.conditions = Conditions::default();
    sim.run_for(seconds(2));
    assert_eq!(sim.server.endpoint.connection_count(), 0);
}

#[test]
fn packets_grow_past_the_standard_size_only_as_far_as_both_ends_and_the_path_allow() {
    for (client, server, path, expected) in [
        (8973, 8973, 9000, 8973..=8973),
        (8973, 3000, 9000, 3000..=3000),
        (8973, 8973, 4000, 3900..=4000),
        // Such an end sends no `maxPacket`, as the first release does not.
        (8973, 1472, 9000, 1472..=1472),
        (1472, 8973, 9000, 1472..=1472),
    ] {
        let mut sim = Sim::pair();
        sim.client.set_max_packet(client, sim.now());
        sim.server.set_max_packet(server, sim.now());
        sim.network.conditions.max_packet = path;
        for _ in 0..10 {
            let flow = sim.start(Plan::sized(1 << 20, 1 << 20));
            expect_clean(&mut sim, flow);
        }
        let sizes = [tunnel(&sim.client).mtu, tunnel(&sim.server).mtu];
        assert!(sizes.iter().all(|size| expected.contains(size)), "{sizes:?}, not {expected:?}");
        assert!(sim.network.capture.iter().all(|packet| packet.bytes.len() <= client.min(server)));
    }
}

#[test]
fn tunnel_that_changes_worker_loses_nothing_and_moves_at_most_once_a_second() {
    let mut sim = Sim::pair();
    (sim.client.migrates, sim.server.migrates) = (true, true);
    sim.network.conditions =
        Conditions { loss: 0.02, rate: Some(10_000_000), ..Conditions::default() };
    let flows = [(); 3].map(|()| sim.start(Plan::sized(2 << 20, 2 << 20)));
    flows.into_iter().for_each(|flow| expect_clean(&mut sim, flow));
    let seconds = (sim.now() - minimalt_proto::Time::ZERO).as_secs();
    for host in [&sim.client, &sim.server] {
        assert!((3..=seconds + 1).contains(&host.endpoint.counters().tunnels_migrated));
    }
    sim.check_nothing_is_left();
}
