//! Lets a thread that waits in epoll run the driver's receive work itself.

use mio::Poll;
use std::os::fd::AsRawFd;
use std::time::Duration;

/// The most that the kernel allows without privilege.
const PACKETS_PER_PASS: u16 = 64;

/// Each wait begins with up to this long of polling. It needs Linux 6.9, and a driver that names its
/// queues to sockets; without those nothing changes.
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
