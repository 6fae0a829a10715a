//! The end that opened the tunnel: it announces IDs, rekeys, solves puzzles and sends keepalives.

mod keepalive;
mod puzzle;
mod reconnect;
mod upgrade;

use super::connections::CONTROL;
use super::exchange::Initiator;
use super::{Arrival, Core, Side, Tunnel};
use crate::connection::Stage;
use crate::context::Context;
use crate::error::{Reject, Result};
use crate::handles::{Owner, TunnelKey};
use crate::key_share::PrecomputedKeyShare;
use crate::limits::RECORD_RATE;
use crate::probe::{GatePuzzle, Probe};
use crate::records::CachedRecord;
use crate::rekey::{FirstKeys, Generation, OpenedBy, Progress};
use crate::transport::{Outcome, SentFrame, TunnelPath};
use crate::wire::codec::{Reader, Writer};
use crate::wire::frame::Frame;
use crate::wire::header::{FirstFields, KnockKey, Role, TunnelId};
use crate::wire::record::FreshRecord;
use crate::wire::rpc::{ACCEPT, GIVE_CERT};
use crate::wire::schedule::ChainKey;
use crate::{Failure, Path, PostQuantum, Request, Target, Time, Via};
use keepalive::Keepalive;
use puzzle::Solver;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::time::Duration;
use upgrade::{HoldDown, Upgrade};

/// Two, so that the client can move again before the server has heard of the first move.
const IDS_AHEAD: usize = 2;
/// Most tunnels that end sooner never need another ID. One that does announces it by a probe.
const ANNOUNCE_AFTER: Duration = Duration::from_millis(250);
const MIN_REKEY_GAP: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
pub(crate) struct Client {
    pub target: Arc<Target>,
    /// The same, or where the server has since been said to be.
    pub latest: Arc<Target>,
    /// It closes with its one connection.
    pub dedicated: bool,
    pub(super) min_first_packet: usize,
    /// The server's key that the tunnel was opened under, and its slot.
    pub ephemeral: [u8; 32],
    first_slot: u8,
    /// The slot that a new tunnel would name now. Rekeys name it too, so that they look the same.
    newest_slot: u8,
    knock: KnockKey,
    /// The server has never answered at the address in use.
    address_untried: bool,
    pub(super) rekey_wanted: bool,
    announce_at: Time,
    /// `None` unless both ends take post-quantum keys.
    exchange: Option<Initiator>,
    keepalive: Keepalive,
    /// When the first packet that is still unanswered was sent.
    silent_since: Option<Time>,
    /// The search for a server that has gone silent.
    probe: Option<Box<Probe>>,
    probe_not_before: Time,
    upgrade: Option<Box<Upgrade>>,
    hold_down: HoldDown,
    gate_puzzle: GatePuzzle,
    solver: Solver,
    records_repaid_at: Time,
}

impl Client {
    pub fn open(
        cx: &mut Context,
        key_share: &mut PrecomputedKeyShare,
        key: TunnelKey,
        request: &Request,
        cached: &CachedRecord,
        path: Path,
    ) -> Result<Box<Tunnel>, Failure> {
        let (record, server) = (&cached.record, request.target.identity);
        let version = cx.config.version_for(record)?;
        let (client_key, shared) =
            key_share.take(&mut cx.host, &record.ephemeral).ok_or(Failure::Incompatible)?;
        let chain = ChainKey::first(&shared, &client_key, &record.ephemeral, &server, version);
        let first_id = TunnelId::of(&client_key);
        if !cx.host.claim(first_id.at(Role::Client), Owner::Tunnel(key), path.remote) {
            return Err(Failure::LocalLimit("tunnel IDs"));
        }
        let erase_at = cx.now + cx.config.erasure_window();
        let first = FirstKeys { role: Role::Client, version, chain, client_key, erase_at };
        let mut core =
            Core::new(cx, key, &first, TunnelPath::new(path, cached.rtt, cx.config.congestion));
        if cx.config.uses_tokens_with(record) && !core.start_one_time_ids(cx) {
            core.keys.release_all(&mut cx.host);
            return Err(Failure::LocalLimit("tunnel IDs"));
        }
        let modes = [cx.config.post_quantum, record.post_quantum];
        if modes.contains(&PostQuantum::Require) {
            core.connections.hold();
        }
        let client = Self {
            target: request.target.clone(),
            latest: request.target.clone(),
            dedicated: request.own_tunnel,
            min_first_packet: record.min_first_packet.into(),
            ephemeral: record.ephemeral,
            first_slot: record.slot,
            newest_slot: record.slot,
            knock: KnockKey::of(&server),
            address_untried: cached.address != Some((path.remote, path.via)),
            rekey_wanted: false,
            announce_at: cx.now + ANNOUNCE_AFTER,
            exchange: (!modes.contains(&PostQuantum::Off)).then(|| Initiator::new(cx.now)),
            keepalive: Keepalive::new(cx),
            silent_since: None,
            probe: None,
            probe_not_before: Time::ZERO,
            upgrade: (path.via != Via::Udp).then(|| Upgrade::starting_at(cx.now + ANNOUNCE_AFTER)),
            hold_down: HoldDown::default(),
            gate_puzzle: GatePuzzle::default(),
            solver: Solver::default(),
            records_repaid_at: Time::ZERO,
        };
        Ok(Tunnel::new(core, Side::Client(Box::new(client))))
    }

