//! Loss detection and the decision to send, RFC 9002.

use super::controller::{AckEvent, INITIAL_WINDOW};
use super::delivery::{Sampler, Stamp};
use super::pacer::Pacer;
use super::path::TunnelPath;
use super::reordering::Reordering;
use super::timeouts::TimeoutPacer;
use crate::Time;
use crate::error::{Reject, Result};
use crate::lazy::Lazy;
use crate::limits::{BASE_PACKET, MAX_PACKETS_IN_FLIGHT};
use crate::stream::Segment;
use crate::wire::frame::{Ack, EcnCounts};
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::time::Duration;

const PACKET_THRESHOLD: u64 = 3;
const PERSISTENT_CONGESTION_TIMEOUTS: u32 = 3;
/// Packets sent on each timeout, whatever the window.
const TIMEOUT_PACKETS: u8 = 2;
/// After this many, all in flight counts as lost. Else a silent peer could grow it without bound.
const MAX_TIMEOUTS_IN_FLIGHT: u32 = 16;
/// In one silence, so that a client still finds out soon that its server has restarted.
const MAX_DEFERRED_TIMEOUTS: u32 = 2;

/// The longest retry interval. It starts at a second, so that the end of a short outage is noticed.
pub(crate) fn max_backoff(silence: Duration) -> Duration {
    (silence / 16).clamp(Duration::from_secs(1), Duration::from_secs(30))
}

