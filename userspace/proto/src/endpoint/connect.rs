//! Finding a tunnel for a client's connection: an open one, a new one, or first the record.

use super::Endpoint;
use super::shared_state::ALWAYS;
use crate::handles::{LookupKey, Owner, TunnelKey};
use crate::limits::{MAX_LOOKUP_WAITERS, MAX_LOOKUPS};
use crate::probe::Probe;
use crate::records::CachedRecord;
use crate::transport::INITIAL_RTT;
use crate::tunnel::{Client, CloseReason, Side};
use crate::wire::header::{Header, Kind};
use crate::wire::puzzle::{Puzzle, Solution};
use crate::wire::record::Record;
use crate::{
    ConnectionKey, Event, Failure, Found, Identity, LookupId, PacketSink, Path, PuzzleJob, Target,
    Time,
};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

#[derive(Debug, Clone, Copy)]
enum Waiter {
    Connection(ConnectionKey),
    LookupId(LookupId),
}

/// A probe for a server's record, and all who wait for it.
pub(super) struct Lookup {
    target: Arc<Target>,
    probe: Probe,
    /// With the time at which each gives up.
    waiters: VecDeque<(Time, Waiter)>,
    armed: Time,
}

impl Endpoint {
    /// Asks the server for its record, whatever is cached. The result comes as [`Event::Found`].
    pub fn lookup(&mut self, target: Arc<Target>, id: LookupId) {
        let waiter = Waiter::LookupId(id);
        if let Err(failure) = self.wait_for_record(target, waiter, self.cx.now) {
            self.fail_waiter(waiter, failure);
        }
    }

    /// Takes a verified record from a directory, so that the next connection needs no probe. One
    /// from the server itself goes first, and one that has proved stale is not taken again.
    pub fn learn_record(&mut self, target: &Target, record: &Record, remaining: Duration) {
        if record.identity == target.identity {
            self.cx.records.offer(record, self.cx.now + record.usable_for(remaining));
        }
    }

    /// Ends all dealings with these servers. Their connections fail, and none is sent again.
    pub fn close_tunnels_to(&mut self, revoked: impl Fn(&Identity) -> bool) {
        let affected = self.tunnels.iter().filter(|(_, tunnel)| {
            matches!(&tunnel.side, Side::Client(client) if revoked(&client.target.identity))
        });
        for key in affected.map(|(key, _)| key).collect::<Vec<_>>() {
            self.with_tunnel(key, |tunnel, _| {
                tunnel.link.close_reason = Some(CloseReason::Revoked)
            });
        }
        let affected = self.lookups.iter().filter(|(_, lookup)| revoked(&lookup.target.identity));
        for key in affected.map(|(key, _)| key).collect::<Vec<_>>() {
            for (_, waiter) in self.end_lookup(key) {
                self.fail_waiter(waiter, Failure::ServerRevoked);
            }
        }
        self.cx.records.forget(&revoked);
        self.cx.users.forget_servers(&revoked);
    }

    /// `fresh` is a record that has just arrived, which is used however little life it has left.
    pub(super) fn dispatch(&mut self, key: ConnectionKey, fresh: Option<&CachedRecord>) {
        let Some(connection) = self.cx.connections.get(key).filter(|c| c.failure.is_none()) else {
            return;
        };
        let Some(request) = connection.request() else { return };
        let (target, own_tunnel, created) =
            (request.target.clone(), request.own_tunnel, connection.created);
        let shared = self.shared_tunnels.get(&target).copied().filter(|_| !own_tunnel);
        let tunnel = match shared {
            _ if self.cx.draining => Err(Failure::LocalLimit("connections, as it is stopping")),
            Some(tunnel) => Ok(Some(tunnel)),
            None => {
                // A server whose cached record will not do may have been set right since.
                let suits =
                    |known: &CachedRecord| Client::terms(&self.cx.config, &known.record).is_ok();
                let cached = || self.cx.records.get(&target.identity, self.cx.now).filter(suits);
                match fresh.cloned().or_else(cached) {
                    Some(known) => self.open_client_tunnel(target, &known, own_tunnel).map(Some),
                    None => self
                        .wait_for_record(target, Waiter::Connection(key), created)
                        .map(|()| None),
                }
            }
        };
        match tunnel {
            Ok(None) => {}
            Ok(Some(tunnel)) => self.with_tunnel(tunnel, |tunnel, cx| {
                tunnel.link.connections.attach(cx, key);
                if let Side::Client(client) = &mut tunnel.side {
                    client.hurry(cx.now);
                }
            }),
            Err(failure) => self.cx.fail(key, failure),
        }
    }

