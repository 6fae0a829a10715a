//! Variable-length integers (as RFC 9000 §16) and length-prefixed elements.

use super::Malformed;

pub const MAX_VARINT: u64 = (1 << 62) - 1;
/// An element's type and its two-byte length.
pub const ELEMENT_HEADER: usize = 3;
/// Marks an element that a receiver must understand or refuse.
pub const CRITICAL: u8 = 0x80;
const PADDING: u8 = 0;

pub fn varint_len(value: u64) -> usize {
    match value {
        0..0x40 => 1,
        0x40..0x4000 => 2,
        0x4000..0x4000_0000 => 4,
        _ => 8,
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..len).ok_or(Malformed)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        self.bytes(N)?.try_into().map_err(|_| Malformed)
    }

    pub fn byte(&mut self) -> Result<u8, Malformed> {
        self.0.split_off_first().copied().ok_or(Malformed)
    }

    pub fn varint(&mut self) -> Result<u64, Malformed> {
        let first = self.byte()?;
        let rest = self.bytes((1 << (first >> 6)) - 1)?;
        Ok(rest.iter().fold(u64::from(first & 0x3f), |value, byte| value << 8 | u64::from(*byte)))
    }

    /// The next element's type and body. Padding runs to the end.
    pub fn element(&mut self) -> Result<Option<(u8, Reader<'a>)>, Malformed> {
        if self.0.first().is_none_or(|kind| *kind == PADDING) {
            return Ok(None);
        }
        let kind = self.byte()?;
        let len = u16::from_be_bytes(self.array()?);
        Ok(Some((kind, Reader(self.bytes(len.into())?))))
    }
}

/// The rule for an element of unknown type.
pub fn skip_unknown(kind: u8) -> Result<(), Malformed> {
    if kind & CRITICAL == 0 { Ok(()) } else { Err(Malformed) }
}

/// Fills a buffer. The caller checks [`Writer::room`] first.
pub struct Writer<'a> {
    buffer: &'a mut [u8],
    len: usize,
}

impl<'a> Writer<'a> {
    pub fn new(buffer: &'a mut [u8]) -> Self {
        Self { buffer, len: 0 }
    }

    pub fn written(&self) -> usize {
        self.len
    }

    pub fn room(&self) -> usize {
        self.buffer.len() - self.len
    }

    pub fn space(&mut self, len: usize) -> &mut [u8] {
        self.len += len;
        &mut self.buffer[self.len - len..self.len]
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.space(bytes.len()).copy_from_slice(bytes);
        self
    }

    pub fn varint(&mut self, value: u64) -> &mut Self {
        let len = varint_len(value);
        let tagged = value.min(MAX_VARINT) | u64::from(len.ilog2()) << (len * 8 - 2);
        self.bytes(&tagged.to_be_bytes()[8 - len..])
    }

    pub fn element(&mut self, kind: u8, body: impl FnOnce(&mut Self) -> &mut Self) {
        self.bytes(&[kind, 0, 0]);
        let start = self.len;
        body(self);
        let len = (self.len - start) as u16;
        self.buffer[start - 2..start].copy_from_slice(&len.to_be_bytes());
    }

    pub fn pad_to(&mut self, len: usize) {
        self.space(len.saturating_sub(self.len)).fill(PADDING);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn varints_read_back(value in 0..=MAX_VARINT, shift in 0..62u32) {
            let (value, mut buffer) = (value >> shift, [0; 8]);
            let len = Writer::new(&mut buffer).varint(value).written();
            prop_assert_eq!(Reader(&buffer[..len]).varint(), Ok(value));
            prop_assert_eq!(Reader(&buffer[..len - 1]).varint(), Err(Malformed));
        }
    }
}
