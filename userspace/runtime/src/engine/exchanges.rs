//! Connections that carry one message each way, as a directory's do.

use foldhash::HashMap;
use minimalt_directory::MAX_MESSAGE;
use minimalt_proto::{ConnectionKey, Delivery, Endpoint, Failure, Framing, Time};
use minimalt_rpc::frame::{HEADER_LEN, Header};
use serde::{Deserialize, Serialize};
use std::io::IoSlice;
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(10);

pub enum ExchangeError {
    Failed(Failure),
    /// The peer sent something other than one message.
    Malformed,
}

/// The peer's function and payload.
type Outcome = Result<(u16, Vec<u8>), ExchangeError>;

#[derive(Serialize, Deserialize)]
struct Exchange<T> {
    state: T,
    received: Vec<u8>,
    expires: Time,
}

/// Those that wait for the peer's message, each with its owner's state.
#[derive(Serialize, Deserialize)]
pub struct Exchanges<T>(HashMap<ConnectionKey, Exchange<T>>);

/// Sends this end's message, and ends its direction.
pub fn send_last(endpoint: &mut Endpoint, key: ConnectionKey, (function, payload): (u16, &[u8])) {
    endpoint.begin_message(key, function, payload.len());
    endpoint.write(key, payload);
    endpoint.finish(key);
}

fn only_message(bytes: &[u8]) -> Option<(u16, Vec<u8>)> {
    let (header, payload) = bytes.split_first_chunk()?;
    let header = Header::parse(*header).ok().filter(|header| header.len == payload.len())?;
    Some((header.function, payload.into()))
}

impl<T> Default for Exchanges<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<T> Exchanges<T> {
    pub fn insert(&mut self, key: ConnectionKey, state: T, now: Time) {
        self.0.insert(key, Exchange { state, received: Vec::new(), expires: now + TIMEOUT });
    }

    pub fn keys(&self) -> impl Iterator<Item = ConnectionKey> {
        self.0.keys().copied()
    }

    /// Takes the exchange out once it has an outcome. The caller must release the connection.
    pub fn poll(&mut self, endpoint: &mut Endpoint, key: ConnectionKey) -> Option<(T, Outcome)> {
        let received = &mut self.0.get_mut(&key)?.received;
        let take = |slices: &[IoSlice]| {
            let len = slices.iter().map(|slice| slice.len()).sum();
            if received.len() + len > HEADER_LEN + MAX_MESSAGE {
                return 0;
            }
            slices.iter().for_each(|slice| received.extend_from_slice(slice));
            len
        };
        let outcome =
            match (endpoint.deliver(key, Framing::Framed, take), endpoint.status(key).failure) {
                (_, Some(failure)) => Err(ExchangeError::Failed(failure)),
                (Delivery::Waiting, _) => return None,
                (Delivery::Blocked, _) => Err(ExchangeError::Malformed),
                (Delivery::End, _) => only_message(received).ok_or(ExchangeError::Malformed),
            };
        Some((self.0.remove(&key)?.state, outcome))
    }

    /// Releases those that will have expired by `time`, and returns their states.
    pub fn expire(&mut self, endpoint: &mut Endpoint, time: Time) -> Vec<T> {
        let expired = self.0.extract_if(|_, exchange| exchange.expires <= time);
        expired
            .inspect(|(key, _)| endpoint.release(*key))
            .map(|(_, exchange)| exchange.state)
            .collect()
    }
}
