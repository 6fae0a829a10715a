//! Finds a host: by the DNS for `KEY@NAME`, and by the directories for a certified name.

mod asking;

use crate::cache::{Cache, Cached, Miss, Outcome, SavedRoute};
use crate::{
    Answer, Host, HostAddress, LocalDirectory, NamedHost, Place, Question, Route, Settings,
    Transport, Verified,
};
use arc_swap::ArcSwap;
use foldhash::{HashMap, HashSet};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use minimalt_proto::{Identity, Target};
use minimalt_rpc::{Code, Refusal};
use minimalt_sodium::SigningKey;
use parking_lot::Mutex;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;

const DNS_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a request waits for a new route when it has an old one to try.
const STALE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_REFRESHES: usize = 256;

/// One of the directories that this host uses.
#[derive(Clone)]
pub(crate) enum Source {
    Local(Arc<dyn LocalDirectory>),
    Remote(HostAddress),
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(_) => f.write_str("self"),
            Self::Remote(host) => host.fmt(f),
        }
    }
}

#[derive(Default)]
struct State {
    cache: Cache,
    running: HashMap<Host, Shared<BoxFuture<'static, Outcome>>>,
    /// The directory that last gave a record is asked first.
    preferred: usize,
    lookups: u64,
}

/// Its lock is taken once for each connection by name, never for a packet.
pub struct Resolver {
    pub(crate) transport: Arc<dyn Transport>,
    pub(crate) settings: ArcSwap<Settings>,
    pub(crate) sources: ArcSwap<Vec<Source>>,
    state: Mutex<State>,
}

fn unresolved(host: &HostAddress, why: impl fmt::Display) -> Miss {
    Code::NotFound.because(format!("cannot resolve {host}: {why}")).into()
}

/// It takes as long as the system's resolver does, so that a late answer serves the next request.
async fn ask_dns(host: &HostAddress, NamedHost { identity, name, port }: &NamedHost) -> Outcome {
    let found = Place::Name(name.clone(), *port).resolve().await;
    let addresses = found.map_err(|error| unresolved(host, error))?;
    Ok(Route::Bare(Arc::new(Target::new(*identity, addresses))))
}

impl Resolver {
    pub fn new(transport: Arc<dyn Transport>) -> Arc<Self> {
        Arc::new(Self {
            transport,
            settings: ArcSwap::default(),
            sources: ArcSwap::default(),
            state: Mutex::default(),
        })
    }

    /// Forgets failed lookups, and the records that are no longer trusted.
    pub fn configure(&self, settings: Arc<Settings>, local: Option<Arc<dyn LocalDirectory>>) {
        let own =
            self.transport.host_keys().filter(|_| local.is_some()).map(|keys| keys.identity());
        let remote = settings.directories.iter().filter(|host| Some(host.identity()) != own);
        let sources =
            local.map(Source::Local).into_iter().chain(remote.cloned().map(Source::Remote));
        self.sources.store(Arc::new(sources.collect()));
        let keeps_all =
            settings.trust.has_all_authorities_of(&self.settings.swap(settings.clone()).trust);
        let is_trusted = |held: &Arc<Verified>| match keeps_all {
            true => !settings.trust.is_revoked(&held.target.identity),
            false => held.is_trusted_by(&settings.trust),
        };
        // Chains are slow to check, and workers must not wait for the lock meanwhile.
        let entries = self.state.lock().cache.entries();
        for (host, outcome) in entries {
            if !outcome.is_ok_and(|route| route.record().is_none_or(is_trusted)) {
                self.state.lock().cache.remove(&host);
            }
        }
    }

    pub fn save(&self) -> Vec<SavedRoute> {
        self.state.lock().cache.save()
    }

    /// Call after [`Self::configure`]. Unless it `trusts_same` CAs as its predecessor, it checks
    /// each chain again.
    pub fn restore(&self, saved: Vec<SavedRoute>, trusts_same: bool) {
        let trust = &self.settings.load().trust;
        let is_trusted = |SavedRoute { route, .. }: &SavedRoute| {
            !trust.is_revoked(&route.target().identity)
                && (trusts_same || route.record().is_none_or(|held| held.is_trusted_by(trust)))
        };
        saved
            .into_iter()
            .filter(is_trusted)
            .for_each(|entry| self.state.lock().cache.restore(entry));
    }

    /// The certified names that are held, and the lookups of them that have been made.
    pub fn counts(&self) -> (u64, u64) {
        let state = self.state.lock();
        (state.cache.certified_count(self.transport.now()) as u64, state.lookups)
    }

    fn get(&self, host: &Host) -> Cached {
        match host {
            Host::Keyed(HostAddress::Numeric(target)) => {
                Cached::Fresh(Ok(Route::Bare(target.clone())))
            }
            _ => self.state.lock().cache.get(host, self.transport.now()),
        }
    }

