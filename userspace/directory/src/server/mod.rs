//! The directory and name service roles: registrations, and the DNS in both directions.

pub mod dns;
mod publishing;
mod snapshot;
mod store;

pub use snapshot::SavedDirectory;

use crate::revocation::transfer;
use crate::{
    Answer, Date, LocalDirectory, MAX_RECORD, Name, Question, ServiceRecord, Settings, wall_clock,
};
use arc_swap::{ArcSwap, ArcSwapOption};
use futures_util::future::BoxFuture;
use minimalt_proto::{Identity, RateLimiter, Time};
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use store::Store;

const MAX_REGISTERED_BYTES: usize = 1 << 30;
const MAX_RESOLVED_BYTES: usize = 64 << 20;
/// Three of the longest `register_interval`.
const REGISTRATION_LIFE: Duration = Duration::from_secs(180);
const SWEEP_EVERY: Duration = Duration::from_secs(10);
const MAX_DNS_LIFE: Duration = Duration::from_secs(60);
const NO_DNS_RECORD_LIFE: Duration = Duration::from_secs(2);
const REFUSAL_RATE: RateLimiter = RateLimiter::per_second(20, 200);
const LOG_RATE: RateLimiter = RateLimiter::per_second(1, 50);

/// What a directory does with the DNS.
#[derive(Default)]
pub struct Roles {
    pub resolver: Option<dns::Resolver>,
    pub publisher: Option<dns::Publisher>,
}

impl Roles {
    fn publisher_of(&self, name: &Name) -> Option<&dns::Publisher> {
        self.publisher.as_ref().filter(|publisher| name.is_within(&publisher.zone))
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Registered {
    identity: Identity,
    /// The digest of the certificate, whose chain need not be checked again.
    certificate: [u8; 16],
    /// How long the DNS may keep the record.
    ttl: Duration,
    renewed_at: Time,
}

struct Records {
    registered: Store<Registered>,
    /// From the DNS. An empty record stands for none.
    resolved: Store<()>,
}

#[derive(Default)]
struct Timers {
    /// Since then, every host that tried has been able to register.
    open_since: Time,
    sweep_at: Time,
    refusals_repaid_at: Time,
    log_repaid_at: Time,
}

pub struct Server {
    now: fn() -> Time,
    settings: ArcSwap<Settings>,
    roles: ArcSwapOption<Roles>,
    records: RwLock<Records>,
    timers: Mutex<Timers>,
    unpublished: Mutex<publishing::Queue>,
    requests: AtomicU64,
}

impl LocalDirectory for Server {
    fn answer(
        self: Arc<Self>,
        asker: Option<Identity>,
        question: Question,
    ) -> BoxFuture<'static, Answer> {
        Box::pin(async move {
            let refused = match question {
                Question::RequestCert(name) => return self.give_cert(name).await,
                Question::RequestHost(name, from) => match self.find_shared(&name, from) {
                    Some(answer) => return answer,
                    None => return self.give_cert(name).await,
                },
                Question::GiveCert(record) => self.register(asker, record).err(),
                Question::RequestRevocations | Question::RequestRevocationPart(..) => {
                    return self.answer_at_once(asker, &question).expect("these never wait");
                }
            };
            if let Some(why) = refused.as_ref().filter(|_| self.may_log()) {
                let user = asker.map(tracing::field::display);
                tracing::info!(user, "refused a registration: {why}");
            }
            refused.map_or(Answer::Ok, Answer::Failed)
        })
    }
}

impl Server {
    pub fn new(now: fn() -> Time) -> Arc<Self> {
        let (registered, resolved) =
            (Store::new(MAX_REGISTERED_BYTES), Store::new(MAX_RESOLVED_BYTES));
        Arc::new(Self {
            now,
            settings: Default::default(),
            roles: Default::default(),
            records: Records { registered, resolved }.into(),
            timers: Mutex::default(),
            unpublished: Mutex::default(),
            requests: 0.into(),
        })
    }

    /// `roles` is `None` while this host is no directory.
    pub fn configure(self: &Arc<Self>, settings: Arc<Settings>, roles: Option<Arc<Roles>>) {
        let (old, new) = (&self.settings.swap(settings.clone()).trust, &settings.trust);
        if self.roles.swap(roles).is_none() || !old.has_all_authorities_of(new) {
            self.may_have_missed_hosts();
        }
        if !new.has_all_authorities_of(old) {
            // Every chain is checked again when it is next renewed.
            self.records.write().registered.notes().for_each(|note| note.certificate = [0; 16]);
        }
        self.sweep(true);
    }

    fn may_log(&self) -> bool {
        LOG_RATE.take(&mut self.timers.lock().log_repaid_at, (self.now)())
    }

    /// Call when a registration is turned away through no fault of its own.
    pub fn may_have_missed_hosts(&self) {
        self.timers.lock().open_since = (self.now)();
    }

    /// The names registered, the lookups answered, and the names that the DNS has yet to be told of.
    pub fn counts(&self) -> [u64; 3] {
        let registered = self.records.read().registered.count() as u64;
        [registered, self.requests.load(Relaxed), self.unpublished.lock().len() as u64]
    }

