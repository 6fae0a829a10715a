//! One worker's access to both gates' tunnel maps. The Rust gate's map decides who has an ID; the
//! kernel's follows it in batches.

use crate::Steering;
use crate::batch::TunnelMap;
use crate::filter::Filter;
use crate::maps::TunnelValue;
use crate::program::WindowMap;
use minimalt_proto::wire::header::GateKey;
use minimalt_proto::wire::token::{TokenKeys, TunnelIndex, WINDOW_WORDS};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

const MAX_BATCH: usize = 64;

/// Handles of its own for each worker, so that they need no lock.
pub(crate) struct KernelMaps {
    pub tunnels: TunnelMap,
    pub capacity: u32,
    pub windows: WindowMap,
    pub filter: Filter,
}

pub struct TunnelTable {
    steering: Arc<Steering>,
    kernel: Option<KernelMaps>,
    worker: u8,
    /// What the kernel has yet to be told, the oldest first.
    set_keys: Vec<u64>,
    set_values: Vec<TunnelValue>,
    released: Vec<u64>,
}

impl TunnelTable {
    pub(crate) fn new(steering: Arc<Steering>, kernel: Option<KernelMaps>, worker: u8) -> Self {
        Self {
            steering,
            kernel,
            worker,
            set_keys: Vec::new(),
            set_values: Vec::new(),
            released: Vec::new(),
        }
    }

    /// False if the ID is in use or the map is full. The XDP gate learns of it by [`Self::publish`].
    pub fn claim(&mut self, key: GateKey, peer: SocketAddr) -> bool {
        let claimed = self.claim_route(key, peer) || {
            // The ID itself, or the room for it, may be among those released.
            !self.released.is_empty() && {
                self.settle();
                self.claim_route(key, peer)
            }
        };
        if claimed && TunnelIndex::owns(key) && !self.open_window(key) {
            self.release(key);
            return false;
        }
        claimed
    }

    fn open_window(&mut self, key: GateKey) -> bool {
        self.steering.gate().windows.pin().insert(key, Default::default());
        self.kernel
            .as_mut()
            .is_none_or(|maps| maps.windows.insert(key.0, [0; WINDOW_WORDS], 0).is_ok())
    }

    fn claim_route(&mut self, key: GateKey, peer: SocketAddr) -> bool {
        // Room is reserved now, since a refusal by the kernel would come too late.
        let (taken, capacity) =
            (&self.steering.ids_taken, self.kernel.as_ref().map_or(u32::MAX, |maps| maps.capacity));
        if taken
            .fetch_update(Relaxed, Relaxed, |count| (count < capacity).then(|| count + 1))
            .is_err()
        {
            return false;
        }
        let value = TunnelValue::new(peer, self.worker, false);
        if self.steering.gate().tunnels.pin().try_insert(key, value.into()).is_err() {
            taken.fetch_sub(1, Relaxed);
            return false;
        }
        self.kernel.iter().for_each(|maps| maps.filter.add(key.0));
        self.set(key, value);
        true
    }

    /// Only for an ID that this table has claimed, or that moves here with its tunnel.
    pub fn update(&mut self, key: GateKey, peer: SocketAddr, throttled: bool) {
        let value = TunnelValue::new(peer, self.worker, throttled);
        self.steering.gate().tunnels.pin().insert(key, value.into());
        self.unset(key);
        self.set(key, value);
    }

    fn set(&mut self, key: GateKey, value: TunnelValue) {
        self.set_keys.push(key.0);
        self.set_values.push(value);
        if self.set_keys.len() >= MAX_BATCH {
            self.publish();
        }
    }

    fn unset(&mut self, key: GateKey) {
        if let Some(index) = self.set_keys.iter().position(|waiting| *waiting == key.0) {
            self.set_keys.remove(index);
            self.set_values.remove(index);
        }
    }

    /// Tells the XDP gate of claims and updates. What the kernel has no memory for is tried again
    /// the next time, and meanwhile that ID's packets are lost.
    pub fn publish(&mut self) {
        let mut refused = 0;
        while refused < self.set_keys.len() {
            let (keys, values) = (&self.set_keys[refused..], &self.set_values[refused..]);
            let done =
                self.kernel.as_ref().map_or(keys.len(), |maps| maps.tunnels.set(keys, values));
            self.set_keys.drain(refused..refused + done);
            self.set_values.drain(refused..refused + done);
            refused += 1;
        }
    }

    /// Only for an ID that this table has claimed. It stays taken until [`Self::settle`], so that a
    /// late removal cannot undo another worker's claim.
    pub fn release(&mut self, key: GateKey) {
        if TunnelIndex::owns(key) {
            if let Some(maps) = &mut self.kernel {
                let _ = maps.windows.remove(&{ key.0 });
            }
            self.steering.gate().windows.pin().remove(&key);
        }
        self.unset(key);
        self.released.push(key.0);
        if self.released.len() >= MAX_BATCH {
            self.settle();
        }
    }

    /// Brings both gates up to date.
    pub fn settle(&mut self) {
        self.publish();
        if self.released.is_empty() {
            return;
        }
        self.kernel.iter().for_each(|maps| maps.tunnels.remove(&self.released));
        let tunnels = self.steering.gate().tunnels.pin();
        for key in self.released.drain(..).filter(|key| tunnels.remove(&GateKey(*key)).is_some()) {
            self.kernel.iter().for_each(|maps| maps.filter.remove(key));
            self.steering.ids_taken.fetch_sub(1, Relaxed);
        }
    }

    /// `None` without one-time IDs.
    pub fn token_keys(&self) -> Option<TokenKeys> {
        let rules = self.steering.gate().rules.load();
        rules.settings.one_time_ids.then(|| rules.secrets.tokens)
    }

    pub fn new_tunnel_index(&self) -> TunnelIndex {
        TunnelIndex(self.steering.next_slot.fetch_add(1, Relaxed))
    }

    /// The worker that has claimed an ID.
    pub fn owner(&self, key: GateKey) -> Option<usize> {
        self.steering.gate().tunnels.pin().get(&key).map(|route| route.value.worker.into())
    }
}

impl Drop for TunnelTable {
    fn drop(&mut self) {
        self.settle();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Program, Secrets, Settings};
    use minimalt_proto::wire::header::KnockKey;

    #[test]
    fn entry_that_the_kernel_refuses_holds_up_no_other_and_is_tried_again() {
        let (program, secrets) = (Program::load(1, 0).unwrap(), Secrets::random(KnockKey([0; 16])));
        let steering = Arc::new(Steering::new(Settings::new(false, 1, 1), secrets, None).unwrap());
        // The kernel's map has less room than this, so it refuses as it would without memory.
        let maps = KernelMaps { capacity: 9, ..program.worker_maps().unwrap() };
        let (mut table, peer) =
            (TunnelTable::new(steering, Some(maps), 0), ([10, 0, 0, 1], 9).into());
        assert!(table.claim(GateKey(1), peer) && table.claim(GateKey(2), peer));
        table.publish();
        table.update(GateKey(1), peer, true);
        table.publish();
        assert_eq!(table.set_keys, [2]);

        table.release(GateKey(1));
        (0..2).for_each(|_| table.settle());
        assert!(table.set_keys.is_empty());
    }
}
