//! The gate for packets that come through the kernel socket: `bpf/gate.c` in Rust. All workers
//! share it, without a lock.

use crate::maps::{
    Counter, GateStats, Peer, PuzzleMode, SAMPLES, SampleValue, Secrets, Settings, TunnelValue,
};
use crate::solutions::{self, Solutions};
use arc_swap::ArcSwap;
use foldhash::HashSet;
use minimalt_proto::wire::header::{
    FirstFields, GateKey, Header, Kind, KnockKey, PUZZLE_PACKET, TunnelId,
};
use minimalt_proto::wire::puzzle::{Solution, address_bytes};
use minimalt_proto::wire::token::{Token, WINDOW_WORDS};
use minimalt_proto::{RateLimiter, Time};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

const CLOCK_SKEW_MS: u32 = 100;
const PUZZLE_HOLD: Duration = Duration::from_secs(2);
/// Every worker reads that time, so it is written only when it moves by this much.
const PUZZLE_HOLD_STEP: Duration = Duration::from_millis(50);
const SAMPLE_EVERY: u64 = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Decision {
    Drop,
    Steer { worker: u8, mark: Mark },
    Reply([u8; PUZZLE_PACKET]),
}

/// Why a gate let a packet in. `bpf/deliver.h` has the same list.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mark {
    /// Its ID has an owner.
    Known,
    /// It may cost a key agreement. Its worker is only a suggestion.
    First,
    /// It is from the rest of a solved first flight, and may not cost one.
    Follower,
    /// It is to be answered with a puzzle, which the device cannot send.
    Puzzle,
}

impl Mark {
    pub fn from_byte(byte: u8) -> Option<Self> {
        [Self::Known, Self::First, Self::Follower, Self::Puzzle].get(usize::from(byte)).copied()
    }
}

#[derive(Clone)]
pub(crate) struct Rules {
    pub settings: Settings,
    pub secrets: Secrets,
    /// For each prefix length, the blocked prefixes shifted down.
    pub blocked: Arc<BTreeMap<u8, HashSet<u128>>>,
}

impl Rules {
    /// Whether the solution is right and fresh. It may be spent all the same.
    fn accepts(&self, offered: &Solution, now: Time, source: SocketAddr, header: &Header) -> bool {
        let Solution { bits, time, secret } = offered;
        let expected = || {
            Solution::for_sender(self.secrets.puzzle_key(*time), header.id, source, *bits, *time)
        };
        self.settings.puzzle_mode != PuzzleMode::Never
            && milliseconds(now).wrapping_add(CLOCK_SKEW_MS).wrapping_sub(*time)
                <= solutions::LIFETIME_MS + CLOCK_SKEW_MS
            && minimalt_sodium::equal(&expected().secret, secret)
    }

    fn pose(&self, now: Time, source: SocketAddr, id: TunnelId) -> [u8; PUZZLE_PACKET] {
        let (time, bits) = (milliseconds(now), self.settings.puzzle_bits);
        let solution = Solution::for_sender(self.secrets.puzzle_key(time), id, source, bits, time);
        solution.puzzle().to_packet(id)
    }

    fn blocks(&self, source: SocketAddr) -> bool {
        let address = address_bytes(source.ip());
        self.blocked.iter().any(|(length, held)| held.contains(&prefix(address, *length)))
    }
}

pub(crate) struct Route {
    pub value: Peer,
    stray_repaid: AtomicU64,
}

impl From<TunnelValue> for Route {
    fn from(value: TunnelValue) -> Self {
        Self { value: value.peer, stray_repaid: AtomicU64::new(0) }
    }
}

impl Route {
    fn steer(&self, settings: &Settings, now: Time, source: SocketAddr) -> (Counter, Decision) {
        let steer = Decision::Steer { worker: self.value.worker, mark: Mark::Known };
        if self.value.trusts(source) {
            (Counter::Steered, steer)
        } else if take(&settings.stray_budget, &self.stray_repaid, now) {
            (Counter::SteeredStray, steer)
        } else {
            (Counter::DroppedStray, Decision::Drop)
        }
    }
}

type Table<V> = papaya::HashMap<GateKey, V, foldhash::fast::RandomState>;

/// Aligned so that workers share no cache line.
#[repr(align(128))]
#[derive(Default)]
struct WorkerStats([AtomicU64; Counter::ALL.len()]);

