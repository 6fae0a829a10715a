//! Round-trip estimation, RFC 9002 §5.

use crate::limits::MAX_ACK_DELAY;
use std::time::Duration;

pub(crate) const INITIAL_RTT: Duration = Duration::from_millis(100);
const GRANULARITY: Duration = Duration::from_millis(1);

#[derive(Debug, Clone, Copy)]
pub(crate) struct Rtt {
    pub smoothed: Duration,
    latest: Duration,
    variance: Duration,
    /// `None` until the first sample.
    min: Option<Duration>,
}

impl Rtt {
    pub fn new(guess: Duration) -> Self {
        Self { smoothed: guess, latest: guess, variance: guess / 2, min: None }
    }

    pub fn is_measured(&self) -> bool {
        self.min.is_some()
    }

    pub fn sample(&mut self, sample: Duration, ack_delay: Duration) {
        let Some(min) = self.min.map(|min| min.min(sample)) else {
            *self = Self { min: Some(sample), ..Self::new(sample) };
            return;
        };
        let delay = ack_delay.min(MAX_ACK_DELAY);
        let adjusted = if sample >= min + delay { sample - delay } else { sample };
        self.variance = (3 * self.variance + self.smoothed.abs_diff(adjusted)) / 4;
        self.smoothed = (7 * self.smoothed + adjusted) / 8;
        (self.latest, self.min) = (sample, Some(min));
    }

    /// §6.2.1. The peer's timer may fire one tick late, so the granularity counts twice.
    pub fn timeout(&self) -> Duration {
        self.smoothed + (4 * self.variance).max(GRANULARITY) + MAX_ACK_DELAY + GRANULARITY
    }

    /// §6.1.2.
    pub fn loss_delay(&self) -> Duration {
        (self.smoothed.max(self.latest) * 9 / 8).max(GRANULARITY)
    }
}
