//! The client's side of the exchange under a server's long-term key (§5.1), and of gate puzzles.

use crate::context::Context;
use crate::handles::Owner;
use crate::host::Host;
use crate::limits::{BASE_PACKET, RECORD_RATE};
use crate::records::CachedRecord;
use crate::transport::{INITIAL_RTT, max_backoff};
use crate::wire::boxing::Version;
use crate::wire::codec::Writer;
use crate::wire::header::{
    ANSWER_HEADER, ClientKey, FIRST_HEADER, FirstFields, Header, Kind, KnockKey, LONG_TERM_SLOT,
    Role, TunnelId,
};
use crate::wire::probe::{Answer, Question, Verdict};
use crate::wire::puzzle::{Puzzle, Solution};
use crate::wire::schedule::ChainKey;
use crate::{Ecn, Event, Failure, Identity, PacketSink, Path, PuzzleJob, Target, Time};
use minimalt_sodium::{Secret, agree, agreement_key};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

/// The puzzle that a gate has posed for one ID.
#[derive(Debug, Default)]
pub(crate) struct GatePuzzle {
    pub solution: Option<Solution>,
    /// The difficulty of the last puzzle, if that was above the limit.
    pub too_hard: Option<u8>,
    solving: bool,
}

impl GatePuzzle {
    /// Anyone on the path can forge a puzzle, so one neither stops the sending nor fails a request.
    pub fn on_posed(&mut self, cx: &mut Context, owner: Owner, id: TunnelId, packet: &[u8]) {
        let puzzle = Puzzle::from_packet(packet);
        self.too_hard = Some(puzzle.bits).filter(|bits| *bits > cx.config.max_puzzle_bits);
        if self.too_hard.is_none() && !std::mem::replace(&mut self.solving, true) {
            cx.events.push_back(Event::Solve(PuzzleJob { puzzle, owner, posed_for: Some(id) }));
        }
    }

    /// True if there is a new solution to send.
    pub fn on_solved(&mut self, solution: Option<Solution>) -> bool {
        self.solving = false;
        self.solution = solution.or(self.solution);
        solution.is_some()
    }
}

pub(crate) struct Answered {
    pub cached: CachedRecord,
    pub address: SocketAddr,
    pub rtt: Duration,
    pub verdict: Option<Verdict>,
}

/// A probe's ID and keys. They are replaced when the local address changes, to prevent linking.
struct ProbeKeys {
    id: TunnelId,
    client_key: ClientKey,
    send: Secret,
    receive: Secret,
    next_nonce: u64,
}

impl ProbeKeys {
    fn new(host: &mut Host, owner: Owner, server: Identity, to: Path) -> Result<Self, Failure> {
        let (secret, client_key) = host.key_pair();
        let shared = agreement_key(&server.0).and_then(|server| agree(&secret, &server));
        let chain = ChainKey::for_probe(&shared.ok_or(Failure::InvalidKey)?, &client_key, &server);
        let id = TunnelId::of(&client_key);
        if !host.claim(id.at(Role::Client), owner, to.remote) {
            return Err(Failure::LocalLimit("tunnel IDs"));
        }
        let (send, receive) = (chain.client_key(), chain.server_key());
        Ok(Self { id, client_key, send, receive, next_nonce: 0 })
    }
}

pub(crate) struct Probe {
    pub puzzle: GatePuzzle,
    pub due: Time,
    owner: Owner,
    pub target: Arc<Target>,
    keys: ProbeKeys,
    /// The local address that the keys belong to. `None` once the port has changed.
    keys_used_at: Option<IpAddr>,
    /// The address to try next, as an index into the target's.
    next_address: usize,
    last_address: SocketAddr,
    pub started: Time,
    last_sent: Time,
    first_interval: Duration,
    tries: u32,
    answers_repaid_at: Time,
}

impl Probe {
    pub fn new(
        cx: &mut Context,
        owner: Owner,
        target: Arc<Target>,
        first: Path,
        first_interval: Duration,
    ) -> Result<Self, Failure> {
        Ok(Self {
            puzzle: GatePuzzle::default(),
            due: cx.now,
            owner,
            keys: ProbeKeys::new(&mut cx.host, owner, target.identity, first)?,
            keys_used_at: Some(first.local),
            next_address: target.addresses.iter().position(|a| *a == first.remote).unwrap_or(0),
            last_address: first.remote,
            target,
            started: cx.now,
            last_sent: cx.now,
            first_interval,
            tries: 0,
            answers_repaid_at: Time::ZERO,
        })
    }

    pub fn id(&self) -> TunnelId {
        self.keys.id
    }

