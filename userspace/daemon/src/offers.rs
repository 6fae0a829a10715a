//! The services that applications offer by LISTEN, and the matching of ACCEPTs with callers.

use crate::caller::{Caller, has_hung_up};
use crate::config::{Allow, Policy};
use foldhash::HashMap;
use minimalt_directory::{SERVICE, WARM};
use minimalt_proto::{ConnectionKey, Identity, Incoming, ResetCode, ServiceName};
use minimalt_rpc::{Code, Refusal};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::sync::Arc;

pub const MAX_BACKLOG: usize = 4096;
pub const MAX_WAITING_ACCEPTS: usize = 1024;
const MAX_OFFERS: usize = 1024;
/// More keys than a LISTEN's line can list.
const MAX_LABELS: usize = 128;
const MAX_LABEL_LEN: usize = 256;

/// A connection that waits for an ACCEPT.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Queued {
    pub worker: usize,
    pub connection: ConnectionKey,
}

#[derive(Serialize, Deserialize)]
struct Offer {
    uid: u32,
    /// As the LISTEN gave them, to be read again at a reload.
    entries: Arc<[String]>,
    allow: Allow,
    /// Of users whose keys the LISTEN gave without their file.
    labels: HashMap<Identity, String>,
    waiting: VecDeque<Caller>,
    backlog: VecDeque<Queued>,
}

/// Its lock is taken once for each connection, never for a packet.
#[derive(Default, Serialize, Deserialize)]
pub struct Offers(Mutex<HashMap<ServiceName, Offer>>);

fn is_built_in(policy: &Policy, service: &ServiceName) -> bool {
    service.as_str() == WARM || (policy.directory.is_some() && service.as_str() == SERVICE)
}

fn not_offered(service: &ServiceName) -> Refusal {
    Code::NotFound.because(format!("nothing offers {service}; keep a LISTEN for it open"))
}

fn not_theirs(service: &ServiceName) -> Refusal {
    Code::Denied.because(format!("another uid offers {service}"))
}

impl Offers {
    pub fn open(
        &self,
        policy: &Policy,
        service: ServiceName,
        uid: u32,
        (entries, allow): (Arc<[String]>, Allow),
    ) -> Result<(), Refusal> {
        let configured = policy.services.get(&service);
        if !policy.may_offer(&service, uid) {
            return Err(Code::Denied
                .because(format!("uid {uid} is not among the uids of [service.{service}]")));
        }
        let mut offers = self.0.lock();
        if offers.contains_key(&service)
            || configured.is_some_and(|service| service.to.is_some())
            || is_built_in(policy, &service)
        {
            return Err(Code::Busy.because(format!("the service name {service} is taken")));
        }
        if offers.len() >= MAX_OFFERS {
            return Err(
                Code::Busy.because(format!("the daemon is at its limit of {MAX_OFFERS} LISTENs"))
            );
        }
        let (labels, waiting, backlog) = Default::default();
        offers.insert(service, Offer { uid, entries, allow, labels, waiting, backlog });
        Ok(())
    }

    /// Returns the connections that must now be refused.
    pub fn withdraw(&self, service: &ServiceName) -> VecDeque<Queued> {
        let Some(offer) = self.0.lock().remove(service) else { return VecDeque::new() };
        offer.waiting.iter().for_each(|caller| caller.refuse(&not_offered(service)));
        offer.backlog
    }

    pub fn allow_entries(&self) -> Vec<(ServiceName, Arc<[String]>)> {
        self.0.lock().iter().map(|(service, offer)| (*service, offer.entries.clone())).collect()
    }

    /// Unless another LISTEN has taken the service meanwhile.
    pub fn replace_allow(&self, service: &ServiceName, entries: &Arc<[String]>, allow: Allow) {
        if let Some(offer) =
            self.0.lock().get_mut(service).filter(|offer| offer.entries == *entries)
        {
            offer.allow = allow;
        }
    }

    /// False if nothing offers the service now.
    pub fn excludes(&self, service: &ServiceName, user: Option<&Identity>) -> bool {
        self.0.lock().get(service).is_some_and(|offer| !offer.allow.admits(user))
    }

