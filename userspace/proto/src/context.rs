//! The state that all of an endpoint's tunnels share.

use crate::connection::Connection;
use crate::handles::TunnelKey;
use crate::holdings::Holdings;
use crate::host::Host;
use crate::memory::Memory;
use crate::records::Records;
use crate::stream::{Account, Datagrams};
use crate::transport::Outcome;
use crate::users::UserSecrets;
use crate::{Config, ConnectionKey, Counters, Event, Failure, Platform, Time};
use slotmap::SlotMap;
use std::collections::VecDeque;
use std::net::IpAddr;

pub(crate) struct Context {
    pub now: Time,
    pub config: Config,
    pub host: Host,
    pub connections: SlotMap<ConnectionKey, Connection>,
    pub memory: Memory,
    pub holdings: Holdings<ConnectionKey>,
    /// The packet in hand has proved a new tunnel's address.
    pub just_proved: Option<(IpAddr, TunnelKey)>,
    pub records: Records,
    pub users: UserSecrets,
    pub key_share: crate::key_share::PrecomputedKeyShare,
    pub events: VecDeque<Event>,
    pub counters: Counters,
    /// Scratch space between loss recovery and the owners of what was sent.
    pub outcomes: Vec<Outcome>,
    pub tunnel_count: usize,
    pub draining: bool,
    /// The worker that read the packet in hand, if that is where its tunnel would best live.
    pub reader: Option<u8>,
}

impl Context {
    pub fn new(config: Config, platform: Box<dyn Platform>, now: Time, worker: u8) -> Self {
        Self {
            now,
            memory: Memory::new(config.max_memory),
            config,
            host: Host::new(platform, worker),
            connections: SlotMap::default(),
            holdings: Holdings::default(),
            just_proved: None,
            records: Records::default(),
            users: UserSecrets::default(),
            key_share: Default::default(),
            events: VecDeque::new(),
            counters: Counters::default(),
            outcomes: Vec::new(),
            tunnel_count: 0,
            draining: false,
            reader: None,
        }
    }

    pub fn notify(&mut self, key: ConnectionKey) {
        let connection = &mut self.connections[key];
        if connection.held && !std::mem::replace(&mut connection.notified, true) {
            self.events.push_back(Event::Changed(key));
        }
    }

    /// A connection's datagrams, and the account to charge them to.
    pub fn datagrams<'a>(
        &'a mut self,
        key: ConnectionKey,
        tunnel_growth: &'a mut u64,
    ) -> (&'a mut Datagrams, Account<'a>) {
        let Self { connections, memory, counters, .. } = self;
        (
            connections[key].datagrams.get_or_insert_default(),
            Account { memory, tunnel_growth, counters },
        )
    }

    /// For a connection that no tunnel holds. Its first failure is the one that counts.
    pub fn fail(&mut self, key: ConnectionKey, failure: Failure) {
        let connection = &mut self.connections[key];
        if connection.failure.is_none() {
            connection.failure = Some(failure);
            connection.send.clear(&mut self.memory);
            connection.with_detached_datagrams(
                &mut self.memory,
                &mut self.counters,
                Datagrams::stop,
            );
            self.notify(key);
        }
        self.collect(key);
    }

    /// Frees a connection once neither a tunnel nor the application holds it.
    pub fn collect(&mut self, key: ConnectionKey) {
        let connection = &self.connections[key];
        if !connection.held
            && connection.tunnel.is_none()
            && let Some(connection) = self.connections.remove(key)
        {
            connection.free(&mut self.memory, &mut self.counters);
        }
    }
}
