//! The packets that wait to be written to TCP connections.

use foldhash::HashMap;
use minimalt_proto::Path;
use parking_lot::{Mutex, RwLock};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use tokio::sync::Notify;

/// A tunnel takes the loss of what does not fit for congestion, which it is.
const MAX_WAITING_BYTES: usize = 256 * 1024;
const MAX_DIALLED: usize = 4096;
const FLUSH_CHECK: Duration = Duration::from_millis(2);
const FLUSH_CHECKS: u32 = 50;

#[derive(Default)]
pub(in crate::engine) struct Outbox {
    bytes: Mutex<Vec<u8>>,
    ready: Notify,
    packets: AtomicU64,
    is_connected: AtomicBool,
}

impl Outbox {
    /// How many it has been given.
    pub fn packets(&self) -> u64 {
        self.packets.load(Relaxed)
    }

    pub async fn take(&self) -> Vec<u8> {
        self.is_connected.store(true, Relaxed);
        self.ready.notified().await;
        std::mem::take(&mut self.bytes.lock())
    }
}

#[derive(Default)]
pub struct Streams(RwLock<HashMap<Path, Arc<Outbox>>>);

impl Streams {
    /// For a connection that was accepted. It takes the place of any with the same path.
    pub(super) fn open(&self, path: Path) -> Arc<Outbox> {
        let outbox = Arc::<Outbox>::default();
        self.0.write().insert(path, outbox.clone());
        outbox
    }

    /// If this returns an outbox, the caller must make its connection.
    pub(in crate::engine) fn open_if_absent(&self, path: Path) -> Option<Arc<Outbox>> {
        if self.0.read().contains_key(&path) {
            return None;
        }
        let mut all = self.0.write();
        let is_new =
            !all.contains_key(&path) && all.len() < MAX_DIALLED + super::listener::MAX_ACCEPTED;
        is_new.then(|| all.entry(path).or_default().clone())
    }

    pub(super) fn close(&self, path: Path, outbox: &Arc<Outbox>) {
        let mut all = self.0.write();
        if all.get(&path).is_some_and(|held| Arc::ptr_eq(held, outbox)) {
            all.remove(&path);
        }
    }

    /// False if it is dropped.
    pub(in crate::engine) fn send(&self, path: Path, packet: &[u8]) -> bool {
        let all = self.0.read();
        let Some(outbox) = all.get(&path) else { return false };
        let mut bytes = outbox.bytes.lock();
        if bytes.len() >= MAX_WAITING_BYTES {
            return false;
        }
        if bytes.is_empty() {
            outbox.ready.notify_one();
        }
        bytes.extend_from_slice(&(packet.len() as u16).to_be_bytes());
        bytes.extend_from_slice(packet);
        outbox.packets.fetch_add(1, Relaxed);
        true
    }

    pub(in crate::engine) async fn flush(&self) {
        let is_waiting =
            |it: &Arc<Outbox>| it.is_connected.load(Relaxed) && !it.bytes.lock().is_empty();
        for _ in 0..FLUSH_CHECKS {
            if !self.0.read().values().any(is_waiting) {
                return;
            }
            tokio::time::sleep(FLUSH_CHECK).await;
        }
    }
}
