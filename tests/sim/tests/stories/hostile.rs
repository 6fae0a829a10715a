//! A hostile peer that has the right keys.

use crate::*;
use minimalt_proto::limits::*;
use minimalt_proto::wire::boxing::Version;
use minimalt_proto::wire::codec::{Reader, Writer};
use minimalt_proto::wire::frame::{Ack, Announcement, Frame};
use minimalt_proto::wire::header::{ClientKey, FirstFields, Header, TunnelId};
use minimalt_proto::wire::record::Record;
use minimalt_proto::wire::rpc::{Create, GIVE_CERT, RpcHeader};
use minimalt_proto::{Config, Counters, Failure, Identity, RateLimiter, ResetCode};
use minimalt_sim::{Conditions, Packet, Spy, VICTIM};

/// A validated tunnel with connection 1 open, whose real client has been cut off.
fn hijacked(server: Config) -> (Sim, Spy) {
    let mut sim = Sim::new(0, Config::default(), server, &Version::ALL);
    hold_open(&mut sim, seconds(100));
    (sim.network.conditions, sim.flows.expect_lies) = (Conditions::outage(), true);
    let spy = Spy::new(&sim);
    (sim, spy)
}

fn counters(sim: &Sim) -> Counters {
    sim.server.endpoint.counters()
}

fn data(connection: u64, offset: u64, bytes: &[u8]) -> Frame<'_> {
    Frame::Data { connection, offset, bytes, end: false }
}

fn create(user: Option<(Identity, [u8; 32])>) -> Vec<u8> {
    Create { service: "echo".parse().unwrap(), user }.encode()
}

#[test]
fn frames_that_break_the_rules_end_the_tunnel() {
    for (to_server, frame) in [
        (true, data(1, INITIAL_WINDOW, b"x")),
        (true, data(INITIAL_CREDIT + 1, 0, b"x")),
        (true, Frame::Data { connection: 1, offset: 0, bytes: b"", end: true }),
        (true, Frame::Reset { connection: 0, code: ResetCode::Aborted }),
        (true, Frame::Credit { highest: 9 }),
        (false, data(2, 0, b"x")),
        (false, Frame::Solution([0; 16])),
    ] {
        let (mut sim, mut spy) = hijacked(Config::default());
        sim.deliver(spy.packet(to_server, &[frame]));
        let victim = if to_server { &sim.server } else { &sim.client };
        assert_eq!(
            (victim.endpoint.counters().protocol_violations, victim.endpoint.tunnel_count()),
            (1, 0),
            "{frame:?}"
        );
    }
}

#[test]
fn acknowledging_blindly_is_caught_by_a_skipped_number() {
    let mut sim = Sim::with(classical());
    sim.start(Plan::sized(28, 10 << 20));
    sim.run_for(ms(170));
    let sent = sim.network.capture.iter().filter(|packet| !packet.is_to_server()).count() as u64;
    let mut frames = [0; 100];
    Ack::write(&mut Writer::new(&mut frames), Duration::ZERO, std::iter::once(0..sent - 5));
    sim.deliver(Spy::new(&sim).seal(true, &frames));
    assert_eq!(counters(&sim).protocol_violations, 1);
}

#[test]
fn malformed_rpc_resets_only_its_connection() {
    for rpc in [
        &[0, 0, 0, 0, 0, 0, 1, 9][..],
        &[1, 0x80, 9, 0, 0, 0, 0],
        &[1, 0x80, 1, 0, 1, 0, 0],
        &[1, 0x80, 1, 0, 0, 0, 2, 1, 0x1b],
    ] {
        let (mut sim, mut spy) = hijacked(Config::default());
        sim.deliver(spy.packet(true, &[data(2, 0, rpc)]));
        assert_eq!((counters(&sim).protocol_violations, tunnel(&sim.server).connections), (1, 1));
    }
}

#[test]
fn unknown_frames_and_rpcs_are_skipped() {
    let (mut sim, mut spy) = hijacked(Config::default());
    sim.deliver(spy.seal(true, &[0x55, 0, 2, 1, 2]));
    let unknown = [1, 0x11, 0x11, 0, 0, 0, 2, 1, 2];
    sim.deliver(spy.packet(
        true,
        &[data(0, 0, &unknown), data(2, 0, &[&unknown[..], &create(None), &unknown].concat())],
    ));
    assert_eq!((counters(&sim).protocol_violations, counters(&sim).connections_opened), (0, 2));
}

