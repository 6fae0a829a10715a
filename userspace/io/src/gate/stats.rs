//! The counters of both gates.

use crate::bindings::mlt_stats;
use std::mem::offset_of;

const COUNTERS: usize = size_of::<mlt_stats>() / 8;

macro_rules! gate_counters {
    ($($variant:ident $field:ident,)*) => {
        /// The fields of `struct mlt_stats`. `docs/defence.md` explains each.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Counter { $($variant = offset_of!(mlt_stats, $field) as isize / 8,)* }

        impl Counter {
            pub const ALL: [Self; COUNTERS] = [$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => stringify!($field),)* }
            }
        }
    };
}

gate_counters! {
    Passed passed,
    PassedMerged passed_merged,
    Steered steered,
    SteeredStray steered_stray,
    AdmittedFirst admitted_first,
    PuzzlesPosed puzzles_posed,
    PuzzlesSolved puzzles_solved,
    DroppedMalformed dropped_malformed,
    DroppedUnknown dropped_unknown,
    DroppedKnock dropped_knock,
    DroppedBlocked dropped_blocked,
    DroppedStray dropped_stray,
    DroppedBudget dropped_budget,
    DroppedTokenForged dropped_token_forged,
    DroppedTokenSpent dropped_token_spent,
    SolutionsRefused solutions_refused,
    AdmittedFollower admitted_follower,
    PassedNoSocket passed_no_socket,
    DroppedPuzzleBudget dropped_puzzle_budget,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct GateStats(pub [u64; COUNTERS]);

impl std::ops::Index<Counter> for GateStats {
    type Output = u64;

    fn index(&self, counter: Counter) -> &u64 {
        &self.0[counter as usize]
    }
}

impl std::iter::Sum for GateStats {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, one| Self(std::array::from_fn(|i| sum.0[i] + one.0[i])))
    }
}

impl GateStats {
    pub fn since(&self, earlier: &Self) -> Self {
        Self(std::array::from_fn(|i| self.0[i].saturating_sub(earlier.0[i])))
    }
}
