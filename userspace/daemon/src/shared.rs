//! What the workers' API servers and the control plane share.

use crate::caller::{Caller, ConnectOptions};
use crate::config::Policy;
use crate::descriptors::Descriptors;
use crate::offers::Offers;
use crate::router::Router;
use crate::targets::Targets;
use arc_swap::ArcSwap;
use minimalt_api::ApiCommand;
use minimalt_directory::server::Server;
use minimalt_directory::{Host, Name, Place, Question, Resolver, Revocations};
use minimalt_proto::{ConnectionKey, Identity, Incoming};
use minimalt_rpc::{Code, Refusal};
use minimalt_runtime::engine::relay::Relay;
use minimalt_runtime::engine::{Maintenance, Node, TcpAcceptor};
use std::net::IpAddr;
use std::sync::Arc;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

const MAX_WAITING_REQUESTS: usize = 8192;
const MAX_OPEN_QUESTIONS: usize = 1024;
const MAX_WAITING_FOR_TARGETS: usize = 4096;

pub struct Shared {
    pub policy: ArcSwap<Policy>,
    pub resolver: Arc<Resolver>,
    pub revocations: Arc<Revocations>,
    pub directory: Arc<Server>,
    /// For questions that wait for the control plane, so that peers cannot crowd out local requests,
    /// nor slow lookups crowd out registrations.
    pub lookup_permits: Arc<Semaphore>,
    pub registration_permits: Arc<Semaphore>,
    pub target_permits: Arc<Semaphore>,
    pub relay: Arc<Relay>,
    pub router: Option<Arc<Router>>,
    pub tcp: Arc<TcpAcceptor>,
    pub targets: Arc<Targets>,
    pub offers: Offers,
    pub descriptors: Descriptors,
    pub control: mpsc::Sender<ControlRequest>,
}

impl Shared {
    /// Also returns the control plane's end of [`Self::control`]. The policy is not yet in force.
    pub fn new<C: Send + 'static>(
        node: &Node<C>,
        maintenance: &Maintenance<C>,
        policy: Policy,
        router: Option<Arc<Router>>,
    ) -> (Arc<Self>, mpsc::Receiver<ControlRequest>) {
        let ((control, inbox), tcp) = (mpsc::channel(MAX_WAITING_REQUESTS), TcpAcceptor::new());
        let shared = Self {
            policy: ArcSwap::from_pointee(policy),
            resolver: maintenance.resolver.clone(),
            revocations: maintenance.revocations.clone(),
            directory: Server::new(minimalt_io::now),
            lookup_permits: Semaphore::new(MAX_OPEN_QUESTIONS).into(),
            registration_permits: Semaphore::new(MAX_OPEN_QUESTIONS).into(),
            target_permits: Semaphore::new(MAX_WAITING_FOR_TARGETS).into(),
            relay: Relay::new(node.address().ip(), tcp.clone(), node.whereabouts.clone()),
            router,
            tcp,
            targets: Arc::default(),
            offers: Offers::default(),
            descriptors: Descriptors::new(node.mailboxes.len()),
            control,
        };
        (Arc::new(shared), inbox)
    }

    /// Puts a policy and the CAs' revocations in force everywhere but in the workers, which must be told.
    pub fn set_policy(&self, mut policy: Policy) {
        policy.names = Arc::new(self.revocations.applied_to(&policy.names));
        let policy = Arc::new(policy);
        self.policy.store(policy.clone());
        self.directory.configure(policy.names.clone(), policy.directory.clone());
        self.relay
            .review(policy.relay.as_ref().map(|it| &it.settings), |host| policy.relays_for(host));
        self.router.iter().for_each(|router| router.review(|host| policy.routes_for(host)));
        self.targets.forget_unused(&policy);
        let local = policy.directory.as_ref().map(|_| self.directory.clone() as _);
        self.resolver.configure(policy.names.clone(), local);
    }

    /// As [`Self::set_policy`], with the same policy.
    pub fn apply_revocations(&self) {
        self.set_policy(Policy::clone(&self.policy.load()));
    }

    /// Whether a host has an alias or a record. False only when that is certain, since it lets a
    /// proxy send in the clear.
    pub async fn is_known(&self, text: &str) -> Result<bool, Refusal> {
        let policy = self.policy.load_full();
        // A resolver would take other spellings, such as 10.5, for addresses that may have an alias.
        let is_plain =
            text.parse::<Name>().is_ok() || text.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        match policy.host(text) {
            Err(refusal) if refusal.code == Code::NotFound && is_plain => Ok(false),
            Ok((host @ Host::Certified(_), _)) if !policy.is_alias(text) => {
                drop(policy);
                match self.resolver.find(&host).await {
                    Err(miss) if !miss.certain => Err(miss.refusal),
                    found => Ok(found.is_ok()),
                }
            }
            other => other.map(|_| true),
        }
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
