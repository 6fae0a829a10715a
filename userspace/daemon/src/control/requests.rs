//! Answers what the workers pass to the control plane.

use super::quotas::{Permit, Quotas};
use super::reload::Reloader;
use super::status::StatusSource;
use super::{capture, files, forward, lookup};
use crate::caller::{Caller, until_closed};
use crate::config::{Allow, key_file};
use crate::server::{Command, Node};
use crate::shared::{ControlRequest, Shared};
use minimalt_api::reply::{Rekeyed, Resolved};
use minimalt_api::{ApiCommand, PuzzleMode};
use minimalt_directory::LocalDirectory;
use minimalt_io::now;
use minimalt_proto::Time;
use minimalt_proto::wire::puzzle::MAX_BITS;
use minimalt_rpc::{Code, Refusal};
use minimalt_runtime::engine::{WorkerCommand, parse_service};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::Semaphore;

const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// A full status is large, so only a few are built at once.
const MAX_STATUSES: usize = 4;

pub(super) struct Requests {
    pub node: Arc<Node>,
    pub shared: Arc<Shared>,
    pub status: Rc<StatusSource>,
    pub reloader: Rc<Reloader>,
    quotas: Quotas,
    statuses: Semaphore,
    admin_statuses: Semaphore,
    captures: Semaphore,
}

/// If the application has gone or does not read, there is nobody to tell.
async fn reply(stream: &mut UnixStream, text: &str) {
    let _ = tokio::time::timeout(WRITE_TIMEOUT, stream.write_all(text.as_bytes())).await;
}

impl Requests {
    pub fn new(
        node: Arc<Node>,
        shared: Arc<Shared>,
        status: StatusSource,
        reloader: Reloader,
    ) -> Self {
        Self {
            node,
            shared,
            status: Rc::new(status),
            reloader: Rc::new(reloader),
            quotas: Quotas::default(),
            statuses: Semaphore::new(MAX_STATUSES),
            admin_statuses: Semaphore::new(MAX_STATUSES),
            captures: Semaphore::new(1),
        }
    }

    pub async fn answer(self: Rc<Self>, request: ControlRequest) {
        match request {
            // Nobody can keep an admin from looking, blocking or reloading.
            ControlRequest::Command(caller, command)
                if self.shared.policy.load().is_admin(caller.uid) =>
            {
                self.on_command(caller, command, None).await
            }
            ControlRequest::Command(caller, command) => {
                match self.quotas.admit(caller.uid) {
                    None => caller.refuse(&Refusal::overloaded()),
                    Some(_) if command.needs_admin() => caller.refuse(&Code::Denied.because(
                        format!("uid {} is not among the daemon's admin_uids", caller.uid),
                    )),
                    permit => self.on_command(caller, command, permit).await,
                }
            }
            ControlRequest::Resolve(caller, host, options) => {
                let Some(_permit) = self.quotas.admit(caller.uid) else {
                    return caller.refuse(&Refusal::overloaded());
                };
                match self.shared.resolver.find(&host).await {
                    Ok(route) => {
                        let worker = self.node.choose_worker(route.target(), options.own_tunnel);
                        self.node.send(worker, Command::Connect(caller, route, options));
                    }
                    Err(miss) => caller.refuse(&miss.refusal),
                }
            }
            ControlRequest::Target { worker, incoming, place, permit: _permit } => {
                let address = self.shared.targets.resolve(&place).await;
                self.node.send(worker, Command::Resolved(incoming, place, address));
            }
            ControlRequest::Question { worker, connection, asker, question, permit: _permit } => {
                let answer = self.shared.directory.clone().answer(asker, question).await;
                self.node.send(worker, Command::Answer(connection, answer));
            }
        }
    }

