//! Finding a host: by the DNS for `KEY@NAME`, and by the directories for a certified name.

use super::{Control, wall_clock};
use crate::address::{Host, HostAddress};
use crate::known::{Known, MAX_KNOWN_NAMES};
use crate::shared::{Mail, Route, Wish, overloaded};
use foldhash::HashMap;
use futures_util::future::{LocalBoxFuture, Shared};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use minimalt_client::{Code, Refusal};
use minimalt_directory::{Answer, Date, Name, Question};
use minimalt_io::now;
use minimalt_proto::{Identity, Time};
use minimalt_sodium::SigningKey;
use std::cell::{Cell, RefCell};
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

/// How long a directory has before the next is asked as well.
const HEAD_START: Duration = Duration::from_millis(500);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(6);
/// How long a request waits for a new record when it has an old one to try.
const PATIENCE_WITH_OLD: Duration = Duration::from_secs(1);
const REMEMBER_MISS: Duration = Duration::from_secs(2);
const MAX_REFRESHES: usize = 256;

/// One of the directories that this host uses.
#[derive(Clone, PartialEq)]
pub(super) enum Source {
    Own,
    Remote(HostAddress),
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own => f.write_str("self"),
            Self::Remote(HostAddress::Numeric(target)) => target.addresses[0].fmt(f),
            Self::Remote(HostAddress::Named(host)) => write!(f, "{}:{}", host.name, host.port),
        }
    }
}

#[derive(Clone)]
pub(super) struct Miss {
    pub refusal: Refusal,
    /// Every directory says that the name has no record.
    pub certain: bool,
}

type Outcome = Result<Arc<Known>, Miss>;

#[derive(Default)]
pub(super) struct Lookups {
    running: RefCell<HashMap<Name, Shared<LocalBoxFuture<'static, Outcome>>>>,
    misses: RefCell<HashMap<Name, (Miss, Time)>>,
    /// The directory that last gave a record is asked first.
    favourite: Cell<usize>,
    started: Cell<u64>,
}

impl Lookups {
    pub fn started(&self) -> u64 {
        self.started.get()
    }

    pub fn forget_misses(&self) {
        self.misses.borrow_mut().clear();
    }
}

impl Miss {
    fn doubtful(refusal: Refusal) -> Self {
        Self { refusal, certain: false }
    }

    /// The more telling of two directories' results.
    fn and(self, other: Self) -> Self {
        let weight = |miss: &Self| match miss.refusal.code {
            Code::Untrusted => 2,
            Code::NotFound => 1,
            _ => 0,
        };
        let certain = self.certain && other.certain;
        Self { certain, ..if weight(&other) > weight(&self) { other } else { self } }
    }
}

impl Control {
    pub(super) fn sources(&self) -> Vec<Source> {
        let (naming, keys) = (&self.shared.policy.load().naming, self.shared.host_keys.load());
        let own = keys.as_ref().filter(|_| naming.is_directory).map(|keys| keys.identity());
        let identity = |host: &HostAddress| match host {
            HostAddress::Numeric(target) => target.identity,
            HostAddress::Named(host) => host.identity,
        };
        let others = naming.directories.iter().filter(|host| Some(identity(host)) != own);
        own.map(|_| Source::Own).into_iter().chain(others.cloned().map(Source::Remote)).collect()
    }

    async fn locate(&self, host: HostAddress) -> Result<Route, Refusal> {
        Ok(Route::Bare(match host {
            HostAddress::Numeric(target) => target,
            HostAddress::Named(host) => self.resolver.resolve(host).await?,
        }))
    }

    pub(super) async fn find(self: &Rc<Self>, host: Host) -> Result<Route, Refusal> {
        match host {
            Host::Keyed(host) => self.locate(host).await,
            Host::Certified(name) => {
                self.find_name(name).await.map(Route::Certified).map_err(|miss| miss.refusal)
            }
        }
    }

    pub(super) async fn call(
        &self,
        route: Route,
        service: &str,
        user: Option<Arc<SigningKey>>,
        question: Option<Question>,
    ) -> Result<Answer, Refusal> {
        let service = service.parse().expect("the daemon's own services are well named");
        let ((reply, answer), worker) =
            (oneshot::channel(), self.shared.mailbox_for(route.target()));
        let wish = Wish { service, user, own_tunnel: false };
        self.shared.mailboxes[worker].send(Mail::Call(route, wish, question, reply));
        answer.await.map_err(|_| overloaded())?
    }

    pub(super) async fn ask(
        self: &Rc<Self>,
        source: &Source,
        user: Option<Arc<SigningKey>>,
        question: Question,
    ) -> Result<Answer, Refusal> {
        match source {
            Source::Own => Ok(self.answer(user.as_deref().map(Identity::of), question).await),
            Source::Remote(host) => {
                self.call(
                    self.locate(host.clone()).await?,
                    minimalt_directory::SERVICE,
                    user,
                    Some(question),
                )
                .await
            }
        }
    }

