//! The API server: the daemon's application on each worker. It serves local sockets on the worker's
//! own thread.

mod acceptor;
mod command;
mod forwards;
mod incoming;
mod inventory;
mod journal;
mod listener;
mod outgoing;
mod pressure;
mod questions;
mod sessions;
mod snapshot;
mod tokens;

pub use command::Command;
pub use listener::ApiListener;
pub use snapshot::{SavedServer, SavingServer};

use crate::authorization::{Authorization, Review};
use crate::caller::Caller;
use crate::config::Policy;
use crate::session::Session;
use crate::shared::Shared;
use command::Migration;
use foldhash::HashMap;
use forwards::Forwards;
use journal::{Call, Outcome};
use minimalt_directory::SERVICE;
use minimalt_proto::{ConnectionKey, Incoming, MoveHint, Rejection, ResetCode, ServiceName, Time};
use minimalt_rpc::Refusal;
use minimalt_runtime::engine::{self, Application};
use pressure::Pressure;
use sessions::Sessions;
use std::net::SocketAddr;
use std::sync::Arc;
use tokens::Source;

/// The worker that takes the API's new sockets, and those of each `forward`.
pub const LISTENING_WORKER: usize = 0;

pub type Node = engine::Node<Command>;
pub type Core = engine::Core<Command>;

pub struct ApiServer {
    shared: Arc<Shared>,
    /// What this worker's connections have been checked against.
    policy: Arc<Policy>,
    listener: Option<ApiListener>,
    forwards: Forwards,
    sessions: Sessions,
    /// Connections that wait for an ACCEPT, each with the uid that offers its service.
    backlog: HashMap<ConnectionKey, (Incoming, u32)>,
    /// Callers with a key, while a daemon that has just started asks what is revoked.
    held_back: Option<Vec<Incoming>>,
    questions: questions::Arriving,
    pressure: Pressure,
}

fn has_lost_its_forward(session: &Session) -> bool {
    session.forward().is_some_and(|forward| forward.has_ended())
}

impl ApiServer {
    pub fn new(shared: Arc<Shared>, listener: Option<ApiListener>) -> Self {
        Self {
            policy: shared.policy.load_full(),
            listener,
            forwards: Forwards::default(),
            sessions: Sessions::new(shared.clone()),
            backlog: HashMap::default(),
            held_back: Some(Vec::new()),
            questions: Default::default(),
            pressure: Pressure::new(),
            shared,
        }
    }

    fn add_session(&mut self, core: &mut Core, key: ConnectionKey, session: Session) {
        self.pressure.count(session.holder, (core.index, key), core.now);
        self.sessions.insert(core, key, session);
    }

    fn record(&mut self, core: &Core, call: Call, outcome: Outcome) {
        self.sessions.journal.record((&self.policy, &self.shared.offers), core.now, call, outcome);
    }

    /// Gives a caller to a worker, or refuses it if that one is overloaded.
    fn pass(
        &mut self,
        core: &mut Core,
        worker: usize,
        caller: Caller,
        command: impl FnOnce(Caller) -> Command,
    ) {
        if worker == core.index {
            self.on_command(core, command(caller));
        } else if core.node.mailboxes[worker].is_full() {
            caller.refuse(&Refusal::overloaded());
        } else {
            core.node.send(worker, command(caller));
        }
    }

    /// Resets the connections that `policy` does not allow. Returns how many, besides those to
    /// revoked hosts.
    fn enforce(&mut self, core: &mut Core, policy: &Policy, keeps_authorities: bool) -> usize {
        core.endpoint.close_tunnels_to(|host| policy.is_revoked(host));
        let mut review = Review::new(policy, &self.shared.offers, keeps_authorities);
        let mut count = self.sessions.reset_where(core, |session| {
            has_lost_its_forward(session) || !review.allows(&session.authorization)
        });
        for &(Incoming { connection, service, user, .. }, uid) in self.backlog.values() {
            if !review.allows(&Authorization::Serving { service, user, uids: Some((uid, uid)) }) {
                core.endpoint.reset(connection, ResetCode::NotAllowed);
                count += 1;
            }
        }
        count
    }

    fn import_tunnel(
        &mut self,
        core: &mut Core,
        Migration { tunnel, sessions, policy }: Migration,
    ) {
        let new_keys = core.import_tunnel(tunnel);
        // News of a forward's end, or of a reload, may have missed it on its way.
        for (key, session) in sessions {
            if has_lost_its_forward(&session) {
                core.endpoint.reset(new_keys[&key], ResetCode::Aborted);
            }
            self.add_session(core, new_keys[&key], session);
        }
        let latest = self.shared.policy.load_full();
        if !Arc::ptr_eq(&policy, &latest) {
            self.enforce(core, &latest, latest.keeps_authorities_of(&policy));
        }
    }
}

impl Application for ApiServer {
    type Command = Command;

    fn on_ready(&mut self, event: &mio::event::Event) {
        match event.token().into() {
            Source::Session(key) => self.sessions.on_ready(key, event),
            Source::Descriptor(descriptor) => {
                self.listener.iter_mut().for_each(|listener| listener.on_ready(descriptor));
                self.forwards.on_ready(Some(descriptor));
            }
        }
    }