    pub(super) fn first_fields(&self, core: &Core, keys: &Generation) -> (FirstFields, KnockKey) {
        let solution = self.gate_puzzle.solution.filter(|_| keys.number == 0);
        let is_opening = keys.number == 0 && !core.connections.is_established();
        let slot = if is_opening { self.first_slot } else { self.newest_slot };
        let version = core.keys.version as u8;
        (FirstFields { version, slot, key: keys.client_key, solution }, self.knock)
    }

    /// Whether it waits for an answer or a solution that will reach only this worker.
    pub(super) fn is_pinned(&self) -> bool {
        self.probe.is_some() || self.upgrade.is_some() || self.solver.solving
    }

    pub(super) fn is_relayed(&self) -> bool {
        self.upgrade.as_ref().is_some_and(|upgrade| upgrade.is_relayed)
    }

    pub(super) fn on_packet(&mut self, core: &mut Core, cx: &mut Context, arrival: Arrival) {
        core.connections.on_server_answered(cx);
        if arrival.opened_by == OpenedBy::Current {
            core.end_set_up();
            (self.address_untried, self.gate_puzzle.too_hard) = (false, None);
        }
    }

    /// A server that is heard but acknowledges nothing may be out of reach all the same.
    pub(super) fn after_packet(&mut self, core: &Core, cx: &mut Context, arrival: Arrival) {
        if arrival.opened_by == OpenedBy::Current && core.recovery.unanswered_timeouts() < 2 {
            self.silent_since = None;
            self.end_search(cx);
        }
    }

    /// A frame that only a server may send.
    pub(super) fn on_frame(
        &mut self,
        core: &mut Core,
        cx: &mut Context,
        from: Path,
        frame: Frame,
    ) -> Result {
        match frame {
            Frame::Addresses(addresses) if from == core.path.active() => {
                let start = self.upgrade_start(core, cx.now);
                let upgrade = self.upgrade.get_or_insert_with(|| Upgrade::starting_at(start));
                upgrade.on_addresses(core, cx.now, &self.latest, addresses);
            }
            Frame::Addresses(_) => {}
            Frame::KeyShare(share) => {
                self.exchange.as_mut().ok_or(Reject::Violation)?.on_share(core, share)?
            }
            Frame::Credit { highest } => core.connections.on_credit(cx, highest),
            Frame::RekeyNow { generation } if generation == core.keys.earliest() => {
                self.rekey_wanted = true
            }
            // It may have crossed the rekey that ends an exchange, whose mix is older than the request.
            Frame::RekeyNow { .. } => self.exchange.iter_mut().for_each(|it| it.on_rekey(cx.now)),
            Frame::Puzzle(puzzle) => {
                // With no connection, it would be a check that an idle client is still there.
                if puzzle.bits == 0
                    && !self.solver.has_solved(puzzle)
                    && core.connections.count() > 0
                {
                    self.keepalive.on_challenge(cx);
                }
                if !self.solver.on_puzzle(core, cx, puzzle) {
                    self.gate_puzzle.too_hard = Some(puzzle.bits);
                }
            }
            _ => return Err(Reject::Violation),
        }
        Ok(())
    }

