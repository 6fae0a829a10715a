//! Keeps the XDP gate and the Rust gate in step.

use crate::crowding::Crowding;
use crate::gate::{Gate, Rules, milliseconds, prefix};
use crate::maps::{GateStats, PuzzleMode, Secrets, Settings, random_token_key};
use crate::program::{Program, flatten};
use crate::solutions::Solutions;
use crate::table::TunnelTable;
use aya::maps::lpm_trie::Key;
use ipnet::IpNet;
use minimalt_proto::Time;
use minimalt_proto::wire::puzzle::address_bytes;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub const MAX_BLOCKED_PREFIXES: usize = 65_536;
const SAMPLE_LIFETIME: Duration = Duration::from_secs(5);

/// The control plane's side of both gates. The packet path never takes its lock.
pub struct Steering {
    gate: Gate,
    program: Mutex<Option<Program>>,
    /// Slots go out in turn, so none comes round again while a token for it is live.
    pub(crate) next_slot: AtomicU32,
    /// Entries of the tunnel map, with those that the kernel has yet to be told of.
    pub(crate) ids_taken: AtomicU32,
    pub crowding: Crowding,
}

impl Steering {
    /// Without a program there is only the Rust gate.
    pub fn new(settings: Settings, secrets: Secrets, program: Option<Program>) -> io::Result<Self> {
        let solutions = Solutions::new(program.as_ref().map(Program::solutions))?;
        let steering = Self {
            gate: Gate::new(settings, secrets, solutions),
            program: Mutex::new(program),
            next_slot: AtomicU32::new(0),
            ids_taken: AtomicU32::new(0),
            crowding: Crowding::default(),
        };
        steering.configure(|_| {}).map(|()| steering)
    }

    fn program(&self) -> MutexGuard<'_, Option<Program>> {
        self.program.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn gate(&self) -> &Gate {
        &self.gate
    }

    pub fn with_program<T>(&self, act: impl FnOnce(&mut Program) -> T) -> Option<T> {
        self.program().as_mut().map(act)
    }

    fn change(
        &self,
        edit: impl FnOnce(&mut Rules, Option<&mut Program>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut program = self.program();
        let mut rules = Rules::clone(&self.gate.rules.load());
        edit(&mut rules, program.as_mut())?;
        if let Some(program) = &mut *program {
            program.secrets.set(0, rules.secrets, 0).map_err(flatten)?;
            program
                .config
                .set(0, rules.settings.to_map(!rules.blocked.is_empty()), 0)
                .map_err(flatten)?;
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
        self.change(|rules, _| {
            edit(&mut rules.settings);
            Ok(())
        })
    }

    /// Call it every few seconds.
    pub fn renew_puzzle_keys(&self, now: Time) -> io::Result<()> {
        self.change(|rules, _| {
            rules.secrets.renew(milliseconds(now));
            Ok(())
        })
    }

    /// Call it no more often than [`minimalt_proto::limits::TOKEN_KEY_PERIOD`]. Both gates have the
    /// new key before any worker can issue under it.
    pub fn rotate_token_keys(&self) -> io::Result<()> {
        self.change(|rules, _| {
            rules.secrets.tokens.rotate(random_token_key());
            Ok(())
        })
    }

    /// The caller keeps within [`MAX_BLOCKED_PREFIXES`], and unblocks only what it has blocked.
    pub fn set_blocked(&self, network: IpNet, blocked: bool) -> io::Result<()> {
        let address = address_bytes(network.network());
        let length = network.prefix_len() + (128 - network.max_prefix_len());
        self.change(|rules, program| {
            if let Some(Program { blocked: trie, .. }) = program {
                let key = Key::new(length.into(), address);
                if blocked { trie.insert(&key, 1, 0) } else { trie.remove(&key) }
                    .map_err(flatten)?;
            }
            let by_length = Arc::make_mut(&mut rules.blocked);
            let (held, prefix) = (by_length.entry(length).or_default(), prefix(address, length));
            if blocked {
                held.insert(prefix)
            } else {
                held.remove(&prefix)
            };
            by_length.retain(|_, held| !held.is_empty());
            Ok(())
        })
    }

    /// The XDP gate's counters, and the Rust gate's.
    pub fn stats(&self) -> [GateStats; 2] {
        [self.with_program(|program| program.stats()).unwrap_or_default(), self.gate.stats()]
    }

    pub fn demands_puzzles(&self, now: Time) -> bool {
        let xdp = self.with_program(|program| program.puzzles_until()).unwrap_or_default();
        match self.settings().puzzle_mode {
            PuzzleMode::Auto => now < xdp.max(self.gate.puzzles_until()),
            mode => mode == PuzzleMode::Always,
        }
    }

    /// Who the packets turned away of late came from, with their shares of the samples.
    pub fn top_sources(&self, now: Time, count: usize) -> Vec<(IpAddr, f64)> {
        let mut samples: Vec<_> = self.with_program(|p| p.samples().collect()).unwrap_or_default();
        samples.extend(*self.gate.samples.lock().unwrap_or_else(PoisonError::into_inner));
        samples.retain(|s| s.time_ns > 0 && now - Time::from_nanos(s.time_ns) < SAMPLE_LIFETIME);
        let mut tally = BTreeMap::<IpAddr, u32>::new();
        for sample in &samples {
            *tally.entry(Ipv6Addr::from(sample.source).to_canonical()).or_default() += 1;
        }
        let mut top: Vec<_> = tally.into_iter().collect();
        top.sort_by_key(|(_, hits)| Reverse(*hits));
        let share = |(source, hits)| (source, f64::from(hits) / samples.len() as f64);
        top.into_iter().take(count).map(share).collect()
    }

    pub fn tunnel_ids(&self) -> usize {
        self.gate.tunnels.len()
    }

    pub fn table(self: &Arc<Self>, worker: u8) -> io::Result<TunnelTable> {
        let maps = self.with_program(|program| program.worker_maps()).transpose()?;
        Ok(TunnelTable::new(self.clone(), maps, worker))
    }
}
