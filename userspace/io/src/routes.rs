//! Asks the kernel how it would route a packet from our UDP socket.

use crate::netlink::request;
use minimalt_proto::Path;
use netlink_packet_core::NLM_F_ACK;
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteType, RouteVia,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::sys::socket::{getsockopt, sockopt};
use socket2::{Domain, Socket, Type};
use std::io;
use std::net::{IpAddr, SocketAddr};

/// The bytes in front of a UDP payload.
pub const fn ip_and_udp_headers(is_ipv6: bool) -> usize {
    8 + if is_ipv6 { 40 } else { 20 }
}

/// No query takes the kernel's RTNL lock, so none blocks while a link is reconfigured.
pub struct Routes {
    /// Kept open, so that a host can move while it has no descriptor free.
    netlink: netlink_sys::Socket,
    /// The uid that routing rules see on our sockets.
    socket_owner: u32,
}

pub struct Route {
    pub interface: u32,
    pub neighbour: IpAddr,
    pub mtu: u32,
    /// The packet goes to the neighbour as it is, and not to this host or into a tunnel.
    pub is_direct: bool,
    source: Option<IpAddr>,
}

fn ip(address: RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(v4) => Some(v4.into()),
        RouteAddress::Inet6(v6) => Some(v6.into()),
        _ => None,
    }
}

impl Routes {
    /// Call as the user that opens the sockets.
    pub fn for_this_user() -> io::Result<Self> {
        let netlink = netlink_sys::Socket::new(NETLINK_ROUTE)?;
        Ok(Self { netlink, socket_owner: nix::unistd::geteuid().as_raw() })
    }

    /// The source of packets to `remote` from a socket that is bound to `bound`.
    pub fn source_for(&self, bound: SocketAddr, remote: SocketAddr) -> Option<IpAddr> {
        let fixed = Some(bound.ip()).filter(|ip| !ip.is_unspecified());
        if bound.is_ipv4() && remote.is_ipv6() {
            return None;
        }
        let route = self.find(fixed, bound.port(), remote)?;
        fixed.or(route.source)
    }

    /// The longest UDP payload that the path's first link carries.
    pub fn max_packet(path: Path) -> Option<usize> {
        // Connecting a UDP socket sends nothing.
        let socket = Socket::new(Domain::for_address(path.remote), Type::DGRAM, None).ok()?;
        let mut local = path.remote;
        local.set_ip(path.local);
        local.set_port(0);
        socket.bind(&local.into()).and_then(|()| socket.connect(&path.remote.into())).ok()?;
        let mtu = usize::try_from(getsockopt(&socket, sockopt::IpMtu).ok()?).ok()?;
        mtu.checked_sub(ip_and_udp_headers(path.remote.is_ipv6()))
    }

    /// The query has every field that a rule can match, except the firewall mark.
    pub fn find(&self, source: Option<IpAddr>, port: u16, remote: SocketAddr) -> Option<Route> {
        let (family, prefix_len) =
            if remote.is_ipv4() { (AddressFamily::Inet, 32) } else { (AddressFamily::Inet6, 128) };
        let mut query = RouteMessage::default();
        query.header.address_family = family;
        query.header.destination_prefix_length = prefix_len;
        if let Some(source) = source {
            if source.is_ipv4() != remote.is_ipv4() {
                return None;
            }
            query.header.source_prefix_length = prefix_len;
            query.attributes.push(RouteAttribute::Source(source.into()));
        }
        query.attributes.extend([
            RouteAttribute::Destination(remote.ip().into()),
            RouteAttribute::IpProto(libc::IPPROTO_UDP as u8),
            RouteAttribute::Sport(port),
            RouteAttribute::Dport(remote.port()),
            RouteAttribute::Uid(self.socket_owner),
        ]);
        if let SocketAddr::V6(remote) = remote
            && remote.scope_id() != 0
        {
            query.attributes.push(RouteAttribute::Oif(remote.scope_id()));
        }
        let Message::NewRoute(answer) =
            request(&self.netlink, Message::GetRoute(query), NLM_F_ACK).ok()?.pop()?
        else {
            return None;
        };
        let is_direct = answer.header.kind == RouteType::Unicast;
        let mut route =
            Route { interface: 0, neighbour: remote.ip(), mtu: u32::MAX, is_direct, source };
        for attribute in answer.attributes {
            match attribute {
                RouteAttribute::Gateway(gateway) => route.neighbour = ip(gateway)?,
                RouteAttribute::Via(RouteVia::Inet(v4)) => route.neighbour = v4.into(),
                RouteAttribute::Via(RouteVia::Inet6(v6)) => route.neighbour = v6.into(),
                RouteAttribute::PrefSource(source) => route.source = ip(source),
                RouteAttribute::Oif(interface) => route.interface = interface,
                RouteAttribute::Metrics(metrics) => {
                    let mtu =
                        |metric| if let RouteMetric::Mtu(mtu) = metric { Some(mtu) } else { None };
                    route.mtu = metrics.into_iter().find_map(mtu).unwrap_or(route.mtu);
                }
                RouteAttribute::Encap(_) => route.is_direct = false,
                _ => {}
            }
        }
        matches!(answer.header.kind, RouteType::Unicast | RouteType::Local).then_some(route)
    }
}
