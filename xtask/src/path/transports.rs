//! Each transport, started in a lab and ready to carry bytes to the service.

use super::service::{self, ENDLESS, Service, UPLOAD};
use crate::bench::{Tunnelled, make_certificate};
use anyhow::{Result, ensure};
use minimalt_lab::{Datapath, Lab, Namespace, PATIENCE, Process, SERVER, output, wait_for};
use socket2::{SockAddr, Socket, Type};
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::path::Path;
use std::time::Duration;

const TCP_PORT: u16 = 9200;

#[derive(Clone, Copy)]
pub(super) enum Transport {
    Ours,
    /// With this controller.
    Tcp(&'static str),
}

/// A running service, and the way to it.
pub(super) struct Route {
    client: Namespace,
    address: SockAddr,
    pub service: Service,
    pub daemons: Option<Tunnelled>,
}

/// A connection that is reset when it is dropped.
pub(super) struct Stream {
    socket: Socket,
    /// The daemon's OK line is still to be read.
    awaits_line: bool,
}

impl Route {
    pub fn start(lab: &Lab, binary: &Path, transport: Transport) -> Result<Self> {
        let client = lab.client.clone();
        let Transport::Tcp(controller) = transport else {
            let service = Service::start(&lab.server, &SockAddr::unix(lab.path("path.sock"))?)?;
            let config = "[service.path]\nto = 'unix:path.sock'\nallow = ['anyone']";
            let pair = Tunnelled::start(lab, binary, Datapath::Xdp, config)?;
            output(&mut pair.client.cli(&["ping", "-c1", &pair.server.host()]))?;
            let address = SockAddr::unix(&pair.client.socket)?;
            return Ok(Self { client, address, service, daemons: Some(pair) });
        };
        for (host, subnet) in [(&lab.client, 78), (&lab.server, 77)] {
            host.run(&format!(
                "ip route change 10.0.0.0/8 via 10.{subnet}.0.9 congctl {controller}"
            ))?;
            host.sysctl("ipv4/tcp_ecn", "1")?;
            // Or a cold fetch would start from what the last one learnt.
            host.sysctl("ipv4/tcp_no_metrics_save", "1")?;
        }
        let address = SocketAddr::from((SERVER, TCP_PORT)).into();
        Ok(Self { client, service: Service::start(&lab.server, &address)?, address, daemons: None })
    }

    /// Sends the first request. Ours goes on a tunnel of its own if it `is_cold`.
    pub fn open(&self, request: u64, is_cold: bool) -> Result<Stream> {
        let mut socket =
            self.client.enter(|| Socket::new(self.address.domain(), Type::STREAM, None))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_linger(Some(Duration::ZERO))?;
        socket.connect(&self.address)?;
        let option = if is_cold { " tunnel=own" } else { "" };
        let line = match &self.daemons {
            Some(pair) => format!("CONNECT {} path{option}\n", pair.server.host()),
            None => socket.set_tcp_nodelay(true).map(|()| String::new())?,
        };
        socket.write_all(&[line.as_bytes(), &request.to_be_bytes()].concat())?;
        Ok(Stream { socket, awaits_line: self.daemons.is_some() })
    }

    /// Keeps a transfer going until the stream is dropped.
    pub fn bulk(&self, is_upload: bool) -> Result<Stream> {
        let stream = self.open(if is_upload { UPLOAD } else { ENDLESS }, false)?;
        let socket = stream.socket.try_clone()?;
        std::thread::spawn(move || match is_upload {
            true => service::send(&socket, ENDLESS),
            false => io::copy(&mut &socket, &mut io::sink()).map(drop),
        });
        Ok(stream)
    }
}

impl Stream {
    pub fn ask(&mut self, len: u64) -> Result<()> {
        Ok(self.socket.write_all(&len.to_be_bytes())?)
    }

    pub fn receive(&mut self, len: u64) -> Result<()> {
        let mut byte = [0];
        while self.awaits_line {
            self.socket.read_exact(&mut byte)?;
            self.awaits_line = byte != *b"\n";
        }
        let received = io::copy(&mut (&self.socket).take(len), &mut io::sink())?;
        ensure!(received == len, "{received} of {len} bytes came");
        Ok(())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

/// An upload over quinn, until it is dropped.
pub(super) struct QuinnUpload {
    _client: Process,
    server: Process,
}

impl QuinnUpload {
    pub fn start(lab: &Lab, peers: &Path) -> Result<Self> {
        make_certificate(lab)?;
        let start = |namespace: &Namespace, role| {
            let mut command = namespace.command(peers);
            command.args([role, "quic", "full", &format!("{SERVER}:{TCP_PORT}")]).arg(lab.path(""));
            Process::spawn(&mut command, &lab.path(&format!("{role}.log")))
        };
        let server = start(&lab.server, "count")?;
        wait_for("quinn's server", || server.log().contains("listening"))?;
        Ok(Self { _client: start(&lab.client, "upload")?, server })
    }

    pub fn uploaded(&self) -> u64 {
        self.server.log().lines().rev().find_map(|line| line.parse().ok()).unwrap_or(0)
    }
}
