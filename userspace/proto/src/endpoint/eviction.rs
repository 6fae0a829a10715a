//! When tunnels or connections run short, evicts those of the source that holds the most.

use super::Endpoint;
use crate::handles::TunnelKey;
use crate::holdings::reserve_of;
use crate::limits::MAX_CONNECTIONS_PER_TUNNEL;
use crate::tunnel::Tunnel;
use crate::{Admission, ConnectionKey, Failure, Holder, Holdings, ResetCode, Target};
use std::net::IpAddr;

const EVICTED: &str = "this end was full, and the caller held more than its share";

/// The address of the client, at a server.
fn caller(tunnel: &Tunnel) -> Option<IpAddr> {
    tunnel.client().is_none().then(|| tunnel.core.source())
}

impl Endpoint {
    /// The limit that outgoing connections have nearly reached, if any. The owner should then
    /// share what is left among its local callers, as with [`Holdings`].
    pub fn shortage(&self) -> Option<Failure> {
        let holds_most = self.is_short_of_tunnels() && 2 * self.client_tunnels > self.tunnels.len();
        let memory = self.cx.memory.is_tight().then_some("memory for connections");
        memory.or(holds_most.then_some("tunnels")).map(Failure::LocalLimit)
    }

    /// Whether a new connection on the shared tunnel would have to wait for another to end.
    pub fn is_shared_tunnel_full(&self, target: &Target) -> bool {
        let tunnel = self.shared_tunnels.get(target).map(|key| &self.tunnels[*key]);
        tunnel.is_some_and(|it| it.core.connections.count() as u64 >= MAX_CONNECTIONS_PER_TUNNEL)
    }

    /// Ends the tunnels that these addresses have opened.
    pub fn close_tunnels_from(&mut self, is_unwanted: impl Fn(IpAddr) -> bool) {
        self.with_tunnels_where(
            |tunnel| caller(tunnel).is_some_and(&is_unwanted),
            |tunnel, _| tunnel.core.close("the caller's address is blocked"),
        );
    }

    fn is_short_of_tunnels(&self) -> bool {
        let limit = self.cx.config.max_tunnels;
        self.tunnels.len() + reserve_of(limit as u64) as usize >= limit
    }

    pub(super) fn is_full_for(&self, address: IpAddr) -> bool {
        self.cx.draining
            || self.tunnels.len() >= self.cx.config.max_tunnels
            || (self.is_short_of_tunnels() && self.tunnel_holdings.refuses(Holder::remote(address)))
    }

    /// Counts who holds what, if something is short and the last count is stale.
    pub(super) fn refresh_holdings(&mut self) {
        let now = self.cx.now;
        if self.is_short_of_tunnels() && self.tunnel_holdings.is_stale(now) {
            let own =
                |it: &Tunnel, idle| it.client().is_some() && it.core.connections.is_idle() == idle;
            self.client_tunnels = self.tunnels.values().filter(|it| own(it, false)).count();
            self.with_tunnels_where(|it| own(it, true), |it, _| it.core.close("it was idle"));
            self.tunnel_holdings = Holdings::snapshot(now, self.served_tunnels());
        }
        if self.cx.memory.is_tight() && self.cx.holdings.is_stale(now) {
            let connections = &self.cx.connections;
            let all = self.served_tunnels().flat_map(|(source, tunnel)| {
                let keys = self.tunnels[tunnel].core.connections.numbered();
                keys.map(move |key| (connections[key].holder.with_source(source), key))
            });
            self.cx.holdings = Holdings::snapshot(now, all);
        }
    }

    fn served_tunnels(&self) -> impl Iterator<Item = (Holder, TunnelKey)> {
        self.tunnels.iter().filter_map(|(key, it)| Some((Holder::remote(caller(it)?), key)))
    }

    /// A tunnel evicts nobody until its address is validated. It then evicts others to make up for
    /// what it has taken from the reserves.
    pub(super) fn make_room_for_tunnel(&mut self, key: TunnelKey) {
        if self.is_short_of_tunnels() {
            let source = Holder::remote(self.tunnels[key].core.source());
            let is_held =
                |key| self.tunnels.get(key).is_some_and(|it| it.core.close_reason.is_none());
            if let Admission::Evict(victim) = self.tunnel_holdings.admit(source, is_held) {
                self.cx.counters.tunnels_evicted += 1;
                self.with_tunnel(victim, |tunnel, _| tunnel.core.close(EVICTED));
            }
            self.tunnel_holdings.add(source, key);
        }
        let connections = self.tunnels[key].core.connections.numbered();
        for key in Vec::from_iter(connections.take(self.cx.memory.connections_in_reserve())) {
            self.make_room_for_connection(key);
        }
    }

    /// A connection evicts another only once it is accepted and its address is validated.
    pub(super) fn make_room_for_connection(&mut self, key: ConnectionKey) {
        if self.cx.memory.connections_in_reserve() == 0 {
            return;
        }
        self.refresh_holdings();
        let connections = &self.cx.connections;
        let Some(connection) = connections.get(key).filter(|it| it.is_open()) else { return };
        if connection.tunnel.is_none_or(|key| self.tunnels[key].core.connections.is_unvalidated()) {
            return;
        }
        let (holder, tunnel_of) = (connection.holder, |key| connections.get(key)?.tunnel);
        let admission = self.cx.holdings.admit(holder, |key| tunnel_of(key).is_some());
        if let Admission::Evict(victim) = admission {
            self.cx.counters.connections_evicted += 1;
            self.with_core(victim, |core, cx| {
                core.connections.reset(cx, victim, ResetCode::Busy, Failure::Reset(EVICTED));
            });
        }
        self.cx.holdings.add(holder, key);
    }
}
