//! The pool behind all buffers, and the account of what has been promised from it.

use crate::limits::{INITIAL_WINDOW, MAX_TUNNEL_GROWTH};

pub(crate) const CHUNK: usize = 16 * 1024;
const MAX_SPARE_CHUNKS: usize = 2048;
/// A receive window and a send buffer.
const PER_CONNECTION: u64 = 2 * INITIAL_WINDOW;

/// All zeros while it is in the pool.
pub(crate) type Chunk = Box<[u8]>;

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

pub(crate) struct Memory {
    spare: Vec<Chunk>,
    /// The fewest spare chunks since the last trim: that many were not needed.
    unused: usize,
    lent: usize,
    connections: usize,
    pub unvalidated_connections: usize,
    reserved: u64,
    limit: u64,
}

impl Memory {
    pub fn new(limit: u64) -> Self {
        Self {
            spare: Vec::new(),
            unused: 0,
            lent: 0,
            connections: 0,
            unvalidated_connections: 0,
            reserved: 0,
            limit,
        }
    }

    pub fn reserved(&self) -> u64 {
        self.reserved
    }

    pub fn in_use(&self) -> u64 {
        (self.lent * CHUNK) as u64
    }

    pub fn pooled(&self) -> u64 {
        (self.spare.len() * CHUNK) as u64
    }

    /// Connection 0 is nearly always empty, so it reserves nothing and borrows while this holds.
    pub fn is_plentiful(&self) -> bool {
        self.in_use() < self.limit / 4
    }

    pub fn admit_connection(&mut self) -> bool {
        let admitted = self.reserve(PER_CONNECTION, self.limit);
        self.connections += usize::from(admitted);
        admitted
    }

    /// In whole connections.
    fn reserve_len(&self) -> u64 {
        crate::holdings::reserve_of(self.limit / PER_CONNECTION) * PER_CONNECTION
    }

    /// Whether the next connection would take from the reserve.
    pub fn is_tight(&self) -> bool {
        self.reserved + PER_CONNECTION + self.reserve_len() > self.limit
    }

    pub fn connections_in_reserve(&self) -> usize {
        (self.reserved + self.reserve_len()).saturating_sub(self.limit).div_ceil(PER_CONNECTION)
            as usize
    }

    pub fn has_used_half_the_reserve(&self) -> bool {
        self.reserved + self.reserve_len() / 2 > self.limit
    }

    pub fn is_scarce(&self) -> bool {
        self.reserved >= self.limit / 4 * 3
    }

    /// Whether peers that have not proved their addresses, and so may be anyone, hold their share.
    /// They can evict nobody, so they get none of the last quarter of the reserve.
    pub fn is_closed_to_unvalidated(&self) -> bool {
        self.unvalidated_connections as u64 * PER_CONNECTION >= self.limit / 4
            || self.reserved + self.reserve_len() / 4 > self.limit
    }

    /// While there are few, what their datagrams hold adds little to their share.
    pub fn has_many_unvalidated(&self) -> bool {
        self.unvalidated_connections as u64 * PER_CONNECTION > self.limit / 64
            && self.unvalidated_connections > 1
    }

    pub fn connections(&self) -> usize {
        self.connections
    }

    /// Growth stops at half the limit, so that it never keeps new connections out.
    pub fn grow(&mut self, bytes: u64, tunnel_growth: &mut u64) -> bool {
        *tunnel_growth + bytes <= MAX_TUNNEL_GROWTH
            && self.grow_within(bytes, tunnel_growth, self.limit / 2)
    }

    /// For the little that a connection needs to pass datagrams at all, whatever its neighbours hold.
    pub fn grow_to_minimum(&mut self, bytes: u64, tunnel_growth: &mut u64) -> bool {
        self.grow_within(bytes, tunnel_growth, self.limit / 8 * 7)
    }

    pub fn shrink(&mut self, bytes: u64, tunnel_growth: &mut u64) {
        self.reserved -= bytes;
        *tunnel_growth -= bytes;
    }

    fn grow_within(&mut self, bytes: u64, tunnel_growth: &mut u64, up_to: u64) -> bool {
        let granted = self.reserve(bytes, up_to);
        if granted {
            *tunnel_growth += bytes;
        }
        granted
    }

    pub fn release_connection(&mut self, growth: u64) {
        self.connections -= 1;
        self.reserved -= PER_CONNECTION + growth;
    }

    /// Whether an endpoint whose memory is not yet scarce has room for it.
    pub fn can_export(&self, holding: TunnelUsage) -> bool {
        holding.reserved() <= self.limit / 4
    }

    pub fn export(&mut self, holding: TunnelUsage) {
        self.connections -= holding.connections;
        self.reserved -= holding.reserved();
        self.lent -= holding.chunks;
    }

    pub fn import(&mut self, holding: TunnelUsage) {
        self.connections += holding.connections;
        self.reserved += holding.reserved();
        self.lent += holding.chunks;
    }

    fn reserve(&mut self, bytes: u64, up_to: u64) -> bool {
        let fits = self.reserved + bytes <= up_to;
        if fits {
            self.reserved += bytes;
        }
        fits
    }

    /// Frees the chunks that nothing has needed since the last call.
    pub fn trim(&mut self) {
        self.spare.drain(..self.unused);
        self.unused = self.spare.len();
    }

    pub(crate) fn take(&mut self) -> Chunk {
        self.lent += 1;
        let chunk = self.spare.pop().unwrap_or_else(|| vec![0; CHUNK].into_boxed_slice());
        self.unused = self.unused.min(self.spare.len());
        chunk
    }

    pub(crate) fn give_back(&mut self, chunk: Chunk) {
        self.lent -= 1;
        if self.spare.len() < MAX_SPARE_CHUNKS {
            self.spare.push(chunk);
        }
    }
}
