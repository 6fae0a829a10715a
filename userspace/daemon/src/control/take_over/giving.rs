//! The old daemon's side. Nothing here waits asynchronously, so no other task runs meanwhile.

use super::snapshot;
use crate::caller::has_hung_up;
use crate::control::messages::Progress;
use crate::control::offering::{STALL_TIMEOUT, Successor, VerdictSender};
use crate::control::reload::notify;
use crate::control::requests::Requests;
use crate::control::workers::{Paused, Workers};
use crate::shared::ControlRequest;
use anyhow::{Context, Result, anyhow, ensure};
use minimalt_io::handover::Channel;
use minimalt_io::now;
use minimalt_proto::Time;
use minimalt_xdp::Attachments;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use sd_notify::NotifyState;
use std::io::{self, ErrorKind::TimedOut};
use std::rc::Rc;
use std::time::Duration;
use tokio::sync::mpsc;

/// A successor has a second more for each this many bytes of the snapshot.
const BYTES_PER_SECOND: usize = 10 << 20;
/// For the successor to put its gate in place.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(30);

fn transfer(
    channel: &Channel,
    requests: &Requests,
    workers: &Workers,
    rest: (Attachments, Time),
) -> Result<()> {
    let len = snapshot::send(channel, requests, &workers.paused, rest)?;
    channel.set_timeout(STALL_TIMEOUT + Duration::from_secs((len / BYTES_PER_SECOND) as u64))?;
    ensure!(channel.receive()?.decode::<Progress>()? == Progress::Restored, "it is out of step");
    ensure!(!has_hung_up(channel), "it hung up");
    Ok(())
}

/// It holds a copy of every socket, so while it lives no application sees this daemon close one.
fn end_if_stalled(pid: u32, channel: &Channel, error: &anyhow::Error) {
    let is_stall = error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == TimedOut);
    // The id is 0 for a process in another pid namespace.
    if is_stall
        && pid != 0
        && !has_hung_up(channel)
        && let Err(error) = kill(Pid::from_raw(pid as i32), Signal::SIGKILL)
    {
        tracing::warn!(pid, "cannot end the successor, which holds connections open: {error}");
    }
}

/// Wipes the keys, lets the successor start, and exits.
fn retire(
    requests: &Requests,
    workers: &mut Workers,
    (pid, channel, verdict): (u32, Channel, VerdictSender),
) -> ! {
    notify(&[NotifyState::MainPid(pid)]);
    let erase = |one: Paused| {
        one.core.endpoint.erase();
        (one.worker, one.server)
    };
    let sockets = Vec::from_iter(workers.paused.drain(..).map(erase));
    requests.node.erase_keys();
    minimalt_sodium::wipe_stack();
    let committed = verdict.commit();
    // Until now, an application would not have seen the successor close its socket.
    drop(sockets);
    // The successor hangs up once it has the gate. Leaving a dispatcher sooner would detach that.
    let waited = channel.set_timeout(ATTACH_TIMEOUT).and_then(|()| channel.receive());
    if waited.is_err_and(|error| error.kind() == TimedOut) {
        tracing::error!(
            pid,
            "the successor has the keys, but is not ready after {ATTACH_TIMEOUT:?}"
        );
    }
    requests.status.xdp.close();
    match &committed {
        Ok(()) => tracing::info!(pid, "handed over"),
        Err(error) => tracing::error!("the successor failed after the keys were wiped: {error}"),
    }
    crate::logging::flush();
    // Without destructors, which would remove the socket files.
    std::process::exit(committed.is_err().into())
}

/// It returns only if the successor has failed, and the workers then run again.
pub(in crate::control) fn hand_over(
    successor: Successor,
    (requests, inbox): (&Rc<Requests>, &mut mpsc::Receiver<ControlRequest>),
    workers: &mut Workers,
    is_draining: bool,
) -> Result<()> {
    let Successor { pid, channel, mut verdict, attachments, failure } = successor;
    if is_draining {
        let _ = failure.send(anyhow!("this daemon is stopping"));
        return Ok(());
    }
    let paused_at = now();
    workers.pause(&requests.node)?;
    while let Ok(request) = inbox.try_recv() {
        requests.take(request);
    }
    match transfer(&channel, requests, workers, (attachments, paused_at)).context("the successor") {
        Ok(()) => retire(requests, workers, (pid, channel, verdict)),
        Err(error) => {
            verdict.reason = format!("{error:#}");
            // Before any packet leaves, or a successor could take this daemon's death for a commit.
            drop(verdict);
            end_if_stalled(pid, &channel, &error);
            minimalt_sodium::wipe_stack();
            let _ = failure.send(error);
            workers.run()
        }
    }
}
