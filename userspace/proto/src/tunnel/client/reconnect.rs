//! How a client finds its server again: after a silence, a move, or the erasure of its keys.

use super::Client;
use crate::context::Context;
use crate::probe::{Answered, GatePuzzle, Probe};
use crate::rekey::Progress;
use crate::tunnel::{CloseReason, Core, Side, Tunnel};
use crate::wire::header::{Header, Kind};
use crate::wire::probe::{Question, Verdict};
use crate::wire::puzzle::Solution;
use crate::{PacketSink, Path, PuzzleJob, Time};
use std::time::Duration;

/// A probe costs the server a key agreement, so ordinary loss must not cause one.
const MIN_PROBE_DELAY: Duration = Duration::from_millis(200);
/// If the server is alive and has still not been heard after this, the ID may be at fault.
const REKEY_AFTER_SILENCE: Duration = Duration::from_secs(1);

fn probe_delay(core: &Core) -> Duration {
    (2 * core.path.rtt.timeout()).max(MIN_PROBE_DELAY)
}

impl Client {
    pub(super) fn probe_at(&self, core: &Core) -> Time {
        if let Some(probe) = &self.probe {
            return probe.due;
        }
        let due = match self.silent_since {
            _ if core.keys.current.is_none() => Time::ZERO,
            Some(since) => since + probe_delay(core),
            None => Time::NEVER,
        };
        due.max(self.probe_not_before)
    }

    pub(super) fn start_probe_if_due(&mut self, core: &Core, cx: &mut Context) {
        if self.probe.is_none() && cx.now >= self.probe_at(core) {
            let (target, delay) = (self.target.clone(), probe_delay(core));
            self.probe = Probe::new(cx, core.owner(), target, core.path.active(), delay).ok();
            let may_be_dead = self.address_untried && !core.connections.is_established();
            if let Some(probe) = self.probe.as_mut().filter(|_| may_be_dead) {
                // The first packets are already trying this address.
                probe.skip_address();
            }
            self.probe_not_before = cx.now + MIN_PROBE_DELAY;
            self.silent_since.get_or_insert(cx.now);
        }
    }

    /// The silence counts only from the repeated packet that leaves `at` this time.
    pub fn delay_probe(&mut self, core: &Core, at: Time) {
        self.probe_not_before = self.probe_not_before.max(at + probe_delay(core));
    }

    pub fn stop_probing(&mut self, cx: &mut Context) {
        if let Some(probe) = self.probe.take() {
            probe.end(&mut cx.host);
        }
    }

    /// A new request should not wait out the backoff of a long silence.
    pub fn cut_backoff(&mut self, now: Time) {
        if let Some(probe) = &mut self.probe {
            probe.due = probe.due.min(now + MIN_PROBE_DELAY);
        }
    }

    fn needs_new_id(&self, core: &Core, now: Time) -> bool {
        let long_silent = self.silent_since.is_some_and(|since| now - since >= REKEY_AFTER_SILENCE);
        core.keys.current.is_none() || (core.connections.is_established() && long_silent)
    }

    pub fn send_probe(&mut self, core: &mut Core, cx: &mut Context, sink: &mut dyn PacketSink) {
        if self.probe.as_ref().is_none_or(|probe| cx.now < probe.due) {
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
        if answered.address != core.path.peer()
            && let Some(path) = cx.host.route([answered.address])
        {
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
            self.stop_probing(cx);
        } else if accepted == 0 && core.keys.announced.is_empty() {
            self.cut_backoff(cx.now);
        }
    }

    /// Changes every ID that was seen on the old path, so that the two cannot be linked.
    fn move_to(&mut self, core: &mut Core, cx: &mut Context, path: Path) {
        self.stop_probing(cx);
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
    /// A gate's puzzle or a probe's answer. Only clients get these.
    pub fn on_reply(&mut self, cx: &mut Context, header: &Header, from: Path, packet: &mut [u8]) {
        let (core, Side::Client(client)) = (&mut self.core, &mut self.side) else { return };
        let is_opening = header.id == core.first_id && !core.connections.is_established();
        let probe = client.probe.as_mut().filter(|probe| probe.id() == header.id);
        match (header.kind, probe) {
            (Kind::Answer, _) if core.close_reason.is_some() => cx.counters.dropped_unknown += 1,
            (kind, Some(probe)) => {
                let Some(answered) = probe.on_packet(cx, kind, from, packet) else { return };
                client.on_answer(core, cx, answered);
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
        match (job.posed_for, &mut client.probe) {
            (None, _) => {
                client.solver.solving = false;
                client.solver.queue(solution);
            }
            (Some(id), Some(probe)) if id == probe.id() => probe.on_solved(cx.now, solution),
            (Some(id), _) => {
                let solved = id == core.first_id && client.gate_puzzle.on_solved(solution);
                if solved && !core.connections.is_established() {
                    core.resend_all(cx);
                    self.dispatch_outcomes(cx);
                    self.core.connections.resend_datagrams(cx);
                }
            }
        }
    }

    /// Follows a change in this host's addresses or routes, or with `new_port`, in its port.
    /// True if the tunnel moved.
    pub fn reroute(&mut self, cx: &mut Context, new_port: bool) -> bool {
        let (core, Side::Client(client)) = (&mut self.core, &mut self.side) else { return false };
        let old = core.path.active();
        let remotes = [old.remote].into_iter().chain(client.target.addresses.iter().copied());
        let path = cx.host.route(remotes).unwrap_or(old);
        let moves = new_port || path != old;
        if moves {
            client.move_to(core, cx, path);
            self.dispatch_outcomes(cx);
        } else {
            client.cut_backoff(cx.now);
        }
        moves
    }
}
