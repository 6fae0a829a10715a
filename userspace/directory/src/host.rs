//! How users write hosts.

use crate::{Name, Place};
use minimalt_proto::wire::address::is_unicast;
use minimalt_proto::{Identity, Target};
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

pub const DEFAULT_PORT: u16 = 7400;

/// A `HOST` that is no alias.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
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
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum HostAddress {
    Numeric(Arc<Target>),
    Named(NamedHost),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NamedHost {
    pub identity: Identity,
    pub name: String,
    pub port: u16,
}

/// Turns `fe80::1%eth0`, as ssh and ping take it, into `[fe80::1%2]:7400`.
fn with_numeric_zone(place: &str) -> Cow<'_, str> {
    let Some((address, rest)) = place.split_once('%') else { return place.into() };
    let (zone, port) = rest.split_once("]:").unwrap_or((rest.trim_end_matches(']'), ""));
    let zone = nix::net::if_::if_nametoindex(zone).map_or(zone.into(), |index| index.to_string());
    let port = if port.is_empty() { DEFAULT_PORT.to_string() } else { port.into() };
    format!("[{}%{zone}]:{port}", address.trim_start_matches('[')).into()
}

impl FromStr for HostAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, place) = text.split_once('@').ok_or("a host's address is KEY@ADDRESS:PORT")?;
        let identity =
            key.parse().map_err(|error| format!("the key before the @ is wrong: {error}"))?;
        match Place::parse(&with_numeric_zone(place), Some(DEFAULT_PORT)) {
            Some(Place::Address(mut address)) => {
                address.set_ip(address.ip().to_canonical());
                if !is_unicast(&address) {
                    return Err(format!("{address} is no host's address"));
                }
                Ok(Self::Numeric(Arc::new(Target::new(identity, vec![address]))))
            }
            Some(Place::Name(name, port @ 1..)) => {
                Ok(Self::Named(NamedHost { identity, name, port }))
            }
            _ => Err(format!("{place:?} is not ADDRESS:PORT; an IPv6 address goes in [brackets]")),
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
