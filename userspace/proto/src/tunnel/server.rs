//! The end that was called: it validates addresses, checks users, and makes greedy or idle peers
//! pay with puzzles.

use super::connections::CONTROL;
use super::path::Paths;
use super::receive::Arrival;
use super::{Link, Side, Tunnel};
use crate::connection::Stage;
use crate::context::Context;
use crate::error::Reject;
use crate::handles::TunnelKey;
use crate::limits::{ANNOUNCEMENT_RATE, MAX_CONTROL_RPC, MAX_UNVALIDATED_USERS, NEW_USER_RATE};
use crate::rekey::{KeyChain, OpenedBy};
use crate::transport::{INITIAL_RTT, Outcome, SentFrame};
use crate::users::Claim;
use crate::wire::codec::Writer;
use crate::wire::frame::{Announcement, Frame, MAX_SMALL_FRAME};
use crate::wire::header::TunnelId;
use crate::wire::probe::{Question, Verdict};
use crate::wire::puzzle::Solution;
use crate::wire::rpc::{CREATE, CREATE_AUTH, Create, GIVE_CERT};
use crate::wire::schedule::ChainKey;
use crate::{ConnectionKey, Event, Failure, Holder, Incoming, Path, ResetCode, Time};

/// A puzzle inside the tunnel (§5.7), repeated until it is solved.
struct TunnelPuzzle {
    solution: Solution,
    posed: Time,
    due: bool,
    /// New connections wait for it. Otherwise it only asks whether an idle peer is there.
    blocking: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum RekeyRequest {
    None,
    Due,
    Sent,
}

pub(crate) struct Server {
    /// It names the part of the shared that lists this tunnel.
    pub first_id: TunnelId,
    /// The newest ephemeral key that the client is known to have.
    key_serial: u64,
    rekey: RekeyRequest,
    puzzle: Option<Box<TunnelPuzzle>>,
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
        keys: KeyChain,
        first: &ChainKey,
        from: Path,
        (first_id, key_serial): (TunnelId, u64),
    ) -> Tunnel {
        let server = Self {
            first_id,
            key_serial,
            rekey: RekeyRequest::None,
            puzzle: None,
            announcements_repaid_at: Time::ZERO,
            connections_repaid_at: Time::ZERO,
            users_repaid_at: Time::ZERO,
            new_users: 0,
        };
        let paths = Paths::unproved(cx, from);
        Tunnel::new(Link::new(cx, key, keys, first, paths, INITIAL_RTT), Side::Server(server))
    }

    pub(super) fn on_packet(
        &mut self,
        link: &mut Link,
        cx: &mut Context,
        arrival: Arrival,
        newest: bool,
    ) {
        if arrival.opened_by == OpenedBy::Announced {
            self.rekey = RekeyRequest::None;
            if !arrival.by_token {
                link.set_up_again(cx);
            }
            // The new ID must never go to the old address, or an observer could link the two.
            if link.paths.active().0 != arrival.from {
                cx.counters.moves += 1;
                link.paths = Paths::unproved(cx, arrival.from);
                link.on_new_path(cx, arrival.from);
                link.follow(cx, arrival.from.remote);
            }
        }
        let peer = link.paths.peer();
        link.paths.on_packet(cx, arrival.from, arrival.len, newest);
        if link.paths.peer() != peer {
            link.follow(cx, link.paths.peer());
        }
        if self.key_serial < cx.host.key_serial && link.paths.validated.is_some() {
            self.push_record(link, cx);
        }
    }

    fn push_record(&mut self, link: &mut Link, cx: &mut Context) {
        let Some(keys) = cx.host.platform.host_keys().filter(|_| cx.memory.is_plentiful()) else {
            return;
        };
        let (key, record) = (link.connections.control(cx), keys.record(cx.now));
        let mut body = vec![0; 8 + record.signed.len()];
        let len = record.write(&mut Writer::new(&mut body)).written();
        let control = &mut cx.connections[key];
        if control.send.space() > MAX_CONTROL_RPC {
            control.write_control(&mut cx.memory, GIVE_CERT, &body[..len]);
            link.connections.wake(cx, key);
        }
        self.key_serial = keys.serial();
    }

    pub(super) fn on_solution(
        &mut self,
        link: &mut Link,
        cx: &mut Context,
        from: Path,
        secret: &[u8; 16],
    ) -> Result<(), Reject> {
        let before = link.paths.validated;
        if link.paths.validate(from, secret) {
            link.connections.on_address_proved(cx, from.remote.ip());
            if let Some(before) = before {
                self.follow_unaware_move(link, cx, before, from);
            }
            self.read_openings(link, cx)?;
        } else if self
            .puzzle
            .take_if(|puzzle| minimalt_sodium::equal(&puzzle.solution.secret, secret))
            .is_some()
        {
            (self.connections_repaid_at, self.users_repaid_at) = (Time::ZERO, Time::ZERO);
            link.connections.last_busy = cx.now;
            self.read_openings(link, cx)?;
        }
        Ok(())
    }

