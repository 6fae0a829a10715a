//! What `socks` and `gateway` share: deciding whether a destination is reached through a tunnel,
//! in the clear, or not at all.

mod dialler;
mod seen;

pub(super) use dialler::Dialler;

use super::local::Local;
use anyhow::{Context, Result, bail};
use minimalt_client::{Client, Dial};
use minimalt_proto::{RateLimiter, Time};
use parking_lot::Mutex;
use seen::Seen;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

const PLAIN_LOG_BUDGET: RateLimiter = RateLimiter::per_second(100, 1000);

/// One spelling for each host, so that no other escapes the memory of its record.
fn canonical(host: &str) -> String {
    let host = host.trim_end_matches('.');
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => address.to_canonical().to_string(),
        Err(_) => host.to_ascii_lowercase(),
    }
}

/// Where a program wants to go. The host is printable, with no spaces.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Destination {
    host: String,
    port: u16,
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

pub(super) enum Way {
    Tunnel(Dial),
    /// Already connected, so that a failure can still be told to the program.
    Plain(dialler::Dialled),
}

struct Fallback {
    seen: Arc<Mutex<Seen>>,
    /// The connections that have gone out in the clear, and the state of their log's budget.
    tally: Mutex<(u64, Time)>,
}

pub struct Proxy {
    pub(super) client: Client,
    pub(super) dialler: Dialler,
    /// Everything but the host and service.
    pub(super) template: Dial,
    fallback: Option<Fallback>,
}

impl Proxy {
    pub fn new(client: Client, template: Dial, seen_file: Option<PathBuf>) -> Result<Self> {
        let fallback = seen_file.map(Seen::open).transpose()?.map(|seen| Fallback {
            seen: Arc::new(Mutex::new(seen)),
            tally: Mutex::new((0, Time::ZERO)),
        });
        Ok(Self { client, dialler: Dialler::default(), template, fallback })
    }

    pub(super) fn dial(&self, host: &str, service: impl ToString) -> Dial {
        Dial { host: host.into(), service: service.to_string(), ..self.template.clone() }
    }

    pub(super) async fn choose(&self, to: &Destination) -> Result<Way> {
        let tunnel = || Way::Tunnel(self.dial(&to.host, to.port));
        // A key asks for encryption in so many words.
        if to.host.contains('@') {
            super::forward::check_destination(&to.host, None)?;
            return Ok(tunnel());
        }
        let is_known = self.client.is_known(&to.host).await?;
        let Some(fallback) = &self.fallback else {
            if is_known {
                return Ok(tunnel());
            }
            bail!("it has no record; give it an alias, or allow plain TCP with --plain-fallback");
        };
        let (seen, host) = (fallback.seen.clone(), to.host.clone());
        if is_known {
            tokio::task::spawn_blocking(move || seen.lock().remember(&host)).await?;
            return Ok(tunnel());
        }
        tokio::task::spawn_blocking(move || seen.lock().ensure_never_seen(&host)).await??;
        let dialled =
            self.dialler.dial_name(&to.host, to.port).await.context("plain TCP failed")?;
        let (total, repaid_at) = &mut *fallback.tally.lock();
        *total += 1;
        if PLAIN_LOG_BUDGET.take(repaid_at, minimalt_io::now()) {
            tracing::warn!(plain_total = *total, "{to} has no record, and goes unencrypted");
        }
        Ok(Way::Plain(dialled))
    }

    pub(super) async fn carry(&self, mut local: Local, way: Way) -> Result<()> {
        match way {
            Way::Tunnel(dial) => {
                let mut first = Vec::new();
                local.imminent_input(&mut first).await?;
                local.call(&self.client, &dial, first).await
            }
            Way::Plain(dialled) => local.join_plain(dialled.local).await,
        }
    }

    /// For the end of the run, since the lines of single connections are rationed.
    pub(super) fn log_total(&self) {
        if let Some(fallback) = &self.fallback {
            tracing::info!(plain_total = fallback.tally.lock().0, "stopping");
        }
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
