//! Accepts TCP connections. No gate in the kernel covers them, so they have limits of their own.

use super::{MAX_ACCEPTED, Outbox, PREAMBLE, Terminal, pump, tune, until_unchanged};
use foldhash::HashMap;
use ipnet::IpNet;
use minimalt_io::{allow_absent_address, now};
use minimalt_proto::{Path, RateLimiter, Time, Via};
use nix::sys::resource::{Resource, getrlimit};
use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

const MAX_FROM_ONE_SOURCE: usize = 256;
const ACCEPT_RATE: RateLimiter = RateLimiter::per_second(2000, 2000);
const BACKLOG: i32 = 1024;
const PAUSE: Duration = Duration::from_millis(10);
/// What a connection may take until a packet has been sent to it, which shows that it passes the gate.
const STRANGER_TIMEOUT: Duration = Duration::from_secs(5);
const STRANGER_PACKETS: u64 = 256;
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);

pub fn bind_tcp(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    allow_absent_address(&socket, address)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// The connection names both ends, so the path needs no local address.
pub(in crate::engine) fn accepted_path(peer: SocketAddr) -> Path {
    let remote = SocketAddr::new(peer.ip().to_canonical(), peer.port());
    Path { local: Ipv4Addr::UNSPECIFIED.into(), remote, via: Via::TcpServer }
}

#[derive(Default)]
struct Open {
    count: usize,
    by_source: HashMap<IpNet, usize>,
    /// The oldest first, each with the signal that ends it.
    strangers: BTreeMap<u64, Arc<Notify>>,
    serial: u64,
    repaid_at: Time,
}

/// Holds all of a host's listeners to one set of limits.
pub struct TcpAcceptor {
    open: Mutex<Open>,
    limit: usize,
    /// Connections that were closed for a limit, or for not speaking the protocol.
    refused: AtomicU64,
}

/// One connection's place within the limits.
struct Slot {
    acceptor: Arc<TcpAcceptor>,
    source: IpNet,
    serial: u64,
    evicted: Arc<Notify>,
}

impl Drop for Slot {
    fn drop(&mut self) {
        let open = &mut *self.acceptor.open.lock();
        open.count -= 1;
        open.strangers.remove(&self.serial);
        match open.by_source.get_mut(&self.source) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = open.by_source.remove(&self.source),
        }
    }
}

impl TcpAcceptor {
    pub fn new() -> Arc<Self> {
        let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
        let limit = (descriptors / 4).min(MAX_ACCEPTED as u64) as usize;
        Arc::new(Self { open: Mutex::default(), limit, refused: 0.into() })
    }

    /// The connections that are open, and those that have been refused.
    pub fn counts(&self) -> (u64, u64) {
        (self.open.lock().count as u64, self.refused.load(Relaxed))
    }

    fn admit(self: &Arc<Self>, peer: SocketAddr) -> Option<Slot> {
        let (open, source) = (
            &mut *self.open.lock(),
            IpNet::new_assert(peer.ip(), if peer.is_ipv4() { 32 } else { 64 }).trunc(),
        );
        if open.by_source.get(&source) >= Some(&MAX_FROM_ONE_SOURCE) {
            return None;
        }
        if open.count >= self.limit {
            open.strangers.pop_first()?.1.notify_one();
        }
        (open.count, open.serial) = (open.count + 1, open.serial + 1);
        *open.by_source.entry(source).or_default() += 1;
        let evicted = open.strangers.entry(open.serial).or_default().clone();
        Some(Slot { acceptor: self.clone(), source, serial: open.serial, evicted })
    }

    /// `choose` is given the UDP port that each connection says its packets are for.
    pub async fn serve(
        self: Arc<Self>,
        listener: TcpListener,
        choose: impl Fn(u16) -> Weak<dyn Terminal> + Send + Sync + 'static,
    ) {
        let choose = Arc::new(choose);
        loop {
            let in_rate = ACCEPT_RATE.take(&mut self.open.lock().repaid_at, now());
            let accepted = if in_rate { listener.accept().await.ok() } else { None };
            let Some((stream, peer)) = accepted else {
                sleep(PAUSE).await;
                continue;
            };
            let path = accepted_path(peer);
            let Some(slot) = self.admit(path.remote) else {
                self.refused.fetch_add(1, Relaxed);
                continue;
            };
            let choose = choose.clone();
            tokio::spawn(async move {
                tokio::select! {
                    _ = slot.run(stream, path, &*choose) => {}
                    () = slot.evicted.notified() => {}
                }
            });
        }
    }

    /// Runs a connection that a predecessor had accepted.
    pub(in crate::engine) fn resume(
        self: &Arc<Self>,
        terminal: Weak<dyn Terminal>,
        (path, stream, outbox): (Path, TcpStream, Arc<Outbox>),
    ) {
        let Some(slot) = self.admit(path.remote) else {
            return terminal.upgrade().into_iter().for_each(|it| it.streams().close(path, &outbox));
        };
        tokio::spawn(async move {
            tokio::select! {
                _ = slot.carry(stream, path, terminal, outbox) => {}
                () = slot.evicted.notified() => {}
            }
        });
    }
}

impl Slot {
    async fn run(
        &self,
        mut stream: TcpStream,
        path: Path,
        choose: &(impl Fn(u16) -> Weak<dyn Terminal> + Sync),
    ) -> io::Result<()> {
        let (acceptor, mut opening) = (&self.acceptor, [0; PREAMBLE.len() + 2]);
        let read = timeout(STRANGER_TIMEOUT, stream.read_exact(&mut opening)).await;
        let [preamble @ .., high, low] = opening;
        let terminal = choose(u16::from_be_bytes([high, low]));
        let is_ours = matches!(read, Ok(Ok(_))) && preamble == PREAMBLE && tune(&stream).is_ok();
        let Some(outbox) = terminal.upgrade().filter(|_| is_ours).map(|it| it.streams().open(path))
        else {
            acceptor.refused.fetch_add(1, Relaxed);
            return Err(ErrorKind::InvalidData.into());
        };
        self.carry(stream, path, terminal, outbox).await
    }

    async fn carry(
        &self,
        stream: TcpStream,
        path: Path,
        terminal: Weak<dyn Terminal>,
        outbox: Arc<Outbox>,
    ) -> io::Result<()> {
        let acceptor = &self.acceptor;
        let _close = OnDrop(|| {
            acceptor.refused.fetch_add((outbox.packets() == 0).into(), Relaxed);
            terminal.upgrade().into_iter().for_each(|it| it.streams().close(path, &outbox));
        });
        let (received, mut is_stranger) = (AtomicU64::new(0), true);
        let on_packet = |packet: &[u8]| {
            if is_stranger && outbox.packets() > 0 {
                is_stranger = false;
                acceptor.open.lock().strangers.remove(&self.serial);
            }
            let is_allowed = received.fetch_add(1, Relaxed) < STRANGER_PACKETS || !is_stranger;
            is_allowed && terminal.upgrade().map(|it| it.deliver(path, packet)).is_some()
        };
        let expire = async {
            sleep(STRANGER_TIMEOUT).await;
            if outbox.packets() > 0 {
                until_unchanged(IDLE_TIMEOUT, || received.load(Relaxed)).await;
            }
        };
        tokio::select! { ended = pump(stream, &outbox, on_packet) => ended, () = expire => Ok(()) }
    }
}

/// For what must happen when a future ends or is cancelled.
struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}
