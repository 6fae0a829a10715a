//! HyStart++, RFC 9406: leaves slow start when the round trip grows, before the queue overflows.

use super::delivery::Sample;
use serde::{Deserialize, Serialize};
use std::time::Duration;

const MIN_RTT_THRESH: Duration = Duration::from_millis(4);
const MAX_RTT_THRESH: Duration = Duration::from_millis(16);
const MIN_RTT_DIVISOR: u32 = 8;
const N_RTT_SAMPLE: u32 = 8;
const CSS_GROWTH_DIVISOR: f64 = 4.0;
const CSS_ROUNDS: u8 = 5;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct HyStart {
    /// The round ends when a packet that was sent after this much had been delivered is acknowledged.
    round_end: u64,
    last_round_min_rtt: Option<Duration>,
    round_min_rtt: Option<Duration>,
    samples: u32,
    /// In conservative slow start: the RTT that began it, and the rounds since.
    conservative: Option<(Duration, u8)>,
}

impl HyStart {
    /// The share of the acknowledged bytes that the window grows by. `None` ends slow start.
    pub fn on_ack(&mut self, sample: &Sample, rtt: Duration) -> Option<f64> {
        if sample.prior_delivered >= self.round_end {
            (self.round_end, self.samples) = (sample.total_delivered, 0);
            self.last_round_min_rtt = self.round_min_rtt.take();
            self.conservative.iter_mut().for_each(|(_, rounds)| *rounds += 1);
        }
        let current =
            *self.round_min_rtt.insert(self.round_min_rtt.map_or(rtt, |min| min.min(rtt)));
        self.samples += 1;
        match (self.conservative, self.last_round_min_rtt) {
            (Some((_, CSS_ROUNDS..)), _) => return None,
            _ if self.samples < N_RTT_SAMPLE => {}
            (Some((baseline, _)), _) if current < baseline => self.conservative = None,
            (None, Some(last))
                if current
                    >= last + (last / MIN_RTT_DIVISOR).clamp(MIN_RTT_THRESH, MAX_RTT_THRESH) =>
            {
                self.conservative = Some((current, 0));
            }
            _ => {}
        }
        Some(if self.conservative.is_some() { 1.0 / CSS_GROWTH_DIVISOR } else { 1.0 })
    }
}
