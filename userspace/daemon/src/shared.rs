//! What the workers' API servers and the control plane share.

use crate::caller::{Caller, ConnectOptions};
use crate::config::Policy;
use crate::descriptors::Descriptors;
use crate::offers::Offers;
use crate::targets::Targets;
use arc_swap::ArcSwap;
use minimalt_api::ApiCommand;
use minimalt_directory::server::Server;
use minimalt_directory::{Host, Place, Question, Resolver};
use minimalt_proto::{ConnectionKey, Identity, Incoming};
use minimalt_runtime::engine::TcpAcceptor;
use minimalt_runtime::engine::relay::Relay;
use std::sync::Arc;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

pub struct Shared {
    pub policy: ArcSwap<Policy>,
    pub resolver: Arc<Resolver>,
    pub directory: Arc<Server>,
    /// For questions that wait for the control plane, so that peers cannot crowd out local requests,
    /// nor slow lookups crowd out registrations.
    pub lookup_permits: Arc<Semaphore>,
    pub registration_permits: Arc<Semaphore>,
    pub target_permits: Arc<Semaphore>,
    pub relay: Arc<Relay>,
    pub tcp: Arc<TcpAcceptor>,
    pub targets: Arc<Targets>,
    pub offers: Offers,
    pub descriptors: Descriptors,
    pub control: mpsc::Sender<ControlRequest>,
}

impl Shared {
    /// Puts a policy in force everywhere but in the workers, which must be told.
    pub fn set_policy(&self, policy: Arc<Policy>) {
        self.policy.store(policy.clone());
        self.directory.configure(policy.names.clone(), policy.directory.clone());
        self.relay
            .review(policy.relay.as_ref().map(|it| &it.settings), |host| policy.relays_for(host));
        self.targets.forget_unused(&policy);
        let local = policy.directory.as_ref().map(|_| self.directory.clone() as _);
        self.resolver.configure(policy.names.clone(), local);
    }
}

/// From a worker to the control plane.
pub enum ControlRequest {
    Command(Caller, ApiCommand),
    /// A CONNECT whose host must be found first.
    Resolve(Caller, Host, ConnectOptions),
    /// A connection whose service's target must be looked up first.
    Target {
        worker: usize,
        incoming: Incoming,
        place: Place,
        permit: OwnedSemaphorePermit,
    },
    /// What a peer asks of this directory, where the store alone cannot answer.
    Question {
        worker: usize,
        connection: ConnectionKey,
        asker: Option<Identity>,
        question: Question,
        permit: OwnedSemaphorePermit,
    },
}
