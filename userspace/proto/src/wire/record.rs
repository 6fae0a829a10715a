//! The ephemeral record (§3.4): what a client needs to box its first packet.

use super::Malformed;
use super::codec::{Reader, Writer, skip_unknown};
use super::header::LONG_TERM_SLOT;
use crate::Identity;
use crate::limits::{BASE_PACKET, MAX_PACKET};
use minimalt_sodium::{SIGNATURE_LEN, SigningKey, hash, verify};
use serde::{Deserialize, Serialize};
use std::time::Duration;

const FORMAT: u8 = 0;
const ONE_TIME_IDS: u8 = 1;
const POST_QUANTUM: u8 = 2;
const ONE_TIME_ADDRESSES: u8 = 3;

/// Whether a host mixes the secrets of X-Wing exchanges into its tunnels' keys.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum PostQuantum {
    Off,
    /// With peers that can. A tunnel's first data does not wait for it.
    #[default]
    Auto,
    /// No connection starts without it.
    Require,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub identity: Identity,
    pub ephemeral: [u8; 32],
    pub slot: u8,
    /// One bit for each accepted box version.
    pub versions: u8,
    pub min_first_packet: u16,
    /// Seconds since 1970.
    pub not_before: u64,
    pub not_after: u64,
    /// The server takes tunnels that use them.
    pub one_time_ids: bool,
    /// It takes tunnels that use one-time IDs, with addresses from either end's access router.
    #[serde(default)]
    pub one_time_addresses: bool,
    pub post_quantum: PostQuantum,
}

fn signed_digest(body: &[u8]) -> [u8; 64] {
    hash("minimalt ephemeral record", &[body])
}

impl Record {
    pub fn lifetime(&self) -> Duration {
        Duration::from_secs(self.not_after.saturating_sub(self.not_before))
    }

    /// How long to use it, given an unsigned claim. The signed dates are whole seconds.
    pub fn usable_for(&self, claimed: Duration) -> Duration {
        claimed.min(self.lifetime().saturating_add(Duration::from_secs(1)))
    }

    pub fn sign(&self, key: &SigningKey) -> Vec<u8> {
        let mut bytes = vec![FORMAT];
        bytes.extend(self.identity.0.iter().chain(&self.ephemeral));
        bytes.extend([self.slot, self.versions]);
        bytes.extend(self.min_first_packet.to_be_bytes());
        bytes.extend(self.not_before.to_be_bytes());
        bytes.extend(self.not_after.to_be_bytes());
        if self.one_time_ids {
            bytes.extend([ONE_TIME_IDS, 0, 0]);
        }
        if self.post_quantum != PostQuantum::Off {
            bytes.extend([POST_QUANTUM, 0, 1, (self.post_quantum == PostQuantum::Require).into()]);
        }
        if self.one_time_addresses {
            bytes.extend([ONE_TIME_ADDRESSES, 0, 0]);
        }
        bytes.extend(key.sign(&signed_digest(&bytes)));
        bytes
    }

    /// Checks the form, and the signature under the identity that the record names.
    pub fn verify(bytes: &[u8]) -> Result<Self, Malformed> {
        let (signed, signature) = bytes.split_last_chunk::<SIGNATURE_LEN>().ok_or(Malformed)?;
        let mut body = Reader(signed);
        let format = body.byte()?;
        let mut record = Self {
            identity: Identity(body.array()?),
            ephemeral: body.array()?,
            slot: body.byte()?,
            versions: body.byte()?,
            min_first_packet: u16::from_be_bytes(body.array()?),
            not_before: u64::from_be_bytes(body.array()?),
            not_after: u64::from_be_bytes(body.array()?),
            one_time_ids: false,
            one_time_addresses: false,
            post_quantum: PostQuantum::Off,
        };
        while let Some((extension, mut fields)) = body.element()? {
            match extension {
                ONE_TIME_IDS => record.one_time_ids = true,
                ONE_TIME_ADDRESSES => record.one_time_addresses = true,
                POST_QUANTUM if fields.byte()? == 0 => record.post_quantum = PostQuantum::Auto,
                POST_QUANTUM => record.post_quantum = PostQuantum::Require,
                unknown => skip_unknown(unknown)?,
            }
        }
        let padding = usize::from(record.min_first_packet);
        if format != FORMAT
            || record.slot >= LONG_TERM_SLOT
            || !(BASE_PACKET..=MAX_PACKET).contains(&padding)
        {
            return Err(Malformed);
        }
        verify(&record.identity.0, &signed_digest(signed), signature).map_err(|_| Malformed)?;
        Ok(record)
    }
}

/// A signed record straight from its server, which says how much longer it is good, so that no
/// clocks need agree.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FreshRecord<'a> {
    pub remaining: Duration,
    pub signed: &'a [u8],
}

impl<'a> FreshRecord<'a> {
    pub fn read(mut body: Reader<'a>) -> Result<Self, Malformed> {
        Ok(Self { remaining: Duration::from_millis(body.varint()?), signed: body.0 })
    }

    pub fn write<'w, 'b>(&self, body: &'w mut Writer<'b>) -> &'w mut Writer<'b> {
        body.varint(self.remaining.as_millis() as u64).bytes(self.signed)
    }
}
