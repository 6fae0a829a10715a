//! One connection: two streams, and where it stands in its life.

use crate::handles::TunnelKey;
use crate::memory::Memory;
use crate::stream::{Account, Datagrams, RecvStream, RpcReader, SendStream};
use crate::wire::rpc::{Create, RpcHeader};
use crate::{Counters, Failure, Holder, Identity, ServiceName, SessionId, Target, Time};
use minimalt_sodium::SigningKey;
use std::sync::Arc;
use std::time::Duration;

#[derive(Debug, Clone)]
pub struct Request {
    pub target: Arc<Target>,
    pub service: ServiceName,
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
    /// CachedRecord once the service has accepted.
    pub session: Option<SessionId>,
    pub failure: Option<Failure>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SendState {
    InFlight,
    /// The peer's daemon has all that was written, and the end if that was.
    Flushed,
}

#[derive(Debug)]
pub(crate) enum Stage {
    /// Connection 0.
    Control,
    /// A client waits for the verdict.
    Requested(Request),
    /// A server waits for the whole of the create RPC.
    Creating,
    /// A server waits for its application's verdict.
    Offered,
    Open,
}

pub(crate) struct Connection {
    pub stage: Stage,
    pub failure: Option<Failure>,
    pub tunnel: Option<TunnelKey>,
    /// `None` while it waits for a tunnel or for credit.
    pub id: Option<u64>,
    pub session: SessionId,
    /// At a server, once it has read the create.
    pub holder: Holder,
    pub send: SendStream,
    pub recv: RecvStream,
    pub reader: RpcReader,
    /// `None` until the first is sent or received.
    pub datagrams: Option<Box<Datagrams>>,
    /// How long its small writes may wait for company.
    pub max_delay: Duration,
    /// Payload bytes that the application still owes the message it began.
    pub message_left: usize,
    pub created: Time,
    /// When a packet first carried any of it on its present tunnel.
    pub first_sent: Option<Time>,
    /// The application knows the key and has not released it.
    pub held: bool,
    pub notified: bool,
    pub queued: bool,
    pub wants_space: bool,
    pub wants_flush: bool,
}

impl Connection {
    /// All but connection 0 must have been admitted by [`Memory::admit_connection`].
    pub fn new(stage: Stage, now: Time) -> Self {
        Self {
            held: matches!(stage, Stage::Requested(_)),
            stage,
            failure: None,
            tunnel: None,
            id: None,
            session: SessionId::default(),
            holder: Holder::default(),
            send: SendStream::new(),
            recv: RecvStream::new(now),
            reader: RpcReader::default(),
            datagrams: None,
            max_delay: Duration::ZERO,
            message_left: 0,
            created: now,
            first_sent: None,
            notified: false,
            queued: false,
            wants_space: false,
            wants_flush: false,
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

    /// Those that its buffers have from the pool.
    pub fn chunks(&self) -> usize {
        let datagrams = self.datagrams.as_ref().map_or(0, |datagrams| datagrams.chunks());
        self.send.chunks() + self.recv.chunks() + datagrams
    }

    pub fn has_datagrams_to_send(&self) -> bool {
        self.datagrams.as_ref().is_some_and(|datagrams| datagrams.has_outgoing())
    }

    pub fn has_something_to_send(&self) -> bool {
        self.send.next_offset().is_some() || self.has_datagrams_to_send()
    }

    /// Acts on the datagrams, if there are any, of a connection that no tunnel holds.
    pub fn with_detached_datagrams(
        &mut self,
        memory: &mut Memory,
        counters: &mut Counters,
        act: impl FnOnce(&mut Datagrams, &mut Account),
    ) {
        let tunnel_growth = &mut self.growth();
        if let Some(datagrams) = &mut self.datagrams {
            act(datagrams, &mut Account { memory, tunnel_growth, counters });
        }
    }

    pub fn write_control(&mut self, memory: &mut Memory, function: u16, body: &[u8]) {
        let header = RpcHeader { control: true, function, len: body.len() as u32 };
        self.send.write(memory, &header.encode());
        self.send.write(memory, body);
    }

    /// The failure that tells the truth about what the service may have got.
    pub fn failure_for(&self, reason: &'static str) -> Failure {
        match (&self.stage, self.first_sent) {
            (Stage::Requested(_), None) => Failure::Timeout,
            (Stage::Requested(_), Some(_)) => Failure::UnknownOutcome(reason),
            _ => Failure::Reset(reason),
        }
    }

    pub fn free(mut self, memory: &mut Memory, counters: &mut Counters) {
        self.with_detached_datagrams(memory, counters, Datagrams::clear);
        self.send.clear(memory);
        self.recv.clear(memory);
        if !matches!(self.stage, Stage::Control) {
            memory.release_connection(self.growth());
        }
    }
}
