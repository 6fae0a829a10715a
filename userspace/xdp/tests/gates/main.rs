//! Every case goes to the XDP gate, through the real verifier, and to the Rust gate. They must agree
//! on the counter, the worker and the reply's bytes. This also tests the gate's SipHash against
//! libsodium's. It needs root.

mod devices;
mod tokens;

use etherparse::{SlicedPacket, TransportSlice};
use minimalt_io::Counter::*;
use minimalt_io::*;
use minimalt_lab::{Disguise, Namespace, first_packet, shaped_packet, udp_frame};
use minimalt_proto::wire::header::{
    ClientKey, FirstFields, Kind, KnockKey, LONG_TERM_SLOT, Role, TunnelId,
};
use minimalt_proto::wire::puzzle::{Puzzle, Solution};
use minimalt_proto::{RateLimiter, Time};
use minimalt_xdp::*;
use std::net::SocketAddr;
use std::sync::Arc;

const KNOCK: KnockKey = KnockKey([9; 16]);
const WORKERS: u8 = 5;

/// So slow to refill that no test depends on the time.
fn only(packets: u64) -> RateLimiter {
    let cost_nanos = 1_000_000_000_000;
    RateLimiter { cost_nanos, burst_nanos: cost_nanos * packets }
}

struct Gates {
    steering: Arc<Steering>,
    program: Arc<Program>,
    /// A Rust gate with its own record of spent solutions, so that both gates can be asked about one.
    twin: Steering,
    secrets: Secrets,
    us: SocketAddr,
    peer: SocketAddr,
    other: SocketAddr,
    _socket: Arc<Socket>,
    _namespace: Namespace,
}

fn in_both_families(test: impl Fn(Gates)) {
    on_device(DeviceSettings::default(), test);
}

fn on_device(device: DeviceSettings, test: impl Fn(Gates)) {
    for addresses in [
        ["10.77.0.1:7400", "10.78.0.2:5000", "10.78.1.2:5000"],
        ["[fd77::1]:7400", "[fd78::2]:5000", "[fd78:1::2]:5000"],
    ] {
        let [us, peer, other] = addresses.map(|address| address.parse::<SocketAddr>().unwrap());
        let (namespace, program) =
            (Namespace::new().unwrap(), Arc::new(Program::load(2, 2).unwrap()));
        let socket = namespace.enter(|| program.prepare_test_runs(&device)).unwrap();
        let settings = Settings {
            port: us.port(),
            addresses: vec!["10.1.1.1".parse().unwrap(), us.ip()],
            puzzle_bits: 9,
            first_budget: only(100_000),
            solved_budget: only(100_000),
            stray_budget: only(2),
            ..Settings::new(true, WORKERS, 1)
        };
        let secrets = Secrets::random(KNOCK);
        let twin = Steering::new(settings.clone(), secrets, None).unwrap();
        let steering = Arc::new(Steering::new(settings, secrets, Some(program.clone())).unwrap());
        test(Gates {
            steering,
            program,
            twin,
            secrets,
            us,
            peer,
            other,
            _socket: socket,
            _namespace: namespace,
        });
    }
}

fn known(worker: u8) -> Decision {
    Decision::Steer { worker, mark: Mark::Known }
}

fn new_key() -> ClientKey {
    ClientKey(minimalt_sodium::random())
}

fn verdict(stats: GateStats) -> Counter {
    let counted: Vec<_> =
        Counter::ALL.into_iter().filter(|c| *c != SolutionsRefused && stats[*c] > 0).collect();
    assert_eq!(counted.len(), 1, "{counted:?}");
    counted[0]
}

impl Gates {
    fn configure(&self, edit: impl Fn(&mut Settings)) {
        self.steering.configure(&edit).and_then(|()| self.twin.configure(edit)).unwrap();
    }

    fn run_xdp(&self, frame: &[u8]) -> (GateStats, TestRun) {
        let before = self.program.stats();
        let run = self.program.test_run(frame, 1).unwrap();
        (self.program.stats().since(&before), run)
    }

