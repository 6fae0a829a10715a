//! §5.7's puzzle over SipHash: find the secret, given its hash and all but its low bits.

use super::header::{Header, Kind, PUZZLE_PACKET, TunnelId, field};
use arrayvec::ArrayVec;
use minimalt_sodium::{siphash64, siphash128};
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

pub use super::solution::Solution;

pub const MAX_BITS: u8 = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Puzzle {
    /// The paper's `w`.
    pub bits: u8,
    /// The paper's `n'`: the gate's clock in milliseconds. Zero inside a tunnel.
    pub time: u32,
    /// The paper's `q`.
    pub masked: [u8; 16],
    /// The paper's `H(r)`.
    pub digest: [u8; 8],
}

fn digest(secret: &[u8; 16]) -> [u8; 8] {
    siphash64(secret, &[])
}

impl Solution {
    /// The one solution that a gate with this key accepts from this sender.
    pub fn for_sender(
        gate_key: &[u8; 16],
        id: TunnelId,
        source: SocketAddr,
        bits: u8,
        time: u32,
    ) -> Self {
        // Short, since each 8 bytes cost the gate two rounds.
        let address = address_bytes(source.ip());
        let address = &address[if source.is_ipv4() { 12 } else { 0 }..];
        let parts = [
            &id.bits().to_le_bytes(),
            address,
            &time.to_le_bytes(),
            &source.port().to_le_bytes(),
            &[bits],
        ];
        let input: ArrayVec<u8, 31> = parts.into_iter().flatten().copied().collect();
        Self { bits, time, secret: siphash128(gate_key, &input) }
    }

    pub fn puzzle(&self) -> Puzzle {
        let hidden = (1u128 << self.bits.min(MAX_BITS)) - 1;
        let masked = (u128::from_le_bytes(self.secret) & !hidden).to_le_bytes();
        Puzzle { bits: self.bits, time: self.time, masked, digest: digest(&self.secret) }
    }
}

/// An IPv4 address in its IPv6-mapped form, as the gate holds every address.
pub fn address_bytes(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

impl Puzzle {
    pub fn guesses(&self) -> Range<u64> {
        0..1 << self.bits.min(MAX_BITS)
    }

    /// Tries some of the [`Puzzle::guesses`], so that a solver can pause between slices.
    pub fn search(&self, guesses: Range<u64>) -> Option<Solution> {
        let known = u128::from_le_bytes(self.masked);
        let mut secrets = guesses.map(|guess| (known | u128::from(guess)).to_le_bytes());
        let secret = secrets.find(|secret| digest(secret) == self.digest)?;
        Some(Solution { bits: self.bits, time: self.time, secret })
    }

    pub fn solve(&self) -> Option<Solution> {
        self.search(self.guesses())
    }

    pub fn to_packet(&self, id: TunnelId) -> [u8; PUZZLE_PACKET] {
        let mut packet = [0; PUZZLE_PACKET];
        let nonce = u64::from(self.time) << 32 | u64::from(self.bits) << 24;
        Header { kind: Kind::Puzzle, id, nonce }.write(&mut packet);
        packet[16..32].copy_from_slice(&self.masked);
        packet[32..].copy_from_slice(&self.digest);
        packet
    }

    /// The packet must have parsed as [`Kind::Puzzle`].
    pub fn from_packet(packet: &[u8]) -> Self {
        let time = u32::from_be_bytes(field(packet, 8));
        Self { bits: packet[12], time, masked: field(packet, 16), digest: field(packet, 32) }
    }
}
