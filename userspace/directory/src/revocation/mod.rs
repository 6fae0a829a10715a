//! Keeps the newest revocation list of each CA that this host obeys.

mod held;
pub(crate) mod transfer;

use crate::resolver::Source;
use crate::{Resolver, RevocationList, Settings};
use held::Held;
use minimalt_proto::{Identity, Time};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;

/// A list reaches a host through two directories within 30 s.
const ASK_EVERY: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_secs(2);
const MAX_AUTHORITIES: usize = 64;

type Lists = BTreeMap<Identity, Held>;

#[derive(Default)]
struct Contact {
    due: Time,
    is_busy: bool,
    problem: Option<String>,
}

pub struct Revocations {
    resolver: Arc<Resolver>,
    lists: watch::Sender<Lists>,
    /// By each directory's address.
    contacts: Mutex<BTreeMap<String, Contact>>,
    checked_at: watch::Sender<Option<Time>>,
}

impl Revocations {
    pub fn new(resolver: Arc<Resolver>) -> Arc<Self> {
        let (lists, contacts, checked_at) = Default::default();
        Arc::new(Self { resolver, lists, contacts, checked_at })
    }

    pub fn subscribe(&self) -> watch::Receiver<Lists> {
        self.lists.subscribe()
    }

    /// Each CA's newest.
    pub fn lists(&self) -> Vec<Arc<RevocationList>> {
        self.lists.borrow().values().map(|held| held.newest.clone()).collect()
    }

    pub fn earlier_lists(&self) -> Vec<Arc<RevocationList>> {
        self.lists.borrow().values().flat_map(|held| held.earlier.clone()).collect()
    }

    /// No list takes a revocation back. An error says why this one is not its CA's newest here.
    pub fn offer(&self, settings: &Settings, list: Arc<RevocationList>) -> Result<(), String> {
        let (authority, number) = (list.authority(), list.number());
        if !settings.obeys(&authority) {
            return Err(format!("its CA, {authority}, is not in `trust`"));
        }
        let mut outcome = Ok(());
        self.lists.send_if_modified(|lists| {
            let is_full = lists.len() >= MAX_AUTHORITIES;
            match lists.get_mut(&authority) {
                Some(held) => {
                    if held.newest.number() >= number && held.newest != list {
                        outcome = Err(format!(
                            "it is number {number}, and this host has had another list, number {}; \
                             copy that from `state` to the CA's folder, and revoke again",
                            held.newest.number()
                        ));
                    }
                    held.add(list)
                }
                None if is_full => {
                    outcome = Err(format!("this host has the lists of {MAX_AUTHORITIES} CAs"));
                    false
                }
                None => {
                    lists.insert(authority, Held { newest: list, earlier: Vec::new() }).is_none()
                }
            }
        });
        outcome
    }

    /// The same settings, with those of the lists in force that they obey.
    pub fn applied_to(&self, settings: &Settings) -> Settings {
        let [lists, earlier_lists] = [self.lists(), self.earlier_lists()]
            .map(|all| all.into_iter().filter(|list| settings.obeys(&list.authority())).collect());
        let mut settings = settings.clone();
        (settings.trust.lists, settings.trust.earlier_lists) = (lists, earlier_lists);
        settings
    }

    /// When a directory last showed that this host has its lists.
    pub fn checked_at(&self) -> Option<Time> {
        *self.checked_at.borrow()
    }

    pub async fn until_checked(&self) {
        let _ = self.checked_at.subscribe().wait_for(Option::is_some).await;
    }

    /// Names a revoked key that a newer list lacks.
    pub fn lost_key(&self) -> Option<String> {
        self.lists.borrow().values().find_map(Held::lost_key)
    }

    /// Why no directory gives its lists, if none does.
    pub fn problem(&self) -> Option<String> {
        let contacts = self.contacts.lock();
        let each = contacts.iter().map(|(address, contact)| {
            Some(format!("the directory {address}: {}", contact.problem.as_ref()?))
        });
        each.collect::<Option<Vec<_>>>()?.pop()
    }

    /// Asks the directories that are due. Call it a few times a second.
    pub fn tick(self: &Arc<Self>) {
        let (sources, now) = (self.resolver.sources.load(), self.resolver.transport.now());
        let remote = || sources.iter().filter(|source| matches!(source, Source::Remote(_)));
        let mut contacts = self.contacts.lock();
        contacts.retain(|address, _| remote().any(|source| source.to_string() == *address));
        for source in remote() {
            let contact = contacts.entry(source.to_string()).or_default();
            if !contact.is_busy && now >= contact.due {
                (contact.is_busy, contact.due) = (true, now + ASK_EVERY);
                tokio::spawn(self.clone().contact(source.clone()));
            }
        }
    }

    async fn contact(self: Arc<Self>, source: Source) {
        let (problem, now) = (self.catch_up(&source).await.err(), self.resolver.transport.now());
        if problem.is_none() {
            self.checked_at.send_replace(Some(now));
        }
        if let Some(contact) = self.contacts.lock().get_mut(&source.to_string()) {
            if problem.is_some() {
                contact.due = contact.due.min(now + RETRY_AFTER);
            }
            (contact.is_busy, contact.problem) = (false, problem);
        }
    }

    async fn catch_up(&self, source: &Source) -> Result<(), String> {
        let index = transfer::fetch_index(&self.resolver, source).await?;
        for (authority, number) in index.into_iter().take(MAX_AUTHORITIES) {
            let held = self.lists.borrow().get(&authority).map(|held| held.newest.number());
            if held < Some(number) && self.resolver.settings().obeys(&authority) {
                let list = transfer::fetch(&self.resolver, source, authority).await?;
                self.offer(&self.resolver.settings(), Arc::new(list))?;
            }
        }
        Ok(())
    }
}
