//! What finding and registering names needs from its host.

use crate::{Answer, Certificate, HostAddress, Question, Route, Trust};
use futures_util::future::BoxFuture;
use minimalt_proto::{HostKeys, Identity, Time};
use minimalt_rpc::Refusal;
use minimalt_sodium::SigningKey;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub struct Settings {
    /// This host's own, which it registers.
    pub certificate: Option<Certificate>,
    /// The addresses to register. With none, the transport's.
    pub advertise: Vec<SocketAddr>,
    pub trust: Trust,
    pub directories: Vec<HostAddress>,
    pub register_interval: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            certificate: None,
            advertise: Vec::new(),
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

    /// Where others may reach this host.
    fn addresses(&self) -> Vec<SocketAddr>;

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
