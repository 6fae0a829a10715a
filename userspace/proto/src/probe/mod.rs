//! The client's side of the exchange under a server's long-term key (§5.1), and of gate puzzles.

mod gate_puzzle;
mod keys;
mod race;

pub(crate) use gate_puzzle::GatePuzzle;
pub(crate) use race::{all_remotes, by_udp};

use crate::context::Context;
use crate::handles::Owner;
use crate::limits::{BASE_PACKET, MAX_SEARCH_IDS, MAX_UPGRADE_IDS, RECORD_RATE};
use crate::platform::Remote;
use crate::records::CachedRecord;
use crate::transport::INITIAL_RTT;
use crate::wire::boxing::Version;
use crate::wire::header::{ANSWER_HEADER, Header, Kind, TunnelId};
use crate::wire::probe::{Answer, Question, Verdict};
use crate::wire::puzzle::Solution;
use crate::{Ecn, Failure, Identity, PacketSink, Path, Seen, Time};
use keys::ProbeKeys;
use race::Race;
use serde::{Deserialize, Serialize};
use std::time::Duration;

pub(crate) struct Answered {
    pub cached: CachedRecord,
    pub remote: Remote,
    pub rtt: Duration,
    pub verdict: Option<Verdict>,
}

#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// The server is not in reach. Rounds start this far apart, and go on until the probe ends.
    Search(Duration),
    /// It is, and a better path is wanted. Each round must be asked for.
    Upgrade,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Probe {
    pub puzzle: GatePuzzle,
    pub server: Identity,
    /// The ID that the puzzle is for, and where it came from.
    puzzled: Option<(TunnelId, Remote)>,
    owner: Owner,
    is_search: bool,
    /// The oldest first.
    keys: Vec<ProbeKeys>,
    race: Race,
    answers_repaid_at: Time,
}

impl Probe {
    /// It has keys for the local address of `path`, and sends nothing until [`Self::start_round`].
    pub fn new(
        cx: &mut Context,
        owner: Owner,
        server: Identity,
        path: Path,
        purpose: Purpose,
    ) -> Result<Box<Self>, Failure> {
        let keys = vec![ProbeKeys::new(&mut cx.host, owner, server, path)?];
        let interval = if let Purpose::Search(interval) = purpose { Some(interval) } else { None };
        if interval.is_some() {
            cx.searches.begin(server, cx.now);
        }
        Ok(Box::new(Self {
            puzzle: GatePuzzle::default(),
            server,
            puzzled: None,
            owner,
            is_search: interval.is_some(),
            keys,
            race: Race::new(cx.now, interval),
            answers_repaid_at: Time::ZERO,
        }))
    }

    pub fn due(&self) -> Time {
        self.race.due
    }

    pub fn started(&self) -> Time {
        self.race.started
    }

    pub fn hasten(&mut self, time: Time) {
        self.race.due = self.race.due.min(time);
    }

    pub fn start_round(&mut self, now: Time, remotes: impl IntoIterator<Item = Remote>) {
        self.race.start_round(now, remotes);
    }

    /// Starts a round with these, if any is new.
    pub fn redirect(&mut self, now: Time, mut remotes: Vec<Remote>) {
        remotes.sort_by_key(|remote| self.race.has(*remote));
        if remotes.first().is_some_and(|remote| !self.race.has(*remote)) {
            self.race.start_round(now, remotes);
        }
    }

    pub fn has_id(&self, id: TunnelId) -> bool {
        self.keys.iter().any(|keys| keys.id == id)
    }

    /// The ID that it uses on this path.
    pub fn id_for(&mut self, cx: &mut Context, path: Path) -> Option<TunnelId> {
        self.keys_for(cx, path).map(|index| self.keys[index].id)
    }

    /// An upgrade tries addresses that the server names. With keys for each, only a host that
    /// receives there can answer, so the server cannot move the tunnel onto a third party.
    fn keys_for(&mut self, cx: &mut Context, path: Path) -> Option<usize> {
        let (is_search, limit) =
            (self.is_search, if self.is_search { MAX_SEARCH_IDS } else { MAX_UPGRADE_IDS });
        let fits =
            |keys: &ProbeKeys| keys.path == path || (is_search && keys.path.local == path.local);
        self.keys.iter().position(fits).or_else(|| {
            self.drop_keys(cx, (self.keys.len() + 1).saturating_sub(limit));
            self.keys.push(ProbeKeys::new(&mut cx.host, self.owner, self.server, path).ok()?);
            Some(self.keys.len() - 1)
        })
    }

