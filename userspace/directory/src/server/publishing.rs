//! Keeps each registered name's TXT record in the DNS up to date.

use super::Server;
use super::store::MAX_NAMES;
use crate::Name;
use foldhash::HashMap;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

const MAX_PUBLISHERS: usize = 8;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// The record to withdraw, if the name is no longer registered.
type Withdrawn = Option<Arc<[u8]>>;

/// The names whose TXT record is out of date.
#[derive(Default)]
pub(super) struct Queue {
    order: VecDeque<Name>,
    names: HashMap<Name, Withdrawn>,
    publishers: usize,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.names.len()
    }

    pub fn names(&self) -> Vec<Name> {
        self.order.iter().cloned().collect()
    }

    fn push(&mut self, name: Name, withdrawn: Withdrawn) {
        if self.len() < MAX_NAMES && self.names.insert(name.clone(), withdrawn).is_none() {
            self.order.push_back(name);
        }
    }

    /// A publisher that gets `None` must stop.
    fn pop(&mut self) -> Option<(Name, Withdrawn)> {
        let next = self.order.pop_front().and_then(|name| self.names.remove_entry(&name));
        self.publishers -= usize::from(next.is_none());
        next
    }
}

impl Server {
    pub(super) fn publish(self: &Arc<Self>, name: Name, withdrawn: Withdrawn) {
        if self.roles.load().as_ref().is_some_and(|roles| roles.publisher_of(&name).is_some()) {
            let mut queue = self.unpublished.lock();
            queue.push(name, withdrawn);
            if queue.publishers < MAX_PUBLISHERS {
                queue.publishers += 1;
                tokio::spawn(self.clone().run_publisher());
            }
        }
    }

    async fn run_publisher(self: Arc<Self>) {
        let next = || self.unpublished.lock().pop();
        while let Some((name, withdrawn)) = next() {
            let roles = self.roles.load_full().unwrap_or_default();
            let Some(publisher) = roles.publisher_of(&name) else { continue };
            let current = || {
                let records = self.records.read();
                let (record, held) = records.registered.get(&name, (self.now)())?;
                Some((record.clone(), held.ttl))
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
                    if self.may_log() {
                        let server = publisher.server;
                        tracing::warn!(
                            "cannot publish {name} at the DNS server {server}: {error:#}"
                        );
                    }
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
            }
            self.unpublished.lock().push(name, withdrawn.or(sent.map(|(record, _)| record)));
        }
    }
}
