//! Finds the RPCs in a received stream, without copying the application's bytes.

use super::receive::RecvStream;
use crate::memory::Memory;
use crate::wire::Malformed;
use crate::wire::rpc::{CRITICAL, HEADER_LEN, RpcHeader};
use arrayvec::ArrayVec;
use serde::{Deserialize, Serialize};
use std::io::IoSlice;
use std::ops::Range;

/// What an application sees of each call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Framing {
    /// The payload alone.
    Raw,
    /// The header, then the payload.
    Framed,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct RpcReader {
    offset: u64,
    /// Where the present RPC's payload starts, and where it ends.
    payload: u64,
    end: u64,
    skipping: bool,
}

impl RpcReader {
    fn is_between_rpcs(&self) -> bool {
        self.offset == self.end
    }

    /// No call has been delivered in part.
    pub fn is_between_calls(&self) -> bool {
        self.is_between_rpcs() || self.skipping || self.offset + HEADER_LEN as u64 == self.payload
    }

    fn header(&self, stream: &RecvStream) -> Result<Option<RpcHeader>, Malformed> {
        if stream.received - self.offset < HEADER_LEN as u64 {
            let truncated = stream.is_complete() && stream.received > self.offset;
            return if truncated { Err(Malformed) } else { Ok(None) };
        }
        let mut bytes = [0; HEADER_LEN];
        stream.buffer.read(self.offset, &mut bytes);
        RpcHeader::parse(bytes).map(Some)
    }

    /// The next control RPC, once it is whole. It stays in the stream until [`Self::drop_control`].
    pub fn peek_control(&self, stream: &RecvStream) -> Result<Option<(u16, Vec<u8>)>, Malformed> {
        let whole = match self.header(stream)? {
            Some(header) if !header.control => return Err(Malformed),
            header => header.filter(|header| {
                self.offset + HEADER_LEN as u64 + u64::from(header.len) <= stream.received
            }),
        };
        let Some(header) = whole else {
            return if stream.is_complete() { Err(Malformed) } else { Ok(None) };
        };
        let mut body = vec![0; header.len as usize];
        stream.buffer.read(self.offset + HEADER_LEN as u64, &mut body);
        Ok(Some((header.function, body)))
    }

    pub fn drop_control(&mut self, stream: &mut RecvStream, memory: &mut Memory, body: &[u8]) {
        self.offset += (HEADER_LEN + body.len()) as u64;
        self.end = self.offset;
        stream.consume(memory, self.offset);
    }

    /// Skips what the application does not see, and returns the next range that it does.
    fn seek(&mut self, stream: &RecvStream, framing: Framing) -> Result<Range<u64>, Malformed> {
        loop {
            if self.is_between_rpcs() {
                let Some(header) = self.header(stream)? else {
                    return Ok(self.offset..self.offset);
                };
                if header.control && header.function & CRITICAL != 0 {
                    return Err(Malformed);
                }
                self.payload = self.offset + HEADER_LEN as u64;
                self.end = self.payload + u64::from(header.len);
                self.skipping = header.control;
            }
            let stop = self.end.min(stream.received);
            if self.skipping {
                self.offset = stop;
            } else if framing == Framing::Raw {
                self.offset = self.offset.max(self.payload);
            }
            if self.offset == stop && stop < self.end && stream.is_complete() {
                return Err(Malformed);
            }
            if !self.is_between_rpcs() {
                return Ok(self.offset..stop);
            }
        }
    }

    /// Offers readable bytes to `write` until it takes less than all. True if it did.
    pub fn deliver(
        &mut self,
        stream: &mut RecvStream,
        memory: &mut Memory,
        framing: Framing,
        mut write: impl FnMut(&[IoSlice]) -> usize,
    ) -> Result<bool, Malformed> {
        let mut blocked = false;
        while !blocked && !self.seek(stream, framing)?.is_empty() {
            let mut slices = ArrayVec::<IoSlice, 64>::new();
            let mut ahead = *self;
            // An error ahead is reported later, once the bytes before it are delivered.
            while let Ok(range) = ahead.seek(stream, framing) {
                if range.is_empty() || slices.is_full() {
                    break;
                }
                ahead.offset = range.end;
                let room = slices.remaining_capacity();
                slices.extend(stream.buffer.slices(range).take(room).map(IoSlice::new));
            }
            let offered: usize = slices.iter().map(|slice| slice.len()).sum();
            let mut taken = write(&slices).min(offered) as u64;
            blocked = taken < offered as u64;
            while taken > 0 {
                let range = self.seek(stream, framing)?;
                let step = taken.min(range.end - range.start);
                self.offset += step;
                taken -= step;
            }
        }
        stream.consume(memory, self.offset);
        Ok(blocked)
    }
}
