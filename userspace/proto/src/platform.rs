//! What an endpoint needs from its surroundings.

use crate::HostKeys;
use crate::limits::{MAX_GRANTED_ADDRESSES, MAX_PACKET};
use crate::wire::header::GateKey;
use crate::wire::prefix::{Prefix, Suffix};
use crate::wire::token::{TokenKeys, TunnelIndex};
use arrayvec::ArrayVec;
use serde::{Deserialize, Serialize};
use std::any::Any;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

/// What carries a path's packets.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Via {
    /// To a client, a relay's port is such an address too.
    #[default]
    Udp,
    /// A connection that this host makes to this TCP port. The path has the server's UDP port.
    TcpClient { port: u16 },
    /// A connection that this host has accepted.
    TcpServer,
    /// One of this host's relays. The path has the caller's address, as the relay sees it.
    Relay { link: u16, by_tcp: bool },
}

/// An address, and the way to it.
pub(crate) type Remote = (SocketAddr, Via);

/// A packet's two addresses. The local one is explicit, so that the kernel cannot change a
/// tunnel's source address or answer from another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Path {
    pub local: IpAddr,
    pub remote: SocketAddr,
    pub via: Via,
}

impl Path {
    pub const fn udp(local: IpAddr, remote: SocketAddr) -> Self {
        Self { local, remote, via: Via::Udp }
    }

    /// Whether it is UDP to another IPv6 subnet.
    pub fn leaves_subnet(&self) -> bool {
        let (IpAddr::V6(local), IpAddr::V6(remote), Via::Udp) =
            (self.local, self.remote.ip(), self.via)
        else {
            return false;
        };
        (local.to_bits() ^ remote.to_bits()) >> 64 != 0 && !remote.is_unicast_link_local()
    }
}

/// The ECN field of a packet's IP header, RFC 3168.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Ecn {
    #[default]
    NotEct = 0,
    Ect1 = 1,
    Ect0 = 2,
    Ce = 3,
}

impl Ecn {
    /// Reads the low two bits.
    pub fn from_bits(bits: u8) -> Self {
        [Self::NotEct, Self::Ect1, Self::Ect0, Self::Ce][usize::from(bits & 3)]
    }
}

/// How a packet arrived.
#[derive(Debug, Clone, Copy)]
pub struct Origin {
    pub path: Path,
    pub ecn: Ecn,
    /// The worker that read it, if its tunnel should live on that one.
    pub reader: Option<u8>,
}

impl From<Path> for Origin {
    fn from(path: Path) -> Self {
        Self { path, ecn: Ecn::NotEct, reader: None }
    }
}

/// Unused one-time addresses, from this host's access router.
pub struct Addresses {
    pub prefix: Prefix,
    pub binding_key: [u8; 16],
    pub suffixes: ArrayVec<Suffix, MAX_GRANTED_ADDRESSES>,
}

pub trait Platform: Any + Send {
    fn fill_random(&mut self, bytes: &mut [u8]);

    /// `None` on a host that only connects. All workers must see a rotation at the same instant:
    /// one that lagged could open a tunnel that another has reported gone.
    fn host_keys(&self) -> Option<Arc<HostKeys>>;

    /// The local address that reaches `remote`, if any does.
    fn source_for(&mut self, remote: SocketAddr) -> Option<IpAddr>;

    /// The port that this host's UDP packets come from.
    fn port(&self) -> u16;

    /// Where a caller that has come through a relay might reach this host directly, the likeliest first.
    fn direct_addresses(&self) -> Vec<SocketAddr> {
        Vec::new()
    }

    /// Has the gate steer an ID to this endpoint. False if it is taken or the table is full.
    fn claim(&mut self, key: GateKey, peer: SocketAddr) -> bool;

    /// Called before each packet. Until then, claims and updates may wait to be made together.
    fn publish(&mut self) {}

    /// Also steers the ID to this endpoint, if its tunnel has come from another.
    fn update(&mut self, key: GateKey, peer: SocketAddr, throttled: bool);

    /// As [`Self::update`], for the tokens of a peer that sends from all over a prefix.
    fn update_prefix(&mut self, key: GateKey, peer: Prefix) {
        self.update(key, (peer.network(), 0).into(), false);
    }

    fn release(&mut self, key: GateKey);

    /// The longest packet that this host can send and receive on a path.
    fn max_packet(&mut self, _: Path) -> usize {
        MAX_PACKET
    }

    /// Keys that the gate already has. `None` on a host without one-time IDs.
    fn token_keys(&self) -> Option<TokenKeys> {
        None
    }

    /// An index to claim, for which no live token exists.
    fn new_tunnel_index(&mut self) -> Option<TunnelIndex> {
        None
    }

    /// Whether this host's packets on a path go through its access router.
    fn is_routed(&self, _: Path) -> bool {
        false
    }

    /// Whether it has addresses beyond the reserve, which only urgent grants may take.
    fn has_spare_addresses(&self) -> bool {
        false
    }

    /// Up to `count`. `None` until the router has answered.
    fn take_addresses(&mut self, _count: usize) -> Option<Addresses> {
        None
    }
}

/// Where packets are built, so that they are boxed in place.
pub trait PacketSink {
    /// Exactly `len` bytes for the next packet.
    fn reserve(&mut self, path: Path, len: usize) -> &mut [u8];

    /// Sends the first `len` bytes of the last reservation.
    fn commit(&mut self, len: usize, ecn: Ecn);

    /// Sends a packet through this host's firewall and NAT, to open them for answers. One that is
    /// `short_lived` should expire just beyond the first router.
    fn punch(&mut self, path: Path, packet: &[u8], short_lived: bool);

    /// The last packet may be too long for the path, and a router would drop a batch with it.
    fn end_batch(&mut self) {}
}
