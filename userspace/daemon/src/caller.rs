//! A local application that has made its request.

use minimalt_api::{Connect, Mode};
use minimalt_proto::ServiceName;
use minimalt_rpc::Refusal;
use minimalt_runtime::engine::Plaintext;
use minimalt_sodium::SigningKey;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::Socket;
use std::os::fd::AsFd;
use std::sync::Arc;
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::mpsc;

pub struct Caller {
    pub socket: Socket,
    pub uid: u32,
    pub mode: Mode,
    /// What it sent after the line.
    pub early: Plaintext,
    /// It came to a `forward`'s listener, and knows nothing of the API.
    pub via: Option<Arc<Forward>>,
}

impl Caller {
    pub fn refuse(&self, refusal: &Refusal) {
        match &self.via {
            Some(forward) => forward.report(refusal),
            None => _ = send_line(&self.socket, &refusal.to_line()),
        }
    }
}

/// A CONNECT, checked against the policy.
pub struct ConnectOptions {
    pub service: ServiceName,
    pub user: Option<Arc<SigningKey>>,
    pub own_tunnel: bool,
}

/// Where the callers of a listener go, whose socket an admin has handed over.
pub struct Forward {
    pub to: Connect,
    pub uid: u32,
    /// Why connections failed, for its owner's log.
    pub reports: mpsc::Sender<String>,
}

impl Forward {
    pub fn report(&self, failure: impl std::fmt::Display) {
        if let Ok(room) = self.reports.try_reserve() {
            room.send(failure.to_string());
        }
    }

    pub fn has_ended(&self) -> bool {
        self.reports.is_closed()
    }
}

/// For the first line on a socket, which always fits its buffer. False if the other end has gone.
pub fn send_line(socket: &Socket, line: &str) -> bool {
    socket.send_with_flags(line.as_bytes(), libc::MSG_NOSIGNAL).is_ok_and(|sent| sent == line.len())
}

pub fn has_hung_up(socket: impl AsFd) -> bool {
    poll(&mut [PollFd::new(socket.as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(1)
}

/// Waits for a full close. Shells and netcat half-close when their input ends, and mean nothing by it.
pub async fn until_closed(stream: &UnixStream) {
    let hung_up = || has_hung_up(stream).then_some(()).ok_or(std::io::ErrorKind::WouldBlock.into());
    // Readability would stay set after a half-close; writability comes again with the hang-up.
    let _ = stream.async_io(Interest::WRITABLE, hung_up).await;
}
