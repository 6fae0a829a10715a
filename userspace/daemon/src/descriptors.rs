//! Who holds the process's descriptors. All workers draw on one limit, so a newcomer on one worker
//! may have to take the place of a connection on another.

use minimalt_proto::{ConnectionKey, Holder, Holdings, Time};
use slotmap::SecondaryMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A connection, and the worker that has it.
pub type Holding = (usize, ConnectionKey);

/// What a worker gives up for a newcomer.
#[derive(Clone, Copy)]
pub enum Victim {
    Connection(ConnectionKey),
    UnfinishedLine,
}

pub struct Descriptors {
    /// One for each worker, so that they contend only during a census.
    holders: Vec<Mutex<SecondaryMap<ConnectionKey, Holder>>>,
    /// Some uid has more unfinished lines than a slow caller would.
    has_spare_lines: AtomicBool,
    /// Keep the numbers that victims on other workers have freed, so that a hog cannot take them back.
    placeholders: Mutex<Vec<mio::Registry>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Descriptors {
    pub fn new(workers: usize) -> Self {
        Self {
            holders: (0..workers).map(|_| Mutex::default()).collect(),
            has_spare_lines: false.into(),
            placeholders: Mutex::default(),
        }
    }

    pub fn add(&self, (worker, connection): Holding, claimant: Holder) {
        lock(&self.holders[worker]).insert(connection, claimant);
    }

    /// False if it had ended, or had been chosen as a victim.
    pub fn remove(&self, (worker, connection): Holding) -> bool {
        lock(&self.holders[worker]).remove(connection).is_some()
    }

    pub fn count(&self, worker: usize) -> usize {
        lock(&self.holders[worker]).len()
    }

    pub fn census(&self, now: Time, workers: std::ops::Range<usize>) -> Holdings<Holding> {
        let of_worker = |worker: usize| -> Vec<_> {
            lock(&self.holders[worker]).iter().map(|(key, by)| (*by, (worker, key))).collect()
        };
        Holdings::snapshot(now, workers.flat_map(of_worker))
    }

    pub fn has_spare_lines(&self) -> bool {
        self.has_spare_lines.load(Ordering::Relaxed)
    }

    pub fn set_has_spare_lines(&self, value: bool) {
        self.has_spare_lines.store(value, Ordering::Relaxed);
    }

    pub fn placeholders(&self) -> MutexGuard<'_, Vec<mio::Registry>> {
        lock(&self.placeholders)
    }
}
