//! The workloads' client side: the same code over TCP and the daemon's API socket.

use super::server::{BLOCK, BULK, REPLY, REQUEST, watch};
use anyhow::{Result, ensure};
use minimalt_lab::PATIENCE;
use mio::{Events, Poll, Token};
use socket2::{SockAddr, Socket, Type};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::time::{Duration, Instant};

/// How to reach the service.
#[derive(Clone)]
pub struct Way {
    pub address: SockAddr,
    /// The API's CONNECT line, or nothing.
    pub line: String,
}

impl Way {
    fn socket(&self, kind: Type) -> io::Result<Socket> {
        let socket = Socket::new(self.address.domain(), kind, None)?;
        if !self.address.is_unix() {
            socket.set_tcp_nodelay(true)?;
        }
        Ok(socket)
    }

    fn opening(&self) -> Vec<u8> {
        [self.line.as_bytes(), &REQUEST].concat()
    }

    /// A new connection, and one exchange on it.
    pub fn open(&self, patience: Option<Duration>) -> Result<Socket> {
        let mut socket = self.socket(Type::STREAM)?;
        if patience.is_some() {
            socket.set_read_timeout(patience)?;
        }
        socket.connect(&self.address)?;
        socket.write_all(&self.opening())?;
        let mut reply = Reply::new();
        while !reply.read(&socket)? {}
        Ok(socket)
    }
}

/// The service's reply, after the API's OK line if there is one.
struct Reply {
    bytes: [u8; 512],
    len: usize,
}

impl Reply {
    fn new() -> Self {
        Self { bytes: [0; 512], len: 0 }
    }

    /// True once it is whole.
    fn read(&mut self, mut socket: &Socket) -> io::Result<bool> {
        match socket.read(&mut self.bytes[self.len..])? {
            0 => Err(io::Error::other(format!(
                "no reply: {}",
                String::from_utf8_lossy(&self.bytes[..self.len])
            ))),
            len => {
                self.len += len;
                Ok(self.bytes[..self.len].ends_with(&REPLY))
            }
        }
    }
}

pub fn exchange(mut socket: &Socket) -> io::Result<()> {
    socket.write_all(&REQUEST)?;
    socket.read_exact(&mut [0; REPLY.len()])
}

/// How often `step` runs in a second.
fn rate(span: Duration, mut step: impl FnMut() -> Result<usize>) -> Result<f64> {
    let (started, mut count) = (Instant::now(), 0);
    while started.elapsed() < span {
        count += step()?;
    }
    Ok(count as f64 / started.elapsed().as_secs_f64())
}

/// The service closes when it has read the last byte of a bulk transfer.
pub fn wait_until_read(mut socket: &Socket) -> Result<()> {
    socket.shutdown(Shutdown::Write)?;
    ensure!(socket.read(&mut [0])? == 0, "the service answered a bulk transfer");
    Ok(())
}

pub fn bulk(way: &Way, span: Duration) -> Result<f64> {
    let (mut socket, block) = (way.open(Some(PATIENCE))?, vec![BULK; BLOCK]);
    let (started, mut bytes) = (Instant::now(), 0);
    while started.elapsed() < span {
        socket.write_all(&block)?;
        bytes += BLOCK;
    }
    wait_until_read(&socket)?;
    Ok(8.0 * bytes as f64 / 1e9 / started.elapsed().as_secs_f64())
}

pub fn exchanges(way: &Way, span: Duration) -> Result<f64> {
    let socket = way.open(Some(PATIENCE))?;
    rate(span, || Ok(exchange(&socket).map(|()| 1)?))
}

/// Each is a new connection, one exchange and a close.
pub fn connections<const AT_ONCE: usize>(way: &Way, span: Duration) -> Result<f64> {
    if AT_ONCE == 1 {
        return rate(span, || way.open(None).map(|_| 1));
    }
    let (mut poll, mut events, opening) =
        (Poll::new()?, Events::with_capacity(AT_ONCE), way.opening());
    let start = |poll: &Poll, index| -> io::Result<_> {
        let socket = way.socket(Type::STREAM.nonblocking())?;
        // On a veth a TCP handshake is nearly always over when connect returns.
        let _in_progress = socket.connect(&way.address);
        while socket.send(&opening).map(|_| false).or_else(|error| {
            if error.kind() == io::ErrorKind::WouldBlock { Ok(true) } else { Err(error) }
        })? {
            std::thread::yield_now();
        }
        watch(poll, &socket, Token(index))?;
        Ok((socket, Reply::new()))
    };
    let mut open: Vec<_> =
        (0..AT_ONCE).map(|index| start(&poll, index)).collect::<Result<_, _>>()?;
    rate(span, || {
        poll.poll(&mut events, Some(PATIENCE))?;
        ensure!(!events.is_empty(), "no connection gets a reply");
        let mut finished = 0;
        for Token(index) in events.iter().map(mio::event::Event::token) {
            let (socket, reply) = &mut open[index];
            match reply.read(socket) {
                Ok(true) => (open[index], finished) = (start(&poll, index)?, finished + 1),
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error.into()),
                _ => {}
            }
        }
        Ok(finished)
    })
}