    fn open_client_tunnel(
        &mut self,
        target: Arc<Target>,
        known: &CachedRecord,
        dedicated: bool,
    ) -> Result<TunnelKey, Failure> {
        self.refresh_holdings();
        if self.tunnels.len() >= self.cx.config.max_tunnels {
            return Err(Failure::LocalLimit("tunnels"));
        }
        let cx = &mut self.cx;
        let last_good = target.addresses.iter().filter(|address| Some(**address) == known.address);
        let path = last_good.chain(&target.addresses).find_map(|remote| cx.host.route([*remote]));
        let path = path.ok_or(Failure::NoRoute)?;
        let open =
            |key| Client::open(cx, key, target.clone(), known, path, dedicated).map(Box::new);
        let key = self.tunnels.try_insert_with_key(open)?;
        self.cx.tunnel_count = self.tunnels.len();
        if !dedicated {
            self.shared_tunnels.insert(target, key);
        }
        Ok(key)
    }

    /// Decides the lot of a connection whose tunnel has ended.
    pub(super) fn retry_connection(&mut self, key: ConnectionKey, close_reason: CloseReason) {
        let connection = &mut self.cx.connections[key];
        if connection.recv.is_complete() && connection.send.is_complete() {
            return self.cx.collect(key);
        }
        let untouched = connection.request().is_some()
            && connection.send.nothing_acknowledged()
            && connection.recv.is_untouched();
        let undelivered = match (connection.first_sent, close_reason) {
            (None, _) => true,
            (Some(_), CloseReason::Closed(_) | CloseReason::Revoked) => false,
            (Some(_), CloseReason::Goodbye { highest_seen }) => connection.id > Some(highest_seen),
            (Some(_), CloseReason::Gone { quiet, .. }) if !self.cx.config.resend_after_restart => {
                quiet >= ALWAYS
            }
            // The margin allows for the two clocks running at different rates.
            (Some(sent), CloseReason::Gone { quiet, .. }) => {
                (self.cx.now - sent) * 1001 / 1000 < quiet
            }
        };
        let expired = self.cx.now >= connection.created + self.cx.config.connect_timeout;
        let failure = match (untouched && undelivered, close_reason) {
            (true, CloseReason::Gone { full: true, .. }) => Failure::ServerFull,
            (true, CloseReason::Revoked) => Failure::ServerRevoked,
            (true, _) if expired => Failure::Timeout,
            (true, _) => {
                self.cx.counters.connections_resent += u64::from(connection.first_sent.is_some());
                (connection.id, connection.first_sent) = (None, None);
                connection.send.rewind();
                connection.datagrams.iter_mut().for_each(|datagrams| datagrams.rewind());
                return self.dispatch(key, None);
            }
            (false, CloseReason::Closed(reason)) => connection.failure_for(reason),
            (false, CloseReason::Revoked) => connection.failure_for("the server's key is revoked"),
            (false, CloseReason::Goodbye { .. }) => {
                connection.failure_for("the other daemon closed the tunnel")
            }
            (false, CloseReason::Gone { .. }) => {
                connection.failure_for("the server restarted or forgot the tunnel")
            }
        };
        self.cx.fail(key, failure);
    }

    fn wait_for_record(
        &mut self,
        target: Arc<Target>,
        waiter: Waiter,
        since: Time,
    ) -> Result<(), Failure> {
        let key = match self.lookups_by_target.get(&target) {
            Some(key) => *key,
            None => self.start_lookup(target)?,
        };
        let waiters = &mut self.lookups[key].waiters;
        if waiters.len() >= MAX_LOOKUP_WAITERS {
            return Err(Failure::LocalLimit("requests waiting for one server"));
        }
        let gives_up = since + self.cx.config.connect_timeout;
        waiters
            .insert(waiters.partition_point(|(other, _)| *other <= gives_up), (gives_up, waiter));
        self.arm_lookup(key);
        Ok(())
    }

    /// A server that answers does so in a round trip, so the oldest lookup is the least likely to.
    fn make_room_for_lookup(&mut self) {
        if self.lookups.len() >= MAX_LOOKUPS
            && let Some((oldest, _)) =
                self.lookups.iter().min_by_key(|(_, lookup)| lookup.probe.started)
        {
            for (_, waiter) in self.end_lookup(oldest) {
                self.fail_waiter(waiter, Failure::LocalLimit("lookups"));
            }
        }
    }

