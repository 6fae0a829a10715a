//! Per-tunnel reliability and pace: what to resend, and when and how much to send.

mod acks;
mod cubic;
mod mtu;
mod pacer;
mod recovery;
mod rtt;

pub(crate) use acks::Acks;
pub(crate) use recovery::{Outcome, PacketInfo, Recovery, SentFrame};
pub(crate) use rtt::{INITIAL_RTT, Rtt};

use std::time::Duration;

/// The ceiling on retry intervals: a second through a short outage, so that its end is noticed
/// quickly, then slowly more.
pub(crate) fn max_backoff(silence: Duration) -> Duration {
    (silence / 16).clamp(Duration::from_secs(1), Duration::from_secs(30))
}
