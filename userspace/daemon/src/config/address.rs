//! How users write targets and listeners.

use super::locate;
use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// A `TARGET` or `LISTEN`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum StreamAddress {
    Tcp(SocketAddr),
    Udp(SocketAddr),
    Unix(PathBuf),
}

impl FromStr for StreamAddress {
    type Err = String;

    /// A name such as `localhost` is resolved here, once, to its IPv4 address if it has one.
    fn from_str(text: &str) -> Result<Self, String> {
        let resolve = |place: &str| {
            let place = place.trim_matches('/');
            let found = place.to_socket_addrs().map_err(|error| {
                format!("{place:?} is not ADDRESS:PORT, such as 127.0.0.1:8080: {error}")
            })?;
            found.min_by_key(SocketAddr::is_ipv6).ok_or(format!("{place:?} has no address"))
        };
        match text.split_once(':') {
            Some((scheme, place)) if scheme.eq_ignore_ascii_case("tcp") => {
                resolve(place).map(Self::Tcp)
            }
            Some((scheme, place)) if scheme.eq_ignore_ascii_case("udp") => {
                resolve(place).map(Self::Udp)
            }
            Some((scheme, path)) if scheme.eq_ignore_ascii_case("unix") && !path.is_empty() => {
                Ok(Self::Unix(locate(Path::new(""), path)))
            }
            _ => Err(format!("{text:?} is not tcp:ADDRESS:PORT, udp:ADDRESS:PORT or unix:PATH")),
        }
    }
}

impl fmt::Display for StreamAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => write!(f, "tcp:{address}"),
            Self::Udp(address) => write!(f, "udp:{address}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}
