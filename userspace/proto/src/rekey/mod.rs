//! A tunnel's generations of keys, and their erasure (§5.5).
//!
//! Each generation has its own ID, which the client announces beforehand. A client uses only an
//! announcement that the server has accepted, so the server knows the earliest moment at which each
//! generation can have carried traffic, and can erase it in time without hearing from the client.

use crate::Time;
use crate::context::Context;
use crate::handles::Owner;
use crate::limits::{MAX_ANNOUNCED_IDS, MAX_GENERATION_LEAP};
use crate::wire::boxing::Version;
use crate::wire::frame::Announcement;
use crate::wire::header::{ClientKey, Role, TunnelId};
use crate::wire::schedule::ChainKey;
use arrayvec::ArrayVec;
use minimalt_sodium::Secret;
use std::net::SocketAddr;

pub(crate) struct Generation {
    pub number: u64,
    pub id: TunnelId,
    pub client_key: ClientKey,
    pub send: Secret,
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

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    Due,
    Sent,
    Accepted,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Announced {
    pub announcement: Announcement,
    pub progress: Progress,
    id: TunnelId,
    erase_at: Time,
    throttled: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum OpenedBy {
    Current,
    Previous,
    /// The client has rekeyed, and that generation is now the current one.
    Announced,
}

pub(crate) struct KeyChain {
    pub role: Role,
    pub version: Version,
    /// `None` once erased, until the next rekey.
    pub current: Option<Generation>,
    /// A client still listens under this until the server uses the new one.
    previous: Option<Box<Generation>>,
    /// The chain key of generation `floor`, the earliest that has not begun.
    chain: ChainKey,
    floor: u64,
    /// By generation.
    pub announced: Vec<Announced>,
}

impl KeyChain {
    /// The caller claims the first ID.
    pub fn new(
        role: Role,
        version: Version,
        first: &ChainKey,
        key: ClientKey,
        now: Time,
        erase_at: Time,
    ) -> Self {
        let current = generation(role, first, Announcement { generation: 0, key }, now, erase_at);
        Self {
            role,
            version,
            current: Some(current),
            previous: None,
            chain: first.next(&[]),
            floor: 1,
            announced: Vec::new(),
        }
    }

    /// The earliest generation that this end can still send under.
    pub fn earliest(&self) -> u64 {
        self.current.as_ref().map_or(self.floor, |current| current.number)
    }

    /// Opens a packet under the generation with this ID.
    pub fn open<'p>(
        &mut self,
        cx: &mut Context,
        id: TunnelId,
        header_len: usize,
        packet: &'p mut [u8],
    ) -> Option<(&'p mut [u8], OpenedBy)> {
        let version = self.version;
        if let Some(current) = self.current.as_mut().filter(|current| current.id == id) {
            let text = version.open(&current.receive, packet, header_len).ok()?;
            current.confirmed = true;
            let previous = self.previous.take().map(|boxed| *boxed);
            self.discard(cx, previous);
            return Some((text, OpenedBy::Current));
        }
        if let Some(previous) = self.previous.as_ref().filter(|previous| previous.id == id) {
            let text = version.open(&previous.receive, packet, header_len).ok()?;
            return Some((text, OpenedBy::Previous));
        }
        let index = self.announced.iter().position(|announced| announced.id == id)?;
        let (mut next, chain) = self.derive(index, cx.now, self.announced[index].erase_at);
        let text = version.open(&next.receive, packet, header_len).ok();
        let text = text.filter(|_| self.role == Role::Server)?;
        next.confirmed = true;
        self.begin(cx, index, next, &chain);
        Some((text, OpenedBy::Announced))
    }

    /// The IDs that a packet under a token may stand for, the likeliest first, and whether trying
    /// each takes a derivation.
    pub fn candidates(&self) -> ArrayVec<(TunnelId, bool), { MAX_ANNOUNCED_IDS + 2 }> {
        let used = self.current.iter().chain(self.previous.as_deref()).map(|used| (used.id, false));
        let announced = self.announced.iter().filter(|_| self.role == Role::Server);
        used.chain(announced.map(|held| (held.id, true))).collect()
    }

    fn derive(&self, index: usize, now: Time, erase_at: Time) -> (Generation, ChainKey) {
        let announcement = self.announced[index].announcement;
        let chain = (self.floor..announcement.generation)
            .fold(self.chain.clone(), |chain, _| chain.next(&[]));
        (generation(self.role, &chain, announcement, now, erase_at), chain)
    }

    fn begin(&mut self, cx: &mut Context, index: usize, next: Generation, its_chain: &ChainKey) {
        self.announced.remove(index);
        self.drop_announced_before(cx, next.number);
        self.retire(cx);
        (self.chain, self.floor) = (its_chain.next(&[]), next.number + 1);
        self.current = Some(next);
        cx.counters.rekeys += 1;
    }

    /// A client's rekey. False if the server has accepted no announcement.
    pub fn advance(&mut self, cx: &mut Context) -> bool {
        let accepted = |announced: &Announced| announced.progress == Progress::Accepted;
        let Some(index) = self.announced.iter().position(accepted) else { return false };
        let (next, chain) = self.derive(index, cx.now, cx.now + cx.config.erasure_window());
        self.begin(cx, index, next, &chain);
        true
    }

    /// Stops sending under the current generation.
    pub fn retire(&mut self, cx: &mut Context) {
        let mut unwanted = self.current.take();
        if unwanted.is_some() && self.role == Role::Client {
            unwanted =
                std::mem::replace(&mut self.previous, unwanted.map(Box::new)).map(|boxed| *boxed);
        }
        self.discard(cx, unwanted);
    }

    fn discard(&self, cx: &mut Context, generation: Option<Generation>) {
        if let Some(generation) = generation {
            cx.host.release(generation.id.at(self.role));
        }
    }

    fn drop_announced_before(&mut self, cx: &mut Context, generation: u64) {
        let count = self.announced.partition_point(|a| a.announcement.generation < generation);
        self.announced
            .drain(..count)
            .for_each(|announced| cx.host.release(announced.id.at(self.role)));
    }

    /// Erases every generation before this one.
    pub fn skip_to(&mut self, cx: &mut Context, generation: u64) {
        if generation > self.floor + MAX_GENERATION_LEAP {
            return;
        }
        if self.earliest() < generation {
            self.retire(cx);
        }
        self.drop_announced_before(cx, generation);
        while self.floor < generation {
            (self.chain, self.floor) = (self.chain.next(&[]), self.floor + 1);
        }
    }

    pub fn find_announced(&mut self, generation: u64) -> Option<&mut Announced> {
        self.announced.iter_mut().find(|held| held.announcement.generation == generation)
    }

    /// A client invents its next ID. The secret half of the key is never needed.
    pub fn announce(&mut self, cx: &mut Context, owner: Owner, peer: SocketAddr) -> bool {
        let last = self.announced.last().map(|last| last.announcement.generation);
        let generation = last.map_or(self.floor, |last| last + 1);
        let announcement = Announcement { generation, key: cx.host.key_pair().1 };
        self.hold(cx, announcement, owner, peer)
    }

    /// Whether another key is held for its generation.
    pub fn contradicts(&mut self, announcement: &Announcement) -> bool {
        self.find_announced(announcement.generation)
            .is_some_and(|held| held.announcement != *announcement)
    }

    /// Whether an announcement is neither held already nor for a generation that has passed.
    pub fn is_news(&mut self, announcement: &Announcement) -> bool {
        announcement.generation >= self.floor
            && self.find_announced(announcement.generation).is_none()
    }

    /// Puts a new announcement's ID in the gate, if there is room.
    pub fn hold(
        &mut self,
        cx: &mut Context,
        announcement: Announcement,
        owner: Owner,
        peer: SocketAddr,
    ) -> bool {
        let id = TunnelId::of(&announcement.key);
        if self.announced.len() >= MAX_ANNOUNCED_IDS
            || announcement.generation >= self.floor + MAX_GENERATION_LEAP
            || !cx.host.claim(id.at(self.role), owner, peer)
        {
            return false;
        }
        // The client knows that it has not used the generation; the server cannot.
        let (progress, erase_at) = match self.role {
            Role::Client => (Progress::Due, Time::NEVER),
            Role::Server => (Progress::Accepted, cx.now + cx.config.erasure_window()),
        };
        self.announced.reserve_exact(1);
        self.announced.push(Announced { announcement, progress, id, erase_at, throttled: false });
        self.announced.sort_unstable_by_key(|held| held.announcement.generation);
        true
    }

    pub fn deadline(&self) -> Time {
        let used = self.current.iter().chain(self.previous.as_deref()).map(|used| used.erase_at);
        used.chain(self.announced.iter().map(|held| held.erase_at)).min().unwrap_or(Time::NEVER)
    }

    pub fn erase_expired(&mut self, cx: &mut Context) {
        let now = cx.now;
        if let Some(expired) = self.announced.iter().rfind(|held| now >= held.erase_at) {
            self.skip_to(cx, expired.announcement.generation + 1);
        }
        let previous =
            self.previous.take_if(|previous| now >= previous.erase_at).map(|boxed| *boxed);
        self.discard(cx, previous);
        let current = self.current.take_if(|current| now >= current.erase_at);
        if current.is_some()
            && self.role == Role::Client
            && let Some(last) =
                self.announced.iter().rfind(|held| held.progress == Progress::Accepted)
        {
            // The server has erased these too by now, or soon will.
            self.skip_to(cx, last.announcement.generation + 1);
        }
        self.discard(cx, current);
    }

    /// Marks an ID as throttled. False if it was already.
    pub fn throttle(&mut self, id: TunnelId) -> bool {
        let used = self
            .current
            .iter_mut()
            .chain(self.previous.as_deref_mut())
            .map(|used| (used.id, &mut used.throttled));
        let mut all =
            used.chain(self.announced.iter_mut().map(|held| (held.id, &mut held.throttled)));
        all.any(|(held, throttled)| held == id && !std::mem::replace(throttled, true))
    }

    /// Tells the gate where the peer now is.
    pub fn follow(&self, cx: &mut Context, peer: SocketAddr) {
        self.ids()
            .for_each(|(id, throttled)| cx.host.platform.update(id.at(self.role), peer, throttled));
    }

    /// Those that are claimed, and whether each is throttled.
    pub fn ids(&self) -> impl Iterator<Item = (TunnelId, bool)> {
        let used = self.current.iter().chain(self.previous.as_deref());
        let announced = self.announced.iter().map(|held| (held.id, held.throttled));
        used.map(|used| (used.id, used.throttled)).chain(announced)
    }

    pub fn release_all(&mut self, cx: &mut Context) {
        self.drop_announced_before(cx, u64::MAX);
        for generation in [self.current.take(), self.previous.take().map(|boxed| *boxed)] {
            self.discard(cx, generation);
        }
    }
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
