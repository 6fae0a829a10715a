//! What the daemon does unasked: registers its name, and keeps tunnels and records warm.

use super::Control;
use super::names::Source;
use crate::address::Host;
use crate::services::WARM;
use foldhash::HashMap;
use minimalt_directory::authority::DAY;
use minimalt_directory::{Answer, Certificate, Date, Question, ServiceRecord};
use minimalt_io::now;
use minimalt_proto::Time;
use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use std::cell::{Cell, RefCell};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use tokio::task::spawn_local;

const WARN_BEFORE_EXPIRY: u64 = 14 * DAY;
const WARN_EVERY: Duration = Duration::from_secs(6 * 3600);
const RETRY_AFTER: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Contact {
    due: Time,
    busy: bool,
    /// `Some(None)` once the last attempt has worked.
    problem: Option<Option<String>>,
}

pub(super) struct Upkeep {
    warm_every: Duration,
    warm_at: Cell<Time>,
    warn_at: Cell<Time>,
    /// With each directory, by its address.
    contacts: RefCell<HashMap<String, Contact>>,
}

pub(crate) fn expires_soon(certificate: &Certificate) -> bool {
    certificate.not_after.0 < Date::now().0 + WARN_BEFORE_EXPIRY
}

/// The addresses that others may reach a wildcard listener at, IPv4 first.
fn own_addresses(listen: SocketAddr) -> Vec<SocketAddr> {
    if !listen.ip().is_unspecified() {
        return vec![listen];
    }
    let entries = getifaddrs()
        .into_iter()
        .flatten()
        .filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP));
    let mut ips: Vec<IpAddr> = entries
        .filter_map(|entry| {
            let address = entry.address?;
            let v6 = address
                .as_sockaddr_in6()
                .map(|v6| v6.ip())
                .filter(|ip| listen.is_ipv6() && !ip.is_unicast_link_local());
            address.as_sockaddr_in().map(|v4| v4.ip().into()).or(v6.map(Into::into))
        })
        .collect();
    if !ips.iter().all(IpAddr::is_loopback) {
        ips.retain(|ip| !ip.is_loopback());
    }
    ips.sort();
    ips.into_iter().map(|ip| SocketAddr::new(ip, listen.port())).collect()
}

impl Upkeep {
    pub fn new(protocol: &minimalt_proto::Config) -> Self {
        let warm_every = protocol.keepalive_interval.min(protocol.idle_timeout / 3);
        Self {
            warm_every,
            warm_at: Cell::default(),
            warn_at: Cell::default(),
            contacts: RefCell::default(),
        }
    }

    pub fn register_soon(&self) {
        self.contacts.borrow_mut().values_mut().for_each(|contact| contact.due = Time::ZERO);
    }

    pub fn start_over(&self) {
        self.register_soon();
        self.warm_at.take();
        self.warn_at.take();
    }

    /// Each directory's address, and what is wrong with it.
    pub fn directories(&self) -> Vec<(String, Option<String>)> {
        let problem =
            |contact: &Contact| contact.problem.clone().unwrap_or(Some("not reached yet".into()));
        let mut all: Vec<_> = self
            .contacts
            .borrow()
            .iter()
            .map(|(address, contact)| (address.clone(), problem(contact)))
            .collect();
        all.sort();
        all
    }
}

impl Control {
    pub(super) fn keep_up(self: &Rc<Self>) {
        let (upkeep, policy) = (&self.upkeep, self.shared.policy.load());
        self.refresh_names();
        self.sweep_directory(false);
        let sources = self.sources();
        let mut contacts = upkeep.contacts.borrow_mut();
        contacts.retain(|address, _| sources.iter().any(|source| source.to_string() == *address));
        for source in sources {
            let contact = contacts.entry(source.to_string()).or_default();
            if !contact.busy && now() >= contact.due {
                (contact.busy, contact.due) =
                    (true, now() + policy.naming.register_interval.min(upkeep.warm_every));
                spawn_local(self.clone().contact(source));
            }
        }
        if now() >= upkeep.warm_at.get() {
            upkeep.warm_at.set(now() + upkeep.warm_every);
            for (host, user) in policy.warm_hosts() {
                let control = self.clone();
                spawn_local(async move {
                    control.call(control.find(host).await?, WARM, user, None).await
                });
            }
        }
        if let Some(own) = policy.naming.certificate.as_ref().filter(|own| expires_soon(own))
            && now() >= upkeep.warn_at.get()
        {
            upkeep.warn_at.set(now() + WARN_EVERY);
            tracing::warn!(
                "the certificate for {} expires at {}; renew it, and reload",
                own.name,
                own.not_after
            );
        }
    }

    async fn contact(self: Rc<Self>, source: Source) {
        let (address, problem) = (source.to_string(), self.register_or_greet(source).await.err());
        let mut contacts = self.upkeep.contacts.borrow_mut();
        let Some(contact) = contacts.get_mut(&address) else { return };
        if contact.problem.as_ref() != Some(&problem) {
            match &problem {
                None => tracing::info!("the directory {address} answers"),
                Some(why) => tracing::warn!("the directory {address}: {why}"),
            }
        }
        if problem.is_some() {
            contact.due = contact.due.min(now() + RETRY_AFTER);
        }
        (contact.busy, contact.problem) = (false, Some(problem));
    }

    /// Either keeps the lookup tunnel (the paper's T2) open.
    async fn register_or_greet(self: &Rc<Self>, source: Source) -> Result<(), String> {
        let Some((record, key)) = self.own_record() else {
            let Source::Remote(host) = source else { return Ok(()) };
            let route =
                self.find(Host::Keyed(host)).await.map_err(|refusal| refusal.explanation)?;
            return self
                .call(route, WARM, None, None)
                .await
                .map(drop)
                .map_err(|refusal| refusal.explanation);
        };
        match self.ask(&source, Some(key), Question::GiveCert(record)).await {
            Ok(Answer::Ok) => Ok(()),
            Ok(Answer::Failed(why)) => Err(format!("it refuses this host's record: {why}")),
            Ok(_) => Err("it does not take registrations".into()),
            Err(refusal) => Err(refusal.explanation),
        }
    }

    /// It holds the ephemeral keys only for a moment, so that they are erased on time.
    fn own_record(&self) -> Option<(Arc<[u8]>, Arc<minimalt_sodium::SigningKey>)> {
        let (naming, keys) = (&self.shared.policy.load().naming, self.shared.host_keys.load());
        let (certificate, keys) = (naming.certificate.as_ref()?, keys.as_ref()?);
        let addresses = match &naming.advertise[..] {
            [] => own_addresses(self.address),
            listed => listed.to_vec(),
        };
        let record =
            ServiceRecord::sign(certificate, keys.signed_record(), &addresses, keys.long_term());
        Some((record.into(), Arc::new(keys.long_term().clone())))
    }
}
