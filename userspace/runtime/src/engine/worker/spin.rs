//! Polls for a moment before sleeping, while work keeps coming: waking a sleeping core costs its
//! sender more than a packet does.

use minimalt_io::{now, set_busy_poll};
use minimalt_proto::Time;
use mio::Poll;
use std::time::Duration;

/// Far below the time between chores, which would otherwise keep an idle worker polling.
pub const MAX_SPIN: Duration = Duration::from_millis(10);
/// A yield that lasts longer has gone to a program that keeps its core. A sleeping thread would have
/// been woken ahead of it.
const HOGGED: Duration = Duration::from_millis(2);
/// So that such yields take at most about this share of the time.
const HOG_PENALTY: u32 = 50;
const MAX_REST: Duration = Duration::from_secs(1);
/// After a turn that brought this much, it sleeps and lets packets gather. Taking each as it comes would
/// cost the sender an acknowledgment for every few.
const STREAM_BYTES: usize = 8 * 1024;
/// While a stream comes, and for this long after, each sleep begins with the kernel polling the driver.
/// That moves the receive work to this core, from one that may be busier.
const STREAM_MEMORY: Duration = Duration::from_millis(5);
/// It polls once work has kept coming for this many windows. The steps of one request follow each
/// other quickly too, and say nothing of when the next will come.
const BUSY_WINDOWS: u32 = 4;

pub(crate) struct Spin {
    window: Duration,
    worked_at: Time,
    /// How long work has kept coming, less the pauses since.
    busy_for: Duration,
    rests_until: Time,
    streams_until: Time,
    polls_driver: bool,
}

impl Spin {
    pub fn new(window: Duration) -> Self {
        Self {
            window,
            worked_at: Time::ZERO,
            busy_for: Duration::ZERO,
            rests_until: Time::ZERO,
            streams_until: Time::ZERO,
            polls_driver: false,
        }
    }

    /// After a turn that had something to do.
    pub fn on_work(&mut self, began: Time, ended: Time, received: usize) {
        self.busy_for = match began - self.worked_at {
            pause if pause >= self.window => self.busy_for.saturating_sub(pause),
            _ => (self.busy_for + (ended - self.worked_at)).min(2 * BUSY_WINDOWS * self.window),
        };
        if received >= STREAM_BYTES {
            (self.busy_for, self.streams_until) = (Duration::ZERO, ended + STREAM_MEMORY);
        }
        self.worked_at = ended;
    }

    pub fn tune_waiting(&mut self, poll: &Poll) {
        let streaming = self.worked_at < self.streams_until;
        if std::mem::replace(&mut self.polls_driver, streaming) != streaming {
            set_busy_poll(poll, if streaming { self.window } else { Duration::ZERO });
        }
    }

    /// With nothing to do: lets other threads run and returns true, or returns false to sleep.
    pub fn pause(&mut self, since: Time) -> bool {
        self.busy_for >= BUSY_WINDOWS * self.window
            && since - self.worked_at < self.window
            && self.yield_core(since)
    }

    /// Lets other threads on this core run. False if that has been too costly of late.
    pub fn yield_core(&mut self, since: Time) -> bool {
        if since < self.rests_until {
            return false;
        }
        std::thread::yield_now();
        let away = now() - since;
        if away > HOGGED {
            self.rests_until = since + (away * HOG_PENALTY).min(MAX_REST);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: Duration = Duration::from_micros(200);

    /// The share of these pauses, in microseconds, that begin with polling once they have gone on a while.
    fn share_polled(pauses: &[u64]) -> f64 {
        // Far ahead of the real clock, so that no yield seems long.
        let (mut spin, mut time) = (Spin::new(WINDOW), now() + Duration::from_secs(3600));
        let mut polled = Vec::new();
        for pause in pauses.repeat(200) {
            polled.push(spin.pause(time));
            assert!(!spin.pause(time + WINDOW));
            time = time + Duration::from_micros(pause);
            spin.on_work(time, time, 0);
        }
        let later = &polled[polled.len() / 2..];
        later.iter().filter(|polled| **polled).count() as f64 / later.len() as f64
    }

    #[test]
    fn worker_polls_while_work_keeps_coming() {
        assert_eq!(share_polled(&[50]), 1.0);
        assert_eq!(share_polled(&[[50; 40].as_slice(), &[500]].concat()), 1.0);
    }

    #[test]
    fn worker_sleeps_between_requests_at_a_modest_rate() {
        for pauses in [&[5000][..], &[30, 970], &[30, 30, 30, 30, 30, 850], &[50, 50, 400]] {
            assert_eq!(share_polled(pauses), 0.0, "{pauses:?}");
        }
    }
}
