//! The addresses that this host has fetched and not yet given out. All workers share them.

use super::wire::{MAX_FETCH, Message, Terms};
use crate::engine::Link;
use minimalt_directory::HostAddress;
use minimalt_proto::limits::MAX_GRANTED_ADDRESSES;
use minimalt_proto::wire::prefix::{SUFFIX_LEN, Suffix};
use minimalt_proto::{Addresses, Path, Time};
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

const IDLE_TARGET: usize = 8192;
const BUSY_TARGET: usize = 65_536;
const BUSY_FOR: Duration = Duration::from_secs(10);
/// Kept for new tunnels and for peers that are nearly out.
const RESERVE: usize = 1024;
/// Answers are not counted on, so this alone bounds how many fetches overlap.
const MIN_FETCH_GAP: Duration = Duration::from_millis(2);
/// With the minute for which a peer may hold it, well within the time that the router honours it.
const MAX_AGE: Duration = Duration::from_secs(180);
const REPLACE_AFTER: Duration = Duration::from_secs(120);

pub struct Site {
    pub router: HostAddress,
    stock: Mutex<Stock>,
}

#[derive(Default)]
struct Stock {
    link: Link,
    router_addresses: Vec<SocketAddr>,
    /// With the address that the router knows this host by.
    terms: Option<(Terms, IpAddr)>,
    /// The oldest first, each with when it came.
    addresses: VecDeque<(Time, Suffix)>,
    fetch_after: Time,
    busy_until: Time,
}

impl Stock {
    fn expire(&mut self, now: Time) {
        while self.addresses.pop_front_if(|(at, _)| now - *at > MAX_AGE).is_some() {}
    }

    fn target(&self, now: Time) -> usize {
        if now < self.busy_until { BUSY_TARGET } else { IDLE_TARGET }
    }

    fn fetch(&mut self, now: Time, count: usize) {
        let (function, payload) =
            Message::Fetch { count: count.min(MAX_FETCH.into()) as u16 }.encode();
        self.link.send(function, payload);
        self.fetch_after = now + MIN_FETCH_GAP;
    }
}

impl Site {
    pub fn new(router: HostAddress) -> Self {
        Self { router, stock: Mutex::default() }
    }

    pub fn is_routed(&self, path: Path) -> bool {
        // The tunnel that brings addresses cannot wait for them.
        path.leaves_subnet() && !self.stock.lock().router_addresses.contains(&path.remote)
    }

    /// The one of this host's addresses that the router translates.
    pub fn own_address(&self) -> Option<IpAddr> {
        self.stock.lock().terms.map(|(_, own)| own)
    }

    pub fn takes_batches(&self) -> bool {
        self.stock.lock().terms.is_some_and(|(terms, _)| terms.takes_batches)
    }

    pub fn count(&self) -> usize {
        self.stock.lock().addresses.len()
    }

    pub fn has_spare(&self) -> bool {
        self.count() > RESERVE
    }

    pub fn take(&self, now: Time, count: usize) -> Option<Addresses> {
        let stock = &mut *self.stock.lock();
        let (Terms { prefix, binding_key, .. }, _) = stock.terms?;
        stock.expire(now);
        let count = count.min(MAX_GRANTED_ADDRESSES).min(stock.addresses.len());
        let suffixes = stock.addresses.drain(..count).map(|(_, suffix)| suffix).collect();
        let missing = stock.target(now).saturating_sub(stock.addresses.len());
        if missing >= IDLE_TARGET / 4 && now >= stock.fetch_after {
            stock.busy_until = now + BUSY_FOR;
            stock.fetch(now, missing);
        }
        Some(Addresses { prefix, binding_key, suffixes })
    }

    pub(crate) fn set_link(&self, link: Link, router_addresses: &[SocketAddr]) {
        let stock = &mut *self.stock.lock();
        (stock.link, stock.router_addresses) = (link, router_addresses.into());
    }

    /// Asks for what is missing or growing old. Even for none, that keeps this host registered.
    pub(crate) fn top_up(&self, now: Time) {
        let stock = &mut *self.stock.lock();
        stock.expire(now);
        let old = stock.addresses.partition_point(|(at, _)| now - *at > REPLACE_AFTER);
        let missing = stock.target(now).saturating_sub(stock.addresses.len() - old);
        stock.fetch(now, missing);
    }

    /// Returns the terms and own address that it had before.
    pub(crate) fn add(
        &self,
        now: Time,
        (terms, own): (Terms, IpAddr),
        batch: &[[u8; SUFFIX_LEN]],
    ) -> Option<(Terms, IpAddr)> {
        let stock = &mut *self.stock.lock();
        let before = stock.terms.replace((terms, own));
        if before.is_some_and(|(old, _)| old != terms) {
            stock.addresses.clear();
        }
        stock.addresses.extend(batch.iter().map(|suffix| (now, Suffix(*suffix))));
        let surplus = stock.addresses.len().saturating_sub(2 * BUSY_TARGET);
        stock.addresses.drain(..surplus);
        before
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use minimalt_proto::Identity;
    use minimalt_proto::wire::prefix::Prefix;
    use minimalt_sodium::{Secret, SigningKey};

    fn site() -> Site {
        let key = Identity::of(&SigningKey::from_seed(Secret::random()));
        Site::new(format!("{key}@[fd01::1]:7400").parse().unwrap())
    }

    fn fill(site: &Site, now: Time, key: u8, count: usize) {
        let prefix = Prefix::new("2001:db8::".parse().unwrap(), 64).unwrap();
        let terms = Terms {
            prefix,
            contact: Suffix::default(),
            host: 0,
            binding_key: [key; 16],
            takes_batches: true,
        };
        site.add(now, (terms, "fd01::2".parse().unwrap()), &vec![[key; SUFFIX_LEN]; count]);
    }

    fn asked(site: &Site) -> usize {
        let waiting = site.stock.lock().link.take_waiting();
        let count = |(function, payload): &(u16, Vec<u8>)| match Message::parse(*function, payload)
        {
            Ok(Message::Fetch { count }) => usize::from(count),
            _ => panic!("a host only fetches"),
        };
        waiting.iter().map(count).sum()
    }

    #[test]
    fn idle_stock_is_replaced_before_it_expires() {
        let site = site();
        for second in 0..1000 {
            let now = Time::ZERO + Duration::from_secs(second);
            site.top_up(now);
            assert!(second < 2 || site.count() >= IDLE_TARGET, "after {second} s");
            fill(&site, now, 1, asked(&site));
        }
        let after_suspend = Time::ZERO + Duration::from_secs(2000);
        assert!(site.take(after_suspend, 4).unwrap().suffixes.is_empty());
    }

    #[test]
    fn stock_is_bounded_and_goes_with_the_routers_keys() {
        let site = site();
        fill(&site, Time::ZERO, 1, 5 * BUSY_TARGET);
        assert_eq!(site.count(), 2 * BUSY_TARGET);
        fill(&site, Time::ZERO, 2, 1);
        assert_eq!(site.take(Time::ZERO, 4).unwrap().suffixes[..], [Suffix([2; SUFFIX_LEN])]);
        assert!(asked(&site) > 0);
    }
}
