//! The BPF commands that aya lacks, or does not offer for a bare descriptor.

#![allow(unsafe_code, reason = "it wraps bpf(2)")]

use crate::AttachMode;
use aya::maps::MapData;
use minimalt_io::bindings::mlt_tunnel;
use nix::errno::Errno;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const BPF_OBJ_PIN: libc::c_int = 6;
const BPF_MAP_UPDATE_BATCH: libc::c_int = 26;
const BPF_MAP_DELETE_BATCH: libc::c_int = 27;
const BPF_LINK_CREATE: libc::c_int = 28;
const BPF_LINK_UPDATE: libc::c_int = 29;
const BPF_XDP: u32 = 37;

/// # Safety
///
/// `request` must be the start of that command's member of `bpf_attr`, with valid pointers. The
/// kernel takes the rest as zero.
unsafe fn bpf<T>(command: libc::c_int, request: &mut T) -> io::Result<libc::c_long> {
    // SAFETY: the caller has checked the request.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(request), size_of::<T>())
    };
    Ok(Errno::result(result)?)
}

/// The program stays for as long as the link is open. aya would silently fall back to a netlink
/// attachment, which outlives the process and can replace another program.
pub(crate) fn link(program: BorrowedFd, device: u32, mode: AttachMode) -> io::Result<OwnedFd> {
    let mut request = [program.as_raw_fd() as u32, device, BPF_XDP, mode.flag()];
    // SAFETY: these are the first four fields of `link_create`, which returns a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(bpf(BPF_LINK_CREATE, &mut request)? as i32) })
}

/// Swaps the program between two packets. Unlike attaching, it needs no privilege and resets no NIC.
pub(crate) fn update_link(link: BorrowedFd, program: BorrowedFd) -> io::Result<()> {
    let mut request = [link.as_raw_fd() as u32, program.as_raw_fd() as u32];
    // SAFETY: these are the first two fields of `link_update`.
    unsafe { bpf(BPF_LINK_UPDATE, &mut request) }.map(drop)
}

pub(crate) fn pin(object: BorrowedFd, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let mut request = [path.as_ptr() as u64, object.as_raw_fd() as u64];
    // SAFETY: these are the path, descriptor and flags on a little-endian host.
    unsafe { bpf(BPF_OBJ_PIN, &mut request) }.map(drop)
}

/// `mlt_tunnels`, or another map with its sizes.
pub(crate) struct TunnelMap(OwnedFd);

impl TunnelMap {
    pub fn new(map: &MapData) -> io::Result<Self> {
        let info = map.info().map_err(io::Error::other)?;
        assert_eq!((info.key_size(), info.value_size() as usize), (8, size_of::<mlt_tunnel>()));
        map.fd().as_fd().try_clone_to_owned().map(Self)
    }

    /// Sets entries, or with no `values` deletes them. Returns how many were done before the first
    /// that failed.
    pub fn change(&self, keys: &[u64], values: Option<&[mlt_tunnel]>) -> usize {
        assert!(values.is_none_or(|values| values.len() == keys.len()));
        let (command, values) = values
            .map_or((BPF_MAP_DELETE_BATCH, 0), |all| (BPF_MAP_UPDATE_BATCH, all.as_ptr() as u64));
        let count_and_map = keys.len() as u64 | (self.0.as_raw_fd() as u64) << 32;
        let mut request = [0, 0, keys.as_ptr() as u64, values, count_and_map];
        // SAFETY: this is `batch` on a little-endian host. The kernel reads `count` keys and values of
        // the sizes that `new` checked, and writes only `count`.
        let result = unsafe { bpf(command, &mut request) };
        let count = request[4] as u32 as usize;
        // A call that fails before it starts leaves the count unchanged.
        if result.is_ok() || count < keys.len() { count } else { 0 }
    }
}
