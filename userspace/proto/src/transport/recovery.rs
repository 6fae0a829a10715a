//! Loss detection and the decision to send, RFC 9002.

use super::cubic::{Cubic, Link};
use super::mtu::Mtu;
use super::pacer::Pacer;
use super::{Rtt, max_backoff};
use crate::Time;
use crate::error::Reject;
use crate::lazy::Lazy;
use crate::limits::{BASE_PACKET, MAX_PACKETS_IN_FLIGHT};
use crate::stream::Segment;
use crate::wire::frame::Ack;
use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::time::Duration;

const PACKET_THRESHOLD: u64 = 3;
const PERSISTENT_CONGESTION_TIMEOUTS: u32 = 3;
/// Packets sent on each timeout, whatever the window.
const TIMEOUT_PACKETS: u8 = 2;
/// After so many, all in flight is written off, or a peer that never acknowledges could grow it.
const TIMEOUTS_REMEMBERED: u32 = 16;

/// Something in a packet that is sent again if the packet is lost.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum SentFrame {
    Data {
        connection: u64,
        segment: Segment,
    },
    Reset {
        connection: u64,
    },
    Window {
        connection: u64,
    },
    Credit,
    Puzzle,
    Solution,
    NextTid {
        generation: u64,
    },
    RekeyNow,
    MaxPacket,
    /// An acknowledgment of all below this number.
    Report {
        below: u64,
    },
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Outcome {
    Acknowledged(SentFrame),
    Lost(SentFrame),
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct PacketInfo {
    pub number: u64,
    pub size: u16,
    pub is_mtu_probe: bool,
}

#[derive(Debug, Clone, Copy)]
struct Sent {
    info: PacketInfo,
    time: Time,
    /// Its items, counted from the tunnel's first.
    first_item: u64,
    items: u16,
    acknowledged: bool,
}

#[derive(Debug)]
pub(crate) struct Recovery {
    pub rtt: Rtt,
    cubic: Cubic,
    pacer: Pacer,
    mtu: Mtu,
    /// Packets that want an acknowledgment, by number. The first is always still in flight.
    sent: Lazy<VecDeque<Sent>>,
    items: Lazy<VecDeque<SentFrame>>,
    items_dropped: u64,
    in_flight: u64,
    next_number: u64,
    next_skip: u64,
    skipped: Option<NonZeroU64>,
    largest_acknowledged: Option<u64>,
    last_sent: Time,
    /// The exponent of the backoff.
    timeouts: u32,
    /// Timeouts since the last acknowledgment, and when the first of them came.
    unanswered: (u32, Time),
    timeout_packets: u8,
    /// When the pacer lets the next packet go, if it holds one.
    paced_until: Time,
}

impl Recovery {
    pub fn new(rtt: Duration, ipv6: bool, random: u16) -> Self {
        Self {
            rtt: Rtt::new(rtt),
            cubic: Cubic::new(),
            pacer: Pacer::default(),
            mtu: Mtu::new(ipv6),
            sent: Lazy::new(),
            items: Lazy::new(),
            items_dropped: 0,
            in_flight: 0,
            next_number: 0,
            next_skip: 4 + u64::from(random % 64),
            skipped: None,
            largest_acknowledged: None,
            last_sent: Time::ZERO,
            timeouts: 0,
            unanswered: (0, Time::NEVER),
            timeout_packets: 0,
            paced_until: Time::NEVER,
        }
    }

    pub fn window(&self) -> u64 {
        self.cubic.window().max(2 * self.mtu() as u64)
    }

    pub fn packets_in_flight(&self) -> usize {
        self.sent.len()
    }

    pub fn mtu(&self) -> usize {
        self.mtu.current()
    }

    pub fn set_mtu_ceiling(&mut self, len: u16) {
        self.mtu.set_ceiling(len);
    }

    pub fn next_mtu_probe(&mut self, now: Time) -> Option<usize> {
        self.mtu.next_probe(now)
    }

    /// Skips a number now and then, so that a peer that acknowledges blindly is caught.
    pub fn take_number(&mut self, random: impl FnOnce() -> u16) -> u64 {
        if self.next_number == self.next_skip {
            self.skipped = NonZeroU64::new(self.next_number);
            self.next_number += 1;
            let spread = (2 * self.next_number).min(8192);
            self.next_skip = self.next_number + 16 + u64::from(random()) % spread;
        }
        self.next_number += 1;
        self.next_number - 1
    }

    pub fn unanswered_timeouts(&self) -> u32 {
        self.unanswered.0
    }

    pub fn owes_timeout_packet(&self) -> bool {
        self.timeout_packets > 0
    }

    /// Whether the window and the pacer let a packet go now.
    pub fn may_send(&mut self, now: Time) -> bool {
        if self.in_flight >= self.window() || self.sent.len() >= MAX_PACKETS_IN_FLIGHT {
            return false;
        }
        let gain = if self.cubic.in_slow_start() { 2.0 } else { 1.25 };
        let rate = gain * self.window() as f64 / self.rtt.smoothed.as_secs_f64().max(1e-6);
        self.paced_until = self.pacer.wait(now, rate).unwrap_or(Time::NEVER);
        self.paced_until == Time::NEVER
    }

    /// Notes an item of the packet being built, which must then go to [`Self::on_sent`].
    pub fn carry(&mut self, item: SentFrame) {
        self.items.push_back(item);
    }

    pub fn on_sent(&mut self, now: Time, info: PacketInfo) {
        let first_item = self
            .sent
            .back()
            .map_or(self.items_dropped, |last| last.first_item + u64::from(last.items));
        let items = (self.items_dropped + self.items.len() as u64 - first_item) as u16;
        self.sent.push_back(Sent { info, time: now, first_item, items, acknowledged: false });
        self.in_flight += u64::from(info.size);
        self.pacer.on_sent(info.size.into());
        self.last_sent = now;
        self.timeout_packets = self.timeout_packets.saturating_sub(1);
    }

    fn items_of(&self, packet: &Sent) -> impl Iterator<Item = SentFrame> {
        let first = (packet.first_item - self.items_dropped) as usize;
        self.items.range(first..first + usize::from(packet.items)).copied()
    }

    fn pop_oldest(&mut self) {
        if let Some(packet) = self.sent.pop_front() {
            self.items.drain(..usize::from(packet.items));
            self.items_dropped += u64::from(packet.items);
        }
    }

    pub fn on_ack(&mut self, now: Time, ack: &Ack, out: &mut Vec<Outcome>) -> Result<(), Reject> {
        let blind = |number: NonZeroU64| ack.ranges().any(|range| range.contains(&number.get()));
        if ack.largest >= self.next_number || self.skipped.is_some_and(blind) {
            return Err(Reject::Violation);
        }
        let (in_flight, mut newest) = (self.in_flight, None::<Sent>);
        for range in ack.ranges() {
            let from = self.sent.partition_point(|packet| packet.info.number < range.start);
            let to = self.sent.partition_point(|packet| packet.info.number < range.end);
            for index in from..to {
                let packet = self.sent[index];
                if std::mem::replace(&mut self.sent[index].acknowledged, true) {
                    continue;
                }
                let PacketInfo { number, size, is_mtu_probe } = packet.info;
                self.in_flight -= u64::from(size);
                self.mtu.on_acknowledged(number, size, is_mtu_probe);
                out.extend(self.items_of(&packet).map(Outcome::Acknowledged));
                newest = newest.filter(|other| other.info.number > number).or(Some(packet));
            }
        }
        self.largest_acknowledged = self.largest_acknowledged.max(Some(ack.largest));
        let acknowledged = in_flight - self.in_flight;
        if let Some(newest) = newest {
            if newest.info.number == ack.largest {
                self.rtt.sample(now - newest.time, ack.delay);
            }
            (self.timeouts, self.timeout_packets, self.unanswered) = (0, 0, (0, Time::NEVER));
        }
        self.detect_losses(now, out);
        if let Some(newest) = newest {
            let link = Link { rtt: self.rtt.smoothed, packet_size: self.mtu() };
            self.cubic.on_ack(now, newest.time, acknowledged, in_flight, link);
        }
        Ok(())
    }

    /// When the oldest packet counts as lost, given that a later one has arrived (§6.1).
    fn loss_time(&self) -> Option<Time> {
        let oldest = self.sent.front()?;
        match self.largest_acknowledged?.checked_sub(oldest.info.number)? {
            PACKET_THRESHOLD.. => Some(Time::ZERO),
            _ => Some(oldest.time + self.rtt.loss_delay()),
        }
    }

    fn detect_losses(&mut self, now: Time, out: &mut Vec<Outcome>) {
        let (mut newest_lost, mut newest_large, mut run_start) = (None, None, None);
        let mut persistent = false;
        while let Some(&packet) = self.sent.front() {
            if packet.acknowledged {
                run_start = None;
            } else if self.loss_time().is_none_or(|time| now < time) {
                break;
            } else if self.give_up_on(now, &packet, out) {
                let run = packet.time - *run_start.get_or_insert(packet.time);
                persistent |= run > PERSISTENT_CONGESTION_TIMEOUTS * self.rtt.timeout();
                newest_lost = Some(packet.time);
                if usize::from(packet.info.size) > BASE_PACKET {
                    newest_large = Some(packet.info.number);
                }
            }
            self.pop_oldest();
        }
        if let Some(sent) = newest_lost {
            self.cubic.on_loss(now, sent);
        }
        if persistent && self.rtt.is_measured() {
            self.cubic.on_persistent_congestion();
        }
        if let Some(number) = newest_large {
            self.mtu.on_large_lost(number);
        }
    }

    /// True if this loss is a sign of congestion.
    fn give_up_on(&mut self, now: Time, packet: &Sent, out: &mut Vec<Outcome>) -> bool {
        self.in_flight -= u64::from(packet.info.size);
        out.extend(self.items_of(packet).map(Outcome::Lost));
        if packet.info.is_mtu_probe {
            self.mtu.on_probe_lost(now, packet.info.size);
        }
        !packet.info.is_mtu_probe
    }

    fn give_up_on_all(&mut self, now: Time, out: &mut Vec<Outcome>) {
        while let Some(&packet) = self.sent.front() {
            if !packet.acknowledged {
                self.give_up_on(now, &packet, out);
            }
            self.pop_oldest();
        }
    }

    /// Sends all that is in flight again at once, with no blame on the path.
    pub fn resend_all(&mut self, now: Time, out: &mut Vec<Outcome>) {
        self.give_up_on_all(now, out);
        (self.timeouts, self.timeout_packets, self.pacer) = (0, 0, Pacer::default());
    }

    /// §9.4 of RFC 9000: nothing is known of a new path. The old round trip is the best guess.
    pub fn on_new_path(&mut self, now: Time, ipv6: bool, out: &mut Vec<Outcome>) {
        self.resend_all(now, out);
        (self.cubic, self.mtu) = (Cubic::new(), Mtu::new(ipv6));
        self.rtt = Rtt::new(self.rtt.smoothed);
    }

    /// A packet from a peer that had gone quiet: stop waiting out a long timeout.
    pub fn on_peer_returned(&mut self) {
        self.timeouts = self.timeouts.min(2);
    }

    fn timeout_at(&self) -> Time {
        if self.sent.is_empty() || self.timeout_packets > 0 {
            return Time::NEVER;
        }
        let base = self.rtt.timeout();
        let ceiling = max_backoff(self.last_sent - self.unanswered.1).max(2 * base);
        self.last_sent + base.saturating_mul(1 << self.timeouts.min(16)).min(ceiling)
    }

    pub fn deadline(&self) -> Time {
        self.loss_time().unwrap_or_else(|| self.timeout_at()).min(self.paced_until)
    }

    pub fn on_deadline(&mut self, now: Time, out: &mut Vec<Outcome>) {
        if now >= self.paced_until {
            self.paced_until = Time::NEVER;
        }
        if self.loss_time().is_some() {
            self.detect_losses(now, out);
        } else if now >= self.timeout_at() {
            self.timeouts += 1;
            // With no sign of the peer for long, one packet asks as well as two.
            self.timeout_packets = if self.timeouts < 5 { TIMEOUT_PACKETS } else { 1 };
            self.unanswered = (self.unanswered.0 + 1, self.unanswered.1.min(now));
            if self.unanswered.0.is_multiple_of(TIMEOUTS_REMEMBERED) {
                self.give_up_on_all(now, out);
                self.cubic.on_persistent_congestion();
            }
            // A timeout proves no loss (§6.2): the oldest packet stays in flight as it is repeated.
            let unanswered = self.sent.iter().filter(|packet| !packet.acknowledged);
            if let Some(oldest) = unanswered.into_iter().find(|packet| packet.items > 0) {
                out.extend(self.items_of(oldest).map(Outcome::Lost));
            }
        }
    }

    /// Gives back what a burst made the queues grow to.
    pub fn shrink(&mut self) {
        if self.sent.is_empty() {
            (self.sent, self.items) = (Lazy::new(), Lazy::new());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::codec::{Reader, Writer};
    use crate::wire::frame::Frame;
    use std::ops::Range;

    const RTT: Duration = Duration::from_millis(100);

    /// Each packet carries an item that names its number. No number under 67 is skipped.
    fn after_sending(packets: u64) -> Recovery {
        let mut recovery = Recovery::new(RTT, false, 63);
        for _ in 0..packets {
            let number = recovery.take_number(|| 0);
            recovery.carry(SentFrame::Reset { connection: number });
            recovery.on_sent(Time::ZERO, PacketInfo { number, size: 1200, is_mtu_probe: false });
        }
        recovery
    }

    fn lost(outcomes: Vec<Outcome>) -> Vec<u64> {
        let number = |outcome| match outcome {
            Outcome::Lost(SentFrame::Reset { connection }) => Some(connection),
            _ => None,
        };
        outcomes.into_iter().filter_map(number).collect()
    }

    fn acknowledge(recovery: &mut Recovery, range: Range<u64>) -> Result<Vec<u64>, Reject> {
        let (mut bytes, mut outcomes) = ([0; 100], Vec::new());
        Ack::write(&mut Writer::new(&mut bytes), Duration::ZERO, std::iter::once(range));
        let Ok(Some(Frame::Ack(ack))) = Frame::next(&mut Reader(&bytes)) else { unreachable!() };
        recovery.on_ack(Time::ZERO + RTT, &ack, &mut outcomes).map(|()| lost(outcomes))
    }

    fn wait(recovery: &mut Recovery) -> (Duration, Vec<u64>) {
        let (deadline, mut outcomes) = (recovery.deadline(), Vec::new());
        recovery.on_deadline(deadline, &mut outcomes);
        (deadline - Time::ZERO, lost(outcomes))
    }

    #[test]
    fn packet_is_lost_three_behind_an_acknowledged_one_or_an_eighth_of_a_round_trip_late() {
        let mut recovery = after_sending(5);
        assert_eq!(acknowledge(&mut recovery, 4..5), Ok(vec![0, 1]));
        assert_eq!(wait(&mut recovery), (RTT * 9 / 8, vec![2, 3]));
        assert_eq!((recovery.packets_in_flight(), recovery.window()), (0, 8400));
    }

    #[test]
    fn timeout_repeats_the_oldest_packet_and_blames_no_congestion() {
        let mut recovery = after_sending(3);
        assert_eq!(wait(&mut recovery).1, [0]);
        assert!(recovery.owes_timeout_packet());
        assert_eq!((recovery.packets_in_flight(), recovery.window()), (3, 12_000));
    }

    #[test]
    fn acknowledging_what_was_never_sent_is_a_violation() {
        assert_eq!(acknowledge(&mut after_sending(3), 0..4), Err(Reject::Violation));
        assert_eq!(acknowledge(&mut after_sending(70), 0..70), Err(Reject::Violation));
        assert_eq!(acknowledge(&mut after_sending(70), 0..67), Ok(Vec::new()));
    }
}
