//! Fixed sizes and caps. `docs/limits.md` lists them for users.

use crate::RateLimiter;
use std::time::Duration;

// Part of the protocol: both ends must agree on these.

/// Every path carries this much UDP payload, and first packets are padded to it.
pub const BASE_PACKET: usize = 1200;
/// The UDP payload of a 1,500-byte IPv4 packet.
pub const MAX_PACKET: usize = 1472;
/// That of a 9,001-byte one. Only peers that have agreed on it exceed [`MAX_PACKET`].
pub const MAX_JUMBO_PACKET: usize = 8973;
/// What each direction of a connection may send before any window is granted.
pub const INITIAL_WINDOW: u64 = 32 * 1024;
/// The highest connection ID that a client may use before any credit is granted.
pub const INITIAL_CREDIT: u64 = 256;
pub const MAX_MESSAGE: usize = 1 << 20;
pub const MAX_DATAGRAM: usize = 16 * 1024;
pub const MAX_CONTROL_RPC: usize = 16 * 1024;
pub const MAX_ACK_RANGES: usize = 32;
pub const MAX_ACK_DELAY: Duration = Duration::from_millis(5);
/// In an `addresses` frame, and in a `punch` frame.
pub const MAX_DIRECT_ADDRESSES: usize = 8;
pub const MAX_PUNCH_ADDRESSES: usize = 4;
pub const MAX_SERVICE_NAME: usize = 64;
/// How far past the server's chain key an announced generation may lie.
pub const MAX_GENERATION_LEAP: u64 = 64;
/// A holder uses a token for at most twice this after it came.
pub const TOKEN_HOLD_PERIOD: Duration = Duration::from_secs(30);
/// An issuer honours a token for at least this long, so it makes a new key no more often.
pub const TOKEN_KEY_PERIOD: Duration = Duration::from_secs(120);
/// An access router honours an address for at least this long after it made it.
pub const ADDRESS_KEY_PERIOD: Duration = Duration::from_secs(300);

// This implementation's caps on a peer.

pub const MAX_CONNECTIONS_PER_TUNNEL: u64 = 4096;
pub const MAX_WINDOW: u64 = 16 << 20;
/// What a tunnel's windows and send buffers may grow by, all together.
pub const MAX_TUNNEL_GROWTH: u64 = 64 << 20;
pub const MAX_STREAM_GAPS: usize = 4096;
/// A stream may have one gap for this much of its window, so that the window covers their memory.
pub const WINDOW_PER_GAP: u64 = 512;
/// Bytes of datagrams that wait in each direction of a connection, with 4 more for each.
pub const MAX_DATAGRAM_QUEUE: u64 = 1 << 20;
/// Datagrams of one connection that are being put together, and how long each may take.
pub const MAX_PARTIAL_DATAGRAMS: usize = 4;
pub const REASSEMBLY_TIMEOUT: Duration = Duration::from_secs(2);
/// Gaps in the datagram numbers that a connection remembers, and among one datagram's pieces.
pub const MAX_DATAGRAM_GAPS: usize = 64;
pub const MAX_PACKETS_IN_FLIGHT: usize = 32_768;
pub const MAX_ANNOUNCED_IDS: usize = 4;
/// A search has an ID for each local address that it is sent from, and a probe for a better path one
/// for each path.
pub const MAX_SEARCH_IDS: usize = 3;
pub const MAX_UPGRADE_IDS: usize = 16;
/// A server's current and announced IDs. A client has two in use, two announced, and its probe's.
/// The gate's map has room for this many for every tunnel, since few probe at once.
pub const MAX_IDS_PER_TUNNEL: usize = 1 + MAX_ANNOUNCED_IDS;
/// Key agreements for users, after which new connections wait until an address is validated.
pub const MAX_UNVALIDATED_USERS: u8 = 2;
/// The most tokens that one tunnel holds, and the most that it owes.
pub const MAX_TOKENS: usize = 65_536;
/// One-time addresses in one packet.
pub const MAX_GRANTED_ADDRESSES: usize = 64;
pub const MAX_CACHED_RECORDS: usize = 65_536;
pub const MAX_CACHED_USERS: usize = 65_536;
pub const MAX_LOOKUPS: usize = 4096;
pub const MAX_LOOKUP_WAITERS: usize = 8192;
pub const MAX_TOMBSTONES: usize = 262_144;
pub const TOMBSTONE_LIFETIME: Duration = Duration::from_secs(60);
/// How long a tunnel outlives a silent peer whose host says that its port is closed.
pub const CLOSED_PORT_TIMEOUT: Duration = Duration::from_secs(60);
pub const ANNOUNCEMENT_RATE: RateLimiter = RateLimiter::per_second(20, 40);
/// `punch` frames that are obeyed, of one tunnel and of all of a worker's.
pub const PUNCH_RATE: RateLimiter = RateLimiter::per_second(1, 8);
pub const WORKER_PUNCH_RATE: RateLimiter = RateLimiter::per_second(100, 200);
/// Key agreements for users not seen before. Above this rate, the client must solve a puzzle.
pub const NEW_USER_RATE: RateLimiter = RateLimiter::per_second(50, 100);
/// Forged or replayed packets from a tunnel's own address. Above this rate, the ID is
/// throttled and the tunnel rekeys.
pub const INVALID_PACKET_RATE: RateLimiter = RateLimiter::per_second(200, 400);
/// Records that a server pushes, or that answer one probe. Each costs a signature check.
pub const RECORD_RATE: RateLimiter = RateLimiter::per_second(2, 8);
/// Post-quantum exchanges that a worker starts or answers each second: tunnels' first, and later ones.
pub const FIRST_EXCHANGES_PER_SECOND: u32 = 2000;
pub const LATER_EXCHANGES_PER_SECOND: u32 = 500;
/// Between two exchanges of one tunnel.
pub const MIN_EXCHANGE_GAP: Duration = Duration::from_secs(1);
