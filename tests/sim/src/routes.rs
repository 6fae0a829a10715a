//! The ways from the client to the server: direct or through a relay, by UDP or TCP.

use crate::{DEAD, Packet, RELAY, SERVER, SERVER_V6};
use minimalt_proto::{Path, Via};
use std::net::{Ipv4Addr, SocketAddr};

/// Which of them work.
#[derive(Debug, Clone, Copy)]
pub struct Routes {
    pub direct: bool,
    pub relay: bool,
    pub udp: bool,
    /// Here it loses and reorders as UDP does, which is as if its connection kept breaking.
    pub tcp: bool,
    /// The server has left its first addresses for `DEAD[0]`.
    pub has_moved: bool,
}

impl Default for Routes {
    fn default() -> Self {
        Self { direct: true, relay: true, udp: true, tcp: false, has_moved: false }
    }
}

impl Routes {
    pub(crate) fn server_addresses(&self) -> &'static [SocketAddr] {
        if self.has_moved { &DEAD[..1] } else { &[SERVER, SERVER_V6] }
    }

    pub(crate) fn carry(&self, packet: &Packet) -> bool {
        let far_end = if packet.is_to_server() { packet.to } else { packet.from };
        let is_open = match far_end {
            RELAY => self.relay,
            _ => self.direct && self.server_addresses().contains(&far_end),
        };
        is_open && if packet.by_tcp { self.tcp } else { self.udp }
    }
}

impl Packet {
    /// As its receiver sees it.
    pub(crate) fn path(&self) -> Path {
        let (local, remote, by_tcp) = (self.to.ip(), self.from, self.by_tcp);
        match (self.to, by_tcp) {
            (RELAY, _) => Path {
                local: Ipv4Addr::UNSPECIFIED.into(),
                remote,
                via: Via::Relay { link: 1, by_tcp },
            },
            (_, false) => Path::udp(local, remote),
            _ if self.is_to_server() => Path { local, remote, via: Via::TcpServer },
            _ => Path { local, remote, via: Via::TcpClient { port: remote.port() } },
        }
    }
}

/// Where a packet on this path comes from, and whether it goes by TCP. `own` is the sender's address.
pub(crate) fn source(path: Path, own: SocketAddr) -> (SocketAddr, bool) {
    match path.via {
        Via::Relay { by_tcp, .. } => (RELAY, by_tcp),
        via => (own, via != Via::Udp),
    }
}
