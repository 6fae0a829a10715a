//! This host's own addresses.

use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

/// Every address of both families, unless this host has no IPv6.
pub fn wildcard(port: u16) -> SocketAddr {
    match UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)) {
        Ok(_) => (Ipv6Addr::UNSPECIFIED, port).into(),
        Err(_) => (Ipv4Addr::UNSPECIFIED, port).into(),
    }
}

/// The source of packets that take the default route, in each family.
fn default_sources() -> Vec<IpAddr> {
    // Connecting a UDP socket sends nothing. The addresses are the ones kept for documentation.
    let source = |(any, far): (&str, &str)| {
        let socket = UdpSocket::bind(any).ok()?;
        Some(socket.connect(far).and_then(|()| socket.local_addr()).ok()?.ip())
    };
    let families = [("0.0.0.0:0", "198.51.100.1:9"), ("[::]:0", "[2001:db8::1]:9")];
    families.into_iter().filter_map(source).collect()
}

/// The addresses that others may reach a wildcard listener at. Those of the default routes are first,
/// and the rest in the order of their interfaces, so that container bridges come last.
pub fn reachable_addresses(listen: SocketAddr) -> Vec<SocketAddr> {
    if !listen.ip().is_unspecified() {
        return vec![listen];
    }
    let entries = getifaddrs()
        .into_iter()
        .flatten()
        .filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP));
    let mut ips: Vec<IpAddr> = entries
        .filter_map(|entry| {
            let address = entry.address?;
            let v6 = address
                .as_sockaddr_in6()
                .map(|v6| v6.ip())
                .filter(|ip| listen.is_ipv6() && !ip.is_unicast_link_local());
            address.as_sockaddr_in().map(|v4| v4.ip().into()).or(v6.map(Into::into))
        })
        .collect();
    if !ips.iter().all(IpAddr::is_loopback) {
        ips.retain(|ip| !ip.is_loopback());
    }
    let preferred = default_sources();
    ips.sort_by_key(|ip| !preferred.contains(ip));
    ips.into_iter().map(|ip| SocketAddr::new(ip, listen.port())).collect()
}

/// The one to give out.
pub fn preferred_address(listen: SocketAddr) -> SocketAddr {
    *reachable_addresses(listen).first().unwrap_or(&listen)
}
