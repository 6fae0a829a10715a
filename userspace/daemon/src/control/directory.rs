//! The directory and name service roles: registrations, and the DNS in both directions.

use super::Control;
use crate::roles::Registration;
use foldhash::HashMap;
use minimalt_directory::{Answer, Date, MAX_NAMES, MAX_RECORD, Name, Question, ServiceRecord};
use minimalt_io::now;
use minimalt_proto::{Identity, RateLimiter, Time};
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

/// Three of the longest `register_interval`.
const REGISTRATION_LIFE: Duration = Duration::from_secs(180);
const SWEEP_EVERY: Duration = Duration::from_secs(10);
const MAX_DNS_LIFE: Duration = Duration::from_secs(60);
const NO_DNS_RECORD_LIFE: Duration = Duration::from_secs(2);
const MAX_PUBLISHERS: usize = 8;
const PUBLISH_PAUSE: Duration = Duration::from_secs(1);
const REFUSAL_BUDGET: RateLimiter = RateLimiter::per_second(20, 200);
const LOG_BUDGET: RateLimiter = RateLimiter::per_second(1, 50);

type Withdrawn = Option<Arc<[u8]>>;

/// The names whose TXT record is out of date.
#[derive(Default)]
pub(super) struct Publishing {
    queue: RefCell<VecDeque<Name>>,
    /// With the record to withdraw, if the name is no longer registered.
    queued: RefCell<HashMap<Name, Withdrawn>>,
    refusals_repaid_at: Cell<Time>,
    running: Cell<usize>,
    sweep_at: Cell<Time>,
    log_repaid_at: Cell<Time>,
}

impl Publishing {
    pub fn waiting(&self) -> usize {
        self.queued.borrow().len()
    }

    fn push(&self, name: Name, withdrawn: Withdrawn) {
        if self.waiting() < MAX_NAMES
            && self.queued.borrow_mut().insert(name.clone(), withdrawn).is_none()
        {
            self.queue.borrow_mut().push_back(name);
        }
    }

    fn pop(&self) -> Option<(Name, Withdrawn)> {
        self.queued.borrow_mut().remove_entry(&self.queue.borrow_mut().pop_front()?)
    }

    fn may_log(&self) -> bool {
        let mut repaid_at = self.log_repaid_at.get();
        let allowed = LOG_BUDGET.take(&mut repaid_at, now());
        self.log_repaid_at.set(repaid_at);
        allowed
    }
}

impl Control {
    pub(super) async fn answer(
        self: &Rc<Self>,
        asker: Option<Identity>,
        question: Question,
    ) -> Answer {
        match question {
            Question::RequestCert(name) => self.give_cert(name).await,
            Question::GiveCert(record) => self.register(asker, record).map_or_else(
                |why| {
                    if self.publishing.may_log() {
                        tracing::info!(
                            user = asker.map(tracing::field::display),
                            "refused a registration: {why}"
                        );
                    }
                    Answer::Failed(why)
                },
                |()| Answer::Ok,
            ),
        }
    }

    /// What comes from the DNS is passed on unchecked: the client may trust other CAs than we do.
    async fn give_cert(&self, name: Name) -> Answer {
        let (directory, policy) = (&self.shared.directory, self.shared.policy.load_full());
        let mut record = directory.find(&name, now());
        if let (None, Some(resolver)) = (&record, &policy.naming.resolver) {
            let (found, life) = match resolver.resolve(&name).await {
                Ok(found) => found.unwrap_or((Vec::new(), NO_DNS_RECORD_LIFE)),
                Err(error) => {
                    return Answer::Failed(format!(
                        "it has no record, and the DNS failed: {error:#}"
                    ));
                }
            };
            if found.len() > MAX_RECORD {
                return Answer::Failed(format!(
                    "the record in the DNS is larger than the limit of {MAX_RECORD} bytes"
                ));
            }
            let found = record.insert(found.into()).clone();
            directory.write().resolved.put(name, found, now() + life.min(MAX_DNS_LIFE), ());
        }
        // Until every host has had time to register, a name's absence proves nothing.
        let certain = now() - directory.open_since() > 2 * policy.naming.register_interval;
        record
            .filter(|record| !record.is_empty())
            .map_or(Answer::NoCert { certain }, Answer::GiveCert)
    }

