//! One of an AF_XDP socket's four rings. The kernel is at one end, and one thread at the other.

use crate::mapping::Mapping;
use rustix::net::xdp::XdpRingOffset;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

/// Each entry is `WORDS` words long.
pub(super) struct Ring<const WORDS: usize> {
    mapping: Mapping,
    layout: XdpRingOffset,
    /// A power of two.
    len: u32,
}

impl<const WORDS: usize> Ring<WORDS> {
    pub fn map(
        socket: BorrowedFd,
        offset: u64,
        layout: XdpRingOffset,
        len: u32,
    ) -> io::Result<Self> {
        let bytes = layout.desc as usize + 8 * WORDS * len as usize;
        Ok(Self { mapping: Mapping::of(socket, offset, bytes)?, layout, len })
    }

    fn field(&self, offset: u64) -> &AtomicU32 {
        &self.mapping.half_words()[offset as usize / 4]
    }

    fn entry(&self, position: u32) -> &[AtomicU64] {
        let index = (position & (self.len - 1)) as usize;
        &self.mapping.words()[self.layout.desc as usize / 8 + WORDS * index..][..WORDS]
    }

    pub fn waiting(&self) -> u32 {
        let consumed = self.field(self.layout.consumer).load(Acquire);
        self.field(self.layout.producer).load(Acquire).wrapping_sub(consumed)
    }

    /// The driver has stopped looking at this ring, until a system call tells it to.
    pub fn needs_wakeup(&self) -> bool {
        let flags = self.layout.flags.map(|offset| self.field(offset).load(Relaxed));
        flags.is_none_or(|flags| flags & libc::XDP_RING_NEED_WAKEUP != 0)
    }

    /// The ring must have room for every frame that it can be given.
    pub fn push(&self, entries: impl IntoIterator<Item = [u64; WORDS]>) {
        let producer = self.field(self.layout.producer);
        let mut position = producer.load(Relaxed);
        for words in entries {
            self.entry(position).iter().zip(words).for_each(|(to, word)| to.store(word, Relaxed));
            position = position.wrapping_add(1);
        }
        producer.store(position, Release);
    }

    /// Takes up to `limit` entries, and returns how many there were.
    pub fn take(&self, limit: u32, mut each: impl FnMut([u64; WORDS])) -> u32 {
        let (consumer, count) = (self.field(self.layout.consumer), self.waiting().min(limit));
        if count > 0 {
            let first = consumer.load(Relaxed);
            for entry in (0..count).map(|index| self.entry(first.wrapping_add(index))) {
                each(std::array::from_fn(|word| entry[word].load(Relaxed)));
            }
            consumer.store(first.wrapping_add(count), Release);
        }
        count
    }
}
