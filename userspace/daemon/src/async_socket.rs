//! A socket of the control plane's, which can be handed to a successor.

use crate::caller::has_hung_up;
use minimalt_io::handover::descriptor;
use nix::sys::socket::{MsgFlags, recv};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use socket2::{SockRef, Socket};
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::task::{Context, Poll};
use tokio::io::Interest;
use tokio::net::UnixStream;

/// It may be of any kind. tokio's Unix type is used only because `AsyncFd` needs `unsafe`.
pub struct AsyncSocket(UnixStream);

impl AsyncSocket {
    /// The socket must not block.
    pub fn new(socket: Socket) -> io::Result<Self> {
        UnixStream::from_std(socket.into()).map(Self)
    }

    pub fn get(&self) -> SockRef<'_> {
        SockRef::from(self)
    }

    pub fn poll_read(&self, cx: &mut Context, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        loop {
            std::task::ready!(self.0.poll_read_ready(cx))?;
            match self.0.try_read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                read => return Poll::Ready(read),
            }
        }
    }

    /// Calls `read` until it no longer would block.
    pub async fn read_with<T>(
        &self,
        mut read: impl FnMut(&Socket) -> io::Result<T>,
    ) -> io::Result<T> {
        self.0.async_io(Interest::READABLE, || read(&self.get())).await
    }

    pub async fn write_with<T>(
        &self,
        mut write: impl FnMut(&Socket) -> io::Result<T>,
    ) -> io::Result<T> {
        self.0.async_io(Interest::WRITABLE, || write(&self.get())).await
    }

    pub async fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_with(|mut socket| socket.read(buffer)).await
    }

    /// As [`Self::read`], but it leaves the bytes in the socket.
    pub async fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let flags = MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT;
        self.read_with(|socket| Ok(recv(socket.as_raw_fd(), buffer, flags)?)).await
    }

    pub async fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        self.write_with(|socket| socket.send_with_flags(bytes, libc::MSG_NOSIGNAL)).await
    }

    /// Waits for a full close. Shells and netcat half-close when their input ends, and mean nothing by it.
    pub async fn until_closed(&self) {
        // Readability would stay set after a half-close; writability comes again with the hang-up.
        let hung_up =
            |socket: &Socket| has_hung_up(socket).then_some(()).ok_or(ErrorKind::WouldBlock.into());
        let _ = self.write_with(hung_up).await;
    }
}

impl AsFd for AsyncSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Serialize for AsyncSocket {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        descriptor::serialize(&self.0, to)
    }
}

impl<'de> Deserialize<'de> for AsyncSocket {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Self::new(descriptor::deserialize(from)?).map_err(D::Error::custom)
    }
}
