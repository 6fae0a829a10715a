//! The SOCKS5 handshake (RFC 1928).

use super::destination::Destination;
use super::router::Way;
use anyhow::{Context, Result, anyhow};
use minimalt_rpc::{Code, Error};
use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::oneshot;
use tokio::time::timeout;

const MAX_HANDSHAKES: usize = 1024;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long, and through how many more bytes, a program that is turned away may take to hang up.
const FAREWELL: (Duration, u64) = (Duration::from_secs(1), 64 * 1024);

const VERSION: u8 = 5;
const NO_AUTHENTICATION: u8 = 0;
const NO_ACCEPTABLE_METHOD: u8 = 0xff;
const CONNECT: u8 = 1;
const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Reply {
    Succeeded = 0,
    Failure = 1,
    NotAllowed = 2,
    HostUnreachable = 4,
    ConnectionRefused = 5,
    CommandNotSupported = 7,
    AddressNotSupported = 8,
}

impl Reply {
    fn encode(self) -> [u8; 10] {
        [VERSION, self as u8, 0, IPV4, 0, 0, 0, 0, 0, 0]
    }
}

/// Why a request is turned away, and the bytes that say so in SOCKS.
#[derive(Debug)]
struct Rejection {
    answer: Vec<u8>,
    reason: String,
}

impl Rejection {
    fn new(reply: Reply, reason: impl ToString) -> Self {
        Self { answer: reply.encode().into(), reason: reason.to_string() }
    }

    fn greeting(reason: impl ToString) -> Self {
        Self { answer: vec![VERSION, NO_ACCEPTABLE_METHOD], reason: reason.to_string() }
    }
}

impl From<io::Error> for Rejection {
    fn from(error: io::Error) -> Self {
        Self { answer: Vec::new(), reason: format!("the handshake was cut short: {error}") }
    }
}

async fn read<const N: usize>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

async fn read_counted(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; stream.read_u8().await?.into()];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

/// Reads no further than the request, since the program's own bytes may follow it at once.
async fn read_request(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
) -> Result<Destination, Rejection> {
    let stream = &mut stream;
    let version = stream.read_u8().await?;
    if version != VERSION {
        return Err(Rejection::greeting(format!(
            "it is not SOCKS5 (its first byte is {version}); give the program a socks5h:// proxy"
        )));
    }
    if !read_counted(stream).await?.contains(&NO_AUTHENTICATION) {
        return Err(Rejection::greeting("it insists on a login; give the program none"));
    }
    stream.write_all(&[VERSION, NO_AUTHENTICATION]).await?;

    let [VERSION, command, _reserved, kind] = read(stream).await? else {
        return Err(Rejection::new(Reply::Failure, "its request is not of version 5"));
    };
    let destination = match kind {
        IPV4 => Some(SocketAddr::from((read::<4>(stream).await?, stream.read_u16().await?)).into()),
        IPV6 => {
            Some(SocketAddr::from((read::<16>(stream).await?, stream.read_u16().await?)).into())
        }
        NAME => Destination::named(&read_counted(stream).await?, stream.read_u16().await?),
        _ => {
            let reason = format!("there is no address type {kind}");
            return Err(Rejection::new(Reply::AddressNotSupported, reason));
        }
    };
    if command != CONNECT {
        let reason = format!("command {command} is not CONNECT; for UDP use `forward udp:`");
        return Err(Rejection::new(Reply::CommandNotSupported, reason));
    }
    destination.ok_or_else(|| {
        Rejection::new(Reply::Failure, "its name is empty, or has characters that no host's has")
    })
}

fn reply_for(error: &anyhow::Error) -> Reply {
    match (error.downcast_ref::<Error>(), error.downcast_ref::<io::Error>().map(io::Error::kind)) {
        (Some(Error::Refused(refusal)), _) => match refusal.code {
            Code::Untrusted | Code::Denied => Reply::NotAllowed,
            Code::Timeout | Code::NotFound => Reply::HostUnreachable,
            _ => Reply::Failure,
        },
        (Some(_), _) => Reply::Failure,
        (None, Some(io::ErrorKind::ConnectionRefused)) => Reply::ConnectionRefused,
        (None, Some(_)) => Reply::HostUnreachable,
        (None, None) => Reply::NotAllowed,
    }
}

/// Programs that have yet to say where they are going. With too many, the slowest gives way.
#[derive(Default)]
pub struct Waiting(VecDeque<oneshot::Sender<()>>);

impl Waiting {
    /// The result ends when this one is displaced.
    pub fn join(&mut self) -> impl Future<Output = ()> + use<> {
        if self.0.len() == MAX_HANDSHAKES {
            self.0.retain(|place| !place.is_closed());
            self.0.drain(..usize::from(self.0.len() == MAX_HANDSHAKES));
        }
        let (place, displaced) = oneshot::channel();
        self.0.push_back(place);
        async { drop(displaced.await) }
    }
}

/// Reads a program's request, has `choose` find its way, and answers it. `displaced` ends the wait for
/// the request. After an error the socket is to be closed cleanly, so that the answer arrives.
pub async fn negotiate<F: Future<Output = Result<Way>>>(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    displaced: impl Future<Output = ()>,
    choose: impl FnOnce(Destination) -> F,
) -> Result<(Destination, Way)> {
    let late =
        |_| Err(Rejection::new(Reply::Failure, format!("none came within {HANDSHAKE_TIMEOUT:?}")));
    let request = tokio::select! {
        biased;
        request = timeout(HANDSHAKE_TIMEOUT, read_request(&mut stream)) => request.unwrap_or_else(late),
        () = displaced => return Err(anyhow!("refused a SOCKS request: {MAX_HANDSHAKES} later programs came before it")),
    };
    let Rejection { answer, reason } = match request {
        Ok(to) => match choose(to.clone()).await {
            Ok(way) => {
                // The server has heard nothing yet. From here on a failure can only be a reset.
                stream
                    .write_all(&Reply::Succeeded.encode())
                    .await
                    .with_context(|| to.to_string())?;
                return Ok((to, way));
            }
            Err(error) => Rejection::new(reply_for(&error), format!("{to}: {error:#}")),
        },
        Err(rejection) => rejection,
    };
    // Closing over unread bytes would be a RST, which can destroy the answer.
    let farewell = async {
        stream.write_all(&answer).await?;
        stream.shutdown().await?;
        tokio::io::copy(&mut stream.take(FAREWELL.1), &mut tokio::io::sink()).await
    };
    let _ = timeout(FAREWELL.0, farewell).await;
    Err(anyhow!("refused a SOCKS request: {reason}"))
}
