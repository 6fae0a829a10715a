//! The structs of `bpf/maps.h`. The Rust gate uses the same ones.

use minimalt_proto::RateLimiter;
use minimalt_proto::limits::MAX_JUMBO_PACKET;
use minimalt_proto::wire::header::{KnockKey, TunnelId};
use minimalt_proto::wire::puzzle::address_bytes;
use minimalt_proto::wire::token::{TokenKey, TokenKeys};
use minimalt_sodium::{random, siphash64};
use std::net::{IpAddr, SocketAddr};

pub const MAX_ADDRESSES: usize = 16;
pub const MAX_DEVICES: u16 = 32;
pub const MAX_QUEUES: u32 = 256;
const VLAN_IDS: usize = 4096;
pub const SAMPLES: u32 = 256;
const PUZZLE_KEY_PERIOD_BITS: u32 = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PuzzleMode {
    Auto = 0,
    Always = 1,
    Never = 2,
}

/// What both gates obey.
#[derive(Debug, Clone)]
pub struct Settings {
    pub port: u16,
    /// The XDP gate leaves packets for any other address to the kernel.
    pub addresses: Vec<IpAddr>,
    /// Whether first packets are taken at all.
    pub serving: bool,
    pub workers: u8,
    pub puzzle_mode: PuzzleMode,
    pub puzzle_bits: u8,
    /// Unsolved first packets, past which puzzles begin.
    pub first_budget: RateLimiter,
    pub solved_budget: RateLimiter,
    /// For each ID: packets from elsewhere than its peer, and all while it is throttled.
    pub stray_budget: RateLimiter,
    /// Without it, a token is an unknown kind.
    pub one_time_ids: bool,
    /// For each CPU and device: first packets that the XDP gate hands up for the daemon to pose
    /// their puzzles.
    pub hand_up_budget: RateLimiter,
    /// The longest packet that every AF_XDP socket takes.
    pub max_packet: usize,
}

impl Settings {
    pub fn new(serving: bool, workers: u8, first_packets_per_second: u32) -> Self {
        let burst = (first_packets_per_second / 20).max(16);
        let budget = RateLimiter::per_second(first_packets_per_second, burst);
        Self {
            port: 0,
            addresses: Vec::new(),
            serving,
            workers,
            puzzle_mode: PuzzleMode::Auto,
            puzzle_bits: 0,
            first_budget: budget,
            solved_budget: budget,
            stray_budget: RateLimiter::per_second(200, 64),
            one_time_ids: false,
            hand_up_budget: RateLimiter::per_second(50_000, 256),
            max_packet: MAX_JUMBO_PACKET,
        }
    }

