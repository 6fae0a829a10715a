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
