use crate::chunk::{CHUNK, Chunk};
use crate::memory::Memory;
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::ops::Range;

/// A range of a stream in pooled chunks, addressed by stream offset. Released bytes are wiped.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Buffer {
    /// A chunk that lies wholly in a gap is absent.
    chunks: VecDeque<Option<Chunk>>,
    /// The offset of the first chunk's first byte.
    base: u64,
    start: u64,
    end: u64,
}

impl Buffer {
    /// Splits a range of the stream into chunk indexes and ranges within those chunks.
    fn locate(&self, range: Range<u64>) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let (mut at, end) = ((range.start - self.base) as usize, (range.end - self.base) as usize);
        std::iter::from_fn(move || {
            let (index, from) = (at / CHUNK, at % CHUNK);
            let len = (CHUNK - from).min(end - at);
            at += len;
            (len > 0).then_some((index, from..from + len))
        })
    }

    pub fn write(&mut self, memory: &mut Memory, offset: u64, mut bytes: &[u8]) {
        let end = offset + bytes.len() as u64;
        for (index, place) in self.locate(offset..end) {
            if self.chunks.len() <= index {
                self.chunks.resize_with(index + 1, || None);
            }
            let (part, rest) = bytes.split_at(place.len());
            self.chunks[index].get_or_insert_with(|| memory.take())[place].copy_from_slice(part);
            bytes = rest;
            self.end = self.end.max(end);
        }
    }

    /// The range must have been written and not released.
    pub fn slices(&self, range: Range<u64>) -> impl Iterator<Item = &[u8]> {
        self.locate(range).map(|(index, place)| {
            &self.chunks[index].as_ref().expect("written bytes have a chunk")[place]
        })
    }

    pub fn read(&self, offset: u64, mut out: &mut [u8]) {
        for part in self.slices(offset..offset + out.len() as u64) {
            let (to, rest) = out.split_at_mut(part.len());
            to.copy_from_slice(part);
            out = rest;
        }
    }

    pub fn release(&mut self, memory: &mut Memory, up_to: u64) {
        for (index, place) in self.locate(self.start..up_to) {
            if let Some(chunk) = &mut self.chunks[index] {
                minimalt_sodium::wipe(&mut chunk[place]);
            }
        }
        self.start = up_to;
        let spent = (up_to - self.base) as usize / CHUNK;
        let (count, base) = if up_to == self.end {
            (self.chunks.len(), up_to)
        } else {
            (spent, self.base + (spent * CHUNK) as u64)
        };
        self.chunks.drain(..count).flatten().for_each(|chunk| memory.give_back(chunk));
        self.base = base;
    }

    /// The offset from which memory is held. Bytes after it may have been released.
    pub fn base(&self) -> u64 {
        self.base
    }

    pub fn chunks(&self) -> usize {
        self.chunks.iter().flatten().count()
    }

    pub fn clear(&mut self, memory: &mut Memory) {
        self.release(memory, self.end);
    }
}
