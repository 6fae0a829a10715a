//! A connection that carries only datagrams, which a worker holds for other threads.

use minimalt_proto::Path;
use minimalt_proto::limits::MAX_PACKET;
use minimalt_rpc::Refusal;
use parking_lot::Mutex;
use std::sync::Arc;
use tokio::sync::SetOnce;

const MAX_WAITING_BYTES: usize = 1024 * MAX_PACKET;

/// A tunnel's path, and whether the peer has proved that it receives there.
#[derive(Clone, Copy)]
pub struct Sender {
    pub path: Path,
    pub is_validated: bool,
}

/// It runs on the worker's thread, with each datagram's function and payload.
pub type OnDatagram = Box<dyn FnMut(Sender, u16, &[u8]) + Send>;

#[derive(Default)]
struct Outbox {
    datagrams: Vec<(u16, Vec<u8>)>,
    bytes: usize,
    /// `None` until a worker has the link, and once it has ended.
    wake: Option<Box<dyn Fn() + Send>>,
}

#[derive(Clone, Default)]
pub struct Link(Arc<(Mutex<Outbox>, SetOnce<Refusal>)>);

impl Link {
    /// False if it is dropped, because too many wait or the link has ended.
    pub fn send(&self, function: u16, payload: Vec<u8>) -> bool {
        let outbox = &mut *self.0.0.lock();
        if outbox.bytes >= MAX_WAITING_BYTES || self.has_ended() {
            return false;
        }
        if let Some(wake) = outbox.wake.as_ref().filter(|_| outbox.datagrams.is_empty()) {
            wake();
        }
        outbox.bytes += payload.len() + size_of::<(u16, Vec<u8>)>();
        outbox.datagrams.push((function, payload));
        true
    }

    pub(super) fn set_waker(&self, wake: impl Fn() + Send + 'static) {
        self.0.0.lock().wake = Some(Box::new(wake));
    }

    pub(super) fn take_waiting(&self) -> Vec<(u16, Vec<u8>)> {
        let outbox = &mut *self.0.0.lock();
        outbox.bytes = 0;
        std::mem::take(&mut outbox.datagrams)
    }

    /// Only the first reason is kept.
    pub fn end(&self, why: Refusal) {
        let _ = self.0.1.set(why);
        self.0.0.lock().wake.take().into_iter().for_each(|wake| wake());
    }

    pub fn has_ended(&self) -> bool {
        self.0.1.initialized()
    }

    pub async fn ended(&self) -> Refusal {
        self.0.1.wait().await.clone()
    }
}
