//! A tunnel's generations of keys, and their erasure (§5.5).
//!
//! Each generation has its own ID, which the client announces beforehand. A client uses only an
//! announcement that the server has accepted, so the server knows the earliest moment at which each
//! generation can have carried traffic, and can erase it in time without hearing from the client.

mod mixes;

use crate::Time;
use crate::handles::Owner;
use crate::host::Host;
use crate::limits::{MAX_ANNOUNCED_IDS, MAX_GENERATION_LEAP, MAX_JUMBO_PACKET};
use crate::wire::boxing::Version;
use crate::wire::frame::Announcement;
use crate::wire::header::{ClientKey, GateKey, Role, TunnelId};
use crate::wire::schedule::{ChainKey, Mix};
use arrayvec::ArrayVec;
use minimalt_sodium::Secret;
use mixes::Mixes;
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;

#[derive(Serialize, Deserialize)]
pub(crate) struct Generation {
    pub number: u64,
    pub id: TunnelId,
    pub client_key: ClientKey,
    #[serde(with = "crate::snapshot::secret")]
    pub send: Secret,
    #[serde(with = "crate::snapshot::secret")]
    receive: Secret,
    pub next_nonce: u64,
    pub started: Time,
    pub erase_at: Time,
    /// This end has sent under it.
    pub used: bool,
    /// The peer has used it.
    pub confirmed: bool,
    throttled: bool,
}

/// How far an announcement has come on its way to the server.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Progress {
    Due,
    Sent,
    Accepted,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Announced {
    pub announcement: Announcement,
    pub progress: Progress,
    id: TunnelId,
    erase_at: Time,
    throttled: bool,
}