    fn on_command(&mut self, core: &mut Core, command: Command) {
        match command {
            Command::Connect(caller, route, options) => self.connect(core, caller, route, options),
            Command::Accept(caller, service, key) => {
                self.accept_from_backlog(core, caller, service, key)
            }
            Command::Withdrawn(key) => self.on_withdrawn(core, key),
            Command::Answer(key, answer) => questions::answer(core, key, &answer),
            Command::Resolved(incoming, place, address) => {
                self.admit_incoming(core, incoming, Some((place, address)))
            }
            Command::Reloaded(reply) => {
                let old = std::mem::replace(&mut self.policy, self.shared.policy.load_full());
                let new = self.policy.clone();
                let _ = reply.send(self.enforce(core, &new, new.keeps_authorities_of(&old)));
            }
            Command::AdmitHeldBack => {
                let callers = self.held_back.take().into_iter().flatten();
                callers.for_each(|incoming| self.admit_incoming(core, incoming, None));
            }
            Command::Connections(only, reply) => drop(reply.send(self.connections(core, only))),
            Command::ServiceCounts(reply) => drop(reply.send(self.service_counts())),
            Command::Call(caller, to) => self.on_connect(core, caller, &to),
            Command::Forward(listener, to, forward) => {
                self.forwards.add(&core.registry, listener, to, forward)
            }
            Command::ForwardEnded => {
                self.forwards.remove_ended(&core.registry);
                // As they would be if its own process carried them.
                self.sessions.reset_where(core, has_lost_its_forward);
            }
            Command::Evict(victim) => self.evict_for_another_worker(core, victim),
            Command::Migration(migration) => self.import_tunnel(core, *migration),
            Command::Drain => {
                self.listener.take().into_iter().for_each(ApiListener::close);
                self.questions.expire(&mut core.endpoint, Time::NEVER);
            }
        }
    }

    fn before_receive(&mut self, core: &mut Core) {
        self.listener.iter_mut().for_each(ApiListener::begin_turn);
        while let Some(listener) = &mut self.listener {
            let next = listener.next(core, self.pressure.limit, &mut self.sessions.scratch);
            self.shared.descriptors.set_has_excess_requests(listener.has_excess_requests());
            let Some((caller, request)) = next else { break };
            self.on_request(core, caller, request);
        }
        self.forwards.begin_turn();
        while let Some((caller, to)) = self.forwards.next() {
            self.on_connect(core, caller, &to);
        }
    }

    fn on_incoming(&mut self, core: &mut Core, incoming: Incoming) {
        let may_wait = incoming.user.is_some() && incoming.service.as_str() != SERVICE;
        match self.held_back.as_mut().filter(|_| may_wait) {
            Some(held_back) => held_back.push(incoming),
            None => self.admit_incoming(core, incoming, None),
        }
    }

    fn on_rejected(
        &mut self,
        core: &mut Core,
        service: ServiceName,
        peer: SocketAddr,
        why: Rejection,
    ) {
        self.record(core, Call { service, user: None, peer }, Outcome::Rejected(why));
    }

    fn on_changed(&mut self, core: &mut Core, key: ConnectionKey) {
        self.sessions.on_changed(core, key);
        self.on_backlog_changed(core, key);
        self.on_question_changed(core, key);
    }

    fn queued(&self) -> usize {
        self.sessions.queued()
    }

    fn before_send(&mut self, core: &mut Core) {
        self.sessions.run_queued(core);
    }

    fn after_send(&mut self, core: &mut Core) {
        self.sessions.update_sockets(core);
    }

    fn on_move_hint(&mut self, core: &mut Core, hint: MoveHint) {
        // Other threads know a connection in a backlog, or a question, by its worker.
        let Some(tunnel) = core.endpoint.export_tunnel(hint, |key| self.sessions.contains(key))
        else {
            return;
        };
        let take = |key| {
            let mut session = self.sessions.remove(core, key)?;
            session.socket.unwatch(&core.registry);
            Some((key, session))
        };
        let (sessions, policy) =
            (tunnel.held_connections().filter_map(take).collect(), self.policy.clone());
        core.send_tunnel(hint, tunnel, |tunnel| {
            Command::Migration(Box::new(Migration { tunnel, sessions, policy }))
        });
    }

    fn maintain(&mut self, core: &mut Core) {
        self.listener.iter_mut().for_each(|listener| listener.maintain(core));
        // In case an accept failed for want of descriptors, and its readiness was lost.
        self.forwards.on_ready(None);
        self.questions.expire(&mut core.endpoint, core.now);
        self.sessions.maintain(core);
        self.sessions.journal.maintain(&self.policy, &self.shared.offers);
        self.pressure.maintain(core, &self.shared.descriptors);
    }

    fn has_work(&self) -> bool {
        self.sessions.has_work()
            || self.forwards.has_work()
            || self.listener.as_ref().is_some_and(ApiListener::has_work)
    }
}
