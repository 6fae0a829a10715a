//! Reads a worker's sockets and inboxes, and gives each packet to the worker that it is for.

use super::handoff::Outbox;
use super::sources::Sources;
use super::{Port, PortCounters, Source};
use crate::ethernet;
use crate::gate::{Decision, Mark};
use crate::steering::Steering;
use foldhash::HashSet;
use minimalt_proto::wire::header::{Header, PUZZLE_PACKET};
use minimalt_proto::{Path, Time};
use std::net::SocketAddr;

const HANDOFF_BATCH: usize = 128;

#[derive(Debug, Clone, Copy)]
pub struct Arrival {
    pub path: Path,
    /// The gate has charged a budget for a key agreement. No other packet may cost one, not even
    /// one that was steered to a tunnel that has ended since.
    pub may_open: bool,
    /// The worker that read it, if that is where its tunnel would best live.
    pub reader: Option<u8>,
}

struct Router<'a, F> {
    worker: u8,
    steering: &'a Steering,
    outboxes: &'a mut [Option<Outbox>],
    sources: &'a mut Option<Sources>,
    counters: &'a mut PortCounters,
    /// Packets come in runs from one peer, which are noted once.
    last: Option<(Path, Source)>,
    deliver: F,
}

impl<F: FnMut(Arrival, &mut [u8])> Router<'_, F> {
    fn keep(&mut self, arrival: Arrival, source: Source, packet: &mut [u8]) {
        if let Some(sources) = self.sources
            && self.last.replace((arrival.path, source)) != self.last
        {
            sources.note(arrival.path, source);
        }
        (self.deliver)(arrival, packet);
    }

    /// `is_spread`: every worker reads a share of this source.
    fn route(
        &mut self,
        (owner, mark): (u8, Mark),
        path: Path,
        (source, is_spread): (Source, bool),
        packet: &mut [u8],
    ) {
        let reader = is_spread.then_some(self.worker);
        let owner = match mark {
            Mark::Known if owner == self.worker => owner,
            // Its tunnel may have moved here while the packet was in the ring.
            Mark::Known => self.steering.gate().owner_of(packet).unwrap_or(owner),
            _ => self.steering.crowding.place(reader, owner, self.outboxes.len() as u8),
        };
        let arrival = Arrival { path, may_open: mark == Mark::First, reader };
        match self.outboxes.get_mut(usize::from(owner)) {
            Some(Some(outbox)) => outbox.send(arrival, source, packet, self.counters),
            _ => self.keep(arrival, source, packet),
        }
    }
}

impl Port {
    /// Lends `deliver` one batch of this worker's packets from each source. True if more may wait.
    pub fn receive(&mut self, now: Time, deliver: impl FnMut(Arrival, &mut [u8])) -> bool {
        self.now = now;
        self.take_orders();
        let Self { worker, steering, outboxes, sources, counters, puzzles, .. } = self;
        let (worker, gate) = (*worker, steering.gate());
        let mut router =
            Router { worker, steering, outboxes, sources, counters, last: None, deliver };
        let mut more = false;
        for inbox in &mut self.inboxes {
            for _ in 0..HANDOFF_BATCH {
                let Some((arrival, source, packet)) = inbox.receive(&mut self.parcel) else {
                    break;
                };
                router.keep(arrival, source, packet);
            }
            more |= !inbox.is_empty();
        }
        for (xsk, queue) in &mut self.sockets {
            let source = Source::Xdp { device: queue.device, queue: xsk.socket.queue() as u16 };
            more |= xsk.receive(|frame| {
                router.counters.received_xdp += 1;
                let Some(steered) = ethernet::read(frame, queue.interface) else {
                    return router.counters.dropped_unreadable += 1;
                };
                let (path, packet) = (steered.path, &mut frame[steered.payload]);
                if steered.mark != Mark::Puzzle {
                    router.route(
                        (steered.owner, steered.mark),
                        path,
                        (source, queue.is_spread),
                        packet,
                    );
                } else if let Some(header) = Header::parse(packet) {
                    puzzles.push((path, gate.pose(now, path.remote, header.id)));
                }
            });
        }
        if self.udp_readable {
            self.udp_readable = self.udp.receive(|path, packet| {
                router.counters.received_udp += 1;
                match gate.decide(worker, now, path.remote, packet) {
                    Decision::Steer { worker, mark } => {
                        router.route((worker, mark), path, (Source::Kernel, true), packet);
                    }
                    Decision::Reply(puzzle) => puzzles.push((path, puzzle)),
                    Decision::Drop => {}
                }
            });
        }
        while let Some((path, puzzle)) = self.puzzles.pop() {
            self.send_puzzle(path, &puzzle);
        }
        self.outboxes.iter_mut().flatten().for_each(Outbox::announce);
        more || self.udp_readable
    }

    /// Answers a first packet that the gate let in, and that must be paid for after all.
    pub fn demand_puzzle(&mut self, path: Path, packet: &[u8]) {
        if let Some(header) = Header::parse(packet) {
            self.send_puzzle(path, &self.steering.gate().pose(self.now, path.remote, header.id));
        }
    }

    /// Has the gate judge a first packet as if nobody had its ID, and sends any puzzle.
    pub fn admits_as_new(&mut self, path: Path, packet: &[u8]) -> bool {
        match self.steering.gate().decide_as_new(self.now, path.remote, packet) {
            Decision::Steer { mark, .. } => return mark == Mark::First,
            Decision::Reply(puzzle) => self.send_puzzle(path, &puzzle),
            Decision::Drop => {}
        }
        false
    }

    /// The peers whose ports ICMP has called closed since the last call. Call it once a second.
    pub fn take_closed_ports(&mut self) -> HashSet<SocketAddr> {
        self.udp.take_closed_ports()
    }

    fn send_puzzle(&mut self, path: Path, puzzle: &[u8; PUZZLE_PACKET]) {
        self.udp.reserve(PUZZLE_PACKET).copy_from_slice(puzzle);
        self.add_to_batch(path, PUZZLE_PACKET);
    }
}
