//! The end that was called: it validates addresses, checks users, and poses puzzles to clients
//! that exceed a rate or stay idle.

mod relayed;

use super::connections::CONTROL;
use super::exchange::Responder;
use super::{Arrival, Core, Side, Tunnel};
use crate::connection::{AppRef, Stage};
use crate::context::Context;
use crate::error::{Reject, Result};
use crate::handles::TunnelKey;
use crate::limits::{ANNOUNCEMENT_RATE, MAX_CONTROL_RPC, MAX_UNVALIDATED_USERS, NEW_USER_RATE};
use crate::rekey::{FirstKeys, OpenedBy};
use crate::transport::{INITIAL_RTT, Outcome, SentFrame, TunnelPath};
use crate::users::Claim;
use crate::wire::codec::Writer;
use crate::wire::frame::{Announcement, Frame, MAX_SMALL_FRAME};
use crate::wire::probe::{Question, Verdict};
use crate::wire::puzzle::Solution;
use crate::wire::rpc::{CREATE, CREATE_AUTH, Create, GIVE_CERT};
use crate::{
    ConnectionKey, Event, Failure, Holder, Incoming, PacketSink, Path, PostQuantum, Rejection,
    ResetCode, Time, Via,
};
use minimalt_sodium::equal;
use relayed::Relayed;
use serde::{Deserialize, Serialize};

/// A puzzle inside the tunnel (§5.7), repeated until it is solved.
#[derive(Serialize, Deserialize)]
struct PosedPuzzle {
    solution: Solution,
    expires: Time,
    due: bool,
    /// New connections wait for it. Otherwise it only checks that an idle client is still there.
    blocking: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
enum RekeyRequest {
    #[default]
    None,
    Due,
    Sent,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Server {
    /// The newest ephemeral key that the client is known to have.
    key_serial: u64,
    rekey: RekeyRequest,
    puzzle: Option<Box<PosedPuzzle>>,
    relayed: Option<Box<Relayed>>,
    exchange: Responder,
    announcements_repaid_at: Time,
    connections_repaid_at: Time,
    users_repaid_at: Time,
    /// Key agreements for users so far.
    new_users: u8,
}

impl Server {
    /// The first packet has authenticated, and its ID is claimed.
    pub fn accept(
        cx: &mut Context,
        key: TunnelKey,
        first: &FirstKeys,
        from: Path,
        key_serial: u64,
    ) -> Box<Tunnel> {
        let server = Self { key_serial, ..Self::default() };
        let mut path = TunnelPath::new(from, INITIAL_RTT, cx.config.congestion);
        path.set_unvalidated(&mut cx.host, cx.now, from);
        Tunnel::new(Core::new(cx, key, first, path), Side::Server(server))
    }

    pub(super) fn on_packet(
        &mut self,
        core: &mut Core,
        cx: &mut Context,
        arrival: Arrival,
        number: u64,
    ) {
        let from = arrival.from.path;
        if arrival.opened_by == OpenedBy::Announced {
            self.rekey = RekeyRequest::None;
            if !arrival.by_token {
                core.set_up_again(cx);
            }
            // The new ID must never go to the old address, or an observer could link the two.
            if core.path.active() != from {
                cx.counters.moves += 1;
                core.path.set_unvalidated(&mut cx.host, cx.now, from);
                core.on_new_path(cx);
                core.update_gate(cx);
            }
        }
        let peer = core.path.peer();
        core.path.on_received(&mut cx.host, cx.now, from, arrival.len, core.acks.is_newest(number));
        if core.path.peer() != peer {
            core.update_gate(cx);
        }
        // A client that has moved, and so rekeyed, has forgotten that it is relayed.
        let may_not_know = self.relayed.is_none() || arrival.opened_by == OpenedBy::Announced;
        if may_not_know && matches!(from.via, Via::Relay { .. }) {
            self.relayed.get_or_insert_default().notify();
        }
        if self.key_serial < cx.host.key_serial && core.path.validated().is_some() {
            self.push_record(core, cx);
        }
    }

