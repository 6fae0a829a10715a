//! CUBIC, RFC 9438, in bytes.

use super::congestion::{AckEvent, Controller};
use crate::Time;
use crate::limits::{BASE_PACKET, MAX_PACKET};
use std::time::Duration;

const BETA: f64 = 0.7;
const C: f64 = 0.4;
const RENO_ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);
const INITIAL_WINDOW: f64 = 10.0 * BASE_PACKET as f64;
const MIN_WINDOW: f64 = 2.0 * MAX_PACKET as f64;

#[derive(Debug, Default)]
pub(super) struct Cubic {
    window: f64,
    ssthresh: f64,
    /// The window at the last loss, where the curve flattens out.
    w_max: f64,
    /// What Reno's window would be.
    w_est: f64,
    /// The RFC's `t - K` in seconds, counting only time spent sending at the full window.
    curve_time: Option<f64>,
    last_ack: Time,
    /// The window has already been cut for any loss of a packet sent before this.
    recovery_start: Time,
}

impl Cubic {
    fn in_slow_start(&self) -> bool {
        self.window < self.ssthresh
    }
}

impl Controller for Cubic {
    fn new() -> Self {
        Self { window: INITIAL_WINDOW, ssthresh: f64::INFINITY, ..Self::default() }
    }

    fn window(&self) -> u64 {
        self.window as u64
    }

    fn pacing_rate(&self, window: u64, rtt: Duration) -> f64 {
        let gain = if self.in_slow_start() { 2.0 } else { 1.25 };
        gain * window as f64 / rtt.as_secs_f64().max(1e-6)
    }

    fn on_ack(&mut self, now: Time, ack: &AckEvent) {
        // Idle time does not count (§5.8).
        let elapsed = (now - std::mem::replace(&mut self.last_ack, now)).min(ack.rtt);
        if ack.newest_sent < self.recovery_start || ack.is_app_limited() {
            return;
        }
        let (bytes, segment) = (ack.bytes as f64, ack.mtu as f64);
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
        let curve = C * (time + ack.rtt.as_secs_f64()).powi(3) * segment + self.w_max;
        let target = curve.clamp(self.window, 1.5 * self.window);
        let share = (bytes / self.window).min(1.0);
        self.window = (self.window + (target - self.window) * share).max(self.w_est);
    }

    fn on_loss(&mut self, now: Time, newest_sent: Time) {
        if newest_sent < self.recovery_start {
            return;
        }
        // Fast convergence (§4.7): if the window is shrinking, leave room for other flows.
        let factor = if self.window < self.w_max { (1.0 + BETA) / 2.0 } else { 1.0 };
        self.w_max = self.window * factor;
        self.window = (self.window * BETA).max(MIN_WINDOW);
        self.ssthresh = self.window;
        (self.curve_time, self.recovery_start) = (None, now + Duration::from_nanos(1));
    }

    fn on_persistent_congestion(&mut self) {
        (self.window, self.curve_time, self.recovery_start) = (MIN_WINDOW, None, Time::ZERO);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RTT: Duration = Duration::from_millis(100);

    fn ack(cubic: &mut Cubic, now: Time, newest_sent: Time, in_flight: u64) {
        let window = cubic.window();
        cubic.on_ack(
            now,
            &AckEvent { bytes: 1200, newest_sent, in_flight, window, rtt: RTT, mtu: 1200 },
        );
    }

    /// Acknowledges one full window, a packet at a time.
    fn round(cubic: &mut Cubic, now: &mut Time) {
        let (window, sent) = (cubic.window(), *now);
        let packets = window.div_ceil(1200) as u32;
        for _ in 0..packets {
            *now = *now + RTT / packets;
            ack(cubic, *now, sent + Duration::from_nanos(1), cubic.window());
        }
    }

    #[test]
    fn slow_start_doubles_only_a_window_that_is_used() {
        let (mut cubic, mut now) = (Cubic::new(), Time::ZERO);
        ack(&mut cubic, now, now, 1200);
        assert_eq!(cubic.window(), 12_000);
        (0..3).for_each(|_| round(&mut cubic, &mut now));
        assert_eq!(cubic.window(), 96_000);
    }

    #[test]
    fn losses_of_one_flight_cut_the_window_once_and_never_below_two_packets() {
        let (mut cubic, now) = (Cubic::new(), Time::ZERO + RTT);
        (0..5).for_each(|_| cubic.on_loss(now, Time::ZERO));
        assert_eq!((cubic.window(), cubic.in_slow_start()), (8400, false));
        (2..20).map(|rounds| Time::ZERO + RTT * rounds).for_each(|now| cubic.on_loss(now, now));
        assert_eq!(cubic.window(), MIN_WINDOW as u64);
    }

    #[test]
    fn window_regains_w_max_in_the_time_that_the_curve_gives() {
        let (mut cubic, mut now) = (Cubic::new(), Time::ZERO);
        (0..7).for_each(|_| round(&mut cubic, &mut now));
        let (w_max, lost_at) = (cubic.window(), now);
        cubic.on_loss(now, now);
        while cubic.window() < w_max {
            round(&mut cubic, &mut now);
        }
        // K of RFC 9438 §4.2.
        let expected = (w_max as f64 / 1200.0 * (1.0 - BETA) / C).cbrt();
        assert!(((now - lost_at).as_secs_f64() / expected - 1.0).abs() < 0.1);
    }
}
