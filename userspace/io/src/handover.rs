//! Passes values that hold descriptors to another process, in the encoding of
//! [`minimalt_proto::snapshot`].

#![allow(unsafe_code, reason = "serde cannot carry the lifetime of a borrowed descriptor")]

use crate::descriptors::{self, MAX_IN_MESSAGE};
use foldhash::{HashMap, HashSet};
use minimalt_proto::snapshot;
use minimalt_sodium::SecretBuffer;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::any::Any;
use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

/// What goes with the bytes of the message that is being encoded.
#[derive(Default)]
struct Outgoing {
    descriptors: Vec<RawFd>,
    shared: HashSet<usize>,
}

#[derive(Default)]
struct Incoming {
    descriptors: Vec<Option<OwnedFd>>,
    shared: HashMap<usize, Arc<dyn Any + Send + Sync>>,
}

thread_local! {
    static OUTGOING: RefCell<Outgoing> = RefCell::default();
    static INCOMING: RefCell<Incoming> = RefCell::default();
}

/// For `#[serde(with)]`. The descriptor must belong to the value that is sent, or outlive it.
pub mod descriptor {
    use super::*;

    pub fn serialize<S: Serializer>(value: &impl AsFd, to: S) -> Result<S::Ok, S::Error> {
        let index = OUTGOING.with_borrow_mut(|Outgoing { descriptors, .. }| {
            descriptors.push(value.as_fd().as_raw_fd());
            descriptors.len() - 1
        });
        index.serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>, T: From<OwnedFd>>(
        from: D,
    ) -> Result<T, D::Error> {
        let index = usize::deserialize(from)?;
        let taken = INCOMING.with_borrow_mut(|it| it.descriptors.get_mut(index)?.take());
        taken.map(T::from).ok_or_else(|| D::Error::custom("a descriptor is missing"))
    }
}

/// As [`descriptor`], inside a collection.
#[derive(Serialize, Deserialize)]
#[serde(transparent, bound(serialize = "T: AsFd", deserialize = "T: From<OwnedFd>"))]
pub struct Descriptor<T = OwnedFd>(#[serde(with = "descriptor")] pub T);

/// Its clones are sent once, and are clones of one value again on arrival.
pub struct Shared<T>(pub Arc<T>);

impl<T> Shared<T> {
    pub fn new(value: T) -> Self {
        Self(Arc::new(value))
    }
}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> std::ops::Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Serialize> Serialize for Shared<T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let address = Arc::as_ptr(&self.0).addr();
        let is_first = OUTGOING.with_borrow_mut(|it| it.shared.insert(address));
        (address, is_first.then_some(&*self.0)).serialize(to)
    }
}

impl<'de, T: Deserialize<'de> + Any + Send + Sync> Deserialize<'de> for Shared<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let (address, first) = <(usize, Option<T>)>::deserialize(from)?;
        let found = INCOMING.with_borrow_mut(|Incoming { shared, .. }| {
            shared.extend(first.map(|value| (address, Arc::new(value) as _)));
            shared.get(&address)?.clone().downcast().ok()
        });
        found.map(Self).ok_or_else(|| D::Error::custom("a shared value is missing"))
    }
}

/// One that has arrived, and is not yet decoded.
pub struct Message {
    pub bytes: SecretBuffer,
    descriptors: Vec<Option<OwnedFd>>,
}

impl Message {
    pub fn decode<T: DeserializeOwned>(self) -> io::Result<T> {
        INCOMING.set(Incoming { descriptors: self.descriptors, shared: HashMap::default() });
        let value = snapshot::decode(&self.bytes);
        INCOMING.take();
        value
    }
}

/// Each message is its length and its number of descriptors, as two little-endian words of 64 bits;
/// then one byte for each batch of descriptors; then its bytes.
pub struct Channel(UnixStream, Cell<usize>);

fn explain(error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::WouldBlock => io::Error::new(ErrorKind::TimedOut, "it stopped answering"),
        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof => {
            io::Error::new(ErrorKind::UnexpectedEof, "it hung up")
        }
        _ => error,
    }
}

fn retry_if_interrupted<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            result => return result.map_err(explain),
        }
    }
}

