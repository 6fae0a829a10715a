//! Why a connection was allowed, so that a reload can end those that no longer are.

use crate::config::Policy;
use crate::offers::Offers;
use foldhash::HashMap;
use minimalt_directory::Verified;
use minimalt_io::handover::Shared;
use minimalt_proto::{Identity, ServiceName};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

#[derive(Serialize, Deserialize)]
pub enum Authorization {
    Calling {
        uid: u32,
        server: Identity,
        service: ServiceName,
        user: Option<Identity>,
        record: Option<Shared<Verified>>,
    },
    /// `uids` offered and accepted it. Without them, the service has a target in the configuration.
    Serving { service: ServiceName, user: Option<Identity>, uids: Option<(u32, u32)> },
}

/// Checks what one policy has allowed against the next.
pub struct Review<'a> {
    policy: &'a Policy,
    offers: &'a Offers,
    /// Each record's chain is checked once, and none is if no CA has been removed.
    verdicts: Option<HashMap<*const Verified, bool>>,
}

impl<'a> Review<'a> {
    pub fn new(policy: &'a Policy, offers: &'a Offers, keeps_authorities: bool) -> Self {
        Self { policy, offers, verdicts: (!keeps_authorities).then(HashMap::default) }
    }

    pub fn allows(&mut self, authorization: &Authorization) -> bool {
        let policy = self.policy;
        match authorization {
            Authorization::Calling { uid, user, record, .. } => {
                let is_trusted =
                    record.as_ref().zip(self.verdicts.as_mut()).is_none_or(|(record, verdicts)| {
                        *verdicts
                            .entry(Arc::as_ptr(&record.0))
                            .or_insert_with(|| record.is_trusted_by(&policy.names.trust))
                    });
                is_trusted && user.is_none_or(|user| policy.may_call_as(&user, *uid))
            }
            Authorization::Serving { service, user, uids } => {
                let is_offered = match *uids {
                    Some((offered_by, uid)) => {
                        policy.may_offer(service, offered_by)
                            && policy.may_accept(offered_by, uid)
                            && !self.offers.excludes(service, user.as_ref())
                    }
                    None => {
                        policy.services.get(service).is_some_and(|service| service.to.is_some())
                    }
                };
                is_offered && policy.admits(service, user.as_ref()).is_ok()
            }
        }
    }
}
