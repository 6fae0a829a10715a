//! What a host's gate does with one-time tokens.

use minimalt_proto::Time;
use minimalt_proto::limits::TOKEN_KEY_PERIOD;
use minimalt_proto::wire::header::GateKey;
use minimalt_proto::wire::prefix::Prefix;
use minimalt_proto::wire::token::{Token, TokenKey, TokenKeys, TunnelIndex, WINDOW_WORDS};
use std::collections::HashMap;
use std::net::SocketAddr;

/// What a gate knows of an ID's peer.
#[derive(Clone, Copy)]
pub(crate) enum Peer {
    Address(SocketAddr),
    Prefix(Prefix),
}

impl Peer {
    fn covers(self, source: SocketAddr) -> bool {
        match self {
            Self::Address(address) => address == source,
            Self::Prefix(prefix) => prefix.contains(source.ip()),
        }
    }
}

pub(crate) struct TokenGate {
    pub keys: TokenKeys,
    rotate_at: Time,
    last_index: u32,
    windows: HashMap<GateKey, [u64; WINDOW_WORDS]>,
}

fn new_key(rng: &mut fastrand::Rng) -> TokenKey {
    TokenKey { tag: rng.u128(..).to_le_bytes(), mask: rng.u128(..).to_le_bytes() }
}

impl TokenGate {
    pub fn new(rng: &mut fastrand::Rng, now: Time) -> Self {
        Self {
            keys: TokenKeys::new([new_key(rng), new_key(rng)]),
            rotate_at: now + TOKEN_KEY_PERIOD,
            last_index: 0,
            windows: HashMap::new(),
        }
    }

    pub fn tick(&mut self, rng: &mut fastrand::Rng, now: Time) {
        if now >= self.rotate_at {
            self.rotate(rng);
            self.rotate_at = now + TOKEN_KEY_PERIOD;
        }
    }

    pub fn rotate(&mut self, rng: &mut fastrand::Rng) {
        self.keys.rotate(new_key(rng));
    }

    pub fn new_tunnel_index(&mut self) -> TunnelIndex {
        self.last_index += 1;
        TunnelIndex(self.last_index)
    }

    pub fn admits(
        &mut self,
        token: &Token,
        source: SocketAddr,
        peers: &HashMap<GateKey, Peer>,
    ) -> bool {
        let Some(content) = self.keys.open(token) else { return false };
        let key = content.tunnel.gate_key();
        let word = &mut self.windows.entry(key).or_default()[content.window_index()];
        let Some((spent, peer)) = content.spend(*word).zip(peers.get(&key)) else { return false };
        if peer.covers(source) {
            *word = spent;
        }
        true
    }
}
