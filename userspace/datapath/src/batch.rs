//! Changes many entries of `mlt_tunnels` in one system call, which aya cannot.

use crate::maps::TunnelValue;
use std::os::fd::{AsRawFd, OwnedFd};

const BPF_MAP_UPDATE_BATCH: libc::c_int = 26;
const BPF_MAP_DELETE_BATCH: libc::c_int = 27;

/// The `batch` member of `bpf_attr`, without the flags, which the kernel takes as zero.
#[repr(C)]
struct Request {
    cursors: [u64; 2],
    keys: u64,
    values: u64,
    count: u32,
    map: u32,
}

pub(crate) struct TunnelMap(OwnedFd);

impl TunnelMap {
    /// `map` must be `mlt_tunnels`.
    pub fn new(map: OwnedFd) -> Self {
        Self(map)
    }

    /// Returns how many were set before the first that failed.
    pub fn set(&self, keys: &[u64], values: &[TunnelValue]) -> usize {
        assert_eq!(keys.len(), values.len());
        self.run(BPF_MAP_UPDATE_BATCH, keys, values)
    }

    /// Passes over any that is not there, as after someone has deleted it by hand.
    pub fn remove(&self, mut keys: &[u64]) {
        while !keys.is_empty() {
            let done = self.run(BPF_MAP_DELETE_BATCH, keys, &[]);
            keys = keys.get(done + 1..).unwrap_or_default();
        }
    }

    fn run(&self, command: libc::c_int, keys: &[u64], values: &[TunnelValue]) -> usize {
        let mut request = Request {
            cursors: [0; 2],
            keys: keys.as_ptr() as u64,
            values: values.as_ptr() as u64,
            count: keys.len() as u32,
            map: self.0.as_raw_fd() as u32,
        };
        // SAFETY: the kernel reads `count` keys, and for an update as many values, of this map's
        // sizes. It writes only `count`.
        let result = unsafe {
            libc::syscall(libc::SYS_bpf, command, &raw mut request, size_of::<Request>())
        };
        // A call that fails before it starts leaves the count alone.
        if result == 0 || (request.count as usize) < keys.len() {
            request.count as usize
        } else {
            0
        }
    }
}
