//! Tells congestion from random loss.
//!
//! The draft slows down for any loss, and stops probing at 2%, which on a radio link with 1% of
//! random loss halves the rate. Here that holds only while the round trip shows a queue. With none,
//! loss must be clearly above what the path loses anyway.

use serde::{Deserialize, Serialize};

/// The draft's LossThresh.
const THRESHOLD: f64 = 0.02;
/// More than this is never taken for random.
const MAX_BACKGROUND: f64 = 0.1;
/// The packets that the background rate is averaged over.
const MEMORY: f64 = 1000.0;

/// All counts are in packets.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct LossFilter {
    /// In rounds with no queue, while not probing.
    sent: f64,
    lost: f64,
}

impl LossFilter {
    pub fn learn(&mut self, lost: f64, sent: f64) {
        let kept = (MEMORY / self.sent.max(1.0)).min(1.0);
        (self.sent, self.lost) = (self.sent * kept + sent, self.lost * kept + lost);
    }

    pub fn is_too_high(&self, lost: f64, sent: f64, has_queue: bool) -> bool {
        let background = (self.lost / self.sent.max(1.0)).min(MAX_BACKGROUND);
        let expected = sent * (THRESHOLD + 1.5 * background);
        // Three standard deviations of a count with that mean.
        lost > if has_queue && background < THRESHOLD / 8.0 {
            expected
        } else {
            expected + 3.0 * expected.sqrt()
        }
    }

    /// Whether a flow that is not probing should slow down after a round with these losses.
    pub fn is_congestion(&self, lost: f64, sent: f64, has_queue: bool) -> bool {
        (has_queue && lost > 0.0) || self.is_too_high(lost, sent, has_queue)
    }
}
