//! What loss recovery asks of a congestion controller.

use crate::Time;
use std::time::Duration;

pub(super) trait Controller {
    /// The state for a new path.
    fn new() -> Self;

    /// The bytes that may be in flight.
    fn window(&self) -> u64;

    /// In bytes a second. `window` is the one in force, which is at least two packets.
    fn pacing_rate(&self, window: u64, rtt: Duration) -> f64;

    /// Called once for each ACK frame with news, after [`Self::on_loss`] for the losses it shows.
    fn on_ack(&mut self, now: Time, ack: &AckEvent);

    /// Called once for each burst of losses, with the send time of its newest packet.
    fn on_loss(&mut self, now: Time, newest_sent: Time);

    /// RFC 9002 §7.6.
    fn on_persistent_congestion(&mut self);
}

pub(super) struct AckEvent {
    /// Bytes newly acknowledged, and when the newest of them were sent.
    pub bytes: u64,
    pub newest_sent: Time,
    /// Bytes in flight before this acknowledgment.
    pub in_flight: u64,
    pub window: u64,
    /// Smoothed.
    pub rtt: Duration,
    pub mtu: usize,
}

impl AckEvent {
    /// The sender used too little of its window to learn anything of the path (RFC 9002 §7.8).
    pub fn is_app_limited(&self) -> bool {
        2 * self.in_flight < self.window
    }
}
