//! The frames of `mode=framed`.

use crate::Error;
use serde::{Deserialize, Serialize};

pub const HEADER_LEN: usize = 7;
pub const MAX_PAYLOAD: usize = 1 << 20;
pub const MAX_DATAGRAM: usize = 16 * 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Message = 0,
    End = 1,
    /// Its payload, if any, is an explanation.
    Reset = 2,
    /// It may be lost or overtaken, but never arrives twice. Needs `datagrams=yes`.
    Datagram = 3,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    pub kind: Kind,
    pub function: u16,
    pub len: usize,
}

impl Header {
    pub const END: Self = Self { kind: Kind::End, function: 0, len: 0 };
    pub const RESET: Self = Self { kind: Kind::Reset, function: 0, len: 0 };

    pub fn message(function: u16, len: usize) -> Result<Self, Error> {
        if len > MAX_PAYLOAD {
            return Err(Error::Invalid(format!(
                "a frame holds at most {MAX_PAYLOAD} bytes, not {len}"
            )));
        }
        Ok(Self { kind: Kind::Message, function, len })
    }

    pub fn datagram(function: u16, len: usize) -> Result<Self, Error> {
        if len > MAX_DATAGRAM {
            return Err(Error::Invalid(format!(
                "a datagram holds at most {MAX_DATAGRAM} bytes, not {len}"
            )));
        }
        Ok(Self { kind: Kind::Datagram, function, len })
    }

    pub fn encode(&self) -> [u8; HEADER_LEN] {
        let mut bytes = [self.kind as u8; HEADER_LEN];
        bytes[1..3].copy_from_slice(&self.function.to_be_bytes());
        bytes[3..].copy_from_slice(&(self.len as u32).to_be_bytes());
        bytes
    }

    pub fn parse([kind, high, low, len @ ..]: [u8; HEADER_LEN]) -> Result<Self, Error> {
        let header =
            Self::message(u16::from_be_bytes([high, low]), u32::from_be_bytes(len) as usize)?;
        match (kind, header.len) {
            (0, _) => Ok(header),
            (1, 0) => Ok(Self::END),
            (1, _) => Err(Error::Invalid("an end frame has no payload".into())),
            (2, _) => Ok(Self { kind: Kind::Reset, ..header }),
            (3, len) => Self::datagram(header.function, len),
            _ => Err(Error::Invalid(format!("there is no frame of kind {kind}"))),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Piece<'a> {
    Header(Header),
    Payload(&'a [u8]),
}

/// Reads what an application sends, however it is split.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct FrameParser {
    header: [u8; HEADER_LEN],
    header_len: usize,
    payload_left: usize,
    ended: bool,
}

impl FrameParser {
    pub fn is_between_frames(&self) -> bool {
        self.header_len == 0 && self.payload_left == 0
    }

    pub fn has_ended(&self) -> bool {
        self.ended
    }

    /// Takes the next piece off `bytes`. `None` once they are used up.
    pub fn next<'a>(&mut self, bytes: &mut &'a [u8]) -> Result<Option<Piece<'a>>, Error> {
        let mut take =
            |wanted: usize| bytes.split_off(..wanted.min(bytes.len())).unwrap_or_default();
        if self.payload_left > 0 {
            let payload = take(self.payload_left);
            self.payload_left -= payload.len();
            return Ok((!payload.is_empty()).then_some(Piece::Payload(payload)));
        }
        let part = take(HEADER_LEN - self.header_len);
        self.header[self.header_len..][..part.len()].copy_from_slice(part);
        self.header_len += part.len();
        if self.header_len < HEADER_LEN {
            return Ok(None);
        }
        self.header_len = 0;
        let header = Header::parse(self.header)?;
        if self.ended && header.kind != Kind::Reset {
            return Err(Error::Invalid("only a reset may follow the end frame".into()));
        }
        (self.payload_left, self.ended) =
            (header.len, matches!(header.kind, Kind::End | Kind::Reset));
        Ok(Some(Piece::Header(header)))
    }
}
