//! Counts who holds a resource that is running out, to choose whom to evict.
//!
//! Nothing is counted while there is plenty. Once the reserve is reached, the owner takes a
//! snapshot a few times a second, and checks each newcomer against it.

use crate::{Identity, ServiceName, Time};
use foldhash::HashMap;
use foldhash::fast::FixedState;
use serde::{Deserialize, Serialize};
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::time::Duration;

const SNAPSHOT_LIFETIME: Duration = Duration::from_millis(250);
const LEVELS: usize = 3;
/// No IPv6 network starts with these.
const IPV4_TAG: u64 = 1 << 32;
const UID_TAG: u64 = 2 << 32;

/// The last part of a limit, which no one source can fill. Of a small limit it is up to two.
pub(crate) fn reserve_of(limit: u64) -> u64 {
    (limit / 32).max((limit / 4).min(2))
}

/// Whom something counts against: a source address or local uid, then a user, then a service.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Holder([u64; LEVELS]);

impl Holder {
    /// An IPv6 host can use any address of its /64.
    pub fn remote(address: IpAddr) -> Self {
        let source = match address.to_canonical() {
            IpAddr::V4(v4) => IPV4_TAG | u64::from(v4.to_bits()),
            IpAddr::V6(v6) => (v6.to_bits() >> 64) as u64,
        };
        Self([source, 0, 0])
    }

    pub fn local(uid: u32) -> Self {
        Self([UID_TAG | u64::from(uid), 0, 0])
    }

    pub fn calling(self, user: Option<&Identity>, service: &ServiceName) -> Self {
        let hasher = FixedState::default();
        Self([self.0[0], hasher.hash_one(user), hasher.hash_one(service)])
    }

    /// The same user and service, at another source.
    pub(crate) fn with_source(self, source: Self) -> Self {
        Self([source.0[0], self.0[1], self.0[2]])
    }

    fn by_service(self) -> Self {
        Self([self.0[2], self.0[0], self.0[1]])
    }

    /// The group of all who agree with it on the first `depth` levels.
    fn group(self, depth: usize) -> GroupKey {
        (depth, std::array::from_fn(|level| if level < depth { self.0[level] } else { 0 }))
    }
}

type GroupKey = (usize, [u64; LEVELS]);

struct Group<T> {
    count: usize,
    biggest: Option<GroupKey>,
    children: Vec<GroupKey>,
    /// Only at the last level.
    holdings: Vec<T>,
}

struct Tree<T>(HashMap<GroupKey, Group<T>>);

impl<T> Tree<T> {
    fn count(&self, group: GroupKey) -> usize {
        self.0.get(&group).map_or(0, |group| group.count)
    }

    fn entry(&mut self, key: GroupKey) -> &mut Group<T> {
        let empty = || Group { count: 0, biggest: None, children: vec![], holdings: vec![] };
        self.0.entry(key).or_insert_with(empty)
    }

    fn add(&mut self, holder: Holder, holding: T) {
        self.entry(holder.group(LEVELS)).holdings.push(holding);
        for depth in 0..LEVELS {
            let (parent, child) = (holder.group(depth), holder.group(depth + 1));
            self.entry(child).count += 1;
            if self.count(child) == 1 {
                self.entry(parent).children.push(child);
            }
            let biggest = self.entry(parent).biggest;
            if biggest.is_none_or(|biggest| self.count(biggest) < self.count(child)) {
                self.entry(parent).biggest = Some(child);
            }
        }
    }

    /// A sibling of one of the holder's groups that would still be no smaller after an eviction.
    fn bigger_than(&self, holder: Holder, depth: usize) -> Option<GroupKey> {
        let biggest = self.0.get(&holder.group(depth))?.biggest?;
        (self.count(biggest) > self.count(holder.group(depth + 1)) + 1).then_some(biggest)
    }

