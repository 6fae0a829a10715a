//! A host's access router, with a table in place of the cipher. It passes what `bpf/router` does.

use crate::Packet;
use minimalt_proto::limits::ADDRESS_KEY_PERIOD;
use minimalt_proto::wire::header::{Header, Kind, TunnelId};
use minimalt_proto::wire::prefix::{Prefix, Suffix};
use minimalt_proto::{Addresses, Time};
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Tunnel(TunnelId),
    Grant,
}

pub struct Router {
    pub prefix: Prefix,
    /// Its program is not running, so nothing passes.
    pub is_down: bool,
    /// Its host can fetch no addresses.
    pub is_dry: bool,
    contact: SocketAddr,
    binding_key: [u8; 16],
    /// Under the newest key, and under the one before.
    made: [HashMap<SocketAddr, Purpose>; 2],
    by_id: HashMap<TunnelId, SocketAddr>,
    rotate_at: Time,
    rng: fastrand::Rng,
}

impl Router {
    /// Its prefix is the one around `contact`.
    pub(crate) fn new(contact: SocketAddr, length: u8, mut rng: fastrand::Rng) -> Self {
        let IpAddr::V6(ip) = contact.ip() else { panic!("a site has IPv6") };
        let network = ip.to_bits() >> (128 - length) << (128 - length);
        Self {
            prefix: Prefix::new(network.into(), length).expect("it is unique local"),
            is_down: false,
            is_dry: false,
            contact,
            binding_key: rng.u128(..).to_le_bytes(),
            made: Default::default(),
            by_id: HashMap::new(),
            rotate_at: Time::ZERO + ADDRESS_KEY_PERIOD,
            rng,
        }
    }

    pub(crate) fn restart(&mut self) {
        *self = Self {
            rotate_at: self.rotate_at,
            ..Self::new(self.contact, self.prefix.length(), self.rng.fork())
        };
    }

    pub(crate) fn tick(&mut self, now: Time) {
        while now >= self.rotate_at {
            self.made = [HashMap::new(), std::mem::take(&mut self.made[0])];
            self.by_id.clear();
            self.rotate_at = self.rotate_at + ADDRESS_KEY_PERIOD;
        }
    }

    fn make(&mut self, purpose: Option<Purpose>) -> Suffix {
        let suffix = Suffix::of(self.rng.u128(..).into(), self.rng.u16(0x8000..));
        self.made[0].extend(purpose.map(|purpose| (self.prefix.join(suffix), purpose)));
        suffix
    }

    pub(crate) fn take_addresses(&mut self, count: usize) -> Addresses {
        let count = if self.is_dry { 0 } else { count };
        let suffixes = (0..count).map(|_| self.make(Some(Purpose::Grant))).collect();
        Addresses { prefix: self.prefix, binding_key: self.binding_key, suffixes }
    }

    /// The source that a packet of its host's leaves with.
    pub(crate) fn source(&mut self, packet: &Packet) -> SocketAddr {
        let prefix = self.prefix;
        match Header::parse(&packet.bytes) {
            None => prefix.join(self.make(None)),
            Some(Header { kind: Kind::First | Kind::ToServer, id, .. }) => {
                let known = self.by_id.get(&id).copied();
                let source =
                    known.unwrap_or_else(|| prefix.join(self.make(Some(Purpose::Tunnel(id)))));
                *self.by_id.entry(id).or_insert(source)
            }
            Some(_) => self.contact,
        }
    }

    pub(crate) fn admits(&self, packet: &Packet, to: SocketAddr) -> bool {
        let SocketAddr::V6(v6) = to else { return true };
        let wanted = match (packet.token(), Header::parse(&packet.bytes)) {
            (Some(token), _) => {
                let unbound = Suffix::of(*v6.ip(), v6.port()).bound_to(&token, &self.binding_key);
                Some((self.prefix.join(unbound), Purpose::Grant))
            }
            (None, Some(Header { kind: Kind::First | Kind::ToServer, .. })) => {
                return !self.is_down && to == self.contact;
            }
            (None, None) => None,
            (None, Some(header)) => Some((to, Purpose::Tunnel(header.id))),
        };
        let was_made =
            |(address, purpose)| self.made.iter().any(|it| it.get(&address) == Some(&purpose));
        !self.is_down && wanted.is_some_and(was_made)
    }
}
