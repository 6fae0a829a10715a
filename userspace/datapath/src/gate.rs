//! The gate for packets that come through the kernel socket: `bpf/gate.c` in Rust. All workers
//! share it, without a lock.

use crate::maps::{
    Counter, GateStats, Peer, PuzzleMode, SAMPLES, SOLUTION_BUCKETS, SOLUTION_WAYS, SampleValue,
    Secrets, Settings, TunnelValue,
};
use arc_swap::ArcSwap;
use foldhash::HashSet;
use minimalt_proto::wire::header::{FirstFields, GateKey, Header, Kind, KnockKey, PUZZLE_PACKET};
use minimalt_proto::wire::puzzle::{Solution, address_bytes};
use minimalt_proto::wire::token::{Token, WINDOW_WORDS};
use minimalt_proto::{Budget, Time};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

const SOLUTION_LIFETIME_MS: u32 = 4000;
const CLOCK_SKEW_MS: u32 = 100;
const SOLUTION_USES: u64 = 3;
const PUZZLE_HOLD: Duration = Duration::from_secs(2);
const SAMPLE_EVERY: u64 = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Decision {
    Drop,
    Steer { worker: u8 },
    Reply([u8; PUZZLE_PACKET]),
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
                <= SOLUTION_LIFETIME_MS + CLOCK_SKEW_MS
            && minimalt_sodium::equal(&expected().secret, secret)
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
        let steer = Decision::Steer { worker: self.value.worker };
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
    solutions: Box<[[AtomicU64; SOLUTION_WAYS]]>,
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

fn take(budget: &Budget, repaid: &AtomicU64, now: Time) -> bool {
    let spend = |nanos| {
        let mut time = Time::from_nanos(nanos);
        budget.take(&mut time, now).then(|| time.as_nanos())
    };
    repaid.fetch_update(Relaxed, Relaxed, spend).is_ok()
}

impl Gate {
    pub(crate) fn new(settings: Settings, secrets: Secrets) -> Self {
        Self {
            stats: (0..settings.workers).map(|_| WorkerStats::default()).collect(),
            rules: ArcSwap::from_pointee(Rules { settings, secrets, blocked: Arc::default() }),
            tunnels: Table::default(),
            windows: Table::default(),
            first_repaid: AtomicU64::new(0),
            solved_repaid: AtomicU64::new(0),
            puzzles_until: AtomicU64::new(0),
            solutions: (0..SOLUTION_BUCKETS).map(|_| Default::default()).collect(),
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
        let (rules, tunnels) = (self.rules.load(), self.tunnels.pin());
        let route = tunnels.get(&header.gate_key());
        let mut solution = None;
        if route.is_none() {
            if header.kind != Kind::First || !rules.settings.serving {
                return (Counter::DroppedUnknown, Decision::Drop);
            }
            solution = FirstFields::read(packet)
                .solution
                .filter(|offered| rules.accepts(offered, now, source, &header));
            // A puzzle is posed only to an ID and source that knocked, so its solution is a knock.
            if solution.is_none() && !KnockKey(rules.secrets.knock).admits(packet) {
                return (Counter::DroppedKnock, Decision::Drop);
            }
        }
        if rules.blocks(source) {
            return (Counter::DroppedBlocked, Decision::Drop);
        }
        match route {
            Some(route) => route.steer(&rules.settings, now, source),
            None => self.new_tunnel(&rules, now, source, &header, solution),
        }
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
            (stub.slot.gate_key(), self.tunnels.pin(), self.windows.pin());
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
        Rules { settings, secrets, .. }: &Rules,
        now: Time,
        source: SocketAddr,
        header: &Header,
        solution: Option<Solution>,
    ) -> (Counter, Decision) {
        let (now_ms, mode) = (milliseconds(now), settings.puzzle_mode);
        let admitted = if solution.is_some_and(|solution| self.spend(&solution, now_ms)) {
            if !take(&settings.solved_budget, &self.solved_repaid, now) {
                return (Counter::DroppedBudget, Decision::Drop);
            }
            Counter::PuzzlesSolved
        } else {
            let within_budget = take(&settings.first_budget, &self.first_repaid, now);
            if mode == PuzzleMode::Never && !within_budget {
                return (Counter::DroppedBudget, Decision::Drop);
            }
            if !within_budget {
                self.puzzles_until.store((now + PUZZLE_HOLD).as_nanos(), Relaxed);
            }
            if mode == PuzzleMode::Always
                || (mode == PuzzleMode::Auto && now < self.puzzles_until())
            {
                let secret = Solution::for_sender(
                    secrets.puzzle_key(now_ms),
                    header.id,
                    source,
                    settings.puzzle_bits,
                    now_ms,
                );
                let reply = secret.puzzle().to_packet(header.id);
                return (Counter::PuzzlesPosed, Decision::Reply(reply));
            }
            Counter::AdmittedFirst
        };
        (admitted, Decision::Steer { worker: secrets.first_owner(header.id, settings.workers) })
    }

    /// Counts a use of a verified solution. It is bound to a source, which always reaches the same
    /// socket, so no two workers spend it at once.
    fn spend(&self, solution: &Solution, now_ms: u32) -> bool {
        let high = (u128::from_le_bytes(solution.secret) >> 64) as u64;
        let bucket = &self.solutions[high as usize % SOLUTION_BUCKETS];
        let unused = u64::from(solution.time) << 32 | high >> 32 & !3;
        if let Some(way) = bucket.iter().find(|way| way.load(Relaxed) & !3 == unused) {
            let spend = |held: u64| (held & 3 < SOLUTION_USES).then_some(held + 1);
            return way.fetch_update(Relaxed, Relaxed, spend).is_ok();
        }
        let occupy = |held: u64| {
            let age = now_ms.wrapping_sub((held >> 32) as u32).cast_signed().unsigned_abs();
            (held == 0 || age > SOLUTION_LIFETIME_MS).then_some(unused + 1)
        };
        bucket.iter().any(|way| way.fetch_update(Relaxed, Relaxed, occupy).is_ok())
    }
}
