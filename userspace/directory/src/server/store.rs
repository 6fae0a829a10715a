//! A directory's records, which last only while they are renewed.

use crate::Name;
use foldhash::HashMap;
use minimalt_proto::Time;
use std::sync::Arc;

pub const MAX_NAMES: usize = 1_000_000;
const MAX_HOSTS_OF_NAME: usize = 16;

/// A record, when it expires, and a note.
type Entry<T> = (Arc<[u8]>, Time, T);

pub struct Store<T> {
    /// Each name's, with the one that was last put at the end.
    records: HashMap<Name, Vec<Entry<T>>>,
    bytes: usize,
    max_bytes: usize,
}

impl<T> Store<T> {
    pub fn new(max_bytes: usize) -> Self {
        Self { records: HashMap::default(), bytes: 0, max_bytes }
    }

    fn cost(name: &Name, record: &[u8]) -> usize {
        record.len() + name.as_str().len() + size_of::<(Name, Vec<Entry<T>>, Entry<T>)>()
    }

    pub fn count(&self) -> usize {
        self.records.len()
    }

    /// The newest first.
    pub fn all(
        &self,
        name: &Name,
        now: Time,
    ) -> impl Iterator<Item = (&Arc<[u8]>, &T)> + Clone + use<'_, T> {
        let entries = self.records.get(name).map_or(&[][..], Vec::as_slice).iter().rev();
        entries.filter_map(move |(record, until, note)| (now < *until).then_some((record, note)))
    }

    pub fn get(&self, name: &Name, now: Time) -> Option<(&Arc<[u8]>, &T)> {
        self.all(name, now).next()
    }

    /// Takes the place of the name's record that it `replaces`, or with too many, of its oldest.
    /// False if the store is full. It never evicts a name, and a record that it holds can always be
    /// renewed with one that is no larger.
    pub fn put(&mut self, name: Name, entry: Entry<T>, replaces: impl Fn(&T) -> bool) -> bool {
        let held = self.records.get(&name).map_or(&[][..], Vec::as_slice);
        let old = held.iter().position(|(.., note)| replaces(note));
        let old = old.or((held.len() == MAX_HOSTS_OF_NAME).then_some(0));
        let freed = old.map_or(0, |index| Self::cost(&name, &held[index].0));
        let bytes = self.bytes - freed + Self::cost(&name, &entry.0);
        let fits = bytes <= self.max_bytes && (!held.is_empty() || self.records.len() < MAX_NAMES);
        if fits {
            let entries = self.records.entry(name).or_default();
            old.map(|index| entries.remove(index));
            entries.reserve_exact(1);
            entries.push(entry);
            self.bytes = bytes;
        }
        fits
    }

    /// Each name's oldest first, which is the order to put them back in.
    pub fn entries(&self) -> impl Iterator<Item = (&Name, &Entry<T>)> {
        self.records.iter().flat_map(|(name, all)| all.iter().map(move |entry| (name, entry)))
    }

    pub fn notes(&mut self) -> impl Iterator<Item = &mut T> {
        self.records.values_mut().flatten().map(|(.., note)| note)
    }

    /// Removes what has expired or is `unwanted`, and returns it.
    pub fn sweep(
        &mut self,
        now: Time,
        mut unwanted: impl FnMut(&T) -> bool,
    ) -> Vec<(Name, Arc<[u8]>)> {
        let mut gone = Vec::new();
        self.records.retain(|name, entries| {
            let removed =
                entries.extract_if(.., |(_, until, note)| now >= *until || unwanted(note));
            gone.extend(removed.map(|(record, ..)| (name.clone(), record)));
            !entries.is_empty()
        });
        self.bytes -= gone.iter().map(|(name, record)| Self::cost(name, record)).sum::<usize>();
        gone
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_store_refuses_new_names_renews_old_ones_and_empties_with_time() {
        let (mut store, later) = (Store::new(2500), Time::from_nanos(5));
        let put = |store: &mut Store<()>, name: &str| {
            store.put(name.parse().unwrap(), ([0; 1000].into(), later, ()), |()| true)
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
