//! Keeps the kernel's gate and the Rust gate in step.

mod kernel;
mod table;

pub use kernel::{KernelGate, KernelTable};
pub use table::TunnelTable;

use crate::gate::{Gate, GateStats, PuzzleMode, Rules, Secrets, Settings, milliseconds, prefix};
use ipnet::IpNet;
use minimalt_proto::Time;
use minimalt_proto::wire::puzzle::address_bytes;
use minimalt_proto::wire::token::TokenKeys;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

pub const MAX_BLOCKED_PREFIXES: usize = 65_536;
const SAMPLE_LIFETIME: Duration = Duration::from_secs(5);

/// Configures both gates and reads their counters. The packet path never takes its lock.
pub struct Steering {
    gate: Gate,
    kernel: Option<Arc<dyn KernelGate>>,
    /// Held while the rules change, so that both gates end up with the same ones.
    changing: Mutex<()>,
    /// Indexes are issued in order, so none is reused while a token for it is live.
    next_tunnel_index: AtomicU32,
    /// Entries of the tunnel map, including those not yet published to the kernel.
    ids_taken: AtomicU32,
    /// A bit for each worker.
    overloaded: AtomicU64,
}

/// What keeps the tokens that peers hold good at another daemon's gates.
#[derive(Serialize, Deserialize)]
pub struct TokenState {
    keys: TokenKeys,
    next_tunnel_index: u32,
}

impl Steering {
    pub fn new(
        settings: Settings,
        secrets: Secrets,
        kernel: Option<Arc<dyn KernelGate>>,
    ) -> io::Result<Self> {
        let solutions = kernel.as_ref().map(|gate| gate.solutions()).transpose()?;
        let steering = Self {
            gate: Gate::new(settings, secrets, solutions),
            kernel,
            changing: Mutex::new(()),
            next_tunnel_index: AtomicU32::new(0),
            ids_taken: AtomicU32::new(0),
            overloaded: AtomicU64::new(0),
        };
        steering.configure(|_| {}).map(|()| steering)
    }

    pub fn gate(&self) -> &Gate {
        &self.gate
    }

    fn change(&self, edit: impl FnOnce(&mut Rules)) -> io::Result<()> {
        let _guard = self.changing.lock();
        let mut rules = Rules::clone(&self.gate.rules.load());
        edit(&mut rules);
        if let Some(kernel) = &self.kernel {
            let config = rules.settings.to_map(!rules.blocked.is_empty());
            kernel.configure(&config, &rules.secrets.to_map())?;
        }
        self.gate.rules.store(Arc::new(rules));
        Ok(())
    }

    pub fn settings(&self) -> Settings {
        self.gate.rules.load().settings.clone()
    }

    pub fn port(&self) -> u16 {
        self.gate.rules.load().settings.port
    }

    pub fn max_packet(&self) -> usize {
        self.gate.rules.load().settings.max_packet
    }

    pub fn configure(&self, edit: impl FnOnce(&mut Settings)) -> io::Result<()> {
        self.change(|rules| edit(&mut rules.settings))
    }

    /// Call it every few seconds.
    pub fn renew_puzzle_keys(&self, now: Time) -> io::Result<()> {
        self.change(|rules| rules.secrets.renew_puzzle_key(milliseconds(now)))
    }

    /// Call it no more often than [`minimalt_proto::limits::TOKEN_KEY_PERIOD`]. Both gates have the
    /// new key before any worker can issue under it.
    pub fn rotate_token_keys(&self) -> io::Result<()> {
        self.change(|rules| rules.secrets.rotate_token_keys())
    }

    pub fn token_state(&self) -> TokenState {
        let keys = self.gate.rules.load().secrets.tokens;
        TokenState { keys, next_tunnel_index: self.next_tunnel_index.load(Relaxed) }
    }