    fn push_record(&mut self, core: &mut Core, cx: &mut Context) {
        let keys = cx.host.platform.host_keys();
        let Some(keys) = keys.filter(|_| cx.memory.is_plentiful()) else { return };
        let (key, record) = (core.connections.open_control(cx), keys.record(cx.now));
        let mut body = vec![0; 8 + record.signed.len()];
        let len = record.write(&mut Writer::new(&mut body)).written();
        let control = &mut cx.connections[key];
        if control.send.space() > MAX_CONTROL_RPC {
            control.write_control(&mut cx.memory, GIVE_CERT, &body[..len]);
            core.connections.schedule(cx, key, Time::ZERO);
        }
        self.key_serial = keys.serial();
    }

    /// A frame that only a client may send.
    pub(super) fn on_frame(
        &mut self,
        core: &mut Core,
        cx: &mut Context,
        from: Path,
        frame: Frame,
    ) -> Result {
        match frame {
            Frame::Solution(secret) if self.check_solution(core, cx, from, &secret) => {
                self.read_creates(core, cx)
            }
            Frame::Solution(_) => Ok(()),
            Frame::KeyShare(share) => self.exchange.on_share(core, cx, share),
            Frame::Punch { probe, is_first, addresses } => {
                if let Some(relayed) = &mut self.relayed {
                    relayed.on_request(core, cx, (probe, is_first), addresses);
                }
                Ok(())
            }
            Frame::NextTid(next) => match core.keys.find_announced(next.generation) {
                Some(held) if held != next => Err(Reject::Violation),
                None if core.keys.is_upcoming(next) && !self.hold(core, cx, next) => {
                    Err(Reject::NotNow)
                }
                _ => Ok(()),
            },
            _ => Err(Reject::Violation),
        }
    }

    /// True if it solves an address's challenge or the posed puzzle.
    fn check_solution(
        &mut self,
        core: &mut Core,
        cx: &mut Context,
        from: Path,
        secret: &[u8; 16],
    ) -> bool {
        let before = core.path.validated();
        if core.path.validate(from, secret) {
            core.connections.on_address_validated(cx);
            if let Some(before) = before {
                self.on_nat_rebinding(core, cx, before);
            }
            return true;
        }
        let solved = self.puzzle.take_if(|puzzle| equal(&puzzle.solution.secret, secret)).is_some();
        if solved {
            (self.connections_repaid_at, self.users_repaid_at) = (Time::ZERO, Time::ZERO);
            core.connections.last_busy = cx.now;
        }
        solved
    }

    /// The client does not know that it has moved, and still uses the ID seen at its old address.
    fn on_nat_rebinding(&mut self, core: &mut Core, cx: &mut Context, old: Path) {
        cx.counters.moves += 1;
        if (old.remote.ip(), old.via) == (core.path.peer().ip(), core.path.active().via) {
            core.resend_all(cx);
        } else {
            core.on_new_path(cx);
        }
        core.update_gate(cx);
        self.request_rekey();
    }

    fn blocks_creates(&self, core: &Core) -> bool {
        self.puzzle.as_ref().is_some_and(|puzzle| puzzle.blocking)
            || (core.connections.is_unvalidated() && self.new_users >= MAX_UNVALIDATED_USERS)
    }

    /// Turns whole create RPCs into events, until the client reaches a limit.
    pub(super) fn read_creates(&mut self, core: &mut Core, cx: &mut Context) -> Result {
        while !self.blocks_creates(core)
            && let Some((id, key)) = core.connections.pop_unread()
        {
            if id == CONTROL {
                core.connections.take_control(cx, key, &[])?;
                continue;
            }
            let rpc = core.connections.take_control(cx, key, &[CREATE, CREATE_AUTH]);
            match rpc.map(|rpc| rpc.map(|(function, body)| Create::parse(function, &body))) {
                Ok(None) => {}
                Ok(Some(Ok(create))) => self.on_create(core, cx, key, create),
                _ => core.connections.reset_malformed(cx, key),
            }
        }
        Ok(())
    }

