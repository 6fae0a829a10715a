//! Round-trip estimation, RFC 9002 §5.

use crate::limits::MAX_ACK_DELAY;
use serde::{Deserialize, Serialize};
use std::time::Duration;

pub(crate) const INITIAL_RTT: Duration = Duration::from_millis(100);
const GRANULARITY: Duration = Duration::from_millis(1);

/// In nanoseconds, which take half the room of a `Duration`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Rtt {
    smoothed: u64,
    latest: u64,
    variance: u64,
    /// `u64::MAX` until the first sample.
    min: u64,
}

impl Rtt {
    pub fn new(guess: Duration) -> Self {
        let guess = guess.as_nanos() as u64;
        Self { smoothed: guess, latest: guess, variance: guess / 2, min: u64::MAX }
    }

    pub fn smoothed(&self) -> Duration {
        Duration::from_nanos(self.smoothed)
    }

    pub fn is_measured(&self) -> bool {
        self.min != u64::MAX
    }

    pub fn update(&mut self, sample: Duration, ack_delay: Duration) {
        let latest = sample.as_nanos() as u64;
        if !self.is_measured() {
            *self = Self { min: latest, ..Self::new(sample) };
            return;
        }
        let delay = ack_delay.min(MAX_ACK_DELAY).as_nanos() as u64;
        (self.latest, self.min) = (latest, self.min.min(latest));
        let adjusted = if latest >= self.min + delay { latest - delay } else { latest };
        self.variance = (3 * self.variance + self.smoothed.abs_diff(adjusted)) / 4;
        self.smoothed = (7 * self.smoothed + adjusted) / 8;
    }

    /// The probe timeout of §6.2.1. The granularity counts twice, as the peer's timer may be late.
    pub fn timeout(&self) -> Duration {
        let margin = Duration::from_nanos(4 * self.variance).max(GRANULARITY);
        self.smoothed() + margin + MAX_ACK_DELAY + GRANULARITY
    }

    /// §6.1.2, with more time on a path that is known to reorder.
    pub fn loss_delay(&self, reordering: Duration) -> Duration {
        let rtt = Duration::from_nanos(self.smoothed.max(self.latest));
        (rtt + reordering.max(rtt / 8)).max(GRANULARITY)
    }
}
