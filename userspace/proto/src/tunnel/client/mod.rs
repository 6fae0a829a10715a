//! The end that opened the tunnel: it announces IDs, rekeys, solves puzzles and keeps alive.

mod reconnect;

use super::connections::CONTROL;
use super::path::Paths;
use super::receive::Arrival;
use super::{Link, Side, Tunnel};
use crate::connection::Stage;
use crate::context::Context;
use crate::error::Reject;
use crate::handles::{Owner, TunnelKey};
use crate::limits::RECORD_RATE;
use crate::probe::{GatePuzzle, Probe};
use crate::records::CachedRecord;
use crate::rekey::{Generation, KeyChain, OpenedBy, Progress};
use crate::transport::{Outcome, SentFrame};
use crate::wire::boxing::Version;
use crate::wire::codec::{Reader, Writer};
use crate::wire::frame::Frame;
use crate::wire::header::{FirstFields, KnockKey, Role, TunnelId};
use crate::wire::puzzle::{Puzzle, Solution};
use crate::wire::record::{FreshRecord, Record};
use crate::wire::rpc::{ACCEPT, GIVE_CERT};
use crate::wire::schedule::ChainKey;
use crate::{Config, Event, Failure, Path, PuzzleJob, Target, Time};
use std::sync::Arc;
use std::time::Duration;

/// Two, so that the client can move again before the server has heard of the first move.
const IDS_AHEAD: usize = 2;
/// Most tunnels that end sooner never need another ID. One that does announces it by a probe.
const ANNOUNCE_AFTER: Duration = Duration::from_millis(250);
const MIN_REKEY_GAP: Duration = Duration::from_millis(100);
/// A client that only receives would not notice that its NAT had moved it, so it soon asks.
const CHECK_AFTER_DATA: Duration = Duration::from_secs(1);
/// The first proof of an address waits this long for a packet to ride in, if the server has credit.
const PROOF_DELAY: Duration = Duration::from_micros(500);
/// Easier puzzles cost less than handing them to a solver.
const MAX_INLINE_BITS: u8 = 4;

pub(crate) struct Client {
    pub target: Arc<Target>,
    /// It closes with its one connection.
    pub dedicated: bool,
    pub(super) min_first_packet: usize,
    pub(super) first_id: TunnelId,
    pub ephemeral: [u8; 32],
    /// The slot that a new tunnel would name now, so that rekeys name it too.
    pub(super) slot: u8,
    /// The slot of `ephemeral`, which the packets that open this tunnel must name.
    first_slot: u8,
    knock: KnockKey,
    /// The server is known to have opened the tunnel.
    pub(super) opened: bool,
    /// The server has never answered at the address in use.
    pub(super) address_untried: bool,
    pub(super) rekey_wanted: bool,
    announce_at: Time,
    keepalive_at: Time,
    /// When the first packet that is still unanswered left.
    pub(super) silent_since: Option<Time>,
    pub(super) probe: Option<Probe>,
    pub(super) probe_not_before: Time,
    pub(super) gate_puzzle: GatePuzzle,
    records_repaid_at: Time,
    solving_puzzle: bool,
    solution: Option<Solution>,
    solution_due: bool,
    solution_waits_until: Time,
}

impl Client {
    /// The box version to use, unless this host will not deal with such a server.
    pub fn terms(config: &Config, record: &Record) -> Result<Version, Failure> {
        let lifetime = record.lifetime();
        if let Some(limit) = config.max_key_lifetime.filter(|limit| lifetime > *limit) {
            return Err(Failure::KeyLivesTooLong { lifetime, limit });
        }
        if config.require_one_time_ids && !record.one_time_ids {
            return Err(Failure::NeedsOneTimeIds);
        }
        let mut versions = [config.preferred_version].into_iter().chain(Version::ALL);
        versions.find(|version| record.versions & version.bit() != 0).ok_or(Failure::Incompatible)
    }

    pub fn open(
        cx: &mut Context,
        key: TunnelKey,
        target: Arc<Target>,
        known: &CachedRecord,
        path: Path,
        dedicated: bool,
    ) -> Result<Tunnel, Failure> {
        let record = &known.record;
        let version = Self::terms(&cx.config, record)?;
        let (client_key, shared) =
            cx.key_share.take(&mut cx.host, &record.ephemeral).ok_or(Failure::Incompatible)?;
        let first =
            ChainKey::first(&shared, &client_key, &record.ephemeral, &target.identity, version);
        let first_id = TunnelId::of(&client_key);
        if !cx.host.claim(first_id.at(Role::Client), Owner::Tunnel(key), path.remote) {
            return Err(Failure::LocalLimit("tunnel IDs"));
        }
        let erase_at = cx.now + cx.config.erasure_window();
        let keys = KeyChain::new(Role::Client, version, &first, client_key, cx.now, erase_at);
        let client = Self {
            knock: KnockKey::of(&target.identity),
            target,
            dedicated,
            min_first_packet: record.min_first_packet.into(),
            first_id,
            ephemeral: record.ephemeral,
            slot: record.slot,
            first_slot: record.slot,
            opened: false,
            address_untried: known.address != Some(path.remote),
            rekey_wanted: false,
            announce_at: cx.now + ANNOUNCE_AFTER,
            keepalive_at: cx.now + cx.config.keepalive_interval,
            silent_since: None,
            probe: None,
            probe_not_before: Time::ZERO,
            gate_puzzle: GatePuzzle::default(),
            records_repaid_at: Time::ZERO,
            solving_puzzle: false,
            solution: None,
            solution_due: false,
            solution_waits_until: Time::ZERO,
        };
        let mut link = Link::new(cx, key, keys, &first, Paths::trusted(path), known.rtt);
        if record.one_time_ids && cx.config.uses_one_time_ids() && !link.start_one_time_ids(cx) {
            link.keys.release_all(cx);
            return Err(Failure::LocalLimit("tunnel IDs"));
        }
        Ok(Tunnel::new(link, Side::Client(Box::new(client))))
    }

