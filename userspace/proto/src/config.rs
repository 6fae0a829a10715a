use crate::wire::boxing::Version;
use crate::wire::record::Record;
use crate::{Failure, PostQuantum, RateLimiter, Target};
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

/// A congestion controller. Each end chooses for what it sends.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Algorithm {
    #[default]
    Bbr,
    Cubic,
}

/// What stands between a host and its peers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Placement {
    #[default]
    Direct,
    Relayed,
    /// An access router, which gives it one-time addresses. This implies one-time IDs.
    BehindRouter,
}

#[derive(Debug, Clone)]
pub struct Config {
    pub congestion: Algorithm,
    /// Use ECN where the peer and the path support it.
    pub ecn: bool,
    /// A client tries TCP when UDP gets no answer.
    pub tcp_fallback: bool,
    /// A tunnel through a relay looks for a direct path, which shows each end the other's addresses.
    pub hole_punching: bool,
    /// A server's [`crate::HostKeys`] must offer the same.
    pub post_quantum: PostQuantum,
    pub rekey_interval: Duration,
    pub ephemeral_interval: Duration,
    /// How long a connection or lookup waits for the server's answer.
    pub connect_timeout: Duration,
    /// How long a tunnel without connections is kept.
    pub idle_timeout: Duration,
    /// How long a tunnel with connections outlives a silent peer.
    pub peer_timeout: Duration,
    pub keepalive_interval: Duration,
    /// A client refuses a server whose record is valid for longer (§7.4).
    pub max_key_lifetime: Option<Duration>,
    /// The version that a client asks for when the server accepts it.
    pub preferred_version: Version,
    /// Use one-time IDs with peers that support them. The platform must have token keys.
    pub one_time_ids: bool,
    /// A client refuses a server whose record does not offer one-time IDs.
    pub require_one_time_ids: bool,
    pub placement: Placement,
    /// Pad every packet to a validated address to the base size.
    pub pad_packets: bool,
    /// A client sends a request again if, by its own clock, the server restarted before it left.
    pub resend_after_restart: bool,
    pub max_tunnels: usize,
    /// Client keys remembered under one ephemeral key.
    pub max_replay_entries: usize,
    /// Bytes that windows and send buffers may reserve.
    pub max_memory: u64,
    /// A client gives up on harder puzzles.
    pub max_puzzle_bits: u8,
    /// New connections on one tunnel. Above this rate, the client must solve a puzzle.
    pub connection_rate: RateLimiter,
    /// The difficulty of that puzzle.
    pub tunnel_puzzle_bits: u8,
}

impl Config {
    pub fn uses_one_time_ids(&self) -> bool {
        self.one_time_ids || self.require_one_time_ids || self.placement == Placement::BehindRouter
    }

    /// A router gives each packet under a token another source, which the server must expect.
    pub(crate) fn uses_tokens_with(&self, record: &Record) -> bool {
        let keeps_address = self.placement != Placement::BehindRouter;
        self.uses_one_time_ids()
            && (record.one_time_addresses || (record.one_time_ids && keeps_address))
    }

    /// Behind a router, IPv4 would show this host's own address. So it is no fallback for a server
    /// that has a global IPv6 address.
    pub(crate) fn may_call(&self, target: &Target, at: &SocketAddr) -> bool {
        let is_global =
            |it: &SocketAddr| matches!(it.ip(), IpAddr::V6(ip) if ip.segments()[0] >> 13 == 1);
        self.placement != Placement::BehindRouter
            || at.is_ipv6()
            || !target.addresses.iter().any(is_global)
    }

    /// No key outlives this, counted from the earliest moment that it can have been used.
    pub fn erasure_window(&self) -> Duration {
        self.rekey_interval.max(self.ephemeral_interval).saturating_mul(2)
    }

    /// The box version to use with a server, unless these settings rule the server out.
    pub(crate) fn version_for(&self, record: &Record) -> Result<Version, Failure> {
        let lifetime = record.lifetime();
        if let Some(limit) = self.max_key_lifetime.filter(|limit| lifetime > *limit) {
            return Err(Failure::KeyLivesTooLong { lifetime, limit });
        }
        if self.require_one_time_ids && !self.uses_tokens_with(record) {
            return Err(Failure::NeedsOneTimeIds);
        }
        match (self.post_quantum, record.post_quantum) {
            (PostQuantum::Require, PostQuantum::Off) => return Err(Failure::NeedsPostQuantum),
            (PostQuantum::Off, PostQuantum::Require) => {
                return Err(Failure::ServerNeedsPostQuantum);
            }
            _ => {}
        }
        let mut versions = [self.preferred_version].into_iter().chain(Version::ALL);
        versions.find(|version| record.versions & version.bit() != 0).ok_or(Failure::Incompatible)
    }
}

impl Default for Config {
    fn default() -> Self {
        let has_aes = minimalt_sodium::has_aes_instructions();
        Self {
            congestion: Algorithm::default(),
            ecn: true,
            tcp_fallback: true,
            hole_punching: true,
            post_quantum: PostQuantum::default(),
            rekey_interval: Duration::from_secs(120),
            ephemeral_interval: Duration::from_secs(300),
            connect_timeout: Duration::from_secs(15),
            idle_timeout: Duration::from_secs(60),
            peer_timeout: Duration::from_secs(3600),
            keepalive_interval: Duration::from_secs(20),
            max_key_lifetime: None,
            preferred_version: if has_aes { Version::Aegis } else { Version::Salsa },
            one_time_ids: false,
            require_one_time_ids: false,
            placement: Placement::Direct,
            pad_packets: false,
            resend_after_restart: true,
            max_tunnels: 131_072,
            max_replay_entries: 7_000_000,
            max_memory: 2 << 30,
            max_puzzle_bits: 24,
            connection_rate: RateLimiter::per_second(100_000, 100_000),
            tunnel_puzzle_bits: 18,
        }
    }
}
