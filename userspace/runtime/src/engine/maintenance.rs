//! The work that a host does unasked: rotating keys, tuning the gate, following the network, and
//! keeping names fresh.

use super::access_router::keep_supplied;
use super::advertising::Advertising;
use super::relay::RelayClients;
use super::{Node, Readiness, Report, WorkerCommand, reachable_addresses};
use minimalt_directory::{Registration, Resolver, Revocations, Transport, wall_clock};
use minimalt_io::{NetworkWatcher, now};
use minimalt_proto::{Target, Time};
use minimalt_sodium::Secret;
use std::io;
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinSet;

const TICK: Duration = Duration::from_millis(250);
/// How often the names of servers that have gone silent are looked up again.
const RECHECK_EVERY: Duration = Duration::from_millis(1500);
const WARN_EVERY: Duration = Duration::from_secs(60);

pub struct Maintenance<C> {
    pub resolver: Arc<Resolver>,
    pub registration: Arc<Registration>,
    pub revocations: Arc<Revocations>,
    node: Arc<Node<C>>,
    network: NetworkWatcher,
    network_readiness: Readiness,
    tick_at: Time,
    recheck_at: Time,
    advertising: Advertising,
    relays: RelayClients,
    /// The task that fetches addresses. Dropping it ends that.
    site: JoinSet<()>,
    /// Where this host was at the last tick.
    registered: Option<Target>,
    /// Sends that the firewall refused and the log has told of, and when it may next do so.
    refusals_logged: (u64, Time),
}

impl<C: Send + 'static> Maintenance<C> {
    pub fn new(node: Arc<Node<C>>) -> io::Result<Self> {
        let (resolver, network) = (Resolver::new(node.clone()), NetworkWatcher::new()?);
        Ok(Self {
            registration: Registration::new(resolver.clone(), &node.protocol),
            revocations: Revocations::new(resolver.clone()),
            resolver,
            node,
            network_readiness: Readiness::new(&network)?,
            network,
            tick_at: Time::ZERO,
            recheck_at: Time::ZERO,
            advertising: Advertising::default(),
            relays: RelayClients::default(),
            site: JoinSet::new(),
            registered: None,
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
                let own = reachable_addresses(self.node.address());
                self.node.change_whereabouts(|whereabouts| whereabouts.own.clone_from(&own));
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
        self.follow_own_addresses();
        self.help_searches(&reports);
        self.log_refused_sends(reports.iter().map(|report| report.port.send_refused).sum());
        Ok(reports)
    }

    /// Starts the lookups and registrations that are due. Call it after each tick, until draining.
    pub fn renew_names(&self) {
        self.resolver.refresh();
        self.registration.tick();
        self.revocations.tick();
    }

    fn follow_own_addresses(&mut self) {
        self.advertising.update(&self.node, &self.resolver.settings().advertise);
        self.relays.update(&self.node, &self.resolver);
        if let Some(site) = self.node.site.clone().filter(|_| self.site.is_empty()) {
            self.site.spawn(keep_supplied(self.node.clone(), site, self.resolver.clone()));
        }
        let own = self.node.own_target();
        if own != self.registered {
            self.registered = own;
            self.registration.renew_soon();
        }
    }

    fn help_searches(&mut self, reports: &[Report]) {
        let dialled = self.node.bridge.take_outcomes();
        if !dialled.is_empty() {
            let dialled = Arc::new(dialled);
            self.node.broadcast(|| WorkerCommand::Dialled(dialled.clone()));
        }
        let silent: foldhash::HashSet<_> =
            reports.iter().flat_map(|it| &it.silent_servers).copied().collect();
        if !silent.is_empty() && now() >= self.recheck_at {
            self.recheck_at = now() + RECHECK_EVERY;
            self.resolver.recheck(&silent);
        }
    }

    fn rotate_keys(&self) {
        // Not a plain store, which could bring back keys that another thread has just erased.
        self.node.host_keys.rcu(|old| {
            old.as_ref().map(|old| Arc::new(old.rotated(Secret::random(), now(), wall_clock())))
        });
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
