//! The promises that an observer of the wire can check. Those about bytes are in `flows.rs`.

use crate::{Host, Packet, VICTIM};
use minimalt_proto::Time;
use minimalt_proto::wire::header::{GateKey, Kind, TunnelId};
use minimalt_proto::wire::token::Token;
use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

#[derive(Default)]
struct Account {
    from_it: usize,
    to_it: usize,
    /// A packet has reached it, so it could have proved that.
    receives: bool,
}

#[derive(Default)]
pub(crate) struct Promises {
    nonces: HashSet<(GateKey, u64)>,
    tokens: HashSet<(Token, u64)>,
    pub tokens_may_repeat: bool,
    /// When a host was first seen to hold each generation. Under tokens, its ID may never show.
    generations: HashMap<TunnelId, Time>,
    accounts: HashMap<SocketAddr, Account>,
    /// The client's address when each ID first appeared, and when that was.
    ids: HashMap<TunnelId, (IpAddr, Time)>,
}

impl Promises {
    /// `rekeys` is the sender's count of them.
    pub fn on_sent(&mut self, packet: &Packet, rekeys: u64) {
        let key =
            if self.tokens_may_repeat { 2 * rekeys + u64::from(packet.is_to_server()) } else { 0 };
        match packet.token() {
            Some(token) => assert!(self.tokens.insert((token, key)), "a token was used twice"),
            None => self.check_header(packet),
        }
        if !packet.is_to_server() {
            let account = self.accounts.entry(packet.to).or_default();
            account.to_it += packet.bytes.len();
            assert!(account.receives || account.to_it <= account.from_it, "amplification");
        }
    }

    fn check_header(&mut self, packet: &Packet) {
        let header = packet.header();
        // Each ID has its own pair of keys, so this is each key's nonces.
        if header.kind != Kind::Puzzle {
            assert!(self.nonces.insert((header.gate_key(), header.nonce)), "a nonce was reused");
        }
        let client = if packet.is_to_server() { packet.from } else { packet.to };
        if client != VICTIM {
            let (first, _) = *self.ids.entry(header.id).or_insert((client.ip(), packet.sent));
            assert_eq!(first, client.ip(), "an ID links two of the client's addresses");
        }
    }

    pub fn on_server_received(&mut self, packet: &Packet) {
        self.accounts.entry(packet.from).or_default().from_it += packet.bytes.len();
    }

    pub fn on_client_received(&mut self, packet: &Packet) {
        self.accounts.entry(packet.to).or_default().receives = true;
    }

    /// Call after the host's timers have run.
    pub fn check_erasure(&mut self, host: &Host, now: Time) {
        if host.endpoint.deadline() == Time::ZERO {
            return;
        }
        let window = host.config.erasure_window() + Duration::from_millis(1);
        for id in host.endpoint.tunnels().filter_map(|tunnel| tunnel.id) {
            let held = *self.generations.entry(id).or_insert(now);
            let first_used = self.ids.get(&id).map_or(held, |(_, shown)| held.min(*shown));
            assert!(now - first_used <= window, "a key outlived the erasure window");
        }
    }
}

/// For a server, if either end requires the mix.
pub(crate) fn check_post_quantum(server: &Host) {
    let is_safe = server.endpoint.tunnels().all(|it| it.post_quantum || it.connections == 0);
    assert!(is_safe, "a connection came before the keys were post-quantum");
}