    /// After a change in this host's network. True if the probe will come from elsewhere now.
    pub fn reroute(&mut self, cx: &mut Context, new_port: bool) -> bool {
        let moved = new_port || cx.host.platform.source_for(self.last_address) != self.keys_used_at;
        if moved {
            (self.keys_used_at, self.due) = (None, cx.now);
        }
        moved
    }

    pub fn skip_address(&mut self) {
        self.next_address += 1;
    }

    /// Each try goes to the next address that has a route.
    fn next_path(&mut self, cx: &mut Context) -> Option<Path> {
        let addresses = &self.target.addresses;
        (0..addresses.len()).find_map(|_| {
            self.next_address += 1;
            cx.host.route([addresses[(self.next_address - 1) % addresses.len()]])
        })
    }

    pub fn send(
        &mut self,
        cx: &mut Context,
        sink: &mut dyn PacketSink,
        question: Option<Question>,
    ) {
        let ceiling = max_backoff(cx.now - self.started).max(self.first_interval);
        self.due =
            cx.now + self.first_interval.saturating_mul(1 << self.tries.min(16)).min(ceiling);
        self.tries += 1;
        let Some(path) = self.next_path(cx) else { return };
        if self.keys_used_at != Some(path.local) {
            let fresh = ProbeKeys::new(&mut cx.host, self.owner, self.target.identity, path);
            let Ok(fresh) = fresh else { return };
            cx.host.release(std::mem::replace(&mut self.keys, fresh).id.at(Role::Client));
            (self.keys_used_at, self.puzzle.solution, self.puzzle.solving) =
                (Some(path.local), None, false);
        }
        (self.last_address, self.last_sent) = (path.remote, cx.now);

        let packet = cx.host.reserve(sink, path, BASE_PACKET);
        Header { kind: Kind::First, id: self.id(), nonce: self.keys.next_nonce }.write(packet);
        self.keys.next_nonce += 1;
        let fields = FirstFields {
            version: Version::Salsa as u8,
            slot: LONG_TERM_SLOT,
            key: self.keys.client_key,
            solution: self.puzzle.solution,
        };
        fields.write(packet, &KnockKey::of(&self.target.identity));
        let mut out = Writer::new(&mut packet[FIRST_HEADER..]);
        if let Some(question) = question {
            question.write(&mut out);
        }
        out.pad_to(BASE_PACKET - FIRST_HEADER);
        Version::Salsa.seal(&self.keys.send, packet, FIRST_HEADER);
        sink.commit(BASE_PACKET, Ecn::NotEct);
        cx.counters.packets_sent += 1;
    }

    pub fn on_solved(&mut self, now: Time, solution: Option<Solution>) {
        if self.puzzle.on_solved(solution) {
            // A solution is good only at the gate that posed it.
            (self.due, self.tries) = (now, 0);
            self.next_address = self.next_address.saturating_sub(1);
        }
    }

    /// Handles a packet under this probe's ID.
    pub fn on_packet(
        &mut self,
        cx: &mut Context,
        kind: Kind,
        from: Path,
        packet: &mut [u8],
    ) -> Option<Answered> {
        match kind {
            Kind::Answer => return self.on_answer(cx, from, packet),
            Kind::Puzzle => self.puzzle.on_posed(cx, self.owner, self.keys.id, packet),
            _ => cx.counters.dropped_unknown += 1,
        }
        None
    }

    /// Checks an answer, and caches the record in it.
    fn on_answer(&mut self, cx: &mut Context, from: Path, packet: &mut [u8]) -> Option<Answered> {
        let Ok(text) = Version::Salsa.open(&self.keys.receive, packet, ANSWER_HEADER) else {
            cx.counters.dropped_forged += 1;
            return None;
        };
        if !RECORD_RATE.take(&mut self.answers_repaid_at, cx.now) {
            cx.counters.dropped_over_cap += 1;
            return None;
        }
        cx.counters.records_verified += 1;
        let is_listed = self.target.addresses.contains(&from.remote);
        let address = if is_listed { from.remote } else { self.last_address };
        let rtt = cx.now - self.last_sent;
        // After a retry, the answer may be to an earlier try.
        let guess = if self.tries > 1 { rtt.max(INITIAL_RTT) } else { rtt };
        let answered = Answer::parse(text).and_then(|answer| {
            let server = self.target.identity;
            let cached = cx.records.learn(cx.now, server, answer.record, address, guess)?;
            Ok(Answered { cached, address, rtt, verdict: answer.verdict })
        });
        cx.counters.dropped_malformed += u64::from(answered.is_err());
        answered.ok()
    }

    pub fn end(self, host: &mut Host) {
        host.release(self.id().at(Role::Client));
    }
}
