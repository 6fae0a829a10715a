//! The clients that a flood must not shut out.

use super::servers::{CALLERS, Server};
use crate::bench::load::exchange;
use socket2::Socket;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// WireGuard's first retry comes after 5 s, and under load no handshake succeeds before it.
pub const DEADLINE: Duration = Duration::from_secs(7);
const BETWEEN_CALLS: Duration = Duration::from_millis(100);
const BETWEEN_EXCHANGES: Duration = Duration::from_millis(10);

pub struct Record {
    pub attempts: usize,
    /// Of the new tunnels that had their answer in time.
    pub delays_ms: Vec<f64>,
    /// The slowest exchange on the established connection. `None` if that broke.
    pub stall: Option<Duration>,
}

/// Starts calls for `span`, and repeats `flood` until they have ended or are overdue. Call it in the
/// client's namespace.
pub fn call(
    server: &Server,
    established: Socket,
    span: Duration,
    mut flood: impl FnMut(),
) -> Record {
    let started = Instant::now();
    let ticks = |pause| {
        std::iter::repeat_with(move || sleep(pause)).take_while(|()| started.elapsed() < span)
    };
    let keep_talking = || {
        ticks(BETWEEN_EXCHANGES).try_fold(Duration::ZERO, |longest, ()| {
            let asked = Instant::now();
            exchange(&established).ok().map(|()| longest.max(asked.elapsed()))
        })
    };
    let keep_calling = |caller: usize| {
        sleep(BETWEEN_CALLS * caller as u32 / CALLERS as u32);
        let delays = ticks(BETWEEN_CALLS).map(|()| server.time_new_tunnel(caller).ok());
        Vec::from_iter(delays.map(|delay| delay.filter(|delay| *delay <= DEADLINE)))
    };
    std::thread::scope(|scope| {
        let talker = scope.spawn(keep_talking);
        let callers =
            Vec::from_iter((0..CALLERS).map(|one| scope.spawn(move || keep_calling(one))));
        let is_over = || talker.is_finished() && callers.iter().all(|one| one.is_finished());
        while !is_over() && started.elapsed() < span + DEADLINE {
            flood();
        }
        let outcomes = Vec::from_iter(
            callers.into_iter().flat_map(|it| it.join().expect("it does not panic")),
        );
        Record {
            attempts: outcomes.len(),
            delays_ms: outcomes.iter().flatten().map(|it| it.as_secs_f64() * 1000.0).collect(),
            stall: talker.join().expect("it does not panic"),
        }
    })
}