    fn drop_keys(&mut self, cx: &mut Context, count: usize) {
        for keys in self.keys.drain(..count) {
            if self.puzzled.take_if(|(id, _)| *id == keys.id).is_some() {
                (self.puzzle.solution, self.puzzle.solving) = (None, false);
            }
            keys.release(&mut cx.host);
        }
    }

    /// After a change in this host's network. True if the probe will come from elsewhere now.
    pub fn reroute(&mut self, cx: &mut Context, new_port: bool) -> bool {
        let has_moved = |keys: &ProbeKeys| {
            cx.host.platform.source_for(keys.path.remote) != Some(keys.path.local)
        };
        let moved = new_port || self.keys.iter().any(has_moved);
        if moved {
            self.drop_keys(cx, self.keys.len());
            self.race.restart_round(cx.now);
        }
        moved
    }

    /// Call when it is due.
    pub fn send(
        &mut self,
        cx: &mut Context,
        sink: &mut dyn PacketSink,
        question: Option<Question>,
    ) {
        let Some(path) = self.race.poll(&mut cx.host, cx.now) else { return };
        let Some(index) = self.keys_for(cx, path) else { return };
        let keys = &mut self.keys[index];
        let is_puzzled = self.puzzled.is_some_and(|(id, _)| id == keys.id);
        let packet = cx.host.reserve(sink, path, BASE_PACKET);
        keys.seal(packet, self.server, self.puzzle.solution.filter(|_| is_puzzled), question);
        keys.path = path;
        sink.commit(BASE_PACKET, Ecn::NotEct);
        cx.counters.packets_sent += 1;
        self.note(cx, path, Seen::Nothing);
    }

    fn note(&self, cx: &mut Context, path: Path, seen: Seen) {
        if self.is_search {
            cx.searches.note(self.server, path, seen);
        }
    }

    pub fn on_solved(&mut self, now: Time, id: TunnelId, solution: Option<Solution>) {
        let Some((_, remote)) = self.puzzled.filter(|(posed_for, _)| *posed_for == id) else {
            return;
        };
        if self.puzzle.on_solved(solution) {
            // A solution is good only on the path that it was posed on.
            self.race.retry(now, remote);
        }
    }

    /// Handles a packet under one of this probe's IDs.
    pub fn on_packet(
        &mut self,
        cx: &mut Context,
        header: &Header,
        from: Path,
        packet: &mut [u8],
    ) -> Option<Answered> {
        let index = self.keys.iter().position(|keys| keys.id == header.id)?;
        // A server may answer from another of its addresses, which it is not to be called at.
        let path = if self.is_search && self.race.has((from.remote, from.via)) {
            from
        } else {
            self.keys[index].path
        };
        match header.kind {
            // Nothing has been sent under the ID that is only for the server's punch.
            _ if !self.is_search && !self.keys[index].has_sent() => {
                cx.counters.dropped_unknown += 1
            }
            Kind::Answer => return self.on_answer(cx, index, (path.remote, path.via), packet),
            Kind::Puzzle => {
                if !self.puzzle.solving {
                    self.puzzled = Some((header.id, (path.remote, path.via)));
                }
                self.puzzle.on_posed(cx, self.owner, header.id, packet);
                self.note(cx, path, Seen::Puzzle);
            }
            _ => cx.counters.dropped_unknown += 1,
        }
        None
    }

    /// Checks an answer, and caches the record in it.
    fn on_answer(
        &mut self,
        cx: &mut Context,
        keys: usize,
        remote: Remote,
        packet: &mut [u8],
    ) -> Option<Answered> {
        let Ok(text) = Version::Salsa.open(&self.keys[keys].receive, packet, ANSWER_HEADER) else {
            cx.counters.dropped_forged += 1;
            return None;
        };
        if !RECORD_RATE.take(&mut self.answers_repaid_at, cx.now) {
            cx.counters.dropped_over_cap += 1;
            return None;
        }
        cx.counters.records_verified += 1;
        cx.searches.on_answered(self.server, cx.now);
        let (rtt, is_only_try) = self.race.on_answer(cx.now, remote);
        // After a retry, the answer may be to an earlier try.
        let guess = if is_only_try { rtt } else { rtt.max(INITIAL_RTT) };
        let answered = Answer::parse(text).and_then(|answer| {
            let cached = cx.records.learn(cx.now, self.server, answer.record, remote, guess)?;
            Ok(Answered { cached, remote, rtt, verdict: answer.verdict })
        });
        cx.counters.dropped_malformed += u64::from(answered.is_err());
        answered.ok()
    }

    pub fn end(mut self, cx: &mut Context) {
        self.drop_keys(cx, self.keys.len());
        if self.is_search {
            cx.searches.end(self.server, cx.now);
        }
    }
}