    pub(super) fn first_fields(
        &self,
        version: Version,
        current: &Generation,
    ) -> (FirstFields, KnockKey) {
        let solution = self.gate_puzzle.solution.filter(|_| current.number == 0);
        let key = current.client_key;
        let slot = if self.opened || current.number > 0 { self.slot } else { self.first_slot };
        (FirstFields { version: version as u8, slot, key, solution }, self.knock)
    }

    pub(super) fn on_opened(&mut self, link: &mut Link, cx: &mut Context) {
        if !std::mem::replace(&mut self.opened, true) {
            link.connections.stop_keeping_datagrams(cx);
        }
    }

    /// Whether an answer is on its way to this worker alone.
    pub(super) fn awaits_answer(&self) -> bool {
        !self.opened || self.probe.is_some() || self.solving_puzzle
    }

    pub(super) fn on_packet(&mut self, link: &mut Link, cx: &mut Context, arrival: Arrival) {
        self.on_opened(link, cx);
        if arrival.opened_by == OpenedBy::Current {
            link.end_set_up();
            self.silent_since = None;
            self.gate_puzzle.too_hard = None;
            self.stop_probing(cx);
        }
    }

    pub(super) fn expect_more(&mut self, cx: &Context) {
        self.keepalive_at = cx.now + CHECK_AFTER_DATA.min(cx.config.keepalive_interval);
    }

    pub(super) fn on_data(&mut self, link: &mut Link, cx: &mut Context) -> Result<(), Reject> {
        self.expect_more(cx);
        while let Some(id) = link.connections.unread.pop_first() {
            let key = link.connections.live[&id];
            if id == CONTROL {
                while let Some((_, body)) = link.connections.next_control(cx, key, &[GIVE_CERT])? {
                    if !RECORD_RATE.take(&mut self.records_repaid_at, cx.now) {
                        continue;
                    }
                    let fresh = FreshRecord::read(Reader(&body))?;
                    let (peer, rtt) = (link.paths.peer(), link.recovery.rtt.smoothed);
                    let known = cx.records.learn(cx.now, self.target.identity, fresh, peer, rtt)?;
                    cx.counters.records_verified += 1;
                    self.slot = known.record.slot;
                }
                continue;
            }
            match link.connections.next_control(cx, key, &[ACCEPT]) {
                Ok(None) => {}
                Ok(Some(_)) => {
                    cx.connections[key].stage = Stage::Open;
                    cx.notify(key);
                }
                Err(_) => link.connections.reset_malformed(cx, key),
            }
        }
        Ok(())
    }

    /// A puzzle inside the tunnel. The server repeats it until it has the solution.
    pub(super) fn on_puzzle(&mut self, link: &Link, cx: &mut Context, puzzle: Puzzle) {
        if puzzle.bits > 0 || link.bytes_received > link.bytes_sent / 2 {
            self.solution_waits_until = Time::ZERO;
        } else if self.solution.is_none() {
            self.solution_waits_until = cx.now + PROOF_DELAY;
        }
        if self.solution.is_some_and(|solution| solution.puzzle() == puzzle) {
            self.solution_due = true;
        } else if puzzle.bits <= MAX_INLINE_BITS {
            self.send_solution(puzzle.solve());
        } else if puzzle.bits > cx.config.max_puzzle_bits {
            self.gate_puzzle.too_hard = Some(puzzle.bits);
        } else if !std::mem::replace(&mut self.solving_puzzle, true) {
            let job = PuzzleJob { puzzle, owner: link.owner(), posed_for: None };
            cx.events.push_back(Event::Solve(job));
        }
    }

    pub(super) fn on_puzzle_solved(&mut self, solution: Option<Solution>) {
        self.solving_puzzle = false;
        self.send_solution(solution);
    }

    fn send_solution(&mut self, solution: Option<Solution>) {
        if solution.is_some() {
            (self.solution, self.solution_due) = (solution, true);
        }
    }

