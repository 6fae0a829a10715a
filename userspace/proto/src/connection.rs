//! One connection: its streams, its datagrams and its state.

use crate::handles::TunnelKey;
use crate::memory::{Account, Memory};
use crate::stream::{Datagrams, RecvStream, RpcReader, SendStream};
use crate::wire::rpc::{Create, RpcHeader};
use crate::{Counters, Failure, Holder, Identity, ServiceName, SessionId, Target, Time};
use minimalt_sodium::SigningKey;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::time::Duration;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Request {
    pub target: Arc<Target>,
    pub service: ServiceName,
    #[serde(with = "crate::snapshot::user_key")]
    pub user: Option<Arc<SigningKey>>,
    /// Use a tunnel for this connection alone, instead of the one shared with all others.
    pub own_tunnel: bool,
}

impl Request {
    pub(crate) fn create_rpc(&self, authenticator: [u8; 32]) -> Vec<u8> {
        let user = self.user.as_ref().map(|key| (Identity::of(key), authenticator));
        Create { service: self.service, user }.encode()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Status {
    /// Known once the service has accepted.
    pub session: Option<SessionId>,
    pub failure: Option<Failure>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SendState {
    InFlight,
    /// The peer has acknowledged all that was written, including any end of the stream.
    Flushed,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) enum Stage {
    /// Connection 0.
    #[default]
    Control,
    /// A client waits for the server to accept or refuse.
    Requested(Request),
    /// A server waits for the whole of the create RPC.
    Creating,
    /// A server waits for its application to accept or refuse.
    Offered,
    Open,
}

/// Whether the application has a connection's key.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum AppRef {
    /// Not yet, or no longer.
    #[default]
    None,
    Held,
    /// Held, and an `Event::Changed` is queued for it.
    Notified,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Connection {
    pub stage: Stage,
    pub failure: Option<Failure>,
    pub tunnel: Option<TunnelKey>,
    /// `None` while it waits for a tunnel or for credit.
    pub id: Option<u64>,
    pub session: SessionId,
    /// Whom it counts against. A server sets this when it reads the create RPC.
    pub holder: Holder,
    pub send: SendStream,
    pub recv: RecvStream,
    pub reader: RpcReader,
    /// `None` until the first is sent or received.
    pub datagrams: Option<Box<Datagrams>>,
    /// How long its small writes may wait to share a packet.
    pub max_delay: Duration,
    /// Payload bytes still to be written of the message that was begun.
    pub message_left: usize,
    pub created: Time,
    /// When its application last read or wrote.
    pub used_at: Time,
    /// When a packet first carried any of it on its present tunnel.
    pub first_sent: Option<Time>,
    pub app: AppRef,
    /// It is in its tunnel's queue of connections with something to send.
    pub queued: bool,
    /// What the application waits to be told of.
    pub wants_space: bool,
    pub wants_flush: bool,
}

impl Connection {
    /// All but connection 0 must have been admitted by [`Memory::admit_connection`].
    pub fn new(stage: Stage, now: Time) -> Self {
        Self {
            app: if matches!(stage, Stage::Requested(_)) { AppRef::Held } else { AppRef::None },
            stage,
            send: SendStream::new(),
            recv: RecvStream::new(now),
            created: now,
            ..Self::default()
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open)
    }

    pub fn request(&self) -> Option<&Request> {
        match &self.stage {
            Stage::Requested(request) => Some(request),
            _ => None,
        }
    }

    pub fn is_writable(&self) -> bool {
        let started = matches!(self.stage, Stage::Requested(_) | Stage::Open);
        started && self.failure.is_none() && self.send.is_open()
    }

    pub fn growth(&self) -> u64 {
        let datagrams = self.datagrams.as_ref().map_or(0, |datagrams| datagrams.growth());
        self.send.growth() + self.recv.growth() + datagrams
    }

    /// How many chunks its buffers have from the pool.
    pub fn chunks(&self) -> usize {
        let datagrams = self.datagrams.as_ref().map_or(0, |datagrams| datagrams.chunks());
        self.send.chunks() + self.recv.chunks() + datagrams
    }

    /// Only for an endpoint that is ending, since it settles no account.
    pub fn erase(&mut self, memory: &mut Memory) {
        self.send.clear(memory);
        self.recv.clear(memory);
        let (growth, counters) = (&mut self.growth(), &mut Counters::default());
        if let Some(datagrams) = &mut self.datagrams {
            datagrams.clear(&mut Account { memory, growth, counters });
        }
    }

    pub fn open_datagrams(&mut self) -> &mut Datagrams {
        self.datagrams.get_or_insert_default()
    }

    pub fn has_datagrams_to_send(&self) -> bool {
        self.datagrams.as_ref().is_some_and(|datagrams| datagrams.has_outgoing())
    }

    pub fn has_something_to_send(&self) -> bool {
        self.send.next_offset().is_some() || self.has_datagrams_to_send()
    }

    pub fn write_control(&mut self, memory: &mut Memory, function: u16, body: &[u8]) {
        let header = RpcHeader { control: true, function, len: body.len() as u32 };
        self.send.write(memory, &header.encode());
        self.send.write(memory, body);
    }

    /// Chooses the failure by what the service may have received.
    pub fn failure_for(&self, reason: &'static str) -> Failure {
        match (&self.stage, self.first_sent) {
            (Stage::Requested(_), None) => Failure::Timeout,
            (Stage::Requested(_), Some(_)) => Failure::UnknownOutcome(reason),
            _ => Failure::Reset(reason),
        }
    }
}
