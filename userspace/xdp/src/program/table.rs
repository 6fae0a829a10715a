//! One worker's handle on the kernel's tunnel map, which it changes in batches.

use super::filter::Filter;
use crate::syscalls::TunnelMap;
use aya::maps::{HashMap, MapData};
use minimalt_io::KernelTable;
use minimalt_io::bindings::mlt_tunnel;
use minimalt_proto::wire::header::GateKey;
use minimalt_proto::wire::token::{TunnelIndex, WINDOW_WORDS};

const MAX_BATCH: usize = 64;

pub(super) struct Table {
    pub tunnels: TunnelMap,
    pub capacity: u32,
    pub windows: HashMap<MapData, u64, [u64; WINDOW_WORDS]>,
    pub filter: Filter,
    /// Entries that are not yet published, the oldest first.
    pub keys: Vec<u64>,
    pub values: Vec<mlt_tunnel>,
}

impl Table {
    fn cancel(&mut self, key: GateKey) {
        if let Some(index) = self.keys.iter().position(|waiting| *waiting == key.0) {
            self.keys.remove(index);
            self.values.remove(index);
        }
    }
}

impl KernelTable for Table {
    fn capacity(&self) -> u32 {
        self.capacity
    }

    fn add(&mut self, key: GateKey) -> bool {
        if TunnelIndex::owns(key) && self.windows.insert(key.0, [0; WINDOW_WORDS], 0).is_err() {
            return false;
        }
        self.filter.add(key.0);
        true
    }

    fn set(&mut self, key: GateKey, entry: mlt_tunnel) {
        self.cancel(key);
        self.keys.push(key.0);
        self.values.push(entry);
        if self.keys.len() >= MAX_BATCH {
            self.publish();
        }
    }

    fn publish(&mut self) -> bool {
        let mut refused = 0;
        while refused < self.keys.len() {
            let (keys, values) = (&self.keys[refused..], &self.values[refused..]);
            let done = self.tunnels.change(keys, Some(values));
            self.keys.drain(refused..refused + done);
            self.values.drain(refused..refused + done);
            refused += 1;
        }
        self.keys.is_empty()
    }

    fn remove(&mut self, keys: &[GateKey]) {
        for keys in keys.chunks(MAX_BATCH) {
            let mut raw = [0; MAX_BATCH];
            for (raw, key) in raw.iter_mut().zip(keys) {
                *raw = key.0;
                self.cancel(*key);
                self.filter.remove(key.0);
                if TunnelIndex::owns(*key) {
                    let _ = self.windows.remove(raw);
                }
            }
            // A batch stops at a key that is missing, such as one that was never published.
            let mut rest = &raw[..keys.len()];
            while !rest.is_empty() {
                let done = self.tunnels.change(rest, None);
                rest = rest.get(done + 1..).unwrap_or_default();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Program;
    use minimalt_io::KernelGate;

    #[test]
    fn entry_that_the_kernel_refuses_holds_up_no_other_and_is_tried_again() {
        // A full map refuses an entry, as one without memory would.
        let program = Program::load(1, 0).unwrap();
        let (mut table, entry) = (program.table().unwrap(), bytemuck::Zeroable::zeroed());
        for key in [1, 2, 3].map(GateKey) {
            assert!(table.add(key));
            table.set(key, entry);
        }
        assert!(!table.publish());
        table.set(GateKey(1), mlt_tunnel { throttled: 1, ..entry });
        assert!(!table.publish());
        let tunnels = aya::maps::Map::HashMap(program.reopen("mlt_tunnels").unwrap());
        let tunnels =
            HashMap::<_, u64, super::super::Plain<mlt_tunnel>>::try_from(tunnels).unwrap();
        assert_eq!(tunnels.get(&1, 0).unwrap().0.throttled, 1);

        // The kernel lacks the first, which must not stop the removal of the second.
        table.remove(&[GateKey(3), GateKey(1)]);
        assert!(table.publish() && tunnels.get(&2, 0).is_ok());
    }
}
