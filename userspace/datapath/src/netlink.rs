//! Routes, rules, qdiscs and neighbours: when they change, and which next hop they give.

use crate::routes::Route;
use crate::{NextHop, Routes};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use minimalt_proto::Path;
use rtnetlink::packet_core::NetlinkPayload;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::link::LinkAttribute;
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};
use rtnetlink::packet_route::rule::RuleAttribute;
use rtnetlink::packet_route::tc::TcAttribute;
use rtnetlink::{Handle, IpVersion, MulticastGroup};
use std::io;
use std::net::IpAddr;

/// None of these shapes or filters what leaves.
const STOCK_QDISCS: [&str; 6] = ["noqueue", "pfifo_fast", "fq_codel", "fq", "mq", "ingress"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    /// Links, addresses, routes or rules.
    Network,
    /// A neighbour or a qdisc.
    NextHops { interface: u32 },
}

/// Needs a tokio runtime.
pub struct Netlink {
    handle: Handle,
    routes: Routes,
}

impl Netlink {
    pub fn connect() -> io::Result<(Self, BoxStream<'static, Change>)> {
        use MulticastGroup::*;
        let groups =
            [Link, Ipv4Ifaddr, Ipv6Ifaddr, Ipv4Route, Ipv6Route, Ipv4Rule, Ipv6Rule, Neigh, Tc];
        // Two sockets, so that a burst of changes cannot crowd out an answer.
        let (watcher, _, messages) = rtnetlink::new_multicast_connection(&groups)?;
        let (asker, handle, _) = rtnetlink::new_connection()?;
        tokio::spawn(watcher);
        tokio::spawn(asker);
        let changes = messages.map(|(message, _)| match message.payload {
            NetlinkPayload::InnerMessage(
                Message::NewNeighbour(entry) | Message::DelNeighbour(entry),
            ) => Change::NextHops { interface: entry.header.ifindex },
            NetlinkPayload::InnerMessage(
                Message::NewQueueDiscipline(entry)
                | Message::DelQueueDiscipline(entry)
                | Message::NewTrafficClass(entry)
                | Message::DelTrafficClass(entry)
                | Message::NewTrafficFilter(entry)
                | Message::DelTrafficFilter(entry),
            ) => Change::NextHops { interface: entry.header.index.cast_unsigned() },
            // An overrun too: anything may have changed.
            _ => Change::Network,
        });
        Ok((Self { handle, routes: Routes::for_this_user()? }, changes.boxed()))
    }

    /// `None` unless the path leads to a neighbour that the kernel has resolved. `port` is the local one.
    pub async fn next_hop(&self, path: Path, port: u16) -> Option<NextHop> {
        let route = self.routes.find(Some(path.local), port, path.remote);
        let Route { interface, neighbour, mtu: route_mtu, .. } =
            route.filter(|route| route.is_direct)?;
        let mut neighbours = self.handle.neighbours().get().execute();
        let mut destination_mac = None;
        while let Some(entry) = neighbours.try_next().await.ok()? {
            destination_mac = destination_mac.or(resolved_mac(&entry, interface, neighbour));
        }
        let link =
            self.handle.link().get().match_index(interface).execute().try_next().await.ok()??;
        let (mut source_mac, mut mtu) = (None, None);
        for attribute in link.attributes {
            match attribute {
                LinkAttribute::Address(mac) => source_mac = mac.try_into().ok(),
                LinkAttribute::Mtu(bytes) => mtu = Some(bytes.min(route_mtu) as usize),
                _ => {}
            }
        }
        Some(NextHop {
            interface,
            source_mac: source_mac?,
            destination_mac: destination_mac?,
            mtu: mtu?,
            is_plain: self.is_unshaped(interface).await && !self.routes_by_mark(path).await,
        })
    }

    async fn is_unshaped(&self, interface: u32) -> bool {
        let qdiscs = self.handle.qdisc().get().execute().try_all(async |qdisc| {
            let is_stock = |attribute: &TcAttribute| {
                matches!(attribute, TcAttribute::Kind(kind) if STOCK_QDISCS.contains(&kind.as_str()))
            };
            qdisc.header.index.cast_unsigned() != interface || qdisc.attributes.iter().any(is_stock)
        });
        qdiscs.await.unwrap_or(false)
    }

    /// The firewall sets marks, and no route query can tell which.
    async fn routes_by_mark(&self, path: Path) -> bool {
        let family = if path.local.is_ipv4() { IpVersion::V4 } else { IpVersion::V6 };
        let rules = self.handle.rule().get(family).execute().try_any(async |rule| {
            rule.attributes.iter().any(|attribute| matches!(attribute, RuleAttribute::FwMark(_)))
        });
        // A kernel without policy routing refuses the request.
        rules.await.unwrap_or(false)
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
