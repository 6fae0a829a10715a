//! Follows the host's network: its addresses, routes and neighbours, and what its firewall refuses.

use super::Control;
use crate::shared::{Mail, Report};
use minimalt_datapath::{Change, now};
use minimalt_proto::Time;
use std::cell::Cell;
use std::time::Duration;

const WARN_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Refusals {
    reported: Cell<u64>,
    quiet_until: Cell<Time>,
}

impl Control {
    pub(super) fn on_changes(&self, changes: impl Iterator<Item = Change>) {
        let report = self.datapath.report();
        let devices = || report.served.iter().filter_map(|served| served.device.as_ref());
        let (mut network, mut next_hops) = (false, false);
        for change in changes {
            match change {
                Change::Network => network = true,
                Change::NextHops { interface } => {
                    next_hops |= devices().any(|device| device.index == interface);
                }
            }
        }
        if network {
            self.broadcast(|| Mail::NetworkChanged);
            self.upkeep.register_soon();
            self.refresh_addresses();
        } else if next_hops {
            self.broadcast(|| Mail::NextHopsChanged);
        }
    }

    pub(super) fn refresh_addresses(&self) {
        let refreshed = self.datapath.refresh_addresses();
        if let (false, Err(error)) =
            (self.addresses_are_stale.replace(refreshed.is_err()), refreshed)
        {
            tracing::warn!("cannot tell the gate of new addresses, and will try again: {error}");
        }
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
