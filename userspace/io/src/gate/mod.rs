//! The gate for packets that the kernel's gate has not seen: `bpf/gate.c` in Rust. All workers share
//! it, without a lock.

mod settings;
mod solutions;
mod stats;

pub use settings::{PuzzleMode, Secrets, Settings};
pub use solutions::SolutionMemory;
pub use stats::{Counter, GateStats};

use crate::bindings::{
    self, CLOCK_SKEW_MS, SAMPLE_EVERY, SAMPLES, SOLUTION_AGREEMENTS, SOLUTION_LIFETIME_MS,
    SOLUTION_PACKETS, mlt_address, mlt_sample, mlt_tunnel,
};
use arc_swap::ArcSwap;
use bytemuck::Zeroable;
use foldhash::HashSet;
use minimalt_proto::wire::header::{
    FirstFields, GateKey, Header, Kind, KnockKey, PUZZLE_PACKET, TunnelId,
};
use minimalt_proto::wire::prefix::Prefix;
use minimalt_proto::wire::puzzle::{Solution, address_bytes};
use minimalt_proto::wire::token::{Token, WINDOW_WORDS};
use minimalt_proto::{RateLimiter, Time};
use parking_lot::Mutex;
use solutions::Solutions;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

const PUZZLE_HOLD: Duration = Duration::from_nanos(bindings::PUZZLE_HOLD_NS);
const PUZZLE_HOLD_STEP: Duration = Duration::from_nanos(bindings::PUZZLE_HOLD_STEP_NS);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Decision {
    Drop,
    Steer { worker: u8, mark: Mark },
    Reply([u8; PUZZLE_PACKET]),
}

/// Why a gate admitted a packet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mark {
    /// A worker owns its ID.
    Known = bindings::MARK_KNOWN as isize,
    /// It may cost a key agreement. Its worker is only a suggestion.
    First = bindings::MARK_FIRST as isize,
    /// A later packet of a first flight with a solution. It may not cost a key agreement.
    Follower = bindings::MARK_FOLLOWER as isize,
    /// The worker must answer it with a puzzle, since the XDP gate cannot send on this device.
    Puzzle = bindings::MARK_PUZZLE as isize,
}

