//! Tells a peer that has died from one that sleeps.
//!
//! The host of a dead daemon answers with ICMP's port unreachable at once. A sleeping host says
//! nothing, and its NAT says the same only once the mapping has expired. So that answer counts only
//! early in a silence, and a server that misses a keepalive sends something to draw it.

use super::Link;
use crate::Time;
use crate::context::Context;
use crate::limits::CLOSED_PORT_TIMEOUT;
use std::time::Duration;

/// Few NATs keep a mapping for less.
const SHORTEST_NAT_TIMEOUT: Duration = Duration::from_secs(30);
const CHECK_AFTER: Duration = Duration::from_secs(24);

/// What is known of the peer since it was last heard.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Liveness {
    Heard,
    Checked,
    PortClosed,
}

impl Link {
    pub fn on_port_closed(&mut self, now: Time) {
        if now - self.heard_at < SHORTEST_NAT_TIMEOUT {
            self.liveness = Liveness::PortClosed;
        }
    }

    pub(super) fn liveness_deadline(&self) -> Time {
        match self.liveness {
            Liveness::Heard if self.connections.count() > 0 => self.heard_at + CHECK_AFTER,
            Liveness::PortClosed => self.heard_at + CLOSED_PORT_TIMEOUT,
            Liveness::Heard | Liveness::Checked => Time::NEVER,
        }
    }

    pub(super) fn check_liveness(&mut self, cx: &Context) {
        match self.liveness {
            _ if cx.now < self.liveness_deadline() => {}
            Liveness::PortClosed => self.close("the other daemon has stopped"),
            _ => (self.liveness, self.ping_due) = (Liveness::Checked, true),
        }
    }
}
