//! Measures how fast the path delivers, as in draft-ietf-ccwg-bbr §4.1.

use crate::Time;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The sampler's state when a packet was sent.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Stamp {
    delivered: u64,
    delivered_at: Time,
    first_sent_at: Time,
    /// It wraps, since only differences are used.
    lost: u32,
    /// With the packet itself.
    in_flight: u32,
    is_app_limited: bool,
}

/// What has happened between the sending of a packet and its acknowledgment or loss.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Sample {
    pub sent_at: Time,
    /// All bytes delivered before it was sent, and by now.
    pub prior_delivered: u64,
    pub total_delivered: u64,
    pub interval: Duration,
    pub lost: u64,
    /// When it was sent.
    pub in_flight: u64,
    /// The sender had run out of data, so the rate may be less than the path's.
    pub is_app_limited: bool,
}

impl Sample {
    pub fn delivered(&self) -> u64 {
        self.total_delivered - self.prior_delivered
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Sampler {
    delivered: u64,
    delivered_at: Time,
    /// When the packet that was last acknowledged was sent.
    first_sent_at: Time,
    /// Packets are application-limited until more than this has been delivered.
    app_limited_until: u64,
    lost: u32,
}

impl Sampler {
    pub fn is_app_limited(&self) -> bool {
        self.delivered <= self.app_limited_until
    }

    pub fn set_app_limited(&mut self, in_flight: u64) {
        self.app_limited_until = self.delivered + in_flight;
    }

    /// `in_flight` does not yet count the packet.
    pub fn on_sent(&mut self, now: Time, in_flight: u64, size: u16) -> Stamp {
        if in_flight == 0 {
            (self.first_sent_at, self.delivered_at) = (now, now);
        }
        Stamp {
            delivered: self.delivered,
            delivered_at: self.delivered_at,
            first_sent_at: self.first_sent_at,
            lost: self.lost,
            in_flight: in_flight as u32 + u32::from(size),
            is_app_limited: self.is_app_limited(),
        }
    }

    /// `newest_sent` is when the last of these bytes were sent.
    pub fn on_acknowledged(&mut self, now: Time, bytes: u64, newest_sent: Time) {
        (self.delivered, self.delivered_at) = (self.delivered + bytes, now);
        self.first_sent_at = self.first_sent_at.max(newest_sent);
    }

    pub fn on_lost(&mut self, bytes: u32) {
        self.lost = self.lost.wrapping_add(bytes);
    }

    pub fn sample(&self, now: Time, sent_at: Time, stamp: &Stamp) -> Sample {
        Sample {
            sent_at,
            prior_delivered: stamp.delivered,
            total_delivered: self.delivered,
            // The longer of the two, since acknowledgments can arrive closer together than packets left.
            interval: (now - stamp.delivered_at).max(sent_at - stamp.first_sent_at),
            lost: self.lost.wrapping_sub(stamp.lost).into(),
            in_flight: stamp.in_flight.into(),
            is_app_limited: stamp.is_app_limited,
        }
    }
}
