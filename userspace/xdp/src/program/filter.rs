//! `mlt_filter`: a count of the IDs that hash to each cell. It is small enough to stay in a CPU's
//! cache, so most unknown IDs are dropped without a lookup in the much larger tunnel map.

use crate::mapping::Mapping;
use minimalt_io::bindings::{FILTER_CELL_BITS, FILTER_WORDS};
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::SeqCst;

const CELLS_PER_WORD: u64 = 16;
/// The word after these holds the hash's secret multiplier.
const WORDS: usize = FILTER_WORDS as usize;
/// A cell that has reached this has lost count, and lets everything through from then on.
const FULL: u64 = 15;

pub(super) struct Filter(Mapping);

impl Filter {
    /// `map` must be `mlt_filter`. All who map it share one multiplier.
    pub fn map(map: BorrowedFd) -> io::Result<Self> {
        let filter = Self(Mapping::of(map, 0, 8 * (WORDS + 1))?);
        let multiplier = u64::from_ne_bytes(minimalt_sodium::random()) | 1;
        let _ = filter.0.words()[WORDS].compare_exchange(0, multiplier, SeqCst, SeqCst);
        Ok(filter)
    }

    fn change(&self, key: u64, by: i64) {
        let cell = key.wrapping_mul(self.0.words()[WORDS].load(SeqCst)) >> (64 - FILTER_CELL_BITS);
        let shift = 4 * (cell % CELLS_PER_WORD);
        let _ =
            self.0.words()[(cell / CELLS_PER_WORD) as usize].fetch_update(SeqCst, SeqCst, |word| {
                (word >> shift & FULL != FULL).then(|| word.wrapping_add_signed(by << shift))
            });
    }

    pub fn add(&self, key: u64) {
        self.change(key, 1);
    }

    /// Only for a key that was added.
    pub fn remove(&self, key: u64) {
        self.change(key, -1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_that_is_held_passes_whatever_came_and_went() {
        let filter = crate::Program::load(1, 0).unwrap().filter().unwrap();
        let counts =
            || filter.0.words()[..WORDS].iter().map(|word| word.load(SeqCst)).collect::<Vec<_>>();
        (0..1000).for_each(|key| filter.add(key));
        let held = counts();
        (1000..500_000).for_each(|key| filter.add(key));
        (1000..500_000).for_each(|key| filter.remove(key));
        assert!(counts().iter().zip(&held).all(|(now, then)| now >= then));

        (0..20).for_each(|_| filter.add(0));
        (0..20).for_each(|_| filter.remove(0));
        assert_eq!(counts()[0] & FULL, FULL, "a cell that overflowed must never read as empty");
    }
}
