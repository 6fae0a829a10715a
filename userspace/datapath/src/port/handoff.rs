//! Carries packets from the worker that read them to the one that owns their tunnel.

use super::{Arrival, PortCounters, Source};
use minimalt_proto::limits::MAX_PACKET;
use mio::Waker;
use rtrb::{Consumer, Producer, RingBuffer};
use std::sync::Arc;

/// What goes with a packet. The bytes have a ring of their own, since their lengths differ widely.
struct Label {
    arrival: Arrival,
    source: Source,
    len: usize,
}

pub(super) struct Outbox {
    labels: Producer<Label>,
    bytes: Producer<u8>,
    waker: Arc<Waker>,
    unannounced: bool,
}

pub(super) struct Inbox {
    labels: Consumer<Label>,
    bytes: Consumer<u8>,
}

/// With room for this many standard packets. `waker` wakes the reader of the inbox.
pub(super) fn channel(packets: usize, waker: Arc<Waker>) -> (Outbox, Inbox) {
    let (labels, bytes) = (RingBuffer::new(packets), RingBuffer::new(packets * MAX_PACKET));
    (
        Outbox { labels: labels.0, bytes: bytes.0, waker, unannounced: false },
        Inbox { labels: labels.1, bytes: bytes.1 },
    )
}

impl Outbox {
    pub fn send(
        &mut self,
        arrival: Arrival,
        source: Source,
        packet: &[u8],
        counters: &mut PortCounters,
    ) {
        let is_sent = !self.labels.is_full()
            && self.bytes.push_entire_slice(packet).is_ok()
            && self.labels.push(Label { arrival, source, len: packet.len() }).is_ok();
        *if is_sent { &mut counters.handed_over } else { &mut counters.dropped_overflow } += 1;
        self.unannounced = true;
    }

    pub fn announce(&mut self) {
        if std::mem::take(&mut self.unannounced) {
            // An eventfd fails only once its worker has gone.
            let _ = self.waker.wake();
        }
    }
}

impl Inbox {
    /// The buffer holds the longest packet that a gate lets in.
    pub fn receive<'a>(&mut self, buffer: &'a mut [u8]) -> Option<(Arrival, Source, &'a mut [u8])> {
        let Label { arrival, source, len } = self.labels.pop().ok()?;
        self.bytes.pop_entire_slice(&mut buffer[..len]).expect("they were sent before their label");
        Some((arrival, source, &mut buffer[..len]))
    }

    pub fn is_empty(&self) -> bool {
        self.labels.is_empty()
    }
}
