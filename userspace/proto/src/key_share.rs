//! A client's next key agreement, done while it is idle, for a server that it calls repeatedly.

use crate::host::Host;
use crate::wire::header::ClientKey;
use minimalt_sodium::{Secret, agree};

/// A client key that has never been used, and its secret shared with a server's ephemeral key.
type KeyShare = (ClientKey, Secret);

/// It has protected no traffic yet, so it has no erasure deadline.
#[derive(Default)]
pub(crate) struct PrecomputedKeyShare {
    /// The server's ephemeral key that the last tunnel was opened under.
    ephemeral: [u8; 32],
    wanted: bool,
    ready: Option<KeyShare>,
}

impl PrecomputedKeyShare {
    /// The precomputed share if it is for this key, else a new one.
    pub fn take(&mut self, host: &mut Host, ephemeral: &[u8; 32]) -> Option<KeyShare> {
        self.wanted = std::mem::replace(&mut self.ephemeral, *ephemeral) == *ephemeral;
        self.ready.take().filter(|_| self.wanted).or_else(|| compute(host, ephemeral))
    }

    /// False if there was nothing to do.
    pub fn refill(&mut self, host: &mut Host) -> bool {
        if self.wanted {
            self.ready = compute(host, &self.ephemeral);
        }
        std::mem::take(&mut self.wanted)
    }
}

fn compute(host: &mut Host, ephemeral: &[u8; 32]) -> Option<KeyShare> {
    let (secret, client_key) = host.key_pair();
    Some((client_key, agree(&secret, ephemeral)?))
}
