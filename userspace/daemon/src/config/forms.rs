//! The forms in which people write addresses, accounts and paths.

use minimalt_directory::DEFAULT_PORT;
use minimalt_runtime::engine::wildcard;
use nix::unistd::User;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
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

/// As [`Numeric`], or `:PORT` for every address, or `NAME[:PORT]`, which is resolved once.
#[derive(Debug)]
pub struct Listener<const PORT: u16 = DEFAULT_PORT>(pub SocketAddr);

impl<const PORT: u16> FromStr for Listener<PORT> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numeric = text.parse().ok().map(|Numeric::<PORT>(address)| address);
        let everywhere = || text.strip_prefix(':')?.parse().ok().map(wildcard);
        let named = || {
            // A resolver would take a bare port for an IPv4 address.
            let is_name = text.starts_with(char::is_alphabetic);
            let bare = || is_name.then(|| (text, PORT).to_socket_addrs().ok())?;
            text.to_socket_addrs().ok().or_else(bare)?.min_by_key(SocketAddr::is_ipv6)
        };
        let address = numeric.or_else(everywhere).or_else(named).map(Self);
        address.ok_or_else(|| format!("invalid socket address; write one such as \"127.0.0.1:{PORT}\", or \":{PORT}\" for all"))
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
        "listen" if !is_quoted => Some("write one address in quotes, such as \":7400\"".into()),
        "metrics" if !is_quoted => Some("write one address in quotes, such as \":9740\"".into()),
        "to" if !is_quoted => {
            Some("write one target in quotes, such as \"tcp:127.0.0.1:22\"".into())
        }
        "revoked" if is_list => Some("write the name of one file, which lists the keys".into()),
        _ => None,
    }
}
