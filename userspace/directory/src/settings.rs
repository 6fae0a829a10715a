//! What finding and registering names needs from its host.

use crate::{Answer, Certificate, HostAddress, Place, Question, Route, Trust};
use futures_util::future::BoxFuture;
use minimalt_proto::{HostKeys, Identity, Target, Time};
use minimalt_rpc::Refusal;
use minimalt_sodium::SigningKey;
use std::sync::Arc;
use std::time::Duration;

#[derive(Clone)]
pub struct Settings {
    /// This host's own, which it registers.
    pub certificate: Option<Certificate>,
    /// Where callers are to look for this host, in place of its own addresses.
    pub advertise: Vec<Place>,
    pub relays: Vec<HostAddress>,
    pub trust: Trust,
    pub directories: Vec<HostAddress>,
    pub register_interval: Duration,
}

impl Settings {
    /// A host that only serves needs no `trust`, and obeys the CA that certified it.
    pub fn obeys(&self, authority: &Identity) -> bool {
        self.trust.has_authority(authority)
            || self.certificate.as_ref().is_some_and(|own| own.is_issued_by(authority))
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            certificate: None,
            advertise: Vec::new(),
            relays: Vec::new(),
            trust: Trust::default(),
            directories: Vec::new(),
            register_interval: Duration::from_secs(20),
        }
    }
}

/// The protocol, and its clock.
pub trait Transport: Send + Sync {
    fn now(&self) -> Time;

    /// `None` on a host that only connects.
    fn host_keys(&self) -> Option<Arc<HostKeys>>;

    /// Where others may reach this host, if it has a key.
    fn own_target(&self) -> Option<Target>;

    /// Ends with true once the host has answered a probe.
    fn is_alive(&self, target: &Arc<Target>) -> BoxFuture<'static, bool>;

    /// A host that has gone silent may be here.
    fn redirect(&self, target: &Arc<Target>);

    /// Another host has taken the place of this silent one.
    fn give_up_on(&self, target: &Arc<Target>);

    /// With no question it calls [`crate::WARM`], which only keeps the tunnel open.
    fn call(
        &self,
        route: Route,
        user: Option<Arc<SigningKey>>,
        question: Option<Question>,
    ) -> BoxFuture<'static, Result<Answer, Refusal>>;
}

/// A directory in this process.
pub trait LocalDirectory: Send + Sync {
    fn answer(
        self: Arc<Self>,
        asker: Option<Identity>,
        question: Question,
    ) -> BoxFuture<'static, Answer>;
}
