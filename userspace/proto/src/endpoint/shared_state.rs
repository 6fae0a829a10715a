//! What a server remembers of tunnels, so that nothing is delivered twice. Its workers share
//! this, since any of them may open a tunnel, and a tunnel may move between them.

use crate::handles::TunnelKey;
use crate::limits::{MAX_TOMBSTONES, TOMBSTONE_LIFETIME};
use crate::wire::header::TunnelId;
use crate::wire::schedule::Handle;
use crate::{Config, Time, snapshot};
use foldhash::{HashMap, HashSet};
use minimalt_sodium::SecretBuffer;
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// A shard is locked during a key agreement, so there are enough that workers seldom wait.
const SHARDS_PER_WORKER: usize = 16;

pub struct SharedState {
    shards: Box<[Mutex<Shard>]>,
    /// Odd and secret. An ID's shard follows from their product, in every release.
    multiplier: AtomicU64,
}

#[derive(Serialize, Deserialize)]
struct Saved<S> {
    multiplier: u64,
    shards: Vec<S>,
}

/// The tunnels whose first IDs hash alike.
#[derive(Serialize, Deserialize)]
pub(super) struct Shard {
    /// The latest time that any worker has used, so that all agree on which keys have expired.
    pub now: Time,
    /// The replay sets: the IDs accepted under each ephemeral key, by its serial. Nothing leaves a
    /// set until its key is erased.
    pub replays: BTreeMap<u64, HashSet<TunnelId>>,
    #[serde(skip)]
    pub max_replays: usize,
    pub locations: HashMap<Handle, Location>,
    pub tombstones: Tombstones,
}

/// Where a live tunnel is.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Location {
    /// A worker, and its key for the tunnel.
    At(u8, TunnelKey),
    InTransit,
}

impl SharedState {
    /// The limits are for each worker. `now` must not be before this daemon bound its port.
    pub fn new(config: &Config, workers: usize, now: Time) -> Self {
        let per_worker = if workers > 1 { SHARDS_PER_WORKER } else { 1 };
        let shard = |_| {
            Mutex::new(Shard {
                now,
                replays: BTreeMap::new(),
                max_replays: config.max_replay_entries.div_ceil(per_worker),
                locations: HashMap::default(),
                tombstones: Tombstones::new(now, MAX_TOMBSTONES / per_worker),
            })
        };
        let multiplier = (u64::from_ne_bytes(minimalt_sodium::random()) | 1).into();
        Self { shards: (0..workers * per_worker).map(shard).collect(), multiplier }
    }

    /// For a host that was made ready while its predecessor ran, and got no snapshot from it. `now`
    /// must be after that one's end.
    pub fn start_at(&self, now: Time) {
        self.shards.iter().for_each(|shard| lock(shard, now).tombstones.horizon = now);
    }

    /// No worker may run meanwhile.
    pub fn save(&self) -> io::Result<SecretBuffer> {
        let locked = Vec::from_iter(self.shards.iter().map(Mutex::lock));
        let shards = locked.iter().map(|shard| &**shard).collect();
        snapshot::encode(&Saved::<&Shard> { multiplier: self.multiplier.load(Relaxed), shards })
    }

    /// Takes the place of one that had as many workers.
    pub fn restore(&self, snapshot: &[u8]) -> io::Result<()> {
        let Saved::<Shard> { multiplier, shards } = snapshot::decode(snapshot)?;
        if shards.len() != self.shards.len() {
            return Err(io::Error::other("the snapshot is of another number of workers"));
        }
        self.multiplier.store(multiplier, Relaxed);
        for (mut shard, saved) in self.shards.iter().map(Mutex::lock).zip(shards) {
            *shard = Shard { max_replays: shard.max_replays, ..saved };
        }
        Ok(())
    }

    pub(super) fn lock(&self, first_id: TunnelId, now: Time) -> MutexGuard<'_, Shard> {
        let hash = first_id.bits().wrapping_mul(self.multiplier.load(Relaxed)) >> 32;
        lock(&self.shards[(hash as usize * self.shards.len()) >> 32], now)
    }

    /// Each worker frees what has expired in its share of the shards.
    pub(super) fn maintain(&self, worker: u8, now: Time, oldest_key_serial: u64) {
        let own = self.shards.chunks(SHARDS_PER_WORKER).nth(worker.into()).unwrap_or_default();
        for mut shard in own.iter().map(|shard| lock(shard, now)) {
            shard.replays.retain(|serial, _| *serial >= oldest_key_serial);
            shard.tombstones.forget_expired(now);
        }
    }
}

fn lock(shard: &Mutex<Shard>, now: Time) -> MutexGuard<'_, Shard> {
    let mut shard = shard.lock();
    shard.now = shard.now.max(now);
    shard
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Ending {
    Ended,
    /// A probe put its ID in the replay set before any first packet arrived.
    NeverOpened,
}

/// The `quiet` reported for a tunnel that never opened. It is longer than any client waits.
pub(super) const NEVER_OPENED: Duration = Duration::from_secs(u32::MAX as u64);

/// When recent tunnels ended.
#[derive(Serialize, Deserialize)]
pub(super) struct Tombstones {
    ended: HashMap<Handle, (Time, Ending)>,
    oldest_first: VecDeque<(Time, Handle)>,
    /// Any tunnel that is not listed ended before this.
    horizon: Time,
    capacity: usize,
}

impl Tombstones {
    fn new(now: Time, capacity: usize) -> Self {
        Self { ended: HashMap::default(), oldest_first: VecDeque::new(), horizon: now, capacity }
    }

    pub fn add(&mut self, handle: Handle, now: Time, ending: Ending) {
        if self.oldest_first.len() >= self.capacity {
            self.forget_oldest();
        }
        self.ended.insert(handle, (now, ending));
        self.oldest_first.push_back((now, handle));
    }

    fn forget_oldest(&mut self) {
        if let Some((ended, handle)) = self.oldest_first.pop_front() {
            self.ended.remove(&handle);
            self.horizon = ended;
        }
    }

    fn forget_expired(&mut self, now: Time) {
        while self.oldest_first.front().is_some_and(|(ended, _)| now - *ended > TOMBSTONE_LIFETIME)
        {
            self.forget_oldest();
        }
        if self.oldest_first.is_empty() {
            *self = Self::new(self.horizon, self.capacity);
        }
    }

    /// For a tunnel that is not open: how long it has certainly delivered nothing.
    pub fn quiet(&self, handle: &Handle, now: Time) -> Duration {
        match self.ended.get(handle) {
            Some((_, Ending::NeverOpened)) => NEVER_OPENED,
            Some((ended, Ending::Ended)) => now - *ended,
            None => now - self.horizon,
        }
    }
}
