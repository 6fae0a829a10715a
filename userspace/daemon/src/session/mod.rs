//! A session joins one application's socket to one connection.

mod input;
mod output;
mod proxy_header;
mod relay;
mod scratch;
mod socket;
mod stream;

pub use scratch::Scratch;

use crate::authorization::Authorization;
use crate::caller::{Caller, Forward};
use crate::config::{Service, StreamAddress};
use minimalt_api::Mode;
use minimalt_proto::{ConnectionKey, Endpoint, Holder, Identity, Incoming};
use minimalt_rpc::MAX_LINE;
use minimalt_runtime::engine::Plaintext;
use serde::{Deserialize, Serialize};
use socket::AppSocket;
use socket2::Socket;
use std::net::SocketAddr;
use std::time::Duration;
use stream::{Peer, Phase, Stream};

/// A caller that gives up sooner says nothing of its backend.
pub const SLOW_BACKEND: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Wait,
    /// The connection is to be reset if it has not ended by then.
    WaitAtMost(Duration),
    Again,
    Done,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Direction {
    Open,
    Ended,
    /// Bytes were lost. The reset waits until what the application sent has got through.
    Broken,
}

#[derive(Serialize, Deserialize)]
pub struct Session {
    pub socket: AppSocket,
    pub authorization: Authorization,
    pub holder: Holder,
    pub max_delay: Duration,
    /// Where a caller of a configured target was when it called.
    called_from: Option<SocketAddr>,
    /// `None` for a UDP target.
    stream: Option<Stream>,
}

impl Session {
    /// For a CONNECT, with its server, or for an ACCEPT.
    pub fn for_caller(
        caller: Caller,
        server: Option<Identity>,
        authorization: Authorization,
        holder: Holder,
    ) -> Self {
        let Caller { socket, mode, early, via, .. } = caller;
        let mut socket = AppSocket::new(socket);
        // What fills the first packet may not all have come with the line.
        socket.readable = server.is_some() && !(1..MAX_LINE).contains(&early.bytes().len());
        let (peer, phase) =
            (via.map_or(Peer::Api, Peer::Forwarded), server.map_or(Phase::Open, Phase::Calling));
        let stream = Some(Stream::new(peer, phase, mode, early));
        Self { socket, authorization, holder, max_delay: mode.max_delay, called_from: None, stream }
    }

    /// For a socket that is connecting to a configured service's target.
    pub fn for_target(
        socket: Socket,
        target: &StreamAddress,
        service: &Service,
        incoming: &Incoming,
        holder: Holder,
    ) -> Self {
        let mut socket = AppSocket::new(socket);
        if service.proxy_protocol {
            socket.pending = proxy_header::header(incoming, target).into();
        }
        let peer = match target {
            StreamAddress::Tcp(_) => Some(Peer::TcpTarget),
            StreamAddress::Unix(_) => Some(Peer::UnixTarget),
            StreamAddress::Udp(_) => None,
        };
        Self {
            socket,
            authorization: Authorization::Serving {
                service: incoming.service,
                user: incoming.user,
                uids: None,
            },
            holder,
            max_delay: service.max_delay,
            called_from: Some(incoming.peer),
            stream: peer.map(|peer| {
                Stream::new(peer, Phase::Dialling, Mode::default(), Plaintext::default())
            }),
        }
    }

    /// The `forward` whose listener it came to.
    pub fn forward(&self) -> Option<&Forward> {
        if let Peer::Forwarded(forward) = &self.stream.as_ref()?.peer {
            Some(forward)
        } else {
            None
        }
    }

    /// For one that has ended after `age`: its caller's address, and how its target failed, if it did.
    pub fn target_failure(&self, age: Duration) -> Option<(SocketAddr, String)> {
        let is_silent =
            age >= SLOW_BACKEND && self.stream.as_ref().is_some_and(Stream::is_dialling);
        let silence = || is_silent.then(|| format!("no answer in {} s", age.as_secs()));
        Some((
            self.called_from?,
            self.socket.error.as_ref().map(ToString::to_string).or_else(silence)?,
        ))
    }

    /// Whether the peer's end is still to be passed to the application.
    pub fn is_delivering(&self) -> bool {
        self.stream.as_ref().is_some_and(Stream::is_delivering)
    }

    /// Moves one turn's share of bytes each way.
    pub fn pump(
        &mut self,
        endpoint: &mut Endpoint,
        key: ConnectionKey,
        scratch: &mut Scratch,
    ) -> Step {
        match &mut self.stream {
            Some(stream) => stream.pump(&mut self.socket, endpoint, key, scratch),
            None => relay::pump(&mut self.socket, endpoint, key, scratch),
        }
    }
}
