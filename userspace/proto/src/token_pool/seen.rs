//! The tokens that a tunnel holds, or has used under its present key. A token is its packet's
//! nonce, so one that the peer grants again must be rejected.

use crate::memory::Account;
use crate::wire::token::Token;
use foldhash::fast::FixedState;
use serde::{Deserialize, Serialize};
use std::collections::{HashSet, VecDeque};

/// What fits in a hash table of 512 buckets. A set of this size reserves no memory.
const BASE_CAPACITY: usize = 448;
const MAX_CAPACITY: usize = BASE_CAPACITY << 10;
/// A bucket is 5 bytes, and removals can leave the table under half full.
const BYTES_PER_TOKEN: u64 = 12;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(from = "Saved", into = "Saved")]
pub(super) struct SeenTokens {
    /// A collision is harmless: the later token goes unused.
    fingerprints: HashSet<u32, FixedState>,
    capacity: usize,
    seed: u64,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    fingerprints: Vec<u32>,
    capacity: usize,
    seed: u64,
}

impl From<SeenTokens> for Saved {
    fn from(SeenTokens { fingerprints, capacity, seed }: SeenTokens) -> Self {
        Self { fingerprints: Vec::from_iter(fingerprints), capacity, seed }
    }
}

impl From<Saved> for SeenTokens {
    fn from(Saved { fingerprints, capacity, seed }: Saved) -> Self {
        let mut seen = Self { capacity, ..Self::new(seed) };
        seen.fingerprints.extend(fingerprints);
        seen
    }
}

impl SeenTokens {
    pub fn new(seed: u64) -> Self {
        let fingerprints = HashSet::with_hasher(FixedState::with_seed(seed));
        Self { fingerprints, capacity: BASE_CAPACITY, seed }
    }

    /// Snapshots hold these, so the function must never change.
    fn fingerprint(&self, token: &Token) -> u32 {
        let bits = u128::from_le_bytes(token.0);
        ((bits as u64 ^ (bits >> 64) as u64).wrapping_mul(self.seed | 1) >> 32) as u32
    }

    /// False if it has been seen, or there is no room to remember it.
    pub fn insert(&mut self, token: &Token) -> bool {
        self.fingerprints.len() < self.capacity && self.fingerprints.insert(self.fingerprint(token))
    }

    /// Only for a token that was never used.
    pub fn remove(&mut self, token: &Token) {
        self.fingerprints.remove(&self.fingerprint(token));
    }

    /// The other half must last until the rekey that empties it.
    pub fn is_half_full(&self) -> bool {
        2 * self.fingerprints.len() > self.capacity
    }

    pub fn has_grown(&self) -> bool {
        self.capacity > BASE_CAPACITY
    }

    pub fn grow_if_needed(&mut self, wanted: usize, account: &mut Account) {
        while 2 * (self.fingerprints.len() + wanted) > self.capacity
            && self.capacity < MAX_CAPACITY
            && account.grow(self.capacity as u64 * BYTES_PER_TOKEN)
        {
            self.capacity *= 2;
        }
    }

    /// For a new key, under which only the tokens that are still held can be used.
    pub fn reset(&mut self, held: &VecDeque<Token>, account: &mut Account) {
        while self.has_grown() && 4 * held.len() < self.capacity {
            self.capacity /= 2;
            account.shrink(self.capacity as u64 * BYTES_PER_TOKEN);
        }
        self.fingerprints = HashSet::with_hasher(self.fingerprints.hasher().clone());
        held.iter().for_each(|token| _ = self.fingerprints.insert(self.fingerprint(token)));
    }
}
