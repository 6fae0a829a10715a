//! Shares the control plane's time among local uids. Admins need no share.

use foldhash::HashMap;
use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use tokio::sync::Mutex;

/// Requests that the control plane works on at once, LISTENs included.
const MAX_TASKS: usize = 4096;
/// A uid may hold this many times what is still free, so that some is always left.
const SHARE_OF_FREE: usize = 16;

#[derive(Default)]
pub(super) struct Quotas {
    accounts: RefCell<HashMap<u32, Weak<Mutex<()>>>>,
    tasks: Rc<Cell<usize>>,
}

/// One request in progress.
pub(super) struct Permit {
    /// Held while the uid waits for a status, so that each uid has one place in that queue.
    pub turn: Rc<Mutex<()>>,
    tasks: Rc<Cell<usize>>,
}

impl Quotas {
    pub fn admit(&self, uid: u32) -> Option<Permit> {
        let mut accounts = self.accounts.borrow_mut();
        accounts.retain(|_, account| account.strong_count() > 0);
        let turn = accounts.get(&uid).and_then(Weak::upgrade).unwrap_or_default();
        accounts.insert(uid, Rc::downgrade(&turn));
        (Rc::strong_count(&turn) <= SHARE_OF_FREE * (MAX_TASKS - self.tasks.get())).then(|| {
            self.tasks.set(self.tasks.get() + 1);
            Permit { turn, tasks: self.tasks.clone() }
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.tasks.set(self.tasks.get() - 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_uid_leaves_room_for_the_next() {
        let quotas = Quotas::default();
        let take_all = |uid| Vec::from_iter(std::iter::from_fn(|| quotas.admit(uid)));
        let held = [1, 2, 3].map(take_all);
        assert!(held[0].len() > MAX_TASKS * 9 / 10 && held[2].len() > 10);
        let first = held[0].len();
        drop(held);
        assert_eq!(take_all(1).len(), first);
    }
}
