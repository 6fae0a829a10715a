//! User authentication (§5.8), with the user-to-server secret cached at both ends.

use crate::limits::MAX_CACHED_USERS;
use crate::wire::schedule::authenticator;
use crate::{Identity, ServiceName, SessionId};
use hashlink::LruCache;
use minimalt_sodium::{Secret, SigningKey, agree, agreement_key, equal};

/// Who claims to be calling what.
pub(crate) struct Claim {
    pub user: Identity,
    pub server: Identity,
    pub session: SessionId,
    pub service: ServiceName,
}

impl Claim {
    fn proof(&self, shared: &Secret) -> [u8; 32] {
        authenticator(shared, &self.user, &self.server, &self.session, &self.service)
    }
}

/// By user and server.
pub(crate) struct UserSecrets(LruCache<(Identity, Identity), Secret>);

impl UserSecrets {
    pub fn new() -> Self {
        Self(LruCache::new(MAX_CACHED_USERS))
    }

    pub fn knows(&self, claim: &Claim) -> bool {
        self.0.contains_key(&(claim.user, claim.server))
    }

    /// `None` if the server's identity is no valid key.
    pub fn prove(&mut self, claim: &Claim, user_key: &SigningKey) -> Option<[u8; 32]> {
        if !self.knows(claim) {
            self.0.insert((claim.user, claim.server), shared_secret(user_key, &claim.server)?);
        }
        self.0.get(&(claim.user, claim.server)).map(|shared| claim.proof(shared))
    }

    pub fn verify(&mut self, claim: &Claim, host_key: &SigningKey, proof: &[u8; 32]) -> bool {
        if let Some(shared) = self.0.get(&(claim.user, claim.server)) {
            return equal(&claim.proof(shared), proof);
        }
        // Only a verified user enters the cache, so forgeries cannot flush it.
        let verified =
            shared_secret(host_key, &claim.user).filter(|s| equal(&claim.proof(s), proof));
        verified.map(|shared| self.0.insert((claim.user, claim.server), shared)).is_some()
    }

    pub fn forget_servers(&mut self, unwanted: impl Fn(&Identity) -> bool) {
        self.0.retain(|(_, server), _| !unwanted(server));
    }
}

fn shared_secret(ours: &SigningKey, theirs: &Identity) -> Option<Secret> {
    agree(ours.agreement_secret(), &agreement_key(&theirs.0)?)
}
