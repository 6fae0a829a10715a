//! A layer that polls its socket where another would sleep.

use crate::{Layer, PATIENCE};
use socket2::Socket;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Instant;

/// For a client's serial workloads. A server polls by [`crate::server::serve_polling`].
pub struct Polling<T>(pub T);

impl<L: Layer> Layer for Polling<L> {
    type Stream = Polling<L::Stream>;
    const POLLS: bool = true;

    fn wrap(&self, socket: Socket) -> io::Result<Self::Stream> {
        self.0.wrap(socket).map(Polling)
    }
}

fn retry<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let started = Instant::now();
    loop {
        match attempt() {
            // The link's NAPI thread needs this core to deliver the answer.
            Err(error) if error.kind() == ErrorKind::WouldBlock && started.elapsed() < PATIENCE => {
                std::thread::yield_now()
            }
            result => return result,
        }
    }
}

impl<S: Read> Read for Polling<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        retry(|| self.0.read(buffer))
    }
}

impl<S: Write> Write for Polling<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        retry(|| self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        retry(|| self.0.flush())
    }
}

impl<S: AsRawFd> AsRawFd for Polling<S> {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
