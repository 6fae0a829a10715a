//! How a client finds its server again: after a silence, a move, or the erasure of its keys.

use super::upgrade::Upgrade;
use super::{ANNOUNCE_AFTER, Client};
use crate::context::Context;
use crate::platform::Remote;
use crate::probe::{Answered, GatePuzzle, Probe, Purpose, all_remotes};
use crate::rekey::Progress;
use crate::tunnel::{CloseReason, Core, Side, Tunnel};
use crate::wire::header::{Header, Kind, TunnelId};
use crate::wire::probe::{PUNCH_PACKET, Question, Verdict};
use crate::wire::puzzle::Solution;
use crate::{PacketSink, Path, PuzzleJob, Target, Time, Via};
use std::sync::Arc;
use std::time::Duration;

/// A probe costs the server a key agreement, so ordinary loss must not cause one.
const MIN_PROBE_DELAY: Duration = Duration::from_millis(200);
/// A new tunnel's round trip is a cached one, which one late answer can inflate. Its probe must still
/// leave before its requests time out, or a record that a restart has outdated is never replaced.
const MAX_OPENING_PROBE_DELAY: Duration = Duration::from_secs(4);
/// If the server is alive and has still not been heard after this, the ID may be at fault.
const REKEY_AFTER_SILENCE: Duration = Duration::from_secs(1);

fn probe_delay(core: &Core) -> Duration {
    let delay = 2 * core.path.rtt.timeout();
    if !core.connections.is_established() {
        return delay.clamp(MIN_PROBE_DELAY, MAX_OPENING_PROBE_DELAY);
    }
    // A probe shows an address again, so it waits until it can lead to a new set-up.
    delay.max(if core.uses_one_time_addresses() { REKEY_AFTER_SILENCE } else { MIN_PROBE_DELAY })
}

impl Client {
    pub(super) fn probe_at(&self, core: &Core) -> Time {
        if let Some(probe) = &self.probe {
            return probe.due();
        }
        let due = match self.silent_since {
            _ if core.keys.current.is_none() => Time::ZERO,
            Some(since) if self.races_addresses(core) => since + MIN_PROBE_DELAY,
            Some(since) => since + probe_delay(core),
            None => Time::NEVER,
        };
        due.max(self.probe_not_before)
    }

    pub(super) fn start_probe_if_due(&mut self, core: &Core, cx: &mut Context) {
        if self.probe.is_some() || cx.now < self.probe_at(core) {
            return;
        }
        self.upgrade.iter_mut().for_each(|upgrade| upgrade.stop_probing(cx));
        let (path, purpose) = (core.path.active(), Purpose::Search(probe_delay(core)));
        self.probe = Probe::new(cx, core.owner(), self.target.identity, path, purpose).ok();
        let (current, mut remotes) = ((path.remote, path.via), self.remotes(cx));
        remotes.retain(|remote| *remote != current);
        // The first packets are already trying this address.
        let by_udp = remotes.iter().take_while(|(_, via)| *via == Via::Udp).count();
        remotes.insert(if self.races_addresses(core) { by_udp } else { 0 }, current);
        self.probe.iter_mut().for_each(|probe| probe.start_round(cx.now, remotes.clone()));
        self.probe_not_before = cx.now + MIN_PROBE_DELAY;
        self.silent_since.get_or_insert(cx.now);
    }

    /// The news may be of another name for the same host, so the first addresses stay.
    fn remotes(&self, cx: &Context) -> Vec<Remote> {
        let mut remotes =
            [&self.latest, &self.target].map(|it| all_remotes(it, &cx.config)).concat();
        remotes.sort_by_key(|(_, via)| *via != Via::Udp);
        remotes
    }

    /// Whether it is for this target, or has been told of it since.
    pub fn is_for(&self, target: &Target) -> bool {
        *self.target == *target || *self.latest == *target
    }

    /// Whether it opens at an address that may be dead, and has others.
    fn races_addresses(&self, core: &Core) -> bool {
        self.address_untried
            && !core.connections.is_established()
            && self.latest.addresses.len() > 1
    }

    pub fn is_searching(&self) -> bool {
        self.probe.is_some()
    }

    pub fn on_tcp_since(&self, core: &Core) -> Option<Time> {
        self.upgrade.as_ref().filter(|_| core.path.active().via != Via::Udp).map(|it| it.started)
    }

    /// Takes news of where a silent server is.
    pub fn redirect(&mut self, core: &Core, cx: &Context, target: &Arc<Target>) {
        self.latest = target.clone();
        let (remotes, path) = (self.remotes(cx), core.path.active());
        let Some(probe) = &mut self.probe else { return };
        probe.redirect(cx.now, [vec![(path.remote, path.via)], remotes].concat());
    }

