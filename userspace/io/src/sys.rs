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
