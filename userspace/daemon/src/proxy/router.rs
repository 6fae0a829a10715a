//! Decides whether a destination is reached through a tunnel, in the clear, or not at all.

use super::destination::Destination;
use super::dialler::{Dialled, Dialler};
use super::seen::Seen;
use anyhow::{Context, Result, bail};
use minimalt_directory::HostAddress;
use minimalt_proto::{RateLimiter, Time};
use minimalt_rpc::Error;
use parking_lot::Mutex;
use std::path::PathBuf;
use std::sync::Arc;

const PLAIN_LOG_BUDGET: RateLimiter = RateLimiter::per_second(100, 1000);

pub enum Way {
    Tunnel,
    /// Already connected, so that a failure can still be told to the program.
    Plain(Dialled),
}

struct Fallback {
    seen: Arc<Mutex<Seen>>,
    /// The connections that have gone out in the clear, and the state of their log's budget.
    tally: Mutex<(u64, Time)>,
}

pub struct Router {
    pub dialler: Dialler,
    fallback: Option<Fallback>,
}

impl Router {
    /// With `seen_file`, destinations that have no record go as plain TCP.
    pub fn new(seen_file: Option<PathBuf>) -> Result<Self> {
        let fallback = seen_file.map(Seen::open).transpose()?.map(|seen| Fallback {
            seen: Arc::new(Mutex::new(seen)),
            tally: Mutex::new((0, Time::ZERO)),
        });
        Ok(Self { dialler: Dialler::default(), fallback })
    }

    /// `is_known` says whether the host has an alias or a record.
    pub async fn choose(
        &self,
        to: &Destination,
        is_known: impl Future<Output = Result<bool, Error>>,
    ) -> Result<Way> {
        // A key asks for encryption in so many words.
        if to.host.contains('@') {
            to.host.parse::<HostAddress>().map_err(anyhow::Error::msg)?;
            return Ok(Way::Tunnel);
        }
        let is_known = is_known.await?;
        let Some(fallback) = &self.fallback else {
            if is_known {
                return Ok(Way::Tunnel);
            }
            bail!(
                "it has no record; give it an alias, or allow plain TCP with --plain-fallback or `plain_fallback`"
            );
        };
        let (seen, host) = (fallback.seen.clone(), to.host.clone());
        if is_known {
            tokio::task::spawn_blocking(move || seen.lock().remember(&host)).await?;
            return Ok(Way::Tunnel);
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

    /// For the end of the run, since the lines of single connections are rationed.
    pub fn log_total(&self) {
        if let Some(fallback) = &self.fallback {
            tracing::info!(plain_total = fallback.tally.lock().0, "stopping");
        }
    }
}
