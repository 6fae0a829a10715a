//! Hands a whole endpoint to another process. Every [`ConnectionKey`] stays valid.

use super::Endpoint;
use super::lookup::Lookup;
use crate::connection::Connection;
use crate::context::Context;
use crate::handles::{LookupKey, Owner, TunnelKey};
use crate::memory::Memory;
use crate::records::Records;
use crate::searches::Searches;
use crate::timers::Timers;
use crate::transport::Outcome;
use crate::tunnel::Tunnel;
use crate::wire::header::GateKey;
use crate::{ConnectionKey, Counters, Event, Target, Time, snapshot, snapshot_format};
use foldhash::HashMap;
use minimalt_sodium::SecretBuffer;
use slotmap::SlotMap;
use std::collections::VecDeque;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

snapshot_format!(Saving, Saved {
    now: Time,
    tunnels: SlotMap<TunnelKey, Box<Tunnel>>,
    run_queue: VecDeque<TunnelKey>,
    timers: Timers,
    shared_tunnels: HashMap<Arc<Target>, TunnelKey>,
    lookups: SlotMap<LookupKey, Lookup>,
    lookups_by_target: HashMap<Arc<Target>, LookupKey>,
    connections: SlotMap<ConnectionKey, Connection>,
    memory: Memory,
    records: Records,
    searches: Searches,
    events: VecDeque<Event>,
    outcomes: Vec<Outcome>,
    counters: Counters,
    ids: HashMap<GateKey, Owner>,
    key_serial: u64,
});

impl Endpoint {
    /// Once the snapshot is in use, this endpoint must never run again: it would repeat nonces.
    pub fn save(&self) -> io::Result<SecretBuffer> {
        // Every field is named, so that a new one needs a decision. Those left out are caches,
        // rate limits, and probes that their senders repeat.
        let Self {
            cx,
            tunnels,
            run_queue,
            timers,
            shared_tunnels,
            lookups,
            lookups_by_target,
            key_share: _,
            shared: _,
            tunnel_holdings: _,
            client_tunnels: _,
            pending_probes: _,
        } = self;
        let Context {
            now,
            host,
            connections,
            memory,
            records,
            searches,
            events,
            counters,
            outcomes,
            config: _,
            holdings: _,
            users: _,
            timeouts: _,
            exchanges: _,
            pings_repaid_at: _,
            punches_repaid_at: _,
            draining: _,
            closing: _,
        } = cx;
        snapshot::encode(&Saving {
            now,
            tunnels,
            run_queue,
            timers,
            shared_tunnels,
            lookups,
            lookups_by_target,
            connections,
            memory,
            records,
            searches,
            events,
            outcomes,
            counters,
            ids: &host.ids,
            key_serial: &host.key_serial,
        })
    }

    /// Fills a new endpoint, and claims the IDs from its gate. It sends nothing. The host's
    /// [`super::SharedState`] and ephemeral keys must be restored too.
    ///
    /// No [`Self::lookup`] of the old endpoint is answered, and its puzzles still need
    /// [`Self::solved`].
    pub fn restore(&mut self, snapshot: &[u8]) -> io::Result<()> {
        let (saved, cx): (Saved, _) = (snapshot::decode(snapshot)?, &mut self.cx);
        (self.tunnels, self.run_queue, self.timers) =
            (saved.tunnels, saved.run_queue, saved.timers);
        (self.lookups, self.lookups_by_target) = (saved.lookups, saved.lookups_by_target);
        self.shared_tunnels = saved.shared_tunnels;
        (cx.connections, cx.records, cx.searches) =
            (saved.connections, saved.records, saved.searches);
        (cx.events, cx.outcomes, cx.counters) = (saved.events, saved.outcomes, saved.counters);
        (cx.now, cx.host.key_serial) = (cx.now.max(saved.now), saved.key_serial);
        cx.memory.restore(saved.memory);
        cx.events.retain(|event| !matches!(event, Event::Found(..)));
        self.lookups.values_mut().for_each(Lookup::forget_askers);
        // A probe's ID keeps this peer. Its few answers fit the budget for strays.
        let nobody = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
        if !saved.ids.into_iter().all(|(id, owner)| cx.host.claim(id, owner, nobody)) {
            return Err(io::Error::other(
                "the gate has no room for the tunnels; raise max_tunnels",
            ));
        }
        self.tunnels.values().for_each(|tunnel| tunnel.core.update_gate(cx));
        cx.host.platform.publish();
        Ok(())
    }

    /// The servers to which new connections should join this endpoint's tunnel.
    pub fn shared_targets(&self) -> impl Iterator<Item = &Arc<Target>> {
        self.shared_tunnels.keys()
    }

    /// Wipes its keys and buffers, and tells nobody.
    pub fn erase(mut self) {
        let Context { connections, memory, .. } = &mut self.cx;
        connections.values_mut().for_each(|connection| connection.erase(memory));
    }
}