    /// The reply must be a whole datagram back to the sender, with right checksums.
    fn read_reply(&self, source: SocketAddr, sent: &[u8], reply: &[u8]) -> [u8; 40] {
        let Some(TransportSlice::Udp(udp)) = SlicedPacket::from_ethernet(reply).unwrap().transport
        else {
            panic!()
        };
        assert_eq!(reply[12..], udp_frame(self.us, source, udp.payload())[12..]);
        assert_eq!((&reply[..6], &reply[6..12]), (&sent[6..12], &sent[..6]));
        udp.payload().try_into().unwrap()
    }

    #[track_caller]
    fn ask(&self, source: SocketAddr, packet: &[u8]) -> (Counter, Decision) {
        let frame = udp_frame(source, self.us, packet);
        let (counted, run) = self.run_xdp(&frame);
        let (decision, time) = match run.action {
            XdpAction::Drop => (Decision::Drop, now()),
            XdpAction::Redirect => {
                let mark = Mark::from_byte(run.frame[1]).unwrap();
                (Decision::Steer { worker: run.frame[0], mark }, now())
            }
            XdpAction::Transmit => {
                let reply = self.read_reply(source, &frame, &run.frame);
                let (ours, theirs) =
                    (now().as_nanos() / 1_000_000, Puzzle::from_packet(&reply).time);
                let same_millisecond = ours - u64::from((ours as u32).wrapping_sub(theirs));
                (Decision::Reply(reply), Time::from_nanos(same_millisecond * 1_000_000 + 999_999))
            }
            other => panic!("{other:?}"),
        };
        let spends = matches!(verdict(counted), PuzzlesSolved | AdmittedFollower | DroppedBudget)
            && FirstFields::read(packet).solution.is_some();
        let gate = if spends { self.twin.gate() } else { self.steering.gate() };
        let before = gate.stats();
        assert_eq!(gate.decide(0, time, source, packet), decision);
        assert_eq!(gate.stats().since(&before), counted);
        (verdict(counted), decision)
    }

    #[track_caller]
    fn expect(&self, source: SocketAddr, packet: &[u8], counter: Counter) {
        assert_eq!(self.ask(source, packet).0, counter);
    }

    fn solve(&self, key: ClientKey) -> Solution {
        let (_, Decision::Reply(reply)) = self.ask(self.peer, &first_packet(&KNOCK, key, 0, None))
        else {
            panic!()
        };
        Puzzle::from_packet(&reply).solve().unwrap()
    }

    fn claim(&self, role: Role, worker: u8) -> TunnelId {
        let id = TunnelId::of(&new_key());
        assert!(self.steering.table(worker).unwrap().claim(id.at(role), self.peer));
        id
    }
}

#[test]
fn table_of_kinds_and_lengths() {
    in_both_families(|gates| {
        let (served, called, unknown) =
            (gates.claim(Role::Server, 1), gates.claim(Role::Client, 2), TunnelId::from_bits(7));
        for (kind, id, len, counter, worker) in [
            (Kind::ToServer, served, 33, Steered, Some(1)),
            (Kind::ToServer, served, 1452, Steered, Some(1)),
            (Kind::First, served, 1200, Steered, Some(1)),
            (Kind::ToClient, called, 33, Steered, Some(2)),
            (Kind::Puzzle, called, 40, Steered, Some(2)),
            (Kind::Answer, called, 49, Steered, Some(2)),
            (Kind::ToClient, served, 100, DroppedUnknown, None),
            (Kind::Answer, served, 100, DroppedUnknown, None),
            (Kind::ToServer, called, 100, DroppedUnknown, None),
            (Kind::ToServer, unknown, 100, DroppedUnknown, None),
            (Kind::Puzzle, unknown, 40, DroppedUnknown, None),
            (Kind::First, unknown, 1200, DroppedKnock, None),
            (Kind::ToServer, served, 0, DroppedMalformed, None),
            (Kind::ToServer, served, 32, DroppedMalformed, None),
            (Kind::First, served, 1199, DroppedMalformed, None),
            (Kind::Puzzle, called, 41, DroppedMalformed, None),
            (Kind::Answer, called, 48, DroppedMalformed, None),
        ] {
            let decision = worker.map_or(Decision::Drop, known);
            assert_eq!(
                gates.ask(gates.peer, &shaped_packet(kind, id, len)),
                (counter, decision),
                "{kind:?} {len}"
            );
        }
        for reserved_kind in 5..8 {
            let mut packet = shaped_packet(Kind::ToServer, served, 100);
            packet[0] |= reserved_kind << 5;
            gates.expect(gates.peer, &packet, DroppedMalformed);
        }
        gates.expect(
            SocketAddr::new(gates.peer.ip(), 0),
            &shaped_packet(Kind::ToServer, served, 100),
            DroppedMalformed,
        );
    });
}

