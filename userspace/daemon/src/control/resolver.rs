//! Finds the addresses in `KEY@NAME:PORT`, when they are first needed.

use crate::address::NamedHost;
use foldhash::HashMap;
use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, Shared};
use minimalt_client::{Code, Refusal};
use minimalt_io::now;
use minimalt_proto::{Target, Time};
use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

const LIFETIME: Duration = Duration::from_secs(30);
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_NAMES: usize = 4096;
const MAX_ADDRESSES: usize = 16;

/// How long a request waits for a new answer when it has an old one.
const PATIENCE_WITH_OLD: Duration = Duration::from_secs(1);
/// Each takes a thread, which nothing can interrupt.
const MAX_RUNNING: usize = 64;

type Resolution = Shared<LocalBoxFuture<'static, Result<Arc<Target>, Refusal>>>;

#[derive(Default)]
pub(super) struct Resolver {
    cache: RefCell<HashMap<NamedHost, (Arc<Target>, Time)>>,
    running: RefCell<HashMap<NamedHost, Resolution>>,
}

impl Resolver {
    pub async fn resolve(self: &Rc<Self>, host: NamedHost) -> Result<Arc<Target>, Refusal> {
        let old = match self.cache.borrow().get(&host).cloned() {
            Some((target, until)) if now() < until => return Ok(target),
            old => old.map(|(target, _)| target),
        };
        let patience = if old.is_some() { PATIENCE_WITH_OLD } else { TIMEOUT };
        if let Some(resolution) = self.join_or_start(&host)
            && let Ok(outcome) = tokio::time::timeout(patience, resolution).await
        {
            return outcome;
        }
        self.settle(host, Err(io::ErrorKind::TimedOut.into()))
    }

    fn join_or_start(self: &Rc<Self>, host: &NamedHost) -> Option<Resolution> {
        let mut running = self.running.borrow_mut();
        if !running.contains_key(host) && running.len() < MAX_RUNNING {
            let (resolver, wanted) = (self.clone(), host.clone());
            let resolution = async move {
                let found = tokio::net::lookup_host((wanted.name.clone(), wanted.port)).await;
                resolver.running.borrow_mut().remove(&wanted);
                resolver
                    .settle(wanted, found.map(|addresses| addresses.take(MAX_ADDRESSES).collect()))
            }
            .boxed_local()
            .shared();
            tokio::task::spawn_local(resolution.clone());
            running.insert(host.clone(), resolution);
        }
        running.get(host).cloned()
    }

    fn settle(
        &self,
        host: NamedHost,
        found: io::Result<Vec<SocketAddr>>,
    ) -> Result<Arc<Target>, Refusal> {
        let mut cache = self.cache.borrow_mut();
        let same = |old: &[_], new: &[_]| {
            old.len() == new.len() && new.iter().all(|address| old.contains(address))
        };
        let target = match (cache.remove(&host), found) {
            // Another order is the same target, so that its tunnel goes on being shared.
            (Some((old, _)), Ok(addresses)) if same(&old.addresses, &addresses) => old,
            (_, Ok(addresses)) => Arc::new(Target { identity: host.identity, addresses }),
            // The key, not the DNS, proves who answers, so an old address is safe to try.
            (Some((old, _)), Err(_)) => old,
            (None, Err(error)) => {
                return Err(
                    Code::NotFound.because(format!("cannot resolve {}: {error}", host.name))
                );
            }
        };
        if cache.len() >= MAX_NAMES {
            cache.clear();
        }
        cache.insert(host, (target.clone(), now() + LIFETIME));
        Ok(target)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use minimalt_proto::Identity;

    #[test]
    fn dns_failure_neither_sticks_nor_erases_a_good_answer() {
        let resolver = Resolver::default();
        let host = NamedHost { identity: Identity([1; 32]), name: "vm.example".into(), port: 7400 };
        let addresses = vec![SocketAddr::from(([10, 0, 0, 1], 7400))];
        let failure = || Err(io::ErrorKind::TimedOut.into());
        assert_eq!(resolver.settle(host.clone(), failure()).unwrap_err().code, Code::NotFound);
        assert_eq!(
            resolver.settle(host.clone(), Ok(addresses.clone())).unwrap().addresses,
            addresses
        );
        assert_eq!(resolver.settle(host, failure()).unwrap().addresses, addresses);
    }
}