    /// A NAT has moved the client, which still uses the ID that was seen at its old address.
    fn follow_unaware_move(&mut self, link: &mut Link, cx: &mut Context, old: Path, new: Path) {
        cx.counters.moves += 1;
        if old.remote.ip() == new.remote.ip() {
            link.recovery.resend_all(cx.now, &mut cx.outcomes);
        } else {
            link.on_new_path(cx, new);
        }
        link.follow(cx, new.remote);
        self.request_rekey();
    }

    fn makes_openings_wait(&self, link: &Link) -> bool {
        self.puzzle.as_ref().is_some_and(|puzzle| puzzle.blocking)
            || (link.connections.unproved && self.new_users >= MAX_UNVALIDATED_USERS)
    }

    /// Turns whole create RPCs into events, for as long as the peer's budgets last.
    pub(super) fn read_openings(
        &mut self,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Reject> {
        while !self.makes_openings_wait(link)
            && let Some(id) = link.connections.unread.pop_first()
        {
            let key = link.connections.live[&id];
            if id == CONTROL {
                link.connections.next_control(cx, key, &[])?;
                continue;
            }
            let rpc = link.connections.next_control(cx, key, &[CREATE, CREATE_AUTH]);
            match rpc.map(|rpc| rpc.map(|(function, body)| Create::parse(function, &body))) {
                Ok(None) => {}
                Ok(Some(Ok(create))) => self.on_create(link, cx, key, create),
                _ => link.connections.reset_malformed(cx, key),
            }
        }
        Ok(())
    }

    fn on_create(&mut self, link: &mut Link, cx: &mut Context, key: ConnectionKey, create: Create) {
        let session = cx.connections[key].session;
        let mut within_budget =
            cx.config.connection_rate.take(&mut self.connections_repaid_at, cx.now);
        let mut refusal = cx.draining.then_some(ResetCode::Busy);
        if let Some((user, proof)) = create.user {
            let verified = cx.host.platform.host_keys().is_some_and(|keys| {
                let claim = Claim {
                    user,
                    server: keys.identity(),
                    session: &session,
                    service: &create.service,
                };
                if !cx.users.knows(user, claim.server) {
                    self.new_users = self.new_users.saturating_add(1);
                    cx.counters.user_handshakes += 1;
                    within_budget &= NEW_USER_RATE.take(&mut self.users_repaid_at, cx.now);
                }
                cx.users.verify(&claim, &keys.long_term, &proof)
            });
            if !verified {
                let (service, peer) = (create.service, link.paths.peer());
                cx.events.push_back(Event::AuthenticationFailed { service, claimed: user, peer });
                refusal.get_or_insert(ResetCode::BadAuthenticator);
            }
        }
        if !within_budget {
            self.pose(cx, cx.config.tunnel_puzzle_bits, true);
        }
        let user = create.user.map(|(user, _)| user);
        let holder = Holder::remote(link.peer().ip()).calling(user.as_ref(), &create.service);
        if cx.memory.connections_in_reserve() > 0 && cx.holdings.refuses(holder) {
            refusal.get_or_insert(ResetCode::Busy);
        }
        if let Some(code) = refusal {
            return link.connections.reset(cx, key, code, Failure::Refused(code));
        }
        let connection = &mut cx.connections[key];
        (connection.stage, connection.held, connection.holder) = (Stage::Offered, true, holder);
        cx.counters.connections_opened += 1;
        cx.events.push_back(Event::Incoming(Incoming {
            connection: key,
            service: create.service,
            user,
            peer: link.paths.peer(),
            session,
        }));
    }

    fn pose(&mut self, cx: &mut Context, bits: u8, blocking: bool) {
        let solution = Solution { bits, time: 0, secret: cx.host.random() };
        self.puzzle = Some(Box::new(TunnelPuzzle { solution, posed: cx.now, due: true, blocking }));
        cx.counters.tolls_posed += 1;
    }

    /// Takes a new announcement, within the budget for rekeys.
    pub(super) fn hold(
        &mut self,
        link: &mut Link,
        cx: &mut Context,
        announcement: Announcement,
    ) -> bool {
        ANNOUNCEMENT_RATE.take(&mut self.announcements_repaid_at, cx.now)
            && link.keys.hold(cx, announcement, link.owner(), link.paths.peer())
    }

    /// A probe about this tunnel. A replay of it changes nothing.
    pub fn on_question(
        &mut self,
        link: &mut Link,
        cx: &mut Context,
        question: &Question,
    ) -> Verdict {
        link.keys.erase_expired(cx);
        link.keys.skip_to(cx, question.generation);
        let held = question.announcement.filter(|announcement| {
            link.keys
                .find_announced(announcement.generation)
                .is_some_and(|held| held.announcement == *announcement)
                || (link.keys.is_news(announcement) && self.hold(link, cx, *announcement))
        });
        Verdict::Alive {
            floor: link.keys.earliest(),
            accepted: held.map_or(0, |held| held.generation),
        }
    }

    pub(super) fn request_rekey(&mut self) {
        self.rekey = RekeyRequest::Due;
    }

    pub(super) fn has_frames(&self) -> bool {
        self.rekey == RekeyRequest::Due || self.puzzle.as_ref().is_some_and(|puzzle| puzzle.due)
    }

    pub(super) fn write_frames(&mut self, link: &mut Link, out: &mut Writer) {
        if self.rekey == RekeyRequest::Due && out.room() >= MAX_SMALL_FRAME {
            self.rekey = RekeyRequest::Sent;
            Frame::RekeyNow { generation: link.keys.earliest() }.write(out);
            link.recovery.carry(SentFrame::RekeyNow);
        }
        if let Some(puzzle) =
            self.puzzle.as_mut().filter(|puzzle| puzzle.due && out.room() >= MAX_SMALL_FRAME)
        {
            puzzle.due = false;
            Frame::Puzzle(puzzle.solution.puzzle()).write(out);
            // A puzzle alone asks for no acknowledgment.
            Frame::Ping.write(out);
            link.recovery.carry(SentFrame::Puzzle);
        }
    }

    pub(super) fn on_outcome(&mut self, outcome: Outcome) {
        match (outcome, &mut self.puzzle) {
            (Outcome::Lost(SentFrame::RekeyNow), _) if self.rekey == RekeyRequest::Sent => {
                self.request_rekey()
            }
            (Outcome::Lost(SentFrame::Puzzle), Some(puzzle)) => puzzle.due = true,
            _ => {}
        }
    }

    /// Early enough that the two generations announced ahead can each run before their deadlines.
    fn rekey_at(&self, link: &Link, cx: &Context) -> Time {
        let Some(current) = link.keys.current.as_ref().filter(|_| self.rekey == RekeyRequest::None)
        else {
            return Time::NEVER;
        };
        current.started + cx.config.rekey_interval.min((current.erase_at - current.started) / 3)
    }

    /// Later than a client closes its own idle tunnel.
    fn liveness_check_at(&self, link: &Link, cx: &Context) -> Time {
        let idle_since = link.connections.idle_since().filter(|_| self.puzzle.is_none());
        idle_since.map_or(Time::NEVER, |since| since + cx.config.idle_timeout * 5 / 4)
    }

    fn puzzle_expires_at(&self, cx: &Context) -> Time {
        self.puzzle.as_ref().map_or(Time::NEVER, |puzzle| puzzle.posed + cx.config.connect_timeout)
    }

    fn closes_at(&self, link: &Link, cx: &Context) -> Time {
        if link.connections.unproved {
            link.opened_at + cx.config.connect_timeout
        } else {
            link.heard_at + cx.config.peer_timeout
        }
    }

    pub(super) fn advance(&mut self, link: &mut Link, cx: &mut Context) {
        link.connections.sweep(cx, None);
        if cx.now >= self.closes_at(link, cx) {
            cx.counters.never_validated += u64::from(link.connections.unproved);
            link.close("the client stopped answering");
        }
        if cx.now >= self.rekey_at(link, cx) {
            self.request_rekey();
        }
        if cx.now >= self.liveness_check_at(link, cx) {
            // TunnelUsage idle tunnels open costs work once they are scarce.
            let crowded = cx.tunnel_count > cx.config.max_tunnels * 3 / 4;
            self.pose(cx, if crowded { cx.config.tunnel_puzzle_bits } else { 0 }, false);
        }
        if cx.now >= self.puzzle_expires_at(cx) {
            match self.puzzle.take() {
                _ if link.connections.count() == 0 => {
                    cx.counters.idle_collected += 1;
                    link.close("it was idle");
                }
                Some(puzzle) if puzzle.blocking => self.pose(cx, puzzle.solution.bits, true),
                _ => {}
            }
        }
    }

    pub(super) fn deadline(&self, link: &Link, cx: &Context) -> Time {
        let timers = [
            link.connections.sweep_at,
            self.closes_at(link, cx),
            self.rekey_at(link, cx),
            self.liveness_check_at(link, cx),
            self.puzzle_expires_at(cx),
        ];
        timers.into_iter().fold(Time::NEVER, Time::min)
    }
}
