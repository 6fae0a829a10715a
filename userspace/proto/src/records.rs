//! The servers' records that a client knows, from the servers themselves or from a directory.

use crate::limits::MAX_CACHED_RECORDS;
use crate::transport::INITIAL_RTT;
use crate::wire::Malformed;
use crate::wire::record::{FreshRecord, Record};
use crate::{Identity, Time};
use arrayvec::ArrayVec;
use foldhash::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

/// How long the address that answered, and what proved stale, outlast a server's records.
const REMEMBERED_FOR: Duration = Duration::from_secs(3600);
/// A server has two keys at a time, so this covers two restarts.
const STALE_KEYS: usize = 4;

#[derive(Debug, Clone)]
pub(crate) struct CachedRecord {
    pub record: Record,
    pub usable_until: Time,
    /// Where the server last answered, if it has, and how quickly.
    pub address: Option<SocketAddr>,
    pub rtt: Duration,
}

#[derive(Clone, Default)]
pub(crate) struct Entry {
    /// By the server itself. Each record comes with the end of its use.
    given: Option<(Record, Time)>,
    /// By a directory.
    offered: Option<(Record, Time)>,
    /// Ephemeral keys that a directory may go on offering, though the server may have lost them.
    stale: ArrayVec<[u8; 32], STALE_KEYS>,
    answered: Option<(SocketAddr, Duration)>,
    kept_until: Time,
}

impl Entry {
    fn mark_stale(&mut self, ephemeral: [u8; 32]) {
        if !self.stale.contains(&ephemeral) {
            if self.stale.is_full() {
                self.stale.remove(0);
            }
            self.stale.push(ephemeral);
        }
    }
}

#[derive(Default)]
pub(crate) struct Records(HashMap<Identity, Entry>);

impl Records {
    pub fn get(&self, server: &Identity, now: Time) -> Option<CachedRecord> {
        let entry = self.0.get(server)?;
        let (record, usable_until) =
            entry.given.iter().chain(&entry.offered).find(|(_, until)| now < *until)?.clone();
        let rtt = entry.answered.map_or(INITIAL_RTT, |(_, rtt)| rtt);
        Some(CachedRecord { record, usable_until, address: entry.answered.map(|(at, _)| at), rtt })
    }

    fn entry(&mut self, server: Identity, usable_until: Time) -> &mut Entry {
        if self.0.len() >= MAX_CACHED_RECORDS && !self.0.contains_key(&server) {
            evict_one(&mut self.0);
        }
        let entry = self.0.entry(server).or_default();
        entry.kept_until = entry.kept_until.max(usable_until + REMEMBERED_FOR);
        entry
    }

    /// All that is known of a server, for the endpoint that its tunnel moves to.
    pub fn export(&self, server: &Identity) -> Option<Entry> {
        self.0.get(server).cloned()
    }

    pub fn import(&mut self, server: Identity, entry: Entry) {
        let held = self.entry(server, Time::ZERO);
        entry.stale.into_iter().for_each(|key| held.mark_stale(key));
        let best = |records: [Option<(Record, Time)>; 2]| {
            let usable = records
                .into_iter()
                .flatten()
                .filter(|(record, _)| !held.stale.contains(&record.ephemeral));
            usable.max_by_key(|(_, until)| *until)
        };
        (held.given, held.offered) =
            (best([held.given.take(), entry.given]), best([held.offered.take(), entry.offered]));
        held.answered = entry.answered.or(held.answered);
        held.kept_until = held.kept_until.max(entry.kept_until);
    }

    /// A record from the server itself.
    pub fn learn(
        &mut self,
        now: Time,
        server: Identity,
        fresh: FreshRecord,
        address: SocketAddr,
        rtt: Duration,
    ) -> Result<CachedRecord, Malformed> {
        let record = Record::verify(fresh.signed)?;
        if record.identity != server {
            return Err(Malformed);
        }
        let usable_until = now + record.usable_for(fresh.remaining);
        let entry = self.entry(server, usable_until);
        (entry.given, entry.answered) =
            (Some((record.clone(), usable_until)), Some((address, rtt)));
        Ok(CachedRecord { record, usable_until, address: Some(address), rtt })
    }

    /// A verified record from a directory. It serves while none from the server does.
    pub fn offer(&mut self, record: &Record, usable_until: Time) {
        let entry = self.entry(record.identity, usable_until);
        if !entry.stale.contains(&record.ephemeral) {
            entry.offered = Some((record.clone(), usable_until));
        }
    }

    /// The server has lost a tunnel that was opened under `ephemeral`, and perhaps its keys too.
    pub fn distrust_directory(&mut self, server: &Identity, ephemeral: [u8; 32]) {
        if let Some(entry) = self.0.get_mut(server) {
            let offered = entry.offered.take().map(|(record, _)| record.ephemeral);
            offered.into_iter().chain([ephemeral]).for_each(|key| entry.mark_stale(key));
        }
    }

    /// The server may be stopping, so nothing that it has published so far can be relied on.
    pub fn distrust(&mut self, server: &Identity, ephemeral: [u8; 32]) {
        self.distrust_directory(server, ephemeral);
        if let Some(entry) = self.0.get_mut(server)
            && let Some((record, _)) = entry.given.take()
        {
            entry.mark_stale(record.ephemeral);
        }
    }

    pub fn forget(&mut self, unwanted: impl Fn(&Identity) -> bool) {
        self.0.retain(|server, _| !unwanted(server));
    }

    pub fn forget_expired(&mut self, now: Time) {
        self.0.retain(|_, entry| now < entry.kept_until);
    }
}

/// The map's order is random, so this is random eviction.
pub(crate) fn evict_one<K: Copy + Eq + std::hash::Hash, V>(map: &mut HashMap<K, V>) {
    if let Some(key) = map.keys().next().copied() {
        map.remove(&key);
    }
}
