//! TAKEOVER: gives a successor the sockets, and waits while it makes itself ready. Traffic goes on
//! throughout.

use super::exchange::Exchange;
use super::messages::{Fixed, Offer, Progress, Surroundings, Verdict};
use super::reload::Reloader;
use super::status::StatusSource;
use crate::listeners::Listeners;
use crate::server::Node;
use anyhow::{Context, Result, ensure};
use minimalt_io::handover::{Channel, Descriptor};
use minimalt_proto::snapshot::FORMAT;
use minimalt_rpc::{Code, Refusal};
use minimalt_runtime::engine::WorkerCommand;
use minimalt_xdp::Attachments;
use nix::sys::socket::{getsockopt, sockopt};
use std::cell::Cell;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_blocking;

/// For the successor to load its gate and build its workers.
const PREPARE_TIMEOUT: Duration = Duration::from_secs(60);
/// The longest that a successor can hold traffic up, for a small snapshot.
pub(super) const STALL_TIMEOUT: Duration = Duration::from_secs(3);

/// Tells the successor to give up when it is dropped, unless it has been told to go ahead.
pub(super) struct VerdictSender {
    channel: Option<Channel>,
    pub reason: String,
}

impl VerdictSender {
    pub fn commit(mut self) -> io::Result<()> {
        self.channel.take().map_or(Ok(()), |channel| channel.send(&Verdict::Commit))
    }
}

impl Drop for VerdictSender {
    fn drop(&mut self) {
        let verdict = Verdict::Resume(std::mem::take(&mut self.reason));
        // Nothing else is ever sent there, so only a successor that has gone can miss it.
        if let Some(Err(error)) = self.channel.take().map(|channel| channel.send(&verdict)) {
            assert!(
                error.kind() == io::ErrorKind::UnexpectedEof,
                "cannot stop a successor: {error}"
            );
        }
    }
}

/// One that is ready for the snapshot.
pub(super) struct Successor {
    pub pid: u32,
    pub channel: Channel,
    pub verdict: VerdictSender,
    pub attachments: Attachments,
    pub failure: oneshot::Sender<anyhow::Error>,
}

pub(super) struct Offering {
    pub node: Arc<Node>,
    pub status: Rc<StatusSource>,
    pub reloader: Rc<Reloader>,
    pub listeners: Rc<Listeners>,
    /// `None` for a daemon inside a command.
    pub fixed: Option<Fixed>,
    pub is_draining: Rc<Cell<bool>>,
    pub ready: mpsc::Sender<Successor>,
}

impl Offering {
    /// If it succeeds, it never returns.
    pub async fn offer(&self, exchange: &Exchange) -> Result<(), Refusal> {
        // It is given every key, which is more than other admins may have.
        if ![0, nix::unistd::geteuid().as_raw()].contains(&exchange.uid) {
            return Err(
                Code::Denied.because("only root and the daemon's own account may take it over")
            );
        }
        let fixed = self
            .fixed
            .as_ref()
            .ok_or_else(|| Code::Denied.because("this daemon is part of a command"))?;
        self.status.has_attached.wait().await;
        let _turn = self.reloader.reloading.lock().await;
        if self.is_draining.get() {
            return Err(Code::Busy.because("the daemon is stopping"));
        }
        exchange.answer(format!("OK format={FORMAT}\n"));
        let Err(error) = self.serve(exchange, fixed).await;
        tracing::warn!("a take-over has failed, and this daemon carries on: {error:#}");
        Ok(())
    }

    async fn serve(&self, exchange: &Exchange, fixed: &Fixed) -> Result<std::convert::Infallible> {
        let (pid, xdp) = (
            getsockopt(&exchange.socket, sockopt::PeerCredentials)?.pid() as u32,
            &self.status.xdp,
        );
        exchange.flush().await?;
        let udp_sockets = self.node.ask_all(WorkerCommand::Socket).await.into_iter();
        let (channel, (near, far)) = (
            Channel::new(exchange.socket.get().try_clone()?.into(), STALL_TIMEOUT)?,
            UnixStream::pair()?,
        );
        let verdict = VerdictSender {
            channel: Some(Channel::new(near, STALL_TIMEOUT)?),
            reason: "it gave up waiting, or is stopping".into(),
        };
        let router_links =
            self.status.shared.router.as_ref().map(|router| router.copy_links()).transpose()?;
        channel.send(&Offer {
            fixed: fixed.clone(),
            config: self.reloader.origin.path.clone(),
            surroundings: Surroundings::own(),
            has_gate: xdp.has_gate(),
            log: Descriptor(io::stderr().as_fd().try_clone_to_owned()?),
            descriptors: crate::descriptors::table_size(),
            udp_sockets: udp_sockets
                .map(|socket| socket.map(Descriptor))
                .collect::<Result<_, _>>()?,
            listeners: self.listeners.copies()?,
            router_links: router_links
                .into_iter()
                .flatten()
                .map(|(index, link)| (index, Descriptor(link)))
                .collect(),
            verdict: Descriptor(far),
        })?;
        let mut byte = [0];
        let answered = tokio::time::timeout(PREPARE_TIMEOUT, exchange.socket.peek(&mut byte)).await;
        answered
            .ok()
            .with_context(|| format!("the successor was not ready in {PREPARE_TIMEOUT:?}"))??;
        let progress: Progress = channel
            .receive()
            .and_then(|message| message.decode())
            .context("the successor, whose own output has the reason")?;
        ensure!(progress == Progress::Prepared, "the successor is out of step");

        let (suspended, resumed, (failure, failed)) =
            (xdp.clone(), xdp.clone(), oneshot::channel());
        let hand_over = async {
            let attachments = spawn_blocking(move || suspended.suspend()).await??;
            let _ =
                self.ready.send(Successor { pid, channel, verdict, attachments, failure }).await;
            Err(failed.await?)
        };
        let outcome = hand_over.await;
        spawn_blocking(move || resumed.resume()).await?;
        outcome
    }
}
