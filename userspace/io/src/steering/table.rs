//! One worker's access to both gates' tunnel maps. The Rust gate's map decides who owns an ID, and
//! the kernel's map follows it in batches.

use super::{KernelTable, Steering};
use crate::gate::TunnelEntry;
use minimalt_proto::wire::header::GateKey;
use minimalt_proto::wire::prefix::Prefix;
use minimalt_proto::wire::token::{TokenKeys, TunnelIndex};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

const MAX_RELEASED: usize = 64;

pub struct TunnelTable {
    steering: Arc<Steering>,
    kernel: Option<Box<dyn KernelTable>>,
    worker: u8,
    has_unpublished: bool,
    /// Still in both gates, until [`Self::settle`].
    released: Vec<GateKey>,
}

impl Steering {
    pub fn table(self: &Arc<Self>, worker: u8) -> io::Result<TunnelTable> {
        let (steering, released) = (self.clone(), Vec::new());
        let kernel = self.kernel.as_ref().map(|gate| gate.table()).transpose()?;
        Ok(TunnelTable { steering, kernel, worker, has_unpublished: false, released })
    }
}

impl TunnelTable {
    /// False if the ID is in use or the map is full. The kernel learns of it at [`Self::publish`].
    pub fn claim(&mut self, key: GateKey, peer: SocketAddr) -> bool {
        let is_claimed = self.try_claim(key, peer);
        if is_claimed || self.released.is_empty() {
            return is_claimed;
        }
        // The ID itself, or the room for it, may be among those released.
        self.settle();
        self.try_claim(key, peer)
    }

    fn try_claim(&mut self, key: GateKey, peer: SocketAddr) -> bool {
        let Steering { gate, ids_taken, .. } = &*self.steering;
        // Room is reserved now, since a refusal by the kernel would come too late.
        let capacity = self.kernel.as_ref().map_or(u32::MAX, |kernel| kernel.capacity());
        let reserve = |count| (count < capacity).then(|| count + 1);
        if ids_taken.fetch_update(Relaxed, Relaxed, reserve).is_err() {
            return false;
        }
        let (entry, tunnels) = (TunnelEntry::new(peer, self.worker, false), gate.tunnels.pin());
        let Ok(entry) = tunnels.try_insert(key, entry) else {
            ids_taken.fetch_sub(1, Relaxed);
            return false;
        };
        if let Some(kernel) = &mut self.kernel {
            if !kernel.add(key) {
                tunnels.remove(&key);
                ids_taken.fetch_sub(1, Relaxed);
                return false;
            }
            kernel.set(key, entry.value);
            self.has_unpublished = true;
        }
        if TunnelIndex::owns(key) {
            gate.windows.pin().insert(key, Default::default());
        }
        true
    }

    /// Only for an ID that this table has claimed, or that moves here with its tunnel.
    pub fn update(&mut self, key: GateKey, peer: SocketAddr, throttled: bool) {
        self.replace(key, TunnelEntry::new(peer, self.worker, throttled));
    }

    pub fn update_prefix(&mut self, key: GateKey, peer: Prefix) {
        self.replace(key, TunnelEntry::for_prefix(peer, self.worker));
    }

    fn replace(&mut self, key: GateKey, entry: TunnelEntry) {
        if let Some(kernel) = &mut self.kernel {
            kernel.set(key, entry.value);
            self.has_unpublished = true;
        }
        self.steering.gate.tunnels.pin().insert(key, entry);
    }

    /// Tells the kernel's gate of claims and updates. An entry that it has no memory for is tried
    /// again the next time, and meanwhile that ID's packets are lost.
    pub fn publish(&mut self) {
        if self.has_unpublished {
            self.has_unpublished = self.kernel.as_mut().is_some_and(|kernel| !kernel.publish());
        }
    }

    /// Only for an ID that this table has claimed. It stays taken until [`Self::settle`], so that a
    /// late removal cannot undo another worker's claim.
    pub fn release(&mut self, key: GateKey) {
        if self.owner(key).is_some() && !self.released.contains(&key) {
            self.released.push(key);
        }
        if self.released.len() >= MAX_RELEASED {
            self.settle();
        }
    }

    /// Brings both gates up to date. Call it after each turn's packets have left.
    pub fn settle(&mut self) {
        if !self.released.is_empty() {
            self.kernel.iter_mut().for_each(|kernel| kernel.remove(&self.released));
            let Steering { gate, ids_taken, .. } = &*self.steering;
            let tunnels = gate.tunnels.pin();
            for key in self.released.drain(..) {
                if TunnelIndex::owns(key) {
                    gate.windows.pin().remove(&key);
                }
                tunnels.remove(&key);
                ids_taken.fetch_sub(1, Relaxed);
            }
        }
        self.publish();
    }

    /// `None` without one-time IDs.
    pub fn token_keys(&self) -> Option<TokenKeys> {
        let rules = self.steering.gate.rules.load();
        rules.settings.one_time_ids.then(|| rules.secrets.tokens)
    }

    pub fn new_tunnel_index(&self) -> TunnelIndex {
        TunnelIndex(self.steering.next_tunnel_index.fetch_add(1, Relaxed))
    }

    /// The worker that has claimed an ID.
    pub fn owner(&self, key: GateKey) -> Option<usize> {
        self.steering.gate.owner(key).map(usize::from)
    }
}

impl Drop for TunnelTable {
    fn drop(&mut self) {
        self.settle();
    }
}
