//! Polls for a moment before sleeping, while work keeps coming: waking a sleeping core costs its
//! sender more than a packet does.

use minimalt_io::{now, set_busy_poll};
use minimalt_proto::Time;
use mio::Poll;
use std::time::Duration;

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
/// Waits that must have been short, of late, for the next to be expected short.
const MAX_CONFIDENCE: u8 = 4;

pub(super) struct Spin {
    window: Duration,
    worked_at: Time,
    waited: bool,
    confidence: u8,
    rests_until: Time,
    streams_until: Time,
    polls_driver: bool,
}

impl Spin {
    pub fn new(window: Duration) -> Self {
        Self {
            window,
            worked_at: Time::ZERO,
            waited: false,
            confidence: 0,
            rests_until: Time::ZERO,
            streams_until: Time::ZERO,
            polls_driver: false,
        }
    }

    /// After a turn that had something to do.
    pub fn on_work(&mut self, began: Time, ended: Time, received: usize) {
        if std::mem::take(&mut self.waited) {
            let short = began - self.worked_at < self.window;
            self.confidence =
                if short { (self.confidence + 1).min(MAX_CONFIDENCE) } else { self.confidence / 2 };
        }
        if received >= STREAM_BYTES {
            (self.confidence, self.streams_until) = (0, ended + STREAM_MEMORY);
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
        self.waited = true;
        self.confidence >= MAX_CONFIDENCE / 2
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

    #[test]
    fn worker_sleeps_unless_work_has_been_coming_quickly() {
        let micros = Duration::from_micros;
        for (gap, spins) in [(50, true), (5000, false)] {
            // Far ahead of the real clock, so that no yield seems long.
            let (mut spin, mut time) = (Spin::new(micros(200)), now() + Duration::from_secs(3600));
            for _ in 0..10 {
                spin.pause(time);
                time = time + micros(gap);
                spin.on_work(time, time, 0);
            }
            assert_eq!(
                (spin.pause(time + micros(1)), spin.pause(time + micros(200))),
                (spins, false)
            );
        }
    }
}
