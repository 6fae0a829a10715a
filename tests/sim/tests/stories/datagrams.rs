//! Datagrams, and small writes that wait to share a packet.

use crate::*;
use minimalt_proto::limits::{MAX_DATAGRAM, MAX_DATAGRAM_QUEUE, MAX_PARTIAL_DATAGRAMS};
use minimalt_proto::wire::frame::{Fragment, Frame};
use minimalt_proto::{ConnectionKey, Endpoint, ResetCode};
use minimalt_sim::{Conditions, Spy};

fn burst(datagrams: u16, datagram_len: usize) -> Plan {
    Plan { datagrams, datagram_len, ..Plan::exchange() }
}

/// How many the client and the service got.
fn received(sim: &Sim, flow: FlowId) -> [usize; 2] {
    sim.flows[flow].datagrams.each_ref().map(|numbers| numbers.len())
}

fn client(sim: &mut Sim) -> &mut Endpoint {
    let now = sim.now();
    sim.client.endpoint_at(now)
}

fn send(sim: &mut Sim, flow: FlowId, number: u16) -> bool {
    let (key, payload) = (sim.flows.key(flow), sim.flows.datagram(flow, number));
    client(sim).send_datagram(key, number, &payload)
}

fn send_message(sim: &mut Sim, key: ConnectionKey, payload: &[u8]) {
    client(sim).begin_message(key, 1, payload.len());
    client(sim).write(key, payload);
}

fn packets_to_server(sim: &Sim) -> usize {
    sim.network.capture.iter().filter(|packet| packet.is_to_server()).count()
}

#[test]
fn datagram_rides_in_the_first_packet() {
    let mut sim = Sim::pair();
    sim.learn_record();
    let flow = sim.start(burst(1, 500));
    sim.run_for(RTT / 2);
    assert_eq!((packets_to_server(&sim), received(&sim, flow)), (1, [0, 1]));
    sim.run_for(RTT / 2);
    assert_eq!(received(&sim, flow), [1, 1]);
}

#[test]
fn bursts_queued_before_the_end_all_arrive_on_a_clean_path() {
    for (count, len) in [(600, 0), (600, 40), (600, 1300), (50, MAX_DATAGRAM)] {
        let mut sim = Sim::pair();
        let flow = sim.start(burst(count, len));
        expect_clean(&mut sim, flow);
        assert_eq!(received(&sim, flow), [count.into(); 2], "{len} bytes");
        let counters = sim.client.endpoint.counters();
        let seen =
            [counters.datagrams_sent, counters.datagrams_received, counters.datagrams_dropped];
        assert_eq!(seen, [count.into(), count.into(), 0]);
        sim.check_nothing_is_left();
    }
}

#[test]
fn datagrams_obey_the_congestion_window_and_are_never_sent_again() {
    let mut sim = Sim::pair();
    let flow = sim.start(Plan { linger: seconds(60), ..burst(0, 1000) });
    sim.run_for(seconds(1));
    sim.network.conditions = Conditions::outage();
    let before = packets_to_server(&sim);
    assert!((0..200).all(|number| send(&mut sim, flow, number)));
    sim.run_for(RTT);
    let lost = sim.client.endpoint.counters().datagrams_sent as usize;
    assert!((5..32).contains(&(packets_to_server(&sim) - before)));
    sim.network.conditions = Conditions::default();
    sim.run_for(seconds(5));
    assert_eq!(received(&sim, flow), [0, 200 - lost]);
}

#[test]
fn full_queue_oversize_and_ended_connection_drop_and_count() {
    let mut sim = Sim::pair();
    let flow = sim.start(Plan { linger: seconds(60), ..burst(0, 1020) });
    let (key, payload) = (sim.flows.key(flow), [0; MAX_DATAGRAM + 1]);
    assert!(!client(&mut sim).send_datagram(key, 0, &payload));
    let queued = (0..2000).filter(|_| client(&mut sim).send_datagram(key, 0, &payload[..1020]));
    let queued = queued.count() as u64;
    assert_eq!(queued, MAX_DATAGRAM_QUEUE / 1024);
    let (in_use, reserved) = sim.client.endpoint.memory();
    assert!(MAX_DATAGRAM_QUEUE <= in_use && in_use <= reserved);
    client(&mut sim).reset(key, ResetCode::Aborted);
    assert!(!client(&mut sim).send_datagram(key, 0, &[]));
    assert_eq!(sim.client.endpoint.counters().datagrams_dropped, 2002);
    sim.check_nothing_is_left();
}

