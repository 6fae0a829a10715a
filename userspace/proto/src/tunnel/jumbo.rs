//! Packets longer than the standard size. Each end that takes them says so, and then path MTU
//! discovery searches up to the lesser of the two limits. A peer that says nothing gets none.

use super::Link;
use crate::context::Context;
use crate::limits::{MAX_JUMBO_PACKET, MAX_PACKET};
use crate::transport::SentFrame;
use crate::wire::codec::Writer;
use crate::wire::frame::{Frame, MAX_SMALL_FRAME};

/// A tunnel that has carried less is not worth a look at the route.
const BYTES_BEFORE_OFFER: u64 = 64 * 1024;

#[derive(Default)]
pub(super) struct Jumbo {
    /// Each is 0 until it is known.
    own_limit: u16,
    peer_limit: u16,
    offer_due: bool,
}

impl Link {
    fn apply_packet_limits(&mut self) {
        self.recovery.set_mtu_ceiling(self.jumbo.own_limit.min(self.jumbo.peer_limit));
    }

    /// Call when the path or this host's links have changed.
    pub fn forget_own_packet_limit(&mut self) {
        self.jumbo.own_limit = 0;
    }

    pub(super) fn find_own_packet_limit(&mut self, cx: &mut Context) {
        if self.jumbo.own_limit == 0
            && self.bytes_sent + self.bytes_received >= BYTES_BEFORE_OFFER
            && let Some(path) = self.paths.validated
        {
            let limit = if cx.config.pad_packets { 0 } else { cx.host.platform.max_packet(path) };
            self.jumbo.own_limit = limit.clamp(MAX_PACKET, MAX_JUMBO_PACKET) as u16;
            self.jumbo.offer_due = limit > MAX_PACKET;
            self.apply_packet_limits();
        }
    }

    pub(super) fn on_peer_packet_limit(&mut self, len: u64) {
        self.jumbo.peer_limit = len.min(MAX_JUMBO_PACKET as u64) as u16;
        self.apply_packet_limits();
    }

    pub(super) fn owes_packet_limit(&self) -> bool {
        self.jumbo.offer_due
    }

    pub(super) fn on_packet_limit_lost(&mut self) {
        self.jumbo.offer_due = usize::from(self.jumbo.own_limit) > MAX_PACKET;
    }

    pub(super) fn write_packet_limit(&mut self, out: &mut Writer) {
        if self.jumbo.offer_due && out.room() >= MAX_SMALL_FRAME {
            self.jumbo.offer_due = false;
            Frame::MaxPacket { len: self.jumbo.own_limit.into() }.write(out);
            // A peer that does not know the frame would not acknowledge it.
            Frame::Ping.write(out);
            self.recovery.carry(SentFrame::MaxPacket);
        }
    }
}
