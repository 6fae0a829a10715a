use super::buffer::Buffer;
use crate::limits::{INITIAL_WINDOW, MAX_WINDOW};
use crate::memory::{Account, Memory};
use crate::ranges::RangeSet;
use serde::{Deserialize, Serialize};

/// The part of a stream that one frame carries.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Segment {
    pub offset: u64,
    pub len: u16,
    pub end: bool,
}

/// The state of the end of the stream, its FIN.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
enum End {
    #[default]
    Open,
    /// It waits for queued datagrams to be sent first.
    Held,
    Due,
    Sent,
    Acknowledged,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct SendStream {
    buffer: Buffer,
    capacity: u64,
    /// All before this is acknowledged and released.
    acknowledged: u64,
    acknowledged_ahead: RangeSet,
    lost: RangeSet,
    sent: u64,
    written: u64,
    peer_limit: u64,
    /// The newest epoch of the peer's limit, and the last whose limit was accepted.
    epoch: u64,
    pub accepted_epoch: u64,
    end: End,
}

impl SendStream {
    pub fn new() -> Self {
        Self { capacity: INITIAL_WINDOW, peer_limit: INITIAL_WINDOW, ..Self::default() }
    }

    pub fn space(&self) -> usize {
        self.capacity.saturating_sub(self.written - self.buffer.base()) as usize
    }

    pub fn unacknowledged(&self) -> u64 {
        self.written - self.acknowledged
    }

    /// Enough to be worth waking a writer for.
    pub fn has_much_space(&self) -> bool {
        self.space() as u64 >= self.capacity / 4
    }

    pub fn growth(&self) -> u64 {
        self.capacity - INITIAL_WINDOW
    }

    /// Doubles the buffer if its size is what limits the transfer.
    pub fn grow(&mut self, congestion_window: u64, account: &mut Account) {
        // Room is freed a whole chunk at a time, so the buffer must be larger than what it has to keep.
        let useful =
            (2 * congestion_window).min(self.peer_limit - self.acknowledged) + INITIAL_WINDOW;
        let half_full = (self.space() as u64) < self.capacity / 2;
        if half_full && self.capacity < useful.min(MAX_WINDOW) && account.grow(self.capacity) {
            self.capacity *= 2;
        }
    }

    pub fn write(&mut self, memory: &mut Memory, bytes: &[u8]) {
        self.buffer.write(memory, self.written, bytes);
        self.written += bytes.len() as u64;
    }

    /// Replaces the first bytes, before any is sent.
    pub fn rewrite_start(&mut self, memory: &mut Memory, bytes: &[u8]) {
        self.buffer.write(memory, 0, bytes);
    }

    pub fn finish(&mut self, held: bool) {
        if self.end == End::Open {
            self.end = if held { End::Held } else { End::Due };
        }
    }

    /// Makes the end wait for datagrams that are to be sent again.
    pub fn hold_end(&mut self) {
        if self.end == End::Due {
            self.end = End::Held;
        }
    }

    pub fn release_end(&mut self) {
        if self.end == End::Held {
            self.end = End::Due;
        }
    }

    pub fn has_started(&self) -> bool {
        self.sent > 0
    }

    pub fn is_open(&self) -> bool {
        self.end == End::Open
    }

    /// The peer has all that was written so far.
    pub fn is_flushed(&self) -> bool {
        self.acknowledged == self.written && matches!(self.end, End::Open | End::Acknowledged)
    }

    pub fn is_complete(&self) -> bool {
        !self.is_open() && self.is_flushed()
    }

    pub fn nothing_acknowledged(&self) -> bool {
        self.acknowledged == 0 && self.acknowledged_ahead.is_empty()
    }

    /// Starts over for another tunnel. Nothing may have been acknowledged.
    pub fn rewind(&mut self) {
        (self.sent, self.peer_limit, self.lost) = (0, INITIAL_WINDOW, RangeSet::default());
        (self.epoch, self.accepted_epoch) = (0, 0);
        if !matches!(self.end, End::Open | End::Held) {
            self.end = End::Due;
        }
    }

    /// True if this accepts a new epoch, whose limit may be lower. The peer must then be told.
    pub fn set_limit(&mut self, limit: u64, epoch: u64) -> bool {
        let accepts = epoch > self.epoch && limit >= self.sent;
        if accepts {
            (self.peer_limit, self.accepted_epoch) = (limit, epoch);
        } else if epoch >= self.epoch {
            self.peer_limit = self.peer_limit.max(limit);
        }
        self.epoch = self.epoch.max(epoch);
        accepts
    }

    /// Gives back what the buffer has grown by, if it is empty.
    pub fn shrink(&mut self, account: &mut Account) {
        if self.unacknowledged() == 0 {
            account.shrink(self.growth());
            self.capacity = INITIAL_WINDOW;
        }
    }

    /// Where the next segment would start, if there is one to send.
    pub fn next_offset(&self) -> Option<u64> {
        let fresh = self.sent < self.written.min(self.peer_limit)
            || (self.end == End::Due && self.sent == self.written);
        self.lost.first().map(|lost| lost.start).or(fresh.then_some(self.sent))
    }

    /// Lost bytes go first, split anew, since the packet size may have fallen.
    pub fn take_segment(&mut self, room: usize) -> Segment {
        let ready = self.lost.first().unwrap_or(self.sent..self.written.min(self.peer_limit));
        let stop = ready.end.min(ready.start + room as u64);
        self.lost.remove(ready.start..stop);
        self.sent = self.sent.max(stop);
        let end = self.end == End::Due && stop == self.written;
        if end {
            self.end = End::Sent;
        }
        Segment { offset: ready.start, len: (stop - ready.start) as u16, end }
    }

    pub fn read(&self, offset: u64, out: &mut [u8]) {
        self.buffer.read(offset, out);
    }

    pub fn on_acknowledged(&mut self, memory: &mut Memory, segment: Segment) {
        let range = segment.offset..segment.offset + u64::from(segment.len);
        self.lost.remove(range.clone());
        if range.start > self.acknowledged {
            self.acknowledged_ahead.insert(range);
        } else if range.end > self.acknowledged {
            self.acknowledged = self.acknowledged_ahead.absorb_prefix(range.end);
            self.buffer.release(memory, self.acknowledged);
        }
        if segment.end {
            self.end = End::Acknowledged;
        }
    }

    pub fn on_lost(&mut self, segment: Segment) {
        let range = segment.offset.max(self.acknowledged)..segment.offset + u64::from(segment.len);
        self.lost.insert(range.clone());
        self.acknowledged_ahead.overlapping(range).for_each(|held| self.lost.remove(held));
        if segment.end && self.end == End::Sent {
            self.end = End::Due;
        }
    }

    pub fn chunks(&self) -> usize {
        self.buffer.chunks()
    }

    pub fn clear(&mut self, memory: &mut Memory) {
        self.buffer.clear(memory);
    }
}
