//! A probe's ID and keys. No two local addresses share them, so that they link none.

use crate::handles::Owner;
use crate::host::Host;
use crate::limits::BASE_PACKET;
use crate::wire::boxing::Version;
use crate::wire::codec::Writer;
use crate::wire::header::{
    ClientKey, FIRST_HEADER, FirstFields, Header, Kind, KnockKey, LONG_TERM_SLOT, Role, TunnelId,
};
use crate::wire::probe::Question;
use crate::wire::puzzle::Solution;
use crate::wire::schedule::ChainKey;
use crate::{Failure, Identity, Path};
use minimalt_sodium::{Secret, agree, agreement_key};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(super) struct ProbeKeys {
    pub id: TunnelId,
    #[serde(with = "crate::snapshot::secret")]
    pub receive: Secret,
    /// Where its last packet went.
    pub path: Path,
    client_key: ClientKey,
    #[serde(with = "crate::snapshot::secret")]
    send: Secret,
    next_nonce: u64,
}

impl ProbeKeys {
    pub fn new(
        host: &mut Host,
        owner: Owner,
        server: Identity,
        path: Path,
    ) -> Result<Self, Failure> {
        let (secret, client_key) = host.key_pair();
        let shared = agreement_key(&server.0).and_then(|server| agree(&secret, &server));
        let chain = ChainKey::for_probe(&shared.ok_or(Failure::InvalidKey)?, &client_key, &server);
        let id = TunnelId::of(&client_key);
        if !host.claim(id.at(Role::Client), owner, path.remote) {
            return Err(Failure::LocalLimit("tunnel IDs"));
        }
        let (send, receive) = (chain.client_key(), chain.server_key());
        Ok(Self { id, receive, path, client_key, send, next_nonce: 0 })
    }

    pub fn has_sent(&self) -> bool {
        self.next_nonce > 0
    }

    /// Fills `packet`, which is [`BASE_PACKET`] long.
    pub fn seal(
        &mut self,
        packet: &mut [u8],
        server: Identity,
        solution: Option<Solution>,
        question: Option<Question>,
    ) {
        Header { kind: Kind::First, id: self.id, nonce: self.next_nonce }.write(packet);
        self.next_nonce += 1;
        let (version, key) = (Version::Salsa as u8, self.client_key);
        FirstFields { version, slot: LONG_TERM_SLOT, key, solution }
            .write(packet, &KnockKey::of(&server));
        let mut out = Writer::new(&mut packet[FIRST_HEADER..]);
        if let Some(question) = question {
            question.write(&mut out);
        }
        out.pad_to(BASE_PACKET - FIRST_HEADER);
        Version::Salsa.seal(&self.send, packet, FIRST_HEADER);
    }

    pub fn release(self, host: &mut Host) {
        host.release(self.id.at(Role::Client));
    }
}
