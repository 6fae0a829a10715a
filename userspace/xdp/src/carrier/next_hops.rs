//! The next hops that AF_XDP sends to. Workers read one shared cache, which the resolver fills.

use foldhash::fast::RandomState;
use minimalt_io::Batch;
use minimalt_proto::{Path, Time};
use mio::Waker;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

/// AF_XDP refreshes no neighbour entry. When a cache entry expires, the packets that go by UDP until
/// the next answer do that.
pub(super) const LIFETIME: Duration = Duration::from_secs(10);
/// A lookup costs about as much as this many sends by AF_XDP save.
const BUSY_PACKETS: usize = 64;
const BUSY_PERIOD: Duration = Duration::from_secs(1);
const RATE_COUNTERS: usize = 256;

/// How the kernel would send along a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct NextHop {
    pub interface: u32,
    pub source_mac: [u8; 6],
    pub destination_mac: [u8; 6],
    pub mtu: usize,
    /// No qdisc shapes the link and no rule routes by firewall mark, so a packet that bypasses the
    /// kernel goes the same way at the same pace.
    pub is_plain: bool,
}

/// Rules may route by port, so this is everything that they can match.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Flow {
    pub path: Path,
    pub source_port: u16,
    pub device: u32,
}

pub(crate) struct NextHopCache {
    /// Each with its expiry. It is `None` while the lookup runs too.
    pub(super) entries: papaya::HashMap<Flow, (Option<NextHop>, Time), RandomState>,
    pub(super) lookups: SyncSender<Flow>,
    pub(super) resolver: Waker,
}

#[derive(Clone, Copy, Default)]
struct RateCounter {
    tag: u32,
    packets: usize,
    until: Time,
}

/// One carrier's use of the cache.
pub(crate) struct NextHops {
    cache: Arc<NextHopCache>,
    /// Even for a quiet peer, and despite a qdisc or a firewall mark.
    is_forced: bool,
    hasher: RandomState,
    /// Direct-mapped, so many quiet peers evict each other and cause no lookups.
    rates: Box<[RateCounter; RATE_COUNTERS]>,
}

impl NextHops {
    pub fn new(cache: Arc<NextHopCache>, is_forced: bool) -> Self {
        let rates = Box::new([RateCounter::default(); RATE_COUNTERS]);
        Self { cache, is_forced, hasher: RandomState::default(), rates }
    }

    /// `None` if the batch must go by UDP. It may start a lookup, for later batches.
    pub(super) fn get(&mut self, now: Time, device: u32, batch: &Batch) -> Option<NextHop> {
        let flow = Flow { path: batch.path, source_port: batch.source_port, device };
        if let Some((hop, _)) = self.cache.entries.pin().get(&flow).filter(|entry| now < entry.1) {
            return hop.filter(|hop| hop.is_plain || self.is_forced);
        }
        if (self.is_forced || self.is_busy(now, flow, batch.packets().len()))
            && self.cache.lookups.try_send(flow).is_ok()
        {
            // The resolver may have answered already.
            let pending = (None, now + LIFETIME);
            let unless_answered = |old: &(_, Time)| if now < old.1 { *old } else { pending };
            self.cache.entries.pin().update_or_insert(flow, unless_answered, pending);
            let _ = self.cache.resolver.wake();
        }
        None
    }

    fn is_busy(&mut self, now: Time, flow: Flow, packets: usize) -> bool {
        let hash = self.hasher.hash_one(flow);
        let (rate, tag) = (&mut self.rates[hash as usize % RATE_COUNTERS], (hash >> 32) as u32);
        if rate.tag != tag || now >= rate.until || rate.packets >= BUSY_PACKETS {
            *rate = RateCounter { tag, packets: 0, until: now + BUSY_PERIOD };
        }
        rate.packets += packets;
        rate.packets >= BUSY_PACKETS
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::Ipv4Addr;

    #[test]
    fn only_a_busy_peer_costs_a_lookup() {
        let (poll, (lookups, asked)) =
            (mio::Poll::new().unwrap(), std::sync::mpsc::sync_channel(9));
        let resolver = Waker::new(poll.registry(), mio::Token(0)).unwrap();
        let cache = Arc::new(NextHopCache { entries: Default::default(), lookups, resolver });
        let (mut hops, mut now) = (NextHops::new(cache.clone(), false), Time::ZERO);
        let mut get = |now, peer| {
            let remote = (Ipv4Addr::from_bits(peer), 9).into();
            let path = Path::udp([10, 0, 0, 1].into(), remote);
            hops.get(
                now,
                2,
                &Batch {
                    ecn: minimalt_proto::Ecn::NotEct,
                    path,
                    source_port: 9,
                    ingress: None,
                    segment_len: 1,
                    bytes: &[0],
                    udp_is_busy: &|| false,
                },
            )
        };
        for peer in (0..100_000).chain([7; 1000]) {
            now = now + Duration::from_millis(if peer == 7 { 50 } else { 0 });
            get(now, peer);
        }
        assert_eq!(asked.try_iter().count(), 0);

        (0..1000).for_each(|_| assert_eq!(get(now, 7), None));
        let [flow] = asked.try_iter().collect::<Vec<_>>()[..] else { panic!() };
        for is_plain in [true, false] {
            let (source_mac, destination_mac) = ([2; 6], [4; 6]);
            let hop = NextHop { interface: 2, source_mac, destination_mac, mtu: 1500, is_plain };
            cache.entries.pin().insert(flow, (Some(hop), now + LIFETIME));
            assert_eq!([get(now, 7), get(now + LIFETIME, 7)], [is_plain.then_some(hop), None]);
        }
    }
}