    /// An admin has no `permit`.
    async fn on_command(
        &self,
        Caller { socket, uid, .. }: Caller,
        command: ApiCommand,
        permit: Option<Permit>,
    ) {
        let Ok(mut stream) = UnixStream::from_std(socket.into()) else { return };
        let (node, done) = (&self.node, |()| "OK\n".to_owned());
        let demoted = self.reloader.until_denied(|policy| policy.is_admin(uid));
        let answer = match command {
            ApiCommand::Listen { service, allow } => {
                match self.listen(&mut stream, uid, &service, allow.into()).await {
                    Ok(()) => return,
                    Err(refusal) => Err(refusal),
                }
            }
            ApiCommand::Status { max_tunnels } => {
                let _turn = match &permit {
                    Some(permit) => (Some(permit.turn.lock().await), self.statuses.acquire().await),
                    None => (None, self.admin_statuses.acquire().await),
                };
                let status = self.status.status(max_tunnels.unwrap_or(usize::MAX)).await;
                let json = serde_json::to_string(&{ status }).expect("its keys are strings");
                return reply(&mut stream, &format!("OK\n{json}\n")).await;
            }
            ApiCommand::Forward(to) => match parse_service(&to.service) {
                Ok(_) => return forward::forward(node, stream, uid, to, demoted).await,
                Err(refusal) => Err(refusal),
            },
            ApiCommand::Capture => match self.captures.try_acquire() {
                Ok(_only) => {
                    return tokio::select! { () = capture::capture(node, stream) => {}, () = demoted => {} };
                }
                Err(_) => Err(Code::Busy.because("another capture is running")),
            },
            ApiCommand::Lookup { host } => {
                lookup::lookup(node, &self.shared, &host).await.map(|words| format!("OK {words}\n"))
            }
            ApiCommand::Resolve { host } => {
                lookup::is_known(&self.shared, &host).await.map(|known| {
                    format!("OK {}\n", Resolved { known: if known { "yes" } else { "no" }.into() })
                })
            }
            ApiCommand::Reload => self.reloader.reload().await,
            ApiCommand::Rekey => Ok(format!(
                "OK {}\n",
                Rekeyed { tunnels: node.ask_all(WorkerCommand::Rekey).await.iter().sum() }
            )),
            ApiCommand::Puzzle { mode, bits } => self.set_puzzle(mode, bits).map(done),
            ApiCommand::Block { network, duration } => node
                .defence()
                .block(network, duration.map_or(Time::NEVER, |span| now() + span))
                .map(done),
            ApiCommand::Unblock { network } => node.defence().unblock(network).map(done),
        };
        reply(&mut stream, &answer.unwrap_or_else(|refusal| refusal.to_line())).await;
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

    /// Offers a service until the socket closes, or a reload forbids it.
    async fn listen(
        &self,
        stream: &mut UnixStream,
        uid: u32,
        service: &str,
        entries: Arc<[String]>,
    ) -> Result<(), Refusal> {
        let (service, policy) = (parse_service(service)?, self.shared.policy.load_full());
        if self.node.identity().is_none() {
            return Err(Code::Denied.because(
                "this daemon has no key, so nobody can call it; set `key` in its configuration",
            ));
        }
        // The daemon may be able to read files that the caller cannot.
        if !policy.is_admin(uid) && entries.iter().any(|entry| key_file(entry.trim()).is_some()) {
            return Err(Code::Denied.because("only admins may name a file; list the keys instead"));
        }
        let listed = entries.clone();
        let allow = files::read(move || Allow::parse(&listed, &policy.folder)).await;
        let allow = allow.map_err(|error| Code::BadRequest.because(format!("{error:#}")))?;
        self.shared.offers.open(&self.shared.policy.load(), service, uid, (entries, allow))?;
        reply(stream, "OK\n").await;
        let denied = self.reloader.until_denied(|policy| policy.may_offer(&service, uid));
        tokio::select! { () = until_closed(stream) => {}, () = denied => {} }
        for queued in self.shared.offers.withdraw(&service) {
            self.node.send(queued.worker, Command::Withdrawn(queued.connection));
        }
        Ok(())
    }
}
