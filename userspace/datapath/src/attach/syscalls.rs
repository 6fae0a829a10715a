//! The BPF commands that aya does not offer for a bare descriptor.

use super::AttachMode;
use nix::errno::Errno;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const BPF_OBJ_PIN: libc::c_int = 6;
const BPF_LINK_CREATE: libc::c_int = 28;
const BPF_XDP: u32 = 37;

/// The program stays for as long as the link is open. aya would fall back in silence to a netlink
/// attachment, which outlives the process and can replace another program.
pub(super) fn link(program: BorrowedFd, device: u32, mode: AttachMode) -> io::Result<OwnedFd> {
    let request: [u32; 4] = [program.as_raw_fd() as u32, device, BPF_XDP, mode.flag()];
    // SAFETY: the request is the first four fields of bpf_attr's link_create, and the kernel takes
    // the rest as zero.
    let link = Errno::result(unsafe {
        libc::syscall(libc::SYS_bpf, BPF_LINK_CREATE, &request, size_of_val(&request))
    })?;
    // SAFETY: the call returned a new descriptor that nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(link as i32) })
}

pub(super) fn pin(object: BorrowedFd, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let request = [path.as_ptr().expose_provenance() as u64, object.as_raw_fd() as u64];
    // SAFETY: the request is bpf_attr's path, descriptor and flags on a little-endian host, and the
    // path outlives the call.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_bpf, BPF_OBJ_PIN, &request, size_of_val(&request))
    })?;
    Ok(())
}
