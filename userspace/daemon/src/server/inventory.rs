//! What a worker says of its connections, for `connections` and the status.

use super::{ApiServer, Core};
use crate::authorization::Authorization;
use crate::config::CONFIGURED_UID;
use crate::session::Session;
use minimalt_api::status::{Connection, ServiceCounts};
use minimalt_proto::ConnectionKey;
use std::collections::BTreeMap;

impl ApiServer {
    fn describe(
        &self,
        core: &Core,
        key: ConnectionKey,
        authorization: &Authorization,
    ) -> Connection {
        let (policy, tunnel) = (&self.policy, core.endpoint.tunnel_of(key));
        let (server, service, user, label, uid) = match *authorization {
            Authorization::Calling { uid, server, service, user, .. } => {
                let label = user.and_then(|user| policy.user_name(&user)).map(String::from);
                (Some(server), service, user, label, Some(uid).filter(|uid| *uid != CONFIGURED_UID))
            }
            Authorization::Serving { service, user, uids } => {
                let label = user.and_then(|user| self.shared.offers.label(policy, &service, &user));
                (None, service, user, label, uids.map(|(_, accepted_by)| accepted_by))
            }
        };
        Connection {
            direction: if server.is_some() { "out" } else { "in" }.into(),
            service: service.to_string(),
            user: user.map(|key| key.to_string()),
            label,
            server: server.map(|key| key.to_string()),
            peer: tunnel.as_ref().map(|tunnel| tunnel.peer.to_string()),
            path: tunnel.map(|tunnel| tunnel.path.name().into()),
            session: core.endpoint.status(key).session.map(|id| id.to_string()),
            uid,
            age_ms: core.endpoint.age(key).as_millis() as u64,
            ..Connection::default()
        }
    }

    /// All of them, or only those of one uid.
    pub(super) fn connections(&self, core: &Core, only: Option<u32>) -> Vec<Connection> {
        let is_shown = |authorization: &Authorization| match *authorization {
            Authorization::Calling { uid, .. }
            | Authorization::Serving { uids: Some((_, uid)), .. } => {
                only.is_none_or(|only| only == uid)
            }
            Authorization::Serving { .. } => only.is_none(),
        };
        let shown = self.sessions.iter().filter(|(_, session)| is_shown(&session.authorization));
        let describe = |(key, session): (_, &Session)| Connection {
            proxy: session.forward().and_then(|forward| forward.table.clone()),
            bytes_sent: session.socket.bytes_read,
            bytes_received: session.socket.bytes_written,
            ..self.describe(core, key, &session.authorization)
        };
        shown.map(describe).collect()
    }

    pub(super) fn service_counts(&self) -> BTreeMap<String, ServiceCounts> {
        let mut counts = self.sessions.journal.counts();
        for (_, Session { authorization, socket, .. }) in self.sessions.iter() {
            if let Authorization::Serving { service, .. } = authorization {
                *counts.entry(service.to_string()).or_default() += ServiceCounts {
                    connections: 1,
                    bytes_sent: socket.bytes_read,
                    bytes_received: socket.bytes_written,
                    ..ServiceCounts::default()
                };
            }
        }
        counts
    }
}
