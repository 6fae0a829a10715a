//! Gets a name's record from the directories, and chooses among hosts that share the name.

use super::{Resolver, Source};
use crate::cache::Miss;
use crate::{Answer, Date, Name, Question, ServiceRecord, UNKNOWN_QUESTION, Verified};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use minimalt_proto::Identity;
use minimalt_rpc::{Code, Refusal};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// How long a directory or a host has before the next is asked as well.
const HEAD_START: Duration = Duration::from_millis(500);
const DIRECTORY_TIMEOUT: Duration = Duration::from_secs(6);
/// After this, a name's first host is taken even though none has answered.
const CHOICE_TIMEOUT: Duration = Duration::from_secs(5);
/// Hosts of one name whose records may be refused before the name is.
const MAX_DISTRUSTED: usize = 4;

/// The more telling of two directories' results.
fn merge(one: Miss, other: Miss) -> Miss {
    let weight = |miss: &Miss| match miss.refusal.code {
        Code::Untrusted => 2,
        Code::NotFound => 1,
        _ => 0,
    };
    let certain = one.certain && other.certain;
    Miss { certain, ..if weight(&other) > weight(&one) { other } else { one } }
}

/// The next number, so that a question for it passes over this key.
fn after(Identity(mut key): Identity) -> Identity {
    for byte in key.iter_mut().rev() {
        *byte = byte.wrapping_add(1);
        if *byte != 0 {
            break;
        }
    }
    Identity(key)
}

impl Resolver {
    /// Of several hosts with the name, it takes the first that answers a probe. `last` is tried
    /// first; without it, clients start at random, which spreads them over the hosts.
    pub(super) async fn find_certified(
        self: &Arc<Self>,
        name: &Name,
        last: Option<Identity>,
    ) -> Result<Arc<Verified>, Miss> {
        let from = last.unwrap_or_else(|| Identity(minimalt_sodium::random()));
        let first = self.ask_directories(name, from).await?;
        if !first.is_shared {
            return Ok(first);
        }
        Ok(timeout(CHOICE_TIMEOUT, self.first_alive(name, first.clone()))
            .await
            .ok()
            .flatten()
            .unwrap_or(first))
    }

    async fn first_alive(
        self: &Arc<Self>,
        name: &Name,
        mut record: Arc<Verified>,
    ) -> Option<Arc<Verified>> {
        let (mut probes, mut tried) = (FuturesUnordered::new(), Vec::new());
        loop {
            let key = record.target.identity;
            if !tried.contains(&key) {
                tried.push(key);
                let probe = self.transport.is_alive(&record.target);
                probes.push(probe.map(move |is_alive| is_alive.then_some(record)));
            }
            let next = sleep(HEAD_START).then(|()| self.ask_directories(name, after(key)));
            let mut alive = probes.by_ref().filter_map(std::future::ready);
            record = tokio::select! {
                Some(alive) = alive.next() => return Some(alive),
                Ok(next) = next => next,
                else => return None,
            };
        }
    }

    /// The first current record that verifies wins. If a directory fails or is slow, the next is asked.
    async fn ask_directories(
        self: &Arc<Self>,
        name: &Name,
        from: Identity,
    ) -> Result<Arc<Verified>, Miss> {
        let (sources, first) = (self.sources.load_full(), self.state.lock().preferred);
        let mut order = (first..first + sources.len()).map(|index| index % sources.len());
        let (mut asked, mut missed, mut stale) =
            (FuturesUnordered::new(), None, None::<Arc<Verified>>);
        loop {
            if let Some(index) = order.next() {
                asked.push(
                    self.ask_one(&sources[index], name, from).map(move |outcome| (index, outcome)),
                );
            }
            let answered = tokio::select! {
                answered = asked.next() => answered,
                () = sleep(HEAD_START), if order.len() > 0 || stale.is_some() => {
                    if order.len() == 0 { break } else { continue }
                }
            };
            match answered {
                Some((_, Ok(record))) if self.transport.now() >= record.usable_until => {
                    stale = stale
                        .into_iter()
                        .chain([record])
                        .max_by_key(|record| record.ephemeral.not_after);
                }
                Some((index, Ok(record))) => {
                    self.state.lock().preferred = index;
                    return Ok(record);
                }
                Some((_, Err(miss))) => missed = missed.into_iter().chain([miss]).reduce(merge),
                None => break,
            }
        }
        let no_directory =
            || Code::NotFound.because(format!("{name} needs a directory; set `directory`"));
        stale.ok_or(missed.unwrap_or_else(|| no_directory().into()))
    }

    async fn request(
        self: &Arc<Self>,
        source: &Source,
        name: &Name,
        from: Identity,
    ) -> Result<Answer, Refusal> {
        match self.ask(source, None, Question::RequestHost(name.clone(), from)).await? {
            Answer::Failed(why) if why == UNKNOWN_QUESTION => {
                self.ask(source, None, Question::RequestCert(name.clone())).await
            }
            answer => Ok(answer),
        }
    }

    async fn ask_one(
        self: &Arc<Self>,
        source: &Source,
        name: &Name,
        from: Identity,
    ) -> Result<Arc<Verified>, Miss> {
        let failed = |why: &str| {
            Code::Timeout.because(format!("cannot look up {name} at the directory {source}: {why}"))
        };
        let verify =
            |bytes: &[u8]| self.settings.load().trust.verify(bytes, Some(name), Date::now());
        let asking = async {
            let mut answer = self.request(source, name, from).await?;
            for _ in 0..MAX_DISTRUSTED {
                let Answer::GiveShared(bytes) = &answer else { break };
                let (Err(_), Ok(refused)) = (verify(bytes), ServiceRecord::open(bytes)) else {
                    break;
                };
                answer = self.request(source, name, after(refused.certificate.identity)).await?;
            }
            Ok(answer)
        };
        let answer =
            timeout(DIRECTORY_TIMEOUT, asking).await.map_err(|_| failed("it does not answer"))?;
        let answer = answer.map_err(|refusal: Refusal| failed(&refusal.explanation))?;
        let is_shared = matches!(answer, Answer::GiveShared(_));
        match answer {
            Answer::GiveCert(bytes) | Answer::GiveShared(bytes) => {
                let record = verify(&bytes).map_err(|why| {
                    Code::Untrusted.because(format!("{name}, from the directory {source}: {why}"))
                })?;
                Ok(Arc::new(Verified::new(
                    record,
                    source.to_string(),
                    is_shared,
                    self.transport.now(),
                )))
            }
            Answer::NoCert { certain } => {
                let doubt = if certain { "" } else { " yet; it has only just started" };
                let why = format!(
                    "{name} is no alias, and the directory {source} has no record of it{doubt}"
                );
                Err(Miss { refusal: Code::NotFound.because(why), certain })
            }
            Answer::Failed(why) => Err(failed(&why).into()),
            Answer::Ok | Answer::Revocations(_) => Err(failed("it gave no record").into()),
        }
    }
}
