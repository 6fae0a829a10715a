use crate::{ffi, init};
use crossbeam_queue::SegQueue;
use std::alloc::{Layout, alloc_zeroed, handle_alloc_error};
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

type Cell = &'static mut [u8; 32];

/// A multiple of every page size that Linux uses, so that locking affects nothing else.
const BLOCK: usize = 64 * 1024;

static FREE: SegQueue<Cell> = SegQueue::new();
static ALL_LOCKED: AtomicBool = AtomicBool::new(true);

/// 32 secret bytes. They stay at one address, in memory kept out of swap and core dumps, so moving
/// the value leaves no copy. They are wiped on drop and cannot be printed.
pub struct Secret(Option<Cell>);

impl Secret {
    pub fn zeroed() -> Self {
        Self(Some(FREE.pop().unwrap_or_else(grow_pool)))
    }

    pub fn random() -> Self {
        Self::filled_by(|bytes| crate::fill_random(bytes))
    }

    pub fn filled_by(fill: impl FnOnce(&mut [u8; 32])) -> Self {
        let mut secret = Self::zeroed();
        fill(secret.expose_mut());
        secret
    }

    pub fn expose(&self) -> &[u8; 32] {
        self.0.as_ref().expect("only drop takes the cell")
    }

    pub fn expose_mut(&mut self) -> &mut [u8; 32] {
        self.0.as_mut().expect("only drop takes the cell")
    }
}

/// False once the memlock limit has left some secret in memory that can be swapped.
pub fn all_secrets_locked() -> bool {
    ALL_LOCKED.load(Ordering::Relaxed)
}

fn grow_pool() -> Cell {
    init();
    let layout = Layout::from_size_align(BLOCK, BLOCK).expect("BLOCK is a power of two");
    // SAFETY: the layout is not empty. The block is zeroed and never freed, so it can be a
    // 'static slice, and this is the only reference to it.
    let block: &'static mut [[u8; 32]] = unsafe {
        let start = alloc_zeroed(layout);
        if start.is_null() {
            handle_alloc_error(layout);
        }
        if ffi::sodium_mlock(start.cast(), BLOCK) != 0 {
            ALL_LOCKED.store(false, Ordering::Relaxed);
        }
        std::slice::from_raw_parts_mut(start.cast(), BLOCK / 32)
    };
    let (first, rest) = block.split_first_mut().expect("a block holds many cells");
    rest.iter_mut().for_each(|cell| FREE.push(cell));
    first
}

impl Drop for Secret {
    fn drop(&mut self) {
        if let Some(cell) = self.0.take() {
            crate::wipe(cell);
            FREE.push(cell);
        }
    }
}

impl Clone for Secret {
    fn clone(&self) -> Self {
        Self::filled_by(|bytes| bytes.copy_from_slice(self.expose()))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recycled_cells_hold_nothing() {
        drop((0..5000).map(|_| Secret::random()).collect::<Vec<_>>());
        let fresh: Vec<_> = (0..10_000).map(|_| Secret::zeroed()).collect();
        assert!(fresh.iter().all(|secret| secret.expose() == &[0; 32]));
    }
}
