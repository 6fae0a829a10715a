//! What the gate needs to know of its interface.

use nix::ifaddrs::getifaddrs;
use std::io;
use std::net::IpAddr;
use xdp::nic::NicIndex;

pub(crate) struct Interface {
    pub index: u32,
    pub is_ethernet: bool,
    pub queues: u32,
}

impl Interface {
    pub fn find(name: &str) -> io::Result<Option<Self>> {
        let mut entries = getifaddrs()?.filter(|entry| entry.interface_name == name);
        let Some(link) = entries.find_map(|entry| entry.address?.as_link_addr().copied()) else {
            return Ok(None);
        };
        let index = link.ifindex() as u32;
        // A driver that does not tell has one.
        let queues = NicIndex(index).queue_counts().map_or(1, |queues| queues.rx_count().max(1));
        Ok(Some(Self { index, is_ethernet: link.hatype() == libc::ARPHRD_ETHER, queues }))
    }
}

/// The host's addresses that a socket bound to `bound` hears, the interface's own first. Packets for
/// another interface's address can arrive on this one too.
pub(crate) fn addresses(interface: &str, bound: IpAddr) -> io::Result<Vec<IpAddr>> {
    if !bound.is_unspecified() {
        return Ok(vec![bound]);
    }
    let mut entries: Vec<_> = getifaddrs()?.collect();
    entries.sort_by_key(|entry| entry.interface_name != interface);
    let addresses = entries.iter().filter_map(|entry| {
        let address = entry.address?;
        let v4 = address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
        v4.or(address.as_sockaddr_in6().filter(|_| bound.is_ipv6()).map(|v6| v6.ip().into()))
    });
    Ok(addresses.filter(|address| !address.is_loopback()).collect())
}
