//! One worker's tunnels: packets and time in; packets, events and a deadline out.

mod accept;
mod api;
mod connect;
mod eviction;
mod migration;
mod shared_state;

pub use api::Delivery;
pub use migration::MovedTunnel;
pub use shared_state::SharedState;

use crate::context::Context;
use crate::handles::{LookupKey, Owner, TunnelKey};
use crate::limits::MAX_PACKET;
use crate::tunnel::{CloseReason, Side, Tunnel};
use crate::wire::header::{GateKey, Header, Kind};
use crate::wire::puzzle::Solution;
use crate::wire::token::Token;
use crate::{
    Config, Counters, Event, Holdings, PacketSink, Path, PendingProbe, Platform, PuzzleJob, Target,
    Time, TunnelInfo,
};
use arrayvec::ArrayVec;
use connect::Lookup;
use foldhash::{HashMap, HashSet};
use shared_state::Ending;
use slotmap::SlotMap;
use std::any::Any;
use std::collections::{BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;

/// Packets that one tunnel sends before the next has its turn.
const TUNNEL_QUOTA: usize = 88;
/// About this many packets leave in one call to [`Endpoint::poll`], so that receiving gets a turn.
const POLL_QUOTA: u64 = 88;
const TIMERS_PER_POLL: usize = 256;

/// What became of a packet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Received {
    Done,
    /// It is a first packet, for an ID that a tunnel has announced, and not that tunnel's. It is
    /// unchanged. If the gate would admit it as a new one, give it to [`Endpoint::receive_first`].
    IdCollision,
}

pub struct Endpoint {
    cx: Context,
    /// Boxed, so that the table stays small and growing it moves little.
    tunnels: SlotMap<TunnelKey, Box<Tunnel>>,
    /// Tunnels with something to do.
    busy: VecDeque<TunnelKey>,
    timers: BTreeSet<(Time, Owner)>,
    shared_tunnels: HashMap<Arc<Target>, TunnelKey>,
    lookups: SlotMap<LookupKey, Lookup>,
    lookups_by_target: HashMap<Arc<Target>, LookupKey>,
    shared: Arc<SharedState>,
    tunnel_holdings: Holdings<TunnelKey>,
    /// As of that holdings.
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

