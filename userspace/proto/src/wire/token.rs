//! One-time tokens, which stand in for a packet's ID and nonce. `bpf/token.h` mirrors this.
//!
//! A token is the SIV construction (Rogaway and Shrimpton) over SipHash: a keyed hash of the
//! message is both its tag and the IV that it is masked under.

use super::header::{GateKey, SHORT_HEADER};
use crate::limits::MAX_JUMBO_PACKET;
use minimalt_sodium::siphash64;
use serde::{Deserialize, Serialize};

pub const TOKEN_LEN: usize = 16;
/// A tunnel's replay window, in words that each cover 32 counters.
pub const WINDOW_WORDS: usize = 32;

/// Kinds 6 and 7. The kind's last bit belongs to the tag, so that it reveals nothing.
const MARK: u64 = 3 << 62;
/// Above every key that an ID makes.
const INDEX_KEYS: u64 = 1 << 62;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Token(pub [u8; TOKEN_LEN]);

impl Token {
    /// `None` unless the packet starts with a token's mark and has a length that suits it.
    pub fn of(packet: &[u8]) -> Option<Self> {
        let suits = (SHORT_HEADER + 1..=MAX_JUMBO_PACKET).contains(&packet.len());
        packet.first_chunk().map(|bytes| Self(*bytes)).filter(|token| suits && token.is_marked())
    }

    pub fn is_marked(&self) -> bool {
        self.0[0] >> 6 == 3
    }
}

/// A host's own number for one end of a tunnel. It never appears in the clear.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TunnelIndex(pub u32);

impl TunnelIndex {
    pub fn gate_key(self) -> GateKey {
        GateKey(INDEX_KEYS | u64::from(self.0))
    }

    pub fn owns(key: GateKey) -> bool {
        key.0 & INDEX_KEYS != 0
    }
}

/// What a token says to the host that issued it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TokenContent {
    pub tunnel: TunnelIndex,
    pub counter: u32,
}

impl TokenContent {
    pub fn window_index(&self) -> usize {
        (self.counter / 32) as usize % WINDOW_WORDS
    }

    /// That word of the window with this token spent, or `None` if it is spent or too old. A word
    /// is its first counter, then a bit for each of its 32. Counters wrap.
    pub fn spend(&self, word: u64) -> Option<u64> {
        let (first, bit) = (self.counter & !31, 1 << (self.counter & 31));
        match first.wrapping_sub((word >> 32) as u32).cast_signed() {
            1.. => Some(u64::from(first) << 32 | bit),
            0 if word & bit == 0 => Some(word | bit),
            _ => None,
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct TokenKey {
    pub tag: [u8; 16],
    pub mask: [u8; 16],
}

fn keyed(key: &[u8; 16], word: u64) -> u64 {
    u64::from_le_bytes(siphash64(key, &word.to_le_bytes()))
}

impl TokenKey {
    pub fn seal(&self, content: TokenContent) -> Token {
        let message = u64::from(content.tunnel.0) << 32 | u64::from(content.counter);
        let tag = keyed(&self.tag, message) | MARK;
        let masked = message ^ keyed(&self.mask, tag);
        Token((u128::from(tag) << 64 | u128::from(masked)).to_be_bytes())
    }

    fn open(&self, token: &Token) -> Option<TokenContent> {
        let both = u128::from_be_bytes(token.0);
        let tag = (both >> 64) as u64;
        let message = both as u64 ^ keyed(&self.mask, tag);
        let content =
            TokenContent { tunnel: TunnelIndex((message >> 32) as u32), counter: message as u32 };
        (keyed(&self.tag, message) | MARK == tag).then_some(content)
    }
}

/// A host's two live keys. Both are tried, since a bit that named one would let an observer tell
/// idle tunnels from busy ones.
#[repr(C)]
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct TokenKeys {
    keys: [TokenKey; 2],
    newest: u64,
}

impl TokenKeys {
    pub fn new(keys: [TokenKey; 2]) -> Self {
        Self { keys, newest: 0 }
    }

    /// Replaces the older key. The other stays where it is, so that the gate can read it meanwhile.
    pub fn rotate(&mut self, fresh: TokenKey) {
        self.newest ^= 1;
        self.keys[self.newest as usize & 1] = fresh;
    }

    /// Both keys and the index of the newest, as the kernel's gate stores them.
    pub fn parts(&self) -> ([TokenKey; 2], u64) {
        (self.keys, self.newest)
    }

    pub fn newest(&self) -> &TokenKey {
        &self.keys[self.newest as usize & 1]
    }

    pub fn open(&self, token: &Token) -> Option<TokenContent> {
        self.newest().open(token).or_else(|| self.keys[!self.newest as usize & 1].open(token))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::collections::HashSet;

    proptest! {
        #[test]
        fn window_passes_no_counter_twice_and_every_recent_one_once(
            start in prop_oneof![Just(0), Just(u32::MAX - 3000)],
            offsets in prop::collection::vec(0..6000u32, 0..2000),
        ) {
            let mut window = [u64::from(start & !31) << 32; WINDOW_WORDS];
            let (mut seen, mut highest) = (HashSet::new(), 0);
            for offset in offsets {
                let content = TokenContent { tunnel: TunnelIndex(0), counter: start.wrapping_add(offset) };
                let word = &mut window[content.window_index()];
                let passed = content.spend(*word).map(|spent| *word = spent).is_some();
                let is_new = seen.insert(offset);
                prop_assert!(passed == is_new || (is_new && offset + 992 < highest));
                highest = highest.max(offset);
            }
        }
    }
}
