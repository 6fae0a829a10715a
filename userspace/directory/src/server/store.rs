//! A directory's records, which last only while they are renewed.

use crate::Name;
use foldhash::HashMap;
use minimalt_proto::Time;
use std::sync::Arc;

pub const MAX_NAMES: usize = 1_000_000;

pub struct Store<T> {
    records: HashMap<Name, (Arc<[u8]>, Time, T)>,
    bytes: usize,
    max_bytes: usize,
}

impl<T> Store<T> {
    pub fn new(max_bytes: usize) -> Self {
        Self { records: HashMap::default(), bytes: 0, max_bytes }
    }

    fn cost(name: &Name, record: &[u8]) -> usize {
        record.len() + name.as_str().len() + size_of::<(Name, Arc<[u8]>, Time, T)>()
    }

    pub fn count(&self) -> usize {
        self.records.len()
    }

    pub fn get(&self, name: &Name, now: Time) -> Option<(&Arc<[u8]>, &T)> {
        let (record, until, note) = self.records.get(name)?;
        (now < *until).then_some((record, note))
    }

    /// False if the store is full. It never evicts, and a name that it holds can always be renewed
    /// with a record that is no larger.
    pub fn put(&mut self, name: Name, record: Arc<[u8]>, until: Time, note: T) -> bool {
        let cost = |record: &[u8]| Self::cost(&name, record);
        let held = self.records.get(&name).map(|(held, ..)| cost(held));
        let bytes = self.bytes - held.unwrap_or(0) + cost(&record);
        let fits = bytes <= self.max_bytes && (held.is_some() || self.records.len() < MAX_NAMES);
        if fits {
            self.bytes = bytes;
            self.records.insert(name, (record, until, note));
        }
        fits
    }

    pub fn notes(&mut self) -> impl Iterator<Item = &mut T> {
        self.records.values_mut().map(|(.., note)| note)
    }

    /// Removes what has expired or is `unwanted`, and returns it.
    pub fn sweep(
        &mut self,
        now: Time,
        mut unwanted: impl FnMut(&T) -> bool,
    ) -> Vec<(Name, Arc<[u8]>)> {
        let gone = self.records.extract_if(|_, (_, until, note)| now >= *until || unwanted(note));
        let release = |(name, entry): (Name, (Arc<[u8]>, Time, T))| {
            self.bytes -= Self::cost(&name, &entry.0);
            (name, entry.0)
        };
        gone.map(release).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_store_refuses_new_names_renews_old_ones_and_empties_with_time() {
        let (mut store, later) = (Store::new(2500), Time::from_nanos(5));
        let put = |store: &mut Store<()>, name: &str| {
            store.put(name.parse().unwrap(), [0; 1000].into(), later, ())
        };
        assert_eq!(
            ["a", "b", "c", "a"].map(|name| put(&mut store, name)),
            [true, true, false, true]
        );
        assert!(store.get(&"a".parse().unwrap(), later).is_none());
        assert_eq!(store.sweep(later, |()| false).len(), 2);
        assert_eq!(store.bytes, 0);
    }
}