#[test]
fn gaps_are_capped_by_the_window_that_pays_for_them() {
    let (mut sim, mut spy) = hijacked(Config::default());
    for index in 0..INITIAL_WINDOW / WINDOW_PER_GAP + 10 {
        sim.deliver(spy.packet(true, &[data(1, 1000 + 2 * index, b"x")]));
    }
    assert_eq!(counters(&sim).dropped_over_cap, 10);
}

#[test]
fn second_key_for_a_generation_ends_the_tunnel() {
    let (mut sim, mut spy) = hijacked(Config::default());
    let announce =
        |byte| Frame::NextTid(Announcement { generation: 9, key: ClientKey([byte; 32]) });
    sim.deliver(spy.packet(true, &[announce(1), announce(1)]));
    assert_eq!(counters(&sim).protocol_violations, 0);
    sim.deliver(spy.packet(true, &[announce(2)]));
    assert_eq!(counters(&sim).protocol_violations, 1);
}

#[test]
fn new_users_wait_for_a_validated_address() {
    let mut sim = Sim::pair();
    sim.learn_record();
    sim.network.conditions = Conditions { to_client_blocked: true, ..Conditions::default() };
    sim.start(Plan::exchange());
    sim.run_for(RTT);
    let (mut spy, impostor) = (Spy::new(&sim), create(Some((Identity::of(&sim.user), [0; 32]))));
    for id in 2..50 {
        sim.deliver(spy.packet(true, &[data(id, 0, &impostor)]));
    }
    // Each that has been checked has been refused.
    assert_eq!(tunnel(&sim.server).connections, 49 - MAX_UNVALIDATED_USERS as usize);
}

#[test]
fn connections_past_the_memory_limit_are_refused_as_busy() {
    let limit = 10 * 2 * INITIAL_WINDOW;
    let mut sim = Sim::new(
        0,
        Config::default(),
        Config { max_memory: limit, ..Config::default() },
        &Version::ALL,
    );
    let flows = [(); 12].map(|()| sim.start(Plan { linger: seconds(1), ..Plan::exchange() }));
    sim.run_for(ms(500));
    // Two of the ten places are kept for other sources.
    assert_eq!(sim.server.endpoint.memory().1, limit / 10 * 8);
    let busy = Some(Outcome::Failed(Failure::Refused(ResetCode::Busy)));
    assert_eq!(flows.iter().filter(|flow| sim.finish(**flow).outcome == busy).count(), 4);
}

#[test]
fn announcements_are_capped() {
    let (mut sim, mut spy) = hijacked(Config::default());
    for generation in [1 << 40].into_iter().chain(1..50) {
        sim.deliver(spy.packet(
            true,
            &[Frame::NextTid(Announcement { generation, key: ClientKey([generation as u8; 32]) })],
        ));
    }
    assert_eq!(sim.server.claimed_ids(), 1 + MAX_ANNOUNCED_IDS);
}

#[test]
fn authenticator_from_another_connection_or_tunnel_is_worthless() {
    let mut sim = Sim::pair();
    sim.learn_record();
    sim.complete(Plan { with_user: true, ..Plan::exchange() });
    sim.run_for(2 * RTT);
    let mut same_tunnel = Spy::new(&sim);
    let frames = same_tunnel.open(&sim.network.capture[0]).unwrap();
    let Ok(Some(Frame::Data { bytes, .. })) = Frame::next(&mut Reader(&frames)) else { panic!() };

    sim.network.conditions = Conditions::outage();
    sim.start(Plan { own_tunnel: true, ..Plan::sized(2000, 0) });
    sim.run_for(ms(1));
    let (opened, mut other_tunnel) = (counters(&sim).connections_opened, Spy::new(&sim));
    sim.deliver(sim.network.capture.last().unwrap().clone());
    sim.deliver(other_tunnel.packet(true, &[data(1, 0, bytes)]));
    sim.deliver(same_tunnel.packet(true, &[data(2, 0, bytes)]));
    assert_eq!(
        (sim.server.endpoint.tunnel_count(), counters(&sim).connections_opened),
        (2, opened)
    );
    assert_eq!(sim.server.endpoint.connection_count(), 0);
}

