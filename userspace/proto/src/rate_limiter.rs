use crate::Time;
use std::time::Duration;

/// A rate with a burst. Its state is one time, kept by the caller: when all that was spent will
/// have been earned back.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RateLimiter {
    pub cost_nanos: u64,
    pub burst_nanos: u64,
}

impl RateLimiter {
    pub const fn per_second(rate: u32, burst: u32) -> Self {
        let cost_nanos = 1_000_000_000 / if rate == 0 { 1 } else { rate as u64 };
        Self { cost_nanos, burst_nanos: cost_nanos * burst as u64 }
    }

    /// Spends one unit, if there is one.
    pub fn take(&self, repaid_at: &mut Time, now: Time) -> bool {
        let next = (*repaid_at).max(now) + Duration::from_nanos(self.cost_nanos);
        let allowed = next <= now + Duration::from_nanos(self.burst_nanos);
        if allowed {
            *repaid_at = next;
        }
        allowed
    }
}
