//! The unit of all buffers.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_bytes::Bytes;
use std::ops::{Deref, DerefMut};

pub(crate) const CHUNK: usize = 16 * 1024;
const BLOCK: usize = 64;

/// It holds zeros wherever it is unused.
pub(crate) struct Chunk(Box<[u8]>);

impl Chunk {
    pub fn zeroed() -> Self {
        Self(vec![0; CHUNK].into())
    }
}

impl Deref for Chunk {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Chunk {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

/// An offset and bytes, without the zeros at either end. Most chunks are nearly empty.
impl Serialize for Chunk {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let (blocks, is_used) = (self.as_chunks::<BLOCK>().0, |block: &_| *block != [0; BLOCK]);
        let end = blocks.iter().rposition(is_used).map_or(0, |last| last + 1);
        let start = blocks[..end].iter().position(is_used).unwrap_or(0);
        (start * BLOCK, Bytes::new(blocks[start..end].as_flattened())).serialize(to)
    }
}

impl<'de> Deserialize<'de> for Chunk {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let ((start, bytes), mut chunk) = (<(usize, &Bytes)>::deserialize(from)?, Self::zeroed());
        let place = chunk.get_mut(start..).and_then(|rest| rest.get_mut(..bytes.len()));
        place.ok_or_else(|| D::Error::custom("a chunk is too long"))?.copy_from_slice(bytes);
        Ok(chunk)
    }
}