    pub(super) fn upgrade_probe(&self) -> Option<&Probe> {
        self.upgrade.as_ref()?.probe.as_deref()
    }

    pub(super) fn upgrade_start(&self, core: &Core, now: Time) -> Time {
        now.max(self.hold_down.until).max(core.opened_at + ANNOUNCE_AFTER)
    }

    pub(super) fn upgrade_round_at(&self, core: &Core, cx: &Context) -> Time {
        let upgrade = self.upgrade.as_ref().filter(|_| self.probe.is_none());
        upgrade.map_or(Time::NEVER, |upgrade| upgrade.round_at(core, cx))
    }

    fn on_better_path(&mut self, core: &mut Core, cx: &mut Context, remote: Remote) {
        // Without an ID to move under, it would stall for a probe. The next round tries again.
        let is_ready = core.keys.has_announcement(Progress::Accepted);
        let Some(path) = cx.host.route([remote]).filter(|_| is_ready) else { return };
        self.hold_down.on_upgrade(cx.now);
        cx.counters.path_upgrades += 1;
        self.move_to(core, cx, path);
    }

    /// The silence counts only from the repeated packet that leaves `at` this time.
    pub fn delay_probe(&mut self, core: &Core, at: Time) {
        self.probe_not_before = self.probe_not_before.max(at + probe_delay(core));
    }

    /// The server has been heard.
    pub(super) fn end_search(&mut self, cx: &mut Context) {
        if let Some(probe) = self.probe.take() {
            cx.searches.on_answered(probe.server, cx.now);
            probe.end(cx);
        }
    }

    pub fn stop_probes(&mut self, cx: &mut Context) {
        self.probe.take().into_iter().for_each(|probe| probe.end(cx));
        self.upgrade.iter_mut().for_each(|upgrade| upgrade.stop_probing(cx));
    }

    /// A new request should not wait out the backoff of a long silence.
    pub fn cut_backoff(&mut self, now: Time) {
        if let Some(probe) = &mut self.probe {
            probe.hasten(now + MIN_PROBE_DELAY);
        }
    }

    fn needs_new_id(&self, core: &Core, now: Time) -> bool {
        let long_silent = self.silent_since.is_some_and(|since| now - since >= REKEY_AFTER_SILENCE);
        core.keys.current.is_none() || (core.connections.is_established() && long_silent)
    }

    /// Only one of the two exists at a time.
    fn probe_with(&mut self, id: TunnelId) -> Option<&mut Probe> {
        let upgrade = self.upgrade.as_mut().and_then(|upgrade| upgrade.probe.as_deref_mut());
        self.probe.as_deref_mut().or(upgrade).filter(|probe| probe.has_id(id))
    }

    pub fn send_probes(&mut self, core: &mut Core, cx: &mut Context, sink: &mut dyn PacketSink) {
        let upgrade = self.upgrade.as_mut().and_then(|upgrade| upgrade.probe.as_mut());
        if let Some(probe) = upgrade.filter(|probe| cx.now >= probe.due()) {
            probe.send(cx, sink, None);
        }
        if self.probe.as_ref().is_none_or(|probe| cx.now < probe.due()) {
            return;
        }
        if self.needs_new_id(core, cx.now) && core.keys.announced.is_empty() {
            core.keys.announce(&mut cx.host, core.owner(), core.path.peer());
        }
        let question = Question {
            handle: core.handle,
            first_id: core.first_id,
            ephemeral: self.ephemeral,
            generation: core.keys.earliest(),
            abandon: core.keys.earliest() > 0,
            announcement: core.keys.announced.first().map(|held| held.announcement),
        };
        if let Some(probe) = &mut self.probe {
            probe.send(cx, sink, Some(question));
        }
    }

    fn on_answer(&mut self, core: &mut Core, cx: &mut Context, answered: Answered) {
        (self.newest_slot, self.address_untried) = (answered.cached.record.slot, false);
        match answered.verdict {
            Some(Verdict::Gone { quiet, full }) => {
                core.close_reason.get_or_insert(CloseReason::Gone { quiet, full });
                return;
            }
            Some(Verdict::Alive { floor, accepted }) => self.on_alive(core, cx, floor, accepted),
            Some(Verdict::Unopened) | None => {}
        }
        if answered.remote != (core.path.peer(), core.path.active().via)
            && let Some(path) = cx.host.route([answered.remote])
        {
            self.hold_down.on_fallback(cx.now);
            self.move_to(core, cx, path);
        }
    }

