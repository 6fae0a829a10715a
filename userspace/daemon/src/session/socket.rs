//! An application's socket, and what epoll has said of it.

use minimalt_runtime::engine::Plaintext;
use mio::event::Event;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use serde::{Deserialize, Serialize};
use socket2::Socket;
use std::io::{self, IoSlice, Read};
use std::os::fd::AsRawFd;

/// One more than the endpoint offers at once.
const MAX_SLICES: usize = 65;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Hangup {
    None,
    /// The application has shut down, so a short read is followed by no other event.
    Half,
    /// It can no longer read either.
    Full,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Writes {
    Ready,
    Blocked,
    Failed,
}

#[derive(Serialize, Deserialize)]
pub struct AppSocket {
    #[serde(with = "minimalt_io::handover::descriptor")]
    pub socket: Socket,
    pub(super) readable: bool,
    pub(super) writes: Writes,
    pub(super) hangup: Hangup,
    /// The daemon's own bytes for the application, which go before any others.
    pub(super) pending: Plaintext,
    /// What the application has written, and what it has been given.
    pub bytes_read: u64,
    pub bytes_written: u64,
    /// Why reading or connecting failed.
    #[serde(skip)]
    pub(super) error: Option<io::Error>,
    /// TCP has marked urgent data, where a read stops short with more to come.
    urgent: bool,
    #[serde(skip)]
    interest: Option<Interest>,
}

impl AppSocket {
    pub(super) fn new(socket: Socket) -> Self {
        Self {
            socket,
            readable: false,
            writes: Writes::Ready,
            hangup: Hangup::None,
            pending: Plaintext::default(),
            bytes_read: 0,
            bytes_written: 0,
            error: None,
            urgent: false,
            interest: None,
        }
    }

    pub fn on_ready(&mut self, event: &Event) {
        if event.is_write_closed() {
            self.hangup = Hangup::Full;
        } else if event.is_read_closed() || event.is_error() {
            self.hangup = self.hangup.max(Hangup::Half);
        }
        self.urgent |= event.is_priority();
        self.readable |= event.is_readable() || self.hangup > Hangup::None;
        if self.writes == Writes::Blocked
            && (event.is_writable() || event.is_write_closed() || event.is_error())
        {
            self.writes = Writes::Ready;
        }
    }

    /// Asks to hear of room to write only while that is needed, since every read by the application
    /// would otherwise wake the worker.
    fn wanted(&self) -> Interest {
        let reading = Interest::READABLE | Interest::PRIORITY;
        if self.writes == Writes::Blocked { reading | Interest::WRITABLE } else { reading }
    }

    pub fn is_watched(&self) -> bool {
        self.interest == Some(self.wanted())
    }

    pub fn watch(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        let (wanted, socket) = (self.wanted(), &mut SourceFd(&self.socket.as_raw_fd()));
        match self.interest.replace(wanted) {
            None => registry.register(socket, token, wanted),
            Some(held) if held != wanted => registry.reregister(socket, token, wanted),
            Some(_) => Ok(()),
        }
    }

    pub fn unwatch(&mut self, registry: &Registry) {
        if self.interest.take().is_some() {
            // It cannot fail for a socket that is registered.
            let _ = registry.deregister(&mut SourceFd(&self.socket.as_raw_fd()));
        }
    }

    pub(super) fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = (&self.socket).read(buffer);
        self.readable = matches!(read, Ok(len @ 1..) if len == buffer.len() || self.hangup > Hangup::None || self.urgent);
        self.bytes_read += *read.as_ref().unwrap_or(&0) as u64;
        read
    }

    /// Writes what is pending and then `data`. Returns how much of the data went.
    pub(super) fn send(&mut self, data: &[IoSlice]) -> usize {
        if self.writes == Writes::Ready && !(data.is_empty() && self.pending.is_empty()) {
            let mut slices = [IoSlice::new(self.pending.bytes()); MAX_SLICES];
            slices[1..=data.len()].copy_from_slice(data);
            let slices = &slices[..=data.len()];
            match self.socket.send_vectored_with_flags(slices, libc::MSG_NOSIGNAL) {
                Ok(sent) => {
                    if sent < slices.iter().map(|slice| slice.len()).sum() {
                        self.writes = Writes::Blocked;
                    }
                    let own = sent.min(self.pending.bytes().len());
                    self.pending.consume(own);
                    self.bytes_written += (sent - own) as u64;
                    return sent - own;
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.writes = Writes::Blocked
                }
                Err(_) => {
                    (self.writes, self.readable) = (Writes::Failed, true);
                    self.hangup = self.hangup.max(Hangup::Half);
                }
            }
        }
        if self.writes == Writes::Failed {
            self.pending = Plaintext::default();
        }
        0
    }
}
