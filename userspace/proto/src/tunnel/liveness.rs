//! Tells a peer that has died from one that is suspended.
//!
//! The host of a dead daemon answers at once with ICMP port unreachable. A suspended host sends
//! nothing, but its NAT sends that too once the mapping has expired. So the ICMP error counts only
//! early in a silence, and an end that misses a keepalive sends a ping to provoke it.

use super::Core;
use crate::Time;
use crate::limits::CLOSED_PORT_TIMEOUT;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// Few NATs keep a mapping for less.
const SHORTEST_NAT_TIMEOUT: Duration = Duration::from_secs(30);
const PING_AFTER: Duration = Duration::from_secs(24);

/// What is known of the peer since it was last heard.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Liveness {
    Heard,
    Pinged,
    PortClosed,
}

impl Core {
    pub fn on_port_closed(&mut self, now: Time) {
        if now - self.heard_at < SHORTEST_NAT_TIMEOUT {
            self.liveness = Liveness::PortClosed;
        }
    }

    pub(super) fn liveness_deadline(&self) -> Time {
        match self.liveness {
            Liveness::Heard if self.connections.count() > 0 => self.heard_at + PING_AFTER,
            Liveness::PortClosed => self.heard_at + CLOSED_PORT_TIMEOUT,
            Liveness::Heard | Liveness::Pinged => Time::NEVER,
        }
    }

    pub(super) fn check_liveness(&mut self, now: Time) {
        match self.liveness {
            _ if now < self.liveness_deadline() => {}
            Liveness::PortClosed => self.close("the other end has stopped"),
            _ => (self.liveness, self.ping_due) = (Liveness::Pinged, true),
        }
    }
}
