//! The JSON that answers `STATUS` and `CONNECTIONS`. A field that an older daemon lacks reads as its default.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

pub const FORMAT: u32 = 0;

pub type Counts = BTreeMap<String, u64>;

macro_rules! objects {
    ($($name:ident { $($(#[$doc:meta])* $field:ident: $type:ty,)* })*) => {$(
        #[derive(Debug, Clone, Default, Serialize, Deserialize)]
        #[serde(default)]
        pub struct $name {
            $($(#[$doc])* pub $field: $type,)*
        }
    )*};
}

objects! {
    Status {
        format: u32,
        version: String,
        pid: u32,
        /// The configuration file.
        config: Option<String>,
        /// The file that the daemon runs from has been replaced or removed.
        binary_replaced: bool,
        /// The setting in force.
        post_quantum: String,
        key: Option<String>,
        /// The best `KEY@ADDRESS:PORT` to give to a caller.
        address: Option<String>,
        listen: String,
        tcp_port: Option<u16>,
        tcp_connections: u64,
        relays: Vec<Relay>,
        /// Set on a relay.
        relay: Option<OwnRelay>,
        access_router: Option<AccessRouter>,
        /// Set on an access router.
        router: Option<OwnRouter>,
        uptime_s: u64,
        datapath: String,
        fallback_reason: Option<String>,
        /// The first of `interfaces` that is on XDP.
        xdp: Option<Interface>,
        interfaces: Vec<Interface>,
        services: Vec<String>,
        by_service: BTreeMap<String, ServiceCounts>,
        proxies: Vec<Proxy>,
        workers: Vec<Worker>,
        tunnel_count: u64,
        tunnel_ids: u64,
        connections: u64,
        buffered_bytes: u64,
        reserved_bytes: u64,
        secrets_locked: bool,
        rekeys: u64,
        handshakes: u64,
        counters: Counts,
        names: Names,
        gate: Counts,
        gate_in_daemon: Counts,
        gate_per_second: Counts,
        puzzle: Puzzle,
        blocked: Vec<Block>,
        top_sources: Vec<Source>,
        tunnels: Vec<Tunnel>,
    }
    Interface {
        interface: String,
        device: Option<String>,
        driver: Option<String>,
        datapath: String,
        fallback_reason: Option<String>,
        /// This and all that follow are set only on XDP.
        mode: Option<String>,
        shared: Option<bool>,
        alone_reason: Option<String>,
        queues: Option<u32>,
        zero_copy: Option<bool>,
        zero_copy_queues: Option<u32>,
        copy_reason: Option<String>,
        send: Option<String>,
        puzzles: Option<String>,
        puzzles_reason: Option<String>,
        max_packet: Option<usize>,
    }
    Tunnel {
        role: String,
        id: Option<String>,
        server: Option<String>,
        peer: String,
        /// `direct`, `relay` or `tcp`.
        path: String,
        validated: bool,
        worker: usize,
        box_version: u8,
        generation: u64,
        connections: usize,
        rtt_us: u64,
        mtu: usize,
        congestion_window: u64,
        ecn: bool,
        post_quantum: bool,
        /// Those of either end.
        one_time_addresses: bool,
        /// Set if the peer has them.
        peer_prefix: Option<String>,
        bytes_sent: u64,
        bytes_received: u64,
        age_ms: u64,
        silence_ms: u64,
    }
    Names {
        name: Option<String>,
        expires: Option<String>,
        expires_in_s: Option<u64>,
        expires_soon: bool,
        directories: Vec<Directory>,
        cached: u64,
        lookups: u64,
        directory: Option<OwnDirectory>,
        revocations: Vec<RevocationList>,
        /// Since a directory, or this host's own file, last showed that it has the newest lists.
        revocations_checked_s: Option<u64>,
        revocations_problem: Option<String>,
    }
    RevocationList { authority: String, number: u64, keys: usize, issued: String, age_s: u64, }
    ServiceCounts {
        connections: u64,
        admitted: u64,
        refused: u64,
        backend_failures: u64,
        bytes_sent: u64,
        bytes_received: u64,
    }
    Proxy { name: String, listen: String, }
    Connections { format: u32, connections: Vec<Connection>, }
    Connection {
        /// `in` from a peer's caller, or `out` from a local one.
        direction: String,
        service: String,
        user: Option<String>,
        label: Option<String>,
        /// Set for `out`.
        server: Option<String>,
        /// These two are unset while it has no tunnel.
        peer: Option<String>,
        path: Option<String>,
        /// Set once the service has accepted.
        session: Option<String>,
        /// The local caller's or acceptor's.
        uid: Option<u32>,
        /// The table whose listener it came to.
        proxy: Option<String>,
        age_ms: u64,
        bytes_sent: u64,
        bytes_received: u64,
    }
    Directory { address: String, problem: Option<String>, }
    OwnDirectory { registered: u64, requests: u64, unpublished: u64, }
    Relay { relay: String, address: Option<String>, problem: Option<String>, }
    OwnRelay { hosts: Vec<RelayedHost>, }
    RelayedHost { key: String, label: Option<String>, port: u16, }
    AccessRouter { router: String, prefix: Option<String>, addresses: usize, problem: Option<String>, }
    OwnRouter {
        inside: RouterInterface,
        outside: RouterInterface,
        prefix: String,
        hosts: Vec<RoutedHost>,
        counters: Counts,
    }
    RouterInterface { interface: String, mode: Option<String>, }
    RoutedHost {
        key: String,
        label: Option<String>,
        id: u16,
        /// Its own, on the inside.
        address: String,
        contact: String,
        silence_ms: u64,
    }
    Worker { tunnels: usize, handshakes: u64, }
    Puzzle { mode: String, active: bool, bits: u8, }
    Block { prefix: String, remaining_s: Option<u64>, }
    Source { address: String, share: f64, }
}

impl std::ops::AddAssign for ServiceCounts {
    fn add_assign(&mut self, other: Self) {
        self.connections += other.connections;
        self.admitted += other.admitted;
        self.refused += other.refused;
        self.backend_failures += other.backend_failures;
        self.bytes_sent += other.bytes_sent;
        self.bytes_received += other.bytes_received;
    }
}