#[test]
fn knock_covers_id_nonce_version_and_slot_and_owners_are_spread() {
    in_both_families(|gates| {
        let packet = first_packet(&KNOCK, new_key(), 0, None);
        for at in (1..8).chain(11..16).chain(32..34).chain(88..96) {
            let mut altered = packet.clone();
            altered[at] ^= 1;
            gates.expect(gates.peer, &altered, DroppedKnock);
        }
        let decisions: Vec<_> = (0..200)
            .map(|_| gates.ask(gates.peer, &first_packet(&KNOCK, new_key(), 0, None)))
            .collect();
        assert!((0..WORKERS).all(|worker| {
            decisions.contains(&(AdmittedFirst, Decision::Steer { worker, mark: Mark::First }))
        }));
        gates.configure(|settings| settings.serving = false);
        gates.expect(gates.peer, &packet, DroppedUnknown);
    });
}

#[test]
fn other_sources_and_throttled_ids_get_a_small_budget() {
    in_both_families(|gates| {
        let (id, mut table) = (gates.claim(Role::Server, 0), gates.steering.table(0).unwrap());
        let packet = shaped_packet(Kind::ToServer, id, 100);
        gates.expect(gates.other, &packet, SteeredStray);
        gates.expect(SocketAddr::new(gates.peer.ip(), 5001), &packet, SteeredStray);
        gates.expect(gates.other, &packet, DroppedStray);
        gates.expect(gates.peer, &packet, Steered);
        table.update(id.at(Role::Server), gates.other, false);
        table.settle();
        gates.expect(gates.other, &packet, Steered);
        table.update(id.at(Role::Server), gates.other, true);
        table.settle();
        [SteeredStray, SteeredStray, DroppedStray]
            .into_iter()
            .for_each(|counter| gates.expect(gates.other, &packet, counter));
        table.release(id.at(Role::Server));
        table.settle();
        gates.expect(gates.other, &packet, DroppedUnknown);
    });
}

#[test]
fn id_in_use_is_never_overwritten_and_a_full_map_evicts_nothing() {
    in_both_families(|gates| {
        let ids = [(); 4].map(|()| gates.claim(Role::Server, 1));
        let mut table = gates.steering.table(2).unwrap();
        assert!(!table.claim(ids[0].at(Role::Server), gates.other));
        assert!(!table.claim(TunnelId::from_bits(7).at(Role::Server), gates.peer));
        gates.expect(
            gates.peer,
            &shaped_packet(Kind::ToServer, TunnelId::from_bits(7), 100),
            DroppedUnknown,
        );
        for id in ids {
            assert_eq!(
                gates.ask(gates.peer, &shaped_packet(Kind::ToServer, id, 100)),
                (Steered, known(1))
            );
        }
    });
}

