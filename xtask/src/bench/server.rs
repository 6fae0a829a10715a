//! The service that every transport reaches: the same code over TCP and a Unix socket.

use anyhow::Result;
use minimalt_lab::Namespace;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use slab::Slab;
use socket2::{SockAddr, Socket, Type};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::thread::JoinHandle;

/// The paper's exchange.
pub const REQUEST: [u8; 28] = [b'Q'; 28];
pub const REPLY: [u8; 58] = [b'A'; 58];
/// Bytes of a bulk transfer, which get no reply.
pub const BULK: u8 = b'B';
pub const BLOCK: usize = 256 * 1024;

const LISTENER: Token = Token(usize::MAX - 1);
const STOP: Token = Token(usize::MAX);

pub struct Server {
    stop: Waker,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    pub fn start(namespace: &Namespace, address: &SockAddr) -> Result<Self> {
        let listener =
            namespace.enter(|| Socket::new(address.domain(), Type::STREAM.nonblocking(), None))?;
        if !address.is_unix() {
            listener.set_tcp_nodelay(true)?;
        }
        listener.bind(address).and_then(|()| listener.listen(4096))?;
        let (poll, namespace) = (Poll::new()?, namespace.clone());
        let stop = Waker::new(poll.registry(), STOP)?;
        let thread = std::thread::spawn(move || {
            namespace.join();
            serve(poll, &listener).expect("the benchmark's server fails");
        });
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.stop.wake();
        self.thread.take().map(JoinHandle::join);
    }
}

pub fn watch(poll: &Poll, socket: &Socket, token: Token) -> io::Result<()> {
    poll.registry().register(&mut SourceFd(&socket.as_raw_fd()), token, Interest::READABLE)
}

fn serve(mut poll: Poll, listener: &Socket) -> io::Result<()> {
    let (mut events, mut callers, mut buffer) =
        (Events::with_capacity(256), Slab::new(), vec![0; BLOCK]);
    watch(&poll, listener, LISTENER)?;
    loop {
        poll.poll(&mut events, None).or_else(|error| {
            if error.kind() == io::ErrorKind::Interrupted { Ok(()) } else { Err(error) }
        })?;
        for event in &events {
            match event.token() {
                STOP => return Ok(()),
                LISTENER => {
                    while let Ok((socket, _)) =
                        listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)
                    {
                        watch(&poll, &socket, Token(callers.vacant_key()))?;
                        callers.insert(socket);
                    }
                }
                Token(key) if !answer(&callers[key], &mut buffer, event.is_read_closed()) => {
                    drop(callers.remove(key))
                }
                Token(_) => {}
            }
        }
    }
}

/// False once the caller has finished. A request is one write, and so one read.
fn answer(mut socket: &Socket, buffer: &mut [u8], hung_up: bool) -> bool {
    loop {
        match socket.read(buffer) {
            Ok(0) => return false,
            Ok(_) if buffer[0] == BULK => {}
            Ok(_) if socket.send(&REPLY).is_err() => return false,
            Ok(_) if hung_up => {}
            Ok(_) => return true,
            Err(error) => return error.kind() == io::ErrorKind::WouldBlock,
        }
    }
}
