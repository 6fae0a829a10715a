//! Which workers should be given no more tunnels. A tunnel lives on the worker that reads its
//! packets, but a NIC may hash every client to one queue.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A bit for each worker.
#[derive(Default)]
pub struct Crowding(AtomicU64);

impl Crowding {
    pub fn is_crowded(&self, worker: u8) -> bool {
        self.0.load(Relaxed) >> worker & 1 != 0
    }

    /// Only for that worker to call.
    pub fn set(&self, worker: u8, is_crowded: bool) {
        if self.is_crowded(worker) != is_crowded {
            self.0.fetch_xor(1 << worker, Relaxed);
        }
    }

    /// The worker for a new tunnel. `hashed` is the one that its ID names.
    pub(crate) fn place(&self, reader: Option<u8>, hashed: u8, workers: u8) -> u8 {
        let in_turn = (hashed..workers).chain(0..hashed);
        reader.into_iter().chain(in_turn).find(|worker| !self.is_crowded(*worker)).unwrap_or(hashed)
    }
}
