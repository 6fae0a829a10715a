//! The lists of one CA that count on this host.

use crate::RevocationList;
use std::sync::Arc;

/// Lists of one CA that are kept beside its newest.
const MAX_EARLIER: usize = 8;

pub struct Held {
    pub(super) newest: Arc<RevocationList>,
    /// Those with keys that the newest lacks, as when the CA's file has been restored from a backup.
    pub(super) earlier: Vec<Arc<RevocationList>>,
}

impl Held {
    /// False if it revokes nothing new and is no newer.
    pub(super) fn add(&mut self, mut list: Arc<RevocationList>) -> bool {
        let is_newer = list.number() > self.newest.number();
        if is_newer {
            std::mem::swap(&mut self.newest, &mut list);
            self.earlier.retain(|one| !one.keys().is_subset(self.newest.keys()));
        }
        let covers = |one: &Arc<RevocationList>| list.keys().is_subset(one.keys());
        let adds_keys = !covers(&self.newest) && !self.earlier.iter().any(covers);
        if adds_keys {
            self.earlier.retain(|one| !one.keys().is_subset(list.keys()));
            self.earlier.insert(0, list);
            self.earlier.truncate(MAX_EARLIER);
        }
        is_newer || adds_keys
    }

    pub(super) fn lost_key(&self) -> Option<String> {
        let mut dropped =
            self.earlier.iter().flat_map(|one| one.keys().difference(self.newest.keys()));
        Some(format!(
            "list {} lacks {}, which its CA had revoked and this host still refuses; `ca revoke` it again",
            self.newest.number(),
            dropped.next()?
        ))
    }
}
