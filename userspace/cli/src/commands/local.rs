//! The stream sockets that programs reach us by, and that we reach them by.

use super::bridge::{FIRST_READ, bridge, open};
use super::running::{RETRY_PAUSE, warn};
use anyhow::{Context, Result, bail};
use minimalt_client::{Client, Connection, Dial};
use minimalt_daemon::SocketFile;
use minimalt_daemon::config::StreamAddress;
use minimalt_daemon::proxy::{FIRST_BYTES_WAIT, tcp_socket};
use minimalt_directory::Place;
use socket2::SockRef;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, copy_bidirectional_with_sizes};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

const BACKLOG: u32 = 4096;
const PLAIN_BUFFER: usize = 32 * 1024;

pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

pub(super) enum Local {
    Tcp(TcpStream),
    Unix(UnixStream),
}

impl Local {
    pub fn socket(&self) -> SockRef<'_> {
        match self {
            Self::Tcp(stream) => SockRef::from(stream),
            Self::Unix(stream) => SockRef::from(stream),
        }
    }

    pub fn stream(&mut self) -> &mut dyn Stream {
        match self {
            Self::Tcp(stream) => stream,
            Self::Unix(stream) => stream,
        }
    }

    /// Appends what has already arrived, to go in the first packet.
    pub fn waiting_input(&self, first: &mut Vec<u8>) -> io::Result<()> {
        let mut buffer = [0; FIRST_READ];
        match (&*self.socket()).read(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            read => first.extend(&buffer[..read?]),
        }
        Ok(())
    }

    /// As [`Self::waiting_input`], for a program that has only just been told to go ahead.
    pub async fn imminent_input(&mut self, first: &mut Vec<u8>) -> io::Result<()> {
        first.reserve(FIRST_READ);
        match tokio::time::timeout(FIRST_BYTES_WAIT, self.stream().read_buf(first)).await {
            Ok(read) => read.map(drop),
            Err(_) => Ok(()),
        }
    }

    /// Opens a connection with `first` in its first packet, and joins it.
    pub async fn call(self, client: &Client, dial: &Dial, first: Vec<u8>) -> Result<()> {
        let connection = open(client, dial, &first).await?;
        drop(first);
        self.join(connection).await
    }

    pub async fn join(mut self, connection: Connection) -> Result<()> {
        match &mut self {
            Self::Tcp(stream) => {
                let (input, output) = stream.split();
                bridge(input, output, connection, || true).await?;
            }
            Self::Unix(stream) => {
                let (input, output) = stream.split();
                bridge(input, output, connection, || true).await?;
            }
        }
        self.close()
    }

    /// Joins it to another local socket, with no encryption.
    pub async fn join_plain(mut self, mut other: Self) -> Result<()> {
        copy_bidirectional_with_sizes(self.stream(), other.stream(), PLAIN_BUFFER, PLAIN_BUFFER)
            .await?;
        self.close().and(other.close())
    }

    /// Closes without a RST, so that all that was written is delivered.
    pub fn close(self) -> Result<()> {
        if let Self::Tcp(_) = self {
            self.socket().set_linger(None)?;
        }
        Ok(())
    }
}

pub(super) enum LocalListener {
    Tcp(TcpListener),
    Unix { listener: UnixListener, file: SocketFile },
}

impl LocalListener {
    pub fn bind(listen: &StreamAddress) -> Result<Self> {
        let tcp = |address| {
            let socket = tcp_socket(address)?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        };
        match listen {
            StreamAddress::Tcp(place) => place
                .resolve_one_blocking()
                .and_then(tcp)
                .map(Self::Tcp)
                .with_context(|| format!("cannot listen on {listen}")),
            StreamAddress::Unix(path) => {
                let (socket, file) = SocketFile::bind(path)?;
                Ok(Self::Unix { listener: UnixListener::from_std(socket.into())?, file })
            }
            StreamAddress::Udp(_) => {
                bail!("this command takes streams, not {listen}\n  fix: listen on tcp:ADDRESS:PORT")
            }
        }
    }

    /// With the port that the kernel chose, if it was left to choose.
    pub fn address(&self) -> io::Result<StreamAddress> {
        match self {
            Self::Tcp(listener) => {
                listener.local_addr().map(Place::Address).map(StreamAddress::Tcp)
            }
            Self::Unix { file, .. } => Ok(StreamAddress::Unix(file.0.clone())),
        }
    }

    /// Runs `work` with the socket, which meanwhile wakes nothing in this process.
    pub async fn lend(self, work: impl AsyncFnOnce(BorrowedFd)) -> io::Result<Self> {
        Ok(match self {
            Self::Tcp(listener) => {
                let listener = listener.into_std()?;
                work(listener.as_fd()).await;
                Self::Tcp(TcpListener::from_std(listener)?)
            }
            Self::Unix { listener, file } => {
                let listener = listener.into_std()?;
                work(listener.as_fd()).await;
                Self::Unix { listener: UnixListener::from_std(listener)?, file }
            }
        })
    }

    pub async fn accept(&self) -> Local {
        loop {
            let accepted = match self {
                Self::Tcp(listener) => listener.accept().await.map(|(tcp, _)| Local::Tcp(tcp)),
                Self::Unix { listener, .. } => {
                    listener.accept().await.map(|(unix, _)| Local::Unix(unix))
                }
            };
            match accepted {
                Ok(local) => return local,
                // Out of descriptors, most likely: trying again at once would spin.
                Err(error) => warn(&anyhow::Error::from(error).context("cannot accept")),
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }
}
