//! Collects the peers that have answered with ICMP port unreachable.

use foldhash::HashSet;
use nix::sys::socket::{
    ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, setsockopt, sockopt,
};
use socket2::Socket;
use std::io::IoSliceMut;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

/// Each error fails one call on the socket, so after this many, reports are off until `take`.
const MAX_ERRORS: usize = 1024;

pub(crate) struct ClosedPorts {
    peers: HashSet<SocketAddr>,
    errors: usize,
}

fn set_reporting(socket: &Socket, is_on: bool) {
    // The second fails on an IPv4 socket, which has no need of it.
    let _ = setsockopt(socket, sockopt::Ipv4RecvErr, &is_on);
    let _ = setsockopt(socket, sockopt::Ipv6RecvErr, &is_on);
}

/// The destination of the packet that caused the next error, if the error is that its port is closed.
fn next_error(socket: &Socket) -> nix::Result<Option<SocketAddr>> {
    // qemu-user makes no call if there is no buffer, and reports success.
    let (mut control, mut buffers) = ([0u8; 256], [IoSliceMut::new(&mut [])]);
    let flags = MsgFlags::MSG_ERRQUEUE;
    let message =
        recvmsg::<SockaddrStorage>(socket.as_raw_fd(), &mut buffers, Some(&mut control), flags)?;
    let is_refusal = |part| {
        matches!(part, ControlMessageOwned::Ipv4RecvErr(error, _) | ControlMessageOwned::Ipv6RecvErr(error, _)
            if error.ee_errno == libc::ECONNREFUSED as u32)
    };
    let is_closed = message.cmsgs().into_iter().flatten().any(is_refusal);
    Ok(message.address.filter(|_| is_closed).and_then(|address| {
        let v4 = address.as_sockaddr_in().map(|v4| SocketAddr::from(*v4));
        v4.or(address.as_sockaddr_in6().map(|v6| SocketAddr::from(*v6)))
    }))
}

impl ClosedPorts {
    pub fn new(socket: &Socket) -> Self {
        set_reporting(socket, true);
        Self { peers: HashSet::default(), errors: 0 }
    }

    /// Empties the socket's error queue. True if it held anything.
    pub fn read(&mut self, socket: &Socket) -> bool {
        let before = self.errors;
        while let Ok(peer) = next_error(socket) {
            self.peers.extend(peer.map(super::canonical));
            self.errors += 1;
            if self.errors >= MAX_ERRORS {
                set_reporting(socket, false);
                break;
            }
        }
        self.errors > before
    }

    pub fn take(&mut self, socket: &Socket) -> HashSet<SocketAddr> {
        self.read(socket);
        if std::mem::take(&mut self.errors) >= MAX_ERRORS {
            set_reporting(socket, true);
        }
        std::mem::take(&mut self.peers)
    }
}