impl Channel {
    /// It blocks, for at most `timeout` without progress.
    pub fn new(socket: UnixStream, timeout: Duration) -> io::Result<Self> {
        let channel = Self(socket, Cell::new(0));
        channel.0.set_nonblocking(false)?;
        channel.set_timeout(timeout).map(|()| channel)
    }

    pub fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        self.0.set_read_timeout(Some(timeout)).and(self.0.set_write_timeout(Some(timeout)))
    }

    pub fn bytes_sent(&self) -> usize {
        self.1.get()
    }

    pub fn send(&self, value: &impl Serialize) -> io::Result<()> {
        OUTGOING.take();
        let (bytes, Outgoing { descriptors, .. }) = (snapshot::encode(value)?, OUTGOING.take());
        // SAFETY: each belongs to `value` or outlives it, and `value` is borrowed until they are sent.
        let borrow = |descriptor| unsafe { BorrowedFd::borrow_raw(descriptor) };
        self.send_message(&bytes, &Vec::from_iter(descriptors.into_iter().map(borrow)))
    }

    /// For what is encoded already.
    pub fn send_bytes(&self, bytes: &[u8]) -> io::Result<()> {
        self.send_message(bytes, &[])
    }

    fn send_message(&self, bytes: &[u8], descriptors: &[BorrowedFd]) -> io::Result<()> {
        let header = [bytes.len(), descriptors.len()].map(|count| (count as u64).to_le_bytes());
        self.write(header.as_flattened(), &[])?;
        descriptors.chunks(MAX_IN_MESSAGE).try_for_each(|batch| self.write(&[0], batch))?;
        self.write(bytes, &[])
    }

    fn write(&self, mut bytes: &[u8], attached: &[BorrowedFd]) -> io::Result<()> {
        while !bytes.is_empty() {
            let sent = retry_if_interrupted(|| descriptors::send(self.0.as_fd(), bytes, attached))?;
            self.1.update(|total| total + sent);
            bytes = &bytes[sent..];
        }
        Ok(())
    }

    pub fn receive(&self) -> io::Result<Message> {
        let (mut header, mut descriptors) = ([[0; 8]; 2], Vec::new());
        self.read(header.as_flattened_mut(), &mut descriptors)?;
        let [len, count] = header.map(|word| u64::from_le_bytes(word) as usize);
        while descriptors.len() < count {
            self.read(&mut [0], &mut descriptors)?;
        }
        let mut bytes = SecretBuffer::with_len(len)?;
        self.read(&mut bytes, &mut descriptors)?;
        Ok(Message { bytes, descriptors })
    }

    fn read(&self, mut room: &mut [u8], attached: &mut Vec<Option<OwnedFd>>) -> io::Result<()> {
        while !room.is_empty() {
            let (len, more) = retry_if_interrupted(|| descriptors::receive(self.0.as_fd(), room))?;
            if len == 0 {
                return Err(explain(ErrorKind::UnexpectedEof.into()));
            }
            attached.extend(more.into_iter().map(Some));
            room = &mut room[len..];
        }
        Ok(())
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{Read, Write};
    use std::net::SocketAddr;

    #[test]
    fn descriptors_shared_values_and_scopes_arrive() {
        type Value = (Vec<Descriptor<UnixStream>>, [Shared<SocketAddr>; 2]);
        let channel = |socket| Channel::new(socket, Duration::from_secs(60)).unwrap();
        let (near, far) = UnixStream::pair().map(|(a, b)| (channel(a), channel(b))).unwrap();
        let pairs = (0..MAX_IN_MESSAGE + 2).map(|_| UnixStream::pair().unwrap());
        let (kept, sent): (Vec<_>, Vec<_>) = pairs.map(|(a, b)| (a, Descriptor(b))).unzip();
        let address = Shared::new("[fe80::1%7]:7400".parse::<SocketAddr>().unwrap());
        near.send(&(sent, [address.clone(), address.clone()])).unwrap();
        let (arrived, [one, other]): Value = far.receive().unwrap().decode().unwrap();
        assert!(Arc::ptr_eq(&one.0, &other.0) && *one == *address);
        for (index, (mut kept, Descriptor(mut arrived))) in
            kept.into_iter().zip(arrived).enumerate()
        {
            let mut byte = [0];
            kept.write_all(&[index as u8]).and_then(|()| arrived.read_exact(&mut byte)).unwrap();
            assert_eq!(byte, [index as u8]);
        }
    }
}
