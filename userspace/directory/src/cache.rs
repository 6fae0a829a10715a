//! The one cache of where hosts are: verified records, the DNS's addresses, and failed lookups.

use crate::{Date, Host, Route, Verified};
use foldhash::HashSet;
use hashlink::LinkedHashMap;
use minimalt_proto::{Identity, Target, Time};
use minimalt_rpc::Refusal;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::time::Duration;

const MAX_HOSTS: usize = 16_384;
/// A name is refreshed in the background until this long after its last use.
const IN_USE: Duration = Duration::from_secs(600);
/// So that a host that has moved is found again, however long its keys live.
const REFRESH_AT_LEAST_EVERY: Duration = Duration::from_secs(60);
/// How long after it is due a background refresh may take before requests wait for it.
const GRACE: Duration = Duration::from_secs(8);
const DNS_LIFETIME: Duration = Duration::from_secs(30);
const MISS_LIFETIME: Duration = Duration::from_secs(2);

/// A lookup that failed.
#[derive(Clone)]
pub struct Miss {
    pub refusal: Refusal,
    /// Every directory says that the name has no record.
    pub certain: bool,
}

impl From<Refusal> for Miss {
    fn from(refusal: Refusal) -> Self {
        Self { refusal, certain: false }
    }
}

pub(crate) type Outcome = Result<Route, Miss>;

pub(crate) enum Cached {
    Fresh(Outcome),
    /// It is safe to try, since the key proves who answers.
    Stale(Route),
    Absent,
}

struct Entry {
    outcome: Outcome,
    refresh_at: Time,
    used_at: Time,
}

impl Entry {
    fn record(&self) -> Option<&Verified> {
        Some(self.outcome.as_ref().ok()?.record()?)
    }
}

/// An entry, for a daemon that takes over.
#[derive(Serialize, Deserialize)]
pub struct SavedRoute {
    host: Host,
    pub route: Route,
    refresh_at: Time,
    used_at: Time,
}

/// The entry at the front is the next to be evicted.
#[derive(Default)]
pub(crate) struct Cache(LinkedHashMap<Host, Entry>);

impl Cache {
    pub fn certified_count(&self, now: Time) -> usize {
        let (records, today) = (self.0.values().filter_map(Entry::record), Date::now());
        records.filter(|record| record.is_valid(now, today)).count()
    }

    /// It counts as a use.
    pub fn get(&mut self, host: &Host, now: Time) -> Cached {
        if self.0.get(host).is_some_and(|entry| entry.outcome.is_ok()) {
            self.0.to_back(host);
        }
        let Some(entry) = self.0.get_mut(host) else { return Cached::Absent };
        entry.used_at = now;
        let fresh_until = match entry.record() {
            Some(record) if !record.is_valid(now, Date::now()) => return Cached::Absent,
            Some(_) => entry.refresh_at + GRACE,
            None => entry.refresh_at,
        };
        match entry.outcome.clone() {
            outcome if now < fresh_until => Cached::Fresh(outcome),
            outcome => outcome.map_or(Cached::Absent, Cached::Stale),
        }
    }

    /// Takes the result of a lookup. A failure never replaces a route that is still valid.
    pub fn put(&mut self, host: Host, mut outcome: Outcome, now: Time) {
        let old = self.0.get(&host);
        let used_at = old.map_or(now, |old| old.used_at);
        let lifetime = match (&mut outcome, old.map(|old| &old.outcome)) {
            // With a quarter of this record's life left, the host has published the next.
            (Ok(Route::Certified(record)), _) => {
                let due = (record.usable_until - now).saturating_sub(record.lifetime / 4);
                due.max(record.lifetime / 32).min(REFRESH_AT_LEAST_EVERY)
            }
            (Ok(Route::Bare(new)), old) => {
                // Another order is the same target, so that its tunnel goes on being shared.
                if let Some(Ok(Route::Bare(old))) = old
                    && old.addresses.len() == new.addresses.len()
                    && new.addresses.iter().all(|address| old.addresses.contains(address))
                {
                    *new = old.clone();
                }
                DNS_LIFETIME
            }
            (Err(_), Some(Ok(old)))
                if old.record().is_none_or(|old| old.is_valid(now, Date::now())) =>
            {
                return self.postpone(&host, now);
            }
            // The system's resolver keeps its own failures.
            (Err(_), _) if matches!(host, Host::Keyed(_)) => return,
            (Err(_), _) => MISS_LIFETIME,
        };
        let missed = outcome.is_err().then(|| host.clone());
        if old.is_none() && self.0.len() >= MAX_HOSTS {
            self.0.pop_front();
        }
        self.0.insert(host, Entry { outcome, refresh_at: now + lifetime, used_at });
        // So that a run of unknown names does not push out the known ones.
        missed.map(|host| self.0.to_front(&host));
    }