    pub(super) fn has_frames(&self, link: &Link, now: Time) -> bool {
        (self.solution_due && now >= self.solution_waits_until.min(link.acks.due()))
            || link.keys.announced.iter().any(|held| held.progress == Progress::Due)
    }

    /// Starts a packet that wants an acknowledgment. A client's packets always have room for these.
    pub(super) fn write_frames(&mut self, link: &mut Link, cx: &Context, out: &mut Writer) {
        self.silent_since.get_or_insert(cx.now);
        if let Some(solution) = self.solution.filter(|_| std::mem::take(&mut self.solution_due)) {
            Frame::Solution(solution.secret).write(out);
            link.recovery.carry(SentFrame::Solution);
        }
        for held in link.keys.announced.iter_mut().filter(|held| held.progress == Progress::Due) {
            held.progress = Progress::Sent;
            Frame::NextTid(held.announcement).write(out);
            link.recovery.carry(SentFrame::NextTid { generation: held.announcement.generation });
        }
    }

    pub(super) fn on_outcome(&mut self, link: &mut Link, outcome: Outcome) {
        let (generation, progress) = match outcome {
            Outcome::Lost(SentFrame::Solution) => return self.solution_due = true,
            Outcome::Lost(SentFrame::NextTid { generation }) => (generation, Progress::Due),
            Outcome::Acknowledged(SentFrame::NextTid { generation }) => {
                (generation, Progress::Accepted)
            }
            _ => return,
        };
        if let Some(held) = link.keys.find_announced(generation)
            && held.progress != Progress::Accepted
        {
            held.progress = progress;
        }
    }

    fn closes_at(&self, link: &Link, cx: &Context) -> Time {
        let Some(idle_since) = link.connections.idle_since() else {
            return self.silent_since.map_or(Time::NEVER, |since| since + cx.config.peer_timeout);
        };
        let owes_resets = !link.connections.resets_unacknowledged.is_empty();
        match (self.opened && link.keys.current.is_some() && !self.dedicated, owes_resets) {
            (true, _) => idle_since + cx.config.idle_timeout,
            (false, true) => idle_since + cx.config.connect_timeout,
            // If our last acknowledgment is lost, the server must be able to ask again.
            (false, false) if self.opened => idle_since + 4 * link.recovery.rtt.timeout(),
            (false, false) => idle_since,
        }
    }

    /// `NEVER` while a rekey waits for the server to accept an announcement.
    fn rekey_at(&self, link: &Link, cx: &Context) -> Time {
        let ready = link.keys.announced.iter().any(|held| held.progress == Progress::Accepted);
        match &link.keys.current {
            _ if !ready => Time::NEVER,
            None => Time::ZERO,
            Some(current) if self.rekey_wanted => current.started + MIN_REKEY_GAP,
            Some(current) => current.started + cx.config.rekey_interval,
        }
    }

    fn announces_at(&self, link: &Link) -> Time {
        let wanted = self.opened && link.keys.announced.len() < IDS_AHEAD;
        if wanted { self.announce_at } else { Time::NEVER }
    }

    /// False if the server has accepted no announcement.
    pub(super) fn rekey(&mut self, link: &mut Link, cx: &mut Context) -> bool {
        let was_stranded = link.keys.current.is_none();
        let rekeyed = link.keys.advance(cx);
        if rekeyed {
            // Something must go out under the new key before the server follows.
            (self.rekey_wanted, link.ping_due) = (false, true);
            if was_stranded {
                link.set_up_again(cx);
                link.recovery.resend_all(cx.now, &mut cx.outcomes);
            }
        }
        rekeyed
    }

    pub(super) fn advance(&mut self, link: &mut Link, cx: &mut Context) {
        link.connections.sweep(cx, self.gate_puzzle.too_hard);
        if cx.now >= self.rekey_at(link, cx) {
            self.rekey(link, cx);
        }
        if cx.now >= self.closes_at(link, cx) {
            return link.close("the server stopped answering");
        }
        if self.rekey_wanted && link.keys.announced.is_empty() && link.keys.earliest() == 0 {
            self.announce_at = self.announce_at.min(cx.now);
        }
        while cx.now >= self.announces_at(link) {
            if !link.keys.announce(cx, link.owner(), link.paths.peer()) {
                self.announce_at = cx.now + ANNOUNCE_AFTER;
            }
        }
        if cx.now >= self.keepalive_at {
            link.ping_due |= link.connections.count() > 0;
            self.keepalive_at = cx.now + cx.config.keepalive_interval;
        }
        self.start_probe_if_due(link, cx);
    }

    pub(super) fn deadline(&self, link: &Link, cx: &Context) -> Time {
        let solution_waits = self.solution_due && cx.now < self.solution_waits_until;
        let timers = [
            if solution_waits { self.solution_waits_until } else { Time::NEVER },
            link.connections.sweep_at,
            self.closes_at(link, cx),
            self.rekey_at(link, cx),
            self.announces_at(link),
            self.keepalive_at,
            self.probe_at(link),
        ];
        timers.into_iter().fold(Time::NEVER, Time::min)
    }
}