#[test]
fn reader_that_stalls_holds_one_queue_and_keeps_what_it_declines() {
    let mut sim = Sim::pair();
    let flow = sim.start(Plan { stall: seconds(60), ..burst(0, 0) });
    sim.run_for(seconds(1) / 10);
    let (mut spy, key) = (Spy::new(&sim), sim.flows.key(flow));
    sim.network.conditions = Conditions::outage();
    for number in 0..2000 {
        let fragment = Fragment { number, function: number as u16, len: 1020, offset: 0 };
        sim.deliver(
            spy.packet(false, &[Frame::Datagram { connection: 1, fragment, bytes: &[7; 1020] }]),
        );
    }
    let mut offered = Vec::new();
    for stop in [2, u16::MAX] {
        client(&mut sim).take_datagrams(key, |function, payload| {
            assert_eq!(payload, [7; 1020]);
            offered.push(function);
            function != stop
        });
    }
    assert!(offered.into_iter().eq((0..=2).chain(2..1024)));
    assert_eq!(sim.client.endpoint.counters().datagrams_dropped, 2000 - 1024);
}

#[test]
fn repeated_frame_is_delivered_once_and_stray_fragments_are_capped_and_expire() {
    let mut sim = Sim::pair();
    let flow = hold_open(&mut sim, seconds(60));
    let (mut spy, bytes) = (Spy::new(&sim), &sim.flows.datagram(flow, 0));
    sim.network.conditions = Conditions::outage();
    let fragment = Fragment { number: 0, function: 0, len: bytes.len(), offset: 0 };
    let whole = Frame::Datagram { connection: 1, fragment, bytes };
    sim.deliver(spy.packet(true, &[whole, whole]));
    for number in 1..500 {
        let fragment = Fragment { number: 2 * number, len: MAX_DATAGRAM, offset: 1000, ..fragment };
        sim.deliver(spy.packet(true, &[Frame::Datagram { connection: 1, fragment, bytes }, whole]));
    }
    assert_eq!(received(&sim, flow), [0, 1]);
    assert_eq!(sim.server.endpoint.memory().0, (MAX_PARTIAL_DATAGRAMS * MAX_DATAGRAM) as u64);
    sim.run_for(seconds(3));
    assert_eq!(sim.server.endpoint.memory().0, 0);
    assert_eq!(sim.server.endpoint.counters().datagrams_dropped, 499);
}

#[test]
fn datagrams_and_a_transfer_share_a_connection() {
    let mut sim = Sim::pair();
    let flow = sim.start(Plan { datagrams: 20, ..Plan::sized(4 << 20, 58) });
    assert!(sim.run_until(10 * RTT, |sim| received(sim, flow)[1] == 20));
    expect_clean(&mut sim, flow);
}

#[test]
fn max_delay_of_5_ms_saves_four_fifths_of_the_packets_of_100_connections() {
    let packets = |max_delay| {
        let mut sim = Sim::pair();
        let plan = Plan { linger: seconds(60), max_delay, ..Plan::exchange() };
        let flows: Vec<_> = (0..100).map(|_| sim.start(plan)).collect();
        sim.run_for(seconds(1));
        sim.flows.expect_lies = true;
        let before = sim.network.capture.len();
        // Each connection sends 32 bytes every 20 ms.
        for flow in flows.iter().cycle().take(5000) {
            let key = sim.flows.key(*flow);
            send_message(&mut sim, key, &[0; 32]);
            sim.run_for(Duration::from_micros(200));
        }
        sim.run_for(2 * RTT);
        assert_eq!(sim.client.endpoint.memory().0, 0, "all is acknowledged");
        sim.network.capture.len() - before
    };
    let (at_once, delayed) = (packets(Duration::ZERO), packets(ms(5)));
    println!("{at_once} packets at once, {delayed} with 5 ms");
    assert!(at_once >= 5 * delayed);
}

