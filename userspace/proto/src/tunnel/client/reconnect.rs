//! How a client finds its server again: after silence, a move, or the erasure of its keys.

use super::Client;
use crate::context::Context;
use crate::probe::{GatePuzzle, Probe};
use crate::rekey::Progress;
use crate::tunnel::path::Paths;
use crate::tunnel::{CloseReason, Link, Side, Tunnel};
use crate::wire::header::{Header, Kind};
use crate::wire::probe::{Question, Verdict};
use crate::wire::puzzle::{Puzzle, Solution};
use crate::{PacketSink, Path, PuzzleJob, Time};
use std::time::Duration;

/// A probe costs the server a key agreement, so ordinary loss must not cause one.
const MIN_PROBE_DELAY: Duration = Duration::from_millis(200);
/// If the server is alive and has still not been heard after this, the ID may be at fault.
const REKEY_AFTER_SILENCE: Duration = Duration::from_secs(1);

fn probe_delay(link: &Link) -> Duration {
    (2 * link.recovery.rtt.timeout()).max(MIN_PROBE_DELAY)
}

impl Client {
    pub(super) fn probe_at(&self, link: &Link) -> Time {
        if let Some(probe) = &self.probe {
            return probe.due;
        }
        let due = match self.silent_since {
            _ if link.keys.current.is_none() => Time::ZERO,
            Some(since) => since + probe_delay(link),
            None => Time::NEVER,
        };
        due.max(self.probe_not_before)
    }

    pub(super) fn start_probe_if_due(&mut self, link: &Link, cx: &mut Context) {
        if self.probe.is_none() && cx.now >= self.probe_at(link) {
            let (target, delay) = (self.target.clone(), probe_delay(link));
            self.probe = Probe::new(cx, link.owner(), target, link.paths.active().0, delay).ok();
            if let Some(probe) =
                self.probe.as_mut().filter(|_| self.address_untried && !self.opened)
            {
                // The first packets are trying this one.
                probe.skip_address();
            }
            self.probe_not_before = cx.now + MIN_PROBE_DELAY;
            self.silent_since.get_or_insert(cx.now);
        }
    }

    pub fn stop_probing(&mut self, cx: &mut Context) {
        if let Some(probe) = self.probe.take() {
            probe.end(cx);
        }
    }

    /// A new request should not wait out the backoff of a long silence.
    pub fn hurry(&mut self, now: Time) {
        if let Some(probe) = &mut self.probe {
            probe.due = probe.due.min(now + MIN_PROBE_DELAY);
        }
    }

    fn needs_new_id(&self, link: &Link, now: Time) -> bool {
        let long_silent = self.silent_since.is_some_and(|since| now - since >= REKEY_AFTER_SILENCE);
        link.keys.current.is_none() || (self.opened && long_silent)
    }

    pub fn send_probe(&mut self, link: &mut Link, cx: &mut Context, sink: &mut dyn PacketSink) {
        if self.probe.as_ref().is_none_or(|probe| cx.now < probe.due) {
            return;
        }
        if self.needs_new_id(link, cx.now) && link.keys.announced.is_empty() {
            link.keys.announce(cx, link.owner(), link.paths.peer());
        }
        let question = Question {
            handle: link.handle,
            first_id: self.first_id,
            ephemeral: self.ephemeral,
            generation: link.keys.earliest(),
            abandon: link.keys.earliest() > 0,
            announcement: link.keys.announced.first().map(|held| held.announcement),
        };
        if let Some(probe) = &mut self.probe {
            probe.send(cx, sink, Some(question));
        }
    }

    fn on_answer(&mut self, link: &mut Link, cx: &mut Context, from: Path, packet: &mut [u8]) {
        let Some(answered) = self.probe.as_mut().and_then(|p| p.on_answer(cx, from.remote, packet))
        else {
            return;
        };
        (self.slot, self.address_untried) = (answered.known.record.slot, false);
        match answered.verdict {
            Some(Verdict::Gone { quiet, full }) => {
                link.close_reason.get_or_insert(CloseReason::Gone { quiet, full });
                return;
            }
            Some(Verdict::Alive { floor, accepted }) => self.on_alive(link, cx, floor, accepted),
            Some(Verdict::Unopened) | None => {}
        }
        if answered.address != link.paths.peer()
            && let Some(path) = cx.host.route([answered.address])
        {
            self.move_to(link, cx, path);
        }
    }

