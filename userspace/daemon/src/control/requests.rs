//! Answers what the workers pass to the control plane.

use super::exchange::Exchange;
use super::offering::Offering;
use super::quotas::{Permit, Quotas};
use super::reload::Reloader;
use super::status::StatusSource;
use super::{capture, forward, listen, lookup};
use crate::caller::{Caller, ConnectOptions};
use crate::server::{Command, Node};
use crate::shared::{ControlRequest, Shared};
use crate::tasks::Tasks;
use minimalt_api::reply::{Rekeyed, Resolved};
use minimalt_api::{ApiCommand, PuzzleMode};
use minimalt_directory::{Host, LocalDirectory, Place, Question};
use minimalt_io::now;
use minimalt_proto::wire::puzzle::MAX_BITS;
use minimalt_proto::{ConnectionKey, Identity, Incoming, Time};
use minimalt_rpc::{Code, Refusal};
use minimalt_runtime::engine::{WorkerCommand, parse_service};
use serde::{Deserialize, Serialize};
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A full status is large, so only a few are built at once.
const MAX_STATUSES: usize = 4;

/// A [`ControlRequest`] that is in progress.
#[derive(Serialize, Deserialize)]
pub(super) enum Job {
    Command(Exchange),
    Resolve(Host, RefCell<Option<(Caller, ConnectOptions)>>),
    Target {
        worker: usize,
        incoming: Incoming,
        place: Place,
    },
    Question {
        worker: usize,
        connection: ConnectionKey,
        asker: Option<Identity>,
        question: Question,
    },
}

pub(super) struct Requests {
    pub node: Arc<Node>,
    pub shared: Arc<Shared>,
    pub status: Rc<StatusSource>,
    pub reloader: Rc<Reloader>,
    offering: Offering,
    jobs: Tasks<Job>,
    quotas: Quotas,
    statuses: Semaphore,
    admin_statuses: Semaphore,
    captures: Semaphore,
}

fn json_answer(value: impl Serialize) -> String {
    format!("OK\n{}\n", serde_json::to_string(&value).expect("its keys are strings"))
}

impl Requests {
    pub fn new(
        (node, shared): (Arc<Node>, Arc<Shared>),
        status: Rc<StatusSource>,
        reloader: Rc<Reloader>,
        offering: Offering,
    ) -> Self {
        Self {
            node,
            shared,
            status,
            reloader,
            offering,
            jobs: Tasks::default(),
            quotas: Quotas::default(),
            statuses: Semaphore::new(MAX_STATUSES),
            admin_statuses: Semaphore::new(MAX_STATUSES),
            captures: Semaphore::new(1),
        }
    }

    pub fn take(self: &Rc<Self>, request: ControlRequest) {
        let (job, permit) = match request {
            ControlRequest::Command(Caller { socket, uid, .. }, command) => {
                let Ok(exchange) = Exchange::new(socket, uid, command) else { return };
                (Job::Command(exchange), None)
            }
            ControlRequest::Resolve(caller, host, options) => {
                (Job::Resolve(host, Some((caller, options)).into()), None)
            }
            ControlRequest::Target { worker, incoming, place, permit } => {
                (Job::Target { worker, incoming, place }, Some(permit))
            }
            ControlRequest::Question { worker, connection, asker, question, permit } => {
                (Job::Question { worker, connection, asker, question }, Some(permit))
            }
        };
        self.start(Rc::new(job), permit);
    }

    pub fn start(self: &Rc<Self>, job: Rc<Job>, permit: Option<OwnedSemaphorePermit>) {
        let requests = self.clone();
        self.jobs.spawn(job, async move |job| {
            requests.run(job).await;
            drop(permit);
        });
    }

    /// Without the take-over that they are for.
    pub fn jobs(&self) -> Vec<Rc<Job>> {
        let is_this_take_over = |job: &Job| matches!(job, Job::Command(it) if it.command == ApiCommand::TakeOver && it.is_answered());
        self.jobs.states().into_iter().filter(|job| !is_this_take_over(job)).collect()
    }

    async fn run(&self, job: &Job) {
        match job {
            Job::Command(exchange) => self.on_command(exchange).await,
            Job::Resolve(host, waiting) => {
                let uid = waiting.borrow().as_ref().map(|(caller, _)| caller.uid);
                let found = match uid.and_then(|uid| self.quotas.admit(uid)) {
                    Some(_permit) => {
                        self.shared.resolver.find(host).await.map_err(|miss| miss.refusal)
                    }
                    None => Err(Refusal::overloaded()),
                };
                match (found, waiting.take()) {
                    (Ok(route), Some((caller, options))) => {
                        let worker = self.node.choose_worker(route.target(), options.own_tunnel);
                        self.node.send(worker, Command::Connect(caller, route, options));
                    }
                    (Err(refusal), Some((caller, _))) => caller.refuse(&refusal),
                    (_, None) => {}
                }
            }
            Job::Target { worker, incoming, place } => {
                let address = self.shared.targets.resolve(place).await;
                self.node.send(*worker, Command::Resolved(*incoming, place.clone(), address));
            }
            Job::Question { worker, connection, asker, question } => {
                let answer = self.shared.directory.clone().answer(*asker, question.clone()).await;
                self.node.send(*worker, Command::Answer(*connection, answer));
            }
        }
    }

