//! An address as users write it, which may be a name to look up when it is needed.

use crate::MAX_ADDRESSES;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use tokio::sync::Semaphore;

/// Each lookup in the DNS takes a thread, which nothing can interrupt.
static DNS_THREADS: Semaphore = Semaphore::const_new(64);

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Place {
    Address(SocketAddr),
    Name(String, u16),
}

impl Place {
    /// `ADDRESS:PORT` or `NAME:PORT`. With a default port, the port may be left out.
    pub fn parse(text: &str, default_port: Option<u16>) -> Option<Self> {
        let bare =
            || Some((text.trim_matches(['[', ']']).parse::<IpAddr>().ok()?, default_port?).into());
        if let Some(address) = text.parse().ok().or_else(bare) {
            return Some(Self::Address(address));
        }
        let (name, port) = match text.rsplit_once(':') {
            Some((name, port)) => (name, port.parse().ok()?),
            // A resolver would take a bare port for an IPv4 address.
            None => (text, default_port.filter(|_| text.parse::<u32>().is_err())?),
        };
        let is_name = !name.is_empty()
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
        is_name.then(|| Self::Name(name.to_ascii_lowercase(), port))
    }

    pub fn port(&self) -> u16 {
        match self {
            Self::Address(address) => address.port(),
            Self::Name(_, port) => *port,
        }
    }

    /// At least one address. It takes as long as the system's resolver does.
    pub async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        if let Self::Address(address) = self {
            return Ok(vec![*address]);
        }
        let busy = |_| io::Error::other("too many lookups wait for the DNS");
        let (thread, place) = (DNS_THREADS.try_acquire().map_err(busy)?, self.clone());
        tokio::task::spawn_blocking(move || (place.resolve_blocking(), thread).0).await?
    }

    pub fn resolve_blocking(&self) -> io::Result<Vec<SocketAddr>> {
        let found: Vec<_> = match self {
            Self::Address(address) => vec![*address],
            Self::Name(name, port) => {
                (&name[..], *port).to_socket_addrs()?.take(MAX_ADDRESSES).collect()
            }
        };
        if found.is_empty() { Err(io::Error::other("it has no address")) } else { Ok(found) }
    }

    /// For a socket that takes one address: the first of IPv4, if there is any.
    pub async fn resolve_one(&self) -> io::Result<SocketAddr> {
        self.resolve().await.map(Self::choose)
    }

    pub fn resolve_one_blocking(&self) -> io::Result<SocketAddr> {
        self.resolve_blocking().map(Self::choose)
    }

    fn choose(found: Vec<SocketAddr>) -> SocketAddr {
        found.into_iter().min_by_key(SocketAddr::is_ipv6).expect("there is at least one")
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Name(name, port) => write!(f, "{name}:{port}"),
        }
    }
}
