//! The workloads' service: one thread, and one `epoll`.

use crate::{BLOCK, BULK, BULK_END, Layer, POLL_FOR, REPLY};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use slab::Slab;
use socket2::{SockAddr, Socket, Type};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

const LISTENER: Token = Token(usize::MAX - 1);
/// Wake the poll with this to end [`serve`].
pub const STOP: Token = Token(usize::MAX);

pub fn listen(address: &SockAddr) -> io::Result<Socket> {
    let listener = Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?;
    if !address.is_unix() {
        listener.set_tcp_nodelay(true)?;
    }
    listener.bind(address).and_then(|()| listener.listen(4096))?;
    Ok(listener)
}

pub(crate) fn watch(
    poll: &Poll,
    socket: &impl AsRawFd,
    token: Token,
    interest: Interest,
) -> io::Result<()> {
    poll.registry().register(&mut SourceFd(&socket.as_raw_fd()), token, interest)
}

/// What the service says to one caller.
#[derive(Default)]
pub struct Responder {
    bulk_bytes: u64,
    receipt: [u8; 8],
}

impl Responder {
    /// A request is one write, and so one read.
    pub fn answer(&mut self, read: &[u8]) -> Option<&[u8]> {
        match *read.last()? {
            BULK => {
                self.bulk_bytes += read.len() as u64;
                None
            }
            BULK_END => {
                self.receipt =
                    (std::mem::take(&mut self.bulk_bytes) + read.len() as u64 - 1).to_be_bytes();
                Some(&self.receipt)
            }
            _ => Some(&REPLY),
        }
    }
}

pub fn serve(poll: Poll, listener: &Socket, layer: &impl Layer) -> io::Result<()> {
    run(poll, listener, layer, Duration::ZERO)
}

pub fn serve_polling(poll: Poll, listener: &Socket, layer: &impl Layer) -> io::Result<()> {
    run(poll, listener, layer, POLL_FOR)
}

fn run(mut poll: Poll, listener: &Socket, layer: &impl Layer, spin: Duration) -> io::Result<()> {
    let mut worked_at = Instant::now();
    let (mut events, mut callers, mut buffer) =
        (Events::with_capacity(256), Slab::new(), vec![0; BLOCK]);
    watch(&poll, listener, LISTENER, Interest::READABLE)?;
    loop {
        let timeout = (worked_at.elapsed() < spin).then_some(Duration::ZERO);
        poll.poll(&mut events, timeout).or_else(|error| {
            if error.kind() == io::ErrorKind::Interrupted { Ok(()) } else { Err(error) }
        })?;
        match events.is_empty() {
            true => std::thread::yield_now(),
            false => worked_at = Instant::now(),
        }
        for event in &events {
            match event.token() {
                STOP => return Ok(()),
                LISTENER => {
                    while let Ok((socket, _)) =
                        listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)
                    {
                        watch(&poll, &socket, Token(callers.vacant_key()), Interest::READABLE)?;
                        callers.insert((layer.wrap(socket)?, Responder::default()));
                    }
                }
                Token(key) => {
                    let (stream, responder) = &mut callers[key];
                    if !attend(stream, responder, &mut buffer, event.is_read_closed()) {
                        callers.remove(key);
                    }
                }
            }
        }
    }
}

/// False once the caller has finished.
fn attend(
    stream: &mut (impl Read + Write),
    responder: &mut Responder,
    buffer: &mut [u8],
    hung_up: bool,
) -> bool {
    loop {
        match stream.read(buffer) {
            Ok(0) => return false,
            Ok(len) => {
                match responder.answer(&buffer[..len]).map(|reply| stream.write_all(reply)) {
                    Some(Err(_)) => return false,
                    Some(Ok(())) if !hung_up => return true,
                    _ => {}
                }
            }
            Err(error) => return error.kind() == io::ErrorKind::WouldBlock,
        }
    }
}