    fn start_lookup(&mut self, target: Arc<Target>) -> Result<LookupKey, Failure> {
        self.make_room_for_lookup();
        let cx = &mut self.cx;
        let path = target
            .addresses
            .iter()
            .find_map(|remote| cx.host.route([*remote]))
            .ok_or(Failure::NoRoute)?;
        let key = self.lookups.try_insert_with_key(|key| {
            let probe = Probe::new(cx, Owner::Lookup(key), target.clone(), path, 3 * INITIAL_RTT)?;
            Ok(Lookup {
                target: target.clone(),
                probe,
                waiters: VecDeque::new(),
                armed: Time::NEVER,
            })
        })?;
        self.lookups_by_target.insert(target, key);
        Ok(key)
    }

    fn arm_lookup(&mut self, key: LookupKey) {
        let lookup = &mut self.lookups[key];
        self.timers.remove(&(lookup.armed, Owner::Lookup(key)));
        let gives_up = lookup.waiters.front().map_or(Time::ZERO, |(time, _)| *time);
        lookup.armed = lookup.probe.due.min(gives_up);
        self.timers.insert((lookup.armed, Owner::Lookup(key)));
    }

    fn end_lookup(&mut self, key: LookupKey) -> VecDeque<(Time, Waiter)> {
        let Some(lookup) = self.lookups.remove(key) else { return VecDeque::new() };
        self.timers.remove(&(lookup.armed, Owner::Lookup(key)));
        self.lookups_by_target.remove(&lookup.target);
        lookup.probe.end(&mut self.cx);
        lookup.waiters
    }

    fn fail_waiter(&mut self, waiter: Waiter, failure: Failure) {
        match waiter {
            Waiter::LookupId(id) => self.cx.events.push_back(Event::Found(id, Err(failure))),
            Waiter::Connection(key) if self.cx.connections.contains_key(key) => {
                self.cx.fail(key, failure)
            }
            Waiter::Connection(_) => {}
        }
    }

    pub(super) fn advance_lookup(&mut self, key: LookupKey, sink: &mut dyn PacketSink) {
        let now = self.cx.now;
        let too_hard = self.lookups[key].probe.puzzle.too_hard;
        let failure =
            too_hard.map_or(Failure::Timeout, |bits| Failure::PuzzleTooHard { bits, sent: false });
        while let Some((_, waiter)) =
            self.lookups[key].waiters.pop_front_if(|(time, _)| *time <= now)
        {
            self.fail_waiter(waiter, failure);
        }
        let lookup = &mut self.lookups[key];
        if lookup.waiters.is_empty() {
            self.end_lookup(key);
            return;
        }
        if now >= lookup.probe.due {
            lookup.probe.send(&mut self.cx, sink, None);
        }
        self.arm_lookup(key);
    }

    pub(super) fn on_lookup_packet(
        &mut self,
        key: LookupKey,
        header: &Header,
        from: Path,
        packet: &mut [u8],
    ) {
        let probe = &mut self.lookups[key].probe;
        let answered = match header.kind {
            Kind::Answer => probe.on_answer(&mut self.cx, from.remote, packet),
            Kind::Puzzle => {
                let puzzle = Puzzle::from_packet(packet);
                return probe.puzzle.on_posed(&mut self.cx, Owner::Lookup(key), header.id, puzzle);
            }
            _ => return self.cx.counters.dropped_unknown += 1,
        };
        let Some(answered) = answered else { return };
        let known = &answered.known;
        for (_, waiter) in self.end_lookup(key) {
            match waiter {
                Waiter::Connection(connection) => self.dispatch(connection, Some(known)),
                Waiter::LookupId(id) => {
                    let found = Found {
                        record: known.record.clone(),
                        remaining: known.usable_until - self.cx.now,
                        address: answered.address,
                        rtt: answered.rtt,
                    };
                    self.cx.events.push_back(Event::Found(id, Ok(Box::new(found))));
                }
            }
        }
    }

    pub(super) fn on_lookup_solved(
        &mut self,
        key: LookupKey,
        job: &PuzzleJob,
        solution: Option<Solution>,
    ) {
        if let Some(lookup) =
            self.lookups.get_mut(key).filter(|l| Some(l.probe.id()) == job.posed_for)
        {
            lookup.probe.on_solved(self.cx.now, solution);
            self.arm_lookup(key);
        }
    }

    /// True if any of them moved.
    pub(super) fn reroute_lookups(&mut self, new_port: bool) -> bool {
        let mut moved = false;
        for key in self.lookups.keys().collect::<Vec<_>>() {
            moved |= self.lookups[key].probe.reroute(&mut self.cx, new_port);
            self.arm_lookup(key);
        }
        moved
    }
}