impl Announced {
    fn is_accepted(&self) -> bool {
        self.progress == Progress::Accepted
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum OpenedBy {
    Current,
    Previous,
    /// The client has rekeyed, and that generation is now the current one.
    Announced,
}

/// What either end has after the key agreement that opens a tunnel.
pub(crate) struct FirstKeys {
    pub role: Role,
    pub version: Version,
    pub chain: ChainKey,
    pub client_key: ClientKey,
    pub erase_at: Time,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct KeyChain {
    pub role: Role,
    pub version: Version,
    /// `None` once erased, until the next rekey.
    pub current: Option<Generation>,
    /// A client still opens packets under this until the server uses the new one.
    previous: Option<Box<Generation>>,
    /// The chain key of generation `floor`, the earliest that has not begun.
    chain: ChainKey,
    floor: u64,
    /// Sorted by generation.
    pub announced: Vec<Announced>,
    pub mixes: Mixes,
}

impl KeyChain {
    /// The caller claims the first ID.
    pub fn new(first: &FirstKeys, now: Time) -> Self {
        let FirstKeys { role, version, client_key: key, erase_at, ref chain } = *first;
        let current = generation(role, chain, Announcement { generation: 0, key }, now, erase_at);
        Self {
            role,
            version,
            current: Some(current),
            previous: None,
            chain: chain.next(),
            floor: 1,
            announced: Vec::new(),
            mixes: Mixes::default(),
        }
    }

    /// The earliest generation that this end can still send under.
    pub fn earliest(&self) -> u64 {
        self.current.as_ref().map_or(self.floor, |current| current.number)
    }

    fn in_use(&self) -> impl Iterator<Item = &Generation> {
        self.current.iter().chain(self.previous.as_deref())
    }

    /// Opens a packet under the generation with this ID.
    pub fn open<'p>(
        &mut self,
        host: &mut Host,
        now: Time,
        id: TunnelId,
        header_len: usize,
        packet: &'p mut [u8],
    ) -> Option<(&'p mut [u8], OpenedBy)> {
        let version = self.version;
        if let Some(current) = self.current.as_mut().filter(|current| current.id == id) {
            let text = version.open(&current.receive, packet, header_len).ok()?;
            current.confirmed = true;
            release(host, self.role, self.previous.take().as_deref());
            return Some((text, OpenedBy::Current));
        }
        if let Some(previous) = self.previous.as_ref().filter(|previous| previous.id == id) {
            let text = version.open(&previous.receive, packet, header_len).ok()?;
            return Some((text, OpenedBy::Previous));
        }
        let index = self.announced.iter().position(|announced| announced.id == id)?;
        let len = self.open_announced(host, now, index, header_len, packet)?;
        Some((&mut packet[header_len..][..len], OpenedBy::Announced))
    }

    /// Begins that generation at a server, if the packet opens. Returns the plaintext's length.
    fn open_announced(
        &mut self,
        host: &mut Host,
        now: Time,
        index: usize,
        header_len: usize,
        packet: &mut [u8],
    ) -> Option<usize> {
        // A failed try may destroy the packet.
        let sealed = ArrayVec::<u8, MAX_JUMBO_PACKET>::try_from(&*packet).ok()?;
        let mut open_with = |mix| {
            let (next, chain) = self.derive(index, mix, now, self.announced[index].erase_at);
            packet.copy_from_slice(&sealed);
            let text = self.version.open(&next.receive, packet, header_len).ok();
            Some((text.filter(|_| self.role == Role::Server)?.len(), next, chain))
        };
        let by_newer = self.mixes.waiting.as_ref().and_then(|mix| open_with(Some(mix)));
        let is_newer = by_newer.is_some();
        let (len, next, chain) = by_newer.or_else(|| open_with(self.mixes.in_use.as_ref()))?;
        if is_newer {
            self.mixes.use_newest();
        }
        self.begin(host, index, Generation { confirmed: true, ..next }, &chain);
        Some(len)
    }

    /// The IDs that a packet under a token may stand for, the likeliest first, and whether trying
    /// each takes a derivation.
    pub fn candidates(&self) -> ArrayVec<(TunnelId, bool), { MAX_ANNOUNCED_IDS + 2 }> {
        let used = self.in_use().map(|used| (used.id, false));
        let announced = self.announced.iter().filter(|_| self.role == Role::Server);
        used.chain(announced.map(|held| (held.id, true))).collect()
    }

    fn derive(
        &self,
        index: usize,
        mix: Option<&Mix>,
        now: Time,
        erase_at: Time,
    ) -> (Generation, ChainKey) {
        let announcement = self.announced[index].announcement;
        let chain =
            (self.floor..announcement.generation).fold(self.chain.clone(), |chain, _| chain.next());
        let mixed = mix.map(|mix| chain.mixed(mix));
        (
            generation(self.role, mixed.as_ref().unwrap_or(&chain), announcement, now, erase_at),
            chain,
        )
    }

    fn begin(&mut self, host: &mut Host, index: usize, next: Generation, chain: &ChainKey) {
        self.announced.remove(index);
        self.drop_announced_before(host, next.number);
        self.retire(host);
        (self.chain, self.floor) = (chain.next(), next.number + 1);
        self.current = Some(next);
    }

    /// A client's rekey, with its newest mix. False if the server has accepted no announcement.
    pub fn advance(&mut self, host: &mut Host, now: Time, erase_at: Time) -> bool {
        let Some(index) = self.announced.iter().position(Announced::is_accepted) else {
            return false;
        };
        self.mixes.use_newest();
        let (next, chain) = self.derive(index, self.mixes.in_use.as_ref(), now, erase_at);
        self.begin(host, index, next, &chain);
        true
    }

    /// Stops sending under the current generation.
    pub fn retire(&mut self, host: &mut Host) {
        let Some(current) = self.current.take() else { return };
        if self.role == Role::Server {
            return release(host, self.role, Some(&current));
        }
        release(host, self.role, self.previous.replace(Box::new(current)).as_deref());
    }

    fn drop_announced_before(&mut self, host: &mut Host, generation: u64) {
        let count = self.announced.partition_point(|a| a.announcement.generation < generation);
        self.announced.drain(..count).for_each(|held| host.release(held.id.at(self.role)));
    }

    /// Erases every generation before this one.
    pub fn skip_to(&mut self, host: &mut Host, generation: u64) {
        if generation > self.floor + MAX_GENERATION_LEAP {
            return;
        }
        if self.earliest() < generation {
            self.retire(host);
        }
        self.drop_announced_before(host, generation);
        while self.floor < generation {
            (self.chain, self.floor) = (self.chain.next(), self.floor + 1);
        }
    }

    pub fn find_announced(&self, generation: u64) -> Option<Announcement> {
        self.announced.iter().map(|held| held.announcement).find(|it| it.generation == generation)
    }

    pub fn has_announcement(&self, progress: Progress) -> bool {
        self.announced.iter().any(|held| held.progress == progress)
    }

    /// An announcement that has been accepted stays so.
    pub fn set_progress(&mut self, generation: u64, progress: Progress) {
        for held in &mut self.announced {
            if held.announcement.generation == generation && !held.is_accepted() {
                held.progress = progress;
            }
        }
    }

    /// A client makes up its next ID. The secret half of the key is never needed.
    pub fn announce(&mut self, host: &mut Host, owner: Owner, peer: SocketAddr) -> bool {
        let last = self.announced.last().map(|last| last.announcement.generation);
        let generation = last.map_or(self.floor, |last| last + 1);
        let announcement = Announcement { generation, key: host.key_pair().1 };
        // The client knows that it has not used the generation, so it needs no erasure deadline.
        self.hold(host, announcement, Time::NEVER, owner, peer)
    }

    /// Whether its generation has yet to begin.
    pub fn is_upcoming(&self, announcement: Announcement) -> bool {
        announcement.generation >= self.floor
    }

    /// Puts a new announcement's ID in the gate, if there is room.
    pub fn hold(
        &mut self,
        host: &mut Host,
        announcement: Announcement,
        erase_at: Time,
        owner: Owner,
        peer: SocketAddr,
    ) -> bool {
        let id = TunnelId::of(&announcement.key);
        if self.announced.len() >= MAX_ANNOUNCED_IDS
            || announcement.generation >= self.floor + MAX_GENERATION_LEAP
            || !host.claim(id.at(self.role), owner, peer)
        {
            return false;
        }
        let progress = if self.role == Role::Client { Progress::Due } else { Progress::Accepted };
        self.announced.reserve_exact(1);
        self.announced.push(Announced { announcement, progress, id, erase_at, throttled: false });
        self.announced.sort_unstable_by_key(|held| held.announcement.generation);
        true
    }

    pub fn deadline(&self) -> Time {
        let used = self.in_use().map(|used| used.erase_at);
        used.chain(self.announced.iter().map(|held| held.erase_at)).min().unwrap_or(Time::NEVER)
    }

    pub fn erase_expired(&mut self, host: &mut Host, now: Time) {
        if let Some(expired) = self.announced.iter().rfind(|held| now >= held.erase_at) {
            self.skip_to(host, expired.announcement.generation + 1);
        }
        release(host, self.role, self.previous.take_if(|it| now >= it.erase_at).as_deref());
        let current = self.current.take_if(|current| now >= current.erase_at);
        if current.is_some()
            && self.role == Role::Client
            && let Some(last) = self.announced.iter().rfind(|held| held.is_accepted())
        {
            // The server has erased these too by now, or soon will.
            self.skip_to(host, last.announcement.generation + 1);
        }
        release(host, self.role, current.as_ref());
    }

    /// Marks an ID as throttled. False if it was already.
    pub fn throttle(&mut self, id: TunnelId) -> bool {
        let used = self.current.iter_mut().chain(self.previous.as_deref_mut());
        let used = used.map(|used| (used.id, &mut used.throttled));
        let announced = self.announced.iter_mut().map(|held| (held.id, &mut held.throttled));
        used.chain(announced)
            .any(|(held, throttled)| held == id && !std::mem::replace(throttled, true))
    }

    /// The IDs that are claimed, and whether each is throttled.
    pub fn ids(&self) -> impl Iterator<Item = (GateKey, bool)> {
        let used = self.in_use().map(|used| (used.id, used.throttled));
        let announced = self.announced.iter().map(|held| (held.id, held.throttled));
        used.chain(announced).map(|(id, throttled)| (id.at(self.role), throttled))
    }

    pub fn release_all(&mut self, host: &mut Host) {
        self.drop_announced_before(host, u64::MAX);
        release(host, self.role, self.current.take().as_ref());
        release(host, self.role, self.previous.take().as_deref());
    }
}

fn release(host: &mut Host, role: Role, generation: Option<&Generation>) {
    generation.into_iter().for_each(|generation| host.release(generation.id.at(role)));
}

fn generation(
    role: Role,
    chain: &ChainKey,
    named: Announcement,
    started: Time,
    erase_at: Time,
) -> Generation {
    let (send, receive) = match role {
        Role::Client => (chain.client_key(), chain.server_key()),
        Role::Server => (chain.server_key(), chain.client_key()),
    };
    Generation {
        number: named.generation,
        id: TunnelId::of(&named.key),
        client_key: named.key,
        send,
        receive,
        next_nonce: 0,
        started,
        erase_at,
        used: false,
        confirmed: false,
        throttled: false,
    }
}

#[cfg(test)]
mod tests;
