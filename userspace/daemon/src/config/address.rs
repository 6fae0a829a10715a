//! How users write targets and listeners.

use super::locate;
use minimalt_directory::Place;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// A `TARGET` or `LISTEN`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum StreamAddress {
    Tcp(Place),
    Udp(Place),
    Unix(PathBuf),
}

impl StreamAddress {
    /// `None` for a Unix socket.
    pub fn place(&self) -> Option<&Place> {
        match self {
            Self::Tcp(place) | Self::Udp(place) => Some(place),
            Self::Unix(_) => None,
        }
    }
}

impl FromStr for StreamAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = |place: &str| {
            let place = place.trim_matches('/');
            Place::parse(place, None)
                .ok_or(format!("{place:?} is not ADDRESS:PORT, such as 127.0.0.1:8080"))
        };
        match text.split_once(':') {
            Some((scheme, place)) if scheme.eq_ignore_ascii_case("tcp") => {
                parse(place).map(Self::Tcp)
            }
            Some((scheme, place)) if scheme.eq_ignore_ascii_case("udp") => {
                parse(place).map(Self::Udp)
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
