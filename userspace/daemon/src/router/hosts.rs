//! An access router's hosts, and their entries in its maps.

use foldhash::HashMap;
use ipnet::Ipv6Net;
use minimalt_api::status;
use minimalt_proto::limits::ADDRESS_KEY_PERIOD;
use minimalt_proto::wire::prefix::{Prefix, SUFFIX_LEN, Suffix};
use minimalt_proto::{Identity, Path, RateLimiter, Time, Via};
use minimalt_rpc::Code;
use minimalt_runtime::engine::Link;
use minimalt_runtime::engine::site::wire::{MAX_BATCH, Message, Reason, Terms};
use minimalt_sodium::SigningKey;
use minimalt_xdp::router::Maps;
use minimalt_xdp::router::bindings::{CONTACT_PORT, MAX_HOSTS, PURPOSE_GRANT};
use std::collections::VecDeque;
use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};
use std::time::Duration;

/// Batches for one host. At this rate its serial numbers do not wrap within a key's life.
const BATCH_RATE: RateLimiter = RateLimiter::per_second(25_000, 1000);
/// A silent host keeps its ID until all of its addresses have expired.
const KEEP_SILENT: Duration = ADDRESS_KEY_PERIOD.saturating_mul(2);
/// A host that has been heard this recently keeps its address against another key.
const PRESENT_FOR: Duration = Duration::from_secs(3);
/// Longer than the kernel holds a packet for a neighbour that does not answer.
const HIDE_AFTER_LEAVING: Duration = Duration::from_secs(10);
/// How often a host may change its address, since each old one stays in the map for a while.
const MOVE_RATE: RateLimiter = RateLimiter::per_second(1, 4);

struct Host {
    id: u16,
    contact: Ipv6Addr,
    /// `None` until it has fetched from the inside.
    own: Option<SocketAddrV6>,
    link: Link,
    heard_at: Time,
    batches_repaid_at: Time,
    moves_repaid_at: Time,
}

pub(super) struct Hosts {
    pub maps: Maps,
    pub prefix: Prefix,
    key: SigningKey,
    takes_batches: bool,
    by_key: HashMap<Identity, Host>,
    /// The longest unused first.
    free_ids: VecDeque<u16>,
    /// By ID. They run on from one host to the next, so that no address is made twice.
    serials: Vec<u32>,
    left: VecDeque<(Time, SocketAddrV6)>,
    inside: Vec<Ipv6Net>,
}

impl Hosts {
    pub fn new(maps: Maps, prefix: Prefix, key: SigningKey, takes_batches: bool) -> Self {
        let (by_key, left, inside) = Default::default();
        let (free_ids, serials) = ((0..MAX_HOSTS as u16).collect(), vec![0; MAX_HOSTS as usize]);
        Self { maps, prefix, key, takes_batches, by_key, free_ids, serials, left, inside }
    }

    /// The same after every restart, and no one else can tell it from the host's key.
    fn contact(&self, host: &Identity) -> Ipv6Addr {
        let parts = [&self.key.seed().expose()[..], &self.prefix.encode(), &host.0];
        let digest = u128::from_be_bytes(minimalt_sodium::hash("minimalt contact address", &parts));
        Ipv6Addr::from_bits(self.prefix.network().to_bits() | digest >> self.prefix.length())
    }

    /// Returns the link for its new connection, and ends its last.
    pub fn admit(&mut self, now: Time, key: Identity) -> Result<Link, Reason> {
        if !self.by_key.contains_key(&key) {
            let host = Host {
                id: self.free_ids.pop_front().ok_or(Reason::Full)?,
                contact: self.contact(&key),
                own: None,
                link: Link::default(),
                heard_at: now,
                batches_repaid_at: Time::ZERO,
                moves_repaid_at: Time::ZERO,
            };
            self.by_key.insert(key, host);
        }
        let host = self.by_key.get_mut(&key).expect("it is there now");
        std::mem::take(&mut host.link).end(Code::Busy.because("its host has called again"));
        Ok(host.link.clone())
    }

    fn unregister(&mut self, now: Time, key: Identity) {
        let Some(host) = self.by_key.get_mut(&key) else { return };
        let Some(own) = host.own.take() else { return };
        if let Err(error) = self.maps.remove_host(host.id, own, host.contact) {
            tracing::warn!("cannot remove {key} from the access router's maps: {error}");
        }
        self.left.push_back((now + HIDE_AFTER_LEAVING, own));
    }

