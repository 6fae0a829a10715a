//! Gives arriving packets to the endpoint, or to the worker that has their tunnel after all.

use super::Worker;
use super::handshakes::Handshakes;
use super::platform::WorkerPlatform;
use crate::shared::{Mail, Shared};
use foldhash::HashMap;
use minimalt_io::{Arrival, PortCounters};
use minimalt_proto::wire::header::GateKey;
use minimalt_proto::{Endpoint, Received, Time};
use std::time::Duration;

/// Far longer than a packet waits in any ring.
const FORWARD_FOR: Duration = Duration::from_secs(1);

/// Forwards what the gate steered here before it knew where a tunnel is.
#[derive(Default)]
pub(super) struct Stragglers {
    /// The IDs of tunnels that have left, with the worker that they went to, and when.
    moved: HashMap<GateKey, (usize, Time)>,
    forwarded: u64,
    dropped: u64,
}

impl Stragglers {
    pub fn on_departure(&mut self, ids: Vec<GateKey>, worker: usize, now: Time) {
        self.moved.extend(ids.into_iter().map(|id| (id, (worker, now))));
    }

    /// So that no packet goes round in a circle.
    pub fn on_arrival(&mut self, ids: &[GateKey]) {
        ids.iter().for_each(|id| _ = self.moved.remove(id));
    }

    pub fn forget_old(&mut self, now: Time) {
        self.moved.retain(|_, (_, left_at)| now - *left_at < FORWARD_FOR);
        self.moved.shrink_to_fit();
    }

    pub fn add_to(&self, mut counters: PortCounters) -> PortCounters {
        counters.handed_over += self.forwarded;
        counters.dropped_overflow += self.dropped;
        counters
    }

    fn new_home(&self, endpoint: &Endpoint, packet: &[u8]) -> Option<usize> {
        if self.moved.is_empty() {
            return None;
        }
        self.moved.get(&endpoint.unknown_id(packet)?).map(|(worker, _)| *worker)
    }

    /// By mail, so that it cannot overtake its tunnel.
    fn forward(&mut self, shared: &Shared, worker: usize, arrival: Arrival, packet: &[u8]) {
        match shared.mailboxes[worker].try_send(Mail::Packet(arrival, packet.into())) {
            Ok(()) => self.forwarded += 1,
            Err(_) => self.dropped += 1,
        }
    }
}

struct Dispatch<'a> {
    shared: &'a Shared,
    endpoint: &'a mut Endpoint,
    handshakes: &'a mut Handshakes,
    stragglers: &'a mut Stragglers,
}

impl Dispatch<'_> {
    fn take(&mut self, arrival: Arrival, packet: &mut [u8]) {
        if self.endpoint.needs_key_agreement(packet) {
            self.handshakes.defer(arrival, packet);
        } else if let Some(worker) = self.stragglers.new_home(self.endpoint, packet) {
            self.stragglers.forward(self.shared, worker, arrival, packet);
        } else if self.endpoint.receive_read_by(arrival.reader, arrival.path, packet)
            == Received::IdCollision
        {
            // The gate took it for a known tunnel's, and has charged nothing.
            self.handshakes.defer(Arrival { may_open: false, ..arrival }, packet);
        }
    }
}

impl Worker {
    /// Returns the bytes read, and whether more may wait.
    pub(super) fn receive_packets(&mut self) -> (usize, bool) {
        let Self { shared, endpoint, handshakes, stragglers, .. } = self;
        let (mut dispatch, mut received) =
            (Dispatch { shared, endpoint, handshakes, stragglers }, 0);
        let more = self.port.receive(self.now, |arrival, packet| {
            received += packet.len();
            self.tap.copy(arrival.path, false, packet);
            dispatch.take(arrival, packet);
        });
        (received, more | self.run_handshakes())
    }

    pub(super) fn on_forwarded_packet(&mut self, arrival: Arrival, packet: &mut [u8]) {
        let Self { shared, endpoint, handshakes, stragglers, .. } = self;
        Dispatch { shared, endpoint, handshakes, stragglers }.take(arrival, packet);
    }

    /// True if more are waiting.
    fn run_handshakes(&mut self) -> bool {
        self.handshakes.run_some(|arrival, packet| {
            if let Some(id) = self.endpoint.unknown_id(packet) {
                let owner = self
                    .endpoint
                    .platform::<WorkerPlatform>()
                    .table
                    .owner(id)
                    .filter(|owner| *owner != self.index);
                if let Some(worker) = self.stragglers.new_home(&self.endpoint, packet).or(owner) {
                    return self.stragglers.forward(&self.shared, worker, arrival, packet);
                }
                if !arrival.may_open {
                    return self.port.demand_puzzle(arrival.path, packet);
                }
            }
            if self.endpoint.receive_read_by(arrival.reader, arrival.path, packet)
                == Received::IdCollision
                && self.port.admits_as_new(arrival.path, packet)
            {
                self.endpoint.receive_first(arrival.reader, arrival.path, packet);
            }
        })
    }
}
