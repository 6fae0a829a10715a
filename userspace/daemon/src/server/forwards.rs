//! The listeners of `minimalt forward` and of `[forward]`, whose callers' bytes pass through no
//! process but this one.

use super::acceptor::BatchedListener;
use super::tokens;
use crate::caller::{Caller, Forward};
use minimalt_api::Connect;
use minimalt_io::handover::Shared;
use mio::Registry;
use socket2::Socket;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

#[derive(Default)]
pub(super) struct Forwards(Vec<(BatchedListener, Arc<Connect>, Shared<Forward>)>);

impl Forwards {
    pub fn add(
        &mut self,
        registry: &Registry,
        listener: Socket,
        to: Connect,
        forward: Shared<Forward>,
    ) {
        match tokens::watch(registry, &listener) {
            Ok(()) => self.0.push((BatchedListener::new(listener), to.into(), forward)),
            Err(error) => forward.report(format!("the daemon cannot watch the listener: {error}")),
        }
    }

    pub fn remove_ended(&mut self, registry: &Registry) {
        for (acceptor, ..) in self.0.extract_if(.., |(.., forward)| forward.has_ended()) {
            // Closing would not do, while its owner holds the socket too.
            tokens::unwatch(registry, &acceptor.listener);
        }
    }

    /// `None` stands for all of them.
    pub fn on_ready(&mut self, descriptor: Option<RawFd>) {
        for (acceptor, ..) in &mut self.0 {
            acceptor.readable |=
                descriptor.is_none_or(|ready| ready == acceptor.listener.as_raw_fd());
        }
    }

    pub fn begin_turn(&mut self) {
        self.0.iter_mut().for_each(|(acceptor, ..)| acceptor.begin_turn());
    }

    pub fn has_work(&self) -> bool {
        self.0.iter().any(|(acceptor, ..)| acceptor.readable)
    }

    /// The next caller of this turn.
    pub fn next(&mut self) -> Option<(Caller, Arc<Connect>)> {
        self.0.iter_mut().find_map(|(acceptor, to, forward)| {
            let report = |error: &_| forward.report(format!("the daemon cannot accept: {error}"));
            let socket = acceptor.next()?.inspect_err(report).ok()?;
            Some((Caller::forwarded(socket, to.mode, forward), to.clone()))
        })
    }
}
