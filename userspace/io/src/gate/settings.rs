//! The settings and keys of both gates, and their form in the kernel's maps.

use crate::bindings::{
    self, MAX_ADDRESSES, PUZZLE_KEY_PERIOD_BITS, mlt_address, mlt_budget, mlt_config, mlt_secrets,
    mlt_token_key,
};
use bytemuck::cast;
use minimalt_proto::RateLimiter;
use minimalt_proto::limits::MAX_JUMBO_PACKET;
use minimalt_proto::wire::header::{KnockKey, TunnelId};
use minimalt_proto::wire::puzzle::address_bytes;
use minimalt_proto::wire::token::{TokenKey, TokenKeys, WINDOW_WORDS};
use minimalt_sodium::{random, siphash64};
use serde::{Deserialize, Serialize};
use std::net::IpAddr;

const _: () = assert!(WINDOW_WORDS == bindings::WINDOW_WORDS as usize);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum PuzzleMode {
    Auto = bindings::PUZZLE_AUTO as isize,
    Always = bindings::PUZZLE_ALWAYS as isize,
    Never = bindings::PUZZLE_NEVER as isize,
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
    /// First packets without a solution. Above this rate, puzzles begin.
    pub first_budget: RateLimiter,
    pub solved_budget: RateLimiter,
    /// For each ID: packets from any address but its peer's, and all while it is throttled.
    pub stray_budget: RateLimiter,
    /// Without it, a packet with a token is malformed.
    pub one_time_ids: bool,
    /// For each CPU and device: first packets that the XDP gate passes to a worker, to be answered
    /// with a puzzle.
    pub daemon_puzzle_budget: RateLimiter,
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
            daemon_puzzle_budget: RateLimiter::per_second(50_000, 256),
            max_packet: MAX_JUMBO_PACKET,
        }
    }

    pub(crate) fn to_map(&self, blocking: bool) -> mlt_config {
        let address = |index| self.addresses.get(index).map_or([0; 16], |ip| address_bytes(*ip));
        let budget = |limit: RateLimiter| mlt_budget {
            cost_ns: limit.cost_nanos,
            burst_ns: limit.burst_nanos,
        };
        mlt_config {
            port: self.port,
            serving: self.serving.into(),
            puzzle_mode: self.puzzle_mode as u8,
            puzzle_bits: self.puzzle_bits,
            blocking: blocking.into(),
            address_count: self.addresses.len().min(MAX_ADDRESSES as usize) as u8,
            workers: self.workers,
            first_budget: budget(self.first_budget),
            solved_budget: budget(self.solved_budget),
            stray_budget: budget(self.stray_budget),
            addresses: std::array::from_fn(|index| mlt_address { bytes: address(index) }),
            one_time_ids: self.one_time_ids.into(),
            daemon_puzzle_budget: budget(self.daemon_puzzle_budget),
        }
    }
}

/// The gate's own keys. None of them decrypts any traffic.
#[derive(Clone, Copy)]
pub struct Secrets {
    pub knock: [u8; 16],
    pub owner: [u8; 16],
    pub puzzle: [[u8; 16]; 2],
    pub tokens: TokenKeys,
}

fn random_token_key() -> TokenKey {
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

    /// Replaces the key that is not in use, but only in the middle half of a period. Nearer to either
    /// end, a live puzzle may need it.
    pub(crate) fn renew_puzzle_key(&mut self, time_ms: u32) {
        if matches!(time_ms >> (PUZZLE_KEY_PERIOD_BITS - 2) & 3, 1 | 2) {
            self.puzzle[(!time_ms >> PUZZLE_KEY_PERIOD_BITS & 1) as usize] = random();
        }
    }

    pub(crate) fn rotate_token_keys(&mut self) {
        self.tokens.rotate(random_token_key());
    }

    pub(crate) fn to_map(self) -> mlt_secrets {
        let (keys, newest_token_key) = self.tokens.parts();
        mlt_secrets {
            knock: cast(self.knock),
            owner: cast(self.owner),
            puzzle: cast(self.puzzle),
            tokens: keys.map(|key| mlt_token_key { tag: cast(key.tag), mask: cast(key.mask) }),
            newest_token_key,
        }
    }
}
