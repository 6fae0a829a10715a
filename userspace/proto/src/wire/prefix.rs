//! A site's IPv6 prefix, and the one-time addresses in it that come with tokens.

use super::Malformed;
use super::token::{TOKEN_LEN, Token};
use minimalt_sodium::siphash64;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

pub const PREFIX_LEN: usize = 9;
pub const SUFFIX_LEN: usize = 12;
/// A packet to this port ends with a suffix, which the sender's own router makes its destination.
pub const TRAILER_PORT: u16 = 9;
/// A token, and the suffix of the address that its packet goes to.
pub const GRANT_LEN: usize = TOKEN_LEN + SUFFIX_LEN;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Prefix {
    /// The first half of an address, with zeros after the prefix.
    network: u64,
    length: u8,
}

/// The last 10 bytes of an address, and a port.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Suffix(pub [u8; SUFFIX_LEN]);

impl Prefix {
    pub const LENGTHS: RangeInclusive<u8> = 48..=64;

    /// `None` unless it is global or unique local. The other ranges, and Teredo's, stand for this
    /// host or for IPv4 hosts, at which a peer could then aim packets.
    pub fn new(network: Ipv6Addr, length: u8) -> Option<Self> {
        let [first, second, ..] = network.segments();
        let is_global = first >> 13 == 1 && (first, second) != (0x2001, 0);
        let is_valid = Self::LENGTHS.contains(&length)
            && network.to_bits() << length == 0
            && (is_global || network.is_unique_local());
        is_valid.then_some(Self { network: (network.to_bits() >> 64) as u64, length })
    }

    pub fn network(self) -> Ipv6Addr {
        Ipv6Addr::from_bits(u128::from(self.network) << 64)
    }

    pub fn length(self) -> u8 {
        self.length
    }

    pub fn contains(self, address: IpAddr) -> bool {
        let IpAddr::V6(address) = address else { return false };
        (address.to_bits() ^ self.network().to_bits()) >> (128 - self.length) == 0
    }

    /// Always within the prefix: the suffix's bits that overlap it are ignored.
    pub fn join(self, Suffix(bytes): Suffix) -> SocketAddr {
        let mut padded = [0; 16];
        padded[16 - SUFFIX_LEN..].copy_from_slice(&bytes);
        let both = u128::from_be_bytes(padded);
        let address = self.network().to_bits() | both >> 16 & u128::MAX >> self.length;
        (Ipv6Addr::from_bits(address), both as u16).into()
    }

    /// The suffix of the address that [`Self::join`] gives.
    pub fn confine(self, Suffix(mut bytes): Suffix) -> Suffix {
        let own_bits = u16::MAX.unbounded_shr((self.length - 48).into());
        let subnet = self.network as u16 | u16::from_be_bytes([bytes[0], bytes[1]]) & own_bits;
        bytes[..2].copy_from_slice(&subnet.to_be_bytes());
        Suffix(bytes)
    }

    pub fn encode(self) -> [u8; PREFIX_LEN] {
        let mut bytes = [self.length; PREFIX_LEN];
        bytes[..8].copy_from_slice(&self.network.to_be_bytes());
        bytes
    }

    pub fn decode([network @ .., length]: [u8; PREFIX_LEN]) -> Result<Self, Malformed> {
        let network = u128::from(u64::from_be_bytes(network)) << 64;
        Self::new(Ipv6Addr::from_bits(network), length).ok_or(Malformed)
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.network(), self.length)
    }
}

impl Suffix {
    pub fn of(address: Ipv6Addr, port: u16) -> Self {
        let both = (address.to_bits() << 16 | u128::from(port)).to_be_bytes();
        Self(*both.last_chunk().expect("it is shorter"))
    }

    /// Masks the address under the token, so that the router passes it with that token alone.
    /// Otherwise a host's own peer could send to a captured address, and see if that host answers.
    pub fn bound_to(mut self, token: &Token, binding_key: &[u8; 16]) -> Self {
        let mask = siphash64(binding_key, &token.0[1..8]);
        self.0[2..10].iter_mut().zip(mask).for_each(|(byte, mask)| *byte ^= mask);
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn prefix_never_covers_this_host_or_ipv4() {
        let is_taken = |text: &str, length| Prefix::new(text.parse().unwrap(), length).is_some();
        for network in ["::", "64:ff9b::", "64:ff9b:1::", "2001::", "fe80::", "ff02::"] {
            assert!(!is_taken(network, 48), "{network}");
        }
        assert!(is_taken("2001:db8:1::", 48) && is_taken("fd00:0:0:1::", 64));
        assert!(!is_taken("2001:db8::", 47) && !is_taken("2001:db8::", 65));
        assert!(!is_taken("2001:db8:1:1::", 48));
    }

    proptest! {
        #[test]
        fn no_suffix_leads_out_of_the_prefix(suffix: [u8; SUFFIX_LEN], length in Prefix::LENGTHS) {
            let prefix = Prefix::new("2001:db8:1::".parse().unwrap(), length).unwrap();
            prop_assert!(prefix.contains(prefix.join(Suffix(suffix)).ip()));
            let whole = Prefix::new(prefix.network(), 48).unwrap();
            prop_assert_eq!(whole.join(prefix.confine(Suffix(suffix))), prefix.join(Suffix(suffix)));
        }
    }
}
