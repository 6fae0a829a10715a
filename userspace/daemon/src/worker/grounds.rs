//! Why each connection was allowed, so that a reload can end those that no longer are.

use super::{ConnectionOwner, Slot, Worker};
use crate::config::Policy;
use crate::known::Known;
use crate::services::Offers;
use foldhash::HashMap;
use minimalt_proto::{Identity, Incoming, ResetCode, ServiceName};
use std::sync::Arc;

pub(super) enum Grounds {
    Calling {
        uid: u32,
        user: Option<Identity>,
        name: Option<Arc<Known>>,
    },
    /// `uids` offered and accepted it. Without them, the service has a target in the configuration.
    Serving {
        service: ServiceName,
        user: Option<Identity>,
        uids: Option<(u32, u32)>,
    },
}

impl Grounds {
    fn hold(
        &self,
        policy: &Policy,
        offers: &Offers,
        is_trusted: impl FnOnce(&Arc<Known>) -> bool,
    ) -> bool {
        match self {
            Self::Calling { uid, user, name } => {
                user.is_none_or(|user| policy.may_call_as(&user, *uid))
                    && name.as_ref().is_none_or(is_trusted)
            }
            Self::Serving { service, user, uids } => {
                let is_offered = match *uids {
                    Some((offered_by, uid)) => {
                        policy.may_offer(service, offered_by)
                            && policy.may_accept(offered_by, uid)
                            && !offers.excludes(service, user.as_ref())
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

impl Worker {
    /// Returns how many connections it has reset, besides those to revoked hosts.
    pub(super) fn apply_policy(&mut self) -> usize {
        let old = std::mem::replace(&mut self.policy, self.shared.policy.load_full());
        self.enforce(&old, &self.policy.clone())
    }

    /// Resets the connections that `old` allowed and `policy` does not, and counts them.
    pub(super) fn enforce(&mut self, old: &Policy, policy: &Policy) -> usize {
        let (mut verdicts, mut count) = (HashMap::default(), 0);
        self.endpoint.close_tunnels_to(|host| policy.is_revoked(host));
        let trust = &policy.naming.trust;
        let keeps_all = trust.has_all_authorities_of(&old.naming.trust);
        let mut is_trusted = |known: &Arc<Known>| {
            keeps_all
                || *verdicts.entry(Arc::as_ptr(known)).or_insert_with(|| known.is_trusted_by(trust))
        };
        for (connection, holder) in &self.holders {
            let (holds, code) = match *holder {
                ConnectionOwner::Slot(slot) => match &self.slots[slot] {
                    Slot::Session(session) => (
                        session.grounds.hold(policy, &self.shared.offers, &mut is_trusted),
                        ResetCode::Aborted,
                    ),
                    Slot::Greeting(_) | Slot::Listener(_) => continue,
                },
                ConnectionOwner::Backlog(Incoming { service, user, .. }, uid) => {
                    let grounds = Grounds::Serving { service, user, uids: Some((uid, uid)) };
                    (
                        grounds.hold(policy, &self.shared.offers, &mut is_trusted),
                        ResetCode::NotAllowed,
                    )
                }
                ConnectionOwner::Call => continue,
            };
            if !holds {
                self.endpoint.reset(connection, code);
                count += 1;
            }
        }
        count
    }
}
