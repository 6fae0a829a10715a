//! The encoding of the state that a daemon hands to its successor: MessagePack, with fields and
//! variants by name.
//!
//! The names of every type that derives `Serialize` here are therefore a format, which later releases
//! must read. Give a new field `#[serde(default)]`, and a renamed one an `alias`. When an older
//! release could misread what is written, raise [`FORMAT`].

use minimalt_sodium::{Secret, SecretBuffer, SigningKey};
use parking_lot::Mutex;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

pub const FORMAT: u32 = 0;

pub fn encode(value: &impl Serialize) -> io::Result<SecretBuffer> {
    let mut bytes = SecretBuffer::default();
    // Only the readable form of a socket address keeps its scope.
    let mut serializer =
        rmp_serde::Serializer::new(&mut bytes).with_struct_map().with_human_readable();
    value.serialize(&mut serializer).map_err(io::Error::other)?;
    Ok(bytes)
}

pub fn decode<'de, T: Deserialize<'de>>(bytes: &'de [u8]) -> io::Result<T> {
    let mut deserializer = rmp_serde::Deserializer::from_read_ref(bytes).with_human_readable();
    T::deserialize(&mut deserializer).map_err(io::Error::other)
}

/// Defines one format twice: with borrowed fields to write it, and with owned ones to read it.
#[macro_export]
macro_rules! snapshot_format {
    ($vis:vis $borrowed:ident, $owned:ident { $($(#[$meta:meta])* $field:ident: $type:ty,)* }) => {
        #[derive(serde::Serialize)]
        $vis struct $borrowed<'a> { $($(#[$meta])* $field: &'a $type,)* }

        #[derive(serde::Deserialize)]
        $vis struct $owned { $($(#[$meta])* $field: $type,)* }
    };
}

/// An alias, since serde would borrow a plain `&str` from its input.
pub(crate) type Reason = &'static str;

/// Each wording is kept once. The daemon that wrote them has only a few.
pub(crate) fn read_reason<'de, D: Deserializer<'de>>(from: D) -> Result<Reason, D::Error> {
    static KNOWN: Mutex<BTreeSet<Reason>> = Mutex::new(BTreeSet::new());
    let (text, mut known) = (String::deserialize(from)?, KNOWN.lock());
    let reason = known.get(&*text).copied().unwrap_or_else(|| text.leak());
    known.insert(reason);
    Ok(reason)
}

/// A [`Secret`] has no `Serialize` of its own, so that it can reach no other output.
pub(crate) mod secret {
    use super::*;

    pub fn serialize<S: Serializer>(secret: &Secret, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_bytes(secret.expose())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Secret, D::Error> {
        let bytes: &[u8; 32] = serde_bytes::deserialize(from)?;
        Ok(Secret::filled_by(|secret| secret.copy_from_slice(bytes)))
    }
}

pub mod user_key {
    use super::*;

    type Key = Option<Arc<SigningKey>>;

    pub fn serialize<S: Serializer>(key: &Key, to: S) -> Result<S::Ok, S::Error> {
        serde_bytes::serialize(&key.as_ref().map(|key| key.seed().expose()), to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Key, D::Error> {
        let seed: Option<&[u8; 32]> = serde_bytes::deserialize(from)?;
        let seed = seed.map(|bytes| Secret::filled_by(|seed| seed.copy_from_slice(bytes)));
        Ok(seed.map(SigningKey::from_seed).map(Arc::new))
    }
}

/// The capacity, and the entries from the least recently used on.
pub mod lru {
    use super::*;
    use hashlink::LruCache;
    use std::hash::Hash;

    pub fn serialize<K, V, S>(cache: &LruCache<K, V>, to: S) -> Result<S::Ok, S::Error>
    where
        K: Serialize + Hash + Eq,
        V: Serialize,
        S: Serializer,
    {
        (cache.capacity(), Vec::from_iter(cache)).serialize(to)
    }

    pub fn deserialize<'de, K, V, D>(from: D) -> Result<LruCache<K, V>, D::Error>
    where
        K: Deserialize<'de> + Hash + Eq,
        V: Deserialize<'de>,
        D: Deserializer<'de>,
    {
        let (capacity, entries) = <(usize, Vec<(K, V)>)>::deserialize(from)?;
        if entries.len() > capacity {
            return Err(D::Error::custom("a cache is over its capacity"));
        }
        let mut cache = LruCache::new(capacity);
        cache.extend(entries);
        Ok(cache)
    }
}
