//! A connection's datagrams: each is sent once, and delivered whole or not at all.

use super::buffer::Buffer;
use crate::Time;
use crate::chunk::{CHUNK, Chunk};
use crate::limits::{
    MAX_DATAGRAM, MAX_DATAGRAM_GAPS, MAX_DATAGRAM_QUEUE, MAX_PARTIAL_DATAGRAMS, REASSEMBLY_TIMEOUT,
};
use crate::memory::{Account, Memory};
use crate::ranges::{RangeSet, ReplayFilter};
use crate::wire::codec::Writer;
use crate::wire::frame::Fragment;
use minimalt_sodium::wipe;
use serde::{Deserialize, Serialize};

/// In a queue, a datagram follows its function and its length.
const ENTRY_HEADER: u64 = 4;
/// Enough to pass the largest datagram, one at a time.
const MINIMUM: u64 = 4 * CHUNK as u64;
/// The most that any packet spends before its frames: its number, a challenge, and a request for
/// tokens with a few of its own.
const PREAMBLE: usize = 8 + 28 + 12 + 75;

const _: () = assert!(MAX_DATAGRAM <= CHUNK);

#[derive(Default, Serialize, Deserialize)]
struct Queue {
    buffer: Buffer,
    start: u64,
    end: u64,
    count: u64,
    /// Datagrams before `start` that have been sent, and may have to be sent again.
    kept_bytes: u64,
    kept_count: u64,
}

/// The most that this many bytes take in chunks, wherever in one they start.
fn footprint(len: u64) -> u64 {
    if len == 0 { 0 } else { len.next_multiple_of(CHUNK as u64) + CHUNK as u64 }
}

impl Queue {
    fn len(&self) -> u64 {
        self.end - self.start + self.kept_bytes
    }

    /// What one more datagram would add to its footprint. `None` if it is full.
    fn cost_of(&self, payload: &[u8]) -> Option<u64> {
        let len = self.len() + ENTRY_HEADER + payload.len() as u64;
        (len <= MAX_DATAGRAM_QUEUE).then(|| footprint(len) - footprint(self.len()))
    }

    fn push(&mut self, memory: &mut Memory, function: u16, payload: &[u8]) {
        let header = u32::from(function) << 16 | payload.len() as u32;
        self.buffer.write(memory, self.end, &header.to_be_bytes());
        self.buffer.write(memory, self.end + ENTRY_HEADER, payload);
        self.end += ENTRY_HEADER + payload.len() as u64;
        self.count += 1;
    }

    /// The first datagram's function and length.
    fn front(&self) -> Option<(u16, usize)> {
        let mut header = [0; ENTRY_HEADER as usize];
        (self.count > 0).then(|| self.buffer.read(self.start, &mut header))?;
        let header = u32::from_be_bytes(header);
        Some(((header >> 16) as u16, header as u16 as usize))
    }

    fn read_front(&self, offset: usize, out: &mut [u8]) {
        self.buffer.read(self.start + ENTRY_HEADER + offset as u64, out);
    }

    fn pop_and_keep(&mut self, len: usize) {
        let len = ENTRY_HEADER + len as u64;
        (self.start, self.count) = (self.start + len, self.count - 1);
        (self.kept_bytes, self.kept_count) = (self.kept_bytes + len, self.kept_count + 1);
    }

    fn forget_kept(&mut self, memory: &mut Memory) {
        (self.kept_bytes, self.kept_count) = (0, 0);
        self.buffer.release(memory, self.start);
    }

    fn discard(&mut self, account: &mut Account) {
        self.start = self.end;
        self.forget_kept(account.memory);
        account.counters.datagrams_dropped += std::mem::take(&mut self.count);
    }
}

/// A datagram of which some fragments have come.
#[derive(Serialize, Deserialize)]
struct Partial {
    /// The first fragment to come, which the others must agree with.
    first: Fragment,
    bytes: Chunk,
    arrived: RangeSet,
    expires: Time,
}

