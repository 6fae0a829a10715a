//! Gives memory back to the system after a burst. The allocator keeps it until it is asked.

use minimalt_proto::Time;
use std::time::Duration;

/// Less is not worth a walk through the heap.
const MIN_BURST: u64 = 16 << 20;
/// The workers free their spare buffers within this.
const SETTLING: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Heap {
    peak: u64,
    trim_at: Option<Time>,
}

impl Heap {
    /// `in_use` is about what tunnels and connections hold.
    pub fn watch(&mut self, now: Time, in_use: u64) {
        self.peak = self.peak.max(in_use);
        if self.peak < MIN_BURST || in_use > self.peak / 2 {
            self.trim_at = None;
        } else if now >= *self.trim_at.get_or_insert(now + SETTLING) {
            *self = Self { peak: in_use, trim_at: None };
            tokio::task::spawn_blocking(minimalt_io::trim_heap);
        }
    }
}
