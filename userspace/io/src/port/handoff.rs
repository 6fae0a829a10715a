//! Carries packets from the worker that read them to the one that owns their tunnel.

use super::Arrival;
use crate::carrier::{Ingress, PortCounters};
use minimalt_proto::limits::MAX_PACKET;
use mio::Waker;
use rtrb::{Consumer, Producer, RingBuffer};
use std::sync::Arc;

/// The packets' bytes have a ring of their own, since their lengths differ widely.
struct Metadata {
    arrival: Arrival,
    ingress: Option<Ingress>,
    len: usize,
}

pub(super) struct Outbox {
    metadata: Producer<Metadata>,
    bytes: Producer<u8>,
    waker: Arc<Waker>,
    needs_wake: bool,
}

pub(super) struct Inbox {
    metadata: Consumer<Metadata>,
    bytes: Consumer<u8>,
}

/// With room for this many standard packets. `waker` wakes the reader of the inbox.
pub(super) fn channel(packets: usize, waker: Arc<Waker>) -> (Outbox, Inbox) {
    let (metadata, bytes) = (RingBuffer::new(packets), RingBuffer::new(packets * MAX_PACKET));
    (
        Outbox { metadata: metadata.0, bytes: bytes.0, waker, needs_wake: false },
        Inbox { metadata: metadata.1, bytes: bytes.1 },
    )
}

impl Outbox {
    pub fn send(
        &mut self,
        arrival: Arrival,
        ingress: Option<Ingress>,
        packet: &[u8],
        counters: &mut PortCounters,
    ) {
        let is_sent = !self.metadata.is_full()
            && self.bytes.push_entire_slice(packet).is_ok()
            && self.metadata.push(Metadata { arrival, ingress, len: packet.len() }).is_ok();
        *if is_sent { &mut counters.handed_over } else { &mut counters.dropped_overflow } += 1;
        self.needs_wake = true;
    }

    pub fn wake_reader(&mut self) {
        if std::mem::take(&mut self.needs_wake) {
            // An eventfd fails only once its worker has gone.
            let _ = self.waker.wake();
        }
    }
}

impl Inbox {
    /// Passes up to `limit` packets to `deliver`, in `buffer`, which must hold the longest packet
    /// that a gate admits. True if more are waiting.
    pub fn receive(
        &mut self,
        limit: usize,
        buffer: &mut [u8],
        mut deliver: impl FnMut(Arrival, Option<Ingress>, &mut [u8]),
    ) -> bool {
        let waiting = std::iter::from_fn(|| self.metadata.pop().ok());
        for Metadata { arrival, ingress, len } in waiting.take(limit) {
            self.bytes.pop_entire_slice(&mut buffer[..len]).expect("the bytes are pushed first");
            deliver(arrival, ingress, &mut buffer[..len]);
        }
        !self.metadata.is_empty()
    }
}
