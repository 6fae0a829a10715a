//! The worker's application in a library: connections and listeners that tasks hold.

use crate::engine::{Application, Core};
use foldhash::HashMap;
use minimalt_directory::Settings;
use minimalt_proto::{
    ConnectionKey, Delivery, Endpoint, Framing, Identity, Incoming, Rejection, ResetCode,
    SendState, ServiceName, Time,
};
use std::collections::{HashSet, VecDeque};
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;
use tokio::sync::Notify;

const MAX_BACKLOG: usize = 4096;
/// How long a dropped connection has to deliver what was written, as on TCP.
pub(crate) const LINGER: Duration = Duration::from_secs(60);

/// Who may call a service.
#[derive(Debug, Clone)]
pub enum Allow {
    Anyone,
    /// Any caller that proves a key. The service finds it in the `user` field.
    AnyKey,
    Keys(HashSet<Identity>),
}

pub(crate) struct Service {
    pub allow: Allow,
    pub backlog: VecDeque<Incoming>,
    pub arrived: Arc<Notify>,
}

/// What the worker knows of a connection's two halves.
#[derive(Default)]
pub(crate) struct Handle {
    /// The user that called, or that this end called as.
    pub user: Option<Identity>,
    pub takes_datagrams: bool,
    pub finished: bool,
    pub sender_dropped: bool,
    pub receiver_dropped: bool,
    pub reader: Option<Waker>,
    pub writer: Option<Waker>,
    pub linger_until: Option<Time>,
}

impl Handle {
    /// Returns how many tasks were waiting.
    pub fn wake(&mut self) -> usize {
        [self.reader.take(), self.writer.take()].into_iter().flatten().map(Waker::wake).count()
    }
}

#[derive(Default)]
pub(crate) struct Handles {
    pub connections: HashMap<ConnectionKey, Handle>,
    pub services: HashMap<ServiceName, Service>,
    pub names: Arc<Settings>,
    /// Tasks that this turn has given work to.
    pub woken: usize,
}

/// Until the service has accepted, a reset would take the acknowledged bytes with it.
fn is_delivered(endpoint: &mut Endpoint, key: ConnectionKey) -> bool {
    endpoint.poll_flush(key) == SendState::Flushed && endpoint.status(key).session.is_some()
}

impl Handles {
    pub fn get(&mut self, key: ConnectionKey) -> &mut Handle {
        self.connections.get_mut(&key).expect("a handle outlives its halves")
    }

    /// Resets or releases a connection whose sender was dropped, once its bytes are delivered.
    pub fn close_if_done(&mut self, core: &mut Core<Infallible>, key: ConnectionKey) {
        let (handle, endpoint) = (self.get(key), &mut core.endpoint);
        if !handle.sender_dropped || (handle.finished && !handle.receiver_dropped) {
            return;
        }
        let is_done = core.now >= *handle.linger_until.get_or_insert(core.now + LINGER)
            || endpoint.status(key).failure.is_some()
            || (is_delivered(endpoint, key)
                && (!handle.finished
                    || endpoint.deliver(key, Framing::Raw, |_| 0) != Delivery::Waiting));
        if is_done && handle.receiver_dropped {
            self.connections.remove(&key);
            endpoint.release(key);
        } else if is_done {
            endpoint.reset(key, ResetCode::Aborted);
        }
    }

    /// Whether closing the tunnels would lose nothing that was written.
    pub fn is_all_delivered(&self, endpoint: &mut Endpoint) -> bool {
        self.connections.iter().all(|(key, handle)| {
            endpoint.status(*key).failure.is_some()
                || (handle.linger_until.is_none() && is_delivered(endpoint, *key))
        })
    }

    /// Ends the connections and tunnels of the keys that these revoke.
    pub fn set_names(&mut self, core: &mut Core<Infallible>, names: Arc<Settings>) {
        core.endpoint.close_tunnels_to(|host| names.trust.is_revoked(host));
        let open = self.connections.iter().map(|(key, handle)| (*key, handle.user));
        let waiting = self.services.values().flat_map(|service| &service.backlog);
        for (key, user) in open.chain(waiting.map(|it| (it.connection, it.user))) {
            if user.is_some_and(|user| names.trust.is_revoked(&user)) {
                core.endpoint.reset(key, ResetCode::Revoked);
            }
        }
        self.names = names;
    }

    fn enqueue(&mut self, incoming: Incoming) -> Result<(), ResetCode> {
        let service = self.services.get_mut(&incoming.service).ok_or(ResetCode::NoSuchService)?;
        match (&service.allow, incoming.user) {
            (_, Some(user)) if self.names.trust.is_revoked(&user) => {
                return Err(ResetCode::Revoked);
            }
            (Allow::Anyone, _) | (Allow::AnyKey, Some(_)) => {}
            (Allow::Keys(keys), Some(user)) if keys.contains(&user) => {}
            _ => return Err(ResetCode::NotAllowed),
        }
        if service.backlog.len() >= MAX_BACKLOG {
            return Err(ResetCode::Busy);
        }
        service.backlog.push_back(incoming);
        service.arrived.notify_waiters();
        self.woken += 1;
        Ok(())
    }
}

impl Application for Handles {
    type Command = Infallible;

    fn on_command(&mut self, _: &mut Core<Infallible>, command: Infallible) {
        match command {}
    }

    fn on_incoming(&mut self, core: &mut Core<Infallible>, incoming: Incoming) {
        if let Err(code) = self.enqueue(incoming) {
            core.endpoint.refuse(incoming.connection, code);
        }
    }

    fn on_rejected(
        &mut self,
        core: &mut Core<Infallible>,
        service: ServiceName,
        peer: SocketAddr,
        why: Rejection,
    ) {
        if core.may_log() {
            let claimed = why.claimed_user().map(tracing::field::display);
            tracing::info!(%service, %peer, claimed, "refused: {why}");
        }
    }

    fn on_changed(&mut self, core: &mut Core<Infallible>, key: ConnectionKey) {
        let Some(handle) = self.connections.get_mut(&key) else { return };
        if !handle.takes_datagrams || handle.receiver_dropped {
            core.endpoint.take_datagrams(key, |_, _| true);
        }
        self.woken += handle.wake();
        self.close_if_done(core, key);
    }

    fn queued(&self) -> usize {
        self.woken
    }

    fn after_send(&mut self, _: &mut Core<Infallible>) {
        self.woken = 0;
    }

    fn maintain(&mut self, core: &mut Core<Infallible>) {
        let is_due = |handle: &Handle| handle.linger_until.is_some_and(|until| core.now >= until);
        let due = self.connections.iter().filter(|(_, handle)| is_due(handle)).map(|(key, _)| *key);
        due.collect::<Vec<_>>().into_iter().for_each(|key| self.close_if_done(core, key));
        for service in self.services.values_mut() {
            service.backlog.retain(|Incoming { connection, .. }| {
                let has_failed = core.endpoint.status(*connection).failure.is_some();
                if has_failed {
                    core.endpoint.release(*connection);
                }
                !has_failed
            });
        }
    }
}