/// A frame whose sender is told when it is acknowledged or lost.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum SentFrame {
    Ack { below: u64 },
    Data { connection: u64, segment: Segment },
    Reset { connection: u64 },
    Window { connection: u64 },
    Credit,
    Puzzle,
    Solution,
    NextTid { generation: u64 },
    RekeyNow,
    MaxPacket,
    Addresses,
    KeyShare { exchange: u64, is_second_half: bool },
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Acked(SentFrame),
    Lost(SentFrame),
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct PacketInfo {
    pub number: u64,
    pub size: u16,
    pub is_mtu_probe: bool,
    pub is_ect: bool,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Sent {
    info: PacketInfo,
    time: Time,
    stamp: Stamp,
    /// The index of its first frame among all of the tunnel's, and their number.
    first_frame: u64,
    frames: u16,
    acknowledged: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Recovery {
    /// Packets that want an acknowledgment, by number. The first is always still in flight.
    sent: Lazy<VecDeque<Sent>>,
    /// The frames of those packets, and how many came before them.
    frames: Lazy<VecDeque<SentFrame>>,
    frames_dropped: u64,
    in_flight: u64,
    sampler: Sampler,
    reordering: Option<Box<Reordering>>,
    next_number: u64,
    next_skip: u64,
    skipped: Option<NonZeroU64>,
    largest_acknowledged: Option<u64>,
    last_sent: Time,
    /// The exponent of the backoff.
    backoff: u32,
    /// Timeouts since the last acknowledgment, and when the first of them came.
    timeouts: u32,
    first_timeout: Time,
    timeout_packets: u8,
    /// The next timeout has been put off until then, or this is zero.
    deferred_until: Time,
    /// When the pacer lets the next packet go, if it holds one back.
    paced_until: Time,
}

impl Recovery {
    pub fn new(random: u16) -> Self {
        let next_skip = 4 + u64::from(random % 64);
        Self { next_skip, first_timeout: Time::NEVER, paced_until: Time::NEVER, ..Self::default() }
    }

    pub fn packets_in_flight(&self) -> usize {
        self.sent.len()
    }

    /// Skips a number now and then, so that a peer that acknowledges unseen packets is caught.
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
        self.timeouts
    }

    pub fn owes_timeout_packet(&self) -> bool {
        self.timeout_packets > 0
    }

    /// Whether the window and the pacer let a packet go now.
    pub fn poll_send(&mut self, path: &mut TunnelPath, now: Time) -> bool {
        if self.in_flight >= path.congestion_window() || self.sent.len() >= MAX_PACKETS_IN_FLIGHT {
            return false;
        }
        let Some(controller) = &mut path.congestion.controller else { return true };
        if self.in_flight == 0 && self.sampler.is_app_limited() {
            controller.on_idle_restart(now);
            if now - self.last_sent > path.rtt.smoothed() {
                path.pacer.on_idle_restart(now);
            }
        }
        let rate = controller.pacing_rate(path.rtt.smoothed());
        self.paced_until = path.pacer.poll(now, rate).unwrap_or(Time::NEVER);
        self.paced_until == Time::NEVER
    }

    /// Call when there is nothing to send.
    pub fn on_out_of_data(&mut self, path: &TunnelPath) {
        if self.in_flight < path.congestion_window() {
            self.sampler.set_app_limited(self.in_flight);
        }
    }

    /// Notes a frame of the packet being built, which must then go to [`Self::on_sent`].
    pub fn record(&mut self, frame: SentFrame) {
        self.frames.push_back(frame);
    }

    pub fn on_sent(&mut self, path: &mut TunnelPath, now: Time, info: PacketInfo) {
        let after = |last: &Sent| last.first_frame + u64::from(last.frames);
        let first_frame = self.sent.back().map_or(self.frames_dropped, after);
        let frames = (self.frames_dropped + self.frames.len() as u64 - first_frame) as u16;
        let stamp = self.sampler.on_sent(now, self.in_flight, info.size);
        self.sent.push_back(Sent {
            info,
            time: now,
            stamp,
            first_frame,
            frames,
            acknowledged: false,
        });
        self.in_flight += u64::from(info.size);
        if path.congestion.controller.is_some() {
            path.pacer.on_sent(info.size.into());
        } else if self.in_flight > INITIAL_WINDOW / 2 {
            path.congestion.start(now, &path.rtt);
            path.pacer.on_idle_restart(now);
            path.pacer.on_sent(self.in_flight as usize);
        }
        self.last_sent = now;
        self.timeout_packets = self.timeout_packets.saturating_sub(1);
    }

    fn frames_of(&self, packet: &Sent) -> impl Iterator<Item = SentFrame> {
        let first = (packet.first_frame - self.frames_dropped) as usize;
        self.frames.range(first..first + usize::from(packet.frames)).copied()
    }

    pub fn on_ack(
        &mut self,
        path: &mut TunnelPath,
        now: Time,
        ack: &Ack,
        ecn_counts: Option<EcnCounts>,
        out: &mut Vec<Outcome>,
    ) -> Result {
        let covered = |number: NonZeroU64| ack.ranges().any(|range| range.contains(&number.get()));
        if ack.largest >= self.next_number || self.skipped.is_some_and(covered) {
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
                let PacketInfo { number, size, is_mtu_probe, is_ect } = packet.info;
                if is_ect {
                    path.ecn.on_marked_acknowledged();
                }
                self.in_flight -= u64::from(size);
                path.mtu.on_acknowledged(number, size, is_mtu_probe);
                out.extend(self.frames_of(&packet).map(Outcome::Acked));
                newest = newest.filter(|other| other.info.number > number).or(Some(packet));
            }
        }
        // Counts that were overtaken would seem to show that marks are being cleared.
        let ecn_counts = ecn_counts.filter(|_| Some(ack.largest) > self.largest_acknowledged);
        let marks = ecn_counts.map_or(0, |counts| path.ecn.on_counts(counts));
        self.largest_acknowledged = self.largest_acknowledged.max(Some(ack.largest));
        let bytes = in_flight - self.in_flight;
        if let Some(newest) = newest {
            if newest.info.number == ack.largest {
                path.rtt.update(now - newest.time, ack.delay);
            }
            self.sampler.on_acknowledged(now, bytes, newest.time);
            (self.backoff, self.timeout_packets) = (0, 0);
            (self.timeouts, self.first_timeout, self.deferred_until) = (0, Time::NEVER, Time::ZERO);
        }
        let smoothed_rtt = path.rtt.smoothed();
        if self
            .reordering
            .as_mut()
            .is_some_and(|reordering| reordering.on_ack(now, ack, smoothed_rtt))
        {
            path.congestion
                .controller
                .iter_mut()
                .for_each(|controller| controller.on_spurious_episode());
        }
        self.detect_losses(path, now, out);
        if let Some(newest) = newest.filter(|_| marks > 0) {
            let size = (u64::from(marks) * u64::from(newest.info.size)).min(in_flight);
            self.on_marks(path, now, &newest, size);
        }
        if let Some((newest, controller)) = newest.zip(path.congestion.controller.as_mut()) {
            let (sample, mtu) =
                (self.sampler.sample(now, newest.time, &newest.stamp), path.mtu.current() as u64);
            let (prior_in_flight, in_flight) = (in_flight, self.in_flight);
            controller.on_ack(
                now,
                &AckEvent { bytes, sample, prior_in_flight, in_flight, smoothed_rtt, mtu },
            );
            if controller.limits_samples() {
                self.sampler.set_app_limited(in_flight);
            }
        }
        Ok(())
    }

    /// When the oldest packet counts as lost, given that a later one has arrived (§6.1).
    fn loss_time(&self, path: &TunnelPath) -> Option<Time> {
        let oldest = self.sent.front()?;
        let window = self.reordering.as_ref().and_then(|learnt| learnt.window);
        match (self.largest_acknowledged?.checked_sub(oldest.info.number)?, window) {
            (PACKET_THRESHOLD.., None) => Some(Time::ZERO),
            _ => Some(oldest.time + path.rtt.loss_delay(window.unwrap_or_default())),
        }
    }

    fn detect_losses(&mut self, path: &mut TunnelPath, now: Time, out: &mut Vec<Outcome>) {
        let (mut newest_large, mut run_start) = (None, None);
        let mut persistent = false;
        while let Some(&packet) = self.sent.front() {
            if packet.acknowledged {
                run_start = None;
            } else if self.loss_time(path).is_none_or(|time| now < time) {
                break;
            } else if !packet.info.is_mtu_probe {
                let run = packet.time - *run_start.get_or_insert(packet.time);
                persistent |= run > PERSISTENT_CONGESTION_TIMEOUTS * path.rtt.timeout();
                self.on_congestive_loss(path, now, &packet);
                if usize::from(packet.info.size) > BASE_PACKET {
                    newest_large = Some(packet.info.number);
                }
            }
            self.pop_oldest(path, now, out);
        }
        if persistent && path.rtt.is_measured() {
            path.congestion.start(now, &path.rtt).on_persistent_congestion();
        }
        if let Some(number) = newest_large {
            path.mtu.on_large_lost(number);
        }
    }

    fn on_congestive_loss(&mut self, path: &mut TunnelPath, now: Time, packet: &Sent) {
        let PacketInfo { number, size, .. } = packet.info;
        let starts_episode =
            self.reordering.get_or_insert_default().on_lost(now, number, packet.time);
        self.sampler.on_lost(size.into());
        let sample = self.sampler.sample(now, packet.time, &packet.stamp);
        path.congestion.start(now, &path.rtt).on_loss(now, size.into(), &sample, starts_episode);
    }

    fn on_marks(&mut self, path: &mut TunnelPath, now: Time, newest: &Sent, size: u64) {
        let episodes = self.reordering.get_or_insert_default();
        let starts_episode = episodes.on_congestion(now, newest.info.number, newest.time);
        if starts_episode {
            path.ecn.on_episode();
        }
        self.sampler.on_lost(size as u32);
        let sample = self.sampler.sample(now, newest.time, &newest.stamp);
        let controller = path.congestion.start(now, &path.rtt);
        controller.on_marks(now, size, &sample, starts_episode);
    }

    /// Forgets the oldest packet, which is lost unless it has been acknowledged.
    fn pop_oldest(&mut self, path: &mut TunnelPath, now: Time, out: &mut Vec<Outcome>) {
        let Some(packet) = self.sent.pop_front() else { return };
        let frames = self.frames.drain(..usize::from(packet.frames));
        self.frames_dropped += u64::from(packet.frames);
        if !packet.acknowledged {
            self.in_flight -= u64::from(packet.info.size);
            out.extend(frames.map(Outcome::Lost));
            if packet.info.is_mtu_probe {
                path.mtu.on_probe_lost(now, packet.info.size);
            }
        }
    }

    fn declare_all_lost(&mut self, path: &mut TunnelPath, now: Time, out: &mut Vec<Outcome>) {
        (0..self.sent.len()).for_each(|_| self.pop_oldest(path, now, out));
    }

    /// Sends all that is in flight again at once, without a congestion response.
    pub fn resend_all(&mut self, path: &mut TunnelPath, now: Time, out: &mut Vec<Outcome>) {
        self.declare_all_lost(path, now, out);
        (self.backoff, self.timeout_packets, path.pacer) = (0, 0, Pacer::default());
    }

    /// Cuts the backoff short when a silent peer is heard again.
    pub fn on_peer_returned(&mut self) {
        self.backoff = self.backoff.min(2);
    }

    fn timeout_at(&self, path: &TunnelPath) -> Time {
        if self.sent.is_empty() || self.timeout_packets > 0 {
            return Time::NEVER;
        }
        let base = path.rtt.timeout();
        let ceiling = max_backoff(self.last_sent - self.first_timeout).max(2 * base);
        let due = self.last_sent + base.saturating_mul(1 << self.backoff.min(16)).min(ceiling);
        due.max(self.deferred_until)
    }

    pub fn deadline(&self, path: &TunnelPath) -> Time {
        self.loss_time(path).unwrap_or_else(|| self.timeout_at(path)).min(self.paced_until)
    }

    /// Call before [`Self::on_deadline`]. Returns the new time of a timeout that it has put off.
    pub fn defer_timeout(
        &mut self,
        path: &TunnelPath,
        now: Time,
        pacer: &mut TimeoutPacer,
    ) -> Option<Time> {
        let is_due = self.loss_time(path).is_none() && now >= self.timeout_at(path);
        if !is_due || self.deferred_until != Time::ZERO || self.timeouts >= MAX_DEFERRED_TIMEOUTS {
            return None;
        }
        self.deferred_until = pacer.defer(path.peer(), now)?;
        Some(self.deferred_until)
    }

    pub fn on_deadline(&mut self, path: &mut TunnelPath, now: Time, out: &mut Vec<Outcome>) {
        if now >= self.paced_until {
            self.paced_until = Time::NEVER;
        }
        if self.loss_time(path).is_some() {
            self.detect_losses(path, now, out);
        } else if now >= self.timeout_at(path) {
            self.backoff += 1;
            path.ecn.on_timeout();
            let was_deferred =
                std::mem::replace(&mut self.deferred_until, Time::ZERO) != Time::ZERO;
            // In a long silence or a crowd, a second packet adds nothing.
            self.timeout_packets =
                if self.backoff < 5 && !was_deferred { TIMEOUT_PACKETS } else { 1 };
            (self.timeouts, self.first_timeout) = (self.timeouts + 1, self.first_timeout.min(now));
            if self.timeouts.is_multiple_of(MAX_TIMEOUTS_IN_FLIGHT) {
                self.declare_all_lost(path, now, out);
                path.congestion.start(now, &path.rtt).on_persistent_congestion();
            }
            // A timeout proves no loss (§6.2), so the repeated packet stays in flight.
            if let Some(oldest) = self.sent.iter().find(|it| !it.acknowledged && it.frames > 0) {
                out.extend(self.frames_of(oldest).map(Outcome::Lost));
            }
        }
    }

    /// Frees the queues if they are empty.
    pub fn shrink(&mut self) {
        if self.sent.is_empty() {
            (self.sent, self.frames) = Default::default();
            self.reordering.iter_mut().for_each(|reordering| reordering.shrink());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Path;
    use crate::wire::codec::{Reader, Writer};
    use crate::wire::frame::Frame;
    use std::net::SocketAddr;
    use std::ops::Range;

    type Sender = (Recovery, TunnelPath);

    const RTT: Duration = Duration::from_millis(100);

    /// Each packet carries a frame that names its number. No number under 67 is skipped.
    fn after_sending(packets: u64) -> Sender {
        let remote: SocketAddr = ([192, 0, 2, 1], 9).into();
        let mut path =
            TunnelPath::new(Path::udp(remote.ip(), remote), RTT, crate::Algorithm::Cubic);
        let mut recovery = Recovery::new(63);
        for _ in 0..packets {
            let number = recovery.take_number(|| 0);
            recovery.record(SentFrame::Reset { connection: number });
            let info = PacketInfo { number, size: 1200, is_mtu_probe: false, is_ect: false };
            recovery.on_sent(&mut path, Time::ZERO, info);
        }
        (recovery, path)
    }

    fn lost(outcomes: Vec<Outcome>) -> Vec<u64> {
        let number = |outcome| match outcome {
            Outcome::Lost(SentFrame::Reset { connection }) => Some(connection),
            _ => None,
        };
        outcomes.into_iter().filter_map(number).collect()
    }

    fn acknowledge((recovery, path): &mut Sender, range: Range<u64>) -> Result<Vec<u64>> {
        let (mut bytes, mut outcomes) = ([0; 100], Vec::new());
        Ack::write(&mut Writer::new(&mut bytes), Duration::ZERO, std::iter::once(range));
        let Ok(Some(Frame::Ack(ack))) = Frame::next(&mut Reader(&bytes)) else { unreachable!() };
        recovery.on_ack(path, Time::ZERO + RTT, &ack, None, &mut outcomes).map(|()| lost(outcomes))
    }

    fn wait((recovery, path): &mut Sender) -> (Duration, Vec<u64>) {
        let (deadline, mut outcomes) = (recovery.deadline(path), Vec::new());
        recovery.on_deadline(path, deadline, &mut outcomes);
        (deadline - Time::ZERO, lost(outcomes))
    }

    #[test]
    fn packet_is_lost_three_behind_an_acknowledged_one_or_an_eighth_of_a_round_trip_late() {
        let mut sender = after_sending(5);
        assert_eq!(acknowledge(&mut sender, 4..5), Ok(vec![0, 1]));
        assert_eq!(wait(&mut sender), (RTT * 9 / 8, vec![2, 3]));
        assert_eq!((sender.0.packets_in_flight(), sender.1.congestion_window()), (0, 10_304));
    }

    #[test]
    fn packets_that_were_only_late_restore_the_window_and_end_the_count_of_three() {
        let mut sender = after_sending(10);
        assert_eq!(acknowledge(&mut sender, 2..5), Ok(vec![0, 1]));
        assert_eq!(acknowledge(&mut sender, 1..5), Ok(vec![]));
        assert_eq!(sender.1.congestion_window(), 10_304);
        assert_eq!(acknowledge(&mut sender, 0..5), Ok(vec![]));
        assert_eq!(sender.1.congestion_window(), INITIAL_WINDOW);
        assert_eq!(acknowledge(&mut sender, 9..10), Ok(vec![]));
    }

    #[test]
    fn timeout_repeats_the_oldest_packet_and_keeps_the_window() {
        let mut sender = after_sending(3);
        assert_eq!(wait(&mut sender).1, [0]);
        assert!(sender.0.owes_timeout_packet());
        assert_eq!(
            (sender.0.packets_in_flight(), sender.1.congestion_window()),
            (3, INITIAL_WINDOW)
        );
    }

    #[test]
    fn acknowledging_what_was_never_sent_is_a_violation() {
        assert_eq!(acknowledge(&mut after_sending(3), 0..4), Err(Reject::Violation));
        assert_eq!(acknowledge(&mut after_sending(70), 0..70), Err(Reject::Violation));
        assert_eq!(acknowledge(&mut after_sending(70), 0..67), Ok(Vec::new()));
    }
}
