//! Which packets have arrived, and when the peer is told.

use crate::limits::{MAX_ACK_DELAY, MAX_ACK_RANGES};
use crate::ranges::ReplayFilter;
use crate::wire::codec::Writer;
use crate::wire::frame::{Ack, EcnCounts};
use crate::{Ecn, Time};
use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Acks {
    received: ReplayFilter<MAX_ACK_RANGES>,
    /// The peer knows of all that arrived below this.
    reported: u64,
    largest_at: Time,
    unreported: bool,
    due: Time,
    pub ecn_counts: EcnCounts,
}

impl Acks {
    pub fn new() -> Self {
        Self { due: Time::NEVER, ..Self::default() }
    }

    /// One past the largest number received.
    fn next(&self) -> u64 {
        self.received.ranges().last().map_or(0, |last| last.end)
    }

    pub fn is_newest(&self, number: u64) -> bool {
        number >= self.next()
    }

    pub fn is_duplicate(&self, number: u64) -> bool {
        !self.is_newest(number) && self.received.contains(number)
    }

    /// The ACK of a single in-order packet is delayed, so that it can share a reply's packet.
    pub fn on_packet(&mut self, now: Time, number: u64, ecn: Ecn, wants_ack: bool) {
        let may_wait = number == self.next() && ecn != Ecn::Ce;
        let EcnCounts { ect0, ce } = &mut self.ecn_counts;
        *ect0 = ect0.wrapping_add((ecn == Ecn::Ect0).into());
        *ce = ce.wrapping_add((ecn == Ecn::Ce).into());
        if self.is_newest(number) {
            self.largest_at = now;
        }
        self.received.insert(number);
        self.reported = self.reported.min(number);
        self.unreported = true;
        if wants_ack {
            self.due = if may_wait && self.due == Time::NEVER { now + MAX_ACK_DELAY } else { now };
        }
    }

    pub fn due(&self) -> Time {
        self.due
    }

    /// Whether a packet has arrived since the last ACK.
    pub fn has_news(&self) -> bool {
        self.unreported
    }

    /// Returns the lowest number that a later frame must still cover if this one arrives.
    pub fn write(&mut self, now: Time, out: &mut Writer) -> u64 {
        let newest = self.next();
        let wanted =
            |range: &std::ops::Range<u64>| range.end > self.reported || range.end == newest;
        Ack::write(
            out,
            now - self.largest_at,
            self.received.ranges().iter().rev().take_while(wanted),
        );
        (self.unreported, self.due) = (false, Time::NEVER);
        newest
    }

    pub fn on_ack_acked(&mut self, below: u64) {
        self.reported = self.reported.max(below);
    }
}
