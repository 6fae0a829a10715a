//! One worker's tunnels: packets and time in; packets, events and a deadline out.

mod accept;
mod api;
mod connect;
mod eviction;
mod lookup;
mod migration;
mod receive;
mod searching;
mod shared_state;
mod snapshot;

pub use api::Delivery;
pub use migration::MovedTunnel;
pub use receive::Received;
pub use shared_state::SharedState;

use crate::connection::{AppRef, Stage};
use crate::context::Context;
use crate::handles::{LookupKey, Owner, TunnelKey};
use crate::host::Host;
use crate::key_share::PrecomputedKeyShare;
use crate::timers::Timers;
use crate::tunnel::{CloseReason, Core, Side, Tunnel};
use crate::wire::puzzle::Solution;
use crate::{
    Config, ConnectionKey, Counters, Event, Holdings, PacketSink, Path, PendingProbe, Platform,
    PuzzleJob, Seen, Target, Time, TunnelInfo, Via,
};
use foldhash::{HashMap, HashSet};
use lookup::Lookup;
use shared_state::Ending;
use slotmap::SlotMap;
use std::any::Any;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

/// Packets that one tunnel sends before the next has its turn.
const TUNNEL_QUOTA: usize = 88;
/// About this many packets leave in one call to [`Endpoint::poll`], so that receiving gets a turn.
const POLL_QUOTA: u64 = 88;
const TIMERS_PER_POLL: usize = 256;

pub struct Endpoint {
    cx: Context,
    /// Boxed, so that the table stays small and growing it moves little.
    tunnels: SlotMap<TunnelKey, Box<Tunnel>>,
    /// Tunnels with something to do.
    run_queue: VecDeque<TunnelKey>,
    timers: Timers,
    /// The tunnel that new connections to each server join.
    shared_tunnels: HashMap<Arc<Target>, TunnelKey>,
    lookups: SlotMap<LookupKey, Lookup>,
    lookups_by_target: HashMap<Arc<Target>, LookupKey>,
    key_share: PrecomputedKeyShare,
    shared: Arc<SharedState>,
    /// Who holds the tunnels, while they are short, and how many this end opened and is using.
    tunnel_holdings: Holdings<TunnelKey>,
    client_tunnels: usize,
    pending_probes: VecDeque<Box<PendingProbe>>,
}

// An owner may keep its endpoint in a mutex.
const _: () = {
    const fn assert_send<T: Send>() {}
    assert_send::<Endpoint>();
};

impl Endpoint {
    /// A host's only endpoint. `now` is as for [`SharedState::new`].
    pub fn new(config: Config, platform: Box<dyn Platform>, now: Time) -> Self {
        let shared = Arc::new(SharedState::new(&config, 1, now));
        Self::for_worker(config, platform, now, shared, 0)
    }

    /// One of several endpoints that serve the same port.
    pub fn for_worker(
        config: Config,
        platform: Box<dyn Platform>,
        now: Time,
        shared: Arc<SharedState>,
        worker: u8,
    ) -> Self {
        Self {
            cx: Context::new(config, Host::new(platform, worker), now),
            tunnels: SlotMap::default(),
            run_queue: VecDeque::new(),
            timers: Timers::default(),
            shared_tunnels: HashMap::default(),
            lookups: SlotMap::default(),
            lookups_by_target: HashMap::default(),
            key_share: PrecomputedKeyShare::default(),
            shared,
            tunnel_holdings: Holdings::default(),
            client_tunnels: 0,
            pending_probes: VecDeque::new(),
        }
    }

    /// The platform that this endpoint was made with. Panics if it is not a `P`.
    pub fn platform<P: Platform>(&self) -> &P {
        (&*self.cx.host.platform as &dyn Any).downcast_ref().expect("the platform has this type")
    }

    /// As [`Self::platform`].
    pub fn platform_mut<P: Platform>(&mut self) -> &mut P {
        (&mut *self.cx.host.platform as &mut dyn Any)
            .downcast_mut()
            .expect("the platform has this type")
    }

    /// Sets the time for the calls that follow.
    pub fn set_time(&mut self, now: Time) {
        self.cx.now = self.cx.now.max(now);
    }

    /// Acts on a tunnel, and queues it to run in the next poll.
    fn with_tunnel(&mut self, key: TunnelKey, act: impl FnOnce(&mut Tunnel, &mut Context)) {
        let Some(tunnel) = self.tunnels.get_mut(key) else { return };
        if !std::mem::replace(&mut tunnel.queued, true) {
            self.run_queue.push_back(key);
        }
        act(tunnel, &mut self.cx);
    }

    fn with_tunnels_where(
        &mut self,
        filter: impl Fn(&Tunnel) -> bool,
        mut act: impl FnMut(&mut Tunnel, &mut Context),
    ) {
        let matching = self.tunnels.iter().filter(|(_, tunnel)| filter(tunnel));
        for key in Vec::from_iter(matching.map(|(key, _)| key)) {
            self.with_tunnel(key, &mut act);
        }
    }

