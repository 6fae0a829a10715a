//! Userspace's part in a flood: the puzzles' difficulty, the block list, and the gate's keys.

use ipnet::IpNet;
use minimalt_io::{Counter, GateStats, MAX_BLOCKED_PREFIXES, PuzzleMode, Steering};
use minimalt_proto::Time;
use minimalt_proto::limits::TOKEN_KEY_PERIOD;
use minimalt_rpc::{Code, Refusal};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

/// Below what clients solve by default: about 30 ms of work.
const MAX_AUTOMATIC_BITS: u8 = 22;
const MAX_RAISE: u8 = 3;
const LOWER_EVERY: Duration = Duration::from_secs(1);
/// Connections outlive a block that is lifted sooner, as one made by mistake.
const BLOCK_GRACE: Duration = Duration::from_secs(3);
const RENEW_KEYS_EVERY: Duration = Duration::from_secs(10);

pub struct Defence {
    steering: Arc<Steering>,
    least_bits: u8,
    /// With the time at which each block is lifted.
    pub blocked: BTreeMap<IpNet, Time>,
    /// Blocks whose tunnels have yet to be ended, with the time to do so.
    recent: BTreeMap<IpNet, Time>,
    /// The time, solutions offered and first packets shed at the last tick.
    last: (Time, u64, u64),
    changed_at: Time,
    renew_at: Time,
    rotate_tokens_at: Time,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedDefence {
    mode: PuzzleMode,
    bits: u8,
    least_bits: u8,
    blocked: BTreeMap<IpNet, Time>,
    recent: BTreeMap<IpNet, Time>,
    rotate_tokens_at: Time,
}

/// `load` is the rate of solutions as a share of what the workers can afford.
fn next_bits(bits: u8, least: u8, load: f64, may_lower: bool) -> u8 {
    if load > 1.0 {
        let raise = (load.log2().ceil() as u8).clamp(1, MAX_RAISE);
        (bits + raise).min(MAX_AUTOMATIC_BITS).max(least)
    } else if load < 0.25 && may_lower {
        bits.saturating_sub(1).max(least)
    } else {
        bits
    }
}

impl Defence {
    pub const DEFAULT_BITS: u8 = 10;

    pub(super) fn new(steering: Arc<Steering>) -> Self {
        Self {
            steering,
            least_bits: Self::DEFAULT_BITS,
            blocked: BTreeMap::new(),
            recent: BTreeMap::new(),
            last: (Time::ZERO, 0, 0),
            changed_at: Time::ZERO,
            renew_at: Time::ZERO,
            rotate_tokens_at: Time::ZERO,
        }
    }

    pub(super) fn save(&self) -> SavedDefence {
        let settings = self.steering.settings();
        SavedDefence {
            mode: settings.puzzle_mode,
            bits: settings.puzzle_bits,
            least_bits: self.least_bits,
            blocked: self.blocked.clone(),
            recent: self.recent.clone(),
            rotate_tokens_at: self.rotate_tokens_at,
        }
    }

    pub(super) fn restore(&mut self, saved: SavedDefence) -> io::Result<()> {
        self.steering.set_blocked(&Vec::from_iter(saved.blocked.keys().copied()), true)?;
        (self.blocked, self.recent) = (saved.blocked, saved.recent);
        (self.least_bits, self.rotate_tokens_at) = (saved.least_bits, saved.rotate_tokens_at);
        self.steering.configure(|it| (it.puzzle_mode, it.puzzle_bits) = (saved.mode, saved.bits))
    }

    pub fn set_mode(&mut self, mode: PuzzleMode, bits: Option<u8>) -> io::Result<()> {
        self.least_bits = bits.unwrap_or(self.least_bits);
        self.steering.configure(|settings| {
            (settings.puzzle_mode, settings.puzzle_bits) = (mode, self.least_bits)
        })
    }

    pub(super) fn tick(&mut self, now: Time, gate: GateStats, shed: u64) -> io::Result<()> {
        let offered = gate[Counter::PuzzlesSolved] + gate[Counter::DroppedBudget];
        let (then, offered_then, shed_then) =
            std::mem::replace(&mut self.last, (now, offered, shed));
        let settings = self.steering.settings();
        // Half the budget, so that the gate seldom has to drop an honest client's solution.
        let affordable =
            (now - then).as_nanos() as f64 / settings.solved_budget.cost_nanos as f64 / 2.0;
        let load = offered.saturating_sub(offered_then) as f64 / affordable;
        // Shedding means that the workers have less CPU to spare than the budget supposes.
        let load = if shed > shed_then { load.max(2.0) } else { load };
        let bits = match self.steering.demands_puzzles(now) {
            true => next_bits(
                settings.puzzle_bits,
                self.least_bits,
                load,
                now - self.changed_at >= LOWER_EVERY,
            ),
            false => self.least_bits,
        };
        if bits != settings.puzzle_bits {
            self.changed_at = now;
            self.steering.configure(|settings| settings.puzzle_bits = bits)?;
        }
        if now >= self.renew_at {
            self.renew_at = now + RENEW_KEYS_EVERY;
            self.steering.renew_puzzle_keys(now)?;
        }
        if settings.one_time_ids && now >= self.rotate_tokens_at {
            self.rotate_tokens_at = now + TOKEN_KEY_PERIOD;
            self.steering.rotate_token_keys()?;
        }
        let mut expired = self.blocked.extract_if(.., |_, until| now >= *until);
        expired.try_for_each(|(network, _)| self.steering.set_blocked(&[network], false))
    }

    pub fn block(&mut self, network: IpNet, until: Time) -> Result<(), Refusal> {
        if !self.blocked.contains_key(&network) {
            if self.blocked.len() >= MAX_BLOCKED_PREFIXES {
                return Err(Code::Busy
                    .because(format!("the block list is at its limit of {MAX_BLOCKED_PREFIXES}")));
            }
            self.steering
                .set_blocked(&[network], true)
                .map_err(|error| Code::Busy.because(error))?;
        }
        self.blocked.insert(network, until);
        self.recent.insert(network, minimalt_io::now() + BLOCK_GRACE);
        Ok(())
    }

    /// The networks whose grace has just run out.
    pub(super) fn take_settled_blocks(&mut self, now: Time) -> Arc<[IpNet]> {
        self.recent.retain(|network, _| self.blocked.contains_key(network));
        self.recent.extract_if(.., |_, due| now >= *due).map(|(network, _)| network).collect()
    }

    pub fn unblock(&mut self, network: IpNet) -> Result<(), Refusal> {
        let missing = || {
            Code::NotFound
                .because(format!("{network} is not blocked; `minimalt status` lists what is"))
        };
        self.blocked.remove(&network).ok_or_else(missing)?;
        self.steering.set_blocked(&[network], false).map_err(|error| Code::Busy.because(error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn difficulty_settles_where_solutions_fit_and_falls_when_they_stop() {
        let (attacker_hashes, affordable) = (2e9, 5000.0);
        let load = |bits: u8| attacker_hashes / 2f64.powi(i32::from(bits) - 1) / affordable;
        let settled = (0..10).fold(10, |bits, _| next_bits(bits, 10, load(bits), true));
        assert!((0.25..=1.0).contains(&load(settled)), "{settled} bits");
        assert_eq!((0..20).fold(settled, |bits, _| next_bits(bits, 10, 0.0, true)), 10);
    }
}