#[test]
fn gate_turns_to_puzzles_past_its_budget_for_probes_too_but_rekeys_pass() {
    in_both_families(|gates| {
        gates.configure(|settings| settings.first_budget = only(2));
        for (slot, counter) in [
            (0, AdmittedFirst),
            (LONG_TERM_SLOT, AdmittedFirst),
            (0, PuzzlesPosed),
            (LONG_TERM_SLOT, PuzzlesPosed),
        ] {
            gates.expect(gates.peer, &first_packet(&KNOCK, new_key(), slot, None), counter);
        }
        let announced = new_key();
        assert!(
            gates
                .steering
                .table(0)
                .unwrap()
                .claim(TunnelId::of(&announced).at(Role::Server), gates.peer)
        );
        gates.expect(gates.peer, &first_packet(&KNOCK, announced, 0, None), Steered);
        gates.configure(|settings| settings.puzzle_mode = PuzzleMode::Never);
        gates.expect(gates.peer, &first_packet(&KNOCK, new_key(), 0, None), DroppedBudget);
    });
}

#[test]
fn solution_buys_three_agreements_and_a_first_flight_from_its_own_sender_while_it_is_fresh() {
    in_both_families(|gates| {
        gates.configure(|settings| {
            (settings.puzzle_mode, settings.solved_budget) = (PuzzleMode::Always, only(4))
        });
        let key = new_key();
        let solution = gates.solve(key);
        let with = |key, solution| first_packet(&KNOCK, key, 0, Some(solution));
        let dated = |age: i32| {
            let time = solution.time.wrapping_add_signed(-age);
            Solution::for_sender(
                gates.secrets.puzzle_key(time),
                TunnelId::of(&key),
                gates.peer,
                9,
                time,
            )
        };
        for (source, packet) in [
            (gates.other, with(key, solution)),
            (SocketAddr::new(gates.peer.ip(), 5001), with(key, solution)),
            (gates.peer, with(new_key(), solution)),
            (gates.peer, with(key, Solution { bits: 0, ..solution })),
            (gates.peer, with(key, Solution { secret: [0; 16], ..solution })),
            (gates.peer, with(key, dated(4001))),
            (gates.peer, with(key, dated(-60_000))),
        ] {
            gates.expect(source, &packet, PuzzlesPosed);
        }
        let solution = gates.solve(key);
        for counter in
            [&[PuzzlesSolved; 3][..], &[AdmittedFollower; 28], &[PuzzlesPosed; 2]].concat()
        {
            gates.expect(gates.peer, &with(key, solution), counter);
        }
        let key = new_key();
        let packet = with(key, gates.solve(key));
        [PuzzlesSolved, DroppedBudget, PuzzlesPosed]
            .into_iter()
            .for_each(|counter| gates.expect(gates.peer, &packet, counter));
    });
}

#[test]
fn only_a_right_solution_stands_for_the_knock() {
    in_both_families(|gates| {
        gates.configure(|settings| settings.puzzle_mode = PuzzleMode::Always);
        let (key, wrong_knock) = (new_key(), KnockKey([0; 16]));
        let solution = gates.solve(key);
        let with = |solution| first_packet(&wrong_knock, key, 0, Some(solution));
        gates.expect(gates.peer, &with(Solution { secret: [0; 16], ..solution }), DroppedKnock);
        gates.expect(gates.other, &with(solution), DroppedKnock);
        gates.expect(gates.peer, &with(solution), PuzzlesSolved);
        gates.configure(|settings| settings.puzzle_mode = PuzzleMode::Never);
        gates.expect(gates.peer, &with(solution), DroppedKnock);
    });
}

#[test]
fn released_id_stays_its_workers_until_both_gates_have_dropped_it() {
    in_both_families(|gates| {
        let [mut first, mut second] = [1, 2].map(|worker| gates.steering.table(worker).unwrap());
        let ids = [1, 2, 3, 4].map(TunnelId::from_bits);
        let keys = ids.map(|id| id.at(Role::Server));
        let owner = |id| gates.ask(gates.peer, &shaped_packet(Kind::ToServer, id, 100)).1;
        assert!(keys.iter().all(|key| first.claim(*key, gates.peer)));
        // This one is released before it is published.
        first.release(keys[0]);
        first.settle();
        keys[1..3].iter().for_each(|key| first.release(*key));
        assert!(!second.claim(keys[1], gates.peer));
        assert!(first.claim(keys[2], gates.peer) && second.claim(keys[1], gates.peer));
        second.settle();
        first.settle();
        assert_eq!(ids.map(owner), [Decision::Drop, known(2), known(1), known(1)]);
        first.release(keys[0]);
        first.release(keys[3]);
        first.settle();
        assert_eq!(owner(ids[3]), Decision::Drop);
    });
}