    fn on_create(&mut self, core: &mut Core, cx: &mut Context, key: ConnectionKey, create: Create) {
        let (session, service, peer) =
            (cx.connections[key].session, create.service, core.path.peer());
        let mut in_rate = cx.config.connection_rate.take(&mut self.connections_repaid_at, cx.now);
        let mut refusal = cx.draining.then_some(ResetCode::Busy);
        if cx.config.post_quantum == PostQuantum::Require && !core.keys.mixes.is_in_use() {
            cx.events.push_back(Event::Rejected { service, peer, why: Rejection::NotPostQuantum });
            // Only a client that is too old to read the record comes here, and it knows no better code.
            refusal.get_or_insert(ResetCode::NotAllowed);
        } else if let Some((user, proof)) = create.user {
            let verified = cx.host.platform.host_keys().is_some_and(|keys| {
                let claim = Claim { user, server: keys.identity(), session, service };
                if !cx.users.knows(&claim) {
                    self.new_users = self.new_users.saturating_add(1);
                    cx.counters.user_handshakes += 1;
                    in_rate &= NEW_USER_RATE.take(&mut self.users_repaid_at, cx.now);
                }
                cx.users.verify(&claim, keys.long_term(), &proof)
            });
            if !verified {
                cx.events.push_back(Event::Rejected {
                    service,
                    peer,
                    why: Rejection::Unproved(user),
                });
                refusal.get_or_insert(ResetCode::BadAuthenticator);
            }
        }
        if !in_rate {
            self.pose(cx, cx.config.tunnel_puzzle_bits, true);
        }
        let user = create.user.map(|(user, _)| user);
        let holder = Holder::remote(core.source()).calling(user.as_ref(), &service);
        if cx.memory.connections_in_reserve() > 0 && cx.holdings.refuses(holder) {
            refusal.get_or_insert(ResetCode::Busy);
        }
        if let Some(code) = refusal {
            return core.connections.reset(cx, key, code, Failure::Refused(code));
        }
        let connection = &mut cx.connections[key];
        (connection.stage, connection.app, connection.holder) =
            (Stage::Offered, AppRef::Held, holder);
        cx.counters.connections_opened += 1;
        let incoming = Incoming { connection: key, service, user, peer, holder, session };
        cx.events.push_back(Event::Incoming(incoming));
    }

    fn pose(&mut self, cx: &mut Context, bits: u8, blocking: bool) {
        let solution = Solution { bits, time: 0, secret: cx.host.random() };
        let expires = cx.now + cx.config.connect_timeout;
        self.puzzle = Some(Box::new(PosedPuzzle { solution, expires, due: true, blocking }));
        cx.counters.tolls_posed += 1;
    }

    /// Takes a new announcement, if the rate limit and the gate allow it.
    fn hold(&mut self, core: &mut Core, cx: &mut Context, next: Announcement) -> bool {
        // The client may use it from now on, so its erasure window starts now.
        let erase_at = cx.now + cx.config.erasure_window();
        ANNOUNCEMENT_RATE.take(&mut self.announcements_repaid_at, cx.now)
            && core.keys.hold(&mut cx.host, next, erase_at, core.owner(), core.path.peer())
    }

    /// Answers a probe about this tunnel. A replay of it changes nothing.
    pub fn on_question(
        &mut self,
        core: &mut Core,
        cx: &mut Context,
        question: &Question,
    ) -> Verdict {
        core.keys.erase_expired(&mut cx.host, cx.now);
        core.keys.skip_to(&mut cx.host, question.generation);
        let held =
            question.announcement.filter(|next| match core.keys.find_announced(next.generation) {
                Some(held) => held == *next,
                None => core.keys.is_upcoming(*next) && self.hold(core, cx, *next),
            });
        let accepted = held.map_or(0, |held| held.generation);
        Verdict::Alive { floor: core.keys.earliest(), accepted }
    }

    pub(super) fn request_rekey(&mut self) {
        self.rekey = RekeyRequest::Due;
    }

    pub(super) fn has_frames(&self, core: &Core) -> bool {
        self.rekey == RekeyRequest::Due
            || self.exchange.has_frames(core)
            || self.relayed.as_ref().is_some_and(|relayed| relayed.due.is_some())
            || self.puzzle.as_ref().is_some_and(|puzzle| puzzle.due)
    }