    /// Only the record's own identity may register it, so the last one is the truth, whatever its dates.
    fn register(self: &Rc<Self>, asker: Option<Identity>, bytes: Arc<[u8]>) -> Result<(), String> {
        let (directory, policy) = (&self.shared.directory, self.shared.policy.load());
        let record = ServiceRecord::open(&bytes).map_err(|why| why.to_string())?;
        let (name, identity) = (record.certificate.name.clone(), record.certificate.identity);
        if asker != Some(identity) {
            return Err(format!("only the key that is certified for {name} may register it"));
        }
        let (certificate, today) = (record.certificate.digest(), Date::now());
        let held = directory
            .read()
            .registered
            .get(&name, now())
            .map(|(held, note)| (*held == bytes, note.certificate));
        let is_new = held.is_none_or(|(same, _)| !same);
        if held.is_none_or(|(_, checked)| checked != certificate) || record.expires < today {
            // A stranger can make a chain costly to refuse, and must not hold up the control plane.
            let mut repaid_at = self.publishing.refusals_repaid_at.get();
            if !REFUSAL_BUDGET.take(&mut repaid_at, now()) {
                directory.may_have_missed_hosts(now());
                return Err("the directory is too busy".into());
            }
            let checked = policy.naming.trust.check(&record.certificate, today);
            checked
                .inspect_err(|_| self.publishing.refusals_repaid_at.set(repaid_at))
                .map_err(|why| why.to_string())?;
        }
        // A copy made just before the next record comes out is still good when its TTL ends.
        let registration = Registration { identity, certificate, ttl: record.lifetime() / 8 };
        // By then another name service that still hears from the host has published its next record.
        let until = now() + REGISTRATION_LIFE.max(record.remaining(super::wall_clock()));
        if !directory.write().registered.put(name.clone(), bytes, until, registration) {
            directory.may_have_missed_hosts(now());
            return Err("the directory is full".into());
        }
        if is_new {
            self.publish(name, None);
        }
        Ok(())
    }

    /// After the CAs have changed: every chain is checked again when it is next renewed.
    pub(super) fn doubt_registrations(&self) {
        self.shared
            .directory
            .write()
            .registered
            .notes()
            .for_each(|note| note.certificate = [0; 16]);
    }

    /// Drops the registrations that have expired or been revoked.
    pub(super) fn sweep_directory(self: &Rc<Self>, at_once: bool) {
        if !at_once && now() < self.publishing.sweep_at.get() {
            return;
        }
        self.publishing.sweep_at.set(now() + SWEEP_EVERY);
        let (mut records, policy) = (self.shared.directory.write(), self.shared.policy.load());
        records.resolved.sweep(now(), |()| at_once);
        let gone = records.registered.sweep(now(), |held| policy.is_revoked(&held.identity));
        drop(records);
        gone.into_iter().for_each(|(name, record)| self.publish(name, Some(record)));
    }

    fn publish(self: &Rc<Self>, name: Name, withdrawn: Withdrawn) {
        let publisher = &self.shared.policy.load().naming.publisher;
        if publisher.as_ref().is_some_and(|publisher| name.is_within(&publisher.zone)) {
            self.publishing.push(name, withdrawn);
            if self.publishing.running.get() < MAX_PUBLISHERS {
                self.publishing.running.update(|count| count + 1);
                tokio::task::spawn_local(self.clone().run_publisher());
            }
        }
    }

    async fn run_publisher(self: Rc<Self>) {
        while let Some((name, withdrawn)) = self.publishing.pop() {
            let policy = self.shared.policy.load_full();
            let Some(publisher) =
                policy.naming.publisher.as_ref().filter(|to| name.is_within(&to.zone))
            else {
                continue;
            };
            let current = || {
                let records = self.shared.directory.read();
                records
                    .registered
                    .get(&name, now())
                    .map(|(record, held)| (record.clone(), held.ttl))
            };
            let sent = current();
            let outcome = match (&sent, &withdrawn) {
                (Some((record, ttl)), _) => publisher.publish(&name, record, *ttl).await,
                (None, Some(record)) => publisher.withdraw(&name, record).await,
                (None, None) => continue,
            };
            match outcome {
                // Otherwise it may have overtaken a newer update.
                Ok(()) if sent == current() => continue,
                Ok(()) => {}
                Err(error) => {
                    if self.publishing.may_log() {
                        tracing::warn!(
                            "cannot publish {name} at the DNS server {}: {error:#}",
                            publisher.server
                        );
                    }
                    tokio::time::sleep(PUBLISH_PAUSE).await;
                }
            }
            self.publishing.push(name, withdrawn.or(sent.map(|(record, _)| record)));
        }
        self.publishing.running.update(|count| count - 1);
    }
}
