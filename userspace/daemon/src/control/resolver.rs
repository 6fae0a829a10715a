//! Finds the addresses in `KEY@NAME:PORT`, when they are first needed.

use crate::address::NamedHost;
use foldhash::HashMap;
use minimalt_client::{Code, Refusal};
use minimalt_datapath::now;
use minimalt_proto::{Target, Time};
use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

const LIFETIME: Duration = Duration::from_secs(30);
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_NAMES: usize = 4096;
const MAX_ADDRESSES: usize = 16;

#[derive(Default)]
pub(super) struct Resolver(RefCell<HashMap<NamedHost, (Arc<Target>, Time)>>);

impl Resolver {
    pub async fn resolve(&self, host: NamedHost) -> Result<Arc<Target>, Refusal> {
        if let Some((target, _)) = self.0.borrow().get(&host).filter(|(_, until)| now() < *until) {
            return Ok(target.clone());
        }
        let found =
            tokio::time::timeout(TIMEOUT, tokio::net::lookup_host((host.name.clone(), host.port)))
                .await;
        let found = found.unwrap_or_else(|elapsed| Err(elapsed.into()));
        self.settle(host, found.map(|addresses| addresses.take(MAX_ADDRESSES).collect()))
    }

    fn settle(
        &self,
        host: NamedHost,
        found: io::Result<Vec<SocketAddr>>,
    ) -> Result<Arc<Target>, Refusal> {
        let mut cache = self.0.borrow_mut();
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
