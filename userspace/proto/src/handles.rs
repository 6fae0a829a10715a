//! Indexes into one endpoint's tables.

use serde::{Deserialize, Serialize};

slotmap::new_key_type! {
    /// An endpoint's name for a connection. It stays the same if the connection changes tunnels.
    pub struct ConnectionKey;
    pub(crate) struct TunnelKey;
    pub(crate) struct LookupKey;
}

/// What an ID or a timer belongs to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Owner {
    Tunnel(TunnelKey),
    Lookup(LookupKey),
}