#[test]
fn inventing_users_stops_at_a_puzzle() {
    let (mut sim, mut spy) = hijacked(Config::default());
    let user = Identity::of(&sim.user);
    for connection in 2..200 {
        sim.deliver(spy.packet(true, &[data(connection, 0, &create(Some((user, [0; 32]))))]));
    }
    assert_eq!(counters(&sim).tolls_posed, 1);
    assert!(tunnel(&sim.server).connections > 90, "the rest wait, unexamined");
}

#[test]
fn honest_client_that_opens_connections_too_fast_solves_puzzles_and_goes_on() {
    let mut sim = Sim::with(Config {
        connection_rate: RateLimiter::per_second(10, 10),
        tunnel_puzzle_bits: 8,
        ..Config::default()
    });
    let flows = [(); 100].map(|()| sim.start(Plan::exchange()));
    flows.into_iter().for_each(|flow| expect_clean(&mut sim, flow));
    assert_eq!(counters(&sim).tolls_posed, 9);
}

#[test]
fn garbage_from_the_peers_address_makes_the_tunnel_leave_its_id_and_other_garbage_does_not() {
    for (to_server, from_peer) in [(true, true), (false, true), (true, false)] {
        let mut sim = Sim::with(classical());
        let flow = hold_open(&mut sim, seconds(5));
        let mut garbage = Spy::new(&sim).seal(to_server, &[0; 50]);
        garbage.bytes[40] ^= 1;
        for _ in 0..1000 {
            sim.deliver(Packet {
                from: if from_peer { garbage.from } else { VICTIM },
                ..garbage.clone()
            });
        }
        expect_clean(&mut sim, flow);
        assert_eq!((counters(&sim).rekeys, counters(&sim).handshakes), (from_peer.into(), 2));
    }
}

#[test]
fn unvalidated_peers_cannot_reserve_the_memory_that_others_need() {
    let server = Config { max_memory: 100 * 2 * INITIAL_WINDOW, ..Config::default() };
    let mut sim = Sim::new(0, Config::default(), server, &Version::ALL);
    sim.learn_record();
    sim.network.conditions = Conditions::outage();
    sim.start(Plan { own_tunnel: true, abort_after: Some(ms(2)), ..Plan::exchange() });
    sim.run_for(ms(1));
    sim.deliver(Packet { from: VICTIM, ..sim.network.capture[0].clone() });
    let empty: Vec<_> = (2..200).map(|connection| data(connection, 0, b"")).collect();
    sim.deliver(Packet { from: VICTIM, ..Spy::new(&sim).packet(true, &empty) });

    sim.network.conditions = Conditions::default();
    assert_eq!(sim.complete(Plan::exchange()).outcome, Some(Outcome::Clean));
}

#[test]
fn one_tunnel_cannot_take_the_last_of_the_memory() {
    let (mut sim, mut spy) =
        hijacked(Config { max_memory: 100 * 2 * INITIAL_WINDOW, ..Config::default() });
    sim.deliver(
        spy.packet(true, &(2..200).map(|connection| data(connection, 0, b"")).collect::<Vec<_>>()),
    );
    sim.network.conditions = Conditions::default();
    let flow = sim.start(Plan { own_tunnel: true, ..Plan::exchange() });
    sim.run_for(2 * RTT);
    assert_eq!((sim.flows[flow].outcome, counters(&sim).connections_opened), (None, 2));
}

#[test]
fn peer_that_talks_but_never_acknowledges_grows_nothing() {
    let (mut sim, mut spy) = hijacked(Config::default());
    sim.deliver(spy.packet(true, &[data(2, 0, &create(None))]));
    for _ in 0..500 {
        sim.deliver(spy.packet(true, &[Frame::Ping]));
        sim.run_for(ms(200));
        assert!(tunnel(&sim.server).packets_in_flight < 100);
    }
}

#[test]
fn replayed_packets_and_garbage_under_an_announced_id_are_throttled_too() {
    for announced in [false, true] {
        let (mut sim, mut spy) = hijacked(Config::default());
        let key = ClientKey([7; 32]);
        let mut packet = spy.packet(true, &[Frame::NextTid(Announcement { generation: 60, key })]);
        sim.deliver(packet.clone());
        if announced {
            Header { id: TunnelId::of(&key), ..packet.header() }.write(&mut packet.bytes);
        }
        (0..1000).for_each(|_| sim.deliver(packet.clone()));
        assert_eq!(counters(&sim).ids_throttled, 1);
    }
}