    /// Acts on the tunnel of a connection, if it has one.
    fn with_core(&mut self, key: ConnectionKey, act: impl FnOnce(&mut Core, &mut Context)) {
        if let Some(tunnel) = self.cx.connections[key].tunnel {
            self.with_tunnel(tunnel, |tunnel, cx| act(&mut tunnel.core, cx));
        }
    }

    /// Runs timers and sends. For at-most-once delivery, the time must have been read after the
    /// last packet was received. Call it again while [`Self::deadline`] is not in the future.
    pub fn poll(&mut self, sink: &mut dyn PacketSink) {
        let stop_at = self.cx.counters.packets_sent + POLL_QUOTA;
        self.answer_probes(sink);
        for _ in 0..TIMERS_PER_POLL {
            match self.timers.pop_due(self.cx.now) {
                Some(Owner::Lookup(key)) => self.on_lookup_timer(key, sink),
                Some(Owner::Tunnel(key)) => self.with_tunnel(key, |it, _| it.timer = Time::NEVER),
                None => break,
            }
        }
        while self.cx.counters.packets_sent < stop_at
            && let Some(key) = self.run_queue.pop_front()
        {
            self.run_tunnel(key, sink);
        }
    }

    fn run_tunnel(&mut self, key: TunnelKey, sink: &mut dyn PacketSink) {
        let (tunnel_count, tunnel) = (self.tunnels.len(), &mut self.tunnels[key]);
        tunnel.run_timers(&mut self.cx, tunnel_count);
        if let Some(reason) = tunnel.core.close_reason {
            return self.remove_tunnel(key, reason, sink);
        }
        tunnel.queued = tunnel.transmit(&mut self.cx, sink, TUNNEL_QUOTA);
        if tunnel.queued {
            self.run_queue.push_back(key);
        }
        tunnel.shrink(self.cx.now);
        // A timer is never moved later. It fires early instead, so most packets do not touch it.
        let deadline = tunnel.deadline(&self.cx);
        if deadline < tunnel.timer {
            self.timers.set(Owner::Tunnel(key), &mut tunnel.timer, deadline);
        }
    }

    /// Takes a tunnel out of the table, the timers and the shared tunnels.
    fn take_tunnel(&mut self, key: TunnelKey) -> Box<Tunnel> {
        let mut tunnel = self.tunnels.remove(key).expect("the caller has looked at it");
        self.timers.set(Owner::Tunnel(key), &mut tunnel.timer, Time::NEVER);
        if let Some(client) = tunnel.client().filter(|client| !client.dedicated) {
            self.shared_tunnels.remove(&client.target);
        }
        tunnel
    }

    fn remove_tunnel(&mut self, key: TunnelKey, reason: CloseReason, sink: &mut dyn PacketSink) {
        let (mut tunnel, cx) = (self.take_tunnel(key), &mut self.cx);
        if matches!(reason, CloseReason::Local(_) | CloseReason::Revoked) {
            tunnel.send_goodbye(cx, sink);
        }
        tunnel.release_ids(cx);
        match (&tunnel.side, reason) {
            // The server may be stopping. A request that waits for a probe's answer is not at risk.
            (Side::Client(client), CloseReason::Goodbye { .. }) => {
                cx.records.distrust(&client.target.identity, client.ephemeral);
            }
            (Side::Client(client), CloseReason::Gone { .. }) => {
                cx.records.distrust_directory(&client.target.identity, client.ephemeral);
            }
            (Side::Client(_), _) => {}
            (Side::Server(_), _) => {
                let shard = &mut *self.shared.lock(tunnel.core.first_id, cx.now);
                shard.locations.remove(&tunnel.core.handle);
                shard.tombstones.add(tunnel.core.handle, shard.now, Ending::Ended);
            }
        }
        for connection in tunnel.core.connections.detach_all(cx) {
            // A retry must go where the server is now.
            if let (Stage::Requested(request), Some(client)) =
                (&mut self.cx.connections[connection].stage, tunnel.client())
            {
                request.target = client.latest.clone();
            }
            self.retry_connection(connection, reason);
        }
    }

    /// When to call [`Self::next_event`] and [`Self::poll`] next.
    pub fn deadline(&self) -> Time {
        let has_work = !self.run_queue.is_empty() || !self.pending_probes.is_empty();
        if has_work || !self.cx.events.is_empty() { Time::ZERO } else { self.timers.earliest() }
    }

    pub fn events_waiting(&self) -> usize {
        self.cx.events.len()
    }

    pub fn next_event(&mut self) -> Option<Event> {
        loop {
            let event = self.cx.events.pop_front()?;
            let Event::Changed(key) = event else { return Some(event) };
            let connection = self.cx.connections.get_mut(key);
            if let Some(connection) = connection.filter(|it| it.app != AppRef::None) {
                connection.app = AppRef::Held;
                return Some(event);
            }
        }
    }

