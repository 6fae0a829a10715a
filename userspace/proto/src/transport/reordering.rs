//! Learns how late a packet may arrive and still not be lost, as RFC 8985 §6.2 does, and finds the
//! loss episodes that were no loss at all.

use crate::Time;
use crate::wire::frame::Ack;
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::time::Duration;

const MAX_REMEMBERED_LOSSES: usize = 128;
/// A learnt window is forgotten after this many episodes that show no reordering.
const EPISODES_TO_FORGET: u8 = 16;
/// The window is at most one round trip, or this on a short path, where Wi-Fi's retries take longer.
const SHORT_PATH_WINDOW: Duration = Duration::from_millis(20);

/// It is made at a tunnel's first loss.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Reordering {
    /// `None` until a packet that was called lost has arrived.
    pub window: Option<Duration>,
    episodes_left: u8,
    /// The number and send time of the last packets that were called lost.
    lost: VecDeque<(u64, Time)>,
    /// Losses of packets sent before this belong to the last episode, which starts at this number.
    episode_end: Time,
    episode_start: u64,
    /// Those of its losses that have not arrived since.
    unexplained: u32,
}

impl Reordering {
    /// True if this loss starts an episode.
    pub fn on_lost(&mut self, now: Time, number: u64, sent_at: Time) -> bool {
        if self.lost.len() == MAX_REMEMBERED_LOSSES {
            self.lost.pop_front();
        }
        self.lost.push_back((number, sent_at));
        self.on_congestion(now, number, sent_at)
    }

    /// For a loss or an ECN mark. Nothing explains a mark away, so its episode is never undone.
    pub fn on_congestion(&mut self, now: Time, number: u64, sent_at: Time) -> bool {
        let starts_episode = sent_at >= self.episode_end;
        if starts_episode {
            (self.episode_end, self.episode_start, self.unexplained) =
                (now + Duration::from_nanos(1), number, 0);
            self.episodes_left = self.episodes_left.saturating_sub(1);
            self.window = self.window.filter(|_| self.episodes_left > 0);
        }
        self.unexplained += 1;
        starts_episode
    }

    /// True if this acknowledges the last of the episode's packets.
    pub fn on_ack(&mut self, now: Time, ack: &Ack, rtt: Duration) -> bool {
        let (longest, mut is_spurious) = (rtt.max(SHORT_PATH_WINDOW), false);
        while self.lost.pop_front_if(|(_, sent_at)| now - *sent_at > 4 * longest).is_some() {}
        for range in ack.ranges().take(if self.lost.is_empty() { 0 } else { usize::MAX }) {
            let [from, to] = [range.start, range.end]
                .map(|end| self.lost.partition_point(|(number, _)| *number < end));
            for (number, sent_at) in self.lost.drain(from..to) {
                let late_by = (now - sent_at).saturating_sub(rtt);
                self.window = self.window.max(Some((late_by * 5 / 4).min(longest)));
                self.episodes_left = EPISODES_TO_FORGET;
                if number >= self.episode_start {
                    self.unexplained -= 1;
                    is_spurious = self.unexplained == 0;
                }
            }
        }
        if is_spurious {
            self.episode_end = Time::ZERO;
        }
        is_spurious
    }

    pub fn shrink(&mut self) {
        self.lost = VecDeque::new();
    }
}
