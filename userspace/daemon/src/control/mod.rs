//! The control plane: starts the workers, and does what is not a connection. If any part of it or
//! any worker fails, the daemon exits.

mod capture;
mod exchange;
mod files;
mod forward;
mod heap;
mod listen;
mod lookup;
mod messages;
mod metrics;
mod offering;
mod quotas;
mod reload;
mod requests;
mod revocations;
mod revoking;
mod status;
mod take_over;
mod workers;

pub(crate) use reload::notify;
pub(crate) use take_over::Predecessor;

use crate::config::Config;
use crate::listeners::{LateListener, Listeners};
use crate::proxy::{Prepared, Proxies};
use crate::router::Router;
use crate::server::{ApiListener, ApiServer, Command, LISTENING_WORKER, Node};
use crate::shared::{ControlRequest, Shared};
use anyhow::{Context, Result};
use messages::Fixed;
use minimalt_io::{Datapath, now};
use minimalt_proto::Time;
use minimalt_runtime::engine::{Maintenance, NodeConfig, Worker, WorkerCommand};
use minimalt_xdp::XdpHandle;
use offering::{Offering, Successor};
use reload::{Origin, Reloader};
use requests::Requests;
use revocations::RevocationFiles;
use socket2::Socket;
use status::StatusSource;
use std::cell::Cell;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use take_over::Restored;
use tokio::sync::mpsc;
use tokio::task::{spawn_blocking, spawn_local};
use workers::{Paused, Workers};

const DRAIN_CHECK: Duration = Duration::from_millis(20);
/// For goodbyes to pass from the workers that made them to the tunnels of the relays.
const RELAY_FLUSH: Duration = Duration::from_millis(50);

pub struct Daemon {
    requests: Rc<Requests>,
    inbox: mpsc::Receiver<ControlRequest>,
    successors: mpsc::Receiver<Successor>,
    maintenance: Maintenance<Command>,
    is_draining: Rc<Cell<bool>>,
    workers: Workers,
}

/// A daemon that has not sent or received anything yet.
pub(crate) struct ReadyDaemon(Daemon, Prepared);

impl ReadyDaemon {
    /// A private one serves only this process.
    pub fn new(
        config: Config,
        (datapath, xdp, router): (Datapath, XdpHandle, Option<Arc<Router>>),
        (api, listeners): (Socket, Rc<Listeners>),
        is_private: bool,
    ) -> Result<Self> {
        let (origin, fixed) = (Origin::of(&config), (!is_private).then(|| Fixed::of(&config)));
        let Config {
            protocol,
            host_key,
            versions,
            access_router,
            port_is_random,
            puzzle,
            policy,
            ..
        } = config;
        policy.warnings.iter().for_each(|warning| tracing::warn!("{}", warning.on_one_line()));
        let (node, parts) = Node::new(
            datapath,
            NodeConfig { protocol, host_key, versions, access_router, port_is_random },
        )?;
        node.defence().set_mode(puzzle.mode, Some(puzzle.bits))?;
        let maintenance = Maintenance::new(node.clone()).context("cannot open a netlink socket")?;
        let (shared, inbox) = Shared::new(&node, &maintenance, policy, router);
        let revocation_files = RevocationFiles::open(shared.clone(), config.state.as_deref());
        shared.apply_revocations();
        let (mut api, mut paused) = (Some(api), Vec::new());
        for (index, parts) in parts.into_iter().enumerate() {
            let (worker, core) = Worker::new(node.clone(), parts)?;
            let socket = api.take_if(|_| index == LISTENING_WORKER);
            let listener =
                socket.map(|socket| ApiListener::new(socket, is_private, &core.registry));
            paused.push(Paused {
                worker,
                core,
                server: ApiServer::new(shared.clone(), listener.transpose()?),
            });
        }
        let (registration, is_draining) = (&maintenance.registration, Rc::<Cell<bool>>::default());
        let status = Rc::new(StatusSource::new(
            node.clone(),
            shared.clone(),
            registration.clone(),
            (Arc::new(xdp), revocation_files),
            config.path,
        ));
        let proxies = Proxies::new(node.clone(), shared.clone(), listeners.clone());
        let prepared = proxies.prepare(&shared.policy.load().proxies)?;
        let reloader = Rc::new(Reloader::new(
            node.clone(),
            shared.clone(),
            registration.clone(),
            proxies,
            origin,
            config.drain_timeout,
        ));
        let (ready, successors) = mpsc::channel(1);
        let offering = Offering {
            node: node.clone(),
            status: status.clone(),
            reloader: reloader.clone(),
            listeners,
            fixed,
            is_draining: is_draining.clone(),
            ready,
        };
        let requests = Rc::new(Requests::new((node, shared), status, reloader, offering));
        let workers = Workers::new(paused, config.spin);
        Ok(Self(
            Daemon { requests, inbox, successors, maintenance, is_draining, workers },
            prepared,
        ))
    }