    /// The route, if it can be used without asking anyone.
    pub fn cached(&self, host: &Host) -> Option<Route> {
        if let Cached::Fresh(outcome) = self.get(host) { outcome.ok() } else { None }
    }

    pub async fn find(self: &Arc<Self>, host: &Host) -> Result<Route, Miss> {
        if matches!(self.get(host), Cached::Stale(_))
            && timeout(STALE_TIMEOUT, self.look_up(host)).await.is_err()
        {
            self.state.lock().cache.postpone(host, self.transport.now());
        }
        match self.get(host) {
            Cached::Fresh(outcome) => outcome,
            Cached::Stale(route) => Ok(route),
            Cached::Absent => match (host, self.look_up(host)) {
                (Host::Keyed(host), lookup) => {
                    timeout(DNS_TIMEOUT, lookup).await.map_err(|_| unresolved(host, "timed out"))?
                }
                (Host::Certified(_), lookup) => lookup.await,
            },
        }
    }

    /// Starts lookups for the names in use whose records will soon be out of date.
    pub fn refresh(self: &Arc<Self>) {
        let state = self.state.lock();
        let room = MAX_REFRESHES.saturating_sub(state.running.len());
        let due: Vec<_> = state.cache.due(self.transport.now()).take(room).cloned().collect();
        drop(state);
        due.iter().for_each(|host| drop(self.look_up(host)));
    }

    /// Looks the names of these hosts up again, and tells the transport what it finds.
    pub fn recheck(self: &Arc<Self>, silent: &HashSet<Identity>) {
        let state = self.state.lock();
        let idle =
            state.cache.with_keys(silent).filter(|(host, _)| !state.running.contains_key(host));
        let due: Vec<_> = idle.take(MAX_REFRESHES.saturating_sub(state.running.len())).collect();
        drop(state);
        for (host, old) in due {
            let (lookup, transport) = (self.look_up(&host), self.transport.clone());
            tokio::spawn(async move {
                match lookup.await {
                    Ok(route) if route.target().identity == old.identity => {
                        transport.redirect(route.target())
                    }
                    Ok(_) => transport.give_up_on(&old),
                    Err(_) => {}
                }
            });
        }
    }

    pub fn has_remote_directory(&self) -> bool {
        self.sources.load().iter().any(|source| matches!(source, Source::Remote(_)))
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.load_full()
    }

    /// Opens or renews the tunnel to a host, and the user's secret on it.
    pub async fn warm(
        self: &Arc<Self>,
        host: &Host,
        user: Option<Arc<SigningKey>>,
    ) -> Result<(), Refusal> {
        self.call(host, user, None).await.map(drop)
    }

    async fn call(
        self: &Arc<Self>,
        host: &Host,
        user: Option<Arc<SigningKey>>,
        question: Option<Question>,
    ) -> Result<Answer, Refusal> {
        let route = self.find(host).await.map_err(|miss| miss.refusal)?;
        self.settings.load().trust.check_host(route.target().identity)?;
        self.transport.call(route, user, question).await
    }

    pub(crate) async fn ask(
        self: &Arc<Self>,
        source: &Source,
        user: Option<Arc<SigningKey>>,
        question: Question,
    ) -> Result<Answer, Refusal> {
        match source {
            Source::Local(local) => {
                Ok(local.clone().answer(user.as_deref().map(Identity::of), question).await)
            }
            Source::Remote(host) => {
                self.call(&Host::Keyed(host.clone()), user, Some(question)).await
            }
        }
    }

    /// Joins the lookup that is running, or starts one, which goes on whether or not it is awaited.
    fn look_up(self: &Arc<Self>, host: &Host) -> Shared<BoxFuture<'static, Outcome>> {
        let State { running, lookups, .. } = &mut *self.state.lock();
        let start = || {
            *lookups += u64::from(matches!(host, Host::Certified(_)));
            let task = tokio::spawn(self.clone().run_lookup(host.clone()));
            task.map(|outcome| outcome.unwrap_or_else(|_| Err(Refusal::overloaded().into())))
                .boxed()
                .shared()
        };
        running.entry(host.clone()).or_insert_with(start).clone()
    }

    /// Boxed, since a directory's own address may need a lookup.
    fn run_lookup(self: Arc<Self>, host: Host) -> BoxFuture<'static, Outcome> {
        Box::pin(async move {
            let outcome = match &host {
                Host::Keyed(HostAddress::Numeric(target)) => Ok(Route::Bare(target.clone())),
                Host::Keyed(host @ HostAddress::Named(named)) => ask_dns(host, named).await,
                Host::Certified(name) => {
                    let last = self.state.lock().cache.identity_of(&host);
                    self.find_certified(name, last).await.map(Route::Certified)
                }
            };
            let mut state = self.state.lock();
            state.running.remove(&host);
            state.cache.put(host, outcome.clone(), self.transport.now());
            outcome
        })
    }
}
