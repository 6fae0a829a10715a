//! Packets are built in place into a batch for one path, which goes to the first carrier that takes it.

use super::Port;
use crate::carrier::{Batch, Carrier};
use minimalt_proto::limits::MAX_JUMBO_PACKET;
use minimalt_proto::{Ecn, PacketSink, Path, Via};

/// Below the size limit of one IP packet in either family, which applies to a GSO batch too.
const MAX_BATCH_BYTES: usize = 65_000;

pub(super) struct SendBuffer {
    /// The batch, and behind it the packet that is being built.
    bytes: Box<[u8]>,
    len: usize,
    /// The batch's path, mark and segment length, unless it is empty.
    batch: Option<(Path, Ecn, usize)>,
    reserved: Option<Path>,
}

impl SendBuffer {
    pub fn new() -> Self {
        let bytes = vec![0; MAX_BATCH_BYTES + MAX_JUMBO_PACKET].into();
        Self { bytes, len: 0, batch: None, reserved: None }
    }

    fn can_append(&self, path: Path, ecn: Ecn, len: usize, max_segments: usize) -> bool {
        self.batch.is_none_or(|(batch_path, batch_ecn, segment_len)| {
            (batch_path, batch_ecn) == (path, ecn)
                && self.len.is_multiple_of(segment_len)
                && len <= segment_len
                && self.len + len <= MAX_BATCH_BYTES
                && self.len < max_segments * segment_len
        })
    }
}

impl Port {
    /// Sends what has been committed.
    pub fn flush(&mut self) {
        self.end_batch();
        self.carriers.iter_mut().for_each(|(_, carrier)| carrier.flush());
    }

    /// Whether packets wait for another [`Self::flush`], for which no event will come.
    pub fn is_stalled(&self) -> bool {
        self.carriers.iter().any(|(_, carrier)| carrier.is_stalled())
    }
}

impl PacketSink for Port {
    fn reserve(&mut self, path: Path, len: usize) -> &mut [u8] {
        self.outgoing.reserved = Some(path);
        &mut self.outgoing.bytes[self.outgoing.len..][..len]
    }

    fn commit(&mut self, len: usize, ecn: Ecn) {
        let path = self.outgoing.reserved.take().expect("a packet was reserved");
        if !self.outgoing.can_append(path, ecn, len, self.udp.max_segments()) {
            let start = self.outgoing.len;
            self.end_batch();
            self.outgoing.bytes.copy_within(start..start + len, 0);
        }
        self.outgoing.batch.get_or_insert((path, ecn, len));
        self.outgoing.len += len;
    }

    fn punch(&mut self, path: Path, packet: &[u8], short_lived: bool) {
        match short_lived {
            true => self.udp.send_short_lived(path, packet),
            false => self.udp.send_one(path, packet),
        }
    }

    fn end_batch(&mut self) {
        let Some((path, ecn, segment_len)) = self.outgoing.batch.take() else { return };
        let bytes = &self.outgoing.bytes[..std::mem::take(&mut self.outgoing.len)];
        let source_port = self.udp.address().port();
        let batch = Batch {
            path,
            source_port,
            ecn,
            ingress: None,
            segment_len,
            bytes,
            udp_is_busy: &|| false,
        };
        if path.via != Via::Udp {
            self.carriers.iter_mut().any(|(_, carrier)| carrier.send(self.now, &batch));
            return;
        }
        if let Some(cache) = &self.ingress {
            let udp_is_busy = &|| self.udp.has_queued();
            let batch = Batch { ingress: cache.get(path), udp_is_busy, ..batch };
            if self.carriers.iter_mut().any(|(_, carrier)| carrier.send(self.now, &batch)) {
                return;
            }
            // This batch must not overtake those that other carriers have queued.
            self.carriers.iter_mut().for_each(|(_, carrier)| carrier.flush());
        }
        self.udp.send(self.now, &batch);
    }
}
