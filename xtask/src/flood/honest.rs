//! The clients that a flood must not shut out.

use crate::bench::load::exchange;
use crate::bench::{Tunnelled, Way};
use anyhow::Result;
use minimalt_lab::{Lab, Namespace, PATIENCE};
use socket2::Socket;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{Scope, sleep};
use std::time::{Duration, Instant};

const DEADLINE: Duration = Duration::from_secs(2);
/// New tunnels start at this interval even if the last is unfinished, so that slow ones are all counted.
const PAUSE: Duration = Duration::from_millis(10);

pub struct Record {
    pub attempts: usize,
    /// Of the new tunnels that had their answer in time.
    pub latencies_ms: Vec<f64>,
    /// The slowest exchange on the established connection. `None` if that broke.
    pub longest_stall: Option<Duration>,
}

pub struct Honest {
    namespace: Namespace,
    new_tunnel: Way,
    established: Socket,
    done: AtomicBool,
}

impl Honest {
    pub fn new(pair: &Tunnelled, lab: &Lab) -> Result<Self> {
        let established = pair.way(false)?.open(Some(PATIENCE))?;
        Ok(Self {
            namespace: lab.client.clone(),
            new_tunnel: pair.way(true)?,
            established,
            done: AtomicBool::new(false),
        })
    }

    pub fn during<T>(&self, load: impl FnOnce() -> T) -> (T, Record) {
        std::thread::scope(|scope| {
            let (talker, callers) =
                (scope.spawn(|| self.keep_talking()), scope.spawn(|| self.keep_calling(scope)));
            let result = load();
            self.done.store(true, Relaxed);
            let outcomes = callers.join().expect("it does not panic");
            let latencies_ms =
                outcomes.iter().flatten().map(|latency| latency.as_secs_f64() * 1000.0).collect();
            (
                result,
                Record {
                    attempts: outcomes.len(),
                    latencies_ms,
                    longest_stall: talker.join().expect("it does not panic"),
                },
            )
        })
    }

    fn ticks(&self) -> impl Iterator<Item = ()> {
        self.namespace.join();
        std::iter::repeat_with(|| sleep(PAUSE)).take_while(|()| !self.done.load(Relaxed))
    }

    fn keep_talking(&self) -> Option<Duration> {
        self.ticks().try_fold(Duration::ZERO, |longest, ()| {
            let started = Instant::now();
            exchange(&self.established).ok().map(|()| longest.max(started.elapsed()))
        })
    }

    fn keep_calling<'s>(&'s self, scope: &'s Scope<'s, '_>) -> Vec<Option<Duration>> {
        let call = || {
            let started = Instant::now();
            self.new_tunnel
                .open(Some(DEADLINE))
                .ok()
                .map(|_| started.elapsed())
                .filter(|took| *took <= DEADLINE)
        };
        let calls: Vec<_> = self.ticks().map(|()| scope.spawn(call)).collect();
        calls.into_iter().map(|call| call.join().ok().flatten()).collect()
    }
}
