//! Routes and neighbours: when they change, and which next hop they give.

use crate::NextHop;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use minimalt_proto::Path;
use rtnetlink::packet_core::NetlinkPayload;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::link::LinkAttribute;
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteType, RouteVia};
use rtnetlink::{Handle, MulticastGroup, RouteMessageBuilder};
use std::io;
use std::net::IpAddr;

const STOCK_QDISCS: [&str; 4] = ["noqueue", "pfifo_fast", "fq_codel", "fq"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    /// Links, addresses or routes.
    Network,
    Neighbour {
        interface: u32,
    },
}

/// Needs a tokio runtime.
#[derive(Clone)]
pub struct Netlink(Handle);

impl Netlink {
    pub fn connect() -> io::Result<(Self, BoxStream<'static, Change>)> {
        use MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route, Link, Neigh};
        let groups = [Link, Ipv4Ifaddr, Ipv6Ifaddr, Ipv4Route, Ipv6Route, Neigh];
        // Two sockets, so that a burst of changes cannot crowd out an answer.
        let (watcher, _, messages) = rtnetlink::new_multicast_connection(&groups)?;
        let (asker, handle, _) = rtnetlink::new_connection()?;
        tokio::spawn(watcher);
        tokio::spawn(asker);
        let changes = messages.map(|(message, _)| match message.payload {
            NetlinkPayload::InnerMessage(
                Message::NewNeighbour(entry) | Message::DelNeighbour(entry),
            ) => Change::Neighbour { interface: entry.header.ifindex },
            // An overrun too: anything may have changed.
            _ => Change::Network,
        });
        Ok((Self(handle), changes.boxed()))
    }

    /// `None` unless the path leaves by this interface, to a neighbour that the kernel has resolved.
    pub async fn next_hop(&self, interface: u32, path: Path) -> Option<NextHop> {
        let neighbour = self.gateway(interface, path).await?;
        let mut neighbours = self.0.neighbours().get().execute();
        let mut destination_mac = None;
        while let Some(entry) = neighbours.try_next().await.ok()? {
            destination_mac = destination_mac.or(resolved_mac(&entry, interface, neighbour));
        }
        let link = self.0.link().get().match_index(interface).execute().try_next().await.ok()??;
        let (mut source_mac, mut mtu, mut unshaped) = (None, None, false);
        for attribute in link.attributes {
            match attribute {
                LinkAttribute::Address(mac) => source_mac = mac.try_into().ok(),
                LinkAttribute::Mtu(bytes) => mtu = Some(bytes as usize),
                LinkAttribute::Qdisc(kind) => unshaped = STOCK_QDISCS.contains(&kind.as_str()),
                _ => {}
            }
        }
        Some(NextHop {
            source_mac: source_mac?,
            destination_mac: destination_mac?,
            mtu: mtu?,
            unshaped,
        })
    }

    async fn gateway(&self, interface: u32, path: Path) -> Option<IpAddr> {
        let whole = if path.local.is_ipv4() { 32 } else { 128 };
        let query = RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(path.remote.ip(), whole)
            .ok()?;
        let query = query.source_prefix(path.local, whole).ok()?.build();
        let route = self.0.route().get(query).execute().try_next().await.ok()??;
        let gateway = route.attributes.iter().find_map(|attribute| match attribute {
            RouteAttribute::Gateway(RouteAddress::Inet(v4))
            | RouteAttribute::Via(RouteVia::Inet(v4)) => Some((*v4).into()),
            RouteAttribute::Gateway(RouteAddress::Inet6(v6))
            | RouteAttribute::Via(RouteVia::Inet6(v6)) => Some((*v6).into()),
            _ => None,
        });
        let leaves_here = route.attributes.contains(&RouteAttribute::Oif(interface));
        (leaves_here && route.header.kind == RouteType::Unicast)
            .then(|| gateway.unwrap_or(path.remote.ip()))
    }
}

fn resolved_mac(entry: &NeighbourMessage, interface: u32, neighbour: IpAddr) -> Option<[u8; 6]> {
    let address = match neighbour {
        IpAddr::V4(v4) => NeighbourAddress::Inet(v4),
        IpAddr::V6(v6) => NeighbourAddress::Inet6(v6),
    };
    if entry.header.ifindex != interface
        || matches!(entry.header.state, NeighbourState::Incomplete | NeighbourState::Failed)
        || !entry.attributes.contains(&NeighbourAttribute::Destination(address))
    {
        return None;
    }
    entry.attributes.iter().find_map(|attribute| match attribute {
        NeighbourAttribute::LinkLayerAddress(mac) => mac.as_slice().try_into().ok(),
        _ => None,
    })
}
