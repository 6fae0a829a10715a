//! Follows the host's network: its addresses and routes, and what its firewall refuses.

use super::Control;
use crate::shared::{Mail, Report};
use minimalt_io::{NetworkWatcher, now};
use minimalt_proto::Time;
use std::cell::Cell;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;
use tokio::io::Interest;
use tokio::net::UdpSocket;

const WARN_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Refusals {
    reported: Cell<u64>,
    quiet_until: Cell<Time>,
}

pub(super) struct Watcher {
    watcher: NetworkWatcher,
    /// The same socket, in a type that tokio can wait on without `unsafe`.
    readiness: UdpSocket,
}

impl Watcher {
    pub fn new() -> io::Result<Self> {
        let watcher = NetworkWatcher::new()?;
        let readiness = UdpSocket::from_std(watcher.as_fd().try_clone_to_owned()?.into())?;
        Ok(Self { watcher, readiness })
    }

    pub async fn changed(&self) -> io::Result<()> {
        let take =
            || self.watcher.take_changed().then_some(()).ok_or(io::ErrorKind::WouldBlock.into());
        self.readiness.async_io(Interest::READABLE, take).await
    }
}

impl Control {
    pub(super) fn on_network_changed(&self) {
        self.broadcast(|| Mail::NetworkChanged);
        self.upkeep.register_soon();
    }

    pub(super) fn report_refused_sends(&self, reports: &[Report]) {
        let Refusals { reported, quiet_until } = &self.refusals;
        let refused: u64 = reports.iter().map(|report| report.port.send_refused).sum();
        if refused > reported.get() && now() >= quiet_until.get() {
            quiet_until.set(now() + WARN_EVERY);
            let (packets, port) =
                (refused - reported.replace(refused), self.shared.steering.port());
            tracing::warn!(
                packets,
                "the firewall refuses what this daemon sends (fix: add `udp sport {port} accept` to its output chain; `minimalt check` names the chain)"
            );
        }
    }
}
