//! rustls as a layer under the shared load and service.

use crate::settings::{self, SERVER_NAME};
use crate::setup::Setup;
use anyhow::Result;
use minimalt_workload::Layer;
use rustls::{
    ClientConfig, ClientConnection, Connection, HandshakeKind, ServerConfig, ServerConnection,
};
use socket2::Socket;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

/// By itself rustls reads 4 KiB a call. This is just under the size at which malloc maps pages.
const READ_BUFFER: usize = 120 * 1024;

pub enum End {
    Client(Arc<ClientConfig>),
    Server(Arc<ServerConfig>),
}

impl End {
    pub fn client(setup: &Setup) -> Result<Self> {
        Ok(Self::Client(settings::client(setup)?.into()))
    }

    pub fn server(setup: &Setup) -> Result<Self> {
        Ok(Self::Server(settings::server(setup)?.into()))
    }
}

impl Layer for End {
    type Stream = Tls;

    fn wrap(&self, socket: Socket) -> io::Result<Tls> {
        let mut tls = match self {
            Self::Client(config) => {
                let name = SERVER_NAME.try_into().map_err(io::Error::other)?;
                ClientConnection::new(config.clone(), name).map(Connection::from)
            }
            Self::Server(config) => ServerConnection::new(config.clone()).map(Connection::from),
        }
        .map_err(io::Error::other)?;
        // A whole block then leaves in one call.
        tls.set_buffer_limit(None);
        Ok(Tls { tls, socket: BufReader::with_capacity(READ_BUFFER, socket.into()) })
    }
}

/// Unlike rustls's own stream, it sends a request together with the end of the handshake.
pub struct Tls {
    tls: Connection,
    socket: BufReader<TcpStream>,
}

impl Read for Tls {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.tls.reader().read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return result,
            }
            self.flush()?;
            self.tls.read_tls(&mut self.socket)?;
            self.tls.process_new_packets().map_err(io::Error::other)?;
        }
    }
}

impl Write for Tls {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // If the socket is still connecting, this fails before anything is taken.
        if self.tls.is_handshaking() {
            self.flush()?;
        }
        self.tls.writer().write_all(bytes)?;
        self.flush().map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        while self.tls.wants_write() {
            self.tls.write_tls(self.socket.get_mut())?;
        }
        Ok(())
    }
}

impl AsRawFd for Tls {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.get_ref().as_raw_fd()
    }
}

impl Drop for Tls {
    fn drop(&mut self) {
        crate::orders::count_handshake(self.tls.handshake_kind() == Some(HandshakeKind::Resumed));
    }
}
