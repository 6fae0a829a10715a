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
        if due < self.set_for {
            self.set_for = due;
            self.sleep.as_mut().reset(Instant::now() + (due - now()));
        }
    }

    /// Once it has rung, it must be set again.
    pub fn poll(&mut self, cx: &mut Context) -> Poll<()> {
        ready!(self.sleep.as_mut().poll(cx));
        self.set_for = Time::NEVER;
        Poll::Ready(())
    }
}
