//! The control plane: starts the workers, rotates keys, watches the network and the load, and
//! answers what is not a connection. If any part of it or any worker fails, the daemon exits.

mod capture;
mod defence;
mod directory;
mod files;
mod forward;
mod heap;
mod helper;
mod metrics;
mod names;
mod network;
mod orders;
mod privileges;
mod process;
mod quotas;
mod reload;
mod resolver;
mod solver;
mod status;
mod upkeep;

pub(crate) use helper::run_helper;
pub(crate) use process::{SocketFile, raise_descriptor_limit};
pub(crate) use upkeep::expires_soon;

use crate::config::Config;
use crate::logging;
use crate::roles::Directory;
use crate::shared::{Errand, Mail, Mailbox, Report, Shared, overloaded};
use crate::worker::{Door, Setup, Worker};
use anyhow::{Context, Result};
use defence::Defence;
use minimalt_io::{Datapath, WorkerIo, now};
use minimalt_proto::{HostKeys, SharedState, Time};
use minimalt_sodium::Secret;
use minimalt_xdp::XdpHandle;
use resolver::Resolver;
use sd_notify::NotifyState;
use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::{LocalSet, spawn_local};

const TICK: Duration = Duration::from_millis(250);
const DRAIN_TICK: Duration = Duration::from_millis(20);
const QUEUE_LEN: usize = 8192;
/// About what an idle tunnel takes.
const TUNNEL_BYTES: u64 = 2048;

struct Control {
    shared: Arc<Shared>,
    address: SocketAddr,
    xdp: XdpHandle,
    defence: RefCell<Defence>,
    rates: RefCell<status::Rates>,
    refusals: network::Refusals,
    /// Held through a reload, so that an earlier one cannot undo a later.
    reloading: tokio::sync::Mutex<()>,
    resolver: Rc<Resolver>,
    quotas: quotas::Quotas,
    heap: RefCell<heap::Heap>,
    /// A full status is large, so only a few are built at once.
    statuses: Semaphore,
    admin_statuses: Semaphore,
    started: Time,
    lookups: names::Lookups,
    publishing: directory::Publishing,
    upkeep: upkeep::Upkeep,
    origin: reload::Origin,
    reloaded: tokio::sync::watch::Sender<()>,
    drain_timeout: Cell<Duration>,
    /// One at a time.
    capturing: Cell<bool>,
}

/// Does nothing unless systemd is listening.
fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

fn wall_clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

pub async fn run(config: Option<PathBuf>, socket: Option<PathBuf>) -> Result<()> {
    process::harden()?;
    let config = Config::load(config, socket)?;
    logging::init(config.log_format);
    LocalSet::new().run_until(serve(config)).await
}

async fn serve(config: Config) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hangup = signal(SignalKind::hangup())?;
    let watcher = network::Watcher::new().context("cannot open a netlink socket")?;
    let (listener, socket_file) =
        process::bind_api(&config.socket, config.socket_group.as_deref())?;
    let (errands, mut inbox) = mpsc::channel(QUEUE_LEN);
    let metrics = config.metrics.map(metrics::listen).transpose()?;
    let (control, workers) = Control::start(config, Door::new(listener), errands)?;
    if let Some(listener) = metrics {
        spawn_local(control.clone().serve_metrics(listener));
    }
    control.announce(&socket_file);
    logging::flush();
    notify(&[NotifyState::Ready]);
    minimalt_sodium::wipe_stack();

    let mut socket_file = Some(socket_file);
    let (mut tick_at, mut stop_at) = (Time::ZERO, Time::NEVER);
    loop {
        let rotate_at =
            control.shared.host_keys.load().as_ref().map_or(Time::NEVER, |keys| keys.rotate_at());
        let stop = async {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        };
        tokio::select! {
            Some(errand) = inbox.recv() => control.on_errand(errand),
            changed = watcher.changed() => {
                changed?;
                control.on_network_changed();
            }
            () = tokio::time::sleep(tick_at.min(rotate_at) - now()) => {}
            _ = hangup.recv() => {
                let control = control.clone();
                spawn_local(async move { control.reload().await });
            }
            () = stop => {
                // A second signal does not wait.
                stop_at = if socket_file.take().is_some() { now() + control.drain_timeout.get() } else { Time::ZERO };
                tick_at = Time::ZERO;
                tracing::info!("draining");
                notify(&[NotifyState::Stopping]);
                control.broadcast(|| Mail::Drain);
                // Once all have answered, no tunnel is between workers, where a count would miss it.
                control.tick().await?;
            }
        }
        if now() >= rotate_at {
            control.rotate_keys();
            control.upkeep.register_soon();
            tick_at = Time::ZERO;
        }
        if now() >= tick_at {
            let reports = control.tick().await?;
            let draining = socket_file.is_none();
            if !draining {
                control.keep_up();
            }
            if now() >= stop_at
                || (draining && reports.iter().all(|report| report.connections == 0))
            {
                break;
            }
            tick_at = now() + if draining { DRAIN_TICK } else { TICK };
        }
    }
    control.broadcast(|| Mail::Stop);
    for worker in workers {
        worker.join().ok().context("a worker panicked")?;
    }
    control.xdp.close();
    tracing::info!("stopped");
    Ok(())
}