    pub fn contains(&self, service: &ServiceName) -> bool {
        self.0.lock().contains_key(service)
    }

    /// Only for a user that the LISTEN lists.
    pub fn set_label(&self, service: &ServiceName, user: Identity, label: &str) {
        let mut offers = self.0.lock();
        let Some(offer) = offers.get_mut(service).filter(|offer| offer.allow.lists(&user)) else {
            return;
        };
        if offer.labels.len() < MAX_LABELS {
            offer.labels.insert(user, label[..label.floor_char_boundary(MAX_LABEL_LEN)].into());
        }
    }

    /// The configuration's label for a service's user, or else that of the LISTEN.
    pub fn label(&self, policy: &Policy, service: &ServiceName, user: &Identity) -> Option<String> {
        let offered = || {
            let offers = self.0.lock();
            let Offer { allow, labels, .. } = offers.get(service)?;
            allow.label(user).map(String::from).or_else(|| labels.get(user).cloned())
        };
        let own = policy.services.get(service).and_then(|service| service.allow.label(user));
        own.map(String::from).or_else(offered).or_else(|| policy.any_label(user).map(String::from))
    }

    /// Takes a predecessor's.
    pub fn restore(&self, saved: Self) {
        *self.0.lock() = saved.0.into_inner();
    }

    pub fn names(&self) -> Vec<ServiceName> {
        self.0.lock().keys().copied().collect()
    }

    /// The uid that offers the service, and an ACCEPT unless the connection has joined the backlog.
    pub fn on_incoming(
        &self,
        policy: &Policy,
        worker: usize,
        incoming: &Incoming,
    ) -> Result<(u32, Option<Caller>), ResetCode> {
        let mut offers = self.0.lock();
        let offer = offers
            .get_mut(&incoming.service)
            .filter(|offer| policy.may_offer(&incoming.service, offer.uid))
            .ok_or(ResetCode::NoSuchService)?;
        if !offer.allow.admits(incoming.user.as_ref()) {
            return Err(ResetCode::NotAllowed);
        }
        let is_demoted = |caller: &mut Caller| !policy.may_accept(offer.uid, caller.uid);
        while let Some(caller) = offer.waiting.pop_front_if(is_demoted) {
            caller.refuse(&not_theirs(&incoming.service));
        }
        let caller = offer.waiting.pop_front();
        if caller.is_none() {
            if offer.backlog.len() >= MAX_BACKLOG {
                return Err(ResetCode::Busy);
            }
            offer.backlog.push_back(Queued { worker, connection: incoming.connection });
        }
        Ok((offer.uid, caller))
    }

    /// A connection for a new ACCEPT. Otherwise the caller has been set to wait, or refused.
    pub fn on_accept(
        &self,
        policy: &Policy,
        service: &ServiceName,
        caller: Caller,
    ) -> Option<(Caller, Queued)> {
        let mut offers = self.0.lock();
        let refusal = match offers.get_mut(service) {
            None => not_offered(service),
            Some(offer) if !policy.may_accept(offer.uid, caller.uid) => not_theirs(service),
            Some(offer) => {
                if let Some(queued) = offer.backlog.pop_front() {
                    return Some((caller, queued));
                }
                if offer.waiting.len() >= MAX_WAITING_ACCEPTS {
                    offer.waiting.retain(|waiting| !has_hung_up(&waiting.socket));
                }
                if offer.waiting.len() < MAX_WAITING_ACCEPTS {
                    offer.waiting.push_back(caller);
                    return None;
                }
                Code::Busy
                    .because(format!("{MAX_WAITING_ACCEPTS} ACCEPTs already wait for {service}"))
            }
        };
        caller.refuse(&refusal);
        None
    }

    /// Takes a connection that has failed out of the backlog.
    pub fn forget(&self, service: &ServiceName, gone: Queued) {
        if let Some(offer) = self.0.lock().get_mut(service) {
            offer.backlog.retain(|queued| *queued != gone);
        }
    }
}
