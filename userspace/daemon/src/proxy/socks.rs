//! A `[socks]` table. The control plane shakes hands, and a worker then carries the connection.

use super::destination::Destination;
use super::entrance::{Entrance, RETRY_PAUSE};
use super::plain::Plain;
use super::router::{Router, Way};
use super::socks5::{Waiting, negotiate};
use crate::async_socket::AsyncSocket;
use crate::shared::Shared;
use crate::tasks::Tasks;
use anyhow::{Result, ensure};
use minimalt_api::Connect;
use serde::{Deserialize, Serialize};
use socket2::Socket;
use std::cell::{Cell, RefCell};
use std::io::{self, Read};
use std::net::Shutdown;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// How long a proxy waits for a program's first bytes. Only one whose server speaks first waits
/// it out; later bytes merely take the next packet.
pub const FIRST_BYTES_WAIT: Duration = Duration::from_millis(10);
/// Connections that are not with a worker: those that shake hands or wait for a lookup, and plain ones.
const MAX_HELD: usize = 8192;
/// More than the longest greeting and request.
const MAX_TRANSCRIPT: usize = 1024;

/// With what has passed, so that a successor can go through the handshake again and end up here.
#[derive(Serialize, Deserialize)]
struct Handshake {
    socket: AsyncSocket,
    received: RefCell<Vec<u8>>,
    sent: Cell<usize>,
    /// A successor must not come to another answer.
    is_refused: Cell<bool>,
}

/// Reads and writes the transcript of a [`Handshake`], and past its end the socket.
struct Replay<'a> {
    of: &'a Handshake,
    read: usize,
    written: usize,
}

impl AsyncRead for Replay<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let (mut received, room) = (self.of.received.borrow_mut(), buffer.initialize_unfilled());
        let len = match received.get(self.read..).filter(|rest| !rest.is_empty()) {
            Some(mut rest) => rest.read(room)?,
            None => {
                let len = ready!(self.of.socket.poll_read(cx, room))?;
                let free = MAX_TRANSCRIPT - received.len();
                received.extend(&room[..len.min(free)]);
                len
            }
        };
        self.read += len;
        buffer.advance(len);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Replay<'_> {
    /// Its few bytes always fit the socket's buffer.
    fn poll_write(
        mut self: Pin<&mut Self>,
        _: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Handshake { socket, sent, .. } = self.of;
        let len = match sent.get() - self.written {
            0 => socket.get().send_with_flags(bytes, libc::MSG_NOSIGNAL)?,
            already => already.min(bytes.len()),
        };
        self.written += len;
        sent.set(sent.get().max(self.written));
        Poll::Ready(Ok(len))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        self.of.is_refused.set(true);
        Poll::Ready(self.of.socket.get().shutdown(Shutdown::Write))
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct SavedSocks {
    handshakes: Vec<Rc<Handshake>>,
    plain: Vec<Rc<Plain>>,
}

pub(super) struct Socks {
    entrance: Entrance,
    shared: Arc<Shared>,
    router: Router,
    waiting: RefCell<Waiting>,
    handshakes: Tasks<Handshake>,
    plain: Tasks<Plain>,
}

impl Socks {
    pub fn start(
        entrance: Entrance,
        shared: Arc<Shared>,
        (listener, router): (AsyncSocket, Router),
        saved: SavedSocks,
    ) -> Rc<Self> {
        let (waiting, handshakes, plain) = Default::default();
        let socks = Rc::new(Self { entrance, shared, router, waiting, handshakes, plain });
        saved.handshakes.into_iter().for_each(|handshake| socks.add_handshake(handshake));
        saved.plain.into_iter().for_each(|plain| socks.add_plain(plain));
        let own = socks.clone();
        tokio::task::spawn_local(
            async move { own.entrance.while_open(own.listen(listener)).await },
        );
        socks
    }

    pub fn save(&self) -> SavedSocks {
        SavedSocks { handshakes: self.handshakes.states(), plain: self.plain.states() }
    }

    async fn listen(self: &Rc<Self>, listener: AsyncSocket) {
        let accept = |listener: &Socket| listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
        loop {
            match listener.read_with(accept).await.and_then(|(socket, _)| AsyncSocket::new(socket))
            {
                Ok(_) if self.handshakes.count() + self.plain.count() >= MAX_HELD => {
                    self.entrance.forward.report(format!(
                        "it is at its limit of {MAX_HELD} connections outside tunnels"
                    ));
                }
                Ok(socket) if self.entrance.has_room_for(&socket.get()) => {
                    let (received, sent, is_refused) = Default::default();
                    self.add_handshake(Rc::new(Handshake { socket, received, sent, is_refused }));
                }
                Ok(_) => {}
                Err(error) => {
                    self.entrance.forward.report(format!("cannot accept: {error}"));
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    fn add_handshake(self: &Rc<Self>, handshake: Rc<Handshake>) {
        let (socks, displaced) = (self.clone(), self.waiting.borrow_mut().join());
        self.handshakes.spawn(handshake, async move |handshake| {
            let serve = async {
                if let Err(error) = socks.serve(handshake, displaced).await {
                    let _ = handshake.socket.get().set_linger(None);
                    socks.entrance.forward.report(format!("{error:#}"));
                }
            };
            socks.entrance.while_open(serve).await
        });
    }

    fn add_plain(&self, plain: Rc<Plain>) {
        let entrance = self.entrance.clone();
        self.plain.spawn(plain, async move |plain| {
            entrance.while_open(async { drop(plain.run().await) }).await
        });
    }

    /// The program chooses the host, so an alias's user would lend its key to whoever reaches the
    /// listener, whatever that user's `uids` are.
    fn check_user(&self, host: &str) -> Result<()> {
        let has_user = matches!(self.shared.policy.load().host(host), Ok((_, Some(_))));
        ensure!(
            self.entrance.to.user.is_some() || !has_user,
            "that alias has a user, and a table calls only as its own; set `user` in the table"
        );
        Ok(())
    }

    async fn serve(
        &self,
        handshake: &Handshake,
        displaced: impl Future<Output = ()>,
    ) -> Result<()> {
        ensure!(!handshake.is_refused.get(), "refused a SOCKS request before a take-over");
        let choose = |to: Destination| async move {
            self.check_user(&to.host)?;
            self.router.choose(&to, async { Ok(self.shared.is_known(&to.host).await?) }).await
        };
        let (to, way) =
            negotiate(Replay { of: handshake, read: 0, written: 0 }, displaced, choose).await?;
        match way {
            Way::Tunnel => {
                let _ =
                    tokio::time::timeout(FIRST_BYTES_WAIT, handshake.socket.peek(&mut [0])).await;
                let to = Connect {
                    host: to.host,
                    service: to.port.to_string(),
                    ..self.entrance.to.clone()
                };
                self.entrance.call(handshake.socket.get().try_clone()?, to);
            }
            Way::Plain(dialled) => {
                let program = AsyncSocket::new(handshake.socket.get().try_clone()?)?;
                self.add_plain(Rc::new(Plain(
                    program,
                    AsyncSocket::new(dialled.stream.into_std()?.into())?,
                )));
            }
        }
        Ok(())
    }
}
