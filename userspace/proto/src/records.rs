//! The servers' records that a client knows.

use crate::limits::MAX_CACHED_RECORDS;
use crate::wire::Malformed;
use crate::wire::record::{FreshRecord, Record};
use crate::{Identity, Time};
use foldhash::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

#[derive(Debug, Clone)]
pub(crate) struct Known {
    pub record: Record,
    pub usable_until: Time,
    /// Where the server last answered, and how quickly.
    pub address: SocketAddr,
    pub rtt: Duration,
}

#[derive(Default)]
pub(crate) struct Records(HashMap<Identity, Known>);

impl Records {
    pub fn get(&self, server: &Identity, now: Time) -> Option<&Known> {
        self.0.get(server).filter(|known| now < known.usable_until)
    }

    pub fn learn(
        &mut self,
        now: Time,
        server: Identity,
        fresh: FreshRecord,
        address: SocketAddr,
        rtt: Duration,
    ) -> Result<Known, Malformed> {
        let record = Record::verify(fresh.signed)?;
        if record.identity != server {
            return Err(Malformed);
        }
        if self.0.len() >= MAX_CACHED_RECORDS {
            evict_one(&mut self.0);
        }
        let known = Known { record, usable_until: now + fresh.remaining, address, rtt };
        self.0.insert(server, known.clone());
        Ok(known)
    }

    pub fn forget(&mut self, server: &Identity) {
        self.0.remove(server);
    }

    pub fn forget_expired(&mut self, now: Time) {
        self.0.retain(|_, known| now < known.usable_until);
    }
}

/// The map's order is random, so this is random eviction.
pub(crate) fn evict_one<K: Copy + Eq + std::hash::Hash, V>(map: &mut HashMap<K, V>) {
    if let Some(key) = map.keys().next().copied() {
        map.remove(&key);
    }
}