pub struct Gate {
    pub(crate) rules: ArcSwap<Rules>,
    pub(crate) tunnels: Table<Route>,
    /// For each slot, the tokens that are spent.
    pub(crate) windows: Table<[AtomicU64; WINDOW_WORDS]>,
    first_repaid: AtomicU64,
    solved_repaid: AtomicU64,
    puzzles_until: AtomicU64,
    solutions: Solutions,
    stats: Box<[WorkerStats]>,
    /// Workers only try this lock, and skip the sample if it is held.
    pub(crate) samples: Mutex<[SampleValue; SAMPLES as usize]>,
}

pub(crate) fn milliseconds(time: Time) -> u32 {
    (time.as_nanos() / 1_000_000) as u32
}

pub(crate) fn prefix(address: [u8; 16], length: u8) -> u128 {
    u128::from_be_bytes(address).unbounded_shr(128 - u32::from(length))
}

fn take(budget: &RateLimiter, repaid: &AtomicU64, now: Time) -> bool {
    let spend = |nanos| {
        let mut time = Time::from_nanos(nanos);
        budget.take(&mut time, now).then(|| time.as_nanos())
    };
    repaid.fetch_update(Relaxed, Relaxed, spend).is_ok()
}

impl Gate {
    pub(crate) fn new(settings: Settings, secrets: Secrets, solutions: Solutions) -> Self {
        Self {
            stats: (0..settings.workers).map(|_| WorkerStats::default()).collect(),
            rules: ArcSwap::from_pointee(Rules { settings, secrets, blocked: Arc::default() }),
            tunnels: Table::default(),
            windows: Table::default(),
            first_repaid: AtomicU64::new(0),
            solved_repaid: AtomicU64::new(0),
            puzzles_until: AtomicU64::new(0),
            solutions,
            samples: Mutex::new([SampleValue { source: [0; 16], time_ns: 0 }; SAMPLES as usize]),
        }
    }

    pub fn stats(&self) -> GateStats {
        self.stats
            .iter()
            .map(|worker| GateStats(worker.0.each_ref().map(|n| n.load(Relaxed))))
            .sum()
    }

    pub(crate) fn puzzles_until(&self) -> Time {
        Time::from_nanos(self.puzzles_until.load(Relaxed))
    }

    /// The worker that has the packet's ID now. `None` for a token too.
    pub(crate) fn owner_of(&self, packet: &[u8]) -> Option<u8> {
        self.tunnels.pin().get(&Header::parse(packet)?.gate_key()).map(|route| route.value.worker)
    }

    /// The puzzle for a first packet that has knocked.
    pub(crate) fn pose(&self, now: Time, source: SocketAddr, id: TunnelId) -> [u8; PUZZLE_PACKET] {
        self.rules.load().pose(now, source, id)
    }

    /// `reader` is the worker that calls, and the only one to touch its counters.
    pub fn decide(&self, reader: u8, now: Time, source: SocketAddr, packet: &[u8]) -> Decision {
        let count = |counter: Counter| {
            let cell = &self.stats[usize::from(reader)].0[counter as usize];
            let value = cell.load(Relaxed) + 1;
            cell.store(value, Relaxed);
            value
        };
        let (counter, decision) = self.classify(now, source, packet);
        if counter == Counter::PuzzlesPosed && FirstFields::read(packet).solution.is_some() {
            count(Counter::SolutionsRefused);
        }
        let total = count(counter);
        if total % SAMPLE_EVERY == 0
            && !matches!(decision, Decision::Steer { .. })
            && let Ok(mut samples) = self.samples.try_lock()
        {
            let sample =
                SampleValue { source: address_bytes(source.ip()), time_ns: now.as_nanos() };
            samples[(total / SAMPLE_EVERY % u64::from(SAMPLES)) as usize] = sample;
        }
        decision
    }

    fn classify(&self, now: Time, source: SocketAddr, packet: &[u8]) -> (Counter, Decision) {
        if source.port() == 0 {
            return (Counter::DroppedMalformed, Decision::Drop);
        }
        let Some(header) = Header::parse(packet) else {
            return self.by_token(now, source, packet);
        };
        let rules = self.rules.load();
        match self.tunnels.pin().get(&header.gate_key()) {
            Some(_) if rules.blocks(source) => (Counter::DroppedBlocked, Decision::Drop),
            Some(route) => route.steer(&rules.settings, now, source),
            None => self.by_unknown_id(&rules, now, source, &header, packet),
        }
    }

