//! Moves a tunnel, with its connections, to the worker that reads its packets.

use super::Endpoint;
use super::shared_state::Location;
use crate::connection::{AppRef, Connection};
use crate::memory::TunnelUsage;
use crate::records::Entry;
use crate::tunnel::{Side, Tunnel};
use crate::wire::header::GateKey;
use crate::{ConnectionKey, MoveHint, Target, Time};
use foldhash::HashMap;
use std::sync::Arc;

/// A tunnel between two endpoints. It must be given to [`Endpoint::import_tunnel`], even if
/// only on the endpoint that it left.
pub struct MovedTunnel {
    tunnel: Box<Tunnel>,
    connections: Vec<(ConnectionKey, Connection)>,
    usage: TunnelUsage,
    /// What a client knows of its server.
    records: Option<Entry>,
    left_at: Time,
}

impl MovedTunnel {
    /// The gate steers these to the old endpoint until the tunnel has arrived.
    pub fn gate_keys(&self) -> Vec<GateKey> {
        self.tunnel.core.gate_keys()
    }

    /// The keys that the application held its connections by.
    pub fn held_connections(&self) -> impl Iterator<Item = ConnectionKey> {
        self.connections.iter().filter(|(_, it)| it.app != AppRef::None).map(|(key, _)| *key)
    }

    /// The server of a client's tunnel, and whether new connections to it join this tunnel.
    pub fn target(&self) -> Option<(&Arc<Target>, bool)> {
        self.tunnel.client().map(|client| (&client.target, !client.dedicated))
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
    /// it holds on it. Those keys are invalid from then on.
    pub fn export_tunnel(
        &mut self,
        hint: MoveHint,
        can_move: impl Fn(ConnectionKey) -> bool,
    ) -> Option<MovedTunnel> {
        let cx = &self.cx;
        let tunnel = self.tunnels.get(hint.tunnel).filter(|it| it.can_move() && !cx.draining)?;
        let (count, growth) = (tunnel.core.connections.count(), tunnel.core.connections.growth);
        let mut usage = TunnelUsage { connections: count, growth, chunks: 0 };
        let keys = tunnel.core.connections.keys();
        let is_stuck = |key: &_| cx.connections[*key].app != AppRef::None && !can_move(*key);
        if !cx.memory.can_export(usage) || keys.iter().any(is_stuck) {
            return None;
        }

        let (mut tunnel, cx) = (self.take_tunnel(hint.tunnel), &mut self.cx);
        if std::mem::take(&mut tunnel.queued) {
            self.run_queue.retain(|key| *key != hint.tunnel);
        }
        cx.host.export_ids(&tunnel.core.gate_keys());
        let take = |key| Some((key, cx.connections.remove(key)?));
        let connections: Vec<_> = keys.into_iter().filter_map(take).collect();
        usage.chunks = connections.iter().map(|(_, connection)| connection.chunks()).sum();
        cx.memory.export(usage);
        if let Side::Server(_) = &tunnel.side {
            let mut shard = self.shared.lock(tunnel.core.first_id, cx.now);
            shard.locations.insert(tunnel.core.handle, Location::InTransit);
        }
        let records = tunnel.client().and_then(|client| cx.records.export(&client.target.identity));
        Some(MovedTunnel { tunnel, connections, usage, records, left_at: cx.now })
    }

    /// Returns each connection's new key, by its old one. Any of them may have changed meanwhile
    /// with no event.
    pub fn import_tunnel(&mut self, moved: MovedTunnel) -> HashMap<ConnectionKey, ConnectionKey> {
        let MovedTunnel { tunnel, connections, usage, records, left_at } = moved;
        self.set_time(left_at);
        let (key, cx) = (self.tunnels.insert(tunnel), &mut self.cx);
        cx.counters.tunnels_migrated += 1;
        cx.memory.import(usage);
        let mut new_keys = HashMap::default();
        for (old_key, mut connection) in connections {
            connection.tunnel = Some(key);
            // Its event stayed in the other endpoint's queue.
            if connection.app == AppRef::Notified {
                connection.app = AppRef::Held;
            }
            new_keys.insert(old_key, cx.connections.insert(connection));
        }
        let tunnel = &mut self.tunnels[key];
        tunnel.core.connections.remap(key, &new_keys);
        tunnel.on_imported(cx, key);
        match &mut tunnel.side {
            Side::Client(client) => {
                if let Some(entry) = records {
                    cx.records.import(client.target.identity, entry);
                }
                // If a shared tunnel is here already, this one closes when it is idle.
                client.dedicated = client.dedicated
                    || *self.shared_tunnels.entry(client.target.clone()).or_insert(key) != key;
            }
            Side::Server(_) => {
                let mut shard = self.shared.lock(tunnel.core.first_id, cx.now);
                shard.locations.insert(tunnel.core.handle, Location::At(cx.host.worker, key));
            }
        }
        // The network may have changed while it was between the two.
        self.with_tunnel(key, |tunnel, cx| _ = tunnel.reroute(cx, false));
        new_keys
    }
}
