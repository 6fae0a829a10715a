//! What a host's workers share, and how other threads reach them.

use super::bridge::Bridge;
use super::mailbox::{Inbox, Mailbox};
use super::site::Site;
use super::whereabouts::SiteState;
use super::{
    Defence, Link, OnDatagram, Report, Whereabouts, WorkerCommand, reachable_addresses, solver,
};
use arc_swap::{ArcSwap, ArcSwapOption};
use foldhash::HashMap;
use futures_util::future::{BoxFuture, join_all};
use minimalt_directory::{Answer, HostAddress, Place, Question, Route, Transport, wall_clock};
use minimalt_io::{Datapath, Steering, WorkerIo, now};
use minimalt_proto::wire::boxing::Version;
use minimalt_proto::{Config, Found, HostKeys, Identity, PuzzleJob, SharedState, Target, Time};
use minimalt_rpc::Refusal;
use minimalt_sodium::{Secret, SigningKey};
use parking_lot::{Mutex, MutexGuard, RwLock};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{SyncSender, sync_channel};
use tokio::sync::oneshot;

const MAX_HOMES: usize = 65_536;

pub struct NodeConfig {
    /// With the limits of all workers together.
    pub protocol: Config,
    /// `None` for a host that only connects.
    pub host_key: Option<SigningKey>,
    pub versions: Vec<Version>,
    pub access_router: Option<HostAddress>,
    /// Nobody expects this host at its port, so it may take another when it moves.
    pub port_is_random: bool,
}

/// What one worker takes to its thread.
pub struct WorkerParts<C> {
    pub(super) index: usize,
    pub(super) io: WorkerIo,
    pub(super) inbox: Inbox<WorkerCommand<C>>,
}

pub struct Node<C> {
    pub steering: Arc<Steering>,
    /// With the limits of one worker.
    pub protocol: Config,
    pub mailboxes: Arc<[Mailbox<WorkerCommand<C>>]>,
    pub bridge: Arc<Bridge>,
    pub whereabouts: Arc<ArcSwap<Whereabouts>>,
    /// Set behind an access router.
    pub site: Option<Arc<Site>>,
    pub(super) host_keys: Arc<ArcSwapOption<HostKeys>>,
    pub shared_state: Arc<SharedState>,
    pub(super) solver: SyncSender<(usize, PuzzleJob)>,
    pub(super) bound_at: Time,
    pub(super) may_change_port: bool,
    bound_ip: IpAddr,
    defence: Mutex<Defence>,
    /// The workers that shared tunnels have moved to.
    homes: RwLock<HashMap<Arc<Target>, usize>>,
    own_tunnels: AtomicUsize,
}

