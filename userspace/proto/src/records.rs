//! The servers' records that a client knows, from the servers themselves or from a directory.

use crate::limits::MAX_CACHED_RECORDS;
use crate::platform::Remote;
use crate::transport::INITIAL_RTT;
use crate::wire::Malformed;
use crate::wire::record::{FreshRecord, Record};
use crate::{Identity, Time, Via};
use arrayvec::ArrayVec;
use hashlink::LruCache;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// How long a server's last address and stale keys are kept after its records expire.
const REMEMBERED_FOR: Duration = Duration::from_secs(3600);
/// A tunnel that ends quickly never looks for UDP, so now and then a new one starts with it.
const TCP_REMEMBERED_FOR: Duration = Duration::from_secs(30);
/// A server has two keys at a time, so this covers two restarts.
const STALE_KEYS: usize = 4;

#[derive(Debug, Clone)]
pub(crate) struct CachedRecord {
    pub record: Record,
    pub usable_until: Time,
    /// Where the server last answered, if it has, and how quickly.
    pub address: Option<Remote>,
    pub rtt: Duration,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// The record from the server itself, and that from a directory, each with its expiry.
    direct: Option<(Record, Time)>,
    listed: Option<(Record, Time)>,
    /// Ephemeral keys that a directory may go on offering, though the server may have lost them.
    stale: ArrayVec<[u8; 32], STALE_KEYS>,
    /// Where the server last answered, the round trip, and when.
    answered: Option<(Remote, Duration, Time)>,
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

#[derive(Serialize, Deserialize)]
pub(crate) struct Records(#[serde(with = "crate::snapshot::lru")] LruCache<Identity, Entry>);

impl Records {
    pub fn new() -> Self {
        Self(LruCache::new(MAX_CACHED_RECORDS))
    }

    /// The best usable record. The server then counts as recently used.
    pub fn select(&mut self, server: &Identity, now: Time) -> Option<CachedRecord> {
        let entry = self.0.get(server)?;
        let (record, usable_until) =
            entry.direct.iter().chain(&entry.listed).find(|(_, until)| now < *until)?.clone();
        let rtt = entry.answered.map_or(INITIAL_RTT, |(_, rtt, _)| rtt);
        let answered = entry
            .answered
            .filter(|((_, via), _, at)| *via == Via::Udp || now - *at < TCP_REMEMBERED_FOR);
        Some(CachedRecord {
            record,
            usable_until,
            address: answered.map(|(remote, ..)| remote),
            rtt,
        })
    }

    fn entry(&mut self, server: Identity, usable_until: Time) -> &mut Entry {
        if !self.0.contains_key(&server) {
            self.0.insert(server, Entry::default());
        }
        let entry = self.0.get_mut(&server).expect("it was just inserted");
        entry.kept_until = entry.kept_until.max(usable_until + REMEMBERED_FOR);
        entry
    }

    /// All that is known of a server, for the endpoint that its tunnel moves to.
    pub fn export(&self, server: &Identity) -> Option<Entry> {
        self.0.peek(server).cloned()
    }

    pub fn import(&mut self, server: Identity, entry: Entry) {
        let held = self.entry(server, Time::ZERO);
        entry.stale.into_iter().for_each(|key| held.mark_stale(key));
        for (ours, theirs) in [(&mut held.direct, entry.direct), (&mut held.listed, entry.listed)] {
            let both = ours.take().into_iter().chain(theirs);
            let usable = both.filter(|(record, _)| !held.stale.contains(&record.ephemeral));
            *ours = usable.max_by_key(|(_, until)| *until);
        }
        held.answered = entry.answered.or(held.answered);
        held.kept_until = held.kept_until.max(entry.kept_until);
    }

    /// A record from the server itself.
    pub fn learn(
        &mut self,
        now: Time,
        server: Identity,
        fresh: FreshRecord,
        address: Remote,
        rtt: Duration,
    ) -> Result<CachedRecord, Malformed> {
        let record = Record::verify(fresh.signed)?;
        if record.identity != server {
            return Err(Malformed);
        }
        let usable_until = now + record.usable_for(fresh.remaining);
        let entry = self.entry(server, usable_until);
        (entry.direct, entry.answered) =
            (Some((record.clone(), usable_until)), Some((address, rtt, now)));
        Ok(CachedRecord { record, usable_until, address: Some(address), rtt })
    }

    /// A verified record from a directory. It is used while there is none from the server.
    pub fn offer(&mut self, record: &Record, usable_until: Time) {
        let entry = self.entry(record.identity, usable_until);
        if !entry.stale.contains(&record.ephemeral) {
            entry.listed = Some((record.clone(), usable_until));
        }
    }

    /// The server has lost a tunnel that was opened under `ephemeral`, and perhaps its keys too.
    pub fn distrust_directory(&mut self, server: &Identity, ephemeral: [u8; 32]) {
        let Some(entry) = self.0.peek_mut(server) else { return };
        let listed = entry.listed.take().map(|(record, _)| record.ephemeral);
        listed.into_iter().chain([ephemeral]).for_each(|key| entry.mark_stale(key));
    }

    /// The server may be stopping, so nothing that it has published so far can be relied on.
    pub fn distrust(&mut self, server: &Identity, ephemeral: [u8; 32]) {
        self.distrust_directory(server, ephemeral);
        if let Some(entry) = self.0.peek_mut(server)
            && let Some((record, _)) = entry.direct.take()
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
