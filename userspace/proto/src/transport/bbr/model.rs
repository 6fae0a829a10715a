//! What BBR has measured of the path: its bandwidth, its round trip, and how acknowledgments bunch.

use crate::Time;
use serde::{Deserialize, Serialize};
use std::time::Duration;

const PROBE_RTT_INTERVAL: Duration = Duration::from_secs(5);
/// ProbeRTT costs about one round trip of sending, so on a long path it comes less often, and
/// still costs 2%.
const ROUNDS_BETWEEN_PROBE_RTT: u32 = 50;
const MAX_PROBE_RTT_INTERVAL: Duration = Duration::from_secs(30);
/// Half of the draft's ExtraAckedFilterLen, for each of the filter's two slots.
const EXTRA_ACKED_ROUNDS: u64 = 5;

/// The largest value of this period and the one before.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct MaxFilter([f64; 2]);

impl MaxFilter {
    pub fn get(&self) -> f64 {
        self.0[0].max(self.0[1])
    }

    pub fn update(&mut self, value: f64) {
        self.0[1] = self.0[1].max(value);
    }

    /// A period with no sample does not count.
    pub fn advance(&mut self) {
        if self.0[1] > 0.0 {
            self.0 = [self.0[1], 0.0];
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct MinRtt {
    /// Each is a minimum with the time that it was seen: over two ProbeRTT intervals, and over one.
    long: (Duration, Time),
    short: (Duration, Time),
}

impl MinRtt {
    pub fn new(now: Time, guess: Duration) -> Self {
        // `NEVER` marks the guess, which the first sample replaces.
        Self { long: (guess, Time::NEVER), short: (Duration::MAX, now) }
    }

    pub fn get(&self) -> Duration {
        self.long.0
    }

    /// True if it is time for ProbeRTT.
    pub fn update(&mut self, now: Time, rtt: Duration) -> bool {
        let interval = (ROUNDS_BETWEEN_PROBE_RTT * self.get())
            .clamp(PROBE_RTT_INTERVAL, MAX_PROBE_RTT_INTERVAL);
        let has_expired = now > self.short.1 + interval;
        if rtt < self.short.0 || has_expired {
            self.short = (rtt, now);
        }
        if self.short.0 < self.long.0
            || self.long.1 == Time::NEVER
            || now > self.long.1 + 2 * interval
        {
            self.long = self.short;
        }
        has_expired
    }

    pub fn on_probed(&mut self, now: Time) {
        self.short.1 = now;
    }
}

/// The bytes by which acknowledgments have lately run ahead of the bandwidth. The window must cover
/// the silences between such bursts.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Aggregation {
    pub extra_acked: MaxFilter,
    pub started: Time,
    delivered: f64,
}

impl Aggregation {
    pub fn on_round(&mut self, round: u64, is_starting: bool) {
        if is_starting || round.is_multiple_of(EXTRA_ACKED_ROUNDS) {
            self.extra_acked.advance();
        }
    }

    pub fn on_ack(&mut self, now: Time, bytes: f64, bandwidth: f64, window: f64) {
        let mut expected = bandwidth * (now - self.started).as_secs_f64();
        if self.delivered <= expected {
            (self.delivered, self.started, expected) = (0.0, now, 0.0);
        }
        self.delivered += bytes;
        self.extra_acked.update((self.delivered - expected).min(window));
    }
}

/// Finds the point at which sending faster delivers no more.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Plateau {
    baseline: f64,
    rounds: u8,
}

impl Plateau {
    pub fn from(baseline: f64) -> Self {
        Self { baseline, rounds: 0 }
    }

    pub fn on_round(&mut self, rate: f64) {
        match rate >= self.baseline * 1.25 {
            true => *self = Self::from(rate),
            false => self.rounds = self.rounds.saturating_add(1),
        }
    }

    pub fn is_reached(&self) -> bool {
        self.rounds >= 3
    }
}