    pub fn restore_tokens(&self, saved: TokenState) -> io::Result<()> {
        self.next_tunnel_index.store(saved.next_tunnel_index, Relaxed);
        self.change(|rules| rules.secrets.tokens = saved.keys)
    }

    /// The caller keeps within [`MAX_BLOCKED_PREFIXES`], and unblocks only what it has blocked.
    pub fn set_blocked(&self, networks: &[IpNet], blocked: bool) -> io::Result<()> {
        let prefixes = || {
            let length = |network: &IpNet| network.prefix_len() + (128 - network.max_prefix_len());
            networks.iter().map(move |network| (address_bytes(network.network()), length(network)))
        };
        if let Some(kernel) = &self.kernel {
            prefixes()
                .try_for_each(|(address, length)| kernel.set_blocked(address, length, blocked))?;
        }
        self.change(|rules| {
            let by_length = Arc::make_mut(&mut rules.blocked);
            for (address, length) in prefixes() {
                let (held, prefix) =
                    (by_length.entry(length).or_default(), prefix(address, length));
                if blocked {
                    held.insert(prefix)
                } else {
                    held.remove(&prefix)
                };
            }
            by_length.retain(|_, prefixes| !prefixes.is_empty());
        })
    }

    /// Summed over both gates.
    pub fn stats(&self) -> GateStats {
        self.stats_by_gate().into_iter().sum()
    }

    /// The kernel gate's counters, and the Rust gate's.
    pub fn stats_by_gate(&self) -> [GateStats; 2] {
        [self.kernel.as_ref().map(|kernel| kernel.stats()).unwrap_or_default(), self.gate.stats()]
    }

    pub fn demands_puzzles(&self, now: Time) -> bool {
        let kernel = self.kernel.as_ref().map_or(Time::ZERO, |kernel| kernel.puzzles_until());
        match self.settings().puzzle_mode {
            PuzzleMode::Auto => now < kernel.max(self.gate.puzzles_until()),
            mode => mode == PuzzleMode::Always,
        }
    }

    /// The main sources of recently rejected packets, each with its share of the samples.
    pub fn top_sources(&self, now: Time, count: usize) -> Vec<(IpAddr, f64)> {
        let mut samples = self.kernel.as_ref().map(|kernel| kernel.samples()).unwrap_or_default();
        samples.extend(*self.gate.samples.lock());
        samples.retain(|s| s.time_ns > 0 && now - Time::from_nanos(s.time_ns) < SAMPLE_LIFETIME);
        let mut tally = BTreeMap::<IpAddr, u32>::new();
        for sample in &samples {
            *tally.entry(Ipv6Addr::from(sample.source.bytes).to_canonical()).or_default() += 1;
        }
        let mut top: Vec<_> = tally.into_iter().collect();
        top.sort_by_key(|(_, hits)| Reverse(*hits));
        let share = |(source, hits)| (source, f64::from(hits) / samples.len() as f64);
        top.into_iter().take(count).map(share).collect()
    }

    pub fn tunnel_ids(&self) -> usize {
        self.gate.tunnels.len()
    }

    /// An overloaded worker is given no more tunnels. A tunnel normally lives on the worker that
    /// reads its packets, but a NIC may hash every client to one queue.
    pub fn is_overloaded(&self, worker: u8) -> bool {
        self.overloaded.load(Relaxed) >> worker & 1 != 0
    }

    /// Only for that worker to call.
    pub fn set_overloaded(&self, worker: u8, is_overloaded: bool) {
        if self.is_overloaded(worker) != is_overloaded {
            self.overloaded.fetch_xor(1 << worker, Relaxed);
        }
    }

    /// The worker for a new tunnel. `hashed` is the one that the hash of its ID selects.
    pub(crate) fn choose_worker(&self, reader: Option<u8>, hashed: u8, workers: u8) -> u8 {
        let mut candidates = reader.into_iter().chain(hashed..workers).chain(0..hashed);
        candidates.find(|worker| !self.is_overloaded(*worker)).unwrap_or(hashed)
    }
}
