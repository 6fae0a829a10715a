//! The order and times in which a probe tries a server's addresses, after RFC 8305. Each round
//! tries them all, a little apart.

use crate::host::Host;
use crate::platform::Remote;
use crate::transport::max_backoff;
use crate::{Config, Path, Target, Time, Via};
use serde::{Deserialize, Serialize};
use std::time::Duration;

const STAGGER: Duration = Duration::from_millis(50);
const MAX_HEAD_START: Duration = Duration::from_millis(250);
/// TCP joins in after this many rounds and this long, so that ordinary loss does not choose it.
const ROUNDS_BEFORE_TCP: u32 = 2;
const TIME_BEFORE_TCP: Duration = Duration::from_millis(500);
/// Each costs a connection.
const MAX_TCP_ADDRESSES: usize = 4;

/// A target's addresses, with the two families in turn.
pub(crate) fn by_udp(target: &Target) -> impl Iterator<Item = Remote> + use<> {
    let (mut counts, mut addresses) = ([0, 0], target.addresses.clone());
    addresses.sort_by_cached_key(|address| {
        counts[usize::from(address.is_ipv6())] += 1;
        counts[usize::from(address.is_ipv6())]
    });
    addresses.into_iter().map(|address| (address, Via::Udp))
}

/// Every way to a target, the best first.
pub(crate) fn all_remotes(target: &Target, config: &Config) -> Vec<Remote> {
    let own_ports = by_udp(target).take(MAX_TCP_ADDRESSES).map(|(at, _)| (at, at.port()));
    let listed = target.tcp_ports.iter().copied().take(MAX_TCP_ADDRESSES);
    let by_tcp = listed.chain(own_ports).map(|(at, port)| (at, Via::TcpClient { port }));
    let all = by_udp(target).chain(by_tcp.filter(|_| config.tcp_fallback));
    all.filter(|(at, _)| config.may_call(target, at)).collect()
}

#[derive(Serialize, Deserialize)]
struct Entrant {
    remote: Remote,
    last_sent: Time,
    tries: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Race {
    pub due: Time,
    pub started: Time,
    entrants: Vec<Entrant>,
    next: usize,
    rounds: u32,
    round_started: Time,
    /// Between the first two rounds; it then doubles. With `None`, each round must be asked for.
    first_interval: Option<Duration>,
    /// The rounds and the time at which something last answered.
    answered: (u32, Time),
    /// In a round that was asked for.
    has_retried: bool,
}

impl Race {
    pub fn new(now: Time, first_interval: Option<Duration>) -> Self {
        Self {
            due: Time::NEVER,
            started: now,
            entrants: Vec::new(),
            next: 0,
            rounds: 0,
            round_started: now,
            first_interval,
            answered: (0, now),
            has_retried: false,
        }
    }

    pub fn has(&self, remote: Remote) -> bool {
        self.entrants.iter().any(|entrant| entrant.remote == remote)
    }

    /// Starts a round now, with these in place of the others.
    pub fn start_round(&mut self, now: Time, remotes: impl IntoIterator<Item = Remote>) {
        let old = std::mem::take(&mut self.entrants);
        for remote in remotes {
            let known = old.iter().find(|entrant| entrant.remote == remote);
            let (last_sent, tries) = known.map_or((now, 0), |it| (it.last_sent, it.tries));
            if !self.has(remote) {
                self.entrants.push(Entrant { remote, last_sent, tries });
            }
        }
        self.has_retried = false;
        self.restart_round(now);
    }

    pub fn restart_round(&mut self, now: Time) {
        (self.next, self.due) = (0, now);
    }

    /// Goes back to one of them now, with the backoff forgotten.
    pub fn retry(&mut self, now: Time, remote: Remote) {
        // Otherwise a server's puzzles could have the addresses that it names probed without end.
        if self.first_interval.is_none() && std::mem::replace(&mut self.has_retried, true) {
            return;
        }
        self.next = self.entrants.iter().position(|it| it.remote == remote).unwrap_or(0);
        (self.due, self.rounds, self.round_started, self.answered) = (now, 0, now, (0, now));
    }

    /// The first has been in use, so it is never held back.
    fn is_eligible(&self, index: usize, now: Time) -> bool {
        let (rounds, time) = self.answered;
        let udp_has_failed =
            self.rounds >= rounds + ROUNDS_BEFORE_TCP && now - time >= TIME_BEFORE_TCP;
        index == 0 || self.entrants[index].remote.1 == Via::Udp || udp_has_failed
    }

    fn end_round(&mut self, now: Time) {
        let next_round = |first: Duration| {
            let ceiling = max_backoff(now - self.started).max(first);
            let interval = first.saturating_mul(1 << self.rounds.min(16)).min(ceiling);
            (self.round_started + interval).max(now + STAGGER)
        };
        self.due = self.first_interval.map_or(Time::NEVER, next_round);
        (self.next, self.rounds) = (0, self.rounds + 1);
    }

    /// The path to try now. It sets the next due time, whether or not any has a route.
    pub fn poll(&mut self, host: &mut Host, now: Time) -> Option<Path> {
        if self.next == 0 {
            self.round_started = now;
        }
        let mut usable = (self.next..self.entrants.len())
            .filter(|index| self.is_eligible(*index, now))
            .filter_map(|index| Some((index, host.route([self.entrants[index].remote])?)));
        let (chosen, following) = (usable.next(), usable.next());
        match following {
            Some((index, _)) => {
                let head_start = self.first_interval.filter(|_| self.next == 0).unwrap_or_default();
                (self.next, self.due) =
                    (index, now + (head_start / 2).clamp(STAGGER, MAX_HEAD_START));
            }
            None => self.end_round(now),
        }
        let (index, path) = chosen?;
        let entrant = &mut self.entrants[index];
        (entrant.last_sent, entrant.tries) = (now, entrant.tries + 1);
        Some(path)
    }

    /// The rest of the round is not needed. Returns the time since the last try of this one, and
    /// whether that was its only try.
    pub fn on_answer(&mut self, now: Time, remote: Remote) -> (Duration, bool) {
        if self.next > 0 {
            self.end_round(now);
        }
        self.answered = (self.rounds, now);
        let entrant = self.entrants.iter().find(|entrant| entrant.remote == remote);
        entrant.map_or((now - self.round_started, false), |it| (now - it.last_sent, it.tries == 1))
    }
}