impl<C: Send + 'static> Node<C> {
    /// Call inside a tokio runtime. It starts the thread that solves puzzles, which ends when the node is dropped.
    pub fn new(
        datapath: Datapath,
        config: NodeConfig,
    ) -> io::Result<(Arc<Self>, Vec<WorkerParts<C>>)> {
        let NodeConfig { mut protocol, host_key, versions, access_router, port_is_random } = config;
        let Datapath { steering, address, bound_at, workers } = datapath;
        let count = workers.len();
        protocol.max_tunnels = protocol.max_tunnels.div_ceil(count);
        protocol.max_memory /= count as u64;
        let shared_state = Arc::new(SharedState::new(&protocol, count, bound_at));
        let ports = Vec::from_iter(workers.iter().map(|io| io.port.handle()));
        let bridge = Bridge::new(&ports, protocol.keepalive_interval);
        let not_yet =
            || SiteState { problem: Some("not reached yet".into()), ..SiteState::default() };
        let whereabouts = Whereabouts {
            own: reachable_addresses(address),
            site: access_router.is_some().then(not_yet),
            ..Whereabouts::default()
        };
        let make_parts = |(index, io): (usize, WorkerIo)| {
            let (mailbox, inbox) = Mailbox::new(io.waker.clone());
            (mailbox, WorkerParts { index, io, inbox })
        };
        let (mailboxes, parts): (Vec<_>, _) =
            workers.into_iter().enumerate().map(make_parts).unzip();
        let mailboxes = Arc::<[_]>::from(mailboxes);
        let host_keys = host_key.map(|key| {
            let interval = protocol.ephemeral_interval;
            let keys =
                HostKeys::new(key, &versions, interval, Secret::random(), now(), wall_clock());
            Arc::new(keys.offering(&protocol))
        });
        let ((solver, jobs), workers) = (sync_channel(solver::MAX_JOBS), mailboxes.clone());
        let done = move |worker: usize, job, solution| {
            workers[worker].send(WorkerCommand::Solved(job, solution))
        };
        std::thread::Builder::new()
            .name("solver".into())
            .spawn(move || solver::run(&jobs, done))?;
        let node = Self {
            defence: Defence::new(steering.clone()).into(),
            steering,
            protocol,
            mailboxes,
            bridge,
            whereabouts: Arc::new(ArcSwap::from_pointee(whereabouts)),
            site: access_router.map(|router| Site::new(router).into()),
            host_keys: Arc::new(host_keys.into()),
            shared_state,
            solver,
            bound_at,
            may_change_port: port_is_random && count == 1,
            bound_ip: address.ip(),
            homes: RwLock::default(),
            own_tunnels: 0.into(),
        };
        Ok((Arc::new(node), parts))
    }

    pub fn identity(&self) -> Option<Identity> {
        self.host_keys.load().as_ref().map(|keys| keys.identity())
    }

    /// For a host that has stopped, and so no longer rotates them.
    pub fn erase_keys(&self) {
        self.host_keys.store(None);
    }

    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.bound_ip, self.steering.port())
    }

    /// The `KEY@ADDRESS:PORT` to give to callers. `None` without a key, and until an access router
    /// has answered.
    pub fn public_address(&self) -> Option<String> {
        let bound = self.site.is_none().then(|| Place::Address(self.address()));
        let place = self.whereabouts.load().best().or(bound)?;
        Some(format!("{}@{place}", self.identity()?))
    }

    pub fn change_whereabouts(&self, change: impl Fn(&mut Whereabouts)) {
        self.whereabouts.rcu(|old| {
            let mut new = Whereabouts::clone(old);
            change(&mut new);
            new
        });
    }

    pub(super) fn open_link(
        &self,
        route: Route,
        service: &str,
        link: Link,
        on_datagram: OnDatagram,
    ) {
        let (worker, service) = (
            self.choose_worker(route.target(), true),
            service.parse().expect("it is a service name"),
        );
        self.mailboxes[worker].send(WorkerCommand::OpenLink(route, service, link, on_datagram));
    }

    pub fn defence(&self) -> MutexGuard<'_, Defence> {
        self.defence.lock()
    }

    /// The worker for a new connection. Those that share a tunnel must go to the one that has it.
    pub fn choose_worker(&self, target: &Target, own_tunnel: bool) -> usize {
        let home = || self.homes.read().get(target).copied();
        let choice = match own_tunnel {
            true => self.own_tunnels.fetch_add(1, Relaxed),
            false => home().unwrap_or(target.identity.0[0].into()),
        };
        choice % self.mailboxes.len()
    }

    pub(super) fn set_home(&self, target: Arc<Target>, worker: usize) {
        let mut homes = self.homes.write();
        // A server whose home is forgotten gets a second tunnel, and the first goes idle.
        if homes.len() >= MAX_HOMES {
            homes.clear();
        }
        homes.insert(target, worker);
    }

    pub fn send(&self, worker: usize, command: C) {
        self.mailboxes[worker].send(WorkerCommand::Application(command));
    }

    pub fn broadcast(&self, command: impl Fn() -> WorkerCommand<C>) {
        self.mailboxes.iter().for_each(|mailbox| mailbox.send(command()));
    }

    /// Asks every worker at once, and gathers the answers of those that are still there.
    pub fn ask_all<T, F>(&self, command: F) -> impl Future<Output = Vec<T>> + use<C, T, F>
    where
        F: Fn(oneshot::Sender<T>) -> WorkerCommand<C>,
    {
        let answers = self.mailboxes.iter().map(|mailbox| {
            let (reply, answer) = oneshot::channel();
            mailbox.send(command(reply));
            answer
        });
        let answers = join_all(answers);
        async { answers.await.into_iter().flatten().collect() }
    }

    pub async fn reports(&self, max_tunnels: usize) -> Vec<Report> {
        self.ask_all(|reply| WorkerCommand::Report { max_tunnels, reply }).await
    }

    /// Asks the worker that has the shared tunnel to a server.
    fn ask<T, F>(
        &self,
        target: &Target,
        command: F,
    ) -> impl Future<Output = Result<T, Refusal>> + use<C, T, F>
    where
        F: FnOnce(oneshot::Sender<T>) -> WorkerCommand<C>,
    {
        let (reply, answer) = oneshot::channel();
        self.mailboxes[self.choose_worker(target, false)].try_send(command(reply));
        async { answer.await.map_err(|_| Refusal::overloaded()) }
    }

    /// Probes a server for its record, whatever is cached.
    pub async fn probe(&self, target: &Arc<Target>) -> Result<Box<Found>, Refusal> {
        self.ask(target, |reply| WorkerCommand::Lookup(target.clone(), reply)).await?
    }
}

impl<C: Send + 'static> Transport for Node<C> {
    fn now(&self) -> Time {
        now()
    }

    fn host_keys(&self) -> Option<Arc<HostKeys>> {
        self.host_keys.load_full()
    }

    fn own_target(&self) -> Option<Target> {
        let target = self.whereabouts.load().target(self.identity()?);
        (self.site.is_none() || !target.addresses.is_empty()).then_some(target)
    }

    fn is_alive(&self, target: &Arc<Target>) -> BoxFuture<'static, bool> {
        let target = target.clone();
        let found = self.ask(&target.clone(), |reply| WorkerCommand::Lookup(target, reply));
        Box::pin(async { matches!(found.await, Ok(Ok(_))) })
    }

    fn redirect(&self, target: &Arc<Target>) {
        self.broadcast(|| WorkerCommand::Redirect(target.clone()));
    }

    fn give_up_on(&self, target: &Arc<Target>) {
        self.broadcast(|| WorkerCommand::GiveUpOn(target.clone()));
    }

    fn call(
        &self,
        route: Route,
        user: Option<Arc<SigningKey>>,
        question: Option<Question>,
    ) -> BoxFuture<'static, Result<Answer, Refusal>> {
        let answer = self.ask(&route.target().clone(), |reply| {
            WorkerCommand::Call(route, user, question, reply)
        });
        Box::pin(async { answer.await? })
    }
}
