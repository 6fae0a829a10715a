//! Finds the largest packet that a path carries, RFC 8899. Sizes are of the UDP payload.

use crate::Time;
use crate::limits::{BASE_PACKET, MAX_PACKET};
use std::time::Duration;

const IPV6_EXTRA: u16 = 20;
/// Congestion loses probes too, so one loss condemns no size.
const TRIES: u8 = 3;
const PRECISION: u16 = 16;
const SUSPICIOUS_LOSSES: u8 = 3;
const SEARCH_AGAIN_AFTER: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub(super) struct Mtu {
    current: u16,
    /// What a link with an MTU of 1,500 carries.
    standard: u16,
    ceiling: u16,
    /// The smallest size that has failed.
    too_big: Option<u16>,
    failures: u8,
    probing: bool,
    search_again_at: Time,
    newest_large_acknowledged: u64,
    suspicion: u8,
}

impl Mtu {
    pub fn new(ipv6: bool) -> Self {
        let standard = MAX_PACKET as u16 - if ipv6 { IPV6_EXTRA } else { 0 };
        Self {
            current: BASE_PACKET as u16,
            standard,
            ceiling: standard,
            too_big: None,
            failures: 0,
            probing: false,
            search_again_at: Time::NEVER,
            newest_large_acknowledged: 0,
            suspicion: 0,
        }
    }

    pub fn current(&self) -> usize {
        self.current.into()
    }

    /// Both ends take packets this long. A standard one is always allowed.
    pub fn set_ceiling(&mut self, len: u16) {
        self.ceiling = len.max(self.standard);
        self.current = self.current.min(self.ceiling);
        self.too_big = self.too_big.filter(|too_big| *too_big <= self.ceiling);
    }

    /// The standard size and then the ceiling are tried first, since most paths carry one of them.
    pub fn next_probe(&mut self, now: Time) -> Option<usize> {
        if self.probing {
            return None;
        }
        if now >= self.search_again_at {
            (self.too_big, self.search_again_at) = (None, Time::NEVER);
        }
        let size = match self.too_big {
            limit
                if self.current < self.standard
                    && limit.is_none_or(|size| size > self.standard) =>
            {
                self.standard
            }
            None => self.ceiling,
            Some(too_big) if too_big > self.current + PRECISION => self.current.midpoint(too_big),
            Some(_) => self.current,
        };
        self.probing = size > self.current;
        self.probing.then_some(size.into())
    }

    pub fn on_acknowledged(&mut self, number: u64, size: u16, was_probe: bool) {
        if was_probe {
            self.current = self.current.max(size.min(self.ceiling));
            (self.probing, self.failures) = (false, 0);
        }
        if size >= self.current && number > self.newest_large_acknowledged {
            (self.newest_large_acknowledged, self.suspicion) = (number, 0);
        }
    }

    pub fn on_probe_lost(&mut self, now: Time, size: u16) {
        self.probing = false;
        self.failures += 1;
        if self.failures == TRIES {
            (self.too_big, self.failures) = (Some(size), 0);
            self.search_again_at = now + SEARCH_AGAIN_AFTER;
        }
    }

    /// Called once for each burst of losses that held a packet above the base size. A fall back
    /// that was only congestion is undone by the next probes. What was too big stays so.
    pub fn on_large_lost(&mut self, newest_number: u64) {
        if newest_number < self.newest_large_acknowledged || self.current() == BASE_PACKET {
            return;
        }
        self.suspicion += 1;
        if self.suspicion == SUSPICIOUS_LOSSES {
            (self.current, self.suspicion) = (BASE_PACKET as u16, 0);
        }
    }
}
