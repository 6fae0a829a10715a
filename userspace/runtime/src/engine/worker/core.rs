//! The part of a worker that its application acts on.

use super::inbound::Inbound;
use super::links::Links;
use crate::engine::{Link, Node, OnDatagram, WorkerCommand, refusal_for};
use foldhash::HashMap;
use minimalt_directory::Route;
use minimalt_proto::{
    ConnectionKey, Endpoint, Identity, MoveHint, MovedTunnel, RateLimiter, Request, ServiceName,
    Time,
};
use minimalt_rpc::Refusal;
use minimalt_sodium::SigningKey;
use mio::Registry;
use std::sync::Arc;

const LOG_RATE: RateLimiter = RateLimiter::per_second(20, 200);

pub struct Core<C> {
    pub index: usize,
    pub node: Arc<Node<C>>,
    pub endpoint: Endpoint,
    pub now: Time,
    /// Tokens from [`minimalt_io::Port::FIRST_FREE_TOKEN`] up are the application's.
    pub registry: Registry,
    /// Connections that the application has ended to make room for others.
    pub evicted: u64,
    pub(super) links: Links,
    pub(super) inbound: Inbound<C>,
    pub(super) log_repaid_at: Time,
}

impl<C: Send + 'static> Core<C> {
    pub fn read_clock(&mut self) {
        self.now = minimalt_io::now();
        self.endpoint.set_time(self.now);
    }

    /// Call when idle. True if it did work.
    pub(crate) fn precompute(&mut self) -> bool {
        self.endpoint.precompute().then(minimalt_sodium::wipe_stack).is_some()
    }

    /// Limits the log lines that peers can cause.
    pub fn may_log(&mut self) -> bool {
        LOG_RATE.take(&mut self.log_repaid_at, self.now)
    }

    pub fn connect(
        &mut self,
        route: &Route,
        service: ServiceName,
        user: Option<Arc<SigningKey>>,
        own_tunnel: bool,
    ) -> Result<ConnectionKey, Refusal> {
        let target = route.target().clone();
        if let Some(record) = route.record().filter(|record| self.now < record.usable_until) {
            self.endpoint.learn_record(&target, &record.ephemeral, record.usable_until - self.now);
        }
        // Those who have filled the shared tunnel must not keep others out.
        let own_tunnel = own_tunnel || self.endpoint.is_shared_tunnel_full(&target);
        self.endpoint.connect(Request { target, service, user, own_tunnel }).map_err(refusal_for)
    }

    /// Gives a connection to a link. `server` is the host that was called, if this end called.
    pub fn attach_link(
        &mut self,
        key: ConnectionKey,
        link: Link,
        on_datagram: OnDatagram,
        server: Option<Identity>,
    ) {
        let (mailboxes, worker) = (self.node.mailboxes.clone(), self.index);
        link.set_waker(move || mailboxes[worker].send(WorkerCommand::LinkReady(key)));
        self.links.insert(key, link, on_datagram, server);
        self.links.poll(&mut self.endpoint, key);
    }

    /// Sends an exported tunnel to the hint's worker. `pack` makes the command that carries it, whose
    /// receiver calls [`Self::import_tunnel`].
    pub fn send_tunnel(
        &mut self,
        hint: MoveHint,
        tunnel: MovedTunnel,
        pack: impl FnOnce(MovedTunnel) -> C,
    ) {
        let worker = usize::from(hint.worker);
        let shared =
            tunnel.target().filter(|(_, is_shared)| *is_shared).map(|(target, _)| target.clone());
        self.inbound.forwarder.on_departure(tunnel.gate_keys(), worker, self.now);
        self.node.send(worker, pack(tunnel));
        // Only now, so that no new connection reaches that worker before its tunnel.
        shared.into_iter().for_each(|target| self.node.set_home(target, worker));
    }

    /// Returns each connection's new key, by its old one.
    pub fn import_tunnel(&mut self, tunnel: MovedTunnel) -> HashMap<ConnectionKey, ConnectionKey> {
        self.inbound.forwarder.on_arrival(&tunnel.gate_keys());
        self.endpoint.import_tunnel(tunnel)
    }
}
