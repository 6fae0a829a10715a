//! Listeners that `minimalt forward` has handed over, whose callers' bytes then pass through no
//! process but this one.

use super::greeting::Pace;
use super::{FIRST_SLOT_TOKEN, Slot, Worker};
use crate::shared::{Caller, Forward, Plaintext};
use minimalt_proto::ResetCode;
use mio::unix::SourceFd;
use mio::{Interest, Token};
use socket2::Socket;
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::sync::Arc;

pub(super) struct Listener {
    socket: Socket,
    forward: Arc<Forward>,
    pace: Pace,
}

impl Worker {
    pub(super) fn add_listener(&mut self, socket: Socket, forward: Arc<Forward>) {
        let token = Token(FIRST_SLOT_TOKEN + self.slots.vacant_key());
        match self.poll.registry().register(
            &mut SourceFd(&socket.as_raw_fd()),
            token,
            Interest::READABLE,
        ) {
            Ok(()) => self.listeners.push(self.slots.insert(Slot::Listener(Listener {
                socket,
                forward,
                pace: Pace::default(),
            }))),
            Err(error) => forward.report(format!("the daemon cannot watch the listener: {error}")),
        }
    }

    /// Its connections end with it, as they would if its own process carried them.
    pub(super) fn end_forward(&mut self, ended: &Arc<Forward>) {
        self.slots.retain(|slot, held| match held {
            Slot::Listener(Listener { socket, forward, .. }) if Arc::ptr_eq(forward, ended) => {
                // Closing would not do, while its owner holds the socket too.
                let _ = self.poll.registry().deregister(&mut SourceFd(&socket.as_raw_fd()));
                self.listeners.retain(|listener| *listener != slot);
                false
            }
            Slot::Session(session)
                if session.via.as_ref().is_some_and(|via| Arc::ptr_eq(via, ended)) =>
            {
                self.endpoint.reset(session.connection, ResetCode::Aborted);
                true
            }
            _ => true,
        });
    }

    /// True if more may be waiting.
    pub(super) fn admit_forwarded(&mut self) -> bool {
        let mut calling = std::mem::take(&mut self.calling);
        calling.retain(|slot| match self.slots.get(*slot) {
            Some(Slot::Listener(listener)) => {
                (0..listener.pace.allowance()).all(|_| self.admit_one(*slot))
            }
            _ => false,
        });
        self.calling = calling;
        !self.calling.is_empty()
    }

    fn admit_one(&mut self, slot: usize) -> bool {
        let Some(Slot::Listener(Listener { socket, forward, pace })) = self.slots.get_mut(slot)
        else {
            return false;
        };
        let accepted = socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
        pace.on_accept(accepted.is_ok());
        match accepted {
            Ok((socket, _)) => {
                let (forward, early) = (forward.clone(), Plaintext::default());
                let caller = Caller {
                    socket,
                    uid: forward.uid,
                    mode: forward.line.mode,
                    early,
                    via: Some(forward.clone()),
                };
                self.on_connect_line(caller, &forward.line);
                true
            }
            Err(error) => {
                if error.kind() != ErrorKind::WouldBlock {
                    forward.report(format!("the daemon cannot accept: {error}"));
                }
                error.kind() == ErrorKind::ConnectionAborted
            }
        }
    }
}
