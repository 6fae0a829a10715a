//! BBR version 3, from draft-ietf-ccwg-bbr, with the draft's names. It departs from the draft in
//! what [`loss`] takes for congestion, in [`Bbr::on_lossy_round`], in [`SHORTEST_RTT`], and in how
//! seldom it probes a long round trip.

mod loss;
mod model;

use super::controller::{AckEvent, Controller, INITIAL_WINDOW};
use super::delivery::Sample;
use crate::Time;
use crate::limits::BASE_PACKET;
use loss::LossFilter;
use model::{Aggregation, MaxFilter, MinRtt, Plateau};
use serde::{Deserialize, Serialize};
use std::time::Duration;

const STARTUP_PACING_GAIN: f64 = 2.77;
const PACING_MARGIN: f64 = 0.99;
const BETA: f64 = 0.7;
const HEADROOM: f64 = 0.15;
const MIN_PIPE_PACKETS: f64 = 4.0;
const STARTUP_FULL_LOSS_COUNT: f64 = 6.0;
const PROBE_RTT_DURATION: Duration = Duration::from_millis(200);
/// A flow that still gets this share of its bandwidth has not seen the link itself slow down.
const RATE_HOLDS: f64 = 0.6;
const HEAVY_ROUNDS_TO_COMPETE: u8 = 3;
const ECN_BETA: f64 = 0.95;
const MAX_RENO_ROUNDS: f64 = 63.0;
/// Timers and the scheduler delay a process by this much, so the window must cover it on a LAN.
const SHORTEST_RTT: Duration = Duration::from_millis(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum State {
    Startup,
    Drain,
    Down,
    Cruise,
    Refill,
    Up,
    /// It ends at that time, which is set once little enough is in flight, and after a round.
    ProbeRtt {
        done_at: Option<Time>,
    },
}

impl State {
    fn pacing_gain(self) -> f64 {
        match self {
            Self::Startup => STARTUP_PACING_GAIN,
            Self::Drain => 0.35,
            Self::Down => 0.9,
            Self::Up => 1.25,
            Self::Cruise | Self::Refill | Self::ProbeRtt { .. } => 1.0,
        }
    }

    fn is_probing_bandwidth(self) -> bool {
        matches!(self, Self::Startup | Self::Refill | Self::Up)
    }
}

/// What losses have taught. Each is infinite until one sets it.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Bounds {
    bw_shortterm: f64,
    inflight_shortterm: f64,
    inflight_longterm: f64,
}

const UNBOUNDED: Bounds = Bounds {
    bw_shortterm: f64::INFINITY,
    inflight_shortterm: f64::INFINITY,
    inflight_longterm: f64::INFINITY,
};

/// What has been seen in one packet-timed round trip.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
struct Round {
    /// It ends when a packet that was sent after this much had been delivered is acknowledged.
    end: u64,
    bw_latest: f64,
    inflight_latest: f64,
    acknowledged: f64,
    lost: f64,
    is_cwnd_limited: bool,
    has_ecn_marks: bool,
}

/// One ProbeBW cycle, or the time before the first.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Cycle {
    /// Since the state was last changed, and since the last probe.
    rounds_in_state: u32,
    rounds: u32,
    probe_at: Time,
    heavy_rounds: u8,
    /// Packets that were sent while probing may still be lost, and the flow has not yet reacted.
    awaits_probe_losses: bool,
}

/// Volumes are in bytes, and rates in bytes a second.
#[derive(Serialize, Deserialize)]
pub(super) struct Bbr {
    state: State,
    window: f64,
    pacing_rate: f64,
    mtu: f64,
    max_bw: MaxFilter,
    min_rtt: MinRtt,
    aggregation: Aggregation,
    plateau: Plateau,
    full_bw_reached: bool,
    bounds: Bounds,
    losses: LossFilter,
    /// The smoothed round trip or an ECN mark shows a queue.
    has_queue: bool,
    round: Round,
    round_count: u64,
    cycle: Cycle,
    idle_restart: bool,
    /// The window before ProbeRTT.
    prior_window: f64,
    /// As they were before the last loss episode, which may prove spurious.
    undo: (State, Bounds),
}

impl Bbr {
    pub fn new(now: Time, rtt: Duration, window: f64) -> Self {
        Self {
            state: State::Startup,
            window,
            pacing_rate: STARTUP_PACING_GAIN * window / rtt.as_secs_f64().max(1e-6),
            mtu: BASE_PACKET as f64,
            max_bw: MaxFilter::default(),
            min_rtt: MinRtt::new(now, rtt),
            aggregation: Aggregation::default(),
            plateau: Plateau::default(),
            full_bw_reached: false,
            bounds: UNBOUNDED,
            losses: LossFilter::default(),
            has_queue: false,
            round: Round::default(),
            round_count: 0,
            cycle: Cycle::default(),
            idle_restart: false,
            prior_window: 0.0,
            undo: (State::Startup, UNBOUNDED),
        }
    }

