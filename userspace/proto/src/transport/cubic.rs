//! CUBIC, RFC 9438, in bytes.

use super::controller::{AckEvent, Controller, INITIAL_WINDOW};
use super::delivery::Sample;
use super::hystart::HyStart;
use crate::Time;
use crate::limits::MAX_PACKET;
use serde::{Deserialize, Serialize};
use std::time::Duration;

const BETA: f64 = 0.7;
const C: f64 = 0.4;
const RENO_ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);
const MIN_WINDOW: f64 = 2.0 * MAX_PACKET as f64;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
struct Curve {
    window: f64,
    ssthresh: f64,
    /// The window at the last loss, where the curve flattens out.
    w_max: f64,
    /// What Reno's window would be.
    w_est: f64,
    /// The RFC's `t - K` in seconds, counting only time spent sending at the full window.
    curve_time: Option<f64>,
    /// The window does not grow for packets sent before this.
    recovery_start: Time,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Cubic {
    curve: Curve,
    /// As it was before the last loss, which may prove spurious (§4.9).
    before_loss: Curve,
    hystart: HyStart,
    last_ack: Time,
}

impl Cubic {
    pub fn new() -> Self {
        let curve =
            Curve { window: INITIAL_WINDOW as f64, ssthresh: f64::INFINITY, ..Curve::default() };
        Self { curve, ..Self::default() }
    }

    fn in_slow_start(&self) -> bool {
        self.curve.window < self.curve.ssthresh
    }
}

impl Curve {
    fn grow(&mut self, bytes: f64, segment: f64, elapsed: Duration, rtt: Duration) {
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
        let curve = C * (time + rtt.as_secs_f64()).powi(3) * segment + self.w_max;
        let target = curve.clamp(self.window, 1.5 * self.window);
        let share = (bytes / self.window).min(1.0);
        self.window = (self.window + (target - self.window) * share).max(self.w_est);
    }

    fn reduce(&mut self, now: Time) {
        // Fast convergence (§4.7): if the window is shrinking, leave room for other flows.
        let factor = if self.window < self.w_max { (1.0 + BETA) / 2.0 } else { 1.0 };
        self.w_max = self.window * factor;
        self.window = (self.window * BETA).max(MIN_WINDOW);
        self.ssthresh = self.window;
        (self.curve_time, self.recovery_start) = (None, now + Duration::from_nanos(1));
    }
}

impl Controller for Cubic {
    fn window(&self) -> u64 {
        self.curve.window as u64
    }

    fn pacing_rate(&self, rtt: Duration) -> f64 {
        let gain = if self.in_slow_start() { 2.0 } else { 1.25 };
        gain * self.curve.window / rtt.as_secs_f64().max(1e-6)
    }

    fn on_ack(&mut self, now: Time, ack: &AckEvent) {
        // Idle time does not count (§5.8).
        let elapsed = (now - std::mem::replace(&mut self.last_ack, now)).min(ack.smoothed_rtt);
        // A sender that uses little of its window learns nothing of the path (RFC 9002 §7.8).
        if ack.sample.sent_at < self.curve.recovery_start || 2 * ack.prior_in_flight < self.window()
        {
            return;
        }
        let growth = match self.curve.ssthresh {
            f64::INFINITY => self.hystart.on_ack(&ack.sample, now - ack.sample.sent_at),
            _ => self.in_slow_start().then_some(1.0),
        };
        match growth {
            Some(share) => self.curve.window += share * ack.bytes as f64,
            None => {
                self.curve.ssthresh = self.curve.ssthresh.min(self.curve.window);
                self.curve.grow(ack.bytes as f64, ack.mtu as f64, elapsed, ack.smoothed_rtt);
            }
        }
    }

    fn on_loss(&mut self, now: Time, _: u64, _: &Sample, starts_episode: bool) {
        if starts_episode {
            self.before_loss = self.curve;
            self.curve.reduce(now);
        }
    }

    fn on_spurious_episode(&mut self) {
        if self.curve.window < self.before_loss.window {
            self.curve = self.before_loss;
        }
    }

    fn on_persistent_congestion(&mut self) {
        self.curve = Curve {
            window: MIN_WINDOW,
            curve_time: None,
            recovery_start: Time::ZERO,
            ..self.curve
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RTT: Duration = Duration::from_millis(100);

    fn ack(cubic: &mut Cubic, now: Time, newest_sent: Time, in_flight: u64) {
        let sample = Sample { sent_at: newest_sent, ..Sample::default() };
        let (prior_in_flight, smoothed_rtt) = (in_flight, RTT);
        cubic.on_ack(
            now,
            &AckEvent { bytes: 1472, sample, prior_in_flight, in_flight, smoothed_rtt, mtu: 1472 },
        );
    }

    fn lose(cubic: &mut Cubic, now: Time) {
        cubic.on_loss(now, 1472, &Sample::default(), true);
    }

    /// Acknowledges one full window, a packet at a time.
    fn round(cubic: &mut Cubic, now: &mut Time) {
        let (window, sent) = (cubic.window(), *now);
        let packets = window.div_ceil(1472) as u32;
        for _ in 0..packets {
            *now = *now + RTT / packets;
            ack(cubic, *now, sent + Duration::from_nanos(1), cubic.window());
        }
    }

    #[test]
    fn slow_start_doubles_only_a_window_that_is_used() {
        let (mut cubic, mut now) = (Cubic::new(), Time::ZERO);
        ack(&mut cubic, now, now, 1472);
        assert_eq!(cubic.window(), INITIAL_WINDOW);
        (0..3).for_each(|_| round(&mut cubic, &mut now));
        assert_eq!(cubic.window(), 8 * INITIAL_WINDOW);
    }

    #[test]
    fn loss_cuts_the_window_unless_it_proves_spurious_and_never_below_two_packets() {
        let mut cubic = Cubic::new();
        lose(&mut cubic, Time::ZERO);
        assert_eq!((cubic.window(), cubic.in_slow_start()), (10_304, false));
        cubic.on_spurious_episode();
        assert_eq!((cubic.window(), cubic.in_slow_start()), (INITIAL_WINDOW, true));
        (0..20).for_each(|_| lose(&mut cubic, Time::ZERO));
        assert_eq!(cubic.window(), MIN_WINDOW as u64);
    }

    #[test]
    fn window_regains_w_max_in_the_time_that_the_curve_gives() {
        let (mut cubic, mut now) = (Cubic::new(), Time::ZERO);
        (0..7).for_each(|_| round(&mut cubic, &mut now));
        let (w_max, lost_at) = (cubic.window(), now);
        lose(&mut cubic, now);
        while cubic.window() < w_max {
            round(&mut cubic, &mut now);
        }
        // K of RFC 9438 §4.2.
        let expected = (w_max as f64 / 1472.0 * (1.0 - BETA) / C).cbrt();
        assert!(((now - lost_at).as_secs_f64() / expected - 1.0).abs() < 0.1);
    }
}
