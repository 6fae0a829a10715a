//! Gives memory back to the system after a burst. The allocator keeps it until it is asked.

use minimalt_proto::Time;
use minimalt_runtime::engine::Report;
use std::time::Duration;

/// About what an idle tunnel takes.
const TUNNEL_BYTES: u64 = 2048;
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
    pub fn watch(&mut self, now: Time, reports: &[Report]) {
        let held = |report: &Report| {
            report.reserved_bytes + report.pooled_bytes + report.tunnel_count as u64 * TUNNEL_BYTES
        };
        let in_use: u64 = reports.iter().map(held).sum();
        self.peak = self.peak.max(in_use);
        if self.peak < MIN_BURST || in_use > self.peak / 2 {
            self.trim_at = None;
        } else if now >= *self.trim_at.get_or_insert(now + SETTLING) {
            *self = Self { peak: in_use, trim_at: None };
            tokio::task::spawn_blocking(minimalt_io::trim_heap);
        }
    }
}
