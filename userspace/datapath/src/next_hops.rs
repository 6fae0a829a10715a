//! Which peers AF_XDP can reach, as far as the kernel has been asked.

use crate::NextHop;
use foldhash::HashMap;
use minimalt_proto::{Path, Time};
use std::hash::BuildHasher;
use std::time::Duration;

/// AF_XDP sends refresh no neighbour entry, so now and then the kernel gets a packet that does.
const LIFETIME: Duration = Duration::from_secs(10);
const MAX_HELD: usize = 65_536;
/// Lookups that one worker may have outstanding.
const MAX_UNRESOLVED: usize = 64;
/// A lookup costs what about this many sends by AF_XDP save.
const BUSY_SENDS: usize = 64;
const BUSY_PERIOD: Duration = Duration::from_secs(1);
const TALLIES: usize = 256;

#[derive(Clone, Copy, Default)]
struct Tally {
    hash: u32,
    sends: usize,
    until: Time,
}

pub(crate) struct NextHops {
    /// With the time to ask again. Rules may route by port, so the key is the whole path.
    held: HashMap<Path, (Option<NextHop>, Time)>,
    /// Peers that share a place push each other out, so a crowd of quiet ones causes no lookups.
    tallies: Box<[Tally; TALLIES]>,
    unresolved: Vec<Path>,
    resolving: usize,
}

impl NextHops {
    pub fn new() -> Self {
        let tallies = Box::new([Tally::default(); TALLIES]);
        Self { held: HashMap::default(), tallies, unresolved: Vec::new(), resolving: 0 }
    }

    fn fresh(&self, now: Time, path: Path) -> Option<Option<NextHop>> {
        self.held.get(&path).filter(|(_, until)| now < *until).map(|(hop, _)| *hop)
    }

    /// Starts a lookup if the answer is not known.
    pub fn get(&mut self, now: Time, path: Path) -> Option<NextHop> {
        self.fresh(now, path).unwrap_or_else(|| {
            self.look_up(now, path);
            None
        })
    }

    /// Starts a lookup only for a path that carries many packets.
    pub fn get_if_busy(&mut self, now: Time, path: Path, packets: usize) -> Option<NextHop> {
        if let Some(hop) = self.fresh(now, path) {
            return hop;
        }
        let hash = self.held.hasher().hash_one(path);
        let (tally, hash) = (&mut self.tallies[hash as usize % TALLIES], (hash >> 32) as u32);
        if tally.hash != hash || now >= tally.until {
            *tally = Tally { hash, sends: 0, until: now + BUSY_PERIOD };
        }
        tally.sends += packets;
        if tally.sends >= BUSY_SENDS {
            tally.sends = 0;
            self.look_up(now, path);
        }
        None
    }

    fn look_up(&mut self, now: Time, path: Path) {
        if self.resolving >= MAX_UNRESOLVED {
            return;
        }
        if self.held.len() >= MAX_HELD {
            self.forget();
        }
        self.held.insert(path, (None, now + LIFETIME));
        self.unresolved.push(path);
        self.resolving += 1;
    }

    pub fn next_unresolved(&mut self) -> Option<Path> {
        self.unresolved.pop()
    }

    pub fn on_resolved(&mut self, now: Time, path: Path, hop: Option<NextHop>) {
        self.resolving -= 1;
        self.held.insert(path, (hop, now + LIFETIME));
    }

    pub fn forget(&mut self) {
        self.held.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::Ipv4Addr;

    #[test]
    fn only_a_busy_peer_costs_a_lookup() {
        let to = |peer| Path {
            local: [10, 0, 0, 1].into(),
            remote: (Ipv4Addr::from_bits(peer), 9).into(),
        };
        let (mut hops, mut now) = (NextHops::new(), Time::ZERO);
        for peer in (0..100_000).chain([7; 1000]) {
            now = now + Duration::from_millis(if peer == 7 { 50 } else { 0 });
            hops.get_if_busy(now, to(peer), 1);
        }
        assert_eq!(hops.next_unresolved(), None);

        (0..1000).for_each(|_| assert_eq!(hops.get_if_busy(now, to(7), 1), None));
        assert_eq!([hops.next_unresolved(), hops.next_unresolved()], [Some(to(7)), None]);
        let hop = Some(NextHop {
            interface: 2,
            source_mac: [2; 6],
            destination_mac: [4; 6],
            mtu: 1500,
            is_plain: true,
        });
        hops.on_resolved(now, to(7), hop);
        assert_eq!([now, now + LIFETIME].map(|now| hops.get_if_busy(now, to(7), 1)), [hop, None]);
    }
}
