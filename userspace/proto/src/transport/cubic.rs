//! CUBIC, RFC 9438, in bytes.

use crate::Time;
use crate::limits::{BASE_PACKET, MAX_PACKET};
use std::time::Duration;

const BETA: f64 = 0.7;
const C: f64 = 0.4;
const RENO_ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);
const INITIAL_WINDOW: f64 = 10.0 * BASE_PACKET as f64;
const MIN_WINDOW: f64 = 2.0 * MAX_PACKET as f64;

#[derive(Debug)]
pub(super) struct Cubic {
    window: f64,
    ssthresh: f64,
    /// The window at the last loss, which the curve flattens out at.
    w_max: f64,
    w_est: f64,
    /// Seconds of sending at the full window since the last loss, less those to reach the plateau.
    curve_time: Option<f64>,
    last_ack: Time,
    /// Packets sent before this belong to a loss already answered.
    recovery_start: Time,
}

impl Cubic {
    pub fn new() -> Self {
        Self {
            window: INITIAL_WINDOW,
            ssthresh: f64::INFINITY,
            w_max: 0.0,
            w_est: 0.0,
            curve_time: None,
            last_ack: Time::ZERO,
            recovery_start: Time::ZERO,
        }
    }

    pub fn window(&self) -> u64 {
        self.window as u64
    }

    pub fn in_slow_start(&self) -> bool {
        self.window < self.ssthresh
    }

    fn is_recovering(&self, sent: Time) -> bool {
        sent < self.recovery_start
    }

    /// `in_flight` is from before this acknowledgment; a window that is not used does not grow.
    pub fn on_ack(&mut self, now: Time, newest_sent: Time, bytes: u64, in_flight: u64, path: Link) {
        // Idle time does not move the curve on (§5.8).
        let elapsed = (now - std::mem::replace(&mut self.last_ack, now)).min(path.rtt);
        if self.is_recovering(newest_sent) || 2 * in_flight < self.window() {
            return;
        }
        let (bytes, segment) = (bytes as f64, path.packet_size as f64);
        if self.in_slow_start() {
            self.window += bytes;
            return;
        }
        let time = match self.curve_time {
            Some(time) => time + elapsed.as_secs_f64(),
            None => {
                (self.w_max, self.w_est) = (self.w_max.max(self.window), self.window);
                -((self.w_max - self.window) / segment / C).cbrt()
            }
        };
        self.curve_time = Some(time);
        let alpha = if self.w_est < self.w_max { RENO_ALPHA } else { 1.0 };
        self.w_est += alpha * segment * bytes / self.window;
        let curve = C * (time + path.rtt.as_secs_f64()).powi(3) * segment + self.w_max;
        let target = curve.clamp(self.window, 1.5 * self.window);
        let share = (bytes / self.window).min(1.0);
        self.window = (self.window + (target - self.window) * share).max(self.w_est);
    }

    pub fn on_loss(&mut self, now: Time, newest_sent: Time) {
        if self.is_recovering(newest_sent) {
            return;
        }
        // Fast convergence (§4.7): a flow that is losing ground leaves room for the others.
        let yielding = if self.window < self.w_max { (1.0 + BETA) / 2.0 } else { 1.0 };
        self.w_max = self.window * yielding;
        self.window = (self.window * BETA).max(MIN_WINDOW);
        self.ssthresh = self.window;
        (self.curve_time, self.recovery_start) = (None, now + Duration::from_nanos(1));
    }

    /// RFC 9002 §7.6.
    pub fn on_persistent_congestion(&mut self) {
        (self.window, self.curve_time, self.recovery_start) = (MIN_WINDOW, None, Time::ZERO);
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Link {
    pub rtt: Duration,
    pub packet_size: usize,
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATH: Link = Link { rtt: Duration::from_millis(100), packet_size: 1200 };

    /// Acknowledges one full window, a packet at a time.
    fn round(cubic: &mut Cubic, now: &mut Time) {
        let (window, sent) = (cubic.window(), *now);
        let packets = window.div_ceil(1200) as u32;
        for _ in 0..packets {
            *now = *now + PATH.rtt / packets;
            cubic.on_ack(*now, sent + Duration::from_nanos(1), 1200, cubic.window(), PATH);
        }
    }

    #[test]
    fn slow_start_doubles_only_a_window_that_is_used() {
        let (mut cubic, mut now) = (Cubic::new(), Time::ZERO);
        cubic.on_ack(now, now, 1200, 1200, PATH);
        assert_eq!(cubic.window(), 12_000);
        (0..3).for_each(|_| round(&mut cubic, &mut now));
        assert_eq!(cubic.window(), 96_000);
    }

    #[test]
    fn losses_of_one_flight_cut_the_window_once_and_never_below_two_packets() {
        let (mut cubic, now) = (Cubic::new(), Time::ZERO + PATH.rtt);
        (0..5).for_each(|_| cubic.on_loss(now, Time::ZERO));
        assert_eq!((cubic.window(), cubic.in_slow_start()), (8400, false));
        (2..20)
            .map(|rounds| Time::ZERO + PATH.rtt * rounds)
            .for_each(|now| cubic.on_loss(now, now));
        assert_eq!(cubic.window(), MIN_WINDOW as u64);
    }

    #[test]
    fn window_regains_its_plateau_in_the_time_that_the_curve_gives() {
        let (mut cubic, mut now) = (Cubic::new(), Time::ZERO);
        (0..7).for_each(|_| round(&mut cubic, &mut now));
        let (plateau, lost_at) = (cubic.window(), now);
        cubic.on_loss(now, now);
        while cubic.window() < plateau {
            round(&mut cubic, &mut now);
        }
        // K of RFC 9438 §4.2.
        let expected = (plateau as f64 / 1200.0 * (1.0 - BETA) / C).cbrt();
        assert!(((now - lost_at).as_secs_f64() / expected - 1.0).abs() < 0.1);
    }
}
