//! `mlt_solutions`: how often each live solution has been used. Both gates spend from this one
//! table, as `spend` in `bpf/puzzle.h` does.

use crate::mapping::Mapping;
use minimalt_proto::wire::puzzle::Solution;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::SeqCst;

pub const LIFETIME_MS: u32 = 4000;
/// A solution admits a whole first flight. It is also the mask of a way's count.
pub const PACKETS: u64 = 31;
/// Only this many of them may cost a key agreement.
pub const AGREEMENTS: u64 = 3;

const BUCKETS: usize = 32_768;
const WAYS: usize = 8;
const LEN: usize = 8 * BUCKETS * WAYS;

pub(crate) struct Solutions(Mapping);

impl Solutions {
    /// `None` where there is no XDP gate to share with.
    pub fn new(map: Option<BorrowedFd>) -> io::Result<Self> {
        map.map_or_else(|| Mapping::zeroed(LEN), |map| Mapping::of(map, 0, LEN)).map(Self)
    }

    /// Counts `more` uses of a verified solution, and returns the count. That is `None` if it was
    /// spent, or another CPU changed the way meanwhile.
    pub fn spend(&self, solution: &Solution, now_ms: u32, more: u64) -> Option<u64> {
        let high = (u128::from_le_bytes(solution.secret) >> 64) as u64;
        let bucket = &self.0.words()[high as usize % BUCKETS * WAYS..][..WAYS];
        let unused = u64::from(solution.time) << 32 | high >> 32 & !PACKETS;
        let held: [u64; WAYS] = std::array::from_fn(|way| bucket[way].load(SeqCst));
        // A live entry is never evicted, or it could be used anew.
        let is_vacant = |held: &u64| {
            let age = now_ms.wrapping_sub((held >> 32) as u32).cast_signed().unsigned_abs();
            *held == 0 || age > LIFETIME_MS
        };
        let (way, uses) = match held.iter().position(|held| held & !PACKETS == unused) {
            Some(way) => (way, held[way] & PACKETS),
            None => (held.iter().position(is_vacant)?, 0),
        };
        let count = (uses + more).min(PACKETS);
        let swap = || bucket[way].compare_exchange(held[way], unused + count, SeqCst, SeqCst);
        (uses < PACKETS && swap().is_ok()).then_some(count)
    }
}
