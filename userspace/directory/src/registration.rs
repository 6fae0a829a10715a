//! Keeps this host's record at each of its directories, and the tunnels to them open.

use crate::resolver::Source;
use crate::{Answer, Host, Question, Resolver, ServiceRecord};
use minimalt_proto::Time;
use minimalt_sodium::SigningKey;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

const WARN_EVERY: Duration = Duration::from_secs(6 * 3600);
const RETRY_AFTER: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Contact {
    due: Time,
    busy: bool,
    last_result: Option<Result<(), String>>,
}

#[derive(Default)]
struct State {
    /// By each directory's address.
    contacts: BTreeMap<String, Contact>,
    warn_at: Time,
}

pub struct Registration {
    resolver: Arc<Resolver>,
    /// How often a tunnel must be used to stay open.
    pub warm_every: Duration,
    state: Mutex<State>,
}

impl Registration {
    pub fn new(resolver: Arc<Resolver>, protocol: &minimalt_proto::Config) -> Arc<Self> {
        let warm_every = protocol.keepalive_interval.min(protocol.idle_timeout / 3);
        Arc::new(Self { resolver, warm_every, state: Mutex::default() })
    }

    /// Call when this host's keys, addresses or settings have changed.
    pub fn renew_soon(&self) {
        self.state.lock().contacts.values_mut().for_each(|contact| contact.due = Time::ZERO);
    }

    pub fn warn_again(&self) {
        self.state.lock().warn_at = Time::ZERO;
    }

    /// Each directory's address, and what is wrong with it.
    pub fn directories(&self) -> Vec<(String, Option<String>)> {
        let problem = |contact: &Contact| {
            contact.last_result.clone().unwrap_or(Err("not reached yet".into())).err()
        };
        self.state
            .lock()
            .contacts
            .iter()
            .map(|(address, contact)| (address.clone(), problem(contact)))
            .collect()
    }

    /// Contacts the directories that are due. Call it a few times a second.
    pub fn tick(self: &Arc<Self>) {
        let (settings, sources) = (self.resolver.settings.load(), self.resolver.sources.load());
        let (now, mut state) = (self.resolver.transport.now(), self.state.lock());
        state
            .contacts
            .retain(|address, _| sources.iter().any(|source| source.to_string() == *address));
        for source in sources.iter() {
            let contact = state.contacts.entry(source.to_string()).or_default();
            if !contact.busy && now >= contact.due {
                (contact.busy, contact.due) =
                    (true, now + settings.register_interval.min(self.warm_every));
                tokio::spawn(self.clone().contact(source.clone()));
            }
        }
        if let Some(own) = settings.certificate.as_ref().filter(|own| own.expires_soon())
            && now >= state.warn_at
        {
            state.warn_at = now + WARN_EVERY;
            let (name, date) = (&own.name, own.not_after);
            tracing::warn!("the certificate for {name} expires at {date}; renew it, and reload");
        }
    }

    async fn contact(self: Arc<Self>, source: Source) {
        let (address, result) = (source.to_string(), self.register_or_warm(source).await);
        let mut state = self.state.lock();
        let Some(contact) = state.contacts.get_mut(&address) else { return };
        match &result {
            _ if contact.last_result.as_ref() == Some(&result) => {}
            Ok(()) => tracing::info!("the directory {address} answers"),
            Err(why) => tracing::warn!("the directory {address}: {why}"),
        }
        if result.is_err() {
            contact.due = contact.due.min(self.resolver.transport.now() + RETRY_AFTER);
        }
        (contact.busy, contact.last_result) = (false, Some(result));
    }

    /// Either keeps the lookup tunnel (the paper's T2) open.
    async fn register_or_warm(&self, source: Source) -> Result<(), String> {
        let has_no_address =
            || self.resolver.transport.own_target().is_some_and(|own| own.addresses.is_empty());
        if self.resolver.settings.load().certificate.is_some() && has_no_address() {
            return Err("this host has no address to register yet".into());
        }
        let Some((record, key)) = self.own_record() else {
            let Source::Remote(host) = source else { return Ok(()) };
            return self
                .resolver
                .warm(&Host::Keyed(host), None)
                .await
                .map_err(|refusal| refusal.explanation);
        };
        match self.resolver.ask(&source, Some(key), Question::GiveCert(record)).await {
            Ok(Answer::Ok) => Ok(()),
            Ok(Answer::Failed(why)) => Err(format!("it refuses this host's record: {why}")),
            Ok(_) => Err("it does not take registrations".into()),
            Err(refusal) => Err(refusal.explanation),
        }
    }

    /// It holds the ephemeral keys only for a moment, so that they are erased on time.
    fn own_record(&self) -> Option<(Arc<[u8]>, Arc<SigningKey>)> {
        let (settings, transport) = (self.resolver.settings.load(), &self.resolver.transport);
        let (certificate, keys) = (settings.certificate.as_ref()?, transport.host_keys()?);
        let target = transport.own_target()?;
        let record =
            ServiceRecord::sign(certificate, keys.signed_record(), &target, keys.long_term());
        Some((record.into(), Arc::new(keys.long_term().clone())))
    }
}