    pub(super) fn on_datagram(&mut self, cx: &Context) {
        self.keepalive.on_data(cx);
    }

    /// Reads the control RPCs that have become whole.
    pub(super) fn on_data(&mut self, core: &mut Core, cx: &mut Context) -> Result {
        self.keepalive.on_data(cx);
        while let Some((id, key)) = core.connections.pop_unread() {
            if id == CONTROL {
                while let Some((_, body)) = core.connections.take_control(cx, key, &[GIVE_CERT])? {
                    self.on_record(core, cx, &body)?;
                }
                continue;
            }
            match core.connections.take_control(cx, key, &[ACCEPT]) {
                Ok(None) => {}
                Ok(Some(_)) => {
                    cx.connections[key].stage = Stage::Open;
                    cx.notify(key);
                }
                Err(_) => core.connections.reset_malformed(cx, key),
            }
        }
        Ok(())
    }

    fn on_record(&mut self, core: &Core, cx: &mut Context, body: &[u8]) -> Result {
        if RECORD_RATE.take(&mut self.records_repaid_at, cx.now) {
            let (fresh, rtt) = (FreshRecord::read(Reader(body))?, core.path.rtt.smoothed());
            let Path { remote, via, .. } = core.path.active();
            let cached =
                cx.records.learn(cx.now, self.target.identity, fresh, (remote, via), rtt)?;
            cx.counters.records_verified += 1;
            self.newest_slot = cached.record.slot;
        }
        Ok(())
    }

    pub(super) fn has_frames(&self, core: &Core, now: Time) -> bool {
        self.solver.send_at().is_some_and(|at| now >= at.min(core.acks.due()))
            || core.keys.has_announcement(Progress::Due)
            || self.exchange.as_ref().is_some_and(Initiator::has_frames)
            || self.upgrade.as_ref().is_some_and(|upgrade| upgrade.has_frames())
    }

    /// Starts a packet that wants an acknowledgment. A client's packets always have room for these.
    pub(super) fn write_frames(&mut self, core: &mut Core, now: Time, out: &mut Writer) {
        self.silent_since.get_or_insert(now);
        if let Some(solution) = self.solver.take_due() {
            Frame::Solution(solution.secret).write(out);
            core.recovery.record(SentFrame::Solution);
        }
        for next in core.keys.announced.iter_mut().filter(|next| next.progress == Progress::Due) {
            next.progress = Progress::Sent;
            Frame::NextTid(next.announcement).write(out);
            core.recovery.record(SentFrame::NextTid { generation: next.announcement.generation });
        }
        if let Some(upgrade) = &mut self.upgrade {
            upgrade.write_frames(out);
        }
        if let Some(exchange) = &mut self.exchange {
            exchange.write_frames(core, out);
        }
    }

    pub(super) fn on_outcome(&mut self, core: &mut Core, outcome: Outcome) {
        self.exchange.iter_mut().for_each(|exchange| exchange.on_outcome(outcome));
        let (generation, progress) = match outcome {
            Outcome::Lost(SentFrame::Solution) => return self.solver.solution_due = true,
            Outcome::Lost(SentFrame::NextTid { generation }) => (generation, Progress::Due),
            Outcome::Acked(SentFrame::NextTid { generation }) => (generation, Progress::Accepted),
            _ => return,
        };
        core.keys.set_progress(generation, progress);
    }

    fn close_at(&self, core: &Core, cx: &Context) -> Time {
        let Some(idle_since) = core.connections.idle_since() else {
            return self.silent_since.map_or(Time::NEVER, |since| since + cx.config.peer_timeout);
        };
        let established = core.connections.is_established();
        if established && core.keys.current.is_some() && !self.dedicated {
            idle_since + cx.config.idle_timeout
        } else if core.connections.has_unacknowledged_resets() {
            idle_since + cx.config.connect_timeout
        } else if established {
            // If the last acknowledgment is lost, the server must be able to ask again.
            idle_since + 4 * core.path.rtt.timeout()
        } else {
            idle_since
        }
    }

