use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::ops::Range;

/// A set of numbers, as sorted ranges that neither touch nor overlap.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct RangeSet(VecDeque<Range<u64>>);

impl RangeSet {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn first(&self) -> Option<Range<u64>> {
        self.0.front().cloned()
    }

    pub fn last(&self) -> Option<Range<u64>> {
        self.0.back().cloned()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Range<u64>> + Clone {
        self.0.iter().cloned()
    }

    pub fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let from = self.0.partition_point(|held| held.end <= range.start);
        self.0.range(from..).take_while(move |held| held.start < range.end).cloned()
    }

    pub fn contains(&self, number: u64) -> bool {
        self.overlapping(number..number + 1).next().is_some()
    }

    pub fn insert(&mut self, mut range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        if let Some(last) = self.0.back_mut().filter(|last| last.end == range.start) {
            last.end = range.end;
            return;
        }
        let from = self.0.partition_point(|held| held.end < range.start);
        let to = self.0.partition_point(|held| held.start <= range.end);
        for held in self.0.drain(from..to) {
            range = range.start.min(held.start)..range.end.max(held.end);
        }
        // Most sets never hold a second range.
        if self.0.capacity() == 0 {
            self.0.reserve_exact(1);
        }
        self.0.insert(from, range);
    }

    pub fn remove(&mut self, range: Range<u64>) {
        let from = self.0.partition_point(|held| held.end <= range.start);
        let to = self.0.partition_point(|held| held.start < range.end);
        if range.is_empty() || from >= to {
            return;
        }
        let kept = [range.end..self.0[to - 1].end, self.0[from].start..range.start];
        self.0.drain(from..to);
        for part in kept.into_iter().filter(|part| !part.is_empty()) {
            self.0.insert(from, part);
        }
    }

    /// Removes the ranges that extend `0..end` without a gap, and returns the new end.
    pub fn absorb_prefix(&mut self, mut end: u64) -> u64 {
        while let Some(next) = self.0.pop_front_if(|next| next.start <= end) {
            end = end.max(next.end);
        }
        end
    }
}

/// Numbers that have been seen. Past `MAX_RANGES`, all up to the lowest range count as seen.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct ReplayFilter<const MAX_RANGES: usize> {
    ranges: RangeSet,
    floor: u64,
}

impl<const MAX_RANGES: usize> ReplayFilter<MAX_RANGES> {
    pub fn ranges(&self) -> &RangeSet {
        &self.ranges
    }

    pub fn contains(&self, number: u64) -> bool {
        number < self.floor || self.ranges.contains(number)
    }

    pub fn insert(&mut self, number: u64) {
        self.ranges.insert(number..number + 1);
        if self.ranges.len() > MAX_RANGES {
            self.floor = self.floor.max(self.ranges.0.pop_front().map_or(0, |lowest| lowest.end));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::collections::BTreeSet;

    proptest! {
        #[test]
        fn behaves_as_a_plain_set(steps: Vec<(bool, u8, u8)>) {
            let (mut ranges, mut plain) = (RangeSet::default(), BTreeSet::new());
            for (insert, start, len) in steps {
                let range = u64::from(start)..u64::from(start) + u64::from(len % 20);
                if insert {
                    plain.extend(range.clone());
                    ranges.insert(range);
                } else {
                    plain.retain(|number| !range.contains(number));
                    ranges.remove(range);
                }
                prop_assert!(ranges.iter().flatten().eq(plain.iter().copied()));
                prop_assert!(ranges.iter().zip(ranges.iter().skip(1)).all(|(a, b)| a.end < b.start));
            }
        }
    }
}
