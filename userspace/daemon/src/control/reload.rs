//! Applies the configuration file again: all of it that can change, or none.

use super::files;
use crate::config::{Allow, Config, Policy, Warning, key_file};
use crate::proxy::Proxies;
use crate::server::{Command, Node};
use crate::shared::Shared;
use anyhow::{Result, ensure};
use minimalt_api::reply::Reloaded;
use minimalt_directory::Registration;
use minimalt_io::PuzzleMode;
use minimalt_proto::Placement;
use minimalt_proto::{Identity, ServiceName};
use minimalt_rpc::{Code, Refusal};
use minimalt_runtime::engine::WorkerCommand;
use sd_notify::NotifyState;
use std::cell::Cell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Mutex, watch};

/// What the daemon started with.
pub(super) struct Origin {
    pub path: Option<PathBuf>,
    fixed: toml::Table,
    identity: Option<Identity>,
    /// As last read, so that a reload undoes `minimalt puzzle` only if the file has changed.
    pub puzzle: Cell<(PuzzleMode, u8)>,
}

impl Origin {
    pub fn of(config: &Config) -> Self {
        Self {
            path: config.path.clone(),
            fixed: config.fixed.clone(),
            identity: config.host_key.as_ref().map(Identity::of),
            puzzle: Cell::new((config.puzzle.mode, config.puzzle.bits)),
        }
    }

    fn needs_restart(&self, new: &Config) -> BTreeSet<String> {
        let keys = self.fixed.keys().chain(new.fixed.keys());
        let changed = keys.filter(|key| self.fixed.get(*key) != new.fixed.get(*key)).cloned();
        changed.chain((Self::of(new).identity != self.identity).then(|| "key".into())).collect()
    }
}

/// Does nothing unless systemd is listening.
pub(crate) fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

pub(crate) struct Reloader {
    pub drain_timeout: Cell<Duration>,
    pub(super) proxies: Proxies,
    node: Arc<Node>,
    shared: Arc<Shared>,
    registration: Arc<Registration>,
    pub(super) origin: Origin,
    /// Held through a reload, so that an earlier one cannot undo a later, and through a take-over.
    pub(super) reloading: Mutex<()>,
    reloaded: watch::Sender<()>,
}