    fn bw(&self) -> f64 {
        self.max_bw.get().min(self.bounds.bw_shortterm)
    }

    fn min_window(&self) -> f64 {
        MIN_PIPE_PACKETS * self.mtu
    }

    fn bdp_at(&self, bandwidth: f64) -> f64 {
        bandwidth * self.min_rtt.get().max(SHORTEST_RTT).as_secs_f64()
    }

    fn target_inflight(&self) -> f64 {
        self.bdp_at(self.bw()).min(self.window)
    }

    fn inflight_with_headroom(&self) -> f64 {
        let longterm = self.bounds.inflight_longterm;
        (longterm * (1.0 - HEADROOM)).min(longterm - self.mtu).max(self.min_window())
    }

    fn probe_rtt_window(&self) -> f64 {
        // On a LAN the window has room to spare, and halving it would drain no queue.
        let gain = if self.min_rtt.get() < SHORTEST_RTT / 2 { 1.0 } else { 0.5 };
        (gain * self.bdp_at(self.bw())).max(self.min_window())
    }

    /// Also starts a round, so that the new state is judged by its own packets.
    fn enter(&mut self, state: State, sample: &Sample) {
        (self.state, self.cycle.rounds_in_state) = (state, 0);
        self.round = Round {
            end: sample.total_delivered,
            is_cwnd_limited: self.round.is_cwnd_limited,
            ..Round::default()
        };
    }

    fn start_down(&mut self, now: Time, sample: &Sample) {
        // Flows must not probe in step. The low digits of the time and the count are random enough.
        let random = (now.as_nanos() / 1000 + sample.total_delivered) % 1000;
        (self.cycle.probe_at, self.cycle.rounds) =
            (now + Duration::from_millis(2000 + random), (random % 2) as u32);
        self.cycle.heavy_rounds = 0;
        self.enter(State::Down, sample);
    }

    fn is_time_to_probe(&self, now: Time) -> bool {
        let reno_rounds = (self.target_inflight() / self.mtu).min(MAX_RENO_ROUNDS);
        now > self.cycle.probe_at || f64::from(self.cycle.rounds) >= reno_rounds
    }

    fn end_round(&mut self, sample: &Sample, rate: f64) {
        let round = std::mem::replace(
            &mut self.round,
            Round { end: sample.total_delivered, bw_latest: rate, ..Round::default() },
        );
        let (lost, sent) = (round.lost / self.mtu, (round.lost + round.acknowledged) / self.mtu);
        self.round_count += 1;
        (self.cycle.rounds, self.cycle.rounds_in_state) =
            (self.cycle.rounds + 1, self.cycle.rounds_in_state + 1);
        self.aggregation.on_round(self.round_count, !self.full_bw_reached);
        if !sample.is_app_limited {
            self.plateau.on_round(round.bw_latest);
        }
        match self.state {
            State::Startup
                if lost >= STARTUP_FULL_LOSS_COUNT
                    && self.losses.is_too_high(lost, sent, self.has_queue) =>
            {
                self.bounds.inflight_longterm = self.bdp_at(self.bw()).max(round.inflight_latest);
                self.full_bw_reached = true;
            }
            State::Startup => self.full_bw_reached = self.plateau.is_reached(),
            State::Up if round.is_cwnd_limited && self.window >= self.bounds.inflight_longterm => {
                // The bound, not the path, is what holds the rate back.
                self.plateau = Plateau::from(round.bw_latest);
            }
            State::Refill | State::Up => {}
            _ if self.losses.is_congestion(lost, sent, self.has_queue) => {
                self.on_lossy_round(&round, lost > 1.5 && self.losses.is_too_high(lost, sent, true))
            }
            _ => {}
        }
        if !self.state.is_probing_bandwidth() && self.cycle.rounds == 2 {
            // The last samples of the probe have come.
            self.cycle.awaits_probe_losses = false;
            if !sample.is_app_limited {
                self.max_bw.advance();
            }
        }
        let is_early = self.state == State::Startup && !self.full_bw_reached;
        if !self.has_queue
            && (is_early || (self.state == State::Cruise && !self.cycle.awaits_probe_losses))
        {
            self.losses.learn(lost, sent);
        }
    }

