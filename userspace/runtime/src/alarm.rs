//! A timer that is never moved later. It rings early instead, since setting tokio's costs a lock and
//! often a system call.

use minimalt_io::now;
use minimalt_proto::Time;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::time::{Instant, Sleep, sleep};

pub(crate) struct Alarm {
    sleep: Pin<Box<Sleep>>,
    set_for: Time,
}

impl Alarm {
    pub fn new() -> Self {
        Self { sleep: Box::pin(sleep(Duration::ZERO)), set_for: Time::NEVER }
    }

    pub fn ring_by(&mut self, due: Time) {
        let now = now();
        // tokio's clock stops during a suspend, and so may not have rung for a time that is past.
        if due < self.set_for || self.set_for <= now {
            self.set_for = due;
            self.sleep.as_mut().reset(Instant::now() + (due - now));
        }
    }

    /// Once it has rung, it must be set again.
    pub fn poll(&mut self, cx: &mut Context) -> Poll<()> {
        ready!(self.sleep.as_mut().poll(cx));
        self.set_for = Time::NEVER;
        Poll::Ready(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::future::poll_fn;

    #[tokio::test]
    async fn rings_on_time_after_a_suspend() {
        let mut alarm = Alarm { sleep: Box::pin(sleep(Duration::MAX)), set_for: now() };
        alarm.ring_by(now() + Duration::from_millis(1));
        tokio::time::timeout(Duration::from_secs(20), poll_fn(|cx| alarm.poll(cx))).await.unwrap();
    }
}