    fn register(&mut self, now: Time, key: Identity, own: SocketAddrV6) -> Result<(), Reason> {
        if !self.inside.iter().any(|subnet| subnet.contains(own.ip())) {
            return Err(Reason::NotInside);
        }
        match self.by_key.iter().find(|(_, other)| other.own == Some(own)) {
            Some((_, other)) if now - other.heard_at < PRESENT_FOR => {
                return Err(Reason::AddressTaken);
            }
            Some((other, _)) => self.unregister(now, *other),
            None => {}
        }
        let host = self.by_key.get_mut(&key).ok_or(Reason::Unknown)?;
        let (id, contact) = (host.id, host.contact);
        if !MOVE_RATE.take(&mut host.moves_repaid_at, now) {
            return Err(Reason::Moving);
        }
        self.unregister(now, key);
        self.maps.add_host(id, own, contact).map_err(|_| Reason::Full)?;
        self.by_key.entry(key).and_modify(|host| host.own = Some(own));
        tracing::info!(host = %key, address = %own, %contact, "giving one-time addresses");
        Ok(())
    }

    /// Registers the host at `from`, and sends it batches until `send` refuses one.
    pub fn fetch(
        &mut self,
        now: Time,
        key: Identity,
        from: Path,
        count: u16,
        send: impl Fn(Message) -> bool,
    ) -> Result<(), Reason> {
        let (SocketAddr::V6(own), Via::Udp) = (from.remote, from.via) else {
            return Err(Reason::NotInside);
        };
        if self.by_key.get(&key).is_none_or(|host| host.own != Some(own)) {
            self.register(now, key, own)?;
        }
        let (host, prefix) = (self.by_key.get_mut(&key).ok_or(Reason::Unknown)?, self.prefix);
        host.heard_at = now;
        let contact = Suffix::of(host.contact, CONTACT_PORT as u16);
        let terms = Terms {
            prefix,
            contact,
            host: host.id,
            binding_key: self.maps.binding_key(),
            takes_batches: self.takes_batches,
        };
        let (serial, mut missing) = (&mut self.serials[usize::from(host.id)], usize::from(count));
        while BATCH_RATE.take(&mut host.batches_repaid_at, now) {
            let batch = &mut [[0; SUFFIX_LEN]; MAX_BATCH][..missing.min(MAX_BATCH)];
            for suffix in batch.iter_mut() {
                *serial = serial.wrapping_add(1);
                *suffix = self.maps.seal(prefix, host.id, PURPOSE_GRANT, *serial).0;
            }
            missing -= batch.len();
            if !send(Message::Batch(terms, batch)) || missing == 0 {
                break;
            }
        }
        Ok(())
    }

    fn remove_where(&mut self, now: Time, goes: impl Fn(&Identity, &Host) -> bool) {
        let going = self.by_key.iter().filter(|(key, host)| goes(key, host)).map(|(key, _)| *key);
        for key in Vec::from_iter(going) {
            self.unregister(now, key);
            let host = self.by_key.remove(&key).expect("it was there");
            host.link.end(Code::Denied.because("it is silent, or no longer allowed"));
            self.free_ids.push_back(host.id);
        }
    }

    pub fn retain(&mut self, now: Time, is_allowed: impl Fn(&Identity) -> bool) {
        self.remove_where(now, |key, _| !is_allowed(key));
    }

    /// `inside` is the subnets of the inside interface, if they could be read.
    pub fn tick(&mut self, now: Time, inside: Option<Vec<Ipv6Net>>) {
        if let Some(inside) = inside {
            self.inside = inside;
        }
        self.remove_where(now, |_, host| now - host.heard_at > KEEP_SILENT);
        while let Some((_, own)) = self.left.pop_front_if(|(until, _)| now >= *until) {
            self.maps.forget(own);
        }
    }

    pub fn list(&self, label: impl Fn(&Identity) -> Option<String>) -> Vec<status::RoutedHost> {
        let now = minimalt_io::now();
        let mut hosts = Vec::from_iter(self.by_key.iter().filter_map(|(key, host)| {
            Some(status::RoutedHost {
                key: key.to_string(),
                label: label(key),
                id: host.id,
                address: host.own?.to_string(),
                contact: SocketAddr::from((host.contact, CONTACT_PORT as u16)).to_string(),
                silence_ms: (now - host.heard_at).as_millis() as u64,
            })
        }));
        hosts.sort_by_key(|host| host.id);
        hosts
    }
}
