//! Puts the hosts behind access routers, and takes packets through those.

use crate::{Packet, Router, SERVER_V6, Sim, client_address};
use minimalt_proto::Placement;
use minimalt_proto::wire::prefix::{Prefix, SUFFIX_LEN, Suffix, TRAILER_PORT};
use std::net::IpAddr;

impl Sim {
    /// Moves the client to IPv6, and gives a router to each host whose configuration has one.
    pub fn build_sites(&mut self, prefix_length: u8) {
        let client = client_address(0, true);
        self.client.move_to(client, self.now);
        for (host, contact) in [(&mut self.client, client), (&mut self.server, SERVER_V6)] {
            if host.config.placement == Placement::BehindRouter {
                host.set_router(Router::new(contact, prefix_length, self.rng.fork()));
            }
        }
    }

    /// `None` if the sender's router drops it.
    pub(crate) fn leave_site(&self, mut packet: Packet, from_server: bool) -> Option<Packet> {
        if packet.by_tcp || packet.to.is_ipv4() {
            return Some(packet);
        }
        if packet.to.port() == TRAILER_PORT {
            let suffix = packet.bytes.split_off(packet.bytes.len() - SUFFIX_LEN);
            let IpAddr::V6(site) = packet.to.ip() else { unreachable!("it is not IPv4") };
            let prefix =
                Prefix::new((site.to_bits() >> 80 << 80).into(), 48).expect("it is a site");
            packet.to = prefix.join(Suffix(suffix.try_into().expect("it has that length")));
        }
        let (sender, receiver, name) = match from_server {
            true => (&self.server, &self.client, self.client.address),
            false => (&self.client, &self.server, SERVER_V6),
        };
        let source = sender.with_router(|router| {
            router.tick(self.now);
            (!router.is_down).then(|| router.source(&packet))
        });
        let outside = Some([source.unwrap_or(Some(packet.from))?, packet.to]);
        let is_for_site = receiver.with_router(|router| router.prefix.contains(packet.to.ip()));
        Some(Packet {
            to: if is_for_site == Some(true) { name } else { packet.to },
            outside,
            ..packet
        })
    }

    /// The packet as its receiver sees it, unless the receiver's router drops it.
    pub(crate) fn enter_site(&self, packet: &Packet) -> Option<Packet> {
        let Some([from, to]) = packet.outside else { return Some(packet.clone()) };
        let receiver = if packet.is_to_server() { &self.server } else { &self.client };
        let admits = receiver.with_router(|router| {
            router.tick(self.now);
            router.admits(packet, to)
        });
        (admits != Some(false)).then(|| Packet { from, ..packet.clone() })
    }
}
