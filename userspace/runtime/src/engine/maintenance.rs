//! The work that a host does unasked: rotating keys, tuning the gate, following the network, and
//! keeping names fresh.

use super::{Node, Readiness, Report, WorkerCommand};
use minimalt_directory::{Registration, Resolver, wall_clock};
use minimalt_io::{NetworkWatcher, now};
use minimalt_proto::Time;
use minimalt_sodium::Secret;
use std::io;
use std::sync::Arc;
use std::time::Duration;

const TICK: Duration = Duration::from_millis(250);
const WARN_EVERY: Duration = Duration::from_secs(60);

pub struct Maintenance<C> {
    pub resolver: Arc<Resolver>,
    pub registration: Arc<Registration>,
    node: Arc<Node<C>>,
    network: NetworkWatcher,
    network_readiness: Readiness,
    tick_at: Time,
    /// Sends that the firewall refused and the log has told of, and when it may next do so.
    refusals_logged: (u64, Time),
}

impl<C: Send + 'static> Maintenance<C> {
    pub fn new(node: Arc<Node<C>>) -> io::Result<Self> {
        let (resolver, network) = (Resolver::new(node.clone()), NetworkWatcher::new()?);
        Ok(Self {
            registration: Registration::new(resolver.clone(), &node.protocol),
            resolver,
            node,
            network_readiness: Readiness::new(&network)?,
            network,
            tick_at: Time::ZERO,
            refusals_logged: (0, Time::ZERO),
        })
    }

    /// Waits for the next tick, and does what is due. Returns each worker's report.
    pub async fn tick(&mut self) -> io::Result<Vec<Report>> {
        let rotate_at =
            self.node.host_keys.load().as_ref().map_or(Time::NEVER, |keys| keys.rotate_at());
        while let wait = self.tick_at.min(rotate_at) - now()
            && let Ok(ready) = tokio::time::timeout(wait, self.network_readiness.changed()).await
        {
            ready?;
            if self.network.take_changed() {
                self.node.broadcast(|| WorkerCommand::NetworkChanged);
                self.registration.renew_soon();
            }
            if wait.is_zero() {
                break;
            }
        }
        if now() >= rotate_at {
            self.rotate_keys();
        }
        self.tick_at = now() + TICK;
        let reports = self.node.reports(0).await;
        let mut defence = self.node.defence();
        let shed = reports.iter().map(|report| report.first_packets_shed).sum();
        defence.tick(now(), self.node.steering.stats(), shed)?;
        let blocked = defence.take_settled_blocks(now());
        drop(defence);
        if !blocked.is_empty() {
            self.node.broadcast(|| WorkerCommand::Blocked(blocked.clone()));
        }
        self.log_refused_sends(reports.iter().map(|report| report.port.send_refused).sum());
        Ok(reports)
    }

    /// Starts the lookups and registrations that are due. Call it after each tick, until draining.
    pub fn renew_names(&self) {
        self.resolver.refresh();
        self.registration.tick();
    }

    fn rotate_keys(&self) {
        let keys = &self.node.host_keys;
        let rotated =
            keys.load().as_ref().map(|old| old.rotated(Secret::random(), now(), wall_clock()));
        keys.store(rotated.map(Arc::new));
        minimalt_sodium::wipe_stack();
        self.node.broadcast(|| WorkerCommand::KeysRotated);
        self.registration.renew_soon();
    }

    fn log_refused_sends(&mut self, refused: u64) {
        let (logged, quiet_until) = self.refusals_logged;
        if refused > logged && now() >= quiet_until {
            self.refusals_logged = (refused, now() + WARN_EVERY);
            let port = self.node.steering.port();
            tracing::warn!(
                packets = refused - logged,
                "the firewall refuses what this daemon sends (fix: add `udp sport {port} accept` to its output chain; `minimalt check` names the chain)"
            );
        }
    }
}
