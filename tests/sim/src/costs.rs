//! Whatever its peer sends, an endpoint's real memory, IDs and work stay within what it is charged.

use minimalt_proto::limits::{
    INITIAL_WINDOW, MAX_IDS_PER_TUNNEL, MAX_SEARCH_IDS, MAX_UNVALIDATED_USERS, MAX_UPGRADE_IDS,
    NEW_USER_RATE,
};
use minimalt_proto::{Config, Endpoint, Time};
use minimalt_sodium::Secret;
use std::sync::Once;

/// Far more than all simulations in one process hold at once.
const POOLED_SECRETS: usize = 1 << 17;

// What `max_memory` does not cover. Each is bounded by a limit of its own.
const PER_ENDPOINT: u64 = 32 * 1024;
/// With the window of its connection 0.
const PER_TUNNEL: u64 = 16 * 1024 + INITIAL_WINDOW;
/// With what the simulator's application keeps for it.
const PER_CONNECTION: u64 = 3 * 1024;
const PER_PACKET_IN_FLIGHT: u64 = 256;
/// Its entry in the replay set, and its tombstone.
const PER_ENDED_TUNNEL: u64 = 256;

/// Tables keep their size, so most of these are peaks.
#[derive(Default)]
pub(crate) struct Costs {
    /// Bytes that the endpoint has allocated and not freed.
    pub heap: i64,
    /// Packets that the gate has charged a key agreement for.
    pub admitted: u64,
    tunnels: u64,
    connections: u64,
    packets_in_flight: u64,
    has_validated_peer: bool,
}

/// The pool of secrets belongs to the process. If it grew during a run, the block would be charged
/// to whichever endpoint asked next, in any thread.
pub(crate) fn fill_secret_pool() {
    static FILL: Once = Once::new();
    FILL.call_once(|| drop(Vec::from_iter((0..POOLED_SECRETS).map(|_| Secret::zeroed()))));
}

/// Runs `act`, and returns by how many bytes it has grown the heap.
pub(crate) fn heap_growth(act: impl FnOnce()) -> i64 {
    allocation_counter::measure(act).bytes_current
}

/// For the simulator's own allocations inside a call to the endpoint.
pub(crate) fn uncounted<T>(act: impl FnOnce() -> T) -> T {
    let mut result = None;
    allocation_counter::opt_out(|| result = Some(act()));
    result.expect("it has run")
}

impl Costs {
    pub fn check(&mut self, endpoint: &Endpoint, config: &Config, claimed_ids: usize, now: Time) {
        let in_flight = endpoint.tunnels().map(|tunnel| tunnel.packets_in_flight as u64).sum();
        self.tunnels = self.tunnels.max(endpoint.tunnel_count() as u64);
        self.connections = self.connections.max(endpoint.connection_count() as u64);
        self.packets_in_flight = self.packets_in_flight.max(in_flight);
        self.has_validated_peer |= endpoint.tunnels().any(|tunnel| tunnel.validated);
        self.check_memory(endpoint, config);
        self.check_work(endpoint, now);
        let per_tunnel =
            MAX_IDS_PER_TUNNEL - 1 + MAX_UPGRADE_IDS + usize::from(config.uses_one_time_ids());
        let allowed =
            endpoint.tunnel_count() * per_tunnel + endpoint.lookup_count() * MAX_SEARCH_IDS;
        assert!(claimed_ids <= allowed, "too many IDs");
    }

    fn check_memory(&self, endpoint: &Endpoint, config: &Config) {
        let reserved = endpoint.memory().1;
        assert!(reserved <= config.max_memory, "too much memory is promised");
        let allowed = reserved
            + endpoint.pooled_bytes()
            + PER_ENDPOINT
            + PER_TUNNEL * self.tunnels
            + PER_CONNECTION * self.connections
            + PER_PACKET_IN_FLIGHT * self.packets_in_flight
            + PER_ENDED_TUNNEL * endpoint.counters().tunnels_opened;
        assert!(self.heap <= allowed as i64, "{} bytes are held, {allowed} charged", self.heap);
    }

    fn check_work(&self, endpoint: &Endpoint, now: Time) {
        let counters = endpoint.counters();
        assert!(counters.handshakes <= self.admitted, "a key agreement was not charged");
        let earned = (now.as_nanos() + NEW_USER_RATE.burst_nanos) / NEW_USER_RATE.cost_nanos;
        let each = if self.has_validated_peer { earned + 1 } else { MAX_UNVALIDATED_USERS.into() };
        let paid_for = counters.tunnels_opened + counters.tolls_posed;
        assert!(counters.user_handshakes <= paid_for * each, "too many users were checked");
    }
}
