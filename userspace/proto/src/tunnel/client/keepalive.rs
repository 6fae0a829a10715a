//! When a client sends a ping. If its NAT has given it another address, the server cannot reach it
//! until then.

use crate::context::Context;
use crate::{RateLimiter, Time};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// A download that a rebinding has cut off goes on after this.
const AFTER_DATA: Duration = Duration::from_secs(1);
const MIN_INTERVAL: Duration = Duration::from_secs(2);
/// For all of a worker's tunnels. Beyond it, they wait for the full interval.
const EARLY_PINGS: RateLimiter = RateLimiter::per_second(50, 100);

/// More data is likeliest soon after the last, so pings start often and slow down.
#[derive(Serialize, Deserialize)]
pub(super) struct Keepalive {
    pub due: Time,
    data_at: Time,
    /// Of the last data or ping.
    refreshed_at: Time,
    /// The server's challenges since this end last moved. Each but the first shows a rebinding.
    challenges: u8,
}

impl Keepalive {
    pub fn new(cx: &Context) -> Self {
        let due = cx.now + cx.config.keepalive_interval;
        Self { due, data_at: cx.now, refreshed_at: cx.now, challenges: 0 }
    }

    /// Each rebinding halves it, since the NAT may have forgotten the mapping for lack of use.
    fn full_interval(&self, cx: &Context) -> Duration {
        let configured = cx.config.keepalive_interval;
        let halved = configured / (1 << (self.challenges.clamp(1, 16) - 1));
        halved.max(MIN_INTERVAL).min(configured)
    }

    pub fn on_data(&mut self, cx: &Context) {
        (self.data_at, self.refreshed_at) = (cx.now, cx.now);
        // More data does not put it off, or a client could not tell that its own packets are lost.
        self.due = self.due.min(cx.now + AFTER_DATA.min(cx.config.keepalive_interval));
    }

    pub fn on_challenge(&mut self, cx: &Context) {
        self.challenges = self.challenges.saturating_add(1);
        self.due = self.due.min(self.refreshed_at + self.full_interval(cx));
    }

    pub fn on_move(&mut self) {
        self.challenges = 0;
    }

    /// True if a ping is due. A tunnel with no connections needs none.
    pub fn poll(&mut self, cx: &mut Context, has_connections: bool) -> bool {
        if cx.now < self.due {
            return false;
        }
        let full = self.full_interval(cx);
        if !has_connections {
            self.due = cx.now + full;
            return false;
        }
        if cx.now < self.refreshed_at + full && !EARLY_PINGS.take(&mut cx.pings_repaid_at, cx.now) {
            self.due = self.refreshed_at + full;
            return false;
        }
        self.refreshed_at = cx.now;
        self.due = cx.now + ((cx.now - self.data_at) / 3).max(MIN_INTERVAL).min(full);
        true
    }
}
