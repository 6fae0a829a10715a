//! Finds the largest packet that a path carries, RFC 8899. Sizes are of the UDP payload.
//!
//! The search stops at the standard size unless both ends have announced a larger limit in a
//! `maxPacket` frame. It then goes up to the lesser of the two.

use crate::Time;
use crate::limits::{BASE_PACKET, MAX_JUMBO_PACKET, MAX_PACKET};
use serde::{Deserialize, Serialize};
use std::time::Duration;

const IPV6_EXTRA: u16 = 20;
/// Lost probes before a size counts as too big. Congestion loses probes too.
const MAX_PROBES: u8 = 3;
const PRECISION: u16 = 16;
const BLACK_HOLE_THRESHOLD: u8 = 3;
const SEARCH_AGAIN_AFTER: Duration = Duration::from_secs(600);

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Mtu {
    current: u16,
    /// What a link with an MTU of 1,500 carries.
    standard: u16,
    ceiling: u16,
    /// The longest packet that each end takes, or 0 until that is known.
    own_limit: u16,
    peer_limit: u16,
    announcement_due: bool,
    /// The smallest size that has failed, and when to try it again.
    too_big: Option<u16>,
    search_again_at: Time,
    lost_probes: u8,
    probe_in_flight: bool,
    newest_large_acknowledged: u64,
    /// Bursts of losses with a large packet in them, since a large one was last acknowledged.
    large_losses: u8,
}

impl Mtu {
    pub fn new(ipv6: bool) -> Self {
        let standard = MAX_PACKET as u16 - if ipv6 { IPV6_EXTRA } else { 0 };
        Self { current: BASE_PACKET as u16, standard, ceiling: standard, ..Self::default() }
    }

    /// Starts over on a new path.
    pub fn reset(&mut self, ipv6: bool) {
        let Self { peer_limit, announcement_due, .. } = *self;
        *self = Self { peer_limit, announcement_due, ..Self::new(ipv6) };
    }

    pub fn current(&self) -> usize {
        self.current.into()
    }

    pub fn knows_own_limit(&self) -> bool {
        self.own_limit != 0
    }

    pub fn forget_own_limit(&mut self) {
        self.own_limit = 0;
    }

    pub fn set_own_limit(&mut self, len: usize) {
        self.own_limit = len.clamp(MAX_PACKET, MAX_JUMBO_PACKET) as u16;
        self.announce_own_limit();
        self.update_ceiling();
    }

    pub fn set_peer_limit(&mut self, len: u64) {
        self.peer_limit = len.min(MAX_JUMBO_PACKET as u64) as u16;
        self.update_ceiling();
    }

    fn update_ceiling(&mut self) {
        self.ceiling = self.own_limit.min(self.peer_limit).max(self.standard);
        self.current = self.current.min(self.ceiling);
        self.too_big = self.too_big.filter(|too_big| *too_big <= self.ceiling);
    }

    /// Queues a `maxPacket` frame, if this end takes more than the standard size.
    pub fn announce_own_limit(&mut self) {
        self.announcement_due = usize::from(self.own_limit) > MAX_PACKET;
    }

    pub fn has_announcement(&self) -> bool {
        self.announcement_due
    }

    pub fn take_announcement(&mut self) -> Option<u64> {
        std::mem::take(&mut self.announcement_due).then_some(self.own_limit.into())
    }

    /// The size of a probe to send now. Most paths carry the standard size or the ceiling, so
    /// those are tried first.
    pub fn poll_probe(&mut self, now: Time) -> Option<usize> {
        if self.probe_in_flight {
            return None;
        }
        self.too_big.take_if(|_| now >= self.search_again_at);
        let standard_may_fit = self.too_big.is_none_or(|size| size > self.standard);
        let size = match self.too_big {
            _ if self.current < self.standard && standard_may_fit => self.standard,
            None => self.ceiling,
            Some(too_big) if too_big > self.current + PRECISION => self.current.midpoint(too_big),
            Some(_) => self.current,
        };
        self.probe_in_flight = size > self.current;
        self.probe_in_flight.then_some(size.into())
    }

    pub fn on_acknowledged(&mut self, number: u64, size: u16, was_probe: bool) {
        if was_probe {
            self.current = self.current.max(size.min(self.ceiling));
            (self.probe_in_flight, self.lost_probes) = (false, 0);
        }
        if size >= self.current && number > self.newest_large_acknowledged {
            (self.newest_large_acknowledged, self.large_losses) = (number, 0);
        }
    }

    pub fn on_probe_lost(&mut self, now: Time, size: u16) {
        self.probe_in_flight = false;
        self.lost_probes += 1;
        if self.lost_probes == MAX_PROBES {
            (self.too_big, self.lost_probes) = (Some(size), 0);
            self.search_again_at = now + SEARCH_AGAIN_AFTER;
        }
    }

    /// Black hole detection. Call it once for each burst of losses with a packet above the base
    /// size. If congestion was the cause, the next probes restore the size.
    pub fn on_large_lost(&mut self, newest_number: u64) {
        if newest_number < self.newest_large_acknowledged || self.current() == BASE_PACKET {
            return;
        }
        self.large_losses += 1;
        if self.large_losses == BLACK_HOLE_THRESHOLD {
            (self.current, self.large_losses) = (BASE_PACKET as u16, 0);
        }
    }
}
