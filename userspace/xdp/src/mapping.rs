//! Memory that is shared with the kernel.

#![allow(unsafe_code, reason = "it wraps mmap(2)")]

use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use std::ffi::c_void;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64};

const ACCESS: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

pub(crate) struct Mapping {
    start: NonNull<c_void>,
    len: usize,
}

// SAFETY: the mapping belongs to this value, and safe code reaches it only through atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

fn length(len: usize) -> io::Result<NonZeroUsize> {
    NonZeroUsize::new(len).ok_or_else(|| io::ErrorKind::InvalidInput.into())
}

impl Mapping {
    pub fn of(descriptor: BorrowedFd, offset: i64, len: usize) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address, and refuses a length beyond a map or a ring.
        let start =
            unsafe { mmap(None, length(len)?, ACCESS, MapFlags::MAP_SHARED, descriptor, offset) }?;
        Ok(Self { start, len })
    }

    pub fn zeroed(len: usize) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address.
        let start = unsafe { mmap_anonymous(None, length(len)?, ACCESS, MapFlags::MAP_PRIVATE) }?;
        Ok(Self { start, len })
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, at least this long, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().cast(), self.len / 8) }
    }

    /// No part of the mapping may be used both by this and by [`Self::words`].
    pub fn half_words(&self) -> &[AtomicU32] {
        // SAFETY: as in `words`.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().cast(), self.len / 4) }
    }

    /// Panics unless the range is within the mapping.
    pub fn bytes(&self, offset: usize, len: usize) -> *mut [u8] {
        assert!(offset <= self.len && len <= self.len - offset);
        std::ptr::slice_from_raw_parts_mut(
            self.start.as_ptr().cast::<u8>().wrapping_add(offset),
            len,
        )
    }
}

impl AsRef<[AtomicU64]> for Mapping {
    fn as_ref(&self) -> &[AtomicU64] {
        self.words()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this value made the mapping, and nothing borrows it any longer.
        let _ = unsafe { munmap(self.start, self.len) };
    }
}
