//! The forms in which people write addresses, accounts and paths.

use minimalt_directory::{DEFAULT_PORT, Place};
use minimalt_proto::wire::address::is_unicast;
use minimalt_runtime::engine::wildcard;
use nix::unistd::User;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// A relative path starts at `folder`, and one with `~/` at the home folder.
pub fn locate(folder: &Path, path: impl AsRef<Path>) -> PathBuf {
    let at_home = path
        .as_ref()
        .strip_prefix("~")
        .ok()
        .and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    at_home.unwrap_or_else(|| folder.join(path))
}

/// `ADDRESS:PORT`, or an address alone with `PORT` as its port.
#[derive(Debug)]
pub struct Numeric<const PORT: u16 = DEFAULT_PORT>(pub SocketAddr);

impl<const PORT: u16> FromStr for Numeric<PORT> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bare = || text.trim_matches(['[', ']']).parse::<IpAddr>().map(|ip| (ip, PORT).into());
        let address = text.parse().or_else(|_| bare());
        address
            .map(Self)
            .map_err(|_| format!("it is no numeric address, such as \"192.0.2.7:{PORT}\""))
    }
}

/// As [`Numeric`], or `NAME[:PORT]`.
#[derive(Debug)]
pub struct Advertised(pub Place);

impl FromStr for Advertised {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match Place::parse(text, Some(DEFAULT_PORT)) {
            Some(Place::Address(address)) if !is_unicast(&address) => {
                Err(format!("{address} is no host's address"))
            }
            Some(place) if place.port() != 0 => Ok(Self(place)),
            _ => Err(format!("it is no address or name, such as \"192.0.2.7:{DEFAULT_PORT}\"")),
        }
    }
}

/// As [`Numeric`], or `:PORT` for every address, or `NAME[:PORT]`.
#[derive(Debug)]
pub struct Listener<const PORT: u16 = DEFAULT_PORT>(pub Place);

impl<const PORT: u16> FromStr for Listener<PORT> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let everywhere = || text.strip_prefix(':')?.parse().ok().map(wildcard).map(Place::Address);
        let place = everywhere().or_else(|| Place::parse(text, Some(PORT))).map(Self);
        place.ok_or_else(|| format!("invalid socket address; write one such as \"127.0.0.1:{PORT}\", or \":{PORT}\" for all"))
    }
}

/// `FIRST-LAST`, or one port.
#[derive(Debug)]
pub struct Ports(pub RangeInclusive<u16>);

impl FromStr for Ports {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first @ 1024..), Ok(last)) if first <= last => Ok(Self(first..=last)),
            _ => Err("write a range of ports from 1024 up, such as \"20000-29999\"".into()),
        }
    }
}

/// A number, or the name of an account.
#[derive(Debug)]
pub struct Uid(pub u32);

impl<'de> Deserialize<'de> for Uid {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let value = toml::Value::deserialize(from)?;
        let by_name = |name: &str| {
            name.parse().ok().or_else(|| Some(User::from_name(name).ok()??.uid.as_raw()))
        };
        let uid = value
            .as_integer()
            .and_then(|uid| uid.try_into().ok())
            .or_else(|| by_name(value.as_str()?.trim()));
        uid.map(Self).ok_or_else(|| {
            D::Error::custom("no such account; write a uid or a name, such as 1000 or \"root\"")
        })
    }
}

/// The name of an account or a group, which may be written as its number.
pub(super) fn name_or_number<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<Option<String>, D::Error> {
    match toml::Value::deserialize(from)? {
        toml::Value::String(name) => Ok(Some(name)),
        toml::Value::Integer(number) => Ok(Some(number.to_string())),
        _ => Err(D::Error::custom("write one name or number, such as \"minimalt\" or 1000")),
    }
}

/// A right form for the line that an error is on, where the error itself shows none.
pub(super) fn hint(line: &str) -> Option<String> {
    let line = line.trim();
    if let Some((table, name)) = line.strip_prefix('[').and_then(|rest| rest.split_once('.')) {
        let is_named = ["service", "user", "host"].contains(&table) && name.contains('.');
        return is_named
            .then(|| format!("quote a name that has dots, such as [{table}.\"web.example\"]"));
    }
    let key = line.split('=').next()?.trim().rsplit('.').next()?;
    let is_time = ["_timeout", "_interval", "_delay", "_lifetime", "spin"]
        .iter()
        .any(|end| key.ends_with(end));
    let value = line.split_once('=')?.1.trim();
    let (is_list, is_quoted) = (value.starts_with('['), value.starts_with(['"', '\'']));
    match key {
        _ if is_time => Some(
            "write a time in quotes, with its unit in lower case, such as \"30s\" or \"5m\"".into(),
        ),
        "listen" | "listen_tcp" if !is_quoted => {
            Some("write one address in quotes, such as \":7400\"".into())
        }
        "metrics" if !is_quoted => Some("write one address in quotes, such as \":9740\"".into()),
        "to" if !is_quoted => {
            Some("write one target in quotes, such as \"tcp:127.0.0.1:22\"".into())
        }
        "relay_ports" if !is_quoted => {
            Some("write one range in quotes, such as \"20000-29999\"".into())
        }
        "revoked" if is_list => Some("write the name of one file, which lists the keys".into()),
        _ => None,
    }
}