    fn on_alive(&mut self, link: &mut Link, cx: &mut Context, floor: u64, accepted: u64) {
        self.on_opened(link, cx);
        let was_stranded = link.keys.current.is_none();
        link.keys.skip_to(cx, floor);
        if let Some(held) = link.keys.find_announced(accepted) {
            held.progress = Progress::Accepted;
        }
        if !self.needs_new_id(link, cx.now) {
            return;
        }
        let before = link.keys.earliest();
        if self.rekey(link, cx) {
            link.set_up_again(cx);
        }
        if link.keys.current.is_some() && (was_stranded || link.keys.earliest() > before) {
            self.silent_since = None;
            self.stop_probing(cx);
        } else if accepted == 0 && link.keys.announced.is_empty() {
            self.hurry(cx.now);
        }
    }

    /// Nothing that was seen on the old path is ever sent on the new one.
    fn move_to(&mut self, link: &mut Link, cx: &mut Context, path: Path) {
        self.stop_probing(cx);
        (self.gate_puzzle, self.probe_not_before) = (GatePuzzle::default(), Time::ZERO);
        let peer_changed = path.remote != link.paths.peer();
        link.paths = Paths::trusted(path);
        link.on_new_path(cx, path);
        if link.keys.current.as_ref().is_some_and(|current| current.used) {
            cx.counters.moves += 1;
            link.keys.retire(cx);
            link.set_up_again(cx);
            self.silent_since = None;
            self.rekey(link, cx);
        }
        if peer_changed {
            link.follow(cx, path.remote);
        }
    }
}

impl Tunnel {
    /// A puzzle or an answer, which only clients get.
    pub fn on_stateless(
        &mut self,
        cx: &mut Context,
        header: &Header,
        from: Path,
        packet: &mut [u8],
    ) {
        let (link, Side::Client(client)) = (&mut self.link, &mut self.side) else { return };
        let probe = client.probe.as_mut().filter(|probe| probe.id() == header.id);
        let puzzle = match (header.kind, probe) {
            (Kind::Answer, Some(_)) if link.close_reason.is_none() => {
                client.on_answer(link, cx, from, packet);
                return self.settle(cx);
            }
            (Kind::Puzzle, Some(probe)) => &mut probe.puzzle,
            (Kind::Puzzle, None) if header.id == client.first_id && !client.opened => {
                &mut client.gate_puzzle
            }
            _ => return cx.counters.dropped_unknown += 1,
        };
        puzzle.on_posed(cx, link.owner(), header.id, Puzzle::from_packet(packet));
    }

    pub fn on_solved(&mut self, cx: &mut Context, job: &PuzzleJob, solution: Option<Solution>) {
        let (link, Side::Client(client)) = (&mut self.link, &mut self.side) else { return };
        match (job.posed_for, &mut client.probe) {
            (None, _) => client.on_puzzle_solved(solution),
            (Some(id), Some(probe)) if id == probe.id() => probe.on_solved(cx.now, solution),
            (Some(id), _) => {
                if id == client.first_id && client.gate_puzzle.on_solved(solution) && !client.opened
                {
                    link.recovery.resend_all(cx.now, &mut cx.outcomes);
                    self.settle(cx);
                    self.link.connections.resend_datagrams(cx);
                }
            }
        }
    }

    /// Follows a change in this host's addresses or routes, or with `new_port`, in its port.
    /// True if the tunnel moved.
    pub fn reroute(&mut self, cx: &mut Context, new_port: bool) -> bool {
        let (link, Side::Client(client)) = (&mut self.link, &mut self.side) else { return false };
        let old = link.paths.active().0;
        let mut remotes = [old.remote].into_iter().chain(client.target.addresses.iter().copied());
        let path = remotes.find_map(|remote| cx.host.route([remote])).unwrap_or(old);
        let moves = new_port || path != old;
        if moves {
            client.move_to(link, cx, path);
            self.settle(cx);
        } else {
            client.hurry(cx.now);
        }
        moves
    }
}
