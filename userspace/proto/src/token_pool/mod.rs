//! The one-time tokens that a peer has issued, and how many more to ask it for.
//!
//! The holder names the count that the issuer should reach, which every token used moves on. So a
//! lost grant needs no repeating: the next one shows the gap, and the count moves on by that too.

mod seen;

use crate::Time;
use crate::limits::{MAX_TOKENS, TOKEN_HOLD_PERIOD};
use crate::memory::Memory;
use crate::wire::token::{TOKEN_LEN, Token};
use seen::SeenTokens;
use std::collections::VecDeque;

/// What an idle tunnel holds.
pub(crate) const MIN_POOL: usize = 64;
/// Room for that and for the last turn's, which reserves no memory.
const BASE_CAPACITY: usize = 2 * MIN_POOL;
/// Kept for asking for more, and for timeouts.
const RESERVE: usize = 12;
/// Round trips' worth to hold: slow start doubles the need before a refill can come.
const ROUNDS_AHEAD: usize = 4;

pub(crate) struct TokenPool {
    /// In the order of issue, which the gate's window needs.
    tokens: VecDeque<Token>,
    seen: SeenTokens,
    /// The generation of the key that `seen` is for.
    generation: u64,
    /// How many came before the last turn. They go at the next.
    old: usize,
    turn_at: Time,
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
    (tokens * TOKEN_LEN) as u64
}

impl TokenPool {
    pub fn new(now: Time, seed: u64) -> Self {
        Self {
            seen: SeenTokens::new(seed),
            generation: 0,
            tokens: VecDeque::new(),
            old: 0,
            turn_at: now + TOKEN_HOLD_PERIOD,
            issued: 0,
            received: 0,
            target: MIN_POOL,
            capacity: BASE_CAPACITY,
            used: 0,
            round_ends: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    /// Only the reserve is left. The few tokens of a set-up have none.
    pub fn is_low(&self) -> bool {
        self.tokens.len() <= RESERVE.min(self.received / 5)
    }

    /// The count that the issuer should reach, if it has not.
    pub fn wanted(&self) -> Option<u64> {
        let missing = self.target.saturating_sub(self.tokens.len() - self.old);
        (missing > 0).then_some(self.issued + missing as u64)
    }

    pub fn take(&mut self, memory: &mut Memory, tunnel_growth: &mut u64) -> Option<Token> {
        let token = self.pop()?;
        self.used += 1;
        let needed = ROUNDS_AHEAD * self.used;
        if 2 * needed > self.capacity
            && self.capacity < MAX_TOKENS
            && memory.grow(bytes(self.capacity), tunnel_growth)
        {
            self.capacity *= 2;
        }
        self.target = self.target.max(needed.min(self.capacity / 2));
        self.seen.grow_if_needed(
            self.target.saturating_sub(self.tokens.len()),
            memory,
            tunnel_growth,
        );
        Some(token)
    }

    /// Call before a token is taken or granted.
    pub fn follow_key(&mut self, generation: u64, memory: &mut Memory, tunnel_growth: &mut u64) {
        if std::mem::replace(&mut self.generation, generation) != generation {
            self.seen.start_over(self.tokens.iter(), memory, tunnel_growth);
        }
    }

    /// Only a new key lets it forget the tokens that it has used.
    pub fn needs_new_key(&self) -> bool {
        self.seen.is_half_full()
    }

    pub fn remembers_many(&self) -> bool {
        self.seen.has_grown()
    }

    fn drop_unused(&mut self, count: usize) {
        self.old = self.old.saturating_sub(count);
        self.tokens.drain(..count).for_each(|token| self.seen.remove(&token));
    }

    fn pop(&mut self) -> Option<Token> {
        self.old = self.old.saturating_sub(1);
        self.tokens.pop_front()
    }

    /// A grant that is repeated or overtaken is ignored, so no token is used twice.
    pub fn is_news(&self, first: u64) -> bool {
        first >= self.issued
    }

    pub fn on_grant(&mut self, first: u64, tokens: &[[u8; TOKEN_LEN]]) {
        if !self.is_news(first) {
            return;
        }
        for token in tokens.iter().copied().map(Token) {
            if self.seen.insert(&token) {
                self.drop_unused(usize::from(self.tokens.len() == self.capacity));
                self.tokens.push_back(token);
            }
        }
        self.issued = first + tokens.len() as u64;
        self.received = self.received.saturating_add(tokens.len());
        if self.issued >= self.round_ends {
            (self.used, self.round_ends) = (0, self.wanted().unwrap_or(0));
        }
    }

    pub fn turn_at(&self) -> Time {
        self.turn_at
    }

    /// Drops tokens before their issuer's key can go. Call it at [`Self::turn_at`].
    pub fn turn(&mut self, now: Time, memory: &mut Memory, tunnel_growth: &mut u64) {
        self.turn_at = self.turn_at + TOKEN_HOLD_PERIOD;
        if now >= self.turn_at {
            self.turn_at = now + TOKEN_HOLD_PERIOD;
            return self.clear(memory, tunnel_growth);
        }
        self.drop_unused(self.old);
        self.old = self.tokens.len();
        self.start_small(memory, tunnel_growth);
    }

    pub fn clear(&mut self, memory: &mut Memory, tunnel_growth: &mut u64) {
        self.drop_unused(self.tokens.len());
        self.received = 0;
        self.start_small(memory, tunnel_growth);
    }

    pub fn free(mut self, memory: &mut Memory, tunnel_growth: &mut u64) {
        self.clear(memory, tunnel_growth);
        self.seen.start_over([].iter(), memory, tunnel_growth);
    }

    /// A tunnel that is still busy regains its target within a round.
    fn start_small(&mut self, memory: &mut Memory, tunnel_growth: &mut u64) {
        let needed = (self.tokens.len() + MIN_POOL).next_power_of_two();
        let capacity = needed.clamp(BASE_CAPACITY, self.capacity);
        memory.shrink(bytes(self.capacity - capacity), tunnel_growth);
        self.tokens.shrink_to(capacity);
        (self.capacity, self.target, self.used, self.round_ends) = (capacity, MIN_POOL, 0, 0);
    }
}
