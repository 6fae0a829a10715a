//! Small services of the kernel and the C library.

#![allow(unsafe_code, reason = "no safe wrapper has these calls")]

use minimalt_proto::Time;
use mio::Poll;
use nix::time::{ClockId, clock_gettime};
use std::os::fd::AsRawFd;
use std::time::Duration;

/// The most that the kernel allows without privilege.
const PACKETS_PER_PASS: u16 = 64;

/// The clock of the gate and the protocol. It counts suspended time.
pub fn now() -> Time {
    let since_boot = clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has this clock");
    Time::ZERO + Duration::from(since_boot)
}

/// Returns the free pages of every thread's heap to the system.
pub fn trim_heap() {
    // SAFETY: it has no preconditions.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Makes each wait in `poll` begin by polling the driver for up to `span`. It has no effect before
/// Linux 6.9, or if the driver gives its sockets no NAPI ID.
pub fn set_busy_poll(poll: &Poll, span: Duration) {
    /// `struct epoll_params`.
    #[repr(C)]
    struct Parameters {
        microseconds: u32,
        budget: u16,
        prefer_and_padding: [u8; 2],
    }
    let parameters = Parameters {
        microseconds: span.as_micros() as u32,
        budget: PACKETS_PER_PASS,
        prefer_and_padding: [0; 2],
    };
    // SAFETY: the request is EPIOCSPARAMS, which reads one such struct.
    unsafe {
        libc::ioctl(poll.as_raw_fd(), libc::_IOW::<Parameters>(0x8a, 1), &raw const parameters)
    };
}

pub(crate) fn has_unsent_bytes(socket: &impl AsRawFd) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one int.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    result != 0 || bytes != 0
}

/// Whether the process was told to ignore this signal, as by `nohup`.
pub fn is_signal_ignored(signal: libc::c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Lets a signal that was caught take its default action, so that the parent sees the real cause.
pub fn raise_with_default_action(signal: libc::c_int) {
    // SAFETY: the default action runs no code of this process.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