    pub fn for_worker(
        config: Config,
        platform: Box<dyn Platform>,
        now: Time,
        shared: Arc<SharedState>,
        worker: u8,
    ) -> Self {
        Self {
            cx: Context::new(config, platform, now, worker),
            tunnels: SlotMap::default(),
            busy: VecDeque::new(),
            timers: BTreeSet::new(),
            shared_tunnels: HashMap::default(),
            lookups: SlotMap::default(),
            lookups_by_target: HashMap::default(),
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

    /// Whether [`Self::receive`] would spend a key agreement on this packet.
    pub fn needs_key_agreement(&self, packet: &[u8]) -> bool {
        Header::parse(packet).is_some_and(|header| {
            header.kind == Kind::First && self.cx.host.owner(header.gate_key()).is_none()
        })
    }

    /// The ID that a packet is for, if this endpoint does not have it.
    pub fn unknown_id(&self, packet: &[u8]) -> Option<GateKey> {
        let by_token = || {
            Some(self.cx.host.platform.token_keys()?.open(&Token::of(packet)?)?.tunnel.gate_key())
        };
        let id = Header::parse(packet).map(|header| header.gate_key()).or_else(by_token);
        id.filter(|id| self.cx.host.owner(*id).is_none())
    }

    /// Opens the packet in place, and leaves no plaintext in it.
    pub fn receive(&mut self, from: Path, packet: &mut [u8]) {
        self.receive_read_by(None, from, packet);
    }

    /// As [`Self::receive`], with the worker that read the packet if its tunnel should live there.
    pub fn receive_read_by(
        &mut self,
        reader: Option<u8>,
        from: Path,
        packet: &mut [u8],
    ) -> Received {
        self.cx.reader = reader;
        self.cx.counters.packets_received += 1;
        self.refresh_holdings();
        let received = self.take_packet(from, packet);
        self.make_room_for_proved_tunnel();
        received
    }

    /// For a first packet that the gate has charged a key agreement for.
    pub fn receive_first(&mut self, reader: Option<u8>, from: Path, packet: &mut [u8]) {
        if self.receive_read_by(reader, from, packet) == Received::IdCollision
            && let Some(header) = Header::parse(packet)
        {
            self.on_first_packet(&header, from, packet);
        }
    }

    fn take_packet(&mut self, from: Path, packet: &mut [u8]) -> Received {
        let Some(header) = Header::parse(packet) else {
            self.receive_by_token(from, packet);
            return Received::Done;
        };
        match (self.cx.host.owner(header.gate_key()), header.kind) {
            (Some(Owner::Tunnel(key)), Kind::Puzzle | Kind::Answer) => {
                self.with_tunnel(key, |tunnel, cx| tunnel.on_stateless(cx, &header, from, packet));
            }
            (Some(Owner::Tunnel(key)), Kind::First)
                if self.tunnels[key].has_only_announced(header.id) =>
            {
                // A failed try may destroy the packet.
                let (mut copy, mut opened) = (ArrayVec::<u8, MAX_PACKET>::new(), false);
                copy.try_extend_from_slice(packet).expect("no longer packet is a first one");
                self.with_tunnel(key, |tunnel, cx| {
                    opened = tunnel.receive(cx, &header, from, &mut copy)
                });
                return if opened { Received::Done } else { Received::IdCollision };
            }
            (Some(Owner::Tunnel(key)), _) => {
                self.with_tunnel(key, |tunnel, cx| _ = tunnel.receive(cx, &header, from, packet));
            }
            (Some(Owner::Lookup(key)), _) => self.on_lookup_packet(key, &header, from, packet),
            (None, Kind::First) => self.on_first_packet(&header, from, packet),
            (None, _) => self.cx.counters.dropped_unknown += 1,
        }
        Received::Done
    }

    /// The gate has spent the token. Packet numbers catch whatever replay gets past it.
    fn receive_by_token(&mut self, from: Path, packet: &mut [u8]) {
        let Some((token, keys)) = Token::of(packet).zip(self.cx.host.platform.token_keys()) else {
            return self.cx.counters.dropped_malformed += 1;
        };
        match keys.open(&token).and_then(|stub| self.cx.host.owner(stub.tunnel.gate_key())) {
            Some(Owner::Tunnel(key)) => {
                self.with_tunnel(key, |tunnel, cx| tunnel.receive_by_token(cx, from, packet));
            }
            _ => self.cx.counters.dropped_unknown += 1,
        }
    }

    /// Acts on a tunnel, and gives it a turn in the next poll.
    fn with_tunnel(&mut self, key: TunnelKey, act: impl FnOnce(&mut Tunnel, &mut Context)) {
        let Some(tunnel) = self.tunnels.get_mut(key) else { return };
        if !std::mem::replace(&mut tunnel.queued, true) {
            self.busy.push_back(key);
        }
        act(tunnel, &mut self.cx);
    }

    fn with_each_tunnel(&mut self, mut act: impl FnMut(&mut Tunnel, &mut Context)) {
        for key in self.tunnels.keys().collect::<Vec<_>>() {
            self.with_tunnel(key, &mut act);
        }
    }

    /// Runs timers and sends. The time must have been read after the last packet was received, since
    /// at-most-once rests on it. Call it again while [`Self::deadline`] is not in the future.
    pub fn poll(&mut self, sink: &mut dyn PacketSink) {
        let stop_at = self.cx.counters.packets_sent + POLL_QUOTA;
        self.answer_probes(sink);
        for _ in 0..TIMERS_PER_POLL {
            let Some(&(_, owner)) = self.timers.first().filter(|(due, _)| *due <= self.cx.now)
            else {
                break;
            };
            self.timers.pop_first();
            match owner {
                Owner::Lookup(key) => self.advance_lookup(key, sink),
                Owner::Tunnel(key) => self.with_tunnel(key, |tunnel, _| tunnel.armed = Time::NEVER),
            }
        }
        while self.cx.counters.packets_sent < stop_at
            && let Some(key) = self.busy.pop_front()
        {
            self.run_tunnel(key, sink);
        }
    }

    fn run_tunnel(&mut self, key: TunnelKey, sink: &mut dyn PacketSink) {
        let tunnel = &mut self.tunnels[key];
        tunnel.advance(&mut self.cx);
        if let Some(close_reason) = tunnel.link.close_reason {
            return self.remove_tunnel(key, close_reason, sink);
        }
        tunnel.queued = tunnel.transmit(&mut self.cx, sink, TUNNEL_QUOTA);
        if tunnel.queued {
            self.busy.push_back(key);
        }
        tunnel.shrink(self.cx.now);
        // A deadline that moves later is left to fire early, which keeps this off the busy path.
        let deadline = tunnel.deadline(&self.cx);
        if deadline < tunnel.armed {
            self.timers.remove(&(tunnel.armed, Owner::Tunnel(key)));
            self.timers.insert((deadline, Owner::Tunnel(key)));
            tunnel.armed = deadline;
        }
    }

    fn remove_tunnel(
        &mut self,
        key: TunnelKey,
        close_reason: CloseReason,
        sink: &mut dyn PacketSink,
    ) {
        let Some(mut tunnel) = self.tunnels.remove(key) else { return };
        self.cx.tunnel_count = self.tunnels.len();
        self.timers.remove(&(tunnel.armed, Owner::Tunnel(key)));
        if matches!(close_reason, CloseReason::Closed(_) | CloseReason::Revoked) {
            tunnel.send_goodbye(&mut self.cx, sink);
        }
        tunnel.release_ids(&mut self.cx);
        match &tunnel.side {
            Side::Client(client) => {
                if !client.dedicated {
                    self.shared_tunnels.remove(&client.target);
                }
                let (records, server) = (&mut self.cx.records, &client.target.identity);
                match close_reason {
                    // The server may be stopping. A request that waits for a probe is safe meanwhile.
                    CloseReason::Goodbye { .. } => records.distrust(server, client.ephemeral),
                    CloseReason::Gone { .. } => {
                        records.distrust_directory(server, client.ephemeral)
                    }
                    CloseReason::Closed(_) | CloseReason::Revoked => {}
                }
            }
            Side::Server(server) => {
                let shard = &mut *self.shared.lock(server.first_id, self.cx.now);
                shard.locations.remove(&tunnel.link.handle);
                shard.tombstones.add(tunnel.link.handle, shard.now, Ending::Ended);
            }
        }
        for connection in tunnel.link.connections.detach_all(&mut self.cx) {
            self.retry_connection(connection, close_reason);
        }
    }

    pub fn deadline(&self) -> Time {
        if self.busy.is_empty() && self.pending_probes.is_empty() && self.cx.events.is_empty() {
            self.timers.first().map_or(Time::NEVER, |(due, _)| *due)
        } else {
            Time::ZERO
        }
    }

    pub fn events_waiting(&self) -> usize {
        self.cx.events.len()
    }

    pub fn next_event(&mut self) -> Option<Event> {
        loop {
            let event = self.cx.events.pop_front()?;
            let Event::Changed(key) = event else { return Some(event) };
            if let Some(connection) = self.cx.connections.get_mut(key).filter(|c| c.held) {
                connection.notified = false;
                return Some(event);
            }
        }
    }

    /// The result of an [`Event::Solve`], or `None` if it was given up.
    pub fn solved(&mut self, job: &PuzzleJob, solution: Option<Solution>) {
        match job.owner {
            Owner::Lookup(key) => self.on_lookup_solved(key, job, solution),
            Owner::Tunnel(key) => self.with_tunnel(key, |t, cx| t.on_solved(cx, job, solution)),
        }
    }

    /// Does ahead of time what the next tunnel will likely need. Call it when there is nothing else to do. True if it did anything.
    pub fn precompute(&mut self) -> bool {
        self.cx.key_share.refill(&mut self.cx.host)
    }

    /// Frees what has expired. Call it about once a second, and when the host's keys rotate.
    pub fn maintain(&mut self) {
        let now = self.cx.now;
        if let Some(keys) = self.cx.host.platform.host_keys() {
            self.cx.host.key_serial = keys.serial();
            self.shared.maintain(self.cx.host.worker, now, keys.serial().saturating_sub(1));
        }
        self.cx.records.forget_expired(now);
        self.cx.memory.trim();
        self.cx.holdings.forget_if_stale(now);
        self.tunnel_holdings.forget_if_stale(now);
    }

    /// Call when this host's addresses or routes change, before the next poll. True if any tunnel
    /// moved; the caller may then take a new port, and say so with `new_port`.
    pub fn network_changed(&mut self, new_port: bool) -> bool {
        let mut moved = false;
        self.with_each_tunnel(|tunnel, cx| {
            tunnel.link.forget_own_packet_limit();
            moved |= tunnel.reroute(cx, new_port);
        });
        self.reroute_lookups(new_port) || moved
    }

    /// ICMP has said that nothing listens at these. It looks at every tunnel, so call it seldom.
    pub fn on_ports_closed(&mut self, peers: &HashSet<SocketAddr>) {
        let affected =
            self.tunnels.iter().filter(|(_, tunnel)| peers.contains(&tunnel.link.peer()));
        for key in affected.map(|(key, _)| key).collect::<Vec<_>>() {
            self.with_tunnel(key, |tunnel, cx| tunnel.link.on_port_closed(cx.now));
        }
    }

    /// Rekeys every tunnel now. Returns how many there are.
    pub fn rekey_all(&mut self) -> usize {
        self.with_each_tunnel(|tunnel, _| tunnel.request_rekey());
        self.tunnels.len()
    }

    /// Refuses new tunnels and connections from now on.
    pub fn drain(&mut self) {
        self.cx.draining = true;
    }

    /// Ends every tunnel in the polls that follow, telling the peers.
    pub fn close_all(&mut self) {
        self.drain();
        self.with_each_tunnel(|tunnel, _| tunnel.link.close("this daemon is stopping"));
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

    /// Those not yet wholly finished, whether or not the application still holds them.
    pub fn connection_count(&self) -> usize {
        self.cx.memory.connections()
    }

    /// Bytes of free buffers, which [`Self::maintain`] gives back once they go unused.
    pub fn pooled_bytes(&self) -> u64 {
        self.cx.memory.pooled()
    }

    /// Bytes in buffers now, and bytes promised to them.
    pub fn memory(&self) -> (u64, u64) {
        (self.cx.memory.in_use(), self.cx.memory.reserved())
    }
}