    fn on_alive(&mut self, core: &mut Core, cx: &mut Context, floor: u64, accepted: u64) {
        core.connections.on_server_answered(cx);
        let lacked_keys = core.keys.current.is_none();
        core.keys.skip_to(&mut cx.host, floor);
        core.keys.set_progress(accepted, Progress::Accepted);
        if !self.needs_new_id(core, cx.now) {
            return;
        }
        let before = core.keys.earliest();
        if self.rekey(core, cx) {
            core.set_up_again(cx);
        }
        if core.keys.current.is_some() && (lacked_keys || core.keys.earliest() > before) {
            self.silent_since = None;
            self.end_search(cx);
        } else if accepted == 0 && core.keys.announced.is_empty() {
            self.cut_backoff(cx.now);
        }
    }

    /// Changes every ID that was seen on the old path, so that the two cannot be linked.
    fn move_to(&mut self, core: &mut Core, cx: &mut Context, path: Path) {
        self.stop_probes(cx);
        let start = self.upgrade_start(core, cx.now);
        self.upgrade = (path.via != Via::Udp).then(|| Upgrade::starting_at(start));
        (self.gate_puzzle, self.probe_not_before) = (GatePuzzle::default(), Time::ZERO);
        let peer_changed = path.remote != core.path.peer();
        core.path.set_validated(path);
        core.on_new_path(cx);
        self.keepalive.on_move();
        if core.keys.current.as_ref().is_some_and(|current| current.used) {
            cx.counters.moves += 1;
            core.keys.retire(&mut cx.host);
            core.set_up_again(cx);
            self.silent_since = None;
            self.rekey(core, cx);
        }
        if peer_changed {
            core.update_gate(cx);
        }
    }
}

impl Tunnel {
    /// A gate's puzzle, a probe's answer or a punch. Only clients get these.
    pub fn on_reply(&mut self, cx: &mut Context, header: &Header, from: Path, packet: &mut [u8]) {
        let (core, Side::Client(client)) = (&mut self.core, &mut self.side) else { return };
        let is_opening = header.id == core.first_id && !core.connections.is_established();
        let is_search = client.probe.is_some();
        match (header.kind, client.probe_with(header.id)) {
            (Kind::Answer, _) if core.close_reason.is_some() => cx.counters.dropped_unknown += 1,
            (Kind::Answer, Some(_)) if packet.len() == PUNCH_PACKET => {
                client.upgrade.iter_mut().for_each(|upgrade| upgrade.on_punch(from.remote));
            }
            (_, Some(probe)) => {
                let Some(answered) = probe.on_packet(cx, header, from, packet) else { return };
                match is_search {
                    true => client.on_answer(core, cx, answered),
                    false => client.on_better_path(core, cx, answered.remote),
                }
                self.dispatch_outcomes(cx);
            }
            (Kind::Puzzle, None) if is_opening => {
                client.gate_puzzle.on_posed(cx, core.owner(), header.id, packet)
            }
            _ => cx.counters.dropped_unknown += 1,
        }
    }

    pub fn on_solved(&mut self, cx: &mut Context, job: &PuzzleJob, solution: Option<Solution>) {
        let (core, Side::Client(client)) = (&mut self.core, &mut self.side) else { return };
        let Some(id) = job.posed_for else {
            client.solver.solving = false;
            return client.solver.queue(solution);
        };
        if let Some(probe) = client.probe_with(id) {
            return probe.on_solved(cx.now, id, solution);
        }
        let solved = id == core.first_id && client.gate_puzzle.on_solved(solution);
        if solved && !core.connections.is_established() {
            core.resend_all(cx);
            self.dispatch_outcomes(cx);
            self.core.connections.resend_datagrams(cx);
        }
    }

    /// Follows a change in this host's addresses or routes, or with `new_port`, in its UDP port.
    /// True if the tunnel moved.
    pub fn reroute(&mut self, cx: &mut Context, new_port: bool) -> bool {
        let (core, Side::Client(client)) = (&mut self.core, &mut self.side) else { return false };
        let old = core.path.active();
        let usable =
            client.latest.addresses.iter().filter(|at| cx.config.may_call(&client.latest, at));
        let others = usable.map(|address| (*address, Via::Udp));
        let path = cx.host.route([(old.remote, old.via)].into_iter().chain(others)).unwrap_or(old);
        let moves = (new_port && old.via == Via::Udp) || path != old;
        if moves {
            client.move_to(core, cx, path);
            self.dispatch_outcomes(cx);
        } else {
            client.probe.iter_mut().for_each(|probe| _ = probe.reroute(cx, new_port));
            client.upgrade.iter_mut().for_each(|upgrade| upgrade.stop_probing(cx));
            client.cut_backoff(cx.now);
        }
        moves
    }
}