    pub(crate) fn to_map(&self, blocking: bool) -> ConfigValue {
        let mut addresses = [[0; 16]; MAX_ADDRESSES];
        addresses.iter_mut().zip(&self.addresses).for_each(|(to, from)| *to = address_bytes(*from));
        let budgets = [self.first_budget, self.solved_budget, self.stray_budget];
        ConfigValue {
            port: self.port,
            serving: self.serving.into(),
            puzzle_mode: self.puzzle_mode as u8,
            puzzle_bits: self.puzzle_bits,
            blocking: blocking.into(),
            address_count: self.addresses.len().min(MAX_ADDRESSES) as u8,
            workers: self.workers,
            budgets: budgets.map(|budget| [budget.cost_nanos, budget.burst_nanos]),
            addresses,
            one_time_ids: self.one_time_ids.into(),
            hand_up_budget: [self.hand_up_budget.cost_nanos, self.hand_up_budget.burst_nanos],
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct ConfigValue {
    port: u16,
    serving: u8,
    puzzle_mode: u8,
    puzzle_bits: u8,
    blocking: u8,
    address_count: u8,
    workers: u8,
    budgets: [[u64; 2]; 3],
    addresses: [[u8; 16]; MAX_ADDRESSES],
    one_time_ids: u64,
    hand_up_budget: [u64; 2],
}

/// What the XDP gate knows of a device.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceSettings {
    /// The longest UDP payload that its sockets take.
    pub max_packet: u16,
    pub takes_multi_buffer: bool,
    pub hands_up_puzzles: bool,
    /// Frames with any other tag are left to the kernel.
    pub vlans: Vec<u16>,
}

impl Default for DeviceSettings {
    fn default() -> Self {
        let max_packet = minimalt_proto::limits::MAX_PACKET as u16;
        Self { max_packet, takes_multi_buffer: false, hands_up_puzzles: false, vlans: Vec::new() }
    }
}

impl DeviceSettings {
    pub(crate) fn to_map(&self, slot: u16) -> DeviceValue {
        let mut vlans = [0; VLAN_IDS / 64];
        for id in self.vlans.iter().map(|id| usize::from(*id) % VLAN_IDS) {
            vlans[id / 64] |= 1 << (id % 64);
        }
        let flags = [self.takes_multi_buffer, self.hands_up_puzzles, !self.vlans.is_empty(), false];
        DeviceValue { slot, max_packet: self.max_packet, flags: flags.map(u8::from), vlans }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct DeviceValue {
    slot: u16,
    max_packet: u16,
    flags: [u8; 4],
    vlans: [u64; VLAN_IDS / 64],
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Delivery {
    pub redirected: u64,
    /// One more than the highest queue that had a packet of ours and no socket.
    pub queues_wanted: u64,
    hand_up_repaid_ns: u64,
}

impl Delivery {
    pub fn merge(self, other: &Self) -> Self {
        Self {
            redirected: self.redirected + other.redirected,
            queues_wanted: self.queues_wanted.max(other.queues_wanted),
            ..self
        }
    }
}

/// The gate's own keys. None of them opens any traffic.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Secrets {
    pub knock: [u8; 16],
    pub owner: [u8; 16],
    pub puzzle: [[u8; 16]; 2],
    pub tokens: TokenKeys,
}

pub(crate) fn random_token_key() -> TokenKey {
    TokenKey { tag: random(), mask: random() }
}

impl Secrets {
    pub fn random(knock: KnockKey) -> Self {
        let tokens = TokenKeys::new([random_token_key(), random_token_key()]);
        Self { knock: knock.0, owner: random(), puzzle: [random(), random()], tokens }
    }

    pub fn first_owner(&self, id: TunnelId, workers: u8) -> u8 {
        if workers <= 1 {
            return 0;
        }
        let hash = u64::from_le_bytes(siphash64(&self.owner, &id.bits().to_le_bytes()));
        (hash % u64::from(workers)) as u8
    }

    pub fn puzzle_key(&self, time_ms: u32) -> &[u8; 16] {
        &self.puzzle[(time_ms >> PUZZLE_KEY_PERIOD_BITS & 1) as usize]
    }

    /// Replaces the resting key, but only in the middle of its rest, when no puzzle needs it.
    pub(crate) fn renew(&mut self, time_ms: u32) {
        if matches!(time_ms >> (PUZZLE_KEY_PERIOD_BITS - 2) & 3, 1 | 2) {
            self.puzzle[(!time_ms >> PUZZLE_KEY_PERIOD_BITS & 1) as usize] = random();
        }
    }
}

#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Peer {
    address: [u8; 16],
    port: u16,
    pub worker: u8,
    throttled: u8,
}

impl Peer {
    fn new(peer: SocketAddr, worker: u8, throttled: bool) -> Self {
        Self {
            address: address_bytes(peer.ip()),
            port: peer.port(),
            worker,
            throttled: throttled.into(),
        }
    }

    pub fn trusts(&self, source: SocketAddr) -> bool {
        *self == Self::new(source, self.worker, false)
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct TunnelValue {
    pub peer: Peer,
    zero: u32,
    stray_repaid_ns: u64,
}

impl TunnelValue {
    pub fn new(peer: SocketAddr, worker: u8, throttled: bool) -> Self {
        Self { peer: Peer::new(peer, worker, throttled), zero: 0, stray_repaid_ns: 0 }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct SampleValue {
    pub source: [u8; 16],
    pub time_ns: u64,
}

macro_rules! gate_counters {
    ($($variant:ident $name:literal,)*) => {
        /// The fields of `struct mlt_stats`, in order.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Counter { $($variant,)* }

        impl Counter {
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }
        }
    };
}

gate_counters! {
    Passed "passed",
    PassedMerged "passed_merged",
    Steered "steered",
    SteeredStray "steered_stray",
    AdmittedFirst "admitted_first",
    PuzzlesPosed "puzzles_posed",
    PuzzlesSolved "puzzles_solved",
    DroppedMalformed "dropped_malformed",
    DroppedUnknown "dropped_unknown",
    DroppedKnock "dropped_knock",
    DroppedBlocked "dropped_blocked",
    DroppedStray "dropped_stray",
    DroppedBudget "dropped_budget",
    DroppedTokenForged "dropped_token_forged",
    DroppedTokenSpent "dropped_token_spent",
    SolutionsRefused "solutions_refused",
    AdmittedFollower "admitted_follower",
    PassedNoSocket "passed_no_socket",
    DroppedPuzzleBudget "dropped_puzzle_budget",
}

#[repr(C)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct GateStats(pub [u64; Counter::ALL.len()]);

impl std::ops::Index<Counter> for GateStats {
    type Output = u64;

    fn index(&self, counter: Counter) -> &u64 {
        &self.0[counter as usize]
    }
}

impl std::iter::Sum for GateStats {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, one| Self(std::array::from_fn(|i| sum.0[i] + one.0[i])))
    }
}

impl GateStats {
    pub fn since(&self, earlier: &Self) -> Self {
        Self(std::array::from_fn(|i| self.0[i].saturating_sub(earlier.0[i])))
    }
}

macro_rules! plain_data {
    ($($name:ty),*) => {$(
        // SAFETY: it is repr(C) with only integers and no padding, so any bytes are a value.
        unsafe impl aya::Pod for $name {}
    )*};
}

plain_data!(ConfigValue, DeviceValue, Delivery, Secrets, TunnelValue, SampleValue, GateStats);
