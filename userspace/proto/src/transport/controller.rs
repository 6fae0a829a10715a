//! What loss recovery asks of a congestion controller.

use super::delivery::Sample;
use crate::Time;
use crate::limits::MAX_PACKET;
use std::time::Duration;

/// RFC 6928.
pub(super) const INITIAL_WINDOW: u64 = 10 * MAX_PACKET as u64;

pub(super) trait Controller: Send {
    /// The bytes that may be in flight.
    fn window(&self) -> u64;

    /// In bytes a second. `rtt` is the smoothed one.
    fn pacing_rate(&self, rtt: Duration) -> f64;

    /// Whether it holds the sender back on purpose, so that samples say little of the path.
    fn limits_samples(&self) -> bool {
        false
    }

    /// Called before a packet is sent with nothing in flight.
    fn on_idle_restart(&mut self, _: Time) {}

    /// Called once for each ACK frame with news, after [`Self::on_loss`] for the losses it shows.
    fn on_ack(&mut self, now: Time, ack: &AckEvent);

    /// Called for each lost packet. `starts_episode` is true for the first loss of a round trip.
    fn on_loss(&mut self, now: Time, size: u64, sample: &Sample, starts_episode: bool);

    /// Called for each ACK frame that reports ECN marks, with about that many bytes. They count as
    /// lost (RFC 3168 §5), and `sample` is of the newest packet that it acknowledges.
    fn on_marks(&mut self, now: Time, size: u64, sample: &Sample, starts_episode: bool) {
        self.on_loss(now, size, sample, starts_episode);
    }

    /// Every packet that was called lost in the last episode has arrived after all.
    fn on_spurious_episode(&mut self);

    /// RFC 9002 §7.6.
    fn on_persistent_congestion(&mut self);
}

pub(super) struct AckEvent {
    /// Newly acknowledged.
    pub bytes: u64,
    /// Of the newest of those packets.
    pub sample: Sample,
    /// Bytes in flight before this acknowledgment, and after it and its losses.
    pub prior_in_flight: u64,
    pub in_flight: u64,
    pub smoothed_rtt: Duration,
    pub mtu: u64,
}
