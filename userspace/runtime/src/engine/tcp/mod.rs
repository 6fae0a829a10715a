//! Packets over TCP, each behind its length. `docs/protocol.md` has the format.

mod listener;
mod streams;

pub(super) use listener::accepted_path;
pub use listener::{TcpAcceptor, bind_tcp};
pub(super) use streams::SavedStream;
pub use streams::Streams;

use minimalt_proto::{Path, Seen, Via};
use socket2::SockRef;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;
use streams::Outbox;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpSocket, TcpStream};
use tokio::task::coop::consume_budget;
use tokio::time::{sleep, timeout};

/// It ends in the version. The UDP port that the packets are for follows it.
const PREAMBLE: [u8; 4] = *b"MLT\0";
const MAX_ACCEPTED: usize = 4096;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// A connection that is stuck for this long is replaced, which is quicker than TCP's backoff.
const STALL_TIMEOUT: Duration = Duration::from_secs(8);

/// Where a connection's packets go, and its answers come from.
pub trait Terminal: Send + Sync {
    fn streams(&self) -> &Streams;

    fn deliver(&self, path: Path, packet: &[u8]);

    fn on_dialled(&self, _: Path, _: Seen) {}
}

fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    SockRef::from(stream).set_tcp_user_timeout(Some(STALL_TIMEOUT))
}

/// Moves packets both ways until it fails, or `on_packet` returns false. Between its waits all its
/// state is in `outbox`, for a successor to go on from.
async fn pump(
    stream: TcpStream,
    outbox: &Outbox,
    mut on_packet: impl FnMut(&[u8]) -> bool,
) -> io::Result<()> {
    let stream = outbox.connect(stream);
    let read = async {
        loop {
            stream.readable().await?;
            if !outbox.read_packets(&stream, &mut on_packet)? {
                return Ok(());
            }
            consume_budget().await;
        }
    };
    let write = async {
        loop {
            while outbox.write_packets(&stream)? {
                stream.writable().await?;
            }
            outbox.ready.notified().await;
        }
    };
    tokio::select! { ended = read => ended, failed = write => failed }
}

/// Ends once a whole `span` has passed in which `count` has not changed.
async fn until_unchanged(span: Duration, count: impl Fn() -> u64) {
    loop {
        let before = count();
        sleep(span).await;
        if count() == before {
            return;
        }
    }
}

pub(super) async fn connect(Path { local, remote, via }: Path) -> io::Result<TcpStream> {
    let Via::TcpClient { port } = via else { return Err(ErrorKind::InvalidInput.into()) };
    let socket = if remote.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    let (mut from, mut to): (SocketAddr, _) = (remote, remote);
    from.set_ip(local);
    from.set_port(0);
    to.set_port(port);
    socket.bind(from)?;
    let mut stream = timeout(CONNECT_TIMEOUT, socket.connect(to)).await??;
    tune(&stream)?;
    stream.write_all(&[&PREAMBLE[..], &remote.port().to_be_bytes()].concat()).await?;
    Ok(stream)
}

/// Runs one connection of a client's. The next packet after its end makes another.
pub(super) async fn dial(
    terminal: Weak<dyn Terminal>,
    path: Path,
    connecting: impl Future<Output = io::Result<TcpStream>>,
    outbox: Arc<Outbox>,
    idle_timeout: Duration,
) {
    let report = |seen| terminal.upgrade().into_iter().for_each(|it| it.on_dialled(path, seen));
    match connecting.await {
        Ok(stream) => {
            report(Seen::Connected);
            let deliver =
                |packet: &[u8]| terminal.upgrade().map(|it| it.deliver(path, packet)).is_some();
            tokio::select! {
                _ = pump(stream, &outbox, deliver) => {}
                () = until_unchanged(idle_timeout, || outbox.packets()) => {}
            }
        }
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => report(Seen::PortClosed),
        Err(_) => {}
    }
    sleep(RETRY_PAUSE).await;
    terminal.upgrade().into_iter().for_each(|it| it.streams().close(path, &outbox));
}
