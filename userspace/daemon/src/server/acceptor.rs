//! Takes a listener's callers, a few in each turn.

use socket2::Socket;
use std::io::{self, ErrorKind};

/// Few, so that the server can start on these while the next are taken.
const ACCEPTS_PER_TURN: usize = 8;

pub(super) struct BatchedListener {
    pub listener: Socket,
    pub readable: bool,
    left_in_turn: usize,
    /// Since the listener was last found empty, and in the run before that.
    run: usize,
    last_run: usize,
}

impl BatchedListener {
    pub fn new(listener: Socket) -> Self {
        Self { listener, readable: true, left_in_turn: 0, run: 0, last_run: 0 }
    }

    /// An accept that finds nobody costs nearly as much as one that does. So while callers come
    /// singly, each one's request leaves before the worker looks for another.
    pub fn begin_turn(&mut self) {
        self.left_in_turn = if (self.last_run, self.run) == (1, 0) { 1 } else { ACCEPTS_PER_TURN };
    }

    /// `None` if nobody is waiting, or this turn has had its share.
    pub fn next(&mut self) -> Option<io::Result<Socket>> {
        self.left_in_turn = self.left_in_turn.checked_sub(1).filter(|_| self.readable)?;
        match self.listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) {
            Ok((socket, _)) => {
                self.run += 1;
                Some(Ok(socket))
            }
            Err(error) => {
                self.readable = error.kind() == ErrorKind::ConnectionAborted;
                if self.run > 0 {
                    self.last_run = std::mem::take(&mut self.run);
                }
                (error.kind() != ErrorKind::WouldBlock).then_some(Err(error))
            }
        }
    }
}
