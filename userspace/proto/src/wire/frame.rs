//! The elements inside a tunnel's box. They are unordered, and harmless when repeated.

use super::Malformed;
use super::address::ADDRESS_LEN;
use super::codec::{ELEMENT_HEADER, MAX_VARINT, Reader, Writer, skip_unknown, varint_len};
use super::header::{ClientKey, TunnelId};
use super::prefix::{GRANT_LEN, Prefix, Suffix};
use super::puzzle::Puzzle;
use super::rpc::ResetCode;
use super::token::{TOKEN_LEN, Token};
use crate::limits::{MAX_ACK_RANGES, MAX_DATAGRAM};
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::time::Duration;

const PING: u8 = 1;
const ACK: u8 = 2;
const DATA: u8 = 3;
const CLOSE: u8 = 4;
const RESET: u8 = 5;
const WINDOW: u8 = 6;
const CREDIT: u8 = 7;
const PUZZLE: u8 = 8;
const SOLUTION: u8 = 9;
const NEXT_TID: u8 = 10;
const REKEY_NOW: u8 = 11;
const GOODBYE: u8 = 12;
const DATAGRAM: u8 = 13;
const TOKENS: u8 = 14;
const WANT_TOKENS: u8 = 15;
const MAX_PACKET: u8 = 16;
const ECN_COUNTS: u8 = 17;
const ADDRESSES: u8 = 18;
const PUNCH: u8 = 19;
const KEY_SHARE: u8 = 20;
const SITE_TOKENS: u8 = 21;

/// No frame is longer, except for data, datagrams, tokens, addresses, key shares and acknowledgments.
pub const MAX_SMALL_FRAME: usize = ELEMENT_HEADER + 8 + 32;

/// The key whose hash will be the tunnel's ID in a later generation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Announcement {
    pub generation: u64,
    pub key: ClientKey,
}

/// A receiver lowers a connection's limit by starting a new epoch, which the sender may accept.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Epochs {
    /// Of the limit in the same frame.
    pub own: u64,
    /// The last of the peer's whose limit this end keeps to.
    pub accepted: u64,
}

/// The packets that have arrived with each ECN mark, modulo 2³².
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EcnCounts {
    pub ect0: u32,
    pub ce: u32,
}

/// Half of an X-Wing public key from the client, or of a ciphertext from the server.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KeyShare<'a> {
    pub exchange: u64,
    pub is_second_half: bool,
    pub bytes: &'a [u8],
}