#[test]
fn delayed_write_leaves_at_its_deadline_or_with_the_next_packet() {
    let triggers: [fn(&mut Sim, FlowId, FlowId); 5] = [
        |sim, _, _| sim.run_for(ms(40)),
        |sim, _, other| assert!(send(sim, other, 0)),
        |sim, flow, _| assert!((1..15).all(|number| send(sim, flow, number))),
        |sim, flow, _| sim.client.endpoint.finish(sim.flows.key(flow)),
        |sim, _, other| sim.client.endpoint.reset(sim.flows.key(other), ResetCode::Aborted),
    ];
    for (case, trigger) in triggers.into_iter().enumerate() {
        let mut sim = Sim::pair();
        let flow = sim.start(Plan { linger: seconds(60), max_delay: ms(100), ..Plan::exchange() });
        let other = hold_open(&mut sim, seconds(60));
        sim.run_for(seconds(3));
        send(&mut sim, flow, 0);
        sim.run_for(ms(60));
        assert_eq!(sim.client.endpoint.counters().datagrams_sent, 0);
        trigger(&mut sim, flow, other);
        sim.run_for(RTT / 2);
        assert!(sim.flows[flow].datagrams[1].contains(&0), "case {case}");
    }
}

#[test]
fn peer_with_an_unvalidated_address_gets_little_room_for_datagrams() {
    let mut sim = Sim::pair();
    sim.learn_record();
    sim.network.conditions.to_client_blocked = true;
    sim.start(Plan::exchange());
    sim.run_for(RTT);
    let mut spy = Spy::new(&sim);
    for connection in 2..100 {
        let fragment = |number| Fragment { number, function: 0, len: MAX_DATAGRAM, offset: 0 };
        let fragments = [0, 1, 2, 3].map(|number| Frame::Datagram {
            connection,
            fragment: fragment(number),
            bytes: b"x",
        });
        sim.deliver(spy.packet(true, &fragments));
    }
    assert!(sim.server.endpoint.memory().0 < 256 * 1024);
}

#[test]
fn stalled_neighbours_leave_room_for_a_datagram() {
    let mut sim = Sim::pair();
    let flows = [(); 71].map(|()| hold_open(&mut sim, seconds(100)));
    sim.network.conditions = Conditions::outage();
    let keys = flows.map(|flow| sim.flows.key(flow));
    for key in &keys[1..] {
        while client(&mut sim).send_datagram(*key, 0, &[0; MAX_DATAGRAM]) {}
    }
    assert!(client(&mut sim).send_datagram(keys[0], 0, b"x"));
}

#[test]
fn datagrams_of_a_first_flight_outlive_its_puzzle() {
    let mut sim = Sim::pair();
    sim.learn_record();
    sim.server.puzzle_bits = Some(4);
    let flow = sim.start(burst(4, 1300));
    expect_clean(&mut sim, flow);
    assert_eq!(received(&sim, flow), [4, 4]);
    sim.check_nothing_is_left();
}

#[test]
fn crowd_with_unvalidated_addresses_gets_no_room_for_datagrams() {
    let mut sim = Sim::with(minimalt_proto::Config { max_memory: 64 << 20, ..Default::default() });
    sim.learn_record();
    sim.network.conditions.to_client_blocked = true;
    for _ in 0..40 {
        sim.start(Plan { own_tunnel: true, datagrams: 1, datagram_len: 100, ..Plan::exchange() });
    }
    sim.run_for(RTT);
    let counters = sim.server.endpoint.counters();
    assert_eq!((counters.datagrams_received, counters.datagrams_dropped), (16, 24));
}
