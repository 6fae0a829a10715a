//! The one-time tokens that a peer has issued, and how many more to ask it for.
//!
//! The holder asks for a total count, which grows with each token that it uses. So a lost grant
//! is not sent again: the next grant shows the gap, and the holder raises the count to cover it.

mod seen;

use crate::Time;
use crate::limits::{MAX_TOKENS, TOKEN_HOLD_PERIOD};
use crate::memory::Account;
use crate::wire::prefix::{GRANT_LEN, Suffix};
use crate::wire::token::Token;
use seen::SeenTokens;
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::time::Duration;

/// What an idle tunnel holds.
pub(crate) const MIN_POOL: usize = 64;
/// Room for two periods' tokens. A pool of this size reserves no memory.
const BASE_CAPACITY: usize = 2 * MIN_POOL;
/// Kept for asking for more, and for timeouts.
const RESERVE: usize = 12;
/// Round trips' worth to hold: slow start doubles the need before a refill can come.
const ROUNDS_AHEAD: usize = 4;
/// How soon it asks again for the tokens that are to replace the old ones.
const REPLACEMENT_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct TokenPool {
    /// In the order of issue, which the gate's window needs.
    tokens: VecDeque<Token>,
    /// Where each one's packet goes. Empty unless the peer is behind an access router.
    #[serde(default)]
    suffixes: VecDeque<Suffix>,
    seen: SeenTokens,
    /// The generation of the key that `seen` is for.
    generation: u64,
    /// How many are from the last hold period. They are dropped at `expire_at`.
    old: usize,
    expire_at: Time,
    /// When to check that their replacements have come.
    #[serde(default)]
    check_at: Time,
    /// Failed checks since the last grant. Each raises the count, or a lost grant would not show.
    #[serde(default)]
    retries: usize,
    /// The issuer's count after the newest grant.
    issued: u64,
    /// Tokens received since the pool was last cleared.
    received: usize,
    target: usize,
    capacity: usize,
    /// Tokens used in this round, which ends when the issuer's count reaches `round_ends`.
    used: usize,
    round_ends: u64,
}

fn bytes(tokens: usize) -> u64 {
    (tokens * GRANT_LEN) as u64
}

impl TokenPool {
    pub fn new(now: Time, seed: u64) -> Self {
        let (seen, expire_at) = (SeenTokens::new(seed), now + TOKEN_HOLD_PERIOD);
        Self {
            seen,
            expire_at,
            check_at: Time::NEVER,
            target: MIN_POOL,
            capacity: BASE_CAPACITY,
            ..Self::default()
        }
    }

    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    /// Only the reserve is left. It is smaller while few tokens have come, as during a set-up.
    pub fn is_low(&self) -> bool {
        self.tokens.len() <= RESERVE.min(self.received / 5)
    }

    /// The count that the issuer should reach, if it has not.
    pub fn wanted(&self) -> Option<u64> {
        let missing = self.target.saturating_sub(self.tokens.len() - self.old);
        (missing > 0).then_some(self.issued + (missing + self.retries) as u64)
    }

    pub fn take(&mut self, account: &mut Account) -> Option<(Token, Option<Suffix>)> {
        let taken = (self.tokens.pop_front()?, self.suffixes.pop_front());
        self.old = self.old.saturating_sub(1);
        self.used += 1;
        let needed = ROUNDS_AHEAD * self.used;
        if 2 * needed > self.capacity
            && self.capacity < MAX_TOKENS
            && account.grow(bytes(self.capacity))
        {
            self.capacity *= 2;
        }
        self.target = self.target.max(needed.min(self.capacity / 2));
        self.seen.grow_if_needed(self.target.saturating_sub(self.tokens.len()), account);
        Some(taken)
    }

    /// Call before a token is taken or granted.
    pub fn set_generation(&mut self, generation: u64, account: &mut Account) {
        if std::mem::replace(&mut self.generation, generation) != generation {
            self.seen.reset(&self.tokens, account);
        }
    }

    /// Only a new key lets it forget the tokens that it has used.
    pub fn needs_new_key(&self) -> bool {
        self.seen.is_half_full()
    }

    pub fn has_large_history(&self) -> bool {
        self.seen.has_grown()
    }

    fn drop_unused(&mut self, count: usize) {
        self.old = self.old.saturating_sub(count);
        self.suffixes.drain(..count.min(self.suffixes.len()));
        self.tokens.drain(..count).for_each(|token| self.seen.remove(&token));
    }

    /// A grant that is repeated or overtaken is ignored, so no token is used twice.
    pub fn is_new_grant(&self, first: u64) -> bool {
        first >= self.issued
    }

    /// Either all that it holds have a suffix, or none has.
    pub fn on_grant(
        &mut self,
        first: u64,
        tokens: impl ExactSizeIterator<Item = (Token, Option<Suffix>)>,
    ) {
        if !self.is_new_grant(first) {
            return;
        }
        let count = tokens.len();
        for (token, suffix) in tokens {
            if self.seen.insert(&token) {
                self.drop_unused(usize::from(self.tokens.len() == self.capacity));
                self.tokens.push_back(token);
                self.suffixes.extend(suffix);
            }
        }
        (self.issued, self.retries) = (first + count as u64, 0);
        self.received = self.received.saturating_add(count);
        if self.issued >= self.round_ends {
            (self.used, self.round_ends) = (0, self.wanted().unwrap_or(0));
        }
    }

    pub fn expire_at(&self) -> Time {
        self.expire_at
    }

    pub fn deadline(&self) -> Time {
        self.expire_at.min(self.check_at)
    }

    /// True if it should ask again, since it would run low when the old tokens go.
    pub fn poll_replacement(&mut self, now: Time) -> bool {
        if now < self.check_at {
            return false;
        }
        let is_missing = self.old > 0 && self.tokens.len() - self.old <= RESERVE;
        self.check_at = if is_missing { now + REPLACEMENT_TIMEOUT } else { Time::NEVER };
        self.retries += usize::from(is_missing);
        is_missing
    }

    /// Drops old tokens before their issuer stops honouring them. Call it at [`Self::expire_at`].
    pub fn expire(&mut self, now: Time, account: &mut Account) {
        self.expire_at = self.expire_at + TOKEN_HOLD_PERIOD;
        if now >= self.expire_at {
            self.expire_at = now + TOKEN_HOLD_PERIOD;
            return self.clear(account);
        }
        self.drop_unused(self.old);
        (self.old, self.check_at) = (self.tokens.len(), now + REPLACEMENT_TIMEOUT);
        self.shrink(account);
    }

    pub fn clear(&mut self, account: &mut Account) {
        self.drop_unused(self.tokens.len());
        self.received = 0;
        self.shrink(account);
    }

    pub fn free(mut self, account: &mut Account) {
        self.clear(account);
        self.seen.reset(&self.tokens, account);
    }

    /// Returns to the idle size. A busy tunnel regains its target within a round.
    fn shrink(&mut self, account: &mut Account) {
        let needed = (self.tokens.len() + MIN_POOL).next_power_of_two();
        let capacity = needed.clamp(BASE_CAPACITY, self.capacity);
        account.shrink(bytes(self.capacity - capacity));
        self.tokens.shrink_to(capacity);
        self.suffixes.shrink_to(capacity);
        (self.capacity, self.target, self.used, self.round_ends) = (capacity, MIN_POOL, 0, 0);
    }
}
