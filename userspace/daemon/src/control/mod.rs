//! The control plane: starts the workers, and does what is not a connection. If any part of it or
//! any worker fails, the daemon exits.

mod capture;
mod files;
mod forward;
mod heap;
mod lookup;
mod metrics;
mod quotas;
mod reload;
mod requests;
mod status;

pub(crate) use reload::notify;

use crate::config::Config;
use crate::descriptors::Descriptors;
use crate::listeners::LateListener;
use crate::server::{ApiListener, ApiServer, Command, LISTENING_WORKER, Node};
use crate::shared::{ControlRequest, Shared};
use anyhow::{Context, Result};
use minimalt_directory::server::Server;
use minimalt_io::{Datapath, now};
use minimalt_proto::Time;
use minimalt_runtime::engine::relay::Relay;
use minimalt_runtime::engine::{Maintenance, NodeConfig, TcpAcceptor, Worker, WorkerCommand};
use minimalt_xdp::XdpHandle;
use reload::{Origin, Reloader};
use requests::Requests;
use socket2::Socket;
use status::StatusSource;
use std::cell::Cell;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::spawn_local;

const DRAIN_CHECK: Duration = Duration::from_millis(20);
const MAX_WAITING_REQUESTS: usize = 8192;
const MAX_OPEN_QUESTIONS: usize = 1024;
const MAX_WAITING_FOR_TARGETS: usize = 4096;
/// For goodbyes to pass from the workers that made them to the tunnels of the relays.
const RELAY_FLUSH: Duration = Duration::from_millis(50);

pub struct Daemon {
    requests: Rc<Requests>,
    inbox: mpsc::Receiver<ControlRequest>,
    maintenance: Maintenance<Command>,
    is_draining: Rc<Cell<bool>>,
    workers: Vec<JoinHandle<()>>,
}

impl Daemon {
    pub(crate) fn start(
        config: Config,
        (datapath, xdp): (Datapath, XdpHandle),
        listener: Socket,
        is_private: bool,
    ) -> Result<Self> {
        let origin = Origin::of(&config);
        let Config {
            protocol,
            host_key,
            versions,
            port_is_random,
            puzzle,
            policy,
            spin,
            drain_timeout,
            ..
        } = config;
        policy.warnings.iter().for_each(|warning| tracing::warn!("{}", warning.on_one_line()));
        let (node, parts) =
            Node::new(datapath, NodeConfig { protocol, host_key, versions, port_is_random })?;
        node.defence().set_mode(puzzle.mode, Some(puzzle.bits))?;
        let maintenance = Maintenance::new(node.clone()).context("cannot open a netlink socket")?;
        let ((control, inbox), policy) = (mpsc::channel(MAX_WAITING_REQUESTS), Arc::new(policy));
        let tcp = TcpAcceptor::new();
        let shared = Arc::new(Shared {
            policy: policy.clone().into(),
            resolver: maintenance.resolver.clone(),
            directory: Server::new(now),
            lookup_permits: Semaphore::new(MAX_OPEN_QUESTIONS).into(),
            registration_permits: Semaphore::new(MAX_OPEN_QUESTIONS).into(),
            target_permits: Semaphore::new(MAX_WAITING_FOR_TARGETS).into(),
            relay: Relay::new(node.address().ip(), tcp.clone(), node.whereabouts.clone()),
            tcp,
            targets: Arc::default(),
            offers: Default::default(),
            descriptors: Descriptors::new(parts.len()),
            control,
        });
        shared.set_policy(policy);
        let (mut listener, mut workers) = (Some(listener), Vec::new());
        for (index, parts) in parts.into_iter().enumerate() {
            let (worker, mut core) = Worker::new(node.clone(), parts)?;
            let socket = listener.take_if(|_| index == LISTENING_WORKER);
            let api = socket.map(|socket| ApiListener::new(socket, is_private, &core.registry));
            let mut server = ApiServer::new(shared.clone(), api.transpose()?);
            let run = move || {
                worker
                    .run(&mut core, &mut server, spin)
                    .unwrap_or_else(|error| panic!("worker {index} failed: {error}"))
            };
            workers.push(std::thread::Builder::new().name(format!("worker-{index}")).spawn(run)?);
        }
        xdp.supervise()?;
        let registration = &maintenance.registration;
        let status = StatusSource::new(node.clone(), shared.clone(), registration.clone(), xdp);
        let reloader = Reloader::new(
            node.clone(),
            shared.clone(),
            registration.clone(),
            origin,
            drain_timeout,
        );
        let requests = Rc::new(Requests::new(node, shared, status, reloader));
        Ok(Self { requests, inbox, maintenance, is_draining: Rc::default(), workers })
    }

