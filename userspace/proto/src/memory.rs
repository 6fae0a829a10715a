//! The pool behind all buffers, and the accounting of what is reserved from it.

use crate::Counters;
use crate::chunk::{CHUNK, Chunk};
use crate::holdings::reserve_of;
use crate::limits::{INITIAL_WINDOW, MAX_TUNNEL_GROWTH};
use serde::{Deserialize, Serialize};

const MAX_FREE_CHUNKS: usize = 2048;
/// A receive window and a send buffer.
const PER_CONNECTION: u64 = 2 * INITIAL_WINDOW;

/// What one tunnel holds of an endpoint's memory.
#[derive(Clone, Copy)]
pub(crate) struct TunnelUsage {
    pub connections: usize,
    pub growth: u64,
    pub chunks: usize,
}

impl TunnelUsage {
    fn reserved(&self) -> u64 {
        self.connections as u64 * PER_CONNECTION + self.growth
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Memory {
    #[serde(skip)]
    free: Vec<Chunk>,
    /// The fewest free chunks at any time since the last trim.
    #[serde(skip)]
    unused: usize,
    lent: usize,
    connections: usize,
    pub unvalidated_connections: usize,
    reserved: u64,
    #[serde(skip)]
    limit: u64,
}

impl Memory {
    pub fn new(limit: u64) -> Self {
        Self { limit, ..Self::default() }
    }

    /// Takes over the accounts of a snapshot, under its own limit.
    pub fn restore(&mut self, saved: Self) {
        *self = Self { limit: self.limit, ..saved };
    }

    pub fn reserved(&self) -> u64 {
        self.reserved
    }

    pub fn in_use(&self) -> u64 {
        (self.lent * CHUNK) as u64
    }

    pub fn pooled(&self) -> u64 {
        (self.free.len() * CHUNK) as u64
    }

    /// Connection 0 reserves nothing, being nearly always empty. It is used only while this holds.
    pub fn is_plentiful(&self) -> bool {
        self.in_use() < self.limit / 4
    }

    pub fn admit_connection(&mut self) -> bool {
        let admitted = self.reserve(PER_CONNECTION, self.limit);
        self.connections += usize::from(admitted);
        admitted
    }

    /// The last part of the limit, which no one source may fill, in whole connections.
    fn reserve_len(&self) -> u64 {
        reserve_of(self.limit / PER_CONNECTION) * PER_CONNECTION
    }

    /// Whether the next connection would take from the reserve.
    pub fn is_tight(&self) -> bool {
        self.reserved + PER_CONNECTION + self.reserve_len() > self.limit
    }

    pub fn connections_in_reserve(&self) -> usize {
        let bytes = (self.reserved + self.reserve_len()).saturating_sub(self.limit);
        bytes.div_ceil(PER_CONNECTION) as usize
    }

    pub fn is_reserve_half_used(&self) -> bool {
        self.reserved + self.reserve_len() / 2 > self.limit
    }

    /// Buffers grow only within half of the limit.
    pub fn is_growth_half_used(&self) -> bool {
        self.reserved >= self.limit / 4
    }

    pub fn is_scarce(&self) -> bool {
        self.reserved >= self.limit / 4 * 3
    }

    /// Peers with unvalidated addresses may hold a quarter of the memory. They cannot evict
    /// anyone, so they get none of the last quarter of the reserve.
    pub fn is_closed_to_unvalidated(&self) -> bool {
        self.unvalidated_connections as u64 * PER_CONNECTION >= self.limit / 4
            || self.reserved + self.reserve_len() / 4 > self.limit
    }

    /// Whether there are so many that their datagrams could take much memory.
    pub fn has_many_unvalidated(&self) -> bool {
        self.unvalidated_connections as u64 * PER_CONNECTION > self.limit / 64
            && self.unvalidated_connections > 1
    }

    pub fn connections(&self) -> usize {
        self.connections
    }

    pub fn release_connection(&mut self, growth: u64) {
        self.connections -= 1;
        self.reserved -= PER_CONNECTION + growth;
    }

    /// Whether an endpoint whose memory is not yet scarce has room for it.
    pub fn can_export(&self, usage: TunnelUsage) -> bool {
        usage.reserved() <= self.limit / 4
    }

    pub fn export(&mut self, usage: TunnelUsage) {
        self.connections -= usage.connections;
        self.reserved -= usage.reserved();
        self.lent -= usage.chunks;
    }

    pub fn import(&mut self, usage: TunnelUsage) {
        self.connections += usage.connections;
        self.reserved += usage.reserved();
        self.lent += usage.chunks;
    }

    fn reserve(&mut self, bytes: u64, up_to: u64) -> bool {
        let fits = self.reserved + bytes <= up_to;
        self.reserved += if fits { bytes } else { 0 };
        fits
    }

    /// Frees the chunks that nothing has needed since the last call.
    pub fn trim(&mut self) {
        self.free.drain(..self.unused);
        self.unused = self.free.len();
    }

    pub fn take(&mut self) -> Chunk {
        self.lent += 1;
        let chunk = self.free.pop().unwrap_or_else(Chunk::zeroed);
        self.unused = self.unused.min(self.free.len());
        chunk
    }

    pub fn give_back(&mut self, chunk: Chunk) {
        self.lent -= 1;
        if self.free.len() < MAX_FREE_CHUNKS {
            self.free.push(chunk);
        }
    }
}

/// Charges the growth of a buffer to both the endpoint and its tunnel.
pub(crate) struct Account<'a> {
    pub memory: &'a mut Memory,
    /// The bytes that the tunnel has reserved beyond its connections' initial windows.
    pub growth: &'a mut u64,
    pub counters: &'a mut Counters,
}

impl Account<'_> {
    /// Growth stops at half the limit, so that it never keeps new connections out.
    pub fn grow(&mut self, bytes: u64) -> bool {
        *self.growth + bytes <= MAX_TUNNEL_GROWTH && self.grow_within(bytes, self.memory.limit / 2)
    }

    /// Has a higher limit, for the least that a connection needs to pass datagrams at all.
    pub fn grow_to_minimum(&mut self, bytes: u64) -> bool {
        self.grow_within(bytes, self.memory.limit / 8 * 7)
    }

    pub fn shrink(&mut self, bytes: u64) {
        self.memory.reserved -= bytes;
        *self.growth -= bytes;
    }

    fn grow_within(&mut self, bytes: u64, up_to: u64) -> bool {
        let granted = self.memory.reserve(bytes, up_to);
        *self.growth += if granted { bytes } else { 0 };
        granted
    }
}
