//! Moves a tunnel, with its connections, to the worker that reads its packets.

use super::Endpoint;
use super::shared_state::Location;
use crate::connection::Connection;
use crate::handles::Owner;
use crate::memory::TunnelUsage;
use crate::records::Entry;
use crate::tunnel::{Side, Tunnel};
use crate::wire::header::GateKey;
use crate::{ConnectionKey, MoveHint, Target, Time};
use foldhash::HashMap;
use std::sync::Arc;

/// A tunnel between two endpoints. It must be given to [`Endpoint::import_tunnel`], if only back to the one
/// that it left.
pub struct MovedTunnel {
    tunnel: Box<Tunnel>,
    connections: Vec<(ConnectionKey, Connection)>,
    holding: TunnelUsage,
    /// What a client knows of its server.
    records: Option<Entry>,
    left_at: Time,
}

impl MovedTunnel {
    /// The gate steers these to the old endpoint until the tunnel has arrived.
    pub fn gate_keys(&self) -> Vec<GateKey> {
        self.tunnel.link.gate_keys()
    }

    /// The keys that the application held its connections by.
    pub fn held_connections(&self) -> impl Iterator<Item = ConnectionKey> {
        self.connections.iter().filter(|(_, connection)| connection.held).map(|(key, _)| *key)
    }

    /// The server of a client's tunnel, and whether new connections to it join this tunnel.
    pub fn target(&self) -> Option<(&Arc<Target>, bool)> {
        match &self.tunnel.side {
            Side::Client(client) => Some((&client.target, !client.dedicated)),
            Side::Server(_) => None,
        }
    }
}

impl Endpoint {
    /// Whether it should be given no more tunnels while another worker has room.
    pub fn is_nearly_full(&self) -> bool {
        self.cx.draining
            || self.cx.memory.is_scarce()
            || 4 * self.tunnels.len() >= 3 * self.cx.config.max_tunnels
    }

    /// Takes the tunnel out, if it can move now and the application can move every connection that
    /// it holds on it. Those keys are void from then on.
    pub fn export_tunnel(
        &mut self,
        MoveHint { tunnel: key, .. }: MoveHint,
        can_move: impl Fn(ConnectionKey) -> bool,
    ) -> Option<MovedTunnel> {
        let cx = &mut self.cx;
        let tunnel = self.tunnels.get(key).filter(|tunnel| tunnel.can_move() && !cx.draining)?;
        let (connections, keys) = (&tunnel.link.connections, tunnel.link.connections.keys());
        let mut holding =
            TunnelUsage { connections: connections.count(), growth: connections.growth, chunks: 0 };
        if !cx.memory.can_export(holding)
            || keys.iter().any(|key| cx.connections[*key].held && !can_move(*key))
        {
            return None;
        }

        let mut tunnel = self.tunnels.remove(key)?;
        cx.tunnel_count = self.tunnels.len();
        self.timers
            .remove(&(std::mem::replace(&mut tunnel.armed, Time::NEVER), Owner::Tunnel(key)));
        if std::mem::take(&mut tunnel.queued) {
            self.busy.retain(|busy| *busy != key);
        }
        cx.host.export_ids(&tunnel.link.gate_keys());
        let take = |key| Some((key, cx.connections.remove(key)?));
        let connections: Vec<_> = keys.into_iter().filter_map(take).collect();
        holding.chunks = connections.iter().map(|(_, connection)| connection.chunks()).sum();
        cx.memory.export(holding);
        let records = match &tunnel.side {
            Side::Client(client) => {
                if !client.dedicated {
                    self.shared_tunnels.remove(&client.target);
                }
                cx.records.export(&client.target.identity)
            }
            Side::Server(server) => {
                let mut shard = self.shared.lock(server.first_id, cx.now);
                shard.locations.insert(tunnel.link.handle, Location::InTransit);
                None
            }
        };
        Some(MovedTunnel { tunnel, connections, holding, records, left_at: cx.now })
    }

    /// Returns each connection's new key, by its old one. Any of them may have changed meanwhile
    /// with no event.
    pub fn import_tunnel(&mut self, moved: MovedTunnel) -> HashMap<ConnectionKey, ConnectionKey> {
        let MovedTunnel { tunnel, connections, holding, records, left_at } = moved;
        self.set_time(left_at);
        let (key, cx) = (self.tunnels.insert(tunnel), &mut self.cx);
        cx.tunnel_count = self.tunnels.len();
        cx.counters.tunnels_migrated += 1;
        cx.memory.import(holding);
        let adopt = |(old, connection)| {
            (
                old,
                cx.connections.insert(Connection {
                    tunnel: Some(key),
                    notified: false,
                    ..connection
                }),
            )
        };
        let renamed: HashMap<_, _> = connections.into_iter().map(adopt).collect();
        let tunnel = &mut self.tunnels[key];
        tunnel.link.connections.rename(key, |old| renamed.get(&old).copied());
        tunnel.move_in(cx, key);
        match &mut tunnel.side {
            Side::Client(client) => {
                records
                    .into_iter()
                    .for_each(|entry| cx.records.import(client.target.identity, entry));
                // If this worker shares another, the newcomer closes with its last connection.
                client.dedicated = client.dedicated
                    || *self.shared_tunnels.entry(client.target.clone()).or_insert(key) != key;
            }
            Side::Server(server) => {
                let home = Location::At { worker: cx.host.worker, tunnel: key };
                self.shared
                    .lock(server.first_id, cx.now)
                    .locations
                    .insert(tunnel.link.handle, home);
            }
        }
        // The network may have changed while it was between the two.
        self.with_tunnel(key, |tunnel, cx| _ = tunnel.reroute(cx, false));
        renamed
    }
}