    /// `NEVER` while a rekey waits for the server to accept an announcement.
    fn rekey_at(&self, core: &Core, cx: &Context) -> Time {
        match &core.keys.current {
            _ if !core.keys.has_announcement(Progress::Accepted) => Time::NEVER,
            None => Time::ZERO,
            Some(current) if current.confirmed && core.keys.mixes.has_waiting() => Time::ZERO,
            Some(current) if self.rekey_wanted => current.started + MIN_REKEY_GAP,
            Some(current) => current.started + cx.config.rekey_interval,
        }
    }

    fn exchange_at(&self, core: &Core) -> Time {
        self.exchange.as_ref().map_or(Time::NEVER, |it| it.start_at(core, !self.dedicated))
    }

    fn next_announcement_at(&self, core: &Core) -> Time {
        let wanted = core.connections.is_established() && core.keys.announced.len() < IDS_AHEAD;
        if wanted { self.announce_at } else { Time::NEVER }
    }

    /// False if the server has accepted no announcement.
    fn rekey(&mut self, core: &mut Core, cx: &mut Context) -> bool {
        let had_keys = core.keys.current.is_some();
        let only_ends_exchange = core.keys.mixes.has_waiting() && !self.rekey_wanted;
        if !core.keys.advance(&mut cx.host, cx.now, cx.now + cx.config.erasure_window()) {
            return false;
        }
        cx.counters.rekeys += 1;
        // An access router gives each ID an address of its own, which the server will challenge.
        if cx.host.platform.is_routed(core.path.active()) {
            self.keepalive.on_move();
        }
        if let Some(exchange) = self.exchange.as_mut().filter(|_| !only_ends_exchange) {
            exchange.on_rekey(cx.now);
        }
        if core.keys.mixes.is_in_use() {
            core.connections.let_go(cx);
        }
        // The server switches only when a packet arrives under the new key.
        (self.rekey_wanted, core.ping_due) = (false, true);
        if !had_keys {
            core.set_up_again(cx);
            core.resend_all(cx);
        }
        true
    }

    pub(super) fn run_timers(&mut self, core: &mut Core, cx: &mut Context) {
        core.connections.sweep(cx, self.gate_puzzle.too_hard);
        if let Some(exchange) = &mut self.exchange {
            exchange.finish(core, cx, self.target.identity);
        }
        if cx.now >= self.rekey_at(core, cx) {
            self.rekey(core, cx);
        }
        if cx.now >= self.close_at(core, cx) {
            return core.close("the server stopped answering");
        }
        let has_started = cx.now >= self.exchange_at(core)
            && self.exchange.as_mut().is_some_and(|exchange| exchange.start(core, cx));
        // Once the key is acknowledged, only a ping would show that the server has gone.
        if has_started && core.connections.is_held() {
            self.keepalive.on_data(cx);
        }
        if (self.rekey_wanted || has_started)
            && core.keys.announced.is_empty()
            && core.keys.earliest() == 0
        {
            self.announce_at = self.announce_at.min(cx.now);
        }
        while cx.now >= self.next_announcement_at(core) {
            if !core.keys.announce(&mut cx.host, core.owner(), core.path.peer()) {
                self.announce_at = cx.now + ANNOUNCE_AFTER;
            }
        }
        core.ping_due |= self.keepalive.poll(cx, core.connections.count() > 0);
        self.start_probe_if_due(core, cx);
        if cx.now >= self.upgrade_round_at(core, cx)
            && let Some(upgrade) = &mut self.upgrade
        {
            upgrade.start_round(core, cx, &self.latest);
        }
    }

    pub(super) fn deadline(&self, core: &Core, cx: &Context) -> Time {
        let timers = [
            self.solver.send_at().filter(|at| *at > cx.now).unwrap_or(Time::NEVER),
            self.close_at(core, cx),
            self.rekey_at(core, cx),
            self.next_announcement_at(core),
            self.exchange_at(core),
            self.probe_at(core),
            self.upgrade_round_at(core, cx),
            self.upgrade_probe().map_or(Time::NEVER, Probe::due),
        ];
        timers.into_iter().fold(self.keepalive.due, Time::min)
    }
}
