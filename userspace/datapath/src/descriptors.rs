//! Passes file descriptors between processes.

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

/// Linux's SCM_MAX_FD. With room for all that a message can hold, none is left open unseen.
const MAX_DESCRIPTORS: usize = 253;

pub(crate) fn send(socket: BorrowedFd, bytes: &[u8], descriptors: &[BorrowedFd]) -> io::Result<()> {
    let raw: Vec<_> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
    let (slices, rights) = ([IoSlice::new(bytes)], [ControlMessage::ScmRights(&raw)]);
    sendmsg::<()>(socket.as_raw_fd(), &slices, &rights, MsgFlags::MSG_NOSIGNAL, None)?;
    Ok(())
}

/// Returns the number of bytes, and the descriptors that came with them.
pub(crate) fn receive(socket: BorrowedFd, buffer: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut control = nix::cmsg_space!([RawFd; MAX_DESCRIPTORS]);
    let mut slices = [IoSliceMut::new(buffer)];
    let message = recvmsg::<()>(
        socket.as_raw_fd(),
        &mut slices,
        Some(&mut control),
        MsgFlags::MSG_CMSG_CLOEXEC,
    )?;
    let mut received = Vec::new();
    for part in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(descriptors) = part {
            // SAFETY: the kernel has just made these descriptors for us, and nothing else owns them.
            received
                .extend(descriptors.into_iter().map(|raw| unsafe { OwnedFd::from_raw_fd(raw) }));
        }
    }
    Ok((message.bytes, received))
}

/// Reads one byte from a Unix socket, and returns the first descriptor that came with it.
pub fn receive_descriptor(socket: BorrowedFd) -> io::Result<OwnedFd> {
    let (_, received) = receive(socket, &mut [0])?;
    received.into_iter().next().ok_or_else(|| io::Error::other("no descriptor came"))
}
