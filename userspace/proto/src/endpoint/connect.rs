//! Finds a tunnel for a client's connection, and another if that one ends before delivering it.

use super::Endpoint;
use super::shared_state::NEVER_OPENED;
use crate::handles::TunnelKey;
use crate::records::CachedRecord;
use crate::tunnel::{Client, CloseReason, Side};
use crate::{ConnectionKey, Failure, Identity, Request, Via};

pub(super) const STOPPING: Failure = Failure::LocalLimit("connections, as it is stopping");

impl Endpoint {
    /// Ends all tunnels and lookups to these servers. Their connections fail, and are not retried.
    pub fn close_tunnels_to(&mut self, revoked: impl Fn(&Identity) -> bool) {
        self.with_tunnels_where(
            |tunnel| tunnel.client().is_some_and(|client| revoked(&client.target.identity)),
            |tunnel, _| tunnel.core.close_reason = Some(CloseReason::Revoked),
        );
        self.fail_lookups_of(|target| revoked(&target.identity), Failure::ServerRevoked);
        self.cx.records.forget(&revoked);
        self.cx.users.forget_servers(&revoked);
    }

    /// Puts a connection in an open tunnel or a new one, or has it wait for the server's record.
    /// `fresh` is a record that has just arrived, which is used however soon it expires.
    pub(super) fn dispatch(&mut self, key: ConnectionKey, fresh: Option<&CachedRecord>) {
        if let Err(failure) = self.try_dispatch(key, fresh) {
            self.cx.fail(key, failure);
        }
    }

    fn try_dispatch(
        &mut self,
        key: ConnectionKey,
        fresh: Option<&CachedRecord>,
    ) -> Result<(), Failure> {
        let cx = &mut self.cx;
        let connection = cx.connections.get(key).filter(|connection| connection.failure.is_none());
        let Some(request) = connection.and_then(|it| it.request()).cloned() else { return Ok(()) };
        if cx.closing {
            return Err(STOPPING);
        }
        let tunnel = match self.shared_tunnels.get(&request.target) {
            Some(&tunnel) if !request.own_tunnel => tunnel,
            _ => {
                // If the cached record is unacceptable, ask again: the server may have been fixed.
                let acceptable = |it: &CachedRecord| cx.config.version_for(&it.record).is_ok();
                let cached =
                    || cx.records.select(&request.target.identity, cx.now).filter(acceptable);
                match fresh.cloned().or_else(cached) {
                    Some(record) => self.open_client_tunnel(request, &record, fresh.is_some())?,
                    None => return self.await_record(request.target, key),
                }
            }
        };
        self.with_tunnel(tunnel, |tunnel, cx| {
            tunnel.core.connections.attach(cx, key);
            // A held connection sends nothing that would open the tunnel, or show that it has gone.
            tunnel.core.ping_due |= tunnel.core.connections.is_held();
            if let Side::Client(client) = &mut tunnel.side {
                client.cut_backoff(cx.now);
            }
        });
        Ok(())
    }

    fn open_client_tunnel(
        &mut self,
        request: Request,
        record: &CachedRecord,
        has_just_answered: bool,
    ) -> Result<TunnelKey, Failure> {
        self.refresh_holdings();
        if self.tunnels.len() >= self.cx.config.max_tunnels {
            return Err(Failure::LocalLimit("tunnels"));
        }
        let (cx, addresses) = (&mut self.cx, &request.target.addresses);
        let last_good =
            record.address.filter(|(address, _)| has_just_answered || addresses.contains(address));
        let others = addresses.iter().map(|address| (*address, Via::Udp));
        let usable = last_good
            .into_iter()
            .chain(others)
            .filter(|(at, _)| cx.config.may_call(&request.target, at));
        let path = cx.host.route(usable).ok_or(Failure::NoRoute)?;
        let open = |key| Client::open(cx, &mut self.key_share, key, &request, record, path);
        let key = self.tunnels.try_insert_with_key(open)?;
        if !request.own_tunnel {
            self.shared_tunnels.insert(request.target, key);
        }
        Ok(key)
    }

    /// Sends a connection whose tunnel has ended on a new one, if the service cannot have received
    /// any of it. Otherwise the connection fails. See "At most once" in the specification.
    pub(super) fn retry_connection(&mut self, key: ConnectionKey, reason: CloseReason) {
        let connection = &mut self.cx.connections[key];
        if connection.recv.is_complete() && connection.send.is_complete() {
            return self.cx.free_if_unused(key);
        }
        let untouched = connection.request().is_some()
            && connection.send.nothing_acknowledged()
            && connection.recv.is_untouched();
        let undelivered = connection.first_sent.is_none_or(|sent| match reason {
            CloseReason::Local(_) | CloseReason::Revoked => false,
            CloseReason::Goodbye { highest_seen } => connection.id > Some(highest_seen),
            CloseReason::Gone { quiet, .. } if !self.cx.config.resend_after_restart => {
                quiet >= NEVER_OPENED
            }
            // The margin allows for the two clocks running at different rates.
            CloseReason::Gone { quiet, .. } => (self.cx.now - sent) * 1001 / 1000 < quiet,
        });
        let expired = self.cx.now >= connection.created + self.cx.config.connect_timeout;
        let failure = match reason {
            _ if !(untouched && undelivered) => connection.failure_for(match reason {
                CloseReason::Local(text) => text,
                CloseReason::Revoked => "the server's key is revoked",
                CloseReason::Goodbye { .. } => "the other end closed the tunnel",
                CloseReason::Gone { .. } => "the server restarted or forgot the tunnel",
            }),
            CloseReason::Gone { full: true, .. } => Failure::ServerFull,
            CloseReason::Revoked => Failure::ServerRevoked,
            _ if expired => Failure::Timeout,
            _ => {
                self.cx.counters.connections_resent += u64::from(connection.first_sent.is_some());
                (connection.id, connection.first_sent) = (None, None);
                connection.send.rewind();
                connection.datagrams.iter_mut().for_each(|datagrams| datagrams.rewind());
                return self.dispatch(key, None);
            }
        };
        self.cx.fail(key, failure);
    }
}