#[test]
fn blocked_prefixes_are_dropped_whatever_they_send() {
    in_both_families(|gates| {
        let prefix = if gates.us.is_ipv4() { "10.78.0.0/24" } else { "fd78::/32" }.parse().unwrap();
        let known = shaped_packet(Kind::ToServer, gates.claim(Role::Server, 0), 100);
        gates.steering.set_blocked(&[prefix], true).unwrap();
        gates.expect(gates.peer, &known, DroppedBlocked);
        gates.expect(gates.peer, &first_packet(&KNOCK, new_key(), 0, None), DroppedBlocked);
        gates.expect(gates.other, &known, SteeredStray);
        gates.steering.set_blocked(&[prefix], false).unwrap();
        gates.expect(gates.peer, &known, Steered);
    });
}

#[test]
fn seeded_random_frames_get_the_documented_verdict() {
    in_both_families(|gates| {
        fastrand::seed(7);
        gates.configure(|settings| settings.puzzle_mode = PuzzleMode::Always);
        let (known, headers_len) =
            (gates.claim(Role::Server, 0), udp_frame(gates.peer, gates.us, &[]).len());
        let expect = |frame: &[u8], counter, action| {
            let (counted, run) = gates.run_xdp(frame);
            assert_eq!((verdict(counted), run.action), (counter, action), "{frame:02x?}");
            assert_eq!(run.frame, frame);
        };
        for _ in 0..2000 {
            let packet = match fastrand::u8(..3) {
                0 => first_packet(&KNOCK, new_key(), 0, None),
                1 => shaped_packet(Kind::ToServer, known, fastrand::usize(1..1400)),
                _ => (0..fastrand::usize(1..1400)).map(|_| fastrand::u8(..)).collect(),
            };
            assert_ne!(gates.ask(gates.peer, &packet).0, AdmittedFirst);

            let frame = udp_frame(gates.peer, gates.us, &packet);
            let elsewhere =
                [SocketAddr::new(gates.us.ip(), 7401), SocketAddr::new(gates.other.ip(), 7400)];
            let not_ours = elsewhere.map(|to| udp_frame(gates.peer, to, &packet));
            for frame in
                Disguise::ALL.iter().flat_map(|disguise| disguise.apply(&frame)).chain(not_ours)
            {
                expect(&frame, Passed, XdpAction::Pass);
            }
            expect(&frame[..fastrand::usize(14..headers_len)], Passed, XdpAction::Pass);
            expect(
                &frame[..fastrand::usize(headers_len..frame.len())],
                DroppedMalformed,
                XdpAction::Drop,
            );

            let mut damaged = frame;
            damaged[fastrand::usize(12..headers_len)] = fastrand::u8(..);
            let (counted, run) = gates.run_xdp(&damaged);
            assert!(run.action != XdpAction::Aborted && verdict(counted) != AdmittedFirst);
        }
        let impossible = if gates.us.is_ipv4() {
            ["224.0.0.1:9", "127.0.0.1:9"]
        } else {
            ["[ff02::1]:9", "[::ffff:10.78.0.2]:9"]
        };
        for source in impossible {
            let frame = udp_frame(
                source.parse().unwrap(),
                gates.us,
                &first_packet(&KNOCK, new_key(), 0, None),
            );
            expect(&frame, DroppedMalformed, XdpAction::Drop);
        }
        let merged = |id| udp_frame(gates.peer, gates.us, &shaped_packet(Kind::ToServer, id, 2900));
        expect(&merged(known), PassedMerged, XdpAction::Pass);
        expect(&merged(TunnelId::from_bits(7)), DroppedUnknown, XdpAction::Drop);
    });
}