impl Reloader {
    pub(super) fn new(
        node: Arc<Node>,
        shared: Arc<Shared>,
        registration: Arc<Registration>,
        proxies: Proxies,
        origin: Origin,
        drain_timeout: Duration,
    ) -> Self {
        let (reloading, reloaded) = Default::default();
        Self {
            drain_timeout: drain_timeout.into(),
            proxies,
            node,
            shared,
            registration,
            origin,
            reloading,
            reloaded,
        }
    }

    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.reloaded.subscribe()
    }

    /// Returns the whole answer to a RELOAD.
    pub async fn reload(&self) -> Result<String, Refusal> {
        let _turn = self.reloading.lock().await;
        notify(
            &[NotifyState::Reloading]
                .into_iter()
                .chain(NotifyState::monotonic_usec_now())
                .collect::<Vec<_>>(),
        );
        let outcome = self.apply_file().await;
        minimalt_sodium::wipe_stack();
        notify(&[NotifyState::Ready]);
        let (resets, restart, warnings) = outcome.map_err(|error| {
            let refusal = Code::BadRequest
                .because(format!("nothing was changed: {error:#}").replace("\n ", ";"));
            tracing::error!("cannot reload: {}", refusal.explanation);
            refusal
        })?;
        let mut report = format!("reloaded; connections reset: {resets}");
        if !restart.is_empty() {
            report += &format!("; these take effect only after a restart: {}", restart.join(", "));
        }
        tracing::info!("{report}");
        for warning in warnings {
            tracing::warn!("{}", warning.on_one_line());
            report += &format!("\nwarning: {}\n  fix: {}", warning.problem, warning.fix);
        }
        Ok(format!("OK {}\n{report}\n", Reloaded { reset: resets, restart: restart.join(",") }))
    }

    /// Waits for a reload after which the policy no longer allows something.
    pub async fn until_denied(&self, allows: impl Fn(&Policy) -> bool) {
        let mut reloads = self.reloaded.subscribe();
        while allows(&self.shared.policy.load()) && reloads.changed().await.is_ok() {}
    }

    async fn apply_file(&self) -> Result<(usize, Vec<String>, Vec<Warning>)> {
        let (path, offered) = (self.origin.path.clone(), self.shared.offers.allow_entries());
        let (config, lists) = files::read(move || {
            let config = Config::load(path, None)?;
            let lists = read_offered(offered, &config.policy.folder);
            Ok((config, lists))
        })
        .await?;
        let restart = self.origin.needs_restart(&config);
        let certified = config.policy.names.certificate.as_ref().map(|own| own.identity);
        ensure!(
            certified.is_none() || certified == self.origin.identity,
            "the certificate is for a new key, and a new key needs a restart"
        );
        let running = &self.node.protocol;
        ensure!(
            config.policy.names.relays.is_empty()
                || !running.uses_one_time_ids()
                || running.placement == Placement::Relayed,
            "with one-time IDs, the first `relay` needs a restart or a take-over, since the record offers what no relay can pass"
        );
        let proxies = self.proxies.prepare(&config.policy.proxies)?;
        let puzzle = (config.puzzle.mode, config.puzzle.bits);
        if self.origin.puzzle.get() != puzzle {
            self.node.defence().set_mode(puzzle.0, Some(puzzle.1))?;
            self.origin.puzzle.set(puzzle);
        }
        self.drain_timeout.set(config.drain_timeout);
        let warnings = [config.policy.warnings.clone(), self.replace_offered(lists)].concat();
        self.registration.renew_soon();
        self.registration.warn_again();
        self.proxies.end_unwanted(&proxies);
        let resets = self.enforce(config.policy);
        // After the workers have been sent the policy, which may have the new tables' aliases.
        self.proxies.apply(proxies, Vec::new());
        Ok((resets.await, restart.into_iter().collect(), warnings))
    }

    fn replace_offered(&self, lists: Vec<OfferedList>) -> Vec<Warning> {
        let mut warnings = Vec::new();
        for (service, allow, entries) in lists {
            match allow {
                Ok(mut allow) => {
                    warnings.append(&mut allow.warnings);
                    self.shared.offers.replace_allow(&service, &entries, allow);
                }
                // It must not hold up the rest, such as a revocation.
                Err(error) => warnings.push(Warning {
                    problem: format!("the LISTEN for {service} keeps its old list: {error:#}"),
                    fix: "reload again",
                }),
            }
        }
        warnings
    }

    /// Puts a policy in force at once. The result is the number of connections that this resets.
    fn enforce(&self, policy: Policy) -> impl Future<Output = usize> + use<> {
        self.shared.set_policy(policy);
        self.reloaded.send_replace(());
        let resets =
            self.node.ask_all(|reply| WorkerCommand::Application(Command::Reloaded(reply)));
        async { resets.await.iter().sum() }
    }

    /// Does nothing if the newest lists are in force.
    pub(super) async fn enforce_revocations(&self) {
        let old = self.shared.policy.load().names.clone();
        let new = self.shared.revocations.applied_to(&old);
        let is_new = |list: &&Arc<_>| !old.trust.all_lists().any(|held| Arc::ptr_eq(held, list));
        let changed = Vec::from_iter(new.trust.all_lists().filter(is_new));
        if !changed.is_empty() {
            let reset = self.enforce_again().await;
            for list in changed {
                let (authority, number, keys) =
                    (list.authority(), list.number(), list.keys().len());
                tracing::info!(%authority, number, keys, reset, "a revocation list is in force");
            }
        }
    }

    async fn enforce_again(&self) -> usize {
        self.enforce(Policy::clone(&self.shared.policy.load())).await
    }

    /// The part of a reload that a take-over leaves.
    pub(super) async fn read_offered_again(&self) {
        let (offered, folder) =
            (self.shared.offers.allow_entries(), self.shared.policy.load().folder.clone());
        if offered
            .iter()
            .flat_map(|(_, entries)| &**entries)
            .any(|entry| key_file(entry.trim()).is_some())
            && let Ok(lists) = files::read(move || Ok(read_offered(offered, &folder))).await
        {
            self.replace_offered(lists)
                .iter()
                .for_each(|warning| tracing::warn!("{}", warning.on_one_line()));
            self.enforce_again().await;
        }
    }
}

/// A LISTEN's service, its list as it now is, and the entries that make that up.
type OfferedList = (ServiceName, Result<Allow>, Arc<[String]>);

fn read_offered(offered: Vec<(ServiceName, Arc<[String]>)>, folder: &Path) -> Vec<OfferedList> {
    let read = |(service, entries): (_, Arc<[String]>)| {
        (service, Allow::read_again(&entries, folder), entries)
    };
    offered.into_iter().map(read).collect()
}
