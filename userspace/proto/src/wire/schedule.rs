//! Every derivation from a shared secret, each under its own label.

use super::boxing::Version;
use super::header::ClientKey;
use crate::{Identity, ServiceName, SessionId};
use minimalt_sodium::xwing::{CIPHERTEXT_LEN, PUBLIC_KEY_LEN};
use minimalt_sodium::{Secret, derive, hash};
use serde::{Deserialize, Serialize};

/// A tunnel's secret name, used in probes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Handle(pub [u8; 16]);

/// The root of one generation of keys, and of all that follow it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ChainKey(#[serde(with = "crate::snapshot::secret")] pub Secret);

impl ChainKey {
    /// Binding the exact bytes of the client's key stops a replay under another encoding of it.
    pub fn first(
        shared: &Secret,
        client: &ClientKey,
        ephemeral: &[u8; 32],
        server: &Identity,
        version: Version,
    ) -> Self {
        let parts = [&shared.expose()[..], &client.0, ephemeral, &server.0, &[version as u8]];
        Self(derive("minimalt chain", &parts))
    }

    /// A probe's keys come from the same schedule, under a label of their own.
    pub fn for_probe(shared: &Secret, client: &ClientKey, server: &Identity) -> Self {
        Self(derive("minimalt probe", &[shared.expose(), &client.0, &server.0]))
    }

    pub fn next(&self) -> Self {
        Self(derive("minimalt rekey", &[self.0.expose()]))
    }

    /// What a generation's two keys come from, if it has a mix. The chain goes on from `self`.
    pub fn mixed(&self, mix: &Mix) -> Self {
        Self(derive("minimalt mixed", &[self.0.expose(), mix.0.expose()]))
    }

    pub fn client_key(&self) -> Secret {
        derive("minimalt client to server", &[self.0.expose()])
    }

    pub fn server_key(&self) -> Secret {
        derive("minimalt server to client", &[self.0.expose()])
    }

    pub fn session(&self) -> TunnelSession {
        TunnelSession(hash("minimalt session", &[self.0.expose()]))
    }

    pub fn handle(&self) -> Handle {
        Handle(hash("minimalt handle", &[self.0.expose()]))
    }
}

/// The secrets of all of a tunnel's post-quantum exchanges so far, hashed together.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Mix(#[serde(with = "crate::snapshot::secret")] pub Secret);

/// All that is public about one exchange.
pub struct Transcript<'a> {
    pub server: Identity,
    pub session: TunnelSession,
    /// Counts from 1.
    pub number: u64,
    pub public_key: &'a [u8; PUBLIC_KEY_LEN],
    pub ciphertext: &'a [u8; CIPHERTEXT_LEN],
}

impl Mix {
    pub fn after(previous: Option<&Self>, shared: &Secret, transcript: &Transcript) -> Self {
        let Transcript { server, session, number, public_key, ciphertext } = *transcript;
        let previous = previous.map_or(&[0; 32], |mix| mix.0.expose());
        let (shared, number) = (shared.expose(), number.to_be_bytes());
        let parts = [&previous[..], shared, &server.0, &session.0, &number, public_key, ciphertext];
        Self(derive("minimalt mix", &parts))
    }
}

/// Taken from a tunnel's first chain key, so it is steady across rekeys.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TunnelSession(pub [u8; 32]);

impl TunnelSession {
    pub fn connection(&self, id: u64) -> SessionId {
        SessionId(hash("minimalt connection session", &[&self.0, &id.to_be_bytes()]))
    }
}

/// A user's proof (§5.8). The session ID ties it to one connection of one tunnel.
pub fn authenticator(
    shared: &Secret,
    user: &Identity,
    server: &Identity,
    session: &SessionId,
    service: &ServiceName,
) -> [u8; 32] {
    let parts = [shared.expose(), &user.0, &server.0, &session.0, service.as_str().as_bytes()];
    hash("minimalt authenticator", &parts)
}
