//! Copies packets, still boxed, for `minimalt capture`.

use crate::engine::Captured;
use minimalt_proto::{Ecn, PacketSink, Path};
use std::time::SystemTime;
use tokio::sync::mpsc::Sender;
use tokio::sync::mpsc::error::TrySendError;

#[derive(Default)]
pub(super) struct Capture {
    sender: Option<Sender<Captured>>,
    pub dropped: u64,
}

impl Capture {
    pub fn start(&mut self, sender: Sender<Captured>) {
        self.sender = Some(sender);
    }

    pub fn is_on(&self) -> bool {
        self.sender.is_some()
    }

    pub fn copy(&mut self, path: Path, outgoing: bool, packet: &[u8]) {
        let Some(sender) = &self.sender else { return };
        // A relayed or accepted path has no local address of the peer's family.
        let path = match path.local.is_unspecified() && path.remote.is_ipv6() {
            true => Path { local: std::net::Ipv6Addr::UNSPECIFIED.into(), ..path },
            false => path,
        };
        match sender.try_send(Captured {
            at: SystemTime::now(),
            path,
            outgoing,
            bytes: packet.into(),
        }) {
            Ok(()) => {}
            Err(TrySendError::Full(_)) => self.dropped += 1,
            Err(TrySendError::Closed(_)) => self.sender = None,
        }
    }

    pub fn before<'a>(&'a mut self, sink: &'a mut dyn PacketSink) -> impl PacketSink + 'a {
        Tee { capture: self, sink, path: None, buffer: Vec::new() }
    }
}

struct Tee<'a> {
    capture: &'a mut Capture,
    sink: &'a mut dyn PacketSink,
    path: Option<Path>,
    buffer: Vec<u8>,
}

impl PacketSink for Tee<'_> {
    fn reserve(&mut self, path: Path, len: usize) -> &mut [u8] {
        self.path = Some(path);
        self.buffer.resize(len, 0);
        &mut self.buffer
    }

    fn commit(&mut self, len: usize, ecn: Ecn) {
        let (Some(path), packet) = (self.path, &self.buffer[..len]) else { return };
        self.capture.copy(path, true, packet);
        self.sink.reserve(path, len).copy_from_slice(packet);
        self.sink.commit(len, ecn);
    }

    fn punch(&mut self, path: Path, packet: &[u8], short_lived: bool) {
        self.capture.copy(path, true, packet);
        self.sink.punch(path, packet, short_lived);
    }

    fn end_batch(&mut self) {
        self.sink.end_batch();
    }
}
