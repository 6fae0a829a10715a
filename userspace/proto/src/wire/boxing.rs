//! Sealing and opening a packet in its own buffer, with the clear header authenticated.

use super::header::{SHORT_HEADER, TAG, field};
use minimalt_sodium::{Forged, Secret, aegis, hash, secretbox};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Version {
    /// XSalsa20-Poly1305.
    Salsa = 0,
    /// AEGIS-256.
    Aegis = 1,
}

impl Version {
    pub const ALL: [Self; 2] = [Self::Salsa, Self::Aegis];

    pub fn from_wire(number: u8) -> Option<Self> {
        Self::ALL.get(usize::from(number)).copied()
    }

    /// Its bit in a record's list of accepted versions.
    pub fn bit(self) -> u8 {
        1 << self as u8
    }

    /// AEGIS has a 32-byte tag, and the half that does not fit the header ends the packet.
    pub fn trailer_len(self) -> usize {
        match self {
            Self::Salsa => 0,
            Self::Aegis => 16,
        }
    }

    /// `packet` is the header, the plaintext, and room for the trailer.
    pub fn seal(self, key: &Secret, packet: &mut [u8], header_len: usize) {
        let (header, rest) = packet.split_at_mut(header_len);
        let (text, trailer) = rest.split_at_mut(rest.len() - self.trailer_len());
        match self {
            Self::Salsa => {
                let tag = secretbox::seal(key, &salsa_nonce(header), text);
                header[TAG].copy_from_slice(&tag);
            }
            Self::Aegis => {
                let tag = aegis::seal(key, &padded_nonce(header), &header[TAG.end..], text);
                header[TAG].copy_from_slice(&tag[..16]);
                trailer.copy_from_slice(&tag[16..]);
            }
        }
    }

    /// Returns the plaintext. A failure may destroy the packet.
    pub fn open<'a>(
        self,
        key: &Secret,
        packet: &'a mut [u8],
        header_len: usize,
    ) -> Result<&'a mut [u8], Forged> {
        let (header, rest) = packet.split_at_mut_checked(header_len).ok_or(Forged)?;
        let text_len = rest.len().checked_sub(self.trailer_len()).ok_or(Forged)?;
        let (text, trailer) = rest.split_at_mut(text_len);
        match self {
            Self::Salsa => {
                secretbox::open(key, &salsa_nonce(header), text, &field(header, TAG.start))?;
            }
            Self::Aegis => {
                let mut tag = [0; 32];
                tag[..16].copy_from_slice(&header[TAG]);
                tag[16..].copy_from_slice(trailer);
                aegis::open(key, &padded_nonce(header), &header[TAG.end..], text, &tag)?;
            }
        }
        Ok(text)
    }
}

fn padded_nonce<const N: usize>(header: &[u8]) -> [u8; N] {
    let mut nonce = [0; N];
    nonce[..TAG.start].copy_from_slice(&header[..TAG.start]);
    nonce
}

/// A secret box has no associated data, so its nonce holds the whole header.
fn salsa_nonce(header: &[u8]) -> [u8; 24] {
    if header.len() == SHORT_HEADER {
        return padded_nonce(header);
    }
    hash("minimalt long nonce", &[&header[..TAG.start], &header[TAG.end..]])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::header::{ANSWER_HEADER, FIRST_HEADER};

    #[test]
    fn every_byte_of_a_packet_is_authenticated() {
        let key = Secret::random();
        for version in Version::ALL {
            for header_len in [SHORT_HEADER, ANSWER_HEADER, FIRST_HEADER] {
                let mut packet = [7; 200];
                version.seal(&key, &mut packet, header_len);
                for at in 0..packet.len() {
                    let mut altered = packet;
                    altered[at] ^= 1;
                    assert!(version.open(&key, &mut altered, header_len).is_err(), "byte {at}");
                }
                let text = version.open(&key, &mut packet, header_len).unwrap();
                assert_eq!(text, vec![7; 200 - header_len - version.trailer_len()]);
            }
        }
    }
}
