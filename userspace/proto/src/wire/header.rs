//! The clear header: all that the gate reads. `bpf/wire.h` mirrors it.

use super::solution::Solution;
use crate::Identity;
use crate::limits::{BASE_PACKET, MAX_JUMBO_PACKET, MAX_PACKET};
use minimalt_sodium::{hash, siphash64};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::ops::Range;

pub const TAG: Range<usize> = 16..32;
pub const SHORT_HEADER: usize = 32;
pub const FIRST_HEADER: usize = 96;
pub const ANSWER_HEADER: usize = 48;
pub const PUZZLE_PACKET: usize = 40;
/// The slot that names the long-term key, and so marks a probe.
pub const LONG_TERM_SLOT: u8 = 2;

const ID_BITS: u32 = 61;
const KNOCK: Range<usize> = 88..96;

/// An X25519 public key that a client uses once.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientKey(pub [u8; 32]);

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TunnelId(u64);

impl TunnelId {
    pub fn of(key: &ClientKey) -> Self {
        let digest: [u8; 16] = hash("minimalt tunnel id", &[&key.0]);
        Self::from_bits((u128::from_be_bytes(digest) >> 64) as u64)
    }

    pub fn from_bits(bits: u64) -> Self {
        Self(bits & ((1 << ID_BITS) - 1))
    }

    pub fn bits(self) -> u64 {
        self.0
    }

    /// The key under which a host in this role receives.
    pub fn at(self, role: Role) -> GateKey {
        GateKey(self.0 | u64::from(role == Role::Client) << ID_BITS)
    }
}

impl fmt::Debug for TunnelId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// An ID with the receiver's role, so that one host can be both ends of a tunnel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
// Unaligned, so that the table of IDs needs no padding.
#[derive(Serialize, Deserialize)]
#[repr(Rust, packed(4))]
pub struct GateKey(pub u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Client,
    Server,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    ToServer = 0,
    ToClient = 1,
    First = 2,
    Puzzle = 3,
    Answer = 4,
}

impl Kind {
    pub fn header_len(self) -> usize {
        match self {
            Self::ToServer | Self::ToClient => SHORT_HEADER,
            Self::First => FIRST_HEADER,
            Self::Puzzle => PUZZLE_PACKET,
            Self::Answer => ANSWER_HEADER,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    pub kind: Kind,
    pub id: TunnelId,
    pub nonce: u64,
}

impl Header {
    /// `None` unless the packet has a known kind and a length that suits it.
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let both = u128::from_be_bytes(*packet.first_chunk()?);
        let word = (both >> 64) as u64;
        let (kind, lengths) = match word >> ID_BITS {
            0 => (Kind::ToServer, SHORT_HEADER + 1..=MAX_JUMBO_PACKET),
            1 => (Kind::ToClient, SHORT_HEADER + 1..=MAX_JUMBO_PACKET),
            2 => (Kind::First, BASE_PACKET..=MAX_PACKET),
            3 => (Kind::Puzzle, PUZZLE_PACKET..=PUZZLE_PACKET),
            4 => (Kind::Answer, ANSWER_HEADER + 1..=MAX_PACKET),
            _ => return None,
        };
        let header = Self { kind, id: TunnelId::from_bits(word), nonce: both as u64 };
        lengths.contains(&packet.len()).then_some(header)
    }

    pub fn write(&self, packet: &mut [u8]) {
        let word = (self.kind as u64) << ID_BITS | self.id.0;
        packet[..8].copy_from_slice(&word.to_be_bytes());
        packet[8..16].copy_from_slice(&self.nonce.to_be_bytes());
    }

    pub fn gate_key(&self) -> GateKey {
        let to_server = matches!(self.kind, Kind::ToServer | Kind::First);
        self.id.at(if to_server { Role::Server } else { Role::Client })
    }
}

/// What a first packet's header holds after the authenticator.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FirstFields {
    pub version: u8,
    pub slot: u8,
    pub key: ClientKey,
    pub solution: Option<Solution>,
}

impl FirstFields {
    /// The packet must have parsed as [`Kind::First`].
    pub fn read(packet: &[u8]) -> Self {
        let solution = (packet[34] != 0).then(|| Solution {
            bits: packet[35],
            time: u32::from_be_bytes(field(packet, 36)),
            secret: field(packet, 72),
        });
        Self { version: packet[32], slot: packet[33], key: ClientKey(field(packet, 40)), solution }
    }

    /// Completes a header whose ID and nonce are written.
    pub fn write(&self, packet: &mut [u8], knock: &KnockKey) {
        let solution = self.solution.unwrap_or_default();
        let solved = u8::from(self.solution.is_some());
        packet[32..36].copy_from_slice(&[self.version, self.slot, solved, solution.bits]);
        packet[36..40].copy_from_slice(&solution.time.to_be_bytes());
        packet[40..72].copy_from_slice(&self.key.0);
        packet[72..88].copy_from_slice(&solution.secret);
        let value = knock.over(packet);
        packet[KNOCK].copy_from_slice(&value);
    }
}

pub(super) fn field<const N: usize>(packet: &[u8], at: usize) -> [u8; N] {
    packet[at..at + N].try_into().expect("the slice has N bytes")
}

/// Shows the gate that a sender knows whom it is calling.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct KnockKey(pub [u8; 16]);

impl KnockKey {
    pub fn of(server: &Identity) -> Self {
        Self(hash("minimalt knock", &[&server.0]))
    }

    pub fn admits(&self, first_packet: &[u8]) -> bool {
        self.over(first_packet) == first_packet[KNOCK]
    }

    /// The ID, the nonce's low five bytes, the version and the slot. SipHash is cheapest up to 15
    /// bytes, and the ID is a hash of the key.
    fn over(&self, packet: &[u8]) -> [u8; 8] {
        let mut input = [0; 15];
        input[..8].copy_from_slice(&packet[..8]);
        input[8..13].copy_from_slice(&packet[11..TAG.start]);
        input[13..].copy_from_slice(&packet[TAG.end..34]);
        siphash64(&self.0, &input)
    }
}
