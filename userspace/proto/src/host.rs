//! The platform, and the IDs that this endpoint has claimed from its gate.

use crate::handles::Owner;
use crate::platform::Remote;
use crate::wire::header::{ClientKey, GateKey};
use crate::{PacketSink, Path, Platform};
use foldhash::HashMap;
use minimalt_sodium::{Secret, public_key};
use std::net::SocketAddr;

pub(crate) struct Host {
    pub platform: Box<dyn Platform>,
    /// This endpoint's index among the host's workers.
    pub worker: u8,
    /// The serial of the newest ephemeral key, cached so that a packet need not ask the platform.
    pub key_serial: u64,
    pub ids: HashMap<GateKey, Owner>,
}

impl Host {
    pub fn new(platform: Box<dyn Platform>, worker: u8) -> Self {
        Self { platform, worker, key_serial: 0, ids: HashMap::default() }
    }

    pub fn random<const N: usize>(&mut self) -> [u8; N] {
        let mut bytes = [0; N];
        self.platform.fill_random(&mut bytes);
        bytes
    }

    pub fn key_pair(&mut self) -> (Secret, ClientKey) {
        let secret = Secret::filled_by(|bytes| self.platform.fill_random(bytes));
        let public = ClientKey(public_key(&secret));
        (secret, public)
    }

    /// The path to the first of these that has a route.
    pub fn route(&mut self, remotes: impl IntoIterator<Item = Remote>) -> Option<Path> {
        let path =
            |(remote, via)| Some(Path { local: self.platform.source_for(remote)?, remote, via });
        remotes.into_iter().find_map(path)
    }

    pub fn owner(&self, id: GateKey) -> Option<Owner> {
        self.ids.get(&id).copied()
    }

    /// False if the ID is taken or the gate is full.
    pub fn claim(&mut self, id: GateKey, owner: Owner, peer: SocketAddr) -> bool {
        let claimed = !self.ids.contains_key(&id) && self.platform.claim(id, peer);
        if claimed {
            self.ids.insert(id, owner);
        }
        claimed
    }

    pub fn release(&mut self, id: GateKey) {
        self.ids.remove(&id);
        self.platform.release(id);
    }

    /// Forgets the IDs of a tunnel that moves to another worker, and leaves them in the gate.
    pub fn export_ids(&mut self, ids: &[GateKey]) {
        // A pending update must not reach the gate after the other worker has taken the ID over.
        self.platform.publish();
        ids.iter().for_each(|id| _ = self.ids.remove(id));
    }

    pub fn import_ids(&mut self, ids: &[GateKey], owner: Owner) {
        self.ids.extend(ids.iter().map(|id| (*id, owner)));
    }

    /// Reserves a packet's buffer. The gate must know an ID before the peer can learn of it.
    pub fn reserve<'s>(
        &mut self,
        sink: &'s mut dyn PacketSink,
        to: Path,
        len: usize,
    ) -> &'s mut [u8] {
        self.platform.publish();
        sink.reserve(to, len)
    }
}
