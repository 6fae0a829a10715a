//! When a worker may spend its time on a post-quantum exchange.
//!
//! Exchanges wait their turn, so a burst is spread out and loses nothing. One peer gets at most
//! half. Tunnels that have a mix cannot hold up those that have none, nor callers this host's own calls.

use crate::limits::{FIRST_EXCHANGES_PER_SECOND, LATER_EXCHANGES_PER_SECOND};
use crate::wire::header::Role;
use crate::{Holder, RateLimiter, Time};
use foldhash::fast::RandomState;
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::time::Duration;

/// Turns are given out no further ahead, since a tunnel may end and waste its own.
const HORIZON: Duration = Duration::from_secs(2);
/// Few enough that they delay a packet by only milliseconds.
const BURST: u32 = 16;
/// What a client starts with one server. Each is about 4 KB, so more could fill a slow link.
const TO_ONE_SERVER: RateLimiter = RateLimiter::per_second(100, 2 * BURST);
/// Peers share these by a keyed hash.
const PEER_BUCKETS: usize = 128;

pub(crate) struct ExchangeBudget {
    hasher: RandomState,
    /// For each role's first exchanges and later ones: that of all peers, and each bucket's.
    repaid_at: Box<[(Time, [Time; PEER_BUCKETS]); 4]>,
}

impl ExchangeBudget {
    pub fn new() -> Self {
        let repaid_at = Box::new([(Time::ZERO, [Time::ZERO; PEER_BUCKETS]); 4]);
        Self { hasher: RandomState::default(), repaid_at }
    }

    /// The time of a turn, which may have come. `None` if it must ask again later.
    pub fn reserve(
        &mut self,
        now: Time,
        (role, peer): (Role, IpAddr),
        is_first: bool,
    ) -> Option<Time> {
        let rate = if is_first { FIRST_EXCHANGES_PER_SECOND } else { LATER_EXCHANGES_PER_SECOND };
        let (all, buckets) =
            &mut self.repaid_at[2 * usize::from(role == Role::Client) + usize::from(is_first)];
        let own = &mut buckets[self.hasher.hash_one(Holder::remote(peer)) as usize % PEER_BUCKETS];
        let share = match role {
            Role::Client => TO_ONE_SERVER,
            Role::Server => RateLimiter::per_second(rate / 2, rate / 4),
        };
        let mut charged = *own;
        share.take(&mut charged, now).then_some(())?;
        RateLimiter::per_second(rate, BURST).reserve(all, now, HORIZON).inspect(|_| *own = charged)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer(number: u32) -> (Role, IpAddr) {
        (Role::Server, number.to_be_bytes().into())
    }

    #[test]
    fn crowd_is_spread_out_at_the_rate_and_no_further_than_the_horizon() {
        let (mut budget, now) = (ExchangeBudget::new(), Time::ZERO + HORIZON);
        let turns =
            Vec::from_iter((0..20_000).filter_map(|one| budget.reserve(now, peer(one), true)));
        assert_eq!(turns.len() as u32, BURST + 2 * FIRST_EXCHANGES_PER_SECOND);
        assert!(turns[BURST as usize - 1] <= now && turns[BURST as usize] > now);
        assert_eq!(turns.last(), Some(&(now + HORIZON)));
        assert!(budget.reserve(now, peer(1), false).is_some_and(|turn| turn <= now));
    }

    #[test]
    fn greedy_peer_leaves_others_their_turn() {
        let mut budget = ExchangeBudget::new();
        let times = (0..100_000).map(|step| Time::ZERO + Duration::from_micros(50) * step);
        let taken = times.filter_map(|now| budget.reserve(now, peer(0), true)).count();
        assert!(
            taken as u32 <= 5 * FIRST_EXCHANGES_PER_SECOND / 2 + FIRST_EXCHANGES_PER_SECOND / 4
        );
        let now = Time::ZERO + Duration::from_secs(5);
        assert!(
            budget.reserve(now, (Role::Client, peer(0).1), true).is_some_and(|turn| turn <= now)
        );
        let served = (1..=8).filter_map(|one| budget.reserve(now, peer(one), true));
        assert!(served.filter(|turn| *turn <= now).count() >= 4, "some may share its bucket");
    }
}
