//! Packets over TCP, each behind its length. `docs/protocol.md` has the format.

mod listener;
mod streams;

pub(super) use listener::accepted_path;
pub use listener::{TcpAcceptor, bind_tcp};
pub use streams::Streams;

use minimalt_proto::limits::MAX_PACKET;
use minimalt_proto::{Path, Seen, Via};
use socket2::SockRef;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;
use streams::Outbox;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};

/// It ends in the version. The UDP port that the packets are for follows it.
const PREAMBLE: [u8; 4] = *b"MLT\0";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// A connection that is stuck for this long is replaced, which is quicker than TCP's backoff.
const STALL_TIMEOUT: Duration = Duration::from_secs(8);
const READ_BUFFER: usize = 16 * 1024;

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

async fn read_packet<'b>(
    input: &mut (impl AsyncRead + Unpin),
    buffer: &'b mut [u8; MAX_PACKET],
) -> io::Result<&'b [u8]> {
    let len = usize::from(input.read_u16().await?);
    let packet = buffer.get_mut(..len).filter(|_| len > 0).ok_or(ErrorKind::InvalidData)?;
    input.read_exact(packet).await?;
    Ok(packet)
}

/// Moves packets both ways until it fails, or `on_packet` returns false.
async fn pump(
    mut stream: TcpStream,
    outbox: &Outbox,
    mut on_packet: impl FnMut(&[u8]) -> bool,
) -> io::Result<()> {
    let (input, mut output) = stream.split();
    let read = async {
        let (mut input, mut buffer) =
            (BufReader::with_capacity(READ_BUFFER, input), [0; MAX_PACKET]);
        while on_packet(read_packet(&mut input, &mut buffer).await?) {}
        Ok(())
    };
    let write = async {
        loop {
            output.write_all(&outbox.take().await).await?;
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

async fn connect(Path { local, remote, via }: Path) -> io::Result<TcpStream> {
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
    outbox: Arc<Outbox>,
    idle_timeout: Duration,
) {
    let report = |seen| terminal.upgrade().into_iter().for_each(|it| it.on_dialled(path, seen));
    match connect(path).await {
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