    /// The UDP address that it is bound to.
    pub fn address(&self) -> SocketAddr {
        self.requests.node.address()
    }

    pub(crate) fn reloader(&self) -> Rc<Reloader> {
        self.requests.reloader.clone()
    }

    pub(crate) fn serve_metrics(&self, listener: LateListener) {
        let status = self.requests.status.clone();
        spawn_local(async { metrics::serve(listener.ready().await, status).await });
    }

    pub(crate) fn serve_tcp(&self, listener: LateListener) {
        let (node, shared) = (self.requests.node.clone(), self.requests.shared.clone());
        spawn_local(async move {
            let listener = listener.ready().await;
            let port = listener.local_addr().ok().map(|address| address.port());
            node.change_whereabouts(|own| own.tcp_port = port);
            let (relay, own) = (shared.relay.clone(), Arc::downgrade(&node.bridge));
            shared
                .tcp
                .clone()
                .serve(listener, move |port| relay.terminal(port).unwrap_or_else(|| own.clone()))
                .await
        });
    }

    pub(crate) fn log_ready(&self, socket: &Path) {
        let Requests { node, status, .. } = &*self.requests;
        let interfaces = &status.xdp.report().interfaces;
        for (one, reason) in interfaces.iter().filter_map(|one| Some((one, one.fallback.as_ref()?)))
        {
            tracing::warn!("{}", one.warning(reason));
        }
        let each: Vec<_> = interfaces.iter().map(ToString::to_string).collect();
        let datapath = if each.is_empty() { "UDP".into() } else { each.join(", ") };
        let (key, listen) = (node.identity().map(tracing::field::display), node.address());
        tracing::info!(key, %listen, socket = %socket.display(), workers = self.workers.len(), "ready, using {datapath}");
    }

    /// Once awaited, takes nothing new, and waits up to `drain_timeout` for connections to end.
    pub(crate) fn drain(&self) -> impl Future<Output = ()> + use<> {
        let (requests, is_draining) = (self.requests.clone(), self.is_draining.clone());
        async move {
            let (node, stop_at) = (&requests.node, now() + requests.reloader.drain_timeout.get());
            is_draining.set(true);
            node.broadcast(|| WorkerCommand::Application(Command::Drain));
            // Once all have answered, no tunnel is between workers, where a count would miss it.
            node.broadcast(|| WorkerCommand::Drain);
            node.reports(0).await;
            while node.reports(0).await.iter().any(|report| report.connections > 0)
                && now() < stop_at
            {
                tokio::time::sleep(DRAIN_CHECK).await;
            }
        }
    }

    /// Serves until `work` is done, and then ends every tunnel. It must be inside a tokio `LocalSet`.
    pub async fn run_until(self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let Self { requests, mut inbox, maintenance, is_draining, workers } = self;
        let answer = async {
            while let Some(request) = inbox.recv().await {
                spawn_local(requests.clone().answer(request));
            }
        };
        let result = tokio::select! {
            result = work => result,
            () = answer => Ok(()),
            Err(error) = maintain(maintenance, &requests, &is_draining) => Err(error),
        };
        if !requests.shared.policy.load().names.relays.is_empty() {
            requests.node.broadcast(|| WorkerCommand::CloseRelayed);
            tokio::time::sleep(RELAY_FLUSH).await;
        }
        requests.node.broadcast(|| WorkerCommand::Stop);
        for worker in workers {
            worker.join().ok().context("a worker panicked")?;
        }
        requests.node.bridge.flush().await;
        requests.status.xdp.close();
        result
    }
}

async fn maintain(
    mut maintenance: Maintenance<Command>,
    Requests { shared, status, reloader, .. }: &Requests,
    is_draining: &Cell<bool>,
) -> Result<Infallible> {
    let (mut heap, mut warm_at, mut reloads) =
        (heap::Heap::default(), Time::ZERO, reloader.subscribe());
    loop {
        let reports = maintenance.tick().await?;
        status.sample_rates();
        heap.watch(now(), &reports);
        if is_draining.get() {
            continue;
        }
        maintenance.renew_names();
        shared.directory.tick();
        if reloads.borrow_and_update().has_changed() || now() >= warm_at {
            warm_at = now() + maintenance.registration.warm_every;
            for (host, user) in shared.policy.load().warm_hosts() {
                let resolver = shared.resolver.clone();
                spawn_local(async move { resolver.warm(&host, user).await });
            }
        }
    }
}
