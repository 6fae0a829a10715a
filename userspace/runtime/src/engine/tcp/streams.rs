//! The bytes that wait at each TCP connection, to be written or to make up a packet.

use foldhash::HashMap;
use minimalt_io::handover::Descriptor;
use minimalt_proto::Path;
use minimalt_proto::limits::MAX_PACKET;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;
use tokio::net::TcpStream;
use tokio::sync::Notify;

/// A tunnel takes the loss of what does not fit for congestion, which it is.
const MAX_WAITING_BYTES: usize = 256 * 1024;
const READ_BUFFER: usize = 16 * 1024;
const MAX_DIALLED: usize = 4096;
const FLUSH_CHECK: Duration = Duration::from_millis(2);
const FLUSH_CHECKS: u32 = 50;

#[derive(Default)]
pub(in crate::engine) struct Outbox {
    bytes: Mutex<Vec<u8>>,
    pub(super) ready: Notify,
    packets: AtomicU64,
    stream: Mutex<Weak<TcpStream>>,
    /// The start of a packet that has not all arrived.
    partial: Mutex<Vec<u8>>,
}

#[derive(Serialize, Deserialize)]
pub(in crate::engine) struct SavedStream {
    path: Path,
    socket: Descriptor,
    unsent: ByteBuf,
    partial: ByteBuf,
    packets: u64,
}

fn unless_blocked(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}

impl Outbox {
    /// How many it has been given.
    pub fn packets(&self) -> u64 {
        self.packets.load(Relaxed)
    }

    /// It counts as connected until the result is dropped.
    pub(super) fn connect(&self, stream: TcpStream) -> Arc<TcpStream> {
        let stream = Arc::new(stream);
        *self.stream.lock() = Arc::downgrade(&stream);
        stream
    }

    /// False once the stream has ended, or `on_packet` has returned false.
    pub(super) fn read_packets(
        &self,
        stream: &TcpStream,
        on_packet: &mut impl FnMut(&[u8]) -> bool,
    ) -> io::Result<bool> {
        let buffer = &mut *self.partial.lock();
        buffer.reserve_exact(READ_BUFFER - buffer.len());
        let has_ended = unless_blocked(stream.try_read_buf(buffer))? == Some(0);
        let mut rest = &buffer[..];
        while let Some((len, after)) = rest.split_first_chunk() {
            let len = usize::from(u16::from_be_bytes(*len));
            if !(1..=MAX_PACKET).contains(&len) {
                return Err(ErrorKind::InvalidData.into());
            }
            let Some((packet, after)) = after.split_at_checked(len) else { break };
            if !on_packet(packet) {
                return Ok(false);
            }
            rest = after;
        }
        buffer.drain(..buffer.len() - rest.len());
        Ok(!has_ended)
    }

    /// True if some are left.
    pub(super) fn write_packets(&self, stream: &TcpStream) -> io::Result<bool> {
        let bytes = &mut *self.bytes.lock();
        if !bytes.is_empty() {
            let written = unless_blocked(stream.try_write(bytes))?.unwrap_or(0);
            *bytes = bytes.split_off(written);
        }
        Ok(!bytes.is_empty())
    }
}

#[derive(Default)]
pub struct Streams(RwLock<HashMap<Path, Arc<Outbox>>>);

impl Streams {
    /// For a connection that was accepted. It takes the place of any with the same path.
    pub(super) fn open(&self, path: Path) -> Arc<Outbox> {
        let outbox = Arc::<Outbox>::default();
        self.0.write().insert(path, outbox.clone());
        outbox
    }

    /// If this returns an outbox, the caller must make its connection.
    pub(in crate::engine) fn open_if_absent(&self, path: Path) -> Option<Arc<Outbox>> {
        if self.0.read().contains_key(&path) {
            return None;
        }
        let mut all = self.0.write();
        let is_new = !all.contains_key(&path) && all.len() < MAX_DIALLED + super::MAX_ACCEPTED;
        is_new.then(|| all.entry(path).or_default().clone())
    }

    pub(super) fn close(&self, path: Path, outbox: &Arc<Outbox>) {
        let mut all = self.0.write();
        if all.get(&path).is_some_and(|held| Arc::ptr_eq(held, outbox)) {
            all.remove(&path);
        }
    }

    /// False if it is dropped.
    pub(in crate::engine) fn send(&self, path: Path, packet: &[u8]) -> bool {
        let all = self.0.read();
        let Some(outbox) = all.get(&path) else { return false };
        let mut bytes = outbox.bytes.lock();
        if bytes.len() >= MAX_WAITING_BYTES {
            return false;
        }
        if bytes.is_empty() {
            outbox.ready.notify_one();
        }
        bytes.extend_from_slice(&(packet.len() as u16).to_be_bytes());
        bytes.extend_from_slice(packet);
        outbox.packets.fetch_add(1, Relaxed);
        true
    }

    pub(in crate::engine) fn save(&self) -> io::Result<Vec<SavedStream>> {
        let all = self.0.read();
        let connected =
            all.iter().filter_map(|(path, it)| Some((*path, it, it.stream.lock().upgrade()?)));
        let save = |(path, outbox, stream): (_, &Arc<Outbox>, Arc<TcpStream>)| {
            Ok(SavedStream {
                path,
                socket: Descriptor(stream.as_fd().try_clone_to_owned()?),
                unsent: outbox.bytes.lock().clone().into(),
                partial: outbox.partial.lock().clone().into(),
                packets: outbox.packets(),
            })
        };
        connected.map(save).collect()
    }

    /// The caller must run the connection.
    pub(in crate::engine) fn restore(
        &self,
        SavedStream { path, socket, unsent, partial, packets }: SavedStream,
    ) -> io::Result<(Path, TcpStream, Arc<Outbox>)> {
        let (stream, outbox) = (TcpStream::from_std(socket.0.into())?, self.open(path));
        (*outbox.bytes.lock(), *outbox.partial.lock()) = (unsent.into_vec(), partial.into_vec());
        outbox.packets.store(packets, Relaxed);
        Ok((path, stream, outbox))
    }

    pub(in crate::engine) async fn flush(&self) {
        let is_waiting =
            |it: &Arc<Outbox>| it.stream.lock().strong_count() > 0 && !it.bytes.lock().is_empty();
        for _ in 0..FLUSH_CHECKS {
            if !self.0.read().values().any(is_waiting) {
                return;
            }
            tokio::time::sleep(FLUSH_CHECK).await;
        }
    }
}