    /// Removes the newest holding of the group's biggest part.
    fn take(&mut self, mut key: GroupKey) -> Option<T> {
        while let Some(mut part) = self.entry(key).biggest {
            // If the biggest part is used up, take from any other until the next snapshot.
            while self.count(part) == 0 {
                part = self.entry(key).children.pop()?;
            }
            (self.entry(key).biggest, key) = (Some(part), part);
        }
        let holding = self.entry(key).holdings.pop()?;
        (1..=LEVELS).for_each(|depth| self.entry(Holder(key.1).group(depth)).count -= 1);
        Some(holding)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Admission<T> {
    /// Admit the newcomer, and end this holding.
    Evict(T),
    /// Nobody holds enough to be evicted, but the newcomer's source holds nothing yet.
    Admit,
    Refuse,
}

pub struct Holdings<T> {
    by_source: Tree<T>,
    /// Catches a service that many sources hold a little of each.
    by_service: Tree<T>,
    expires: Time,
}

impl<T> Default for Holdings<T> {
    fn default() -> Self {
        let tree = || Tree(HashMap::default());
        Self { by_source: tree(), by_service: tree(), expires: Time::ZERO }
    }
}

impl<T: Copy> Holdings<T> {
    pub fn snapshot(now: Time, all: impl Iterator<Item = (Holder, T)>) -> Self {
        let mut holdings = Self { expires: now + SNAPSHOT_LIFETIME, ..Self::default() };
        all.for_each(|(holder, holding)| holdings.add(holder, holding));
        holdings
    }

    pub fn is_stale(&self, now: Time) -> bool {
        now >= self.expires
    }

    pub fn forget_if_stale(&mut self, now: Time) {
        if self.is_stale(now) {
            *self = Self::default();
        }
    }

    /// For a newcomer that has been admitted.
    pub fn add(&mut self, holder: Holder, holding: T) {
        self.by_source.add(holder, holding);
        self.by_service.add(holder.by_service(), holding);
    }

    fn held_by_source(&self, holder: Holder) -> usize {
        self.by_source.count(holder.group(1))
    }

    /// Whether [`Self::admit`] would refuse, for a newcomer that may evict nobody yet.
    pub(crate) fn refuses(&self, newcomer: Holder) -> bool {
        self.held_by_source(newcomer) > 0
            && (0..LEVELS).all(|depth| self.by_source.bigger_than(newcomer, depth).is_none())
    }

    /// Decides on a newcomer. It skips holdings that have ended since the snapshot.
    pub fn admit(&mut self, newcomer: Holder, is_held: impl Fn(T) -> bool) -> Admission<T> {
        loop {
            match self.admit_once(newcomer) {
                Admission::Evict(victim) if !is_held(victim) => {}
                outcome => return outcome,
            }
        }
    }

    fn admit_once(&mut self, newcomer: Holder) -> Admission<T> {
        let holds_nothing = self.held_by_source(newcomer) == 0;
        let by_source = (0..LEVELS).find_map(|depth| self.by_source.bigger_than(newcomer, depth));
        let by_service =
            self.by_service.bigger_than(newcomer.by_service(), 0).filter(|_| holds_nothing);
        let victim = match (by_source, by_service) {
            (Some(group), _) => self.by_source.take(group),
            (None, Some(group)) => self.by_service.take(group),
            (None, None) if holds_nothing => None,
            (None, None) => return Admission::Refuse,
        };
        victim.map_or(Admission::Admit, Admission::Evict)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn caller(source: u8, user: u8, service: &str) -> Holder {
        Holder::remote([10, 0, 0, source].into())
            .calling(Some(&Identity([user; 32])), &service.parse().unwrap())
    }

    /// How many of a newcomer's calls get in before one is refused.
    fn gains(holders: impl Iterator<Item = Holder>, newcomer: Holder) -> usize {
        let mut holdings = Holdings::snapshot(Time::ZERO, holders.map(|holder| (holder, holder)));
        let mut wins = || match holdings.admit(newcomer, |_| true) {
            Admission::Evict(victim) => {
                (victim != newcomer).then(|| holdings.add(newcomer, newcomer))
            }
            Admission::Admit | Admission::Refuse => None,
        };
        std::iter::from_fn(&mut wins).count()
    }

    #[test]
    fn biggest_holder_is_evicted_down_to_an_even_share() {
        let hog = || std::iter::repeat_n(caller(1, 1, "a"), 100);
        for (newcomer, expected) in [
            (caller(2, 1, "a"), 50),
            (caller(1, 2, "a"), 50),
            (caller(1, 1, "b"), 50),
            (caller(1, 1, "a"), 0),
        ] {
            assert_eq!(gains(hog(), newcomer), expected);
        }
    }

    #[test]
    fn hog_that_spreads_over_many_users_is_evicted_all_the_same() {
        assert_eq!(gains((0..100).map(|user| caller(1, user, "a")), caller(2, 1, "a")), 50);
    }

    #[test]
    fn crowd_is_evicted_only_for_another_service() {
        let crowd = || (1..100).map(|source| caller(source, 1, "a"));
        assert_eq!(
            [gains(crowd(), caller(200, 1, "a")), gains(crowd(), caller(200, 1, "b"))],
            [0, 1]
        );
    }

    #[test]
    fn holdings_that_have_ended_make_no_room() {
        let mut holdings =
            Holdings::snapshot(Time::ZERO, (0..100).map(|index| (caller(1, 1, "a"), index)));
        assert_eq!(holdings.admit(caller(2, 1, "a"), |index| index < 90), Admission::Evict(89));
    }

    #[test]
    fn new_name_wins_a_hog_nothing_from_other_sources() {
        let holders = (0..100).map(|index| caller(1 + u8::from(index < 10), 1, "a"));
        let mut holdings = Holdings::snapshot(Time::ZERO, holders.map(|holder| (holder, holder)));
        assert_eq!(
            holdings.admit(caller(1, 9, "b"), |_| true),
            Admission::Evict(caller(1, 1, "a"))
        );
    }
}
