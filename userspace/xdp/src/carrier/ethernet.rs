//! The headers around a packet in an AF_XDP frame.

use super::next_hops::NextHop;
use etherparse::{EtherType, Ethernet2Header, IpEcn, IpNumber, Ipv4Header, Ipv6Header, UdpHeader};
use minimalt_io::{Batch, Mark, Received, ip_and_udp_headers};
use minimalt_proto::{Ecn, Path};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

const HOP_LIMIT: u8 = 64;
const IP: usize = Ethernet2Header::LEN;
pub(crate) const VLAN_TAG: usize = 4;
pub(crate) const MAX_HEADERS: usize = headers_len(true);

pub(super) const fn headers_len(is_ipv6: bool) -> usize {
    IP + ip_and_udp_headers(is_ipv6)
}

/// Reads a frame that the gate has checked and marked. Checksums are not verified: veth leaves them
/// unfinished, and the authenticator is stronger.
pub(super) fn read(frame: &mut [u8], interface: u32) -> Option<Received<'_>> {
    let (owner, mark) = (*frame.first()?, Mark::from_byte(*frame.get(1)?)?);
    let is_tagged = frame.get(IP - 2..IP)? == EtherType::VLAN_TAGGED_FRAME.0.to_be_bytes();
    let tag = if is_tagged { VLAN_TAG } else { 0 };
    let bytes = |at: usize| frame.get(tag + at..);
    let number = |at| Some(u16::from_be_bytes(*bytes(at)?.first_chunk()?));
    let ipv6 = number(IP - 2)? == EtherType::IPV6.0;
    let start = headers_len(ipv6);
    let (port, udp_len) = (number(start - 8)?, usize::from(number(start - 4)?));
    let ecn = Ecn::from_bits((number(IP)? >> if ipv6 { 4 } else { 0 }) as u8);
    let path = if ipv6 {
        let address = |at| Some(Ipv6Addr::from(*bytes(at)?.first_chunk::<16>()?));
        let source = address(IP + 8)?;
        let scope = if source.is_unicast_link_local() { interface } else { 0 };
        Path::udp(address(IP + 24)?.into(), SocketAddrV6::new(source, port, 0, scope).into())
    } else {
        let address = |at| Some(IpAddr::from(Ipv4Addr::from(*bytes(at)?.first_chunk::<4>()?)));
        Path::udp(address(IP + 16)?, SocketAddr::new(address(IP + 12)?, port))
    };
    let bytes = frame.get_mut(tag + start..)?.get_mut(..udp_len.checked_sub(UdpHeader::LEN)?)?;
    Some(Received {
        path,
        ecn,
        bytes,
        admitted: Some((owner, mark)),
        ingress: None,
        is_spread: false,
    })
}

/// Writes the headers for a payload, with complete checksums. They are [`headers_len`] long.
pub(super) fn write(
    headers: &mut [u8],
    payload: &[u8],
    hop: &NextHop,
    &Batch { path, source_port, ecn, .. }: &Batch,
) -> Option<()> {
    let (udp_len, port) = ((UdpHeader::LEN + payload.len()) as u16, path.remote.port());
    let (ethernet, rest) = headers.split_at_mut(IP);
    let (ip, udp) = rest.split_at_mut(rest.len() - UdpHeader::LEN);
    let (ether_type, udp_header) = match (path.local, path.remote.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let mut header =
                Ipv4Header::new(udp_len, HOP_LIMIT, IpNumber::UDP, from.octets(), to.octets())
                    .ok()?;
            header.ecn = IpEcn::try_new(ecn as u8).ok()?;
            header.header_checksum = header.calc_header_checksum();
            ip.copy_from_slice(&header.to_bytes());
            (EtherType::IPV4, UdpHeader::with_ipv4_checksum(source_port, port, &header, payload))
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let header = Ipv6Header {
                traffic_class: ecn as u8,
                payload_length: udp_len,
                next_header: IpNumber::UDP,
                hop_limit: HOP_LIMIT,
                source: from.octets(),
                destination: to.octets(),
                ..Ipv6Header::default()
            };
            ip.copy_from_slice(&header.to_bytes());
            (EtherType::IPV6, UdpHeader::with_ipv6_checksum(source_port, port, &header, payload))
        }
        _ => return None,
    };
    udp.copy_from_slice(&udp_header.ok()?.to_bytes());
    let header =
        Ethernet2Header { source: hop.source_mac, destination: hop.destination_mac, ether_type };
    ethernet.copy_from_slice(&header.to_bytes());
    Some(())
}