    /// An admin needs no permit, so that nobody can keep one from looking, blocking or reloading. Nor
    /// does what a predecessor has begun.
    fn admit(&self, exchange: &Exchange) -> Result<Option<Permit>, Refusal> {
        let uid = exchange.uid;
        if self.shared.policy.load().is_admin(uid) {
            return Ok(None);
        }
        match self.quotas.admit(uid) {
            permit if exchange.is_answered() => Ok(permit),
            None => Err(Refusal::overloaded()),
            Some(_) if exchange.command.needs_admin() => {
                Err(Code::Denied.because(format!("uid {uid} is not among the daemon's admin_uids")))
            }
            permit => Ok(permit),
        }
    }

    async fn on_command(&self, exchange: &Exchange) {
        if exchange.is_finished() {
            return exchange.finish().await;
        }
        let permit = self.admit(exchange);
        let outcome = match &permit {
            Ok(permit) => self.perform(exchange, permit.as_ref()).await,
            Err(refusal) => Err(refusal.clone()),
        };
        if let Err(refusal) = outcome {
            exchange.answer(refusal.to_line());
        }
        exchange.finish().await;
    }

    async fn perform(&self, exchange: &Exchange, permit: Option<&Permit>) -> Result<(), Refusal> {
        let (node, done) = (&*self.node, |()| "OK\n".to_owned());
        let demoted = self.reloader.until_denied(|policy| policy.is_admin(exchange.uid));
        let answer = match &exchange.command {
            ApiCommand::Listen { service, allow } => {
                let parts = (node, &*self.shared, &*self.reloader);
                return listen::listen(parts, exchange, parse_service(service)?, allow).await;
            }
            ApiCommand::Forward(to) => {
                parse_service(&to.service)?;
                forward::forward(node, exchange, to, demoted).await;
                return Ok(());
            }
            ApiCommand::Capture => {
                let busy = |_| Code::Busy.because("another capture is running");
                let _only = self.captures.try_acquire().map_err(busy)?;
                tokio::select! { () = capture::capture(node, exchange) => {}, () = demoted => {} }
                return Ok(());
            }
            _ if exchange.is_answered() => return Ok(()),
            ApiCommand::TakeOver => return self.offering.offer(exchange).await,
            ApiCommand::Status { max_tunnels } => {
                let status = self.status.status(max_tunnels.unwrap_or(usize::MAX));
                return self.answer_at_length(exchange, permit, status).await;
            }
            ApiCommand::Connections => {
                let connections = self.status.connections(permit.map(|_| exchange.uid));
                return self.answer_at_length(exchange, permit, connections).await;
            }
            ApiCommand::Lookup { host } => {
                format!("OK {}\n", lookup::lookup(node, &self.shared, host).await?)
            }
            ApiCommand::Resolve { host } => {
                let known = if self.shared.is_known(host).await? { "yes" } else { "no" };
                format!("OK {}\n", Resolved { known: known.into() })
            }
            ApiCommand::Reload => self.reloader.reload().await?,
            ApiCommand::Rekey => {
                format!(
                    "OK {}\n",
                    Rekeyed { tunnels: node.ask_all(WorkerCommand::Rekey).await.iter().sum() }
                )
            }
            ApiCommand::Puzzle { mode, bits } => self.set_puzzle(*mode, *bits).map(done)?,
            ApiCommand::Block { network, duration } => {
                let until = duration.map_or(Time::NEVER, |span| now() + span);
                node.defence().block(*network, until).map(done)?
            }
            ApiCommand::Unblock { network } => node.defence().unblock(*network).map(done)?,
        };
        exchange.answer(answer);
        Ok(())
    }

    /// For large answers, of which only a few are in memory at once.
    async fn answer_at_length(
        &self,
        exchange: &Exchange,
        permit: Option<&Permit>,
        value: impl Future<Output = impl Serialize>,
    ) -> Result<(), Refusal> {
        let _turn = match permit {
            Some(permit) => (Some(permit.turn.lock().await), self.statuses.acquire().await),
            None => (None, self.admin_statuses.acquire().await),
        };
        exchange.answer(json_answer(value.await));
        exchange.finish().await;
        Ok(())
    }

    fn set_puzzle(&self, mode: PuzzleMode, bits: Option<u8>) -> Result<(), Refusal> {
        if bits > Some(MAX_BITS) {
            return Err(Code::BadRequest.because(format!("a puzzle has at most {MAX_BITS} bits")));
        }
        let mode = match mode {
            PuzzleMode::Auto => minimalt_io::PuzzleMode::Auto,
            PuzzleMode::Always => minimalt_io::PuzzleMode::Always,
            PuzzleMode::Never => minimalt_io::PuzzleMode::Never,
        };
        self.node.defence().set_mode(mode, bits).map_err(|error| Code::Busy.because(error))
    }
}
