//! How epoll's events name the API server's sockets.

use minimalt_io::Port;
use minimalt_proto::ConnectionKey;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use slotmap::{Key, KeyData};
use std::io;
use std::os::fd::{AsRawFd, RawFd};

const _: () = assert!(usize::BITS == 64, "a token holds a connection's key");

pub(super) enum Source {
    /// A listener, or a request that is not yet whole.
    Descriptor(RawFd),
    /// Keys are not reused, so a late event cannot reach another session.
    Session(ConnectionKey),
}

impl From<Token> for Source {
    fn from(Token(token): Token) -> Self {
        // A key's upper half is its version, which is never zero.
        match RawFd::try_from(token - Port::FIRST_FREE_TOKEN) {
            Ok(descriptor) => Self::Descriptor(descriptor),
            Err(_) => Self::Session(KeyData::from_ffi(token as u64).into()),
        }
    }
}

pub(super) fn of_session(key: ConnectionKey) -> Token {
    Token(key.data().as_ffi() as usize)
}

pub(super) fn watch(registry: &Registry, socket: &impl AsRawFd) -> io::Result<()> {
    let token = Token(Port::FIRST_FREE_TOKEN + socket.as_raw_fd() as usize);
    registry.register(&mut SourceFd(&socket.as_raw_fd()), token, Interest::READABLE)
}

pub(super) fn unwatch(registry: &Registry, socket: &impl AsRawFd) {
    // It cannot fail for a socket that is registered.
    let _ = registry.deregister(&mut SourceFd(&socket.as_raw_fd()));
}