    /// For a packet that has been counted already.
    pub(crate) fn decide_as_new(&self, now: Time, source: SocketAddr, packet: &[u8]) -> Decision {
        let decide =
            |header| self.by_unknown_id(&self.rules.load(), now, source, &header, packet).1;
        Header::parse(packet).map_or(Decision::Drop, decide)
    }

    fn by_unknown_id(
        &self,
        rules: &Rules,
        now: Time,
        source: SocketAddr,
        header: &Header,
        packet: &[u8],
    ) -> (Counter, Decision) {
        if header.kind != Kind::First || !rules.settings.serving {
            return (Counter::DroppedUnknown, Decision::Drop);
        }
        let solution = FirstFields::read(packet)
            .solution
            .filter(|offered| rules.accepts(offered, now, source, header));
        // A puzzle is posed only to an ID and source that knocked, so its solution is a knock.
        if solution.is_none() && !KnockKey(rules.secrets.knock).admits(packet) {
            return (Counter::DroppedKnock, Decision::Drop);
        }
        if rules.blocks(source) {
            return (Counter::DroppedBlocked, Decision::Drop);
        }
        self.new_tunnel(rules, now, source, header, solution)
    }

    fn by_token(&self, now: Time, source: SocketAddr, packet: &[u8]) -> (Counter, Decision) {
        let rules = self.rules.load();
        let Some(token) = Token::of(packet).filter(|_| rules.settings.one_time_ids) else {
            return (Counter::DroppedMalformed, Decision::Drop);
        };
        let Some(stub) = rules.secrets.tokens.open(&token) else {
            return (Counter::DroppedTokenForged, Decision::Drop);
        };
        let (key, tunnels, windows) =
            (stub.tunnel.gate_key(), self.tunnels.pin(), self.windows.pin());
        let Some((route, window)) = tunnels.get(&key).zip(windows.get(&key)) else {
            return (Counter::DroppedUnknown, Decision::Drop);
        };
        if rules.blocks(source) {
            return (Counter::DroppedBlocked, Decision::Drop);
        }
        let word = &window[stub.window_index()];
        let Some(spent) = stub.spend(word.load(Relaxed)) else {
            return (Counter::DroppedTokenSpent, Decision::Drop);
        };
        // Only the peer spends, and its packets reach one socket.
        if route.value.trusts(source) {
            word.store(spent, Relaxed);
        }
        route.steer(&rules.settings, now, source)
    }

    fn new_tunnel(
        &self,
        rules: &Rules,
        now: Time,
        source: SocketAddr,
        header: &Header,
        solution: Option<Solution>,
    ) -> (Counter, Decision) {
        let Rules { settings, secrets, .. } = rules;
        let spend = |more| self.solutions.spend(solution.as_ref()?, milliseconds(now), more);
        let (counter, mark) = match spend(1) {
            Some(uses) if uses > solutions::AGREEMENTS => {
                (Counter::AdmittedFollower, Mark::Follower)
            }
            Some(_) if take(&settings.solved_budget, &self.solved_repaid, now) => {
                (Counter::PuzzlesSolved, Mark::First)
            }
            Some(_) => {
                // Or its followers would come in outside any budget.
                spend(solutions::PACKETS);
                return (Counter::DroppedBudget, Decision::Drop);
            }
            None => match self.judge_unsolved(settings, now) {
                Counter::AdmittedFirst => (Counter::AdmittedFirst, Mark::First),
                posed @ Counter::PuzzlesPosed => {
                    return (posed, Decision::Reply(rules.pose(now, source, header.id)));
                }
                dropped => return (dropped, Decision::Drop),
            },
        };
        let worker = secrets.first_owner(header.id, settings.workers);
        (counter, Decision::Steer { worker, mark })
    }

    fn judge_unsolved(&self, settings: &Settings, now: Time) -> Counter {
        let within_budget = take(&settings.first_budget, &self.first_repaid, now);
        if !within_budget && settings.puzzle_mode == PuzzleMode::Never {
            return Counter::DroppedBudget;
        }
        if !within_budget && self.puzzles_until() + PUZZLE_HOLD_STEP < now + PUZZLE_HOLD {
            self.puzzles_until.store((now + PUZZLE_HOLD).as_nanos(), Relaxed);
        }
        match settings.puzzle_mode {
            PuzzleMode::Always => Counter::PuzzlesPosed,
            PuzzleMode::Auto if now < self.puzzles_until() => Counter::PuzzlesPosed,
            _ => Counter::AdmittedFirst,
        }
    }
}
