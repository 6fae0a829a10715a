//! The datagrams between a host and its access router. `docs/protocol.md` has the formats.

use minimalt_proto::wire::Malformed;
use minimalt_proto::wire::codec::Reader;
use minimalt_proto::wire::prefix::{Prefix, SUFFIX_LEN, Suffix};

const VERSION: u8 = 0;
const FETCH: u16 = 1;
const BATCH: u16 = 2;
const REFUSAL: u16 = 3;
/// So that a batch is never split over packets.
pub const MAX_BATCH: usize = 80;
pub const MAX_FETCH: u16 = 4096;

/// When any of this changes, the addresses fetched before are useless.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Terms {
    pub prefix: Prefix,
    pub contact: Suffix,
    pub host: u16,
    pub binding_key: [u8; 16],
    /// The host may send with GSO.
    pub takes_batches: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    Unknown,
    NotInside,
    AddressTaken,
    Full,
    Moving,
}

impl Reason {
    pub fn explain(self) -> &'static str {
        match self {
            Self::Unknown => "it refuses this host",
            Self::NotInside => {
                "this host is not on its inside link; call it at its IPv6 address there"
            }
            Self::AddressTaken => "another key has this host's address and port",
            Self::Full => "it has as many hosts as it can take",
            Self::Moving => "this key keeps changing its address; check that only one host has it",
        }
    }
}

pub enum Message<'a> {
    Fetch { count: u16 },
    Batch(Terms, &'a [[u8; SUFFIX_LEN]]),
    Refusal(Reason),
}

impl<'a> Message<'a> {
    pub fn encode(&self) -> (u16, Vec<u8>) {
        match self {
            Self::Fetch { count } => (FETCH, [&[VERSION][..], &count.to_be_bytes()].concat()),
            Self::Batch(Terms { prefix, contact, host, binding_key, takes_batches }, suffixes) => {
                let terms = [
                    &[VERSION][..],
                    &prefix.encode(),
                    &contact.0,
                    &host.to_be_bytes(),
                    binding_key,
                    &[(*takes_batches).into()],
                ];
                (BATCH, [&terms.concat(), suffixes.as_flattened()].concat())
            }
            Self::Refusal(reason) => (REFUSAL, vec![VERSION, *reason as u8]),
        }
    }

    /// A host names the highest version that it speaks, and a router answers in one no higher.
    pub fn parse(function: u16, payload: &'a [u8]) -> Result<Self, Malformed> {
        let mut body = Reader(payload);
        match (function, body.byte()?) {
            (FETCH, _) => {
                Ok(Self::Fetch { count: u16::from_be_bytes(body.array()?).min(MAX_FETCH) })
            }
            (BATCH, VERSION) => {
                let terms = Terms {
                    prefix: Prefix::decode(body.array()?)?,
                    contact: Suffix(body.array()?),
                    host: u16::from_be_bytes(body.array()?),
                    binding_key: body.array()?,
                    takes_batches: body.byte()? != 0,
                };
                Ok(Self::Batch(terms, body.0.as_chunks().0))
            }
            (REFUSAL, VERSION) => {
                let (known, code) = (
                    [Reason::NotInside, Reason::AddressTaken, Reason::Full, Reason::Moving],
                    body.byte()?,
                );
                Ok(Self::Refusal(
                    known.into_iter().find(|it| *it as u8 == code).unwrap_or(Reason::Unknown),
                ))
            }
            _ => Err(Malformed),
        }
    }
}
