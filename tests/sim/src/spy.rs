//! A peer that has the real keys and sends any frames.

use crate::{Packet, Sim};
use minimalt_proto::wire::boxing::Version;
use minimalt_proto::wire::codec::{Reader, Writer};
use minimalt_proto::wire::frame::Frame;
use minimalt_proto::wire::header::{FirstFields, Header, Kind, SHORT_HEADER};
use minimalt_proto::wire::schedule::ChainKey;
use minimalt_sodium::{Secret, agree, public_key};

/// Sends in either direction of one tunnel, under its first generation.
pub struct Spy {
    first: Packet,
    version: Version,
    /// To the client, and to the server.
    keys: [Secret; 2],
    next_number: u64,
}

/// `None` under a token.
fn kind(packet: &Packet) -> Option<Kind> {
    Header::parse(&packet.bytes).map(|header| header.kind)
}

/// The newest tunnel's first packet, and what it was boxed with.
pub(crate) fn first_keys(sim: &Sim) -> (Packet, Version, ChainKey) {
    let opens = |packet: &&Packet| {
        kind(packet) == Some(Kind::First) && FirstFields::read(&packet.bytes).slot == 0
    };
    let first = sim.network.capture.iter().rfind(opens).expect("a tunnel has opened").clone();
    let (fields, ephemeral) = (FirstFields::read(&first.bytes), sim.server.secrets().remove(0));
    let version = Version::from_wire(fields.version).expect("the client knows it");
    let shared = agree(&ephemeral, &fields.key.0).expect("the client is honest");
    let chain = ChainKey::first(
        &shared,
        &fields.key,
        &public_key(&ephemeral),
        &sim.target.identity,
        version,
    );
    (first, version, chain)
}

/// A packet's frames.
pub(crate) fn open(version: Version, key: &Secret, packet: &Packet) -> Option<Vec<u8>> {
    let (header_len, mut bytes) =
        (kind(packet).map_or(SHORT_HEADER, Kind::header_len), packet.bytes.clone());
    let mut text = Reader(version.open(key, &mut bytes, header_len).ok()?);
    text.varint().ok().map(|_| text.0.to_vec())
}

impl Spy {
    /// For the newest tunnel that has not rekeyed. The server's keys must not have rotated.
    pub fn new(sim: &Sim) -> Self {
        let (first, version, chain) = first_keys(sim);
        Self {
            first,
            version,
            keys: [chain.server_key(), chain.client_key()],
            next_number: 1 << 20,
        }
    }

    /// The frames of a packet of this tunnel.
    pub fn open(&self, packet: &Packet) -> Option<Vec<u8>> {
        open(self.version, &self.keys[usize::from(packet.is_to_server())], packet)
    }

    /// Boxes any bytes as the frames of a new packet.
    pub fn seal(&mut self, to_server: bool, frames: &[u8]) -> Packet {
        self.next_number += 1;
        let mut bytes = vec![0; SHORT_HEADER + 4 + frames.len() + self.version.trailer_len()];
        let kind = if to_server { Kind::ToServer } else { Kind::ToClient };
        Header { kind, id: self.first.header().id, nonce: self.next_number }.write(&mut bytes);
        Writer::new(&mut bytes[SHORT_HEADER..]).varint(self.next_number).bytes(frames);
        self.version.seal(&self.keys[usize::from(to_server)], &mut bytes, SHORT_HEADER);
        let Packet { from, to, ecn, by_tcp, sent, .. } = self.first;
        if to_server {
            Packet { from, to, bytes, ecn, by_tcp, sent, outside: None }
        } else {
            Packet { from: to, to: from, bytes, ecn, by_tcp, sent, outside: None }
        }
    }

    pub fn packet(&mut self, to_server: bool, frames: &[Frame]) -> Packet {
        let mut buffer = [0; 1400];
        let mut out = Writer::new(&mut buffer);
        frames.iter().for_each(|frame| frame.write(&mut out));
        let len = out.written();
        self.seal(to_server, &buffer[..len])
    }
}
