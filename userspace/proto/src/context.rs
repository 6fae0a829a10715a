//! What an endpoint lends to the tunnel that it is running.

use crate::connection::{AppRef, Connection, Stage};
use crate::exchange_budget::ExchangeBudget;
use crate::host::Host;
use crate::memory::{Account, Memory};
use crate::records::Records;
use crate::searches::Searches;
use crate::stream::Datagrams;
use crate::transport::{Outcome, TimeoutPacer};
use crate::users::UserSecrets;
use crate::{Config, ConnectionKey, Counters, Event, Failure, Holdings, Time};
use slotmap::SlotMap;
use std::collections::VecDeque;

pub(crate) struct Context {
    pub now: Time,
    pub config: Config,
    pub host: Host,
    /// They are not kept in their tunnels, since a connection can outlive one or wait for one.
    pub connections: SlotMap<ConnectionKey, Connection>,
    pub memory: Memory,
    /// Who holds the incoming connections, while memory for them is short.
    pub holdings: Holdings<ConnectionKey>,
    pub records: Records,
    pub searches: Searches,
    pub users: UserSecrets,
    pub events: VecDeque<Event>,
    pub counters: Counters,
    /// Acknowledged and lost frames, on their way from loss recovery to whatever sent them.
    pub outcomes: Vec<Outcome>,
    pub timeouts: TimeoutPacer,
    pub exchanges: ExchangeBudget,
    /// For the rate limits on early keepalives, and on punches.
    pub pings_repaid_at: Time,
    pub punches_repaid_at: Time,
    pub draining: bool,
    /// No connection may open a tunnel, not even one that was made before draining began.
    pub closing: bool,
}

impl Context {
    pub fn new(config: Config, host: Host, now: Time) -> Self {
        Self {
            now,
            memory: Memory::new(config.max_memory),
            config,
            host,
            connections: SlotMap::default(),
            holdings: Holdings::default(),
            records: Records::new(),
            searches: Searches::default(),
            users: UserSecrets::new(),
            events: VecDeque::new(),
            counters: Counters::default(),
            outcomes: Vec::new(),
            timeouts: TimeoutPacer::new(),
            exchanges: ExchangeBudget::new(),
            pings_repaid_at: Time::ZERO,
            punches_repaid_at: Time::ZERO,
            draining: false,
            closing: false,
        }
    }

    /// The account of the tunnel whose total growth this is.
    pub fn account<'a>(&'a mut self, growth: &'a mut u64) -> Account<'a> {
        Account { memory: &mut self.memory, growth, counters: &mut self.counters }
    }

    /// Acts on a connection, with the account of its tunnel.
    pub fn with_account<T>(
        &mut self,
        key: ConnectionKey,
        growth: &mut u64,
        act: impl FnOnce(&mut Connection, &mut Account) -> T,
    ) -> T {
        let Self { connections, memory, counters, .. } = self;
        act(&mut connections[key], &mut Account { memory, growth, counters })
    }

    /// Acts on a connection's datagrams, if it has ever had any.
    pub fn with_datagrams<T>(
        &mut self,
        key: ConnectionKey,
        growth: &mut u64,
        act: impl FnOnce(&mut Datagrams, &mut Account) -> T,
    ) -> Option<T> {
        self.with_account(key, growth, |it, account| Some(act(it.datagrams.as_mut()?, account)))
    }

    /// Queues an [`Event::Changed`], unless one is queued or the application has no key.
    pub fn notify(&mut self, key: ConnectionKey) {
        let connection = &mut self.connections[key];
        if connection.app == AppRef::Held {
            connection.app = AppRef::Notified;
            self.events.push_back(Event::Changed(key));
        }
    }

    /// Fails a connection that is in no tunnel. Only its first failure is kept.
    pub fn fail(&mut self, key: ConnectionKey, failure: Failure) {
        let connection = &mut self.connections[key];
        if connection.failure.is_none() {
            connection.failure = Some(failure);
            connection.send.clear(&mut self.memory);
            let mut growth = connection.growth();
            self.with_datagrams(key, &mut growth, Datagrams::abort);
            self.notify(key);
        }
        self.free_if_unused(key);
    }

    /// Frees a connection once neither a tunnel nor the application holds it.
    pub fn free_if_unused(&mut self, key: ConnectionKey) {
        let connection = &self.connections[key];
        if connection.app != AppRef::None || connection.tunnel.is_some() {
            return;
        }
        self.with_datagrams(key, &mut connection.growth(), Datagrams::clear);
        let mut connection = self.connections.remove(key).expect("it was just used");
        connection.send.clear(&mut self.memory);
        connection.recv.clear(&mut self.memory);
        if !matches!(connection.stage, Stage::Control) {
            self.memory.release_connection(connection.growth());
        }
    }
}