    pub fn start(self) -> Result<Daemon> {
        let Self(mut daemon, proxies) = self;
        let requests = daemon.requests.clone();
        requests.reloader.proxies.apply(proxies, Vec::new());
        daemon.admit_once_checked();
        daemon.workers.run()?;
        requests.status.xdp.supervise()?;
        let _ = requests.status.has_attached.set(());
        Ok(daemon)
    }

    /// Once this succeeds, the old daemon has gone for good. The result puts the gate in place.
    pub fn take_over(
        self,
        predecessor: Predecessor,
    ) -> Result<(Daemon, impl Future<Output = Result<()>>)> {
        let Self(mut daemon, proxies) = self;
        let requests = daemon.requests.clone();
        let Restored { attachments, paused_at, tunnels, connections, reset } =
            predecessor.take_over(&requests, &mut daemon.workers.paused, proxies)?;
        requests.shared.router.iter().try_for_each(|router| router.replace_predecessor())?;
        daemon.workers.run()?;
        if let Some(paused_at) = paused_at {
            let paused_us = (now() - paused_at).as_micros() as u64;
            tracing::info!(tunnels, connections, reset, paused_us, "took over");
        }
        daemon.admit_once_checked();
        // On a thread at once, since the old gate drops the packets of new tunnels.
        let xdp = requests.status.xdp.clone();
        let adopted = spawn_blocking(move || xdp.adopt(attachments));
        let attach = async move {
            let Requests { node, status, reloader, .. } = &*requests;
            if let Err(error) = adopted.await? {
                tracing::warn!(
                    "cannot take the gate over, and will try to attach it anew: {error}"
                );
            }
            drop(predecessor);
            status.xdp.supervise()?;
            let _ = status.has_attached.set(());
            // The old daemon has had every key that is in use.
            node.ask_all(WorkerCommand::Rekey).await;
            reloader.read_offered_again().await;
            Ok(())
        };
        Ok((daemon, attach))
    }
}

impl Daemon {
    /// A key may have been revoked while this host was down.
    fn admit_once_checked(&self) {
        let requests = self.requests.clone();
        let admit =
            |node: &Node| node.broadcast(|| WorkerCommand::Application(Command::AdmitHeldBack));
        if !requests.shared.resolver.has_remote_directory() {
            return admit(&requests.node);
        }
        spawn_local(async move {
            revoking::until_checked(&requests.shared, &requests.reloader).await;
            admit(&requests.node);
        });
    }

    /// The UDP address that it is bound to.
    pub fn address(&self) -> SocketAddr {
        self.requests.node.address()
    }

    pub(crate) fn reloader(&self) -> Rc<Reloader> {
        self.requests.reloader.clone()
    }

    pub(crate) fn serve_metrics(&self, mut listener: LateListener) {
        let status = self.requests.status.clone();
        spawn_local(async move { metrics::serve(listener.ready().await, status).await });
    }

    pub(crate) fn serve_tcp(&self, mut late: LateListener) {
        let (node, shared) = (self.requests.node.clone(), self.requests.shared.clone());
        spawn_local(async move {
            let listener = late.ready().await;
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

    /// Once awaited, logs that it is ready.
    pub(crate) fn log_ready(&self, socket: &Path) -> impl Future<Output = ()> + use<> {
        let (requests, socket) = (self.requests.clone(), socket.to_owned());
        async move {
            let Requests { node, status, .. } = &*requests;
            let interfaces = &status.xdp.report().interfaces;
            for (one, reason) in
                interfaces.iter().filter_map(|one| Some((one, one.fallback.as_ref()?)))
            {
                tracing::warn!("{}", one.warning(reason));
            }
            let each: Vec<_> = interfaces.iter().map(ToString::to_string).collect();
            let datapath = if each.is_empty() { "UDP".into() } else { each.join(", ") };
            let (key, listen) = (node.identity().map(tracing::field::display), node.address());
            tracing::info!(key, %listen, socket = %socket.display(), workers = node.mailboxes.len(), "ready, using {datapath}");
        }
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
        let Self { requests, mut inbox, mut successors, maintenance, is_draining, mut workers } =
            self;
        let answer = async {
            loop {
                tokio::select! {
                    Some(request) = inbox.recv() => requests.take(request),
                    Some(successor) = successors.recv() => {
                        take_over::hand_over(successor, (&requests, &mut inbox), &mut workers, is_draining.get())?
                    }
                }
            }
        };
        let Requests { shared, reloader, status, .. } = &*requests;
        let result = tokio::select! {
            result = work => result,
            failed = answer => failed,
            () = revoking::follow(shared, reloader, &status.revocation_files) => Ok(()),
            Err(error) = maintain(maintenance, &requests, &is_draining) => Err(error),
        };
        if !requests.shared.policy.load().names.relays.is_empty() {
            requests.node.broadcast(|| WorkerCommand::CloseRelayed);
            tokio::time::sleep(RELAY_FLUSH).await;
        }
        workers.stop(&requests.node)?;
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
        shared.router.iter().try_for_each(|router| router.tick(now()))?;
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
