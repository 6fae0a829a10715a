//! Asks servers for their records, with one probe for all who wait for the same server.

use super::Endpoint;
use crate::handles::{LookupKey, Owner};
use crate::limits::{MAX_LOOKUP_WAITERS, MAX_LOOKUPS};
use crate::probe::{Answered, Probe, Purpose, all_remotes};
use crate::transport::INITIAL_RTT;
use crate::wire::header::Header;
use crate::wire::record::Record;
use crate::{ConnectionKey, Event, Failure, Found, LookupId, PacketSink, Path, Target, Time, Via};
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
enum Waiter {
    Connection(ConnectionKey),
    Lookup(LookupId),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Lookup {
    pub probe: Box<Probe>,
    pub target: Arc<Target>,
    /// Sorted by the time at which each gives up.
    waiters: VecDeque<(Time, Waiter)>,
    timer: Time,
}

impl Lookup {
    /// Leaves the connections that wait for it.
    pub fn forget_askers(&mut self) {
        self.waiters.retain(|(_, waiter)| matches!(waiter, Waiter::Connection(_)));
    }
}

impl Endpoint {
    /// Asks the server for its record, whatever is cached. The result comes as [`Event::Found`].
    pub fn lookup(&mut self, target: Arc<Target>, id: LookupId) {
        if let Err(failure) = self.add_waiter(target, Waiter::Lookup(id), self.cx.now) {
            self.fail_waiter(Waiter::Lookup(id), failure);
        }
    }

    /// Takes a verified record from a directory, so that the next connection needs no probe. A
    /// record from the server itself is preferred, and one that has proved stale is ignored.
    pub fn learn_record(&mut self, target: &Target, record: &Record, remaining: Duration) {
        if record.identity == target.identity {
            self.cx.records.offer(record, self.cx.now + record.usable_for(remaining));
        }
    }

    pub(super) fn await_record(
        &mut self,
        target: Arc<Target>,
        key: ConnectionKey,
    ) -> Result<(), Failure> {
        self.add_waiter(target, Waiter::Connection(key), self.cx.connections[key].created)
    }

    fn add_waiter(
        &mut self,
        target: Arc<Target>,
        waiter: Waiter,
        since: Time,
    ) -> Result<(), Failure> {
        let key = match self.lookups_by_target.get(&target) {
            Some(key) => *key,
            None => self.start_lookup(target)?,
        };
        let (waiters, until) =
            (&mut self.lookups[key].waiters, since + self.cx.config.connect_timeout);
        if waiters.len() >= MAX_LOOKUP_WAITERS {
            return Err(Failure::LocalLimit("requests waiting for one server"));
        }
        waiters.insert(waiters.partition_point(|(other, _)| *other <= until), (until, waiter));
        self.set_lookup_timer(key);
        Ok(())
    }

    fn start_lookup(&mut self, target: Arc<Target>) -> Result<LookupKey, Failure> {
        // A live server answers quickly, so the oldest lookup is the least likely to succeed.
        if self.lookups.len() >= MAX_LOOKUPS
            && let Some((oldest, _)) = self.lookups.iter().min_by_key(|(_, it)| it.probe.started())
        {
            self.fail_lookup(oldest, Failure::LocalLimit("lookups"));
        }
        let cx = &mut self.cx;
        let remotes = all_remotes(&target, &cx.config);
        let path = cx.host.route(remotes.iter().copied()).ok_or(Failure::NoRoute)?;
        let key = self.lookups.try_insert_with_key(|key| {
            let purpose = Purpose::Search(3 * INITIAL_RTT);
            let mut probe = Probe::new(cx, Owner::Lookup(key), target.identity, path, purpose)?;
            probe.start_round(cx.now, remotes);
            Ok(Lookup {
                probe,
                target: target.clone(),
                waiters: VecDeque::new(),
                timer: Time::NEVER,
            })
        })?;
        self.lookups_by_target.insert(target, key);
        Ok(key)
    }

    pub(super) fn set_lookup_timer(&mut self, key: LookupKey) {
        let lookup = &mut self.lookups[key];
        let gives_up = lookup.waiters.front().map_or(Time::ZERO, |(time, _)| *time);
        self.timers.set(Owner::Lookup(key), &mut lookup.timer, lookup.probe.due().min(gives_up));
    }

    fn end_lookup(&mut self, key: LookupKey) -> VecDeque<(Time, Waiter)> {
        let Some(mut lookup) = self.lookups.remove(key) else { return VecDeque::new() };
        self.timers.set(Owner::Lookup(key), &mut lookup.timer, Time::NEVER);
        self.lookups_by_target.remove(&lookup.target);
        lookup.probe.end(&mut self.cx);
        lookup.waiters
    }

    fn fail_lookup(&mut self, key: LookupKey, failure: Failure) {
        self.end_lookup(key).into_iter().for_each(|(_, waiter)| self.fail_waiter(waiter, failure));
    }

    pub(super) fn fail_lookups_of(
        &mut self,
        is_affected: impl Fn(&Target) -> bool,
        failure: Failure,
    ) {
        let affected = self.lookups.iter().filter(|(_, it)| is_affected(&it.target));
        for key in Vec::from_iter(affected.map(|(key, _)| key)) {
            self.fail_lookup(key, failure);
        }
    }

    fn fail_waiter(&mut self, waiter: Waiter, failure: Failure) {
        let cx = &mut self.cx;
        match waiter {
            Waiter::Lookup(id) => cx.events.push_back(Event::Found(id, Err(failure))),
            Waiter::Connection(key) if cx.connections.contains_key(key) => cx.fail(key, failure),
            Waiter::Connection(_) => {}
        }
    }

    pub(super) fn on_lookup_timer(&mut self, key: LookupKey, sink: &mut dyn PacketSink) {
        let (now, too_hard) = (self.cx.now, self.lookups[key].probe.puzzle.too_hard);
        let failure =
            too_hard.map_or(Failure::Timeout, |bits| Failure::PuzzleTooHard { bits, sent: false });
        while let Some((_, waiter)) = self.lookups[key].waiters.pop_front_if(|(at, _)| *at <= now) {
            self.fail_waiter(waiter, failure);
        }
        let lookup = &mut self.lookups[key];
        if lookup.waiters.is_empty() {
            self.end_lookup(key);
            return;
        }
        if now >= lookup.probe.due() {
            lookup.probe.send(&mut self.cx, sink, None);
        }
        self.set_lookup_timer(key);
    }

    pub(super) fn on_lookup_packet(
        &mut self,
        key: LookupKey,
        header: &Header,
        from: Path,
        packet: &mut [u8],
    ) {
        let answered = self.lookups[key].probe.on_packet(&mut self.cx, header, from, packet);
        let Some(Answered { cached, remote: (address, via), rtt, .. }) = answered else { return };
        let remaining = cached.usable_until - self.cx.now;
        for (_, waiter) in self.end_lookup(key) {
            match waiter {
                Waiter::Connection(connection) => self.dispatch(connection, Some(&cached)),
                Waiter::Lookup(id) => {
                    let found = Found {
                        record: cached.record.clone(),
                        remaining,
                        address,
                        by_tcp: via != Via::Udp,
                        rtt,
                    };
                    self.cx.events.push_back(Event::Found(id, Ok(Box::new(found))));
                }
            }
        }
    }
}
