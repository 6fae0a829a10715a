//! Applies the configuration file again: all of it that can change, or none.

use super::{Control, files, notify};
use crate::access::{Allow, Warning};
use crate::config::{Config, Policy};
use crate::shared::Mail;
use anyhow::{Result, ensure};
use minimalt_client::{Code, Refusal};
use minimalt_io::PuzzleMode;
use minimalt_proto::Identity;
use sd_notify::NotifyState;
use std::cell::Cell;
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

/// What the daemon started with.
pub(super) struct Origin {
    path: Option<PathBuf>,
    fixed: toml::Table,
    identity: Option<Identity>,
    /// As last read, so that a reload undoes `minimalt puzzle` only if the file has changed.
    puzzle: Cell<(PuzzleMode, u8)>,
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

impl Control {
    pub(super) async fn reload(self: &Rc<Self>) -> Result<String, Refusal> {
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
        Ok(format!("OK reset={resets} restart={}\n{report}\n", restart.join(",")))
    }

    /// Waits for a reload after which the policy no longer allows something.
    pub(super) async fn until_denied(&self, allows: impl Fn(&Policy) -> bool) {
        let mut reloads = self.reloaded.subscribe();
        while allows(&self.shared.policy.load()) && reloads.changed().await.is_ok() {}
    }

    async fn apply_file(self: &Rc<Self>) -> Result<(usize, Vec<String>, Vec<Warning>)> {
        let (path, offered) = (self.origin.path.clone(), self.shared.offers.allow_entries());
        let (config, lists) = files::read(move || {
            let config = Config::load(path, None)?;
            let read = |(service, entries): (_, Arc<[String]>)| {
                (service, Allow::read_again(&entries, &config.policy.folder), entries)
            };
            let lists: Vec<_> = offered.into_iter().map(read).collect();
            Ok((config, lists))
        })
        .await?;
        let restart = self.origin.needs_restart(&config);
        let certified = config.policy.naming.certificate.as_ref().map(|own| own.identity);
        ensure!(
            certified.is_none() || certified == self.origin.identity,
            "the certificate is for a new key, and a new key needs a restart"
        );
        let puzzle = (config.puzzle.mode, config.puzzle.bits);
        if self.origin.puzzle.get() != puzzle {
            self.defence.borrow_mut().set_mode(puzzle.0, Some(puzzle.1))?;
            self.origin.puzzle.set(puzzle);
        }
        self.drain_timeout.set(config.drain_timeout);
        let policy = Arc::new(config.policy);
        let mut warnings = policy.warnings.clone();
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
        let (old, new) = (&self.shared.policy.swap(policy.clone()).naming, &policy.naming);
        if !old.is_directory || !old.trust.has_all_authorities_of(&new.trust) {
            self.shared.directory.may_have_missed_hosts(minimalt_io::now());
        }
        if !new.trust.has_all_authorities_of(&old.trust) {
            self.doubt_registrations();
        }
        self.shared.names.keep_trusted(&new.trust);
        self.reloaded.send_replace(());
        self.lookups.forget_misses();
        self.sweep_directory(true);
        self.upkeep.start_over();
        let resets = self.ask_all(Mail::Reloaded).await;
        Ok((resets.iter().sum(), restart.into_iter().collect(), warnings))
    }
}
