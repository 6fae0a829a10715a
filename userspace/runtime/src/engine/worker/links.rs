//! The connections that a worker holds for [`Link`]s.

use crate::engine::{Link, OnDatagram, Sender, explained_refusal};
use foldhash::HashMap;
use minimalt_proto::{ConnectionKey, Delivery, Endpoint, Framing, Identity};
use minimalt_rpc::Code;

struct Held {
    link: Link,
    on_datagram: OnDatagram,
    /// If this end called.
    server: Option<Identity>,
}

/// One worker's.
#[derive(Default)]
pub(super) struct Links(HashMap<ConnectionKey, Held>);

impl Links {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn keys(&self) -> impl Iterator<Item = ConnectionKey> {
        self.0.keys().copied()
    }

    pub fn insert(
        &mut self,
        key: ConnectionKey,
        link: Link,
        on_datagram: OnDatagram,
        server: Option<Identity>,
    ) {
        self.0.insert(key, Held { link, on_datagram, server });
    }

    /// Moves datagrams both ways. The connection may be one that is no link's.
    pub fn poll(&mut self, endpoint: &mut Endpoint, key: ConnectionKey) {
        let Some(Held { link, on_datagram, server }) = self.0.get_mut(&key) else { return };
        if let Some(path) = endpoint.path_of(key) {
            let sender = Sender { path, is_validated: endpoint.is_validated(key) };
            endpoint.take_datagrams(key, |function, payload| {
                on_datagram(sender, function, payload);
                true
            });
        }
        let waiting = link.take_waiting();
        waiting
            .iter()
            .for_each(|(function, payload)| _ = endpoint.send_datagram(key, *function, payload));
        if let Some(failure) = endpoint.status(key).failure {
            link.end(explained_refusal(endpoint, failure, *server));
        } else if endpoint.deliver(key, Framing::Framed, |_| 0) != Delivery::Waiting {
            link.end(Code::Refused.because("it does not speak as a relay or router does"));
        }
        if link.has_ended() {
            self.0.remove(&key);
            endpoint.release(key);
        }
    }
}
