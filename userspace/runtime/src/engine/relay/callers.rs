//! Which packets a lent port passes. It sends only to addresses that have sent to it, and only while
//! they go on sending.

use hashlink::LruCache;
use minimalt_proto::limits::MAX_PACKET;
use minimalt_proto::wire::header::{Header, Kind, KnockKey};
use minimalt_proto::wire::token::Token;
use minimalt_proto::{Identity, Path, RateLimiter, Time};
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

/// Of each kind: those that the host has answered, and the rest.
const MAX_CALLERS: usize = 4096;
const FORGET_AFTER: Duration = Duration::from_secs(300);
/// What each packet from an address lets the host send to it. One acknowledgment may cover a whole batch.
const CREDIT_PER_PACKET: usize = 128 * 1024;
const MAX_CREDIT: usize = 16 << 20;
/// From addresses that the host has not answered: first packets with its knock, and other packets,
/// which may be from a caller whose NAT has moved it.
const FIRST_PACKETS: RateLimiter = RateLimiter::per_second(5000, 5000);
const STRAYS: RateLimiter = RateLimiter::per_second(500, 500);

/// An address, and whether it is a TCP connection's.
type Key = (SocketAddr, bool);

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Caller {
    local: IpAddr,
    heard_at: Time,
    credit: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Callers {
    knock: KnockKey,
    #[serde(with = "minimalt_proto::snapshot::lru")]
    answered: LruCache<Key, Caller>,
    #[serde(with = "minimalt_proto::snapshot::lru")]
    strangers: LruCache<Key, Caller>,
    first_repaid_at: Time,
    strays_repaid_at: Time,
    inward_repaid_at: Time,
    outward_repaid_at: Time,
}

impl Callers {
    pub fn new(host: &Identity) -> Self {
        Self {
            knock: KnockKey::of(host),
            answered: LruCache::new(MAX_CALLERS),
            strangers: LruCache::new(MAX_CALLERS),
            first_repaid_at: Time::ZERO,
            strays_repaid_at: Time::ZERO,
            inward_repaid_at: Time::ZERO,
            outward_repaid_at: Time::ZERO,
        }
    }

    /// Whether a caller's packet goes on to the host.
    pub fn admit(
        &mut self,
        now: Time,
        rate: RateLimiter,
        from: Path,
        by_tcp: bool,
        packet: &[u8],
    ) -> bool {
        let (key, kind) = ((from.remote, by_tcp), Header::parse(packet).map(|header| header.kind));
        let is_answered = self.answered.contains_key(&key);
        let is_allowed = match kind {
            _ if packet.len() > MAX_PACKET => false,
            Some(Kind::First) => {
                self.knock.admits(packet)
                    && (is_answered || FIRST_PACKETS.take(&mut self.first_repaid_at, now))
            }
            _ if kind == Some(Kind::ToServer) || Token::of(packet).is_some() => {
                is_answered || STRAYS.take(&mut self.strays_repaid_at, now)
            }
            _ => false,
        };
        if !is_allowed || !rate.take(&mut self.inward_repaid_at, now) {
            return false;
        }
        let table = if is_answered { &mut self.answered } else { &mut self.strangers };
        let credit =
            (table.peek(&key).map_or(0, |it| it.credit) + CREDIT_PER_PACKET).min(MAX_CREDIT);
        table.insert(key, Caller { local: from.local, heard_at: now, credit });
        true
    }

    /// The local address to send the host's packet from, if it may be sent.
    pub fn release(
        &mut self,
        now: Time,
        rate: RateLimiter,
        key: Key,
        packet: &[u8],
    ) -> Option<IpAddr> {
        // A puzzle goes to any sender with the knock, and so says nothing of this one.
        let is_puzzle = Header::parse(packet).is_some_and(|header| header.kind == Kind::Puzzle);
        if !is_puzzle && let Some(caller) = self.strangers.remove(&key) {
            self.answered.insert(key, caller);
        }
        let caller = self.answered.peek_mut(&key).or(self.strangers.peek_mut(&key))?;
        caller.credit = caller.credit.checked_sub(packet.len().max(1))?;
        let is_allowed =
            now - caller.heard_at < FORGET_AFTER && rate.take(&mut self.outward_repaid_at, now);
        is_allowed.then_some(caller.local)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use minimalt_proto::wire::header::TunnelId;

    const RATE: RateLimiter = RateLimiter::per_second(1_000_000, 1_000_000);
    const NOW: Time = Time::from_nanos(1 << 40);

    fn packet(kind: Kind) -> Vec<u8> {
        let mut packet = vec![0; 1200];
        Header { kind, id: TunnelId::from_bits(7), nonce: 0 }.write(&mut packet);
        packet
    }

    fn from(host: u32) -> Path {
        Path::udp([192, 0, 2, 1].into(), (std::net::Ipv4Addr::from(10 << 24 | host), 9).into())
    }

    #[test]
    fn host_reaches_only_an_address_that_has_sent_and_only_within_its_credit() {
        let (mut callers, answer) = (Callers::new(&Identity([1; 32])), packet(Kind::ToClient));
        assert!(callers.admit(NOW, RATE, from(1), false, &packet(Kind::ToServer)));
        let mut sent = |now, key| {
            (0..1000).filter(|_| callers.release(now, RATE, key, &answer).is_some()).count()
        };
        assert_eq!(
            [(from(2).remote, false), (from(1).remote, true)].map(|key| sent(NOW, key)),
            [0, 0]
        );
        assert_eq!(sent(NOW, (from(1).remote, false)), CREDIT_PER_PACKET / 1200);
        assert!(callers.admit(NOW, RATE, from(1), false, &packet(Kind::ToServer)));
        assert_eq!(
            callers.release(NOW + FORGET_AFTER, RATE, (from(1).remote, false), &answer),
            None
        );
    }

    #[test]
    fn flood_of_strangers_is_cut_short_and_displaces_no_caller() {
        let (mut callers, stray) = (Callers::new(&Identity([1; 32])), packet(Kind::ToServer));
        let answer = |callers: &mut Callers| {
            callers.release(NOW, RATE, (from(0).remote, false), &packet(Kind::ToClient))
        };
        assert!(callers.admit(NOW, RATE, from(0), false, &stray) && answer(&mut callers).is_some());
        assert!(!callers.admit(NOW, RATE, from(1), false, &packet(Kind::First)), "it has no knock");
        let at = |index: u32| NOW + Duration::from_micros(200) * index;
        let passed =
            (1..100_000).filter(|host| callers.admit(at(*host), RATE, from(*host), false, &stray));
        assert!((MAX_CALLERS..11_000).contains(&passed.count()));
        assert!(callers.strangers.len() == MAX_CALLERS && callers.answered.len() == 1);
    }
}
