//! Spreads a window over a round trip, RFC 9002 §7.7.

use super::controller::INITIAL_WINDOW;
use crate::Time;
use crate::limits::MAX_PACKET;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// Timers tick in milliseconds, so a late one must be able to catch up.
const BURST_SECONDS: f64 = 0.002;
const MIN_BURST: f64 = 2.0 * MAX_PACKET as f64;
/// Many NICs have receive rings of 256 frames.
const MAX_BURST: f64 = 256.0 * MAX_PACKET as f64;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Pacer {
    /// Bytes sent ahead of the pacing rate, as of `updated`.
    debt: f64,
    updated: Time,
}

impl Pacer {
    /// After a pause the bottleneck's queue is empty, so an initial window may leave at once.
    pub fn on_idle_restart(&mut self, now: Time) {
        (self.debt, self.updated) = (MIN_BURST - INITIAL_WINDOW as f64, now);
    }

    /// `None` if a packet may leave now, else when one may.
    pub fn poll(&mut self, now: Time, bytes_per_second: f64) -> Option<Time> {
        if now != self.updated {
            let earned = (now - self.updated).as_secs_f64() * bytes_per_second;
            (self.debt, self.updated) = ((self.debt - earned).max(0.0), now);
        }
        let excess = self.debt - (bytes_per_second * BURST_SECONDS).clamp(MIN_BURST, MAX_BURST);
        (excess > 0.0)
            .then(|| now + Duration::from_secs_f64((excess + MAX_PACKET as f64) / bytes_per_second))
    }

    pub fn on_sent(&mut self, bytes: usize) {
        self.debt += bytes as f64;
    }
}
