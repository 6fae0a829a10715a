//! Gives arriving packets to the endpoint, or to the worker that their tunnel has moved to.

use super::handshakes::Handshakes;
use super::platform::WorkerPlatform;
use crate::engine::{Node, WorkerCommand};
use foldhash::HashMap;
use minimalt_io::{Arrival, Port, PortCounters};
use minimalt_proto::wire::header::GateKey;
use minimalt_proto::{Endpoint, Received, Time};
use std::sync::Arc;
use std::time::Duration;

/// Far longer than a packet waits in any ring.
const FORWARD_FOR: Duration = Duration::from_secs(1);

/// Forwards what the gate steered here before it knew where a tunnel is.
pub(super) struct Forwarder<C> {
    node: Arc<Node<C>>,
    /// The IDs of tunnels that have left, with the worker that they went to, and when.
    moved: HashMap<GateKey, (usize, Time)>,
    pub counters: PortCounters,
}

impl<C> Forwarder<C> {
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

    fn new_home(&self, endpoint: &Endpoint, packet: &[u8]) -> Option<usize> {
        if self.moved.is_empty() {
            return None;
        }
        self.moved.get(&endpoint.unknown_id(packet)?).map(|(worker, _)| *worker)
    }

    /// As a command, so that it cannot overtake its tunnel.
    fn forward(&mut self, worker: usize, arrival: Arrival, packet: &[u8]) {
        match self.node.mailboxes[worker].try_send(WorkerCommand::Packet(arrival, packet.into())) {
            true => self.counters.handed_over += 1,
            false => self.counters.dropped_overflow += 1,
        }
    }
}

pub(super) struct Inbound<C> {
    pub handshakes: Handshakes,
    pub forwarder: Forwarder<C>,
}

impl<C> Inbound<C> {
    pub fn new(node: Arc<Node<C>>) -> Self {
        let forwarder =
            Forwarder { node, moved: HashMap::default(), counters: PortCounters::default() };
        Self { handshakes: Handshakes::new(), forwarder }
    }

    pub fn on_packet(&mut self, endpoint: &mut Endpoint, arrival: Arrival, packet: &mut [u8]) {
        if endpoint.needs_key_agreement(packet) {
            self.handshakes.defer(arrival, packet);
        } else if let Some(worker) = self.forwarder.new_home(endpoint, packet) {
            self.forwarder.forward(worker, arrival, packet);
        } else if endpoint.receive(arrival.origin, packet) == Received::IdCollision {
            // The gate took it for a known tunnel's, and has charged nothing.
            self.handshakes.defer(Arrival { may_open: false, ..arrival }, packet);
        }
    }

    /// True if more are waiting.
    pub fn run_handshakes(
        &mut self,
        worker: usize,
        endpoint: &mut Endpoint,
        port: &mut Port,
    ) -> bool {
        self.handshakes.run_some(|arrival, packet| {
            if let Some(id) = endpoint.unknown_id(packet) {
                let owner = endpoint
                    .platform::<WorkerPlatform>()
                    .table
                    .owner(id)
                    .filter(|owner| *owner != worker);
                if let Some(home) = self.forwarder.new_home(endpoint, packet).or(owner) {
                    return self.forwarder.forward(home, arrival, packet);
                }
                if !arrival.may_open {
                    return port.demand_puzzle(arrival.origin.path, packet);
                }
            }
            if endpoint.receive(arrival.origin, packet) == Received::IdCollision
                && port.admits_as_new(arrival.origin.path, packet)
            {
                endpoint.receive_first(arrival.origin, packet);
            }
        })
    }
}
