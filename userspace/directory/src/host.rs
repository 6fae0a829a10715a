//! How users write hosts.

use crate::Name;
use minimalt_proto::{Identity, Target};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;

pub const DEFAULT_PORT: u16 = 7400;

/// A `HOST` that is no alias.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Host {
    Keyed(HostAddress),
    Certified(Name),
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains('@') {
            return text.parse().map(Self::Keyed);
        }
        text.parse()
            .map(Self::Certified)
            .map_err(|_| "it is neither a host name nor KEY@ADDRESS:PORT".into())
    }
}

/// `KEY@ADDRESS:PORT`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum HostAddress {
    Numeric(Arc<Target>),
    Named(NamedHost),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct NamedHost {
    pub identity: Identity,
    pub name: String,
    pub port: u16,
}

/// Turns `fe80::1%eth0`, as ssh and ping take it, into `[fe80::1%2]:7400`.
fn with_numeric_zone(place: &str) -> String {
    let Some((address, rest)) = place.split_once('%') else { return place.into() };
    let (zone, port) = rest.split_once("]:").unwrap_or((rest.trim_end_matches(']'), ""));
    let zone = nix::net::if_::if_nametoindex(zone).map_or(zone.into(), |index| index.to_string());
    let port = if port.is_empty() { DEFAULT_PORT.to_string() } else { port.into() };
    format!("[{}%{zone}]:{port}", address.trim_start_matches('['))
}

impl FromStr for HostAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, place) = text.split_once('@').ok_or("a host's address is KEY@ADDRESS:PORT")?;
        let identity =
            key.parse().map_err(|error| format!("the key before the @ is wrong: {error}"))?;
        let place = &with_numeric_zone(place);
        let bare = || place.trim_matches(['[', ']']).parse::<IpAddr>();
        if let Ok(mut address) =
            place.parse().or_else(|_| bare().map(|ip| SocketAddr::new(ip, DEFAULT_PORT)))
        {
            address.set_ip(address.ip().to_canonical());
            if address.port() == 0 || address.ip().is_unspecified() || address.ip().is_multicast() {
                return Err(format!("{address} is no host's address"));
            }
            return Ok(Self::Numeric(Arc::new(Target { identity, addresses: vec![address] })));
        }
        let (name, port) = match place.rsplit_once(':') {
            Some((name, port)) => (name, port.parse().ok().filter(|port| *port != 0)),
            None => (place.as_str(), Some(DEFAULT_PORT)),
        };
        let is_name = !name.is_empty()
            && name.bytes().all(|b| b.is_ascii_alphanumeric() || b".-_".contains(&b));
        match port.filter(|_| is_name) {
            Some(port) => {
                Ok(Self::Named(NamedHost { identity, name: name.to_ascii_lowercase(), port }))
            }
            None => {
                Err(format!("{place:?} is not ADDRESS:PORT; an IPv6 address goes in [brackets]"))
            }
        }
    }
}

impl HostAddress {
    pub fn identity(&self) -> Identity {
        match self {
            Self::Numeric(target) => target.identity,
            Self::Named(host) => host.identity,
        }
    }
}

/// Without the key.
impl fmt::Display for HostAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Numeric(target) => target.addresses[0].fmt(f),
            Self::Named(host) => write!(f, "{}:{}", host.name, host.port),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_addresses_read_in_every_form() {
        let parse = |place| format!("{}@{place}", Identity([1; 32])).parse::<HostAddress>();
        for (place, address) in [
            ("10.0.0.1:9", "10.0.0.1:9"),
            ("10.0.0.1", "10.0.0.1:7400"),
            ("[fd00::1]:9", "[fd00::1]:9"),
            ("fd00::1", "[fd00::1]:7400"),
            ("fe80::1%lo", "[fe80::1%1]:7400"),
            ("[fe80::1%lo]:9", "[fe80::1%1]:9"),
            ("[fe80::1%7]:9", "[fe80::1%7]:9"),
            ("[::ffff:10.0.0.1]:9", "10.0.0.1:9"),
        ] {
            let Ok(HostAddress::Numeric(target)) = parse(place) else { panic!("{place}") };
            assert_eq!(target.addresses, [address.parse().unwrap()]);
        }
        assert!(
            matches!(parse("VM.example:9"), Ok(HostAddress::Named(host)) if host.name == "vm.example")
        );
        for bad in ["", "host:0", "host:65536", "0.0.0.0:9", "a b:9"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
