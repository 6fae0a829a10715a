//! What the commands that keep running share: their logs, tasks and way of stopping.

use anyhow::Result;
use minimalt_daemon::logging::{self, LogFormat};
use minimalt_daemon::raise_descriptor_limit;
use minimalt_proto::{RateLimiter, Time};
use std::cell::Cell;
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;

pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(100);
const LOG_BUDGET: RateLimiter = RateLimiter::per_second(5, 50);

pub(super) fn warn(error: &anyhow::Error) {
    thread_local!(static REPAID_AT: Cell<Time> = const { Cell::new(Time::ZERO) });
    let mut repaid_at = REPAID_AT.get();
    if LOG_BUDGET.take(&mut repaid_at, minimalt_io::now()) {
        tracing::warn!("{error:#}");
    }
    REPAID_AT.set(repaid_at);
}

/// Runs one connection. Its failure is logged, and touches no other.
pub(super) fn spawn(relay: impl Future<Output = Result<()>> + Send + 'static) -> JoinHandle<()> {
    tokio::spawn(async { relay.await.unwrap_or_else(|error| warn(&error)) })
}

/// Ends cleanly on SIGTERM or SIGINT, so that a socket file is removed.
pub(super) async fn until_stopped(work: impl Future<Output = Result<()>>) -> Result<()> {
    logging::init(LogFormat::Text);
    logging::write_in_background()?;
    raise_descriptor_limit()?;
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! {
        result = work => result,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}
