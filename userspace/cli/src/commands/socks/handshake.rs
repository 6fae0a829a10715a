//! The bytes of a SOCKS5 handshake (RFC 1928).

use crate::commands::proxy::Destination;
use std::io;
use std::net::SocketAddr;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const VERSION: u8 = 5;
const NO_AUTHENTICATION: u8 = 0;
const NO_ACCEPTABLE_METHOD: u8 = 0xff;
const CONNECT: u8 = 1;
const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Reply {
    Succeeded = 0,
    Failure = 1,
    NotAllowed = 2,
    HostUnreachable = 4,
    ConnectionRefused = 5,
    CommandNotSupported = 7,
    AddressNotSupported = 8,
}

impl Reply {
    pub fn encode(self) -> [u8; 10] {
        [VERSION, self as u8, 0, IPV4, 0, 0, 0, 0, 0, 0]
    }
}

/// Why a request is turned away, and the bytes that say so in SOCKS.
#[derive(Debug)]
pub(super) struct Rejection {
    pub answer: Vec<u8>,
    pub reason: String,
}

impl Rejection {
    pub fn new(reply: Reply, reason: impl ToString) -> Self {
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
pub(super) async fn read_request(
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
