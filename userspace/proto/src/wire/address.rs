//! A socket address on the wire: an IPv6 or IPv4-mapped address, and a port.

use super::puzzle::address_bytes;
use std::net::{Ipv6Addr, SocketAddr};

pub const ADDRESS_LEN: usize = 18;

pub fn encode(address: SocketAddr) -> [u8; ADDRESS_LEN] {
    let mut bytes = [0; ADDRESS_LEN];
    bytes[..16].copy_from_slice(&address_bytes(address.ip()));
    bytes[16..].copy_from_slice(&address.port().to_be_bytes());
    bytes
}

pub fn decode([ip @ .., high, low]: [u8; ADDRESS_LEN]) -> SocketAddr {
    SocketAddr::new(Ipv6Addr::from(ip).to_canonical(), u16::from_be_bytes([high, low]))
}

/// Whether it can be one host's.
pub fn is_unicast(address: &SocketAddr) -> bool {
    address.port() != 0 && !address.ip().is_unspecified() && !address.ip().is_multicast()
}

/// Whether a peer may name it as its own. It must not lead to this host's own services, or to
/// those that a cloud puts on the link.
pub fn is_remote(address: &SocketAddr) -> bool {
    let is_link_local = match address {
        SocketAddr::V4(v4) => v4.ip().is_link_local() || v4.ip().is_broadcast(),
        SocketAddr::V6(v6) => v6.ip().is_unicast_link_local(),
    };
    is_unicast(address) && !address.ip().is_loopback() && !is_link_local
}
