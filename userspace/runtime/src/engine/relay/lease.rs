//! One lent port, and the host that has it.

use super::callers::Callers;
use crate::engine::relay_wire::Message;
use crate::engine::tcp::{SavedStream, Streams, TcpAcceptor, Terminal, accepted_path};
use crate::engine::{Link, Readiness};
use minimalt_io::handover::Descriptor;
use minimalt_io::{Carrier, Received, Udp, now};
use minimalt_proto::{Identity, Path, RateLimiter};
use minimalt_rpc::Code;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Of all of a relay's ports.
#[derive(Default)]
pub(super) struct Totals {
    pub forwarded: AtomicU64,
    pub dropped: AtomicU64,
}

struct State {
    link: Link,
    callers: Callers,
    /// In packets, for each direction.
    rate: RateLimiter,
}

pub(super) struct Lease {
    pub port: u16,
    pub listener: Option<TcpListener>,
    udp: Mutex<Udp>,
    streams: Streams,
    state: Mutex<State>,
    totals: Arc<Totals>,
}

#[derive(Serialize, Deserialize)]
pub struct SavedLease {
    pub(super) host: Identity,
    udp: Descriptor,
    listener: Option<Descriptor>,
    callers: Callers,
    streams: Vec<SavedStream>,
}

impl Lease {
    pub fn new(
        callers: Callers,
        (udp, listener): (Udp, Option<TcpListener>),
        rate: RateLimiter,
        totals: Arc<Totals>,
    ) -> Self {
        Self {
            port: udp.address().port(),
            listener,
            udp: udp.into(),
            streams: Streams::default(),
            state: State { link: Link::default(), callers, rate }.into(),
            totals,
        }
    }

    pub fn save(&self, host: Identity) -> io::Result<SavedLease> {
        let copy = |socket: BorrowedFd| socket.try_clone_to_owned().map(Descriptor);
        Ok(SavedLease {
            host,
            udp: copy(self.udp.lock().as_fd())?,
            listener: self.listener.as_ref().map(|it| copy(it.as_fd())).transpose()?,
            callers: self.state.lock().callers.clone(),
            streams: self.streams.save()?,
        })
    }

    /// It has no link until its host calls again.
    pub fn restore(
        saved: SavedLease,
        rate: RateLimiter,
        totals: Arc<Totals>,
        tcp: &Arc<TcpAcceptor>,
    ) -> io::Result<Arc<Self>> {
        let sockets = (Udp::from_socket(saved.udp.0.into())?, saved.listener.map(|it| it.0.into()));
        let lease = Arc::new(Self::new(saved.callers, sockets, rate, totals));
        lease.link().end(Code::Busy.because("the relay has been replaced"));
        for stream in saved.streams {
            tcp.resume(Arc::downgrade(&lease) as _, lease.streams.restore(stream)?);
        }
        Ok(lease)
    }

    pub fn link(&self) -> Link {
        self.state.lock().link.clone()
    }

    /// Returns the link that it had.
    pub fn set_link(&self, link: Link) -> Link {
        std::mem::replace(&mut self.state.lock().link, link)
    }

    pub fn set_rate(&self, rate: RateLimiter) {
        self.state.lock().rate = rate;
    }

    fn count(&self, is_forwarded: bool) {
        if is_forwarded { &self.totals.forwarded } else { &self.totals.dropped }
            .fetch_add(1, Relaxed);
    }

    fn pass_to_host(&self, from: Path, by_tcp: bool, packet: &[u8]) {
        let State { link, callers, rate } = &mut *self.state.lock();
        self.count(
            callers.admit(now(), *rate, from, by_tcp, packet) && {
                let (function, payload) =
                    Message::Packet { caller: from.remote, by_tcp, packet }.encode();
                link.send(function, payload)
            },
        );
    }

    pub fn pass_to_caller(&self, caller: SocketAddr, by_tcp: bool, packet: &[u8]) {
        let local = {
            let State { callers, rate, .. } = &mut *self.state.lock();
            callers.release(now(), *rate, (caller, by_tcp), packet)
        };
        self.count(match local {
            Some(_) if by_tcp => self.streams.send(accepted_path(caller), packet),
            Some(local) => {
                self.udp.lock().send_one(Path::udp(local, caller), packet);
                true
            }
            None => false,
        });
    }

    /// Ends only if it cannot wait on the socket.
    pub async fn read_udp(&self) -> io::Result<()> {
        let readiness = Readiness::new(&*self.udp.lock())?;
        let read = || {
            let udp = &mut *self.udp.lock();
            udp.on_ready();
            udp.receive(&mut |Received { path, bytes, .. }| self.pass_to_host(path, false, bytes))
        };
        loop {
            while read() {
                tokio::task::yield_now().await;
            }
            readiness.changed().await?;
        }
    }

    /// The socket collects these for a tunnel's sake, and here there is none.
    pub fn forget_icmp_errors(&self) {
        self.udp.lock().take_closed_ports();
    }
}

impl Terminal for Lease {
    fn streams(&self) -> &Streams {
        &self.streams
    }

    fn deliver(&self, path: Path, packet: &[u8]) {
        self.pass_to_host(path, true, packet);
    }
}
