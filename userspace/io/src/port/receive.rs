//! Reads a worker's carriers and inboxes, and gives each packet to the worker that it is for.

use super::{Arrival, Port};
use crate::carrier::{Carrier, Received};
use crate::gate::{Decision, Mark};
use minimalt_proto::wire::header::{Header, PUZZLE_PACKET};
use minimalt_proto::{Ecn, Origin, PacketSink, Path, Time};

const PACKETS_PER_INBOX: usize = 128;

impl Port {
    /// Passes `deliver` one batch of this worker's packets from each carrier and inbox. True if more
    /// may be waiting.
    pub fn receive(&mut self, now: Time, mut deliver: impl FnMut(Arrival, &mut [u8])) -> bool {
        self.now = now;
        self.apply_carrier_changes();
        let (worker, gate) = (self.worker, self.steering.gate());
        // Packets come in runs from one peer, and only the first of a run updates the cache.
        let mut last = None;
        let mut keep = |arrival: Arrival, ingress, packet: &mut [u8]| {
            if let Some(cache) = &mut self.ingress
                && last.replace((arrival.origin.path, ingress)) != last
            {
                cache.set(arrival.origin.path, ingress);
            }
            deliver(arrival, packet);
        };

        let mut more = false;
        for inbox in &mut self.inboxes {
            more |= inbox.receive(PACKETS_PER_INBOX, &mut self.inbox_buffer, &mut keep);
        }
        let mut route = |Received { path, ecn, bytes, admitted, ingress, is_spread }: Received| {
            let (owner, mark) = match admitted {
                Some(verdict) => verdict,
                None => match gate.decide(worker, now, path.remote, bytes) {
                    Decision::Steer { worker, mark } => (worker, mark),
                    Decision::Reply(puzzle) => return self.puzzles.push((path, puzzle)),
                    Decision::Drop => return,
                },
            };
            let reader = is_spread.then_some(worker);
            let owner = match mark {
                Mark::Known if owner == worker => owner,
                // Its tunnel may have moved here while the packet was in the ring.
                Mark::Known => Header::parse(bytes)
                    .and_then(|header| gate.owner(header.gate_key()))
                    .unwrap_or(owner),
                Mark::First | Mark::Follower => {
                    self.steering.choose_worker(reader, owner, self.outboxes.len() as u8)
                }
                Mark::Puzzle => {
                    let puzzle = gate.puzzle_for(now, path.remote, bytes);
                    return self.puzzles.extend(puzzle.map(|puzzle| (path, puzzle)));
                }
            };
            let arrival =
                Arrival { origin: Origin { path, ecn, reader }, may_open: mark == Mark::First };
            match self.outboxes.get_mut(usize::from(owner)) {
                Some(Some(outbox)) => outbox.send(arrival, ingress, bytes, &mut self.counters),
                _ => keep(arrival, ingress, bytes),
            }
        };
        for (_, carrier) in &mut self.carriers {
            more |= carrier.receive(&mut route);
        }
        more |= self.udp.receive(&mut route);

        while let Some((path, puzzle)) = self.puzzles.pop() {
            self.send_puzzle(path, &puzzle);
        }
        self.outboxes.iter_mut().flatten().for_each(|outbox| outbox.wake_reader());
        more
    }

    /// Sends a puzzle for a first packet that the gate admitted without charging a budget.
    pub fn demand_puzzle(&mut self, path: Path, packet: &[u8]) {
        if let Some(puzzle) = self.steering.gate().puzzle_for(self.now, path.remote, packet) {
            self.send_puzzle(path, &puzzle);
        }
    }

    /// Has the gate judge a first packet as if its ID were unknown, and sends any puzzle.
    pub fn admits_as_new(&mut self, path: Path, packet: &[u8]) -> bool {
        match self.steering.gate().decide_as_new(self.now, path.remote, packet) {
            Decision::Steer { mark, .. } => return mark == Mark::First,
            Decision::Reply(puzzle) => self.send_puzzle(path, &puzzle),
            Decision::Drop => {}
        }
        false
    }

    fn send_puzzle(&mut self, path: Path, puzzle: &[u8; PUZZLE_PACKET]) {
        self.reserve(path, PUZZLE_PACKET).copy_from_slice(puzzle);
        self.commit(PUZZLE_PACKET, Ecn::NotEct);
    }
}
