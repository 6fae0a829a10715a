//! The PROXY protocol's version 2 header, which tells a stock server who is calling.

use crate::config::StreamAddress;
use minimalt_proto::Incoming;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

const SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
const VERSION_2_PROXY: u8 = 0x21;
const TCP_OVER_IPV4: u8 = 0x11;
const TCP_OVER_IPV6: u8 = 0x21;
const USER_KEY: u8 = 0xe0;
const SESSION_ID: u8 = 0xe1;

/// The destination is the loopback address, with the target's port.
pub(super) fn header(incoming: &Incoming, target: &StreamAddress) -> Vec<u8> {
    let (family, mut body) = match incoming.peer.ip() {
        IpAddr::V4(peer) => (TCP_OVER_IPV4, [peer.octets(), Ipv4Addr::LOCALHOST.octets()].concat()),
        IpAddr::V6(peer) => (TCP_OVER_IPV6, [peer.octets(), Ipv6Addr::LOCALHOST.octets()].concat()),
    };
    let port = if let StreamAddress::Tcp(address) = target { address.port() } else { 0 };
    body.extend([incoming.peer.port(), port].map(u16::to_be_bytes).as_flattened());
    let user = incoming.user.map(|user| (USER_KEY, user.to_string()));
    for (kind, text) in user.into_iter().chain([(SESSION_ID, incoming.session.to_string())]) {
        body.push(kind);
        body.extend((text.len() as u16).to_be_bytes());
        body.extend(text.as_bytes());
    }
    [SIGNATURE, &[VERSION_2_PROXY, family], &(body.len() as u16).to_be_bytes(), &body].concat()
}
