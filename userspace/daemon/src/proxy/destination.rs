//! The hosts that programs ask a proxy for.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

/// One spelling for each host, so that no other escapes the memory of its record.
pub(super) fn canonical(host: &str) -> String {
    let host = host.trim_end_matches('.');
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => address.to_canonical().to_string(),
        Err(_) => host.to_ascii_lowercase(),
    }
}

/// Where a program wants to go. The host is printable, with no spaces.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Destination {
    pub host: String,
    pub port: u16,
}

impl Destination {
    pub fn named(name: &[u8], port: u16) -> Option<Self> {
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b".-_@:[]".contains(byte);
        let name = str::from_utf8(name).ok().filter(|_| name.iter().all(is_plain))?;
        Some(Self { host: canonical(name), port }).filter(|named| !named.host.is_empty())
    }
}

impl From<SocketAddr> for Destination {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_canonical().to_string(), port: address.port() }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_host_is_one_name() {
        let host = |name: &str| Destination::named(name.as_bytes(), 80).map(|to| to.host);
        for (spelling, name) in [
            ("Web.Example.", "web.example"),
            ("[FD00:0::1]", "fd00::1"),
            ("::ffff:10.0.0.5", "10.0.0.5"),
            ("10.0.0.5.", "10.0.0.5"),
        ] {
            assert_eq!(host(spelling).unwrap(), name);
        }
        for bad in ["", ".", "a b", "a\nb", "user=root", "caf\u{e9}"] {
            assert_eq!(host(bad), None);
        }
    }
}
