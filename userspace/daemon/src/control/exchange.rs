//! One command on its socket, with all that a successor needs to go on with it.

use crate::async_socket::AsyncSocket;
use crate::caller::Forward;
use minimalt_api::ApiCommand;
use minimalt_io::handover::{Descriptor, Shared};
use minimalt_rpc::MAX_LINE;
use serde::{Deserialize, Serialize};
use socket2::Socket;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::time::Duration;

const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
pub(super) struct Exchange {
    pub socket: AsyncSocket,
    pub uid: u32,
    pub command: ApiCommand,
    /// Of a FORWARD, once it has come.
    pub listener: RefCell<Option<(Descriptor<Socket>, Shared<Forward>)>>,
    /// Until then a successor runs the command anew.
    is_answered: Cell<bool>,
    /// It was refused or is done, and a successor only sends the rest of its answer.
    is_finished: Cell<bool>,
    unsent: RefCell<VecDeque<u8>>,
    /// The start of a line that follows the command.
    received: RefCell<Vec<u8>>,
}

impl Exchange {
    pub fn new(socket: Socket, uid: u32, command: ApiCommand) -> io::Result<Self> {
        let (socket, (listener, is_answered, is_finished, unsent, received)) =
            (AsyncSocket::new(socket)?, Default::default());
        Ok(Self { socket, uid, command, listener, is_answered, is_finished, unsent, received })
    }

    pub fn is_answered(&self) -> bool {
        self.is_answered.get()
    }

    pub fn is_finished(&self) -> bool {
        self.is_finished.get()
    }

    /// It goes out at the next [`Self::flush`].
    pub fn answer(&self, bytes: impl AsRef<[u8]>) {
        self.is_answered.set(true);
        self.unsent.borrow_mut().extend(bytes.as_ref());
    }

    pub async fn flush(&self) -> io::Result<()> {
        let write = |socket: &Socket| {
            let mut unsent = self.unsent.borrow_mut();
            let sent = socket.send_with_flags(unsent.as_slices().0, libc::MSG_NOSIGNAL)?;
            unsent.drain(..sent);
            Ok(())
        };
        while !self.unsent.borrow().is_empty() {
            self.socket.write_with(write).await?;
        }
        Ok(())
    }

    /// If the application has gone or does not read, there is nobody to tell.
    pub async fn finish(&self) {
        self.is_finished.set(true);
        let _ = tokio::time::timeout(WRITE_TIMEOUT, self.flush()).await;
        self.unsent.take();
    }

    /// `None` once the application has sent all that it will, or a line that is too long.
    pub async fn next_line(&self) -> Option<String> {
        let mut buffer = [0; 512];
        loop {
            let end = self.received.borrow().iter().position(|byte| *byte == b'\n');
            if let Some(end) = end {
                return Some(
                    String::from_utf8_lossy(self.received.borrow_mut().drain(..=end).as_slice())
                        .into(),
                );
            }
            let has_room = self.received.borrow().len() < MAX_LINE;
            let len =
                self.socket.read(&mut buffer).await.ok().filter(|len| has_room && *len > 0)?;
            self.received.borrow_mut().extend(&buffer[..len]);
        }
    }
}