impl Control {
    fn start(
        config: Config,
        door: Door,
        errands: mpsc::Sender<Errand>,
    ) -> Result<(Rc<Self>, Vec<JoinHandle<()>>)> {
        let (datapath, xdp) = minimalt_xdp::open(&config.datapath, &config.xdp)?;
        let Datapath { steering, address, bound_at, workers: parts } = datapath;
        // Capabilities belong to a thread, so this comes before any other starts.
        privileges::drop_all(config.run_as.as_ref())?;
        logging::write_in_background()?;
        config
            .policy
            .warnings
            .iter()
            .for_each(|warning| tracing::warn!("{}", warning.on_one_line()));
        let origin = reload::Origin::of(&config);
        let upkeep = upkeep::Upkeep::new(&config.protocol);
        let count = parts.len();
        let (mailboxes, inboxes): (Vec<_>, Vec<_>) = (parts.iter())
            .map(|WorkerIo { waker, .. }| {
                let (sender, inbox) = std::sync::mpsc::sync_channel(QUEUE_LEN);
                (Mailbox { sender, waker: waker.clone() }, inbox)
            })
            .unzip();
        let interval = config.protocol.ephemeral_interval;
        let host_keys = (config.host_key).map(|key| {
            let keys = HostKeys::new(
                key,
                &config.versions,
                interval,
                Secret::random(),
                now(),
                wall_clock(),
            );
            if config.protocol.uses_one_time_ids() { keys.offering_one_time_ids() } else { keys }
        });
        let (solver, jobs) = std::sync::mpsc::sync_channel(solver::MAX_JOBS);
        let defence = Defence::new(steering.clone(), &config.puzzle)?;
        let shared = Arc::new(Shared {
            policy: Arc::new(config.policy).into(),
            names: Default::default(),
            directory: Directory::new(now()),
            offers: Default::default(),
            homes: Default::default(),
            descriptors: crate::descriptors::Descriptors::new(mailboxes.len()),
            host_keys: host_keys.map(Arc::new).into(),
            steering,
            mailboxes,
            control: errands,
            solver,
        });
        let for_solver = shared.clone();
        std::thread::Builder::new()
            .name("solver".into())
            .spawn(move || solver::run(&for_solver, &jobs))?;

        let mut protocol = config.protocol;
        protocol.max_tunnels = protocol.max_tunnels.div_ceil(count);
        protocol.max_memory /= count as u64;
        let ledger = Arc::new(SharedState::new(&protocol, count, bound_at));
        let (mut door, mut workers) = (Some(door), Vec::new());
        for (index, (part, mail)) in parts.into_iter().zip(inboxes).enumerate() {
            let WorkerIo { port, poll, table, routes, .. } = part;
            let (shared, may_change_port) = (shared.clone(), config.port_is_random && count == 1);
            let setup = Setup {
                index,
                shared,
                config: protocol.clone(),
                ledger: ledger.clone(),
                routes,
                table,
                port,
                bound_at,
                poll,
                mail,
                door: door.take(),
                spin: config.spin,
                may_change_port,
            };
            let run = move || {
                Worker::run(setup)
                    .unwrap_or_else(|error| panic!("worker {index} failed: {error:#}"))
            };
            workers.push(std::thread::Builder::new().name(format!("worker-{index}")).spawn(run)?);
        }
        xdp.supervise()?;
        let control = Self {
            shared,
            address,
            xdp,
            defence: RefCell::new(defence),
            rates: RefCell::default(),
            refusals: Default::default(),
            reloading: Default::default(),
            resolver: Rc::default(),
            quotas: Default::default(),
            heap: Default::default(),
            admin_statuses: Semaphore::new(4),
            statuses: Semaphore::new(4),
            started: now(),
            lookups: Default::default(),
            publishing: Default::default(),
            upkeep,
            origin,
            reloaded: Default::default(),
            drain_timeout: config.drain_timeout.into(),
            capturing: Cell::new(false),
        };
        Ok((Rc::new(control), workers))
    }