impl Mark {
    #[inline]
    pub fn from_byte(byte: u8) -> Option<Self> {
        let all = [Self::Known, Self::First, Self::Follower, Self::Puzzle];
        all.into_iter().find(|mark| *mark as u8 == byte)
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
    /// Whether the solution is right and fresh. It may still be used up.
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

pub(crate) struct TunnelEntry {
    pub value: mlt_tunnel,
    /// Replaces the field of `value`, which workers could not share.
    stray_repaid: AtomicU64,
}

impl TunnelEntry {
    pub fn new(peer: SocketAddr, worker: u8, throttled: bool) -> Self {
        let value = mlt_tunnel {
            peer: mlt_address { bytes: address_bytes(peer.ip()) },
            peer_port: peer.port(),
            worker,
            throttled: throttled.into(),
            ..Zeroable::zeroed()
        };
        Self { value, stray_repaid: AtomicU64::new(0) }
    }

    pub fn for_prefix(peer: Prefix, worker: u8) -> Self {
        let mut entry = Self::new((peer.network(), 0).into(), worker, false);
        entry.value.prefix_length = peer.length().into();
        entry
    }

    fn trusts(&self, source: SocketAddr) -> bool {
        let mlt_tunnel { peer, peer_port, throttled, prefix_length, .. } = self.value;
        if prefix_length != 0 {
            let [peer, source] = [peer.bytes, address_bytes(source.ip())].map(u128::from_be_bytes);
            return (peer ^ source) >> (128 - prefix_length) == 0;
        }
        peer.bytes == address_bytes(source.ip()) && peer_port == source.port() && throttled == 0
    }

    fn steer(&self, settings: &Settings, now: Time, source: SocketAddr) -> (Counter, Decision) {
        let steer = Decision::Steer { worker: self.value.worker, mark: Mark::Known };
        if self.trusts(source) {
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
    pub(crate) tunnels: Table<TunnelEntry>,
    /// The spent tokens of each tunnel that uses one-time IDs.
    pub(crate) windows: Table<[AtomicU64; WINDOW_WORDS]>,
    first_repaid: AtomicU64,
    solved_repaid: AtomicU64,
    puzzles_until: AtomicU64,
    solutions: Solutions,
    stats: Box<[WorkerStats]>,
    /// Workers only try this lock, and skip the sample if it is held.
    pub(crate) samples: Mutex<[mlt_sample; SAMPLES as usize]>,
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
    pub(crate) fn new(
        settings: Settings,
        secrets: Secrets,
        solutions: Option<SolutionMemory>,
    ) -> Self {
        Self {
            stats: (0..settings.workers).map(|_| WorkerStats::default()).collect(),
            rules: ArcSwap::from_pointee(Rules { settings, secrets, blocked: Arc::default() }),
            tunnels: Table::default(),
            windows: Table::default(),
            first_repaid: AtomicU64::new(0),
            solved_repaid: AtomicU64::new(0),
            puzzles_until: AtomicU64::new(0),
            solutions: Solutions::new(solutions),
            samples: Mutex::new([mlt_sample::zeroed(); SAMPLES as usize]),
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

    pub(crate) fn owner(&self, key: GateKey) -> Option<u8> {
        self.tunnels.pin().get(&key).map(|entry| entry.value.worker)
    }

    /// Only for a first packet whose knock has been checked.
    pub(crate) fn puzzle_for(
        &self,
        now: Time,
        source: SocketAddr,
        packet: &[u8],
    ) -> Option<[u8; PUZZLE_PACKET]> {
        Some(self.rules.load().pose(now, source, Header::parse(packet)?.id))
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
        let (total, every) = (count(counter), u64::from(SAMPLE_EVERY));
        if total % every == 0
            && !matches!(decision, Decision::Steer { .. })
            && let Some(mut samples) = self.samples.try_lock()
        {
            let source = mlt_address { bytes: address_bytes(source.ip()) };
            let sample = mlt_sample { source, time_ns: now.as_nanos() };
            samples[(total / every % u64::from(SAMPLES)) as usize] = sample;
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
            Some(entry) => entry.steer(&rules.settings, now, source),
            None => self.by_unknown_id(&rules, now, source, &header, packet),
        }
    }

    /// Ignores any owner of the ID, and does not count the packet again.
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
        // Puzzles go only to senders with a valid knock, so a solution replaces the knock.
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
        let Some(content) = rules.secrets.tokens.open(&token) else {
            return (Counter::DroppedTokenForged, Decision::Drop);
        };
        let (key, tunnels, windows) =
            (content.tunnel.gate_key(), self.tunnels.pin(), self.windows.pin());
        let Some((entry, window)) = tunnels.get(&key).zip(windows.get(&key)) else {
            return (Counter::DroppedUnknown, Decision::Drop);
        };
        if rules.blocks(source) {
            return (Counter::DroppedBlocked, Decision::Drop);
        }
        let word = &window[content.window_index()];
        let Some(spent) = content.spend(word.load(Relaxed)) else {
            return (Counter::DroppedTokenSpent, Decision::Drop);
        };
        // Only the peer's packets spend tokens. If two workers race, one passes once more.
        if entry.trusts(source) {
            word.store(spent, Relaxed);
        }
        entry.steer(&rules.settings, now, source)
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
            Some(uses) if uses > SOLUTION_AGREEMENTS.into() => {
                (Counter::AdmittedFollower, Mark::Follower)
            }
            Some(_) if take(&settings.solved_budget, &self.solved_repaid, now) => {
                (Counter::PuzzlesSolved, Mark::First)
            }
            Some(_) => {
                // Use the solution up, or the rest of its flight would bypass the budget.
                spend(SOLUTION_PACKETS);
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
