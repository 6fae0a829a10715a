//! A queue of commands that wakes its worker.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};

const MAX_WAITING: usize = 8192;

pub struct Mailbox<T> {
    sender: Sender<Box<T>>,
    waiting: Arc<AtomicUsize>,
    waker: Arc<mio::Waker>,
}

pub(crate) struct Inbox<T>(Receiver<Box<T>>, Arc<AtomicUsize>);

impl<T> Mailbox<T> {
    pub(crate) fn new(waker: Arc<mio::Waker>) -> (Self, Inbox<T>) {
        let ((sender, receiver), waiting) = (channel(), Arc::<AtomicUsize>::default());
        (Self { sender, waiting: waiting.clone(), waker }, Inbox(receiver, waiting))
    }

    /// For commands whose number has some other limit.
    pub fn send(&self, command: T) {
        self.waiting.fetch_add(1, Relaxed);
        // Either fails only once the worker has gone.
        let _ = self.sender.send(Box::new(command)).map(|()| self.waker.wake());
    }

    /// Check it before sending what peers or local callers can cause without limit.
    pub fn is_full(&self) -> bool {
        self.waiting.load(Relaxed) >= MAX_WAITING
    }

    /// False if the command was dropped because the mailbox is full.
    pub fn try_send(&self, command: T) -> bool {
        (!self.is_full()).then(|| self.send(command)).is_some()
    }
}

impl<T> Inbox<T> {
    pub fn next(&self) -> Option<T> {
        let command = self.0.try_recv().ok()?;
        self.1.fetch_sub(1, Relaxed);
        Some(*command)
    }
}
