//! Spreads out the timeouts of many tunnels to one peer. When they all wait at once, the likely
//! cause is a queue that they made themselves, and repeating their packets would only lengthen it.

use crate::{RateLimiter, Time};
use foldhash::fast::FixedState;
use std::hash::BuildHasher;
use std::net::SocketAddr;
use std::time::Duration;

/// More than one tunnel alone can use, since its timeout is at least 7 ms.
const PROMPT_TIMEOUTS: RateLimiter = RateLimiter::per_second(200, 16);
/// Linux's shortest for TCP.
const MIN_DELAY: Duration = Duration::from_millis(200);
const MAX_DELAY: Duration = Duration::from_secs(1);
const SPACING: Duration = Duration::from_micros(100);
const SLOTS: usize = 64;

#[derive(Clone, Copy)]
struct Peer {
    address: SocketAddr,
    repaid_at: Time,
    last_due: Time,
}

/// Direct-mapped. A peer that loses its slot starts afresh, so no peer can delay another.
pub(crate) struct TimeoutPacer([Option<Peer>; SLOTS]);

impl TimeoutPacer {
    pub fn new() -> Self {
        Self([None; SLOTS])
    }

    /// When a timeout that is due now may take effect, unless that is at once.
    pub fn defer(&mut self, address: SocketAddr, now: Time) -> Option<Time> {
        let slot = &mut self.0[FixedState::default().hash_one(address) as usize % SLOTS];
        slot.take_if(|peer| peer.address != address);
        let peer = slot.get_or_insert(Peer { address, repaid_at: now, last_due: now });
        if PROMPT_TIMEOUTS.take(&mut peer.repaid_at, now) {
            return None;
        }
        peer.last_due = (peer.last_due + SPACING).clamp(now + MIN_DELAY, now + MAX_DELAY);
        Some(peer.last_due)
    }
}
