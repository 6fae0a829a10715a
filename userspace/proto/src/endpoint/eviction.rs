//! When tunnels or connections run short, the source that holds most gives way.

use super::Endpoint;
use crate::connection::Connection;
use crate::holdings::{Admission, Holder, Holdings, reserve_of};
use crate::tunnel::{Side, Tunnel};
use crate::{ConnectionKey, Failure, ResetCode, Target};
use std::net::IpAddr;

const EVICTED: &str = "this end was full, and the caller held more than its share";

fn source(tunnel: &Tunnel) -> Option<Holder> {
    matches!(tunnel.side, Side::Server(_)).then(|| Holder::remote(tunnel.link.peer().ip()))
}

impl Endpoint {
    /// The limit whose reserve a new connection of this end's would take from, if local callers must contest it.
    pub fn shortage(&self) -> Option<Failure> {
        let holds_most = self.is_short_of_tunnels() && 2 * self.client_tunnels > self.tunnels.len();
        let memory = self.cx.memory.is_tight().then_some("memory for connections");
        memory.or(holds_most.then_some("tunnels")).map(Failure::LocalLimit)
    }

    /// Whether a new connection on the shared tunnel would have to wait for another to end.
    pub fn is_shared_tunnel_full(&self, target: &Target) -> bool {
        let open =
            self.shared_tunnels.get(target).map(|key| self.tunnels[*key].link.connections.count());
        open.is_some_and(|open| open as u64 >= crate::limits::MAX_CONNECTIONS_PER_TUNNEL)
    }

    /// Ends the tunnels that these addresses have opened.
    pub fn close_tunnels_from(&mut self, is_unwanted: impl Fn(IpAddr) -> bool) {
        let unwanted =
            |tunnel: &Tunnel| source(tunnel).is_some() && is_unwanted(tunnel.link.peer().ip());
        let affected: Vec<_> = self
            .tunnels
            .iter()
            .filter(|(_, tunnel)| unwanted(tunnel))
            .map(|(key, _)| key)
            .collect();
        for key in affected {
            self.with_tunnel(key, |tunnel, _| tunnel.link.close("the caller's address is blocked"));
        }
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

    /// Call before each packet.
    pub(super) fn refresh_holdings(&mut self) {
        let now = self.cx.now;
        if self.is_short_of_tunnels() && self.tunnel_holdings.is_stale(now) {
            self.close_idle_client_tunnels();
        }
        let served =
            || self.tunnels.iter().filter_map(|(key, tunnel)| Some((source(tunnel)?, key, tunnel)));
        if self.is_short_of_tunnels() && self.tunnel_holdings.is_stale(now) {
            self.tunnel_holdings =
                Holdings::snapshot(now, served().map(|(source, key, _)| (source, key)));
        }
        if self.cx.memory.is_tight() && self.cx.holdings.is_stale(now) {
            let all = served().flat_map(|(source, _, tunnel)| {
                tunnel.link.connections.calls().map(move |key| (source, key))
            });
            let claims =
                all.map(|(source, key)| (self.cx.connections[key].holder.from(source), key));
            self.cx.holdings = Holdings::snapshot(now, claims);
        }
    }

    fn close_idle_client_tunnels(&mut self) {
        let own = self.tunnels.iter().filter(|(_, tunnel)| source(tunnel).is_none());
        let (idle, busy): (Vec<_>, Vec<_>) =
            own.map(|(key, _)| key).partition(|key| self.tunnels[*key].link.is_idle());
        self.client_tunnels = busy.len();
        for key in idle {
            self.with_tunnel(key, |tunnel, _| tunnel.link.close("it was idle"));
        }
    }

    /// Call after each packet. Gives the reserves back what a tunnel took from them before its proof.
    pub(super) fn make_room_for_proved_tunnel(&mut self) {
        let Some((address, key)) = self.cx.just_proved.take() else { return };
        if self.is_short_of_tunnels() {
            let source = Holder::remote(address);
            let is_held = |key| {
                self.tunnels.get(key).is_some_and(|tunnel| tunnel.link.close_reason.is_none())
            };
            if let Admission::Evict(victim) = self.tunnel_holdings.admit(source, is_held) {
                self.cx.counters.tunnels_evicted += 1;
                self.with_tunnel(victim, |tunnel, _| tunnel.link.close(EVICTED));
            }
            self.tunnel_holdings.add(source, key);
        }
        let calls = self.tunnels[key]
            .link
            .connections
            .calls()
            .take(self.cx.memory.connections_in_reserve());
        calls.collect::<Vec<_>>().into_iter().for_each(|call| self.make_room_for(call));
    }

    /// Only a call that a service has accepted, from an address that is proved, takes from another.
    pub(super) fn make_room_for(&mut self, call: ConnectionKey) {
        if self.cx.memory.connections_in_reserve() == 0 {
            return;
        }
        self.refresh_holdings();
        let accepted = self.cx.connections.get(call).filter(|call| call.is_open());
        let is_proved =
            |call: &&Connection| call.tunnel.is_some_and(|key| self.tunnels[key].link.is_proved());
        let Some(holder) = accepted.filter(is_proved).map(|call| call.holder) else { return };
        let tunnel_of = |key| self.cx.connections.get(key).and_then(|call| call.tunnel);
        if let Admission::Evict(victim) =
            self.cx.holdings.admit(holder, |key| tunnel_of(key).is_some())
            && let Some(tunnel) = tunnel_of(victim)
        {
            self.cx.counters.connections_evicted += 1;
            self.with_tunnel(tunnel, |tunnel, cx| {
                tunnel.link.connections.reset(cx, victim, ResetCode::Busy, Failure::Reset(EVICTED));
            });
        }
        self.cx.holdings.add(holder, call);
    }
}