    /// The result of an [`Event::Solve`], or `None` if it was given up.
    pub fn solved(&mut self, job: &PuzzleJob, solution: Option<Solution>) {
        match job.owner {
            Owner::Lookup(key) => {
                if let Some((lookup, id)) = self.lookups.get_mut(key).zip(job.posed_for) {
                    lookup.probe.on_solved(self.cx.now, id, solution);
                    self.set_lookup_timer(key);
                }
            }
            Owner::Tunnel(key) => self.with_tunnel(key, |t, cx| t.on_solved(cx, job, solution)),
        }
    }

    /// Does the next tunnel's key agreement ahead of time. Call it when idle. True if it did work.
    pub fn precompute(&mut self) -> bool {
        self.key_share.refill(&mut self.cx.host)
    }

    /// Frees what has expired. Call it about once a second, and when the host's keys rotate.
    pub fn maintain(&mut self) {
        let now = self.cx.now;
        if let Some(keys) = self.cx.host.platform.host_keys() {
            self.cx.host.key_serial = keys.serial();
            self.shared.maintain(self.cx.host.worker, now, keys.serial().saturating_sub(1));
        }
        self.cx.records.forget_expired(now);
        self.cx.searches.forget_old(now);
        self.cx.memory.trim();
        self.cx.holdings.forget_if_stale(now);
        self.tunnel_holdings.forget_if_stale(now);
    }

    /// Call when this host's addresses or routes change, before the next poll. True if any tunnel
    /// moved; the caller may then take a new port, and say so with `new_port`.
    pub fn network_changed(&mut self, new_port: bool) -> bool {
        let mut moved = false;
        let reroute = |tunnel: &mut Tunnel, cx: &mut Context| {
            tunnel.core.path.mtu.forget_own_limit();
            moved |= tunnel.reroute(cx, new_port);
        };
        self.with_tunnels_where(|_| true, reroute);
        for key in Vec::from_iter(self.lookups.keys()) {
            moved |= self.lookups[key].probe.reroute(&mut self.cx, new_port);
            self.set_lookup_timer(key);
        }
        moved
    }

    /// This host's access router has new keys, so the addresses that its servers hold are useless.
    /// Its clients find out by their timeouts.
    pub fn router_restarted(&mut self) {
        let set_up_again = |tunnel: &mut Tunnel, cx: &mut Context| {
            tunnel.reroute(cx, cx.host.platform.is_routed(tunnel.core.path.active()));
        };
        self.with_tunnels_where(|tunnel| tunnel.client().is_some(), set_up_again);
    }

    /// ICMP has reported these ports closed. This looks at every tunnel, so call it seldom.
    pub fn on_ports_closed(&mut self, peers: &HashSet<SocketAddr>) {
        let is_closed = |path: &Path| path.via == Via::Udp && peers.contains(&path.remote);
        self.note_seen(|path| is_closed(path).then_some(Seen::PortClosed));
        self.with_tunnels_where(
            |tunnel| is_closed(&tunnel.core.path.active()),
            // A peer could forge one to a captured address, and see if its own tunnel ends.
            |tunnel, cx| {
                if !cx.host.platform.is_routed(tunnel.core.path.active()) {
                    tunnel.core.on_port_closed(cx.now)
                }
            },
        );
    }

    /// Rekeys every tunnel now. Returns how many there are.
    pub fn rekey_all(&mut self) -> usize {
        self.with_tunnels_where(|_| true, |tunnel, _| tunnel.request_rekey());
        self.tunnels.len()
    }

    /// Refuses new tunnels and connections from now on.
    pub fn drain(&mut self) {
        self.cx.draining = true;
    }

    /// Ends the tunnels that come through this host's relays, while those can still tell the peers.
    pub fn close_relayed(&mut self) {
        self.with_tunnels_where(
            |tunnel| matches!(tunnel.core.path.active().via, Via::Relay { .. }),
            |tunnel, _| tunnel.core.close("this end is stopping"),
        );
    }

    /// Ends every tunnel in the polls that follow, telling the peers.
    pub fn close_all(&mut self) {
        (self.cx.draining, self.cx.closing) = (true, true);
        self.with_tunnels_where(|_| true, |tunnel, _| tunnel.core.close("this end is stopping"));
    }

    pub fn counters(&self) -> Counters {
        self.cx.counters
    }

    pub fn tunnel_count(&self) -> usize {
        self.tunnels.len()
    }

    pub fn lookup_count(&self) -> usize {
        self.lookups.len()
    }

    pub fn tunnels(&self) -> impl Iterator<Item = TunnelInfo> {
        self.tunnels.values().map(|tunnel| tunnel.info(self.cx.now))
    }

    /// Connections that are not yet freed, whether or not the application still holds them.
    pub fn connection_count(&self) -> usize {
        self.cx.memory.connections()
    }

    /// Bytes of free buffers, which [`Self::maintain`] gives back once they go unused.
    pub fn pooled_bytes(&self) -> u64 {
        self.cx.memory.pooled()
    }

    /// Bytes in buffers now, and bytes reserved for them.
    pub fn memory(&self) -> (u64, u64) {
        (self.cx.memory.in_use(), self.cx.memory.reserved())
    }
}