/// Where a frame's bytes belong in a datagram.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fragment {
    /// Counts the datagrams of one direction of a connection.
    pub number: u64,
    pub function: u16,
    /// Of the whole datagram.
    pub len: usize,
    pub offset: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Frame<'a> {
    Ping,
    Ack(Ack<'a>),
    Data {
        connection: u64,
        offset: u64,
        bytes: &'a [u8],
        end: bool,
    },
    Datagram {
        connection: u64,
        fragment: Fragment,
        bytes: &'a [u8],
    },
    Reset {
        connection: u64,
        code: ResetCode,
    },
    Window {
        connection: u64,
        limit: u64,
        epochs: Epochs,
    },
    Credit {
        highest: u64,
    },
    Puzzle(Puzzle),
    Solution([u8; 16]),
    NextTid(Announcement),
    RekeyNow {
        generation: u64,
    },
    Goodbye {
        highest_seen: u64,
    },
    Tokens {
        first: u64,
        tokens: &'a [[u8; TOKEN_LEN]],
    },
    /// From a host behind an access router.
    SiteTokens {
        first: u64,
        prefix: Prefix,
        grants: &'a [[u8; GRANT_LEN]],
    },
    WantTokens {
        up_to: u64,
        urgent: bool,
    },
    MaxPacket {
        len: u64,
    },
    EcnCounts(EcnCounts),
    /// The tunnel is relayed, and the server may be reached directly at these.
    Addresses(&'a [[u8; ADDRESS_LEN]]),
    Punch {
        probe: TunnelId,
        is_first: bool,
        addresses: &'a [[u8; ADDRESS_LEN]],
    },
    KeyShare(KeyShare<'a>),
}

impl<'a> Frame<'a> {
    /// Bytes after a frame's last field are ignored, so that frames can grow.
    pub fn next(frames: &mut Reader<'a>) -> Result<Option<Self>, Malformed> {
        while let Some((kind, mut body)) = frames.element()? {
            return Ok(Some(match kind {
                PING => Self::Ping,
                ACK => Self::Ack(Ack::parse(body)?),
                DATA | CLOSE => {
                    let (connection, offset) = (body.varint()?, body.varint()?);
                    Self::Data { connection, offset, bytes: body.0, end: kind == CLOSE }
                }
                DATAGRAM => {
                    let (connection, fragment) = (body.varint()?, Fragment::read(&mut body)?);
                    Self::Datagram { connection, fragment, bytes: body.0 }
                }
                RESET => {
                    let connection = body.varint()?;
                    Self::Reset { connection, code: ResetCode::from_wire(body.byte()?) }
                }
                WINDOW => {
                    let (connection, limit) = (body.varint()?, body.varint()?);
                    let [own, accepted] = [(); 2].map(|()| body.varint().unwrap_or(0));
                    Self::Window { connection, limit, epochs: Epochs { own, accepted } }
                }
                CREDIT => Self::Credit { highest: body.varint()? },
                PUZZLE => Self::Puzzle(Puzzle {
                    bits: body.byte()?,
                    time: 0,
                    masked: body.array()?,
                    digest: body.array()?,
                }),
                SOLUTION => Self::Solution(body.array()?),
                NEXT_TID => Self::NextTid(Announcement::read(&mut body)?),
                REKEY_NOW => Self::RekeyNow { generation: body.varint()? },
                GOODBYE => Self::Goodbye { highest_seen: body.varint()? },
                TOKENS => {
                    let (first, (tokens, _)) = (body.varint()?, body.0.as_chunks());
                    // Anything else could repeat the nonce of a packet under the tunnel's ID.
                    if !tokens.iter().all(|token| Token(*token).is_marked()) {
                        return Err(Malformed);
                    }
                    Self::Tokens { first, tokens }
                }
                SITE_TOKENS => {
                    let (first, prefix) = (body.varint()?, Prefix::decode(body.array()?)?);
                    let grants = body.0.as_chunks().0;
                    if !grants.iter().all(|grant| split_grant(grant).0.is_marked()) {
                        return Err(Malformed);
                    }
                    Self::SiteTokens { first, prefix, grants }
                }
                WANT_TOKENS => {
                    Self::WantTokens { up_to: body.varint()?, urgent: body.byte()? != 0 }
                }
                MAX_PACKET => Self::MaxPacket { len: body.varint()? },
                ECN_COUNTS => {
                    let (ect0, ce) = (body.varint()? as u32, body.varint()? as u32);
                    Self::EcnCounts(EcnCounts { ect0, ce })
                }
                ADDRESSES => Self::Addresses(body.0.as_chunks().0),
                PUNCH => Self::Punch {
                    probe: TunnelId::from_bits(u64::from_be_bytes(body.array()?)),
                    is_first: body.byte()? != 0,
                    addresses: body.0.as_chunks().0,
                },
                KEY_SHARE => Self::KeyShare(KeyShare {
                    exchange: body.varint()?,
                    is_second_half: body.byte()? != 0,
                    bytes: body.0,
                }),
                unknown => {
                    skip_unknown(unknown)?;
                    continue;
                }
            }));
        }
        Ok(None)
    }

    pub fn wants_ack(&self) -> bool {
        use Frame::*;
        !matches!(
            self,
            Ack(_)
                | Puzzle(_)
                | Goodbye { .. }
                | Tokens { .. }
                | SiteTokens { .. }
                | WantTokens { .. }
                | MaxPacket { .. }
                | EcnCounts(_)
                | Addresses(_)
                | Punch { .. }
        )
    }

    pub fn write(&self, out: &mut Writer) {
        match *self {
            Self::Ping => out.element(PING, |body| body),
            Self::Ack(ack) => out.element(ACK, |body| {
                body.varint(ack.delay.as_micros() as u64).varint(ack.largest).bytes(ack.runs.0)
            }),
            Self::Data { connection, offset, bytes, end } => {
                write_data(out, connection, offset, bytes.len(), end, |to| {
                    to.copy_from_slice(bytes)
                })
            }
            Self::Datagram { connection, fragment, bytes } => {
                fragment.write(out, connection, bytes.len(), |to| to.copy_from_slice(bytes))
            }
            Self::Reset { connection, code } => {
                out.element(RESET, |body| body.varint(connection).bytes(&[code as u8]));
            }
            Self::Window { connection, limit, epochs } => out.element(WINDOW, |body| {
                let body = body.varint(connection).varint(limit);
                if epochs == Epochs::default() {
                    body
                } else {
                    body.varint(epochs.own).varint(epochs.accepted)
                }
            }),
            Self::Credit { highest } => out.element(CREDIT, |body| body.varint(highest)),
            Self::Puzzle(puzzle) => out.element(PUZZLE, |body| {
                body.bytes(&[puzzle.bits]).bytes(&puzzle.masked).bytes(&puzzle.digest)
            }),
            Self::Solution(secret) => out.element(SOLUTION, |body| body.bytes(&secret)),
            Self::NextTid(next) => out.element(NEXT_TID, |body| next.write(body)),
            Self::RekeyNow { generation } => out.element(REKEY_NOW, |body| body.varint(generation)),
            Self::Goodbye { highest_seen } => {
                out.element(GOODBYE, |body| body.varint(highest_seen))
            }
            Self::Tokens { first, tokens } => {
                write_tokens(out, first, tokens.iter().copied().map(Token))
            }
            Self::SiteTokens { first, prefix, grants } => {
                write_site_tokens(out, first, prefix, grants.iter().map(split_grant))
            }
            Self::WantTokens { up_to, urgent } => {
                out.element(WANT_TOKENS, |body| body.varint(up_to).bytes(&[urgent.into()]))
            }
            Self::MaxPacket { len } => out.element(MAX_PACKET, |body| body.varint(len)),
            Self::Addresses(addresses) => {
                out.element(ADDRESSES, |body| body.bytes(addresses.as_flattened()))
            }
            Self::Punch { probe, is_first, addresses } => out.element(PUNCH, |body| {
                body.bytes(&probe.bits().to_be_bytes())
                    .bytes(&[is_first.into()])
                    .bytes(addresses.as_flattened())
            }),
            Self::KeyShare(KeyShare { exchange, is_second_half, bytes }) => out
                .element(KEY_SHARE, |body| {
                    body.varint(exchange).bytes(&[is_second_half.into()]).bytes(bytes)
                }),
            Self::EcnCounts(EcnCounts { ect0, ce }) => {
                out.element(ECN_COUNTS, |body| body.varint(ect0.into()).varint(ce.into()))
            }
        }
    }
}

impl Announcement {
    pub(super) fn read(body: &mut Reader) -> Result<Self, Malformed> {
        Ok(Self { generation: body.varint()?, key: ClientKey(body.array()?) })
    }

    pub(super) fn write<'w, 'b>(&self, body: &'w mut Writer<'b>) -> &'w mut Writer<'b> {
        body.varint(self.generation).bytes(&self.key.0)
    }
}

impl Fragment {
    /// The rest of `body` is its bytes.
    fn read(body: &mut Reader) -> Result<Self, Malformed> {
        let (number, function) = (body.varint()?, u16::from_be_bytes(body.array()?));
        let (len, offset) = (body.varint()?, body.varint()?);
        let fits = len <= MAX_DATAGRAM as u64 && offset + body.0.len() as u64 <= len;
        let fragment = Self { number, function, len: len as usize, offset: offset as usize };
        fits.then_some(fragment).ok_or(Malformed)
    }

    pub fn overhead(&self, connection: u64) -> usize {
        let varints = [connection, self.number, self.len as u64, self.offset as u64];
        ELEMENT_HEADER + 2 + varints.map(varint_len).iter().sum::<usize>()
    }

    pub fn write(
        &self,
        out: &mut Writer,
        connection: u64,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) {
        out.element(DATAGRAM, |body| {
            body.varint(connection).varint(self.number).bytes(&self.function.to_be_bytes());
            fill(body.varint(self.len as u64).varint(self.offset as u64).space(len));
            body
        });
    }
}

/// `first` counts the tokens that this end has issued before these.
pub fn write_tokens(out: &mut Writer, first: u64, tokens: impl Iterator<Item = Token>) {
    out.element(TOKENS, |body| tokens.fold(body.varint(first), |body, token| body.bytes(&token.0)));
}

pub fn write_site_tokens(
    out: &mut Writer,
    first: u64,
    prefix: Prefix,
    grants: impl Iterator<Item = (Token, Suffix)>,
) {
    out.element(SITE_TOKENS, |body| {
        let body = body.varint(first).bytes(&prefix.encode());
        grants.fold(body, |body, (token, suffix)| body.bytes(&token.0).bytes(&suffix.0))
    });
}

pub fn split_grant(grant: &[u8; GRANT_LEN]) -> (Token, Suffix) {
    let (token, suffix) = grant.first_chunk().zip(grant.last_chunk()).expect("both are shorter");
    (Token(*token), Suffix(*suffix))
}

pub fn data_overhead(connection: u64, offset: u64) -> usize {
    ELEMENT_HEADER + varint_len(connection) + varint_len(offset)
}

/// Lets `fill` copy straight from a send buffer into the packet.
pub fn write_data(
    out: &mut Writer,
    connection: u64,
    offset: u64,
    len: usize,
    end: bool,
    fill: impl FnOnce(&mut [u8]),
) {
    out.element(if end { CLOSE } else { DATA }, |body| {
        fill(body.varint(connection).varint(offset).space(len));
        body
    });
}

/// Received packet numbers: from the largest down, lengths of runs received and missing in turn.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ack<'a> {
    pub delay: Duration,
    pub largest: u64,
    runs: Reader<'a>,
}

impl<'a> Ack<'a> {
    /// Room for a frame with one range.
    pub const MIN_ROOM: usize = ELEMENT_HEADER + 3 * 8;

    fn parse(mut body: Reader<'a>) -> Result<Self, Malformed> {
        let (delay, largest) = (Duration::from_micros(body.varint()?), body.varint()?);
        let (mut runs, mut below, mut count) = (body, largest + 1, 0);
        while !runs.0.is_empty() {
            below = below.checked_sub(runs.varint()? + 1).ok_or(Malformed)?;
            count += 1;
        }
        let well_formed = count % 2 == 1 && count < 2 * MAX_ACK_RANGES && largest < MAX_VARINT;
        well_formed.then_some(Self { delay, largest, runs: body }).ok_or(Malformed)
    }

    /// From the highest to the lowest.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let (mut runs, mut below) = (self.runs, self.largest + 1);
        let every_run = std::iter::from_fn(move || {
            let end = below;
            below -= runs.varint().ok()? + 1;
            Some(below..end)
        });
        every_run.step_by(2)
    }

    /// Writes as many of the ranges, highest first, as fit. There must be at least one.
    pub fn write(out: &mut Writer, delay: Duration, ranges: impl Iterator<Item = Range<u64>>) {
        out.element(ACK, |body| {
            let mut above = None;
            for range in ranges.take(MAX_ACK_RANGES) {
                match above {
                    None => body.varint(delay.as_micros() as u64).varint(range.end - 1),
                    Some(_) if body.room() < 16 => break,
                    Some(above) => body.varint(above - range.end - 1),
                };
                body.varint(range.end - range.start - 1);
                above = Some(range.start);
            }
            body
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn acknowledged_ranges_read_back() {
        let ranges = [900..1000, 898..899, 0..70];
        let mut buffer = [0; 100];
        Ack::write(&mut Writer::new(&mut buffer), Duration::ZERO, ranges.iter().cloned());
        let Ok(Some(Frame::Ack(ack))) = Frame::next(&mut Reader(&buffer)) else { panic!() };
        assert!(ack.ranges().eq(ranges));
    }

    #[test]
    fn unknown_frames_are_skipped_unless_critical() {
        assert_eq!(Frame::next(&mut Reader(&[0x55, 0, 1, 9, PING, 0, 0])), Ok(Some(Frame::Ping)));
        assert_eq!(Frame::next(&mut Reader(&[0xd5, 0, 1, 9, PING, 0, 0])), Err(Malformed));
    }
}