    /// One reduction ends heavy loss of this flow's own making. If that goes on, another flow is
    /// ignoring loss, as BBR version 1 does, and would take whatever this one gave up. A flow that
    /// heeds loss causes only a little at a time.
    fn on_lossy_round(&mut self, round: &Round, is_heavy: bool) {
        self.cycle.heavy_rounds = self.cycle.heavy_rounds.saturating_add(is_heavy.into());
        let has_outside_cause = self.cycle.heavy_rounds >= HEAVY_ROUNDS_TO_COMPETE
            && self.has_queue
            && !round.has_ecn_marks
            && round.bw_latest > RATE_HOLDS * self.bw();
        if has_outside_cause {
            return self.bounds = UNBOUNDED;
        }
        // A marked packet is still delivered, so the rate that was measured would be no reduction.
        let delivered = round.bw_latest * if round.has_ecn_marks { ECN_BETA } else { 1.0 };
        let bounds = &mut self.bounds;
        bounds.bw_shortterm = delivered.max(BETA * bounds.bw_shortterm.min(self.max_bw.get()));
        bounds.inflight_shortterm =
            round.inflight_latest.max(BETA * bounds.inflight_shortterm.min(self.window));
    }

    fn raise_longterm_bound(&mut self, ack: &AckEvent) {
        let (lost, sent) =
            (ack.sample.lost as f64 / self.mtu, ack.sample.in_flight as f64 / self.mtu);
        if self.losses.is_too_high(lost, sent, self.has_queue) {
            return;
        }
        let bound = &mut self.bounds.inflight_longterm;
        *bound = bound.max(ack.sample.in_flight as f64);
        if self.state == State::Up && self.round.is_cwnd_limited && self.window >= *bound {
            // By one packet in the first round, and twice as many in each that follows.
            let growth = self.mtu * f64::from(1 << self.cycle.rounds_in_state.min(30));
            *bound += ack.bytes as f64 * (growth / self.window).min(1.0);
        }
    }

    fn advance_state(&mut self, now: Time, ack: &AckEvent, rate: f64) {
        let (sample, in_flight, rounds) =
            (&ack.sample, ack.in_flight as f64, self.cycle.rounds_in_state);
        let is_drained = in_flight <= self.bdp_at(self.max_bw.get()).max(self.min_window());
        match self.state {
            State::Startup if self.full_bw_reached => self.enter(State::Drain, sample),
            // Another flow's queue may never drain.
            State::Drain if is_drained || rounds > 3 => self.start_down(now, sample),
            State::Down | State::Cruise if self.is_time_to_probe(now) => {
                self.bounds =
                    Bounds { inflight_longterm: self.bounds.inflight_longterm, ..UNBOUNDED };
                self.enter(State::Refill, sample);
            }
            State::Down if is_drained && in_flight <= self.inflight_with_headroom() => {
                self.state = State::Cruise
            }
            State::Refill if rounds > 0 => {
                (self.plateau, self.cycle.awaits_probe_losses) = (Plateau::from(rate), true);
                self.enter(State::Up, sample);
            }
            State::Up if self.plateau.is_reached() => self.start_down(now, sample),
            State::ProbeRtt { done_at: None } if in_flight <= self.probe_rtt_window() => {
                self.enter(State::ProbeRtt { done_at: Some(now + PROBE_RTT_DURATION) }, sample);
            }
            State::ProbeRtt { done_at: Some(done_at) } if rounds > 0 && now > done_at => {
                self.min_rtt.on_probed(now);
                self.window = self.window.max(self.prior_window);
                self.bounds =
                    Bounds { inflight_longterm: self.bounds.inflight_longterm, ..UNBOUNDED };
                self.start_down(now, sample);
                self.state = if self.full_bw_reached { State::Cruise } else { State::Startup };
            }
            _ => {}
        }
    }

    fn set_window(&mut self, ack: &AckEvent) {
        let (gain, extra) =
            if self.state == State::Up { (2.25, 2.0 * self.mtu) } else { (2.0, 0.0) };
        let max_inflight =
            gain * self.bdp_at(self.bw()) + self.aggregation.extra_acked.get() + extra;
        if self.full_bw_reached {
            self.window = (self.window + ack.bytes as f64).min(max_inflight);
        } else if self.window < max_inflight || self.round_count <= 1 {
            self.window += ack.bytes as f64;
        }
        let cap = match self.state {
            State::Startup => f64::INFINITY,
            State::Cruise => self.inflight_with_headroom(),
            State::ProbeRtt { .. } => self.inflight_with_headroom().min(self.probe_rtt_window()),
            State::Drain | State::Down | State::Refill | State::Up => self.bounds.inflight_longterm,
        };
        self.window =
            self.window.min(cap).min(self.bounds.inflight_shortterm).max(self.min_window());
    }
}

impl Controller for Bbr {
    fn window(&self) -> u64 {
        self.window as u64
    }

