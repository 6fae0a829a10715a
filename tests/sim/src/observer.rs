//! A passive attacker who has broken X25519, and may be given a host's whole state.

use crate::spy::{first_keys, open};
use crate::{Host, Packet, Sim};
use minimalt_proto::Identity;
use minimalt_proto::wire::boxing::Version;
use minimalt_proto::wire::codec::Reader;
use minimalt_proto::wire::frame::{Frame, KeyShare};
use minimalt_proto::wire::schedule::{ChainKey, Mix, Transcript};
use minimalt_sodium::{Secret, xwing};
use std::collections::BTreeMap;

const GENERATIONS: usize = 32;
/// How MessagePack starts a string of 32 bytes, which is how a snapshot holds each secret.
const SECRET_MARK: [u8; 2] = [0xc4, 32];

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Reading {
    pub packets: usize,
    pub opened: usize,
    /// Of applications' connections, their opening RPCs included.
    pub bytes: usize,
}

/// It follows the newest tunnel, which must not have rekeyed yet.
pub struct Observer {
    server: Identity,
    version: Version,
    /// That of every generation, since it knows the first.
    chain: Vec<ChainKey>,
    /// It tries each as a key, as a mix, and as an X-Wing key.
    secrets: Vec<Secret>,
    /// By exchange, whether the client sent it, and which half it is.
    shares: BTreeMap<(u64, bool, bool), Vec<u8>>,
    seen: usize,
}

impl Observer {
    pub fn new(sim: &Sim) -> Self {
        let (_, version, first) = first_keys(sim);
        let chain = std::iter::successors(Some(first), |key| Some(key.next()));
        Self {
            server: sim.target.identity,
            version,
            chain: chain.take(GENERATIONS).collect(),
            secrets: Vec::new(),
            shares: BTreeMap::new(),
            seen: 0,
        }
    }

    pub fn seize(&mut self, host: &Host) {
        for snapshot in host.save() {
            let found = snapshot.windows(34).filter_map(|bytes| bytes.strip_prefix(&SECRET_MARK));
            self.secrets.extend(found.map(|it| Secret::filled_by(|to| to.copy_from_slice(it))));
        }
    }

    /// Of the packets sent since the last call.
    pub fn read(&mut self, sim: &Sim) -> Reading {
        let (mut reading, mut keys) = (Reading::default(), self.keys());
        for packet in &sim.network.capture[self.seen..] {
            reading.packets += 1;
            let Some(frames) = keys.iter().find_map(|key| open(self.version, key, packet)) else {
                continue;
            };
            reading.opened += 1;
            let mut frames = Reader(&frames);
            while let Some(frame) = Frame::next(&mut frames).expect("the hosts are honest") {
                match frame {
                    Frame::Data { connection: 1.., bytes, .. } | Frame::Datagram { bytes, .. } => {
                        reading.bytes += bytes.len()
                    }
                    Frame::KeyShare(share) if self.follow(packet, share).is_some() => {
                        keys = self.keys()
                    }
                    _ => {}
                }
            }
        }
        self.seen = sim.network.capture.len();
        reading
    }

    fn mixes(&self) -> Vec<Option<Mix>> {
        self.secrets.iter().cloned().map(Mix).map(Some).chain([None]).collect()
    }

    fn keys(&self) -> Vec<Secret> {
        let mut keys = self.secrets.clone();
        for mix in self.mixes() {
            for chain in &self.chain {
                let root = mix.as_ref().map_or(chain.clone(), |mix| chain.mixed(mix));
                keys.extend([root.client_key(), root.server_key()]);
            }
        }
        keys
    }

    /// Learns an exchange's mix, if this completes it and it has the X-Wing key.
    fn follow(&mut self, packet: &Packet, share: KeyShare) -> Option<()> {
        let number = share.exchange;
        self.shares
            .insert((number, packet.is_to_server(), share.is_second_half), share.bytes.into());
        let whole = |by_client| {
            let [one, other] =
                [false, true].map(|half| self.shares.get(&(number, by_client, half)));
            Some([&one?[..], other?].concat())
        };
        let (public_key, ciphertext) =
            (&whole(true)?.try_into().ok()?, &whole(false)?.try_into().ok()?);
        let secret = self.secrets.iter().find(|it| xwing::public_key(it) == *public_key)?;
        let (shared, session) = (xwing::decapsulate(secret, ciphertext)?, self.chain[0].session());
        let transcript =
            Transcript { server: self.server, session, number, public_key, ciphertext };
        let learn = |before: Option<Mix>| Mix::after(before.as_ref(), &shared, &transcript).0;
        self.secrets.extend(self.mixes().into_iter().map(learn));
        Some(())
    }
}
