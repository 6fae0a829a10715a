use crate::{ffi, init};
use std::io;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

const MIN_CAPACITY: usize = 16 * 1024;

/// Secret bytes of any length. They are kept out of core dumps, and out of swap as far as the memlock
/// limit allows, and are wiped on drop. Growing leaves no copy.
pub struct SecretBuffer {
    /// Dangling while `capacity` is 0.
    start: NonNull<u8>,
    len: usize,
    capacity: usize,
}

// SAFETY: it owns its allocation, as a `Vec` does.
unsafe impl Send for SecretBuffer {}

impl Default for SecretBuffer {
    fn default() -> Self {
        Self { start: NonNull::dangling(), len: 0, capacity: 0 }
    }
}

impl SecretBuffer {
    /// For the caller to overwrite.
    pub fn with_len(len: usize) -> io::Result<Self> {
        init();
        let capacity = len.max(1);
        // SAFETY: libsodium has started. It fills what it allocates, so every byte is initialised.
        let start = NonNull::new(unsafe { ffi::sodium_malloc(capacity) }.cast());
        Ok(Self { start: start.ok_or(io::ErrorKind::OutOfMemory)?, len, capacity })
    }
}

impl Deref for SecretBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `len` is within the allocation, all of which is initialised.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for SecretBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and nothing else refers to the allocation.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl io::Write for SecretBuffer {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (from, to) = (self.len, self.len + bytes.len());
        if to > self.capacity {
            let mut larger = Self::with_len(to.next_power_of_two().max(MIN_CAPACITY))?;
            larger[..from].copy_from_slice(self);
            *self = larger;
        }
        self.len = to;
        self[from..].copy_from_slice(bytes);
        Ok(bytes.len())
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write(bytes).map(drop)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for SecretBuffer {
    fn drop(&mut self) {
        if self.capacity > 0 {
            // SAFETY: the pointer is from sodium_malloc. This wipes the memory, and frees it.
            unsafe { ffi::sodium_free(self.start.as_ptr().cast()) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    #[test]
    fn keeps_its_bytes_as_it_grows() {
        let (mut buffer, mut expected) = (SecretBuffer::default(), Vec::new());
        assert!(buffer.is_empty());
        for len in [0, 1, MIN_CAPACITY - 1, 1, 5 * MIN_CAPACITY] {
            let bytes = vec![len as u8; len];
            buffer.write_all(&bytes).unwrap();
            expected.extend(bytes);
        }
        assert_eq!(*buffer, *expected);
    }
}