    pub(super) fn write_frames(&mut self, core: &mut Core, out: &mut Writer) {
        if self.rekey == RekeyRequest::Due && out.room() >= MAX_SMALL_FRAME {
            self.rekey = RekeyRequest::Sent;
            Frame::RekeyNow { generation: core.keys.earliest() }.write(out);
            core.recovery.record(SentFrame::RekeyNow);
        }
        if let Some(puzzle) =
            self.puzzle.as_mut().filter(|it| it.due && out.room() >= MAX_SMALL_FRAME)
        {
            puzzle.due = false;
            Frame::Puzzle(puzzle.solution.puzzle()).write(out);
            // A puzzle alone asks for no acknowledgment.
            Frame::Ping.write(out);
            core.recovery.record(SentFrame::Puzzle);
        }
        if let Some(relayed) = &mut self.relayed {
            relayed.write_frames(core, out);
        }
        self.exchange.write_frames(core, out);
    }

    pub(super) fn send_punches(
        &mut self,
        core: &Core,
        cx: &mut Context,
        sink: &mut dyn PacketSink,
    ) {
        if let Some(relayed) = &mut self.relayed {
            relayed.send_punches(core, cx, sink);
        }
    }

    pub(super) fn on_outcome(&mut self, outcome: Outcome) {
        self.exchange.on_outcome(outcome);
        let Outcome::Lost(frame) = outcome else { return };
        match (frame, &mut self.puzzle) {
            (SentFrame::RekeyNow, _) if self.rekey == RekeyRequest::Sent => self.request_rekey(),
            (SentFrame::Puzzle, Some(puzzle)) => puzzle.due = true,
            (SentFrame::Addresses, _) => {
                self.relayed.iter_mut().for_each(|relayed| relayed.notify())
            }
            _ => {}
        }
    }

    /// Early enough that the two generations announced ahead can each run before their deadlines.
    fn rekey_at(&self, core: &Core, cx: &Context) -> Time {
        let current = core.keys.current.as_ref().filter(|_| self.rekey == RekeyRequest::None);
        let Some(current) = current else { return Time::NEVER };
        current.started + cx.config.rekey_interval.min((current.erase_at - current.started) / 3)
    }

    /// When the posed puzzle expires, or else when an idle client gets one. A client closes its own
    /// idle tunnel before that.
    fn puzzle_deadline(&self, core: &Core, cx: &Context) -> Time {
        match (&self.puzzle, core.connections.idle_since()) {
            (Some(puzzle), _) => puzzle.expires,
            (None, Some(since)) => since + cx.config.idle_timeout * 5 / 4,
            (None, None) => Time::NEVER,
        }
    }

    fn close_at(&self, core: &Core, cx: &Context) -> Time {
        if core.connections.is_unvalidated() {
            core.opened_at + cx.config.connect_timeout
        } else {
            core.heard_at + cx.config.peer_timeout
        }
    }

    pub(super) fn run_timers(&mut self, core: &mut Core, cx: &mut Context, tunnel_count: usize) {
        core.connections.sweep(cx, None);
        if cx.now >= self.close_at(core, cx) {
            cx.counters.never_validated += u64::from(core.connections.is_unvalidated());
            core.close("the client stopped answering");
        }
        if cx.now >= self.rekey_at(core, cx) {
            self.request_rekey();
        }
        self.exchange.answer_if_due(core, cx);
        if cx.now < self.puzzle_deadline(core, cx) {
            return;
        }
        match self.puzzle.take() {
            None => {
                // Once tunnels are scarce, keeping an idle one open costs the client work.
                let scarce = tunnel_count > cx.config.max_tunnels * 3 / 4;
                self.pose(cx, if scarce { cx.config.tunnel_puzzle_bits } else { 0 }, false);
            }
            Some(_) if core.connections.count() == 0 => {
                cx.counters.idle_collected += 1;
                core.close("it was idle");
            }
            Some(puzzle) if puzzle.blocking => self.pose(cx, puzzle.solution.bits, true),
            Some(_) => {}
        }
    }

    pub(super) fn deadline(&self, core: &Core, cx: &Context) -> Time {
        let timers = [
            self.rekey_at(core, cx),
            self.puzzle_deadline(core, cx),
            self.exchange.answer_at(core),
        ];
        timers.into_iter().fold(self.close_at(core, cx), Time::min)
    }
}
