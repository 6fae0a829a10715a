use super::buffer::Buffer;
use crate::Time;
use crate::error::{Reject, Result};
use crate::limits::{INITIAL_WINDOW, MAX_STREAM_GAPS, MAX_WINDOW, WINDOW_PER_GAP};
use crate::memory::{Account, Memory};
use crate::ranges::RangeSet;
use serde::{Deserialize, Serialize};
use std::num::NonZeroU64;
use std::time::Duration;

/// On a short path, scheduling delays matter more than the round trip.
const MIN_TUNING_PERIOD: Duration = Duration::from_micros(500);

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct RecvStream {
    pub(super) buffer: Buffer,
    consumed: u64,
    /// All before this has arrived.
    pub(super) received: u64,
    ahead: RangeSet,
    end: Option<u64>,
    limit: u64,
    window: u64,
    pub epoch: u64,
    /// The lower limit of this epoch, until the peer accepts it. `limit` holds meanwhile.
    lowered: Option<NonZeroU64>,
    /// When and at which offset the present measurement of the reader's speed began.
    measured_from: (Time, u64),
}

impl RecvStream {
    pub fn new(now: Time) -> Self {
        let window = INITIAL_WINDOW;
        Self { limit: window, window, measured_from: (now, 0), ..Self::default() }
    }

    pub fn chunks(&self) -> usize {
        self.buffer.chunks()
    }

    /// What to tell the peer.
    pub fn limit(&self) -> u64 {
        self.lowered.map_or(self.limit, NonZeroU64::get)
    }

    pub fn consumed(&self) -> u64 {
        self.consumed
    }

    pub fn growth(&self) -> u64 {
        self.window - INITIAL_WINDOW
    }

    pub fn is_untouched(&self) -> bool {
        self.received == 0 && self.ahead.is_empty() && self.end.is_none()
    }

    pub fn is_complete(&self) -> bool {
        self.end == Some(self.received)
    }

    pub fn has_unread(&self) -> bool {
        self.received > self.consumed || self.is_complete()
    }

    pub fn is_drained(&self) -> bool {
        self.end == Some(self.consumed)
    }

    /// True if there is more to read, or the end has come.
    pub fn on_data(
        &mut self,
        memory: &mut Memory,
        offset: u64,
        bytes: &[u8],
        end: bool,
    ) -> Result<bool> {
        let stop = offset + bytes.len() as u64;
        let highest = self.ahead.last().map_or(self.received, |last| last.end);
        let moves_end = end && (stop < highest || self.end.is_some_and(|known| known != stop));
        if stop > self.end.unwrap_or(self.limit) || moves_end {
            return Err(Reject::Violation);
        }
        let max_gaps = MAX_STREAM_GAPS.min((self.window / WINDOW_PER_GAP) as usize);
        if offset > self.received && self.ahead.len() >= max_gaps {
            return Err(Reject::NotNow);
        }
        let before = (self.received, self.is_complete());
        if end {
            self.end = Some(stop);
        }
        if stop > self.received {
            // Bytes that the reader may have seen are never overwritten.
            let start = offset.max(self.received);
            self.buffer.write(memory, start, &bytes[(start - offset) as usize..]);
            if start == self.received {
                self.received = self.ahead.absorb_prefix(stop);
            } else {
                self.ahead.insert(start..stop);
            }
        }
        Ok(before != (self.received, self.is_complete()))
    }

    pub(super) fn consume(&mut self, memory: &mut Memory, up_to: u64) {
        self.consumed = up_to;
        self.buffer.release(memory, up_to);
    }

    /// Doubles the window when the reader empties a quarter of it in under a round trip. That keeps
    /// it ahead of a sender whose rate doubles in each.
    pub fn tune(&mut self, now: Time, rtt: Duration, account: &mut Account) {
        let (since, from) = self.measured_from;
        if self.consumed - from < self.window / 4 {
            return;
        }
        // The first measurement would include the wait for the first bytes.
        let quick = self.window == INITIAL_WINDOW || now - since < rtt.max(MIN_TUNING_PERIOD);
        if quick && self.window < MAX_WINDOW && account.grow(self.window) {
            self.window *= 2;
        }
        self.measured_from = (now, self.consumed);
    }

    /// Raises the limit if that is worth a frame. The window counts from the first chunk that is
    /// held, so that it bounds the memory.
    pub fn grant(&mut self) -> bool {
        self.grant_from(self.buffer.base())
    }

    /// Counts from the first unread byte, since a control RPC must fit in the window whole.
    pub fn grant_in_full(&mut self) -> bool {
        self.grant_from(self.consumed)
    }

    fn grant_from(&mut self, start: u64) -> bool {
        let limit = start + self.window;
        let worthwhile = self.end.is_none() && limit >= self.limit + self.window / 4;
        if worthwhile {
            self.limit = limit;
        }
        worthwhile
    }

    pub fn may_shrink(&self) -> bool {
        self.growth() > 0 && self.lowered.is_none()
    }

    /// Asks the peer to give up all but the initial window, if nothing waits to be read. True if the
    /// peer must be told.
    pub fn shrink(&mut self, account: &mut Account) -> bool {
        if self.is_drained() {
            account.shrink(self.growth());
            self.window = INITIAL_WINDOW;
        }
        let asks = self.may_shrink() && self.consumed == self.received && self.ahead.is_empty();
        if asks {
            self.lowered = NonZeroU64::new(self.limit.min(self.buffer.base() + INITIAL_WINDOW));
            self.epoch += 1;
        }
        asks
    }

    pub fn on_epoch_accepted(&mut self, epoch: u64, account: &mut Account) -> Result {
        let Some(lowered) = self.lowered.take_if(|_| epoch == self.epoch) else { return Ok(()) };
        if self.ahead.last().map_or(self.received, |last| last.end) > lowered.get() {
            return Err(Reject::Violation);
        }
        account.shrink(self.growth());
        (self.limit, self.window) = (lowered.get(), INITIAL_WINDOW);
        Ok(())
    }

    /// The connection is in use again, so it keeps its window. True if the peer must be told.
    pub fn cancel_shrink(&mut self) -> bool {
        self.lowered.take().is_some()
    }

    pub fn clear(&mut self, memory: &mut Memory) {
        self.buffer.clear(memory);
    }
}
