//! `[forward.NAME]` and `[socks.NAME]`.

use super::{StreamAddress, file, locate};
use anyhow::{Context, Result, bail, ensure};
use minimalt_api::{Connect, Mode};
use minimalt_directory::Place;
use minimalt_proto::ServiceName;
use minimalt_rpc::MAX_DELAY;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

const MAX_TABLES: usize = 1024;
pub const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// A reload leaves one alone if it is still equal.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ProxyTable {
    /// Such as `forward.db`.
    pub name: String,
    /// Never a name to resolve.
    pub listen: StreamAddress,
    /// For SOCKS, the host and service are empty.
    pub to: Connect,
    pub kind: ProxyKind,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ProxyKind {
    Forward { idle_timeout: Duration },
    Socks { plain_fallback: Option<PathBuf> },
}

fn listener(address: StreamAddress, folder: &Path) -> Result<StreamAddress> {
    let resolve = |place: Place| {
        ensure!(place.port() != 0, "`listen` needs a port other than 0");
        let found = place.resolve_one_blocking();
        found.map(Place::Address).with_context(|| format!("`listen`: cannot resolve {place}"))
    };
    Ok(match address {
        StreamAddress::Tcp(place) => StreamAddress::Tcp(resolve(place)?),
        StreamAddress::Udp(place) => StreamAddress::Udp(resolve(place)?),
        StreamAddress::Unix(path) => StreamAddress::Unix(locate(folder, path)),
    })
}

fn calling(user: Option<String>, max_delay: Duration, datagrams: bool) -> Result<Connect> {
    ensure!(max_delay <= MAX_DELAY, "`max_delay` is at most {MAX_DELAY:?}");
    let (host, service) = Default::default();
    let mode = Mode { framed: datagrams, confirm: false, datagrams, max_delay };
    let user = user.map(|name| name.to_lowercase());
    Ok(Connect { host, service, user, mode, own_tunnel: false })
}

/// So that a change of letter case resets nothing. The name of an interface keeps its own.
fn fold_host(host: &str) -> String {
    let (name, scope) = host.split_at(host.find('%').unwrap_or(host.len()));
    name.to_lowercase() + scope
}

fn forward(name: String, table: file::Forward, folder: &Path) -> Result<ProxyTable> {
    let is_udp = matches!(table.listen.0, StreamAddress::Udp(_));
    ensure!(is_udp || table.idle_timeout.is_none(), "`idle_timeout` is only for a udp: listener");
    let idle_timeout = table.idle_timeout.unwrap_or(DEFAULT_IDLE_TIMEOUT);
    ensure!(!idle_timeout.is_zero(), "`idle_timeout` must be long enough for an answer to come");
    let service = table.service.unwrap_or_default();
    let to = Connect {
        host: fold_host(table.host.trim()),
        service: service.trim().parse::<ServiceName>().context("`service`")?.to_string(),
        ..calling(table.user, table.max_delay, is_udp)?
    };
    let listen = listener(table.listen.0, folder)?;
    Ok(ProxyTable { name, listen, to, kind: ProxyKind::Forward { idle_timeout } })
}

fn socks(name: String, table: file::Socks, folder: &Path) -> Result<ProxyTable> {
    let is_udp = matches!(table.listen.0, StreamAddress::Udp(_));
    ensure!(!is_udp, "SOCKS takes streams\n  fix: listen on tcp:ADDRESS:PORT");
    let plain_fallback = table.plain_fallback.map(|path| locate(folder, path));
    let (listen, to) =
        (listener(table.listen.0, folder)?, calling(table.user, table.max_delay, false)?);
    Ok(ProxyTable { name, listen, to, kind: ProxyKind::Socks { plain_fallback } })
}

fn convert<T>(
    kind: &str,
    tables: BTreeMap<String, T>,
    read: impl Fn(String, T) -> Result<ProxyTable>,
) -> impl Iterator<Item = Result<ProxyTable>> {
    tables.into_iter().map(move |(name, table)| {
        let is_plain =
            !name.is_empty() && !name.contains(|c: char| c.is_whitespace() || c.is_control());
        ensure!(is_plain, "[{kind}.{name:?}]: a name has no spaces");
        read(format!("{kind}.{}", name.to_lowercase()), table)
            .with_context(|| format!("[{kind}.{name}]"))
    })
}

pub(super) fn tables(
    forwards: BTreeMap<String, file::Forward>,
    proxies: BTreeMap<String, file::Socks>,
    folder: &Path,
) -> Result<Vec<ProxyTable>> {
    ensure!(
        forwards.len() + proxies.len() <= MAX_TABLES,
        "there may be at most {MAX_TABLES} [forward] and [socks] tables"
    );
    let all = convert("forward", forwards, |name, table| forward(name, table, folder))
        .chain(convert("socks", proxies, |name, table| socks(name, table, folder)));
    let all: Vec<_> = all.collect::<Result<_>>()?;
    for (index, ProxyTable { name, listen, .. }) in all.iter().enumerate() {
        for earlier in &all[..index] {
            ensure!(earlier.name != *name, "[{name}] is there twice, in different case");
            if earlier.listen == *listen {
                bail!("[{}] and [{name}] both listen on {listen}", earlier.name);
            }
        }
    }
    Ok(all)
}
