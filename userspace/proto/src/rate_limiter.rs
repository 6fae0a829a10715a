use crate::Time;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// A token bucket. The caller keeps its state, `repaid_at`, which is the time at which the bucket
/// will be full again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RateLimiter {
    pub cost_nanos: u64,
    pub burst_nanos: u64,
}

impl RateLimiter {
    pub const fn per_second(rate: u32, burst: u32) -> Self {
        let cost_nanos = 1_000_000_000 / if rate == 0 { 1 } else { rate as u64 };
        Self { cost_nanos, burst_nanos: cost_nanos * burst as u64 }
    }

    /// Takes one unit that will be there within `horizon`, and says from when.
    pub(crate) fn reserve(
        &self,
        repaid_at: &mut Time,
        now: Time,
        horizon: Duration,
    ) -> Option<Time> {
        let patient = Self { burst_nanos: self.burst_nanos + horizon.as_nanos() as u64, ..*self };
        let is_taken = patient.take(repaid_at, now);
        is_taken.then(|| Time::from_nanos(repaid_at.as_nanos().saturating_sub(self.burst_nanos)))
    }

    /// Takes one unit, if there is one.
    pub fn take(&self, repaid_at: &mut Time, now: Time) -> bool {
        let next = (*repaid_at).max(now) + Duration::from_nanos(self.cost_nanos);
        let allowed = next <= now + Duration::from_nanos(self.burst_nanos);
        if allowed {
            *repaid_at = next;
        }
        allowed
    }
}
