//! The thread that asks the kernel for next hops, and forgets them when the network changes.

use super::next_hops::{Flow, LIFETIME, NextHop, NextHopCache};
use crate::nic::Link;
use minimalt_io::netlink::{Change, request};
use minimalt_io::{NetworkWatcher, Route, Routes, now};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourState};
use netlink_packet_route::rule::{RuleAttribute, RuleMessage};
use netlink_packet_route::tc::TcAttribute;
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};
use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Arc, Weak};

const MAX_ENTRIES: usize = 65_536;
const MAX_WAITING_LOOKUPS: usize = 256;
/// None of these shapes or filters what is sent.
const STOCK_QDISCS: [&str; 6] = ["noqueue", "pfifo_fast", "fq_codel", "fq", "mq", "ingress"];

pub(crate) struct Resolver {
    cache: Weak<NextHopCache>,
    lookups: Receiver<Flow>,
    poll: Poll,
    watcher: NetworkWatcher,
    netlink: Socket,
    routes: Routes,
}

impl Resolver {
    pub fn new() -> io::Result<(Self, Arc<NextHopCache>)> {
        let groups = [&NetworkWatcher::NETWORK[..], &[libc::RTNLGRP_NEIGH, libc::RTNLGRP_TC]];
        let (poll, watcher) = (Poll::new()?, NetworkWatcher::with_groups(&groups.concat())?);
        poll.registry().register(
            &mut SourceFd(&watcher.as_raw_fd()),
            Token(0),
            Interest::READABLE,
        )?;
        let (sender, lookups) = sync_channel(MAX_WAITING_LOOKUPS);
        let resolver = Waker::new(poll.registry(), Token(1))?;
        let cache =
            Arc::new(NextHopCache { entries: Default::default(), lookups: sender, resolver });
        let (netlink, routes) = (Socket::new(NETLINK_ROUTE)?, Routes::for_this_user()?);
        Ok((Self { cache: Arc::downgrade(&cache), lookups, poll, watcher, netlink, routes }, cache))
    }

    /// Runs until the cache has been dropped.
    pub fn run(mut self) {
        let mut events = Events::with_capacity(2);
        while let Some(cache) = self.cache.upgrade() {
            self.forget_changed(&cache);
            if let Ok(flow) = self.lookups.try_recv() {
                let hop = self.look_up(flow);
                cache.entries.pin().insert(flow, (hop, now() + LIFETIME));
            } else {
                // It fails only when a signal interrupts it.
                let _ = self.poll.poll(&mut events, Some(LIFETIME));
            }
        }
    }

    fn forget_changed(&self, cache: &NextHopCache) {
        let (changes, entries) = (BTreeSet::from_iter(self.watcher.changes()), cache.entries.pin());
        if changes.contains(&Change::Network) || entries.len() >= MAX_ENTRIES {
            entries.clear();
        } else if !changes.is_empty() {
            cache
                .entries
                .pin()
                .retain(|flow, _| !changes.contains(&Change::OnInterface(flow.device)));
        }
    }

    /// `None` unless the path leads to a neighbour that the kernel has resolved.
    fn look_up(&self, Flow { path, source_port, .. }: Flow) -> Option<NextHop> {
        let route = self.routes.find(Some(path.local), source_port, path.remote);
        let Route { interface, neighbour, mtu, .. } = route.filter(|route| route.is_direct)?;
        let (destination_mac, link) =
            (self.neighbour_mac(interface, neighbour)?, Link::get(interface).ok()?);
        Some(NextHop {
            interface,
            source_mac: link.mac?,
            destination_mac,
            mtu: link.mtu.min(mtu) as usize,
            is_plain: !self.is_shaped(interface) && !self.routes_by_mark(path.local),
        })
    }

    fn dump(&self, query: Message) -> Option<impl Iterator<Item = Message>> {
        request(&self.netlink, query, NLM_F_DUMP).ok().map(Vec::into_iter)
    }