    fn announce(&self, socket: &SocketFile) {
        let served = &self.xdp.report().interfaces;
        for (one, reason) in served.iter().filter_map(|one| Some((one, one.fallback.as_ref()?))) {
            tracing::warn!("{}", one.warning(reason));
        }
        let each: Vec<_> = served.iter().map(ToString::to_string).collect();
        let datapath = if each.is_empty() { "UDP".into() } else { each.join(", ") };
        let key = self
            .shared
            .host_keys
            .load()
            .as_ref()
            .map(|keys| tracing::field::display(keys.identity()));
        let (listen, workers) = (self.address, self.shared.mailboxes.len());
        tracing::info!(key, %listen, socket = %socket.0.display(), workers, "ready, using {datapath}");
    }

    fn broadcast(&self, mail: impl Fn() -> Mail) {
        self.shared.mailboxes.iter().for_each(|mailbox| mailbox.send(mail()));
    }

    /// Asks every worker, and gathers the answers of those that are still there.
    async fn ask_all<T>(&self, mail: impl Fn(oneshot::Sender<T>) -> Mail) -> Vec<T> {
        let ask = |mailbox: &Mailbox| {
            let (reply, answer) = oneshot::channel();
            mailbox.send(mail(reply));
            answer
        };
        futures_util::future::join_all(self.shared.mailboxes.iter().map(ask))
            .await
            .into_iter()
            .flatten()
            .collect()
    }

    fn rotate_keys(&self) {
        let rotated = self
            .shared
            .host_keys
            .load()
            .as_ref()
            .map(|keys| keys.rotated(Secret::random(), now(), wall_clock()));
        self.shared.host_keys.store(rotated.map(Arc::new));
        minimalt_sodium::wipe_stack();
        self.broadcast(|| Mail::KeysRotated);
    }

    async fn tick(&self) -> Result<Vec<Report>> {
        let reports = self.ask_all(|reply| Mail::Report { max_tunnels: 0, reply }).await;
        let gate = self.shared.steering.stats();
        self.rates.borrow_mut().record(now(), gate);
        let shed = reports.iter().map(|report| report.first_packets_shed).sum();
        self.defence.borrow_mut().tick(now(), gate, shed)?;
        let blocked = self.defence.borrow_mut().take_settled_blocks(now());
        if !blocked.is_empty() {
            self.broadcast(|| Mail::Blocked(blocked.clone()));
        }
        let held = |report: &Report| {
            report.reserved_bytes + report.pooled_bytes + report.tunnel_count as u64 * TUNNEL_BYTES
        };
        self.heap.borrow_mut().watch(now(), reports.iter().map(held).sum());
        self.report_refused_sends(&reports);
        Ok(reports)
    }

    fn on_errand(self: &Rc<Self>, errand: Errand) {
        let uid = match &errand {
            Errand::Order(caller, _) | Errand::Resolve(caller, ..) => Some(caller.uid),
            Errand::Question { .. } => None,
        };
        let is_admin = uid.is_some_and(|uid| self.shared.policy.load().is_admin(uid));
        let (control, permit) = (self.clone(), uid.and_then(|uid| self.quotas.admit(uid)));
        spawn_local(async move {
            match (errand, &permit) {
                // Nobody can keep an admin from looking, blocking or reloading.
                (Errand::Order(caller, order), _) if is_admin => {
                    control.on_order(caller, order, None).await
                }
                (Errand::Order(caller, _) | Errand::Resolve(caller, ..), None) => {
                    caller.refuse(&overloaded())
                }
                (Errand::Order(caller, order), Some(permit)) => {
                    control.on_order(caller, order, Some(permit)).await
                }
                (Errand::Resolve(caller, host, wish), Some(_)) => match control.find(host).await {
                    Ok(route) => control.shared.mailboxes
                        [control.shared.mailbox_for(route.target())]
                    .send(Mail::Connect(caller, route, wish)),
                    Err(refusal) => caller.refuse(&refusal),
                },
                (Errand::Question { worker, connection, asker, question, turn: _turn }, _) => {
                    let answer = control.answer(asker, question).await;
                    control.shared.mailboxes[worker].send(Mail::Answer(connection, answer));
                }
            }
        });
    }
}
