//! What an endpoint counts. The names appear in status reports, so they do not change.

use serde::{Deserialize, Serialize};

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(default)]
        pub struct Counters {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Counters {
            pub fn named(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($name), self.$name)),*].into_iter()
            }
        }
    };
}

counters! {
    packets_received,
    packets_sent,
    /// Key agreements done as a server, for first packets and probes.
    handshakes,
    /// Key agreements done as a server, for users not seen before.
    user_handshakes,
    probes_answered,
    records_verified,
    tunnels_opened,
    /// Tunnels ended because the client never validated its address.
    never_validated,
    /// Idle tunnels whose client did not answer the liveness puzzle.
    idle_collected,
    connections_opened,
    /// Connections moved to a new tunnel after the old one proved gone.
    connections_resent,
    datagrams_sent,
    datagrams_received,
    /// By this end: a queue was full, a fragment was missing, or the connection had ended.
    datagrams_dropped,
    rekeys,
    post_quantum_exchanges,
    /// Times that one was put off for want of budget.
    post_quantum_deferred,
    moves,
    /// Tunnels that left a relay or TCP for a better path.
    path_upgrades,
    punches_sent,
    /// Tunnels that came to this worker because it reads their packets.
    tunnels_migrated,
    /// Ended to make room for a caller that held less.
    connections_evicted,
    tunnels_evicted,
    /// Packets sent under a one-time token.
    tokens_used,
    /// Packets sent under a tunnel's ID, with no data, because it had no tokens.
    token_recoveries,
    data_frames_lost,
    /// Packets that arrived with the ECN mark for congestion.
    congestion_marks,
    /// Puzzles posed inside tunnels, to clients over a rate limit or idle.
    tolls_posed,
    ids_throttled,
    protocol_violations,
    dropped_malformed,
    dropped_unknown,
    dropped_forged,
    dropped_duplicate,
    dropped_replay,
    dropped_full,
    /// Left unacknowledged because a cap was reached; the peer sends their contents again.
    dropped_over_cap,
}