    fn pacing_rate(&self, rtt: Duration) -> f64 {
        // A floor, so that no run of bad samples can stop the sender.
        self.pacing_rate.max(2.0 * self.mtu / rtt.max(SHORTEST_RTT).as_secs_f64())
    }

    fn limits_samples(&self) -> bool {
        matches!(self.state, State::ProbeRtt { .. })
    }

    fn on_idle_restart(&mut self, now: Time) {
        (self.idle_restart, self.aggregation.started) = (true, now);
        if let State::ProbeRtt { done_at: Some(done_at) } = self.state
            && now > done_at
        {
            self.window = self.window.max(self.prior_window);
            self.cycle.rounds_in_state += 1;
        }
    }

    fn on_ack(&mut self, now: Time, ack: &AckEvent) {
        let (sample, bytes) = (&ack.sample, ack.bytes as f64);
        self.mtu = ack.mtu as f64;
        let is_time_to_probe_rtt = self.min_rtt.update(now, now - sample.sent_at);
        let min_rtt = self.min_rtt.get();
        self.has_queue = self.round.has_ecn_marks
            || ack.smoothed_rtt > min_rtt + (min_rtt / 4).max(2 * SHORTEST_RTT);
        // An interval shorter than a round trip would overstate the rate.
        let rate = sample.delivered() as f64 / sample.interval.max(min_rtt).as_secs_f64().max(1e-6);
        if !sample.is_app_limited || rate >= self.max_bw.get() {
            self.max_bw.update(rate);
        }
        self.round.bw_latest = self.round.bw_latest.max(rate);
        self.round.inflight_latest = self.round.inflight_latest.max(sample.delivered() as f64);
        self.round.acknowledged += bytes;
        if sample.prior_delivered >= self.round.end {
            self.end_round(sample, rate);
        }
        self.round.is_cwnd_limited |= (ack.prior_in_flight + ack.mtu) as f64 >= self.window;
        self.aggregation.on_ack(now, bytes, self.bw(), self.window);
        self.raise_longterm_bound(ack);
        self.advance_state(now, ack, rate);
        // An idle spell has drained the queue already.
        if !std::mem::take(&mut self.idle_restart) && is_time_to_probe_rtt && !self.limits_samples()
        {
            self.prior_window = self.window;
            self.enter(State::ProbeRtt { done_at: None }, sample);
        }
        let paced = self.state.pacing_gain() * self.bw() * PACING_MARGIN;
        self.pacing_rate = if self.full_bw_reached { paced } else { paced.max(self.pacing_rate) };
        self.set_window(ack);
    }

    fn on_loss(&mut self, now: Time, size: u64, sample: &Sample, starts_episode: bool) {
        if starts_episode {
            self.undo = (self.state, self.bounds);
        }
        self.round.lost += size as f64;
        let (lost, sent) = (sample.lost as f64 / self.mtu, sample.in_flight as f64 / self.mtu);
        if self.cycle.awaits_probe_losses && self.losses.is_too_high(lost, sent, self.has_queue) {
            self.cycle.awaits_probe_losses = false;
            if !sample.is_app_limited {
                let before_loss = sample.in_flight.saturating_sub(size) as f64;
                self.bounds.inflight_longterm = before_loss.max(BETA * self.target_inflight());
            }
            if self.state == State::Up {
                self.start_down(now, sample);
            }
        }
    }

    fn on_marks(&mut self, now: Time, size: u64, sample: &Sample, starts_episode: bool) {
        (self.has_queue, self.round.has_ecn_marks) = (true, true);
        self.on_loss(now, size, sample, starts_episode);
    }

    fn on_spurious_episode(&mut self) {
        let ((state, old), bounds) = (self.undo, &mut self.bounds);
        bounds.bw_shortterm = bounds.bw_shortterm.max(old.bw_shortterm);
        bounds.inflight_shortterm = bounds.inflight_shortterm.max(old.inflight_shortterm);
        bounds.inflight_longterm = bounds.inflight_longterm.max(old.inflight_longterm);
        self.round.lost = 0.0;
        if state != self.state
            && matches!(state, State::Startup | State::Up)
            && !self.limits_samples()
        {
            (self.state, self.plateau, self.full_bw_reached) =
                (state, Plateau::default(), state == State::Up);
        }
    }

    fn on_persistent_congestion(&mut self) {
        // After an outage the path may be another, so the search starts again.
        let (now, rtt) = (self.aggregation.started, self.min_rtt.get());
        *self = Self {
            window: self.min_window(),
            mtu: self.mtu,
            ..Self::new(now, rtt, INITIAL_WINDOW as f64)
        };
    }
}
