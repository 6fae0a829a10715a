//! Who holds the process's descriptors. All workers draw on one limit, so a newcomer on one worker
//! may have to take the place of a connection on another.

use minimalt_proto::{ConnectionKey, Holder, Holdings, Time};
use minimalt_rpc::{Code, Refusal};
use parking_lot::{Mutex, MutexGuard};
use slotmap::SecondaryMap;
use socket2::Socket;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};

const MAX_RESERVE: u64 = 256;

/// A connection, and the worker that has it.
pub type Holding = (usize, ConnectionKey);

/// What a worker gives up for a newcomer.
#[derive(Clone, Copy)]
pub enum Victim {
    Connection(ConnectionKey),
    PendingRequest,
}

pub struct Descriptors {
    /// One for each worker, so that they contend only during a snapshot.
    holders: Vec<Mutex<SecondaryMap<ConnectionKey, Holder>>>,
    /// Some uid has more pending requests than a slow caller would.
    has_excess_requests: AtomicBool,
    /// Keep the numbers that victims on other workers have freed, so that a hog cannot take them back.
    placeholders: Mutex<Vec<mio::Registry>>,
}

impl Descriptors {
    pub fn new(workers: usize) -> Self {
        Self {
            holders: (0..workers).map(|_| Mutex::default()).collect(),
            has_excess_requests: false.into(),
            placeholders: Mutex::default(),
        }
    }

    pub fn add(&self, (worker, connection): Holding, holder: Holder) {
        self.holders[worker].lock().insert(connection, holder);
    }

    /// False if it had ended, or had been chosen as a victim.
    pub fn remove(&self, (worker, connection): Holding) -> bool {
        self.holders[worker].lock().remove(connection).is_some()
    }

    pub fn count(&self, worker: usize) -> usize {
        self.holders[worker].lock().len()
    }

    pub fn snapshot(&self, now: Time, workers: std::ops::Range<usize>) -> Holdings<Holding> {
        let of_worker = |worker: usize| -> Vec<_> {
            self.holders[worker].lock().iter().map(|(key, by)| (*by, (worker, key))).collect()
        };
        Holdings::snapshot(now, workers.flat_map(of_worker))
    }

    pub fn has_excess_requests(&self) -> bool {
        self.has_excess_requests.load(Ordering::Relaxed)
    }

    pub fn set_has_excess_requests(&self, value: bool) {
        self.has_excess_requests.store(value, Ordering::Relaxed);
    }

    pub fn placeholders(&self) -> MutexGuard<'_, Vec<mio::Registry>> {
        self.placeholders.lock()
    }
}

/// Linux gives out the lowest free descriptor, so a new one's number tells how many are in use.
#[derive(Clone, Copy)]
pub struct DescriptorLimit(u64);

impl DescriptorLimit {
    /// It can be changed from outside.
    pub fn current() -> Self {
        use nix::sys::resource::{Resource, getrlimit};
        Self(getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft))
    }

    fn reserve(self) -> u64 {
        (self.0 / 8).min(MAX_RESERVE)
    }

    pub fn is_below_reserve(self, descriptor: &impl AsRawFd) -> bool {
        (descriptor.as_raw_fd() as u64) < self.0 - self.reserve()
    }

    /// A socket that has waited may have its number from a burst that is over, so this renumbers it.
    pub fn stays_in_reserve(self, socket: &mut Socket) -> bool {
        if !self.is_below_reserve(socket) {
            renumber(socket);
        }
        !self.is_below_reserve(socket)
    }

    /// The last half of the reserve is the admins', and the daemon's own.
    pub fn stays_in_admin_reserve(self, socket: &mut Socket) -> bool {
        self.stays_in_reserve(socket) && socket.as_raw_fd() as u64 >= self.0 - self.reserve() / 2
    }
}

pub fn out_of_descriptors() -> Refusal {
    Code::Busy.because("the daemon is out of file descriptors; raise its limit")
}

/// Takes a lower descriptor if one is free, such as that of a socket that was just evicted.
pub fn renumber(socket: &mut Socket) {
    if let Some(lower) =
        socket.try_clone().ok().filter(|lower| lower.as_raw_fd() < socket.as_raw_fd())
    {
        *socket = lower;
    }
}

/// How many descriptors this process has room for before the kernel must grow its table.
pub fn table_size() -> u32 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    status.lines().find_map(|line| line.strip_prefix("FDSize:")?.trim().parse().ok()).unwrap_or(0)
}

/// In a process with threads, each doubling of the table waits for the kernel's RCU.
pub fn grow_table(size: u32) {
    use nix::fcntl::{FcntlArg, fcntl};
    let last = u64::from(size).min(DescriptorLimit::current().0).saturating_sub(1);
    if let Ok(copy) = fcntl(std::io::stderr(), FcntlArg::F_DUPFD_CLOEXEC(last as i32)) {
        let _ = nix::unistd::close(copy);
    }
}
