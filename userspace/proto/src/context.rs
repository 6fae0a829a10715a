//! The state that all of an endpoint's tunnels share.

use crate::connection::Connection;
use crate::records::Records;
use crate::shares::Holdings;
use crate::stream::{Account, Datagrams, Memory};
use crate::transport::Outcome;
use crate::users::UserSecrets;
use crate::wire::Malformed;
use crate::wire::header::{ClientKey, GateKey};
use crate::{Config, ConnectionKey, Counters, Event, Failure, PacketSink, Path, Platform, Time};
use foldhash::HashMap;
use minimalt_sodium::{Secret, public_key};
use slotmap::{SlotMap, new_key_type};
use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};

new_key_type! {
    pub(crate) struct TunnelKey;
    pub(crate) struct LookupKey;
}

/// Whatever has IDs and a timer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Owner {
    Tunnel(TunnelKey),
    Lookup(LookupKey),
}

/// Why an authentic packet is not acknowledged.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reject {
    /// A cap is reached. The peer will send the contents again.
    NotNow,
    /// The peer broke the protocol, and the tunnel ends.
    Violation,
}

impl From<Malformed> for Reject {
    fn from(_: Malformed) -> Self {
        Self::Violation
    }
}

pub(crate) struct Context {
    pub now: Time,
    pub config: Config,
    pub platform: Box<dyn Platform>,
    pub ids: HashMap<GateKey, Owner>,
    pub connections: SlotMap<ConnectionKey, Connection>,
    pub memory: Memory,
    pub census: Holdings<ConnectionKey>,
    /// The packet in hand has proved a new tunnel's address.
    pub just_proved: Option<(IpAddr, TunnelKey)>,
    pub records: Records,
    pub users: UserSecrets,
    pub spare: crate::spare::Spare,
    pub events: VecDeque<Event>,
    pub counters: Counters,
    /// Scratch space between loss recovery and the owners of what was sent.
    pub outcomes: Vec<Outcome>,
    /// The serial of this host's newest ephemeral key, as of the last maintain.
    pub key_serial: u64,
    pub tunnel_count: usize,
    pub draining: bool,
    pub worker: u8,
    /// The worker that read the packet in hand, if that is where its tunnel would best live.
    pub reader: Option<u8>,
}

impl Context {
    pub fn new(config: Config, platform: Box<dyn Platform>, now: Time, worker: u8) -> Self {
        Self {
            now,
            memory: Memory::new(config.max_memory),
            config,
            platform,
            ids: HashMap::default(),
            connections: SlotMap::default(),
            census: Holdings::default(),
            just_proved: None,
            records: Records::default(),
            users: UserSecrets::default(),
            spare: Default::default(),
            events: VecDeque::new(),
            counters: Counters::default(),
            outcomes: Vec::new(),
            key_serial: 0,
            tunnel_count: 0,
            draining: false,
            worker,
            reader: None,
        }
    }

    pub fn random<const N: usize>(&mut self) -> [u8; N] {
        let mut bytes = [0; N];
        self.platform.fill_random(&mut bytes);
        bytes
    }

    pub fn key_pair(&mut self) -> (Secret, ClientKey) {
        let secret = Secret::filled_by(|bytes| self.platform.fill_random(bytes));
        let public = ClientKey(public_key(&secret));
        (secret, public)
    }

    pub fn path_to(&mut self, remote: SocketAddr) -> Option<Path> {
        Some(Path { local: self.platform.source_for(remote)?, remote })
    }

    pub fn claim(&mut self, key: GateKey, owner: Owner, peer: SocketAddr) -> bool {
        let claimed = !self.ids.contains_key(&key) && self.platform.claim(key, peer);
        if claimed {
            self.ids.insert(key, owner);
        }
        claimed
    }

    pub fn release(&mut self, key: GateKey) {
        self.ids.remove(&key);
        self.platform.release(key);
    }

    /// The gate must know an ID before any packet that makes the peer use it leaves.
    pub fn reserve<'s>(
        &mut self,
        sink: &'s mut dyn PacketSink,
        path: Path,
        len: usize,
    ) -> &'s mut [u8] {
        self.platform.publish();
        sink.reserve(path, len)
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
