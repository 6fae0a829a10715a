//! Memory that is shared with the kernel.

#![allow(unsafe_code, reason = "the kernel writes to it too, so safe code sees only atomics")]

use memmap2::{MmapOptions, MmapRaw};
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU32, AtomicU64};

pub(crate) struct Mapping(MmapRaw);

impl Mapping {
    /// The kernel refuses a length beyond the map or ring that `descriptor` has at `offset`.
    pub fn of(descriptor: BorrowedFd, offset: u64, len: usize) -> io::Result<Self> {
        MmapOptions::new().offset(offset).len(len).map_raw(&descriptor).map(Self)
    }

    pub fn zeroed(len: usize) -> io::Result<Self> {
        Ok(Self(MmapOptions::new().len(len).map_anon()?.into()))
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, at least this long, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / 8) }
    }

    /// No part of the mapping may be used both by this and by [`Self::words`].
    pub fn half_words(&self) -> &[AtomicU32] {
        // SAFETY: as in `words`.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / 4) }
    }

    /// Panics unless the range is within the mapping.
    pub fn bytes(&self, offset: usize, len: usize) -> *mut [u8] {
        assert!(offset <= self.0.len() && len <= self.0.len() - offset);
        std::ptr::slice_from_raw_parts_mut(self.0.as_mut_ptr().wrapping_add(offset), len)
    }
}

impl AsRef<[AtomicU64]> for Mapping {
    fn as_ref(&self) -> &[AtomicU64] {
        self.words()
    }
}
