//! The workloads' client side.

use crate::server::watch;
use crate::{AT_ONCE, BLOCK, BULK, BULK_END, Layer, PATIENCE, PEERS, Plain, REPLY, REQUEST};
use crate::{Sample, Stopwatch, Workload, warm_up};
use anyhow::{Result, ensure};
use mio::{Events, Interest, Poll, Token};
use socket2::{SockAddr, Socket, Type};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

/// How to reach the service.
#[derive(Clone)]
pub struct Way {
    pub address: SockAddr,
    /// The API's CONNECT line, or nothing.
    pub line: String,
}

impl Way {
    pub fn tcp(address: impl Into<SocketAddr>) -> Self {
        Self { address: address.into().into(), line: String::new() }
    }

    fn socket(&self, kind: Type) -> io::Result<Socket> {
        let socket = Socket::new(self.address.domain(), kind, None)?;
        if !self.address.is_unix() {
            socket.set_tcp_nodelay(true)?;
        }
        Ok(socket)
    }

    fn start_connecting(&self) -> io::Result<Socket> {
        let socket = self.socket(Type::STREAM.nonblocking())?;
        match socket.connect(&self.address) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(socket),
        }
    }

    fn opening(&self) -> Vec<u8> {
        [self.line.as_bytes(), &REQUEST].concat()
    }

    /// A new connection, and one exchange on it.
    pub fn open(&self, patience: Option<Duration>) -> Result<Socket> {
        self.open_with(&Plain, patience.unwrap_or(PATIENCE), None)
    }

    fn open_with<L: Layer>(
        &self,
        layer: &L,
        to_read: Duration,
        to_write: Option<Duration>,
    ) -> Result<L::Stream> {
        let socket =
            if L::POLLS { self.start_connecting()? } else { self.connect(to_read, to_write)? };
        self.greet(layer, socket)
    }

    fn connect(&self, to_read: Duration, to_write: Option<Duration>) -> io::Result<Socket> {
        let socket = self.socket(Type::STREAM)?;
        socket.set_read_timeout(Some(to_read))?;
        if to_write.is_some() {
            socket.set_write_timeout(to_write)?;
        }
        socket.connect(&self.address).map(|()| socket)
    }

    fn greet<L: Layer>(&self, layer: &L, socket: Socket) -> Result<L::Stream> {
        let (mut stream, mut reply) = (layer.wrap(socket)?, Reply::new());
        stream.write_all(&self.opening())?;
        while !reply.read(&mut stream)? {}
        Ok(stream)
    }

    /// Runs for `span`, and at least once.
    pub fn run(&self, layer: &impl Layer, workload: Workload, span: Duration) -> Result<Sample> {
        let lasting = || self.open_with(layer, PATIENCE, Some(PATIENCE));
        match workload {
            Workload::Tunnels | Workload::Connections => {
                repeat(span, || self.open_with(layer, PATIENCE, None).map(drop))
            }
            Workload::Parallel => parallel(self, layer, AT_ONCE, span),
            Workload::Exchanges => {
                let mut stream = lasting()?;
                repeat(span, || Ok(exchange(&mut stream)?))
            }
            Workload::Peers => {
                let open = |_| {
                    let socket = self.connect(PATIENCE, None)?;
                    let same = socket.try_clone()?;
                    let stream = self.greet(layer, socket)?;
                    anyhow::Ok(same.set_nonblocking(true).map(|()| stream)?)
                };
                exchange_at_once((0..PEERS).map(open).collect::<Result<_>>()?, span)
            }
            Workload::Bulk => {
                // A tunnel's congestion window is warm, so a new TCP connection's should be too.
                let mut stream = lasting()?;
                bulk(&mut stream, warm_up(span)).and_then(|_| bulk(&mut stream, span))
            }
        }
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
    fn read(&mut self, stream: &mut impl Read) -> io::Result<bool> {
        match stream.read(&mut self.bytes[self.len..])? {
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

pub fn exchange(mut stream: impl Read + Write) -> io::Result<()> {
    stream.write_all(&REQUEST)?;
    stream.read_exact(&mut [0; REPLY.len()])
}

fn repeat(span: Duration, mut step: impl FnMut() -> Result<()>) -> Result<Sample> {
    let (watch, mut times) = (Stopwatch::start()?, Vec::new());
    let mut now = watch.started;
    while times.is_empty() || now - watch.started < span {
        step()?;
        let began = std::mem::replace(&mut now, Instant::now());
        times.push(now - began);
    }
    watch.stop_with(times)
}

/// The service closes when it has read the last byte of a bulk transfer.
pub fn wait_until_read(mut socket: &Socket) -> Result<()> {
    socket.shutdown(Shutdown::Write)?;
    ensure!(socket.read(&mut [0])? == 0, "the service answered a bulk transfer");
    Ok(())
}

pub fn check_receipt(receipt: [u8; 8], sent: usize) -> Result<()> {
    let received = u64::from_be_bytes(receipt);
    ensure!(received == sent as u64, "the service got {received} of {sent} bytes");
    Ok(())
}

/// The clock runs until the service has the last byte.
fn bulk(mut stream: impl Read + Write, span: Duration) -> Result<Sample> {
    let (block, mut receipt) = (vec![BULK; BLOCK], [0; 8]);
    let (watch, mut bytes) = (Stopwatch::start()?, 0);
    while bytes == 0 || watch.started.elapsed() < span {
        stream.write_all(&block)?;
        bytes += BLOCK;
    }
    stream.write_all(&[BULK_END])?;
    stream.read_exact(&mut receipt)?;
    check_receipt(receipt, bytes)?;
    watch.stop(bytes)
}

struct Call<S> {
    stream: S,
    began: Instant,
    asked: bool,
    reply: Reply,
}

/// `None` if it would block.
fn attempt<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}

pub fn parallel<L: Layer>(way: &Way, layer: &L, at_once: usize, span: Duration) -> Result<Sample> {
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(at_once));
    let opening = way.opening();
    let start = |poll: &Poll, index| -> io::Result<_> {
        let began = Instant::now();
        let mut stream = layer.wrap(way.start_connecting()?)?;
        // On loopback a TCP handshake is over when connect returns. On a link it is not.
        let asked = attempt(stream.write_all(&opening))?.is_some();
        let interest =
            if asked { Interest::READABLE } else { Interest::READABLE | Interest::WRITABLE };
        watch(poll, &stream, Token(index), interest)?;
        Ok(Some(Call { stream, began, asked, reply: Reply::new() }))
    };
    let (stopwatch, mut started, mut times) = (Stopwatch::start()?, at_once, Vec::new());
    let mut calls: Vec<_> =
        (0..at_once).map(|index| start(&poll, index)).collect::<Result<_, _>>()?;
    while times.len() < started {
        poll.poll(&mut events, Some(PATIENCE))?;
        ensure!(!events.is_empty(), "no connection gets a reply");
        let go_on = stopwatch.started.elapsed() < span;
        for Token(index) in events.iter().map(mio::event::Event::token) {
            let Some(call) = &mut calls[index] else { continue };
            if !call.asked {
                call.asked = attempt(call.stream.write_all(&opening))?.is_some();
            } else if attempt(call.reply.read(&mut call.stream))? == Some(true) {
                times.push(call.began.elapsed());
                calls[index] = None;
                if go_on {
                    calls[index] = start(&poll, index)?;
                    started += 1;
                }
            }
        }
    }
    stopwatch.stop_with(times)
}

/// Each stream has made an exchange, and has just become non-blocking.
fn exchange_at_once(
    mut streams: Vec<impl Read + Write + AsRawFd>,
    span: Duration,
) -> Result<Sample> {
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(streams.len()));
    for (index, stream) in streams.iter().enumerate() {
        watch(&poll, stream, Token(index), Interest::READABLE)?;
    }
    let (stopwatch, mut started, mut times) = (Stopwatch::start()?, streams.len(), Vec::new());
    let ask = |stream: &mut dyn Write| {
        let began = Instant::now();
        stream.write_all(&REQUEST).map(|()| (began, Reply::new()))
    };
    let mut calls: Vec<_> = streams.iter_mut().map(|it| ask(it)).collect::<Result<_, _>>()?;
    while times.len() < started {
        poll.poll(&mut events, Some(PATIENCE))?;
        ensure!(!events.is_empty(), "no caller gets a reply");
        let go_on = stopwatch.started.elapsed() < span;
        for Token(index) in events.iter().map(mio::event::Event::token) {
            let (stream, (began, reply)) = (&mut streams[index], &mut calls[index]);
            if attempt(reply.read(stream))? == Some(true) {
                times.push(began.elapsed());
                if go_on {
                    calls[index] = ask(stream)?;
                    started += 1;
                }
            }
        }
    }
    stopwatch.stop_with(times)
}
