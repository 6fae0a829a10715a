//! What is known of where a host is.

use crate::{CLOCK_SKEW, Certificate, Date, ServiceRecord, Trust, wall_clock};
use minimalt_proto::wire::record::Record;
use minimalt_proto::{Target, Time};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::time::Duration;

/// How long a record serves while no directory confirms it. Its key still proves who answers.
const MAX_STALE: Duration = Duration::from_secs(86_400);

#[derive(Clone, Serialize, Deserialize)]
pub enum Route {
    Bare(Arc<Target>),
    /// Its record spares the probe.
    Certified(Arc<Verified>),
}

impl Route {
    pub fn target(&self) -> &Arc<Target> {
        match self {
            Self::Bare(target) => target,
            Self::Certified(record) => &record.target,
        }
    }

    pub fn record(&self) -> Option<&Arc<Verified>> {
        if let Self::Certified(record) = self { Some(record) } else { None }
    }
}

/// A service record that this host has verified.
#[derive(Serialize, Deserialize)]
pub struct Verified {
    pub certificate: Certificate,
    pub expires: Date,
    pub target: Arc<Target>,
    pub ephemeral: Record,
    /// After this a connection starts with a probe.
    pub usable_until: Time,
    /// The directory that gave it.
    pub source: String,
    /// Other hosts have the same name.
    pub(crate) is_shared: bool,
    pub(crate) lifetime: Duration,
    confirmed_at: Time,
    verified_on: Date,
}

impl Verified {
    pub(crate) fn new(record: ServiceRecord, source: String, is_shared: bool, now: Time) -> Self {
        Self {
            lifetime: record.lifetime(),
            usable_until: now + record.remaining(wall_clock()),
            target: Arc::new(Target {
                identity: record.certificate.identity,
                addresses: record.addresses,
                tcp_ports: record.tcp_ports,
            }),
            certificate: record.certificate,
            expires: record.expires,
            ephemeral: record.ephemeral,
            source,
            is_shared,
            confirmed_at: now,
            verified_on: Date::now(),
        }
    }

    /// A certificate that has only expired since is no reason to end a connection.
    pub fn is_trusted_by(&self, trust: &Trust) -> bool {
        trust.check(&self.certificate, self.verified_on).is_ok()
    }

    pub(crate) fn is_valid(&self, now: Time, today: Date) -> bool {
        now < self.confirmed_at + MAX_STALE && today.0 <= self.expires.0.saturating_add(CLOCK_SKEW)
    }
}