    fn neighbour_mac(&self, interface: u32, neighbour: IpAddr) -> Option<[u8; 6]> {
        let destination = NeighbourAttribute::Destination(match neighbour {
            IpAddr::V4(v4) => NeighbourAddress::Inet(v4),
            IpAddr::V6(v6) => NeighbourAddress::Inet6(v6),
        });
        let entry = self.dump(Message::GetNeighbour(Default::default()))?.find_map(|answer| {
            let Message::NewNeighbour(entry) = answer else { return None };
            (entry.header.ifindex == interface && entry.attributes.contains(&destination))
                .then_some(entry)
        })?;
        if matches!(entry.header.state, NeighbourState::Incomplete | NeighbourState::Failed) {
            return None;
        }
        entry.attributes.into_iter().find_map(|attribute| match attribute {
            NeighbourAttribute::LinkLayerAddress(mac) => mac.try_into().ok(),
            _ => None,
        })
    }

    fn is_shaped(&self, interface: u32) -> bool {
        let is_stock = |attribute: &TcAttribute| matches!(attribute, TcAttribute::Kind(kind) if STOCK_QDISCS.contains(&kind.as_str()));
        let shapes = |answer| {
            matches!(answer, Message::NewQueueDiscipline(qdisc)
                if qdisc.header.index.cast_unsigned() == interface && !qdisc.attributes.iter().any(is_stock))
        };
        self.dump(Message::GetQueueDiscipline(Default::default()))
            .is_none_or(|mut all| all.any(shapes))
    }

    /// The firewall sets marks, so no route query can tell which a packet would get.
    fn routes_by_mark(&self, local: IpAddr) -> bool {
        let mut query = RuleMessage::default();
        query.header.family =
            if local.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        let is_mark = |attribute: &RuleAttribute| matches!(attribute, RuleAttribute::FwMark(_));
        // A kernel without policy routing refuses the request.
        let mut rules = self.dump(Message::GetRule(query)).into_iter().flatten();
        rules.any(|answer| matches!(answer, Message::NewRule(rule) if rule.attributes.iter().any(is_mark)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use minimalt_lab::{CLIENT, INTERFACE, Lab, Offloads, PORT, SERVER};
    use minimalt_proto::{Path, Time};

    #[test]
    fn each_change_of_the_way_to_a_peer_empties_the_cache_and_shows_in_the_next_answer() {
        let lab = Lab::direct(Offloads::Wire, 1).unwrap();
        let (resolver, cache) = lab.client.enter(Resolver::new).unwrap();
        let device = lab.client.link_address(INTERFACE).unwrap().ifindex() as u32;
        let path = Path::udp(CLIENT.into(), (SERVER, PORT).into());
        let flow = Flow { path, source_port: PORT, device };
        let neighbour = format!("ip neigh replace {SERVER} dev {INTERFACE} lladdr 2:0:0:0:0");
        // The last byte of the MAC address, and whether the way is plain.
        for (change, expected) in [
            (format!("{neighbour}:1"), Some((1, true))),
            (format!("tc qdisc add dev {INTERFACE} root pfifo limit 9"), Some((1, false))),
            (format!("tc qdisc del dev {INTERFACE} root; {neighbour}:2"), Some((2, true))),
            ("ip rule add fwmark 1 lookup 9".into(), Some((2, false))),
            (format!("ip neigh del {SERVER} dev {INTERFACE}"), None),
        ] {
            cache.entries.pin().insert(flow, (None, Time::NEVER));
            lab.client.run(&change).unwrap();
            resolver.forget_changed(&cache);
            assert!(cache.entries.is_empty(), "{change}");
            let hop = lab.client.enter(|| Resolver::new().unwrap().0.look_up(flow));
            assert_eq!(hop.map(|hop| (hop.destination_mac[5], hop.is_plain)), expected, "{change}");
        }
    }
}