    /// While lookups fail or are slow, what is held goes on serving until the next try.
    pub fn postpone(&mut self, host: &Host, now: Time) {
        if let Some(entry) = self.0.get_mut(host) {
            let retry =
                entry.record().map(|record| (record.lifetime / 32).clamp(GRACE / 16, GRACE));
            entry.refresh_at = now + retry.unwrap_or(DNS_LIFETIME);
        }
    }

    /// The certified names in use that are due for a refresh.
    pub fn due(&self, now: Time) -> impl Iterator<Item = &Host> {
        let is_due = move |entry: &Entry| {
            entry.record().is_some() && now >= entry.refresh_at && now < entry.used_at + IN_USE
        };
        self.0.iter().filter(move |(_, entry)| is_due(entry)).map(|(host, _)| host)
    }

    /// The key that a host had when it was last found.
    pub fn identity_of(&self, host: &Host) -> Option<Identity> {
        Some(self.0.get(host)?.outcome.as_ref().ok()?.target().identity)
    }

    /// The hosts that have one of these keys.
    pub fn with_keys(&self, keys: &HashSet<Identity>) -> impl Iterator<Item = (Host, Arc<Target>)> {
        self.0.iter().filter_map(|(host, entry)| {
            let target = entry.outcome.as_ref().ok()?.target();
            keys.contains(&target.identity).then(|| (host.clone(), target.clone()))
        })
    }

    pub fn entries(&self) -> Vec<(Host, Outcome)> {
        self.0.iter().map(|(host, entry)| (host.clone(), entry.outcome.clone())).collect()
    }

    pub fn save(&self) -> Vec<SavedRoute> {
        let save = |(host, &Entry { ref outcome, refresh_at, used_at }): (&Host, _)| {
            Some(SavedRoute {
                host: host.clone(),
                route: outcome.clone().ok()?,
                refresh_at,
                used_at,
            })
        };
        self.0.iter().filter_map(save).collect()
    }

    pub fn restore(&mut self, SavedRoute { host, route, refresh_at, used_at }: SavedRoute) {
        self.0.insert(host, Entry { outcome: Ok(route), refresh_at, used_at });
    }

    pub fn remove(&mut self, host: &Host) {
        self.0.remove(host);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_names_do_not_push_out_a_known_one() {
        let (mut cache, identity, now) = (Cache::default(), Identity([1; 32]), Time::ZERO);
        let known: Host = format!("{identity}@vm.example").parse().unwrap();
        let target = Target::new(identity, Vec::new());
        cache.put(known.clone(), Ok(Route::Bare(target.into())), now);
        for unknown in
            (0..2 * MAX_HOSTS).map(|index| format!("host{index}").parse::<Host>().unwrap())
        {
            cache.put(unknown.clone(), Err(Refusal::overloaded().into()), now);
            assert!(matches!(cache.get(&unknown, now), Cached::Fresh(Err(_))));
        }
        assert!(
            cache.0.len() == MAX_HOSTS && matches!(cache.get(&known, now), Cached::Fresh(Ok(_)))
        );
    }

    #[test]
    fn dns_failure_neither_sticks_nor_erases_a_good_answer() {
        let (mut cache, identity, now) = (Cache::default(), Identity([1; 32]), Time::ZERO);
        let host: Host = format!("{identity}@vm.example").parse().unwrap();
        let target = Target::new(identity, vec![([10, 0, 0, 1], 7400).into()]);
        let failure = || Err(Refusal::overloaded().into());
        cache.put(host.clone(), failure(), now);
        assert!(matches!(cache.get(&host, now), Cached::Absent));
        cache.put(host.clone(), Ok(Route::Bare(target.into())), now);
        cache.put(host.clone(), failure(), now + DNS_LIFETIME);
        assert!(matches!(cache.get(&host, now + DNS_LIFETIME), Cached::Fresh(Ok(_))));
    }
}
