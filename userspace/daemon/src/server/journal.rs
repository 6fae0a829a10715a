//! A log line and a count for each admission, refusal and backend failure.

use crate::config::Policy;
use crate::offers::Offers;
use foldhash::HashMap;
use minimalt_api::status::ServiceCounts;
use minimalt_proto::{Failure, Identity, RateLimiter, Rejection, ResetCode, ServiceName, Time};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::SocketAddr;
use tracing::field::display;

/// For each kind of line, so that a flood of one hides no other.
const LOG_RATE: RateLimiter = RateLimiter::per_second(20, 200);
/// Above this, the counts of services that are no longer offered are dropped.
const MAX_COUNTED: usize = 4096;
/// Peers choose the names that they call, so unknown ones are counted together.
const UNKNOWN: &str = "(unknown)";

/// Who called what.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub service: ServiceName,
    pub user: Option<Identity>,
    pub peer: SocketAddr,
}

pub(super) enum Outcome {
    Admitted,
    Refused(ResetCode),
    Rejected(Rejection),
    BackendFailed(String),
}

impl Outcome {
    pub fn target_failed(policy: &Policy, service: &ServiceName, cause: impl Display) -> Self {
        match policy.services.get(service).and_then(|service| service.to.as_ref()) {
            Some(target) => Self::BackendFailed(format!("{target}: {cause}")),
            None => Self::BackendFailed(cause.to_string()),
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Journal {
    counts: HashMap<ServiceName, ServiceCounts>,
    unknown: ServiceCounts,
    #[serde(skip)]
    repaid_at: [Time; 3],
    /// Of each kind, since that was last said.
    #[serde(skip)]
    left_out: [u64; 3],
}

impl Journal {
    pub fn record(
        &mut self,
        (policy, offers): (&Policy, &Offers),
        now: Time,
        call: Call,
        outcome: Outcome,
    ) {
        let Call { service, user, peer } = call;
        let is_known = matches!(outcome, Outcome::Admitted)
            || policy.services.contains_key(&service)
            || offers.contains(&service);
        let counts =
            if is_known { self.counts.entry(service).or_default() } else { &mut self.unknown };
        let (kind, count) = match outcome {
            Outcome::Admitted => (0, &mut counts.admitted),
            Outcome::Refused(_) | Outcome::Rejected(_) => (1, &mut counts.refused),
            Outcome::BackendFailed(_) => (2, &mut counts.backend_failures),
        };
        *count += 1;
        if !LOG_RATE.take(&mut self.repaid_at[kind], now) {
            return self.left_out[kind] += 1;
        }
        let (label, user) =
            (user.and_then(|user| offers.label(policy, &service, &user)), user.map(display));
        match outcome {
            Outcome::Admitted => tracing::info!(%service, %peer, user, label, "admitted"),
            Outcome::Refused(code) => {
                tracing::info!(%service, %peer, user, label, "refused: {}", Failure::Refused(code))
            }
            Outcome::Rejected(why) => {
                let claimed = why.claimed_user().map(display);
                tracing::info!(%service, %peer, claimed, "refused: {why}")
            }
            Outcome::BackendFailed(why) => {
                tracing::warn!(%service, %peer, user, label, "the backend failed: {why}")
            }
        }
    }

    /// For a connection that has ended.
    pub fn add_bytes(&mut self, service: ServiceName, sent: u64, received: u64) {
        let counts = self.counts.entry(service).or_default();
        counts.bytes_sent += sent;
        counts.bytes_received += received;
    }

    pub fn counts(&self) -> BTreeMap<String, ServiceCounts> {
        let named =
            self.counts.iter().map(|(service, counts)| (service.to_string(), counts.clone()));
        named.chain([(UNKNOWN.into(), self.unknown.clone())]).collect()
    }

    pub fn maintain(&mut self, policy: &Policy, offers: &Offers) {
        if let left_out @ [admissions, refusals, backend_failures] =
            std::mem::take(&mut self.left_out)
            && left_out != [0; 3]
        {
            tracing::warn!(admissions, refusals, backend_failures, "left lines out of the log");
        }
        if self.counts.len() > MAX_COUNTED {
            self.counts.retain(|service, _| {
                policy.services.contains_key(service) || offers.contains(service)
            });
        }
    }
}
