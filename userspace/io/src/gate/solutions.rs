//! `mlt_solutions`: how often each live solution has been used. Both gates count in this one
//! table, as `spend` in `bpf/puzzle.h` does.

use crate::bindings::{
    SOLUTION_BUCKETS, SOLUTION_LIFETIME_MS, SOLUTION_PACKETS as PACKETS, SOLUTION_WAYS,
};
use minimalt_proto::wire::puzzle::Solution;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

const BUCKETS: usize = SOLUTION_BUCKETS as usize;
const WAYS: usize = SOLUTION_WAYS as usize;

/// The words of `mlt_solutions`.
pub type SolutionMemory = Box<dyn AsRef<[AtomicU64]> + Send + Sync>;

pub(super) struct Solutions(SolutionMemory);

impl Solutions {
    /// `shared` is the kernel gate's table, if there is one.
    pub fn new(shared: Option<SolutionMemory>) -> Self {
        Self(shared.unwrap_or_else(|| Box::new(bytemuck::zeroed_slice_box(BUCKETS * WAYS))))
    }

    /// Counts `more` uses of a verified solution, and returns the count. That is `None` if it was
    /// used up, or another CPU changed the way meanwhile.
    pub fn spend(&self, solution: &Solution, now_ms: u32, more: u64) -> Option<u64> {
        let high = (u128::from_le_bytes(solution.secret) >> 64) as u64;
        let bucket = &(*self.0).as_ref()[high as usize % BUCKETS * WAYS..][..WAYS];
        let unused = u64::from(solution.time) << 32 | high >> 32 & !PACKETS;
        let held: [u64; WAYS] = std::array::from_fn(|way| bucket[way].load(SeqCst));
        // A live entry is never evicted, since its solution could then be used again.
        let is_free = |held: &u64| {
            let age = now_ms.wrapping_sub((held >> 32) as u32).cast_signed().unsigned_abs();
            *held == 0 || age > SOLUTION_LIFETIME_MS
        };
        let (way, uses) = match held.iter().position(|held| held & !PACKETS == unused) {
            Some(way) => (way, held[way] & PACKETS),
            None => (held.iter().position(is_free)?, 0),
        };
        let count = (uses + more).min(PACKETS);
        let swap = || bucket[way].compare_exchange(held[way], unused + count, SeqCst, SeqCst);
        (uses < PACKETS && swap().is_ok()).then_some(count)
    }
}