#[test]
fn server_cannot_keep_a_client_checking_signatures() {
    let (mut sim, mut spy) = hijacked(Config::default());
    let host = sim.server.identity.clone().unwrap().0;
    let mut offset = 0;
    for not_after in 0..100 {
        let record = Record {
            identity: Identity::of(&host),
            ephemeral: [9; 32],
            slot: 0,
            versions: 3,
            min_first_packet: 1200,
            not_before: 0,
            not_after,
            one_time_ids: false,
            one_time_addresses: false,
            post_quantum: minimalt_proto::PostQuantum::Off,
        };
        let body = [&[1][..], &record.sign(&host)].concat();
        let rpc = [
            &RpcHeader { control: true, function: GIVE_CERT, len: body.len() as u32 }.encode()[..],
            &body,
        ]
        .concat();
        sim.deliver(spy.packet(false, &[data(0, offset, &rpc)]));
        offset += rpc.len() as u64;
    }
    assert!((1..=10).contains(&sim.client.endpoint.counters().records_verified));
}

#[test]
fn connections_that_never_send_their_create_are_evicted_like_any_others() {
    let (mut sim, mut spy) =
        hijacked(Config { max_memory: 128 * 2 * INITIAL_WINDOW, ..Config::default() });
    sim.deliver(
        spy.packet(true, &(2..200).map(|connection| data(connection, 0, b"")).collect::<Vec<_>>()),
    );
    // The real client would end the tunnel on hearing of connections that it never opened.
    sim.client.restart(sim.now());
    sim.run_for(RTT);
    sim.network.conditions = Conditions::default();
    for _ in 0..20 {
        let flow = sim.start(Plan { own_tunnel: true, linger: seconds(9), ..Plan::exchange() });
        sim.run_for(ms(300));
        assert!(sim.flows[flow].outcome.is_none());
    }
    assert_eq!(counters(&sim).connections_opened, 21);
    let evicted = counters(&sim).connections_evicted;
    assert!(evicted >= 16, "{evicted}");
    sim.complete(Plan { own_tunnel: true, service: "missing", ..Plan::exchange() });
    assert_eq!(counters(&sim).connections_evicted, evicted, "a refused call took another's place");
}

#[test]
fn announcing_the_key_of_another_does_not_keep_its_owner_out() {
    for (is_probe, puzzle_bits) in [(false, None), (false, Some(6)), (true, None)] {
        let (mut sim, mut spy) = hijacked(Config::default());
        if is_probe {
            sim.client.restart(sim.now());
            sim.run_for(ms(1));
        }
        sim.start(Plan { own_tunnel: true, ..Plan::exchange() });
        sim.run_for(ms(1));
        let key = FirstFields::read(&sim.network.capture.last().unwrap().bytes).key;
        sim.deliver(spy.packet(true, &[Frame::NextTid(Announcement { generation: 9, key })]));
        (sim.network.conditions, sim.server.puzzle_bits) = (Conditions::default(), puzzle_bits);
        sim.run_for(seconds(2));
        assert_eq!((counters(&sim).connections_opened, counters(&sim).protocol_violations), (2, 1));
    }
}

#[test]
fn corrupted_copy_of_a_rekey_takes_nothing_from_the_tunnel() {
    let mut sim = Sim::with(classical());
    let flow = hold_open(&mut sim, seconds(10));
    sim.run_for(seconds(1));
    sim.client.endpoint.rekey_all();
    sim.run_for(ms(1));
    let mut spoilt = Packet { from: VICTIM, ..sim.network.capture.last().unwrap().clone() };
    spoilt.bytes[200] ^= 1;
    sim.deliver(spoilt);
    expect_clean(&mut sim, flow);
    assert_eq!((counters(&sim).rekeys, counters(&sim).protocol_violations), (1, 0));
}

#[test]
fn stalled_streams_hold_no_more_than_is_reserved_for_them() {
    // The limit leaves little room to grow, and the simulator checks the heap at every step.
    let mut sim = Sim::with(Config { max_memory: 110 * 2 * INITIAL_WINDOW, ..Config::default() });
    let plan = Plan { stall: seconds(5), ..Plan::sized(200_000, 200_000) };
    sim.network.conditions.loss = 0.02;
    let flows = [(); 100].map(|()| sim.start(plan));
    let clean = flows.iter().filter(|flow| sim.finish(**flow).outcome == Some(Outcome::Clean));
    assert!(clean.count() > 50);
}
