//! What other threads ask of a worker's API server.

use crate::caller::{Caller, ConnectOptions, Forward};
use crate::config::Policy;
use crate::descriptors::Victim;
use crate::session::Session;
use minimalt_api::Connect;
use minimalt_api::status::{Connection, ServiceCounts};
use minimalt_directory::{Answer, Place, Route};
use minimalt_io::handover::Shared;
use minimalt_proto::{ConnectionKey, Incoming, MovedTunnel, ServiceName};
use socket2::Socket;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use tokio::sync::oneshot;

pub enum Command {
    Connect(Caller, Route, ConnectOptions),
    /// An ACCEPT, matched with one of this worker's connections in a backlog.
    Accept(Caller, ServiceName, ConnectionKey),
    /// The service that a connection was waiting for has gone.
    Withdrawn(ConnectionKey),
    /// To a [`crate::shared::ControlRequest::Question`].
    Answer(ConnectionKey, Answer),
    /// To a [`crate::shared::ControlRequest::Target`], with the address if there is one.
    Resolved(Incoming, Place, Option<SocketAddr>),
    /// There is a new policy. Answered with the number of connections reset.
    Reloaded(oneshot::Sender<usize>),
    /// The revocations are as fresh as they will get for now, so callers need no longer wait.
    AdmitHeldBack,
    /// Answered with those of this uid, or with all.
    Connections(Option<u32>, oneshot::Sender<Vec<Connection>>),
    ServiceCounts(oneshot::Sender<BTreeMap<String, ServiceCounts>>),
    /// A caller that the control plane has accepted.
    Call(Caller, Connect),
    Forward(Socket, Connect, Shared<Forward>),
    ForwardEnded,
    /// A newcomer on another worker needs its descriptor.
    Evict(Victim),
    Migration(Box<Migration>),
    /// Take no more requests.
    Drain,
}

/// A tunnel on its way to the worker that reads its packets, with its applications' sockets.
pub struct Migration {
    pub tunnel: MovedTunnel,
    pub sessions: Vec<(ConnectionKey, Session)>,
    /// What its connections were last checked against.
    pub policy: Arc<Policy>,
}
