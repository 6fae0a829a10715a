//! Packets and frames made by hand.

use etherparse::PacketBuilder;
use minimalt_proto::wire::header::{ClientKey, FirstFields, Header, Kind, KnockKey, TunnelId};
use minimalt_proto::wire::puzzle::Solution;
use std::net::{IpAddr, SocketAddr};

pub fn random_key() -> ClientKey {
    ClientKey(std::array::from_fn(|_| fastrand::u8(..)))
}

/// Random bytes under a well-formed kind and ID.
pub fn shaped_packet(kind: Kind, id: TunnelId, len: usize) -> Vec<u8> {
    let mut packet = vec![0; len.max(16)];
    fastrand::fill(&mut packet);
    Header { kind, id, nonce: 0 }.write(&mut packet);
    packet.truncate(len);
    packet
}

/// Passes every check that costs no key agreement, but holds garbage.
pub fn first_packet(
    knock: &KnockKey,
    key: ClientKey,
    slot: u8,
    solution: Option<Solution>,
) -> Vec<u8> {
    let mut packet = shaped_packet(Kind::First, TunnelId::of(&key), 1200);
    FirstFields { version: 0, slot, key, solution }.write(&mut packet, knock);
    packet
}

pub fn udp_frame(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    let ethernet = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 2], [0xfe, 0, 0, 0, 0, 1]);
    let ip = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), 64),
        _ => panic!("the addresses are of two families"),
    };
    let mut frame = Vec::new();
    ip.udp(from.port(), to.port()).write(&mut frame, payload).expect("it fits");
    frame
}