    /// Empty if the DNS has lately said that there is none.
    fn find(&self, name: &Name) -> Option<Arc<[u8]>> {
        let (records, now) = (self.records.read(), (self.now)());
        let registered = records.registered.get(name, now).map(|(record, _)| record);
        registered.or_else(|| Some(records.resolved.get(name, now)?.0)).cloned()
    }

    /// `None` unless several hosts have lately registered the name.
    fn find_shared(&self, name: &Name, from: Identity) -> Option<Answer> {
        let (records, now) = (self.records.read(), (self.now)());
        // A host that has missed two renewals no longer counts.
        let lately = 3 * self.settings.load().register_interval;
        let hosts =
            records.registered.all(name, now).filter(|(_, it)| now - it.renewed_at < lately);
        hosts.clone().nth(1)?;
        let (record, _) = hosts.min_by_key(|(_, host)| (host.identity < from, host.identity))?;
        Some(Answer::GiveShared(record.clone()))
    }

    /// Counts a peer's question, and answers it if that takes no waiting.
    pub fn answer_at_once(&self, asker: Option<Identity>, question: &Question) -> Option<Answer> {
        let (name, shared) = match question {
            Question::RequestCert(name) => (name, None),
            Question::RequestHost(name, from) => (name, self.find_shared(name, *from)),
            Question::GiveCert(_) => {
                let refusal =
                    || Answer::Failed("only the key that is certified may register".into());
                return asker.is_none().then(refusal);
            }
            Question::RequestRevocations => {
                return Some(transfer::index(self.settings.load().trust.lists()));
            }
            Question::RequestRevocationPart(authority, offset) => {
                return Some(transfer::part(
                    self.settings.load().trust.lists(),
                    *authority,
                    *offset,
                ));
            }
        };
        self.requests.fetch_add(1, Relaxed);
        shared.or_else(|| self.find(name).filter(|record| !record.is_empty()).map(Answer::GiveCert))
    }

    /// What comes from the DNS is passed on unchecked: the client may trust other CAs than we do.
    async fn give_cert(&self, name: Name) -> Answer {
        let (mut record, roles) = (self.find(&name), self.roles.load_full().unwrap_or_default());
        if let (None, Some(resolver)) = (&record, &roles.resolver) {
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
            let until = (self.now)() + life.min(MAX_DNS_LIFE);
            self.records.write().resolved.put(name, (found, until, ()), |()| true);
        }
        // Until every host has had time to register, a name's absence proves nothing.
        let open_for = (self.now)() - self.timers.lock().open_since;
        let certain = open_for > 2 * self.settings.load().register_interval;
        record
            .filter(|record| !record.is_empty())
            .map_or(Answer::NoCert { certain }, Answer::GiveCert)
    }

    /// Only the record's own identity may register it, so the last one counts, whatever its dates.
    fn register(self: &Arc<Self>, asker: Option<Identity>, bytes: Arc<[u8]>) -> Result<(), String> {
        let record = ServiceRecord::open(&bytes).map_err(|why| why.to_string())?;
        let (name, identity) = (record.certificate.name.clone(), record.certificate.identity);
        if asker != Some(identity) {
            return Err(format!("only the key that is certified for {name} may register it"));
        }
        let (certificate, today, now) = (record.certificate.digest(), Date::now(), (self.now)());
        let records = self.records.read();
        let is_checked =
            records.registered.all(&name, now).any(|(_, held)| held.certificate == certificate);
        let is_published =
            records.registered.get(&name, now).is_some_and(|(held, _)| *held == bytes);
        drop(records);
        if !is_checked || record.expires < today {
            // A stranger can make a chain costly to refuse, so refusals are rationed.
            let mut repaid_at = self.timers.lock().refusals_repaid_at;
            if !REFUSAL_RATE.take(&mut repaid_at, now) {
                self.may_have_missed_hosts();
                return Err("the directory is too busy".into());
            }
            if let Err(why) = self.settings.load().trust.check(&record.certificate, today) {
                self.timers.lock().refusals_repaid_at = repaid_at;
                return Err(why.to_string());
            }
        }
        // A copy made just before the next record comes out is still good when its TTL ends.
        let note =
            Registered { identity, certificate, ttl: record.lifetime() / 8, renewed_at: now };
        // By then another name service that still hears from the host has published its next record.
        let until = now + REGISTRATION_LIFE.max(record.remaining(wall_clock()));
        if !self
            .records
            .write()
            .registered
            .put(name.clone(), (bytes, until, note), |old| old.identity == identity)
        {
            self.may_have_missed_hosts();
            return Err("the directory is full".into());
        }
        if !is_published {
            self.publish(name, None);
        }
        Ok(())
    }

    /// Call it a few times a second.
    pub fn tick(self: &Arc<Self>) {
        if (self.now)() >= self.timers.lock().sweep_at {
            self.sweep(false);
        }
    }

    /// Drops the registrations that have expired or been revoked.
    fn sweep(self: &Arc<Self>, forget_dns: bool) {
        let (now, settings) = ((self.now)(), self.settings.load());
        self.timers.lock().sweep_at = now + SWEEP_EVERY;
        self.records.write().resolved.sweep(now, |()| forget_dns);
        let gone = self
            .records
            .write()
            .registered
            .sweep(now, |held| settings.trust.is_revoked(&held.identity));
        gone.into_iter().for_each(|(name, record)| self.publish(name, Some(record)));
    }
}