    pub(super) async fn find_name(self: &Rc<Self>, name: Name) -> Outcome {
        match self.shared.names.get(&name, now()) {
            Some((known, true)) => Ok(known),
            Some((_, false)) => {
                let _ = timeout(PATIENCE_WITH_OLD, self.look_up(name.clone())).await;
                match self.shared.names.get(&name, now()) {
                    Some((known, _)) => Ok(known),
                    None => self.look_up(name).await,
                }
            }
            None => {
                let missed = self.lookups.misses.borrow().get(&name).cloned();
                match missed {
                    Some((miss, until)) if now() < until => Err(miss),
                    _ => self.look_up(name).await,
                }
            }
        }
    }

    pub(super) fn refresh_names(self: &Rc<Self>) {
        let room = MAX_REFRESHES.saturating_sub(self.lookups.running.borrow().len());
        for name in self.shared.names.due(now(), room) {
            drop(self.look_up(name));
        }
    }

    /// Joins the lookup that is running, or starts one, which goes on whether or not it is awaited.
    fn look_up(self: &Rc<Self>, name: Name) -> Shared<LocalBoxFuture<'static, Outcome>> {
        let start = |name: &Name| {
            self.lookups.started.update(|count| count + 1);
            let (control, name) = (self.clone(), name.clone());
            let task = tokio::task::spawn_local(async move {
                let outcome = control.ask_directories(&name).await;
                control.settle(name, &outcome);
                outcome
            });
            task.map(|outcome| outcome.unwrap_or_else(|_| Err(Miss::doubtful(overloaded()))))
                .boxed_local()
                .shared()
        };
        self.lookups.running.borrow_mut().entry(name).or_insert_with_key(start).clone()
    }

    fn settle(&self, name: Name, outcome: &Outcome) {
        self.lookups.running.borrow_mut().remove(&name);
        match outcome {
            Ok(known) => self.shared.names.put(known.clone(), now()),
            Err(miss) => {
                self.shared.names.hold_on(&name, now());
                let mut misses = self.lookups.misses.borrow_mut();
                if misses.len() >= MAX_KNOWN_NAMES {
                    misses.clear();
                }
                misses.insert(name, (miss.clone(), now() + REMEMBER_MISS));
            }
        }
    }

    /// The first current record that verifies wins. A directory that fails, lies or lags brings in the next.
    async fn ask_directories(self: &Rc<Self>, name: &Name) -> Outcome {
        let sources = self.sources();
        let first = self.lookups.favourite.get();
        let mut turns = (0..sources.len()).map(|turn| (first + turn) % sources.len());
        let (mut asked, mut missed, mut stale) =
            (FuturesUnordered::new(), None::<Miss>, None::<Arc<Known>>);
        loop {
            asked.extend(turns.next().map(|index| {
                self.ask_one(&sources[index], name).map(move |outcome| (index, outcome))
            }));
            let answered = tokio::select! {
                answered = asked.next() => answered,
                () = sleep(HEAD_START), if turns.len() > 0 || stale.is_some() => match turns.len() { 0 => break, _ => continue, },
            };
            match answered {
                Some((_, Ok(known))) if now() >= known.usable_until => {
                    stale = stale
                        .into_iter()
                        .chain([known])
                        .max_by_key(|known| known.ephemeral.not_after);
                }
                Some((index, Ok(known))) => {
                    self.lookups.favourite.set(index);
                    return Ok(known);
                }
                Some((_, Err(miss))) => missed = missed.into_iter().chain([miss]).reduce(Miss::and),
                None => break,
            }
        }
        stale.ok_or(missed.unwrap_or_else(|| {
            Miss::doubtful(
                Code::NotFound.because(format!("{name} needs a directory; set `directory`")),
            )
        }))
    }

    async fn ask_one(self: &Rc<Self>, source: &Source, name: &Name) -> Outcome {
        let failed = |why: &str| {
            Miss::doubtful(
                Code::Timeout
                    .because(format!("cannot look up {name} at the directory {source}: {why}")),
            )
        };
        let asking = self.ask(source, None, Question::RequestCert(name.clone()));
        let answer =
            timeout(LOOKUP_TIMEOUT, asking).await.map_err(|_| failed("it does not answer"))?;
        match answer.map_err(|refusal| failed(&refusal.explanation))? {
            Answer::GiveCert(bytes) => {
                let verified =
                    self.shared.policy.load().naming.trust.verify(&bytes, Some(name), Date::now());
                let distrust = |why| {
                    Miss::doubtful(
                        Code::Untrusted
                            .because(format!("{name}, from the directory {source}: {why}")),
                    )
                };
                Ok(Arc::new(Known::new(
                    verified.map_err(distrust)?,
                    source.to_string(),
                    now(),
                    wall_clock(),
                )))
            }
            Answer::NoCert { certain } => {
                let doubt = if certain { "" } else { " yet; it has only just started" };
                let refusal = Code::NotFound.because(format!(
                    "{name} is no alias, and the directory {source} has no record of it{doubt}"
                ));
                Err(Miss { refusal, certain })
            }
            Answer::Failed(why) => Err(failed(&why)),
            Answer::Ok => Err(failed("it gave no record")),
        }
    }
}
