//! Finds packets that the gate redirected and that reached no socket. The kernel drops those without
//! a count, as when a driver hands the program to a lower device.

/// Fewer losses than this prove nothing.
const MIN_EVIDENCE: u64 = 4;

#[derive(Default)]
pub(super) struct LossDetector {
    /// The gate's count at the last call. Those packets have had time to arrive.
    redirected: u64,
    /// The packets offered and lost when delivery last worked.
    baseline: (u64, u64),
    pub undelivered: u64,
}

impl LossDetector {
    /// Takes running totals, some time after the last call. True if nine packets in ten are lost.
    pub fn finds_failure(&mut self, redirected: u64, reached: u64) -> bool {
        let due = std::mem::replace(&mut self.redirected, redirected);
        self.undelivered = self.undelivered.max(due.saturating_sub(reached));
        let (offered, lost) = (due - self.baseline.0, self.undelivered - self.baseline.1);
        if lost * 10 < offered * 9 {
            self.baseline = (due, self.undelivered);
            return false;
        }
        lost >= MIN_EVIDENCE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packets_on_their_way_are_not_lost_and_a_slow_trickle_of_losses_adds_up() {
        let mut detector = LossDetector::default();
        for second in 1..10 {
            assert!(!detector.finds_failure(second * 1000, second * 1000 - 64));
        }
        assert!(!detector.finds_failure(9000, 9000));
        assert_eq!(detector.undelivered, 0);

        let verdicts = [1, 2, 3, 4, 5].map(|lost| detector.finds_failure(9000 + lost, 9000));
        assert_eq!((verdicts, detector.undelivered), ([false, false, false, false, true], 4));
    }
}