impl Partial {
    fn free(mut self, memory: &mut Memory) {
        self.arrived
            .iter()
            .for_each(|range| wipe(&mut self.bytes[range.start as usize..range.end as usize]));
        memory.give_back(self.bytes);
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Datagrams {
    outgoing: Queue,
    /// The first outgoing datagram's number, and how much of it has left.
    next_number: u64,
    sent: usize,
    /// Those below this number are in `datagrams_sent`, which must not count a repeat.
    counted: u64,
    /// Datagrams and the stream send a frame in turn.
    pub has_turn: bool,
    incoming: Queue,
    partial: Vec<Partial>,
    /// Numbers that will not be delivered again. Packet numbers would not do, since the frames of
    /// a packet that is left unacknowledged can take effect twice.
    seen: ReplayFilter<MAX_DATAGRAM_GAPS>,
    reserved: u64,
}

impl Datagrams {
    pub fn growth(&self) -> u64 {
        self.reserved
    }

    fn reserve(&mut self, account: &mut Account, bytes: u64) -> bool {
        let granted = match self.reserved + bytes {
            _ if bytes == 0 => true,
            ..=MINIMUM => account.grow_to_minimum(bytes),
            _ => account.grow(bytes),
        };
        self.reserved += if granted { bytes } else { 0 };
        granted
    }

    fn release_unused(&mut self, account: &mut Account) {
        let queues = footprint(self.outgoing.len()) + footprint(self.incoming.len());
        let needed = queues + (self.partial.len() * CHUNK) as u64;
        account.shrink(self.reserved - needed);
        self.reserved = needed;
    }

    /// Queues a datagram to send. False if there is no room for it.
    pub fn push(&mut self, account: &mut Account, function: u16, payload: &[u8]) -> bool {
        let fits = self.outgoing.cost_of(payload).is_some_and(|cost| self.reserve(account, cost));
        if fits {
            self.outgoing.push(account.memory, function, payload);
        }
        fits
    }

    pub fn has_outgoing(&self) -> bool {
        self.outgoing.count > 0
    }

    /// Writes the next datagram, or a fragment of one that no packet holds whole. False if it must
    /// wait for the next packet. With `keep`, it stays for [`Self::resend_kept`].
    pub fn write(&mut self, account: &mut Account, id: u64, keep: bool, out: &mut Writer) -> bool {
        let Some((function, len)) = self.outgoing.front() else { return false };
        let fragment = Fragment { number: self.next_number, function, len, offset: self.sent };
        let (overhead, left) = (fragment.overhead(id), len - self.sent);
        let fits_a_packet = PREAMBLE + overhead + left <= out.written() + out.room();
        if overhead + left > out.room() && (fits_a_packet || overhead >= out.room()) {
            return false;
        }
        let taken = left.min(out.room() - overhead);
        fragment.write(out, id, taken, |to| self.outgoing.read_front(self.sent, to));
        self.sent += taken;
        if self.sent == len {
            (self.next_number, self.sent) = (self.next_number + 1, 0);
            self.outgoing.pop_and_keep(len);
            if !keep {
                self.forget_kept(account);
            }
            account.counters.datagrams_sent += u64::from(self.next_number > self.counted);
            self.counted = self.counted.max(self.next_number);
        }
        true
    }

    pub fn forget_kept(&mut self, account: &mut Account) {
        self.outgoing.forget_kept(account.memory);
        self.release_unused(account);
    }

    /// They keep their numbers, so a receiver that has had one already ignores it.
    pub fn resend_kept(&mut self) {
        let count = std::mem::take(&mut self.outgoing.kept_count);
        self.outgoing.start -= std::mem::take(&mut self.outgoing.kept_bytes);
        self.outgoing.count += count;
        (self.next_number, self.sent, self.has_turn) = (self.next_number - count, 0, false);
    }

    pub fn chunks(&self) -> usize {
        self.outgoing.buffer.chunks() + self.incoming.buffer.chunks() + self.partial.len()
    }

    /// Starts over for another tunnel. What has left whole is not sent again.
    pub fn rewind(&mut self) {
        self.sent = 0;
    }

    /// True if there is a new datagram to take.
    pub fn on_fragment(
        &mut self,
        account: &mut Account,
        now: Time,
        fragment: Fragment,
        bytes: &[u8],
    ) -> bool {
        if self.seen.contains(fragment.number) {
            return false;
        }
        if bytes.len() == fragment.len {
            return self.on_whole(account, fragment, bytes);
        }
        let found = self.partial.iter().position(|held| held.first.number == fragment.number);
        let Some(index) = found.or_else(|| self.begin_partial(account, now, fragment)) else {
            return false;
        };
        let held = &mut self.partial[index];
        if held.first.len != fragment.len || held.arrived.len() >= MAX_DATAGRAM_GAPS {
            return false;
        }
        let place = fragment.offset..fragment.offset + bytes.len();
        held.arrived.insert(place.start as u64..place.end as u64);
        held.bytes[place].copy_from_slice(bytes);
        if held.arrived.first() != Some(0..fragment.len as u64) {
            return false;
        }
        let whole = self.partial.remove(index);
        let queued = self.on_whole(account, whole.first, &whole.bytes[..fragment.len]);
        whole.free(account.memory);
        self.release_unused(account);
        queued
    }

    fn begin_partial(
        &mut self,
        account: &mut Account,
        now: Time,
        first: Fragment,
    ) -> Option<usize> {
        if self.partial.len() >= MAX_PARTIAL_DATAGRAMS {
            self.drop_partial(account, 0);
        }
        if !self.reserve(account, CHUNK as u64) {
            self.seen.insert(first.number);
            account.counters.datagrams_dropped += 1;
            return None;
        }
        let (bytes, expires) = (account.memory.take(), now + REASSEMBLY_TIMEOUT);
        self.partial.push(Partial { first, bytes, arrived: RangeSet::default(), expires });
        Some(self.partial.len() - 1)
    }

    fn drop_partial(&mut self, account: &mut Account, index: usize) {
        let partial = self.partial.remove(index);
        self.seen.insert(partial.first.number);
        partial.free(account.memory);
        self.release_unused(account);
        account.counters.datagrams_dropped += 1;
    }

    fn on_whole(&mut self, account: &mut Account, fragment: Fragment, payload: &[u8]) -> bool {
        self.seen.insert(fragment.number);
        let fits = self.incoming.cost_of(payload).is_some_and(|cost| self.reserve(account, cost));
        if fits {
            self.incoming.push(account.memory, fragment.function, payload);
            account.counters.datagrams_received += 1;
        } else {
            account.counters.datagrams_dropped += 1;
        }
        fits
    }

    /// When the oldest partial datagram expires.
    pub fn deadline(&self) -> Time {
        self.partial.first().map_or(Time::NEVER, |oldest| oldest.expires)
    }

    pub fn expire(&mut self, account: &mut Account, now: Time) {
        while self.partial.first().is_some_and(|oldest| now >= oldest.expires) {
            self.drop_partial(account, 0);
        }
    }

    pub fn take(&mut self, account: &mut Account, mut take: impl FnMut(u16, &[u8]) -> bool) {
        while let Some((function, len)) = self.incoming.front() {
            let start = self.incoming.start + ENTRY_HEADER;
            let first =
                self.incoming.buffer.slices(start..start + len as u64).next().unwrap_or(&[]);
            let taken = if first.len() == len {
                take(function, first)
            } else {
                // It lies across two chunks.
                let mut joined = account.memory.take();
                self.incoming.read_front(0, &mut joined[..len]);
                let taken = take(function, &joined[..len]);
                wipe(&mut joined[..len]);
                account.memory.give_back(joined);
                taken
            };
            if !taken {
                break;
            }
            self.incoming.pop_and_keep(len);
            self.incoming.forget_kept(account.memory);
        }
        self.release_unused(account);
    }

    /// Drops everything except the datagrams that have arrived whole.
    pub fn abort(&mut self, account: &mut Account) {
        self.outgoing.discard(account);
        self.expire(account, Time::NEVER);
        self.release_unused(account);
    }

    pub fn clear(&mut self, account: &mut Account) {
        self.incoming.discard(account);
        self.abort(account);
    }
}
