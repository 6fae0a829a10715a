//! What an endpoint tells its owner of servers that do not answer, and the help that it takes.

use super::Endpoint;
use crate::probe::all_remotes;
use crate::tunnel::{Client, Side, Tunnel};
use crate::{Attempt, Failure, Identity, Path, Seen, Target, Via};
use std::sync::Arc;
use std::time::Duration;

/// A host with more is not worth a search for one that works.
const MAX_TUNNELS_FOR_NEW_PORT: usize = 1024;

fn is_searching_for(tunnel: &Tunnel, server: Identity) -> bool {
    tunnel.client().is_some_and(|client| client.is_searching() && client.target.identity == server)
}

impl Endpoint {
    /// The servers that probes have not reached for this long. Their names are worth a new lookup.
    pub fn silent_servers(&self, span: Duration) -> impl Iterator<Item = Identity> {
        self.cx.searches.silent_for(span, self.cx.now)
    }

    /// What has been tried since the server was last heard, if that is in the last few seconds.
    pub fn attempts(&self, server: &Identity) -> &[Attempt] {
        self.cx.searches.attempts(server)
    }

    /// Adds what this host has seen to the attempts.
    pub fn note_seen(&mut self, seen_on: impl Fn(&Path) -> Option<Seen>) {
        self.cx.searches.note_all(seen_on);
    }

    /// Has the tunnels and lookups that are searching for this server try these addresses.
    pub fn redirect(&mut self, target: &Arc<Target>) {
        if !self.cx.searches.is_running(&target.identity) {
            return;
        }
        let redirect = |tunnel: &mut Tunnel, cx: &mut _| {
            if let Side::Client(client) = &mut tunnel.side {
                client.redirect(&tunnel.core, cx, target);
            }
        };
        self.with_tunnels_where(|tunnel| is_searching_for(tunnel, target.identity), redirect);
        let lookups = self.lookups.iter().filter(|(_, it)| it.probe.server == target.identity);
        for key in Vec::from_iter(lookups.map(|(key, _)| key)) {
            let lookup = &mut self.lookups[key];
            let remotes = [target, &lookup.target].map(|it| all_remotes(it, &self.cx.config));
            lookup.probe.redirect(self.cx.now, remotes.concat());
            self.set_lookup_timer(key);
        }
    }

    /// Fails the requests that wait for a silent server, since another can take new ones.
    pub fn give_up_on(&mut self, target: &Target) {
        let why = "its host has stopped answering, and new requests go to another of that name";
        self.with_tunnels_where(
            |tunnel| {
                tunnel.client().is_some_and(|client| client.is_searching() && client.is_for(target))
            },
            |tunnel, cx| tunnel.core.connections.fail_requests(cx, why),
        );
        self.fail_lookups_of(|other| other == target, Failure::Timeout);
    }

    /// Whether UDP has got no answer for this long, and no connection relies on this host's port.
    /// A NAT or a firewall may then be stuck on that port alone.
    pub fn wants_new_port(&self, span: Duration) -> bool {
        if self.tunnels.len() > MAX_TUNNELS_FOR_NEW_PORT {
            return false;
        }
        let busy = || self.tunnels.values().filter(|tunnel| tunnel.core.connections.count() > 0);
        let lacks_udp = busy().any(|tunnel| {
            tunnel.client().is_some_and(|client| {
                client.on_tcp_since(&tunnel.core).is_some_and(|since| self.cx.now - since >= span)
            })
        });
        let udp_works = busy().any(|tunnel| {
            tunnel.core.path.active().via == Via::Udp
                && !tunnel.client().is_some_and(Client::is_searching)
        });
        !udp_works && (lacks_udp || self.silent_servers(span).next().is_some())
    }
}
