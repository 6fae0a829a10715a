//! A local application that has made its request.

use minimalt_api::Mode;
use minimalt_io::handover::{Shared, descriptor};
use minimalt_io::now;
use minimalt_proto::{RateLimiter, ServiceName, Time};
use minimalt_rpc::Refusal;
use minimalt_runtime::engine::Plaintext;
use minimalt_sodium::SigningKey;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use socket2::Socket;
use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use tokio::sync::Notify;

const MAX_WAITING_REPORTS: usize = 64;
const REPORT_RATE: RateLimiter = RateLimiter::per_second(5, 50);

#[derive(Serialize, Deserialize)]
pub struct Caller {
    #[serde(with = "descriptor")]
    pub socket: Socket,
    pub uid: u32,
    pub mode: Mode,
    /// What it sent after the line.
    pub early: Plaintext,
    /// It came to a `forward`'s listener, and knows nothing of the API.
    pub via: Option<Shared<Forward>>,
}

impl Caller {
    pub fn forwarded(socket: Socket, mode: Mode, forward: &Shared<Forward>) -> Self {
        let (uid, via) = (forward.uid, Some(forward.clone()));
        Self { socket, uid, mode, early: Plaintext::default(), via }
    }

    pub fn refuse(&self, refusal: &Refusal) {
        match &self.via {
            Some(forward) => forward.report(refusal),
            None => _ = send_line(&self.socket, &refusal.to_line()),
        }
    }
}

/// A CONNECT, checked against the policy.
#[derive(Serialize, Deserialize)]
pub struct ConnectOptions {
    pub service: ServiceName,
    #[serde(with = "minimalt_proto::snapshot::user_key")]
    pub user: Option<Arc<SigningKey>>,
    pub own_tunnel: bool,
}

/// The owner of a listener whose callers know nothing of the API: an admin's `forward`, or a table
/// of the configuration. Their connections end when it does.
#[derive(Default, Serialize, Deserialize)]
pub struct Forward {
    pub uid: u32,
    /// A table's failures go to the log.
    pub table: Option<String>,
    has_ended: AtomicBool,
    #[serde(skip)]
    reports: Mutex<(VecDeque<String>, Time)>,
    #[serde(skip)]
    changed: Notify,
}

impl Forward {
    pub fn new(uid: u32, table: Option<String>) -> Shared<Self> {
        Shared::new(Self { uid, table, ..Self::default() })
    }

    pub fn report(&self, failure: impl std::fmt::Display) {
        let (waiting, repaid_at) = &mut *self.reports.lock();
        let line = || failure.to_string().replace(char::is_control, " ");
        match &self.table {
            Some(table) if REPORT_RATE.take(repaid_at, now()) => {
                tracing::warn!("[{table}]: {}", line())
            }
            None if waiting.len() < MAX_WAITING_REPORTS => {
                waiting.push_back(line());
                self.changed.notify_waiters();
            }
            _ => {}
        }
    }

    async fn until<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            match check() {
                Some(found) => return found,
                None => changed.await,
            }
        }
    }

    pub async fn next_report(&self) -> String {
        self.until(|| self.reports.lock().0.pop_front()).await
    }

    /// The workers must be told.
    pub fn end(&self) {
        self.has_ended.store(true, SeqCst);
        self.changed.notify_waiters();
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    pub async fn ended(&self) {
        self.until(|| self.has_ended().then_some(())).await
    }
}

/// For the first line on a socket, which always fits its buffer. False if the other end has gone.
pub fn send_line(socket: &Socket, line: &str) -> bool {
    socket.send_with_flags(line.as_bytes(), libc::MSG_NOSIGNAL).is_ok_and(|sent| sent == line.len())
}

pub fn has_hung_up(socket: impl AsFd) -> bool {
    poll(&mut [PollFd::new(socket.as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(1)
}
