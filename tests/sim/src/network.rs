//! What happens to packets between the hosts.

use crate::{DEAD, RELAY, Routes, SERVER, SERVER_V6, VICTIM};
use minimalt_proto::wire::header::Header;
use minimalt_proto::wire::token::Token;
use minimalt_proto::{Ecn, Time};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Packet {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub bytes: Vec<u8>,
    pub ecn: Ecn,
    pub by_tcp: bool,
    pub sent: Time,
    /// Its source and destination between the sites. `from` and `to` then only name the hosts.
    pub outside: Option<[SocketAddr; 2]>,
}

impl Packet {
    pub fn header(&self) -> Header {
        Header::parse(&self.bytes).expect("hosts send only well-formed packets")
    }

    pub fn token(&self) -> Option<Token> {
        Token::of(&self.bytes)
    }

    pub fn is_to_server(&self) -> bool {
        [SERVER, SERVER_V6, RELAY].contains(&self.to)
            || DEAD.iter().any(|dead| dead.ip() == self.to.ip())
    }
}

/// What a broken path does to a packet with an ECN mark.
#[derive(Debug, Clone, Copy)]
pub enum EcnFault {
    Drops,
    Rewrites(Ecn),
}

/// Chances are from 0 to 1, for each packet.
#[derive(Debug, Clone, Copy)]
pub struct Conditions {
    pub delay: Duration,
    /// A random extra delay, which reorders.
    pub jitter: Duration,
    pub loss: f32,
    pub duplication: f32,
    pub corruption: f32,
    /// Held back for up to half a minute.
    pub long_delay: f32,
    /// A copy with a forged source reaches the server first.
    pub spoofing: f32,
    pub max_packet: usize,
    pub to_server_blocked: bool,
    pub to_client_blocked: bool,
    /// Bits a second each way.
    pub rate: Option<u64>,
    /// The longest wait for that link. `None` is one round trip.
    pub queue: Option<Duration>,
    /// The chance that a packet is late, and by how much.
    pub late: (f32, Duration),
    /// A packet that would wait longer for the link is marked as congested, if it can be.
    pub marks_after: Option<Duration>,
    pub ecn_fault: Option<EcnFault>,
}

impl Default for Conditions {
    fn default() -> Self {
        Self {
            delay: Duration::from_millis(10),
            jitter: Duration::ZERO,
            loss: 0.0,
            duplication: 0.0,
            corruption: 0.0,
            long_delay: 0.0,
            spoofing: 0.0,
            max_packet: 1472,
            to_server_blocked: false,
            to_client_blocked: false,
            rate: None,
            queue: None,
            late: (0.0, Duration::ZERO),
            marks_after: None,
            ecn_fault: None,
        }
    }
}

impl Conditions {
    pub fn outage() -> Self {
        Self { to_server_blocked: true, to_client_blocked: true, ..Self::default() }
    }
}

/// What becomes of one chosen packet, whatever the conditions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Fate {
    Lost,
    Late(Duration),
    /// It arrives, and again this much later.
    Repeated(Duration),
}

pub struct Network {
    /// By the packet's index in `capture`.
    pub fates: BTreeMap<usize, Fate>,
    pub conditions: Conditions,
    pub routes: Routes,
    /// Every packet sent, whatever became of it.
    pub capture: Vec<Packet>,
    in_flight: BTreeMap<(Time, u64), Packet>,
    serial: u64,
    link_free_at: [Time; 2],
    rng: fastrand::Rng,
}

impl Network {
    pub(crate) fn new(rng: fastrand::Rng) -> Self {
        Self {
            conditions: Conditions::default(),
            routes: Routes::default(),
            fates: BTreeMap::new(),
            capture: Vec::new(),
            in_flight: BTreeMap::new(),
            serial: 0,
            link_free_at: [Time::ZERO; 2],
            rng,
        }
    }

    fn happens(&mut self, chance: f32) -> bool {
        self.rng.f32() < chance
    }

    fn schedule(&mut self, at: Time, packet: Packet) {
        self.serial += 1;
        self.in_flight.insert((at, self.serial), packet);
    }

    pub(crate) fn send(&mut self, mut packet: Packet) {
        let (fate, due) =
            (self.fates.get(&self.capture.len()).copied(), packet.sent + self.conditions.delay);
        self.capture.push(packet.clone());
        match fate {
            Some(Fate::Lost) => return,
            Some(Fate::Late(by)) => return self.schedule(due + by, packet),
            Some(Fate::Repeated(after)) => self.schedule(due + after, packet.clone()),
            None => {}
        }
        let (conditions, to_server) = (self.conditions, packet.is_to_server());
        let blocked =
            if to_server { conditions.to_server_blocked } else { conditions.to_client_blocked };
        if blocked
            || !self.routes.carry(&packet)
            || packet.bytes.len() > conditions.max_packet
            || self.happens(conditions.loss)
        {
            return;
        }
        match conditions.ecn_fault.filter(|_| packet.ecn != Ecn::NotEct) {
            Some(EcnFault::Drops) => return,
            Some(EcnFault::Rewrites(ecn)) => packet.ecn = ecn,
            None => {}
        }
        let mut leaves = packet.sent;
        if let Some(rate) = conditions.rate {
            let free_at = &mut self.link_free_at[usize::from(to_server)];
            if *free_at - leaves > conditions.queue.unwrap_or(2 * conditions.delay) {
                return;
            }
            let is_congested = conditions.marks_after.is_some_and(|wait| *free_at - leaves > wait);
            if is_congested && packet.ecn != Ecn::NotEct {
                packet.ecn = Ecn::Ce;
            }
            let bits = 8 * (packet.bytes.len() as u64 + 42);
            *free_at = leaves.max(*free_at) + Duration::from_nanos(bits * 1_000_000_000 / rate);
            leaves = *free_at;
        }
        if conditions.late.0 > 0.0 && self.happens(conditions.late.0) {
            leaves = leaves + conditions.late.1;
        }
        if packet.to == SERVER && self.happens(conditions.spoofing) {
            self.schedule(leaves, Packet { from: VICTIM, ..packet.clone() });
        }
        if self.happens(conditions.corruption) {
            let at = self.rng.usize(..packet.bytes.len());
            packet.bytes[at] ^= 1 << self.rng.u8(..8);
        }
        for _ in 0..=u8::from(self.happens(conditions.duplication)) {
            let is_late = self.happens(conditions.long_delay);
            let spread = if is_late { Duration::from_secs(30) } else { conditions.jitter };
            let at = leaves + conditions.delay + spread.mul_f32(self.rng.f32());
            self.schedule(at, packet.clone());
        }
    }

    pub fn is_empty(&self) -> bool {
        self.in_flight.is_empty()
    }

    pub(crate) fn next_arrival(&self) -> Time {
        self.in_flight.first_key_value().map_or(Time::NEVER, |((at, _), _)| *at)
    }

    pub(crate) fn take_arrived(&mut self, now: Time) -> Option<Packet> {
        self.in_flight
            .first_entry()
            .filter(|entry| entry.key().0 <= now)
            .map(|entry| entry.remove())
    }
}
