//! The names of hosts, users, services and sessions.

use crate::limits::MAX_SERVICE_NAME;
use arrayvec::ArrayString;
use data_encoding::{BASE32_NOPAD, HEXLOWER};
use minimalt_sodium::SigningKey;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

/// The Ed25519 public key of a host or user.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Identity(pub [u8; 32]);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum IdentityError {
    #[error("a public key has 52 characters, and this has {0}")]
    Length(usize),
    #[error("a public key is base32, the letters a-z and the digits 2-7, and ends in a or q")]
    Alphabet,
}

impl Identity {
    pub fn of(key: &SigningKey) -> Self {
        Self(*key.public())
    }

    /// False for the many 32-byte strings, such as most mistyped keys, that are nobody's key.
    pub fn is_valid(&self) -> bool {
        minimalt_sodium::agreement_key(&self.0).is_some()
    }
}

impl FromStr for Identity {
    type Err = IdentityError;

    fn from_str(text: &str) -> Result<Self, IdentityError> {
        let length = text.chars().count();
        if length != 52 {
            return Err(IdentityError::Length(length));
        }
        let mut letters: [u8; 52] =
            text.as_bytes().try_into().map_err(|_| IdentityError::Alphabet)?;
        letters.make_ascii_uppercase();
        let mut key = [0; 32];
        BASE32_NOPAD.decode_mut(&letters, &mut key).map_err(|_| IdentityError::Alphabet)?;
        Ok(Self(key))
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut buffer = [0; 52];
        BASE32_NOPAD.encode_mut(&self.0, &mut buffer);
        buffer.make_ascii_lowercase();
        f.write_str(str::from_utf8(&buffer).map_err(|_| fmt::Error)?)
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A server, and where to try it, in order of preference.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Target {
    pub identity: Identity,
    pub addresses: Vec<SocketAddr>,
    /// For some of those addresses, a TCP port other than their own that leads to the server too.
    pub tcp_ports: Vec<(SocketAddr, u16)>,
}

impl Target {
    pub fn new(identity: Identity, addresses: Vec<SocketAddr>) -> Self {
        Self { identity, addresses, tcp_ports: Vec::new() }
    }
}

/// Lower case, and safe to print wherever it came from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ServiceName(ArrayString<MAX_SERVICE_NAME>);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("a service name has 1 to {MAX_SERVICE_NAME} letters, digits, dots, dashes or underscores")]
pub struct ServiceNameError;

impl ServiceName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for ServiceName {
    type Err = ServiceNameError;

    fn from_str(text: &str) -> Result<Self, ServiceNameError> {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
        if text.is_empty() || !text.bytes().all(allowed) {
            return Err(ServiceNameError);
        }
        let mut name = ArrayString::from(text).map_err(|_| ServiceNameError)?;
        name.make_ascii_lowercase();
        Ok(Self(name))
    }
}

impl fmt::Display for ServiceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Equal at both ends of one connection and unique to it. It is not secret.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SessionId(pub [u8; 32]);

impl fmt::Display for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(HEXLOWER.encode_mut_str(&self.0, &mut [0; 64]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn identity_reads_back_in_either_case() {
        let identity = Identity(std::array::from_fn(|i| i as u8 * 7));
        let text = identity.to_string();
        assert_eq!(text.parse(), Ok(identity));
        assert_eq!(text.to_uppercase().parse(), Ok(identity));
        assert_eq!(text[1..].parse::<Identity>(), Err(IdentityError::Length(51)));
        assert_eq!("é".repeat(52).parse::<Identity>(), Err(IdentityError::Alphabet));
    }

    #[test]
    fn service_names_hold_no_control_characters() {
        assert_eq!("Web".parse::<ServiceName>().unwrap().as_str(), "web");
        for bad in ["", "a b", "a\n", "\x1b[2J", &"x".repeat(65)] {
            assert_eq!(bad.parse::<ServiceName>(), Err(ServiceNameError));
        }
    }
}
