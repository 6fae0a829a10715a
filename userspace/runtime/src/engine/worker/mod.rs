//! A worker owns some tunnels, and never waits for anything but work.

mod application;
mod calls;
mod capture;
mod core;
mod handshakes;
mod inbound;
mod links;
mod platform;
mod snapshot;
mod spin;

pub use self::core::Core;
pub use application::Application;
pub use snapshot::SavedWorker;
pub use spin::MAX_SPIN;
pub(crate) use spin::Spin;

use super::command::LookupReply;
use super::mailbox::Inbox;
use super::{Node, Report, WorkerCommand, WorkerParts, explained_refusal};
use calls::Calls;
use capture::Capture;
use inbound::Inbound;
use minimalt_io::{Port, WorkerIo};
use minimalt_proto::{Endpoint, Event, Identity, LookupId, MoveHint, PuzzleJob, Time};
use mio::{Events, Poll};
use platform::WorkerPlatform;
use slab::Slab;
use std::io;
use std::sync::Arc;
use std::time::Duration;

/// Also the longest sleep, since epoll's timeout does not count suspended time.
const MAINTAIN_EVERY: Duration = Duration::from_secs(1);
const SEND_RETRY: Duration = Duration::from_micros(100);
/// A server's name is looked up again once probes have failed for this long.
const SILENT_AFTER: Duration = Duration::from_millis(400);
const MAX_SILENT_REPORTED: usize = 256;
/// A client tries another port once UDP has failed for this long, and again after ever longer pauses.
const NEW_PORT_AFTER: Duration = Duration::from_secs(3);
const MAX_NEW_PORT_PAUSE: Duration = Duration::from_secs(60);
const COMMANDS_PER_TURN: usize = 256;
/// The application is given this many connections in a turn, or a quarter of those that wait. If it
/// served them all at once, each host would idle while the other works.
const MIN_CONNECTIONS_PER_TURN: usize = 10;

/// The sockets and the loop. Its [`Core`] and [`Application`] are apart, so that other tasks can
/// use those between turns.
pub struct Worker<A: Application> {
    poll: Poll,
    port: Port,
    inbox: Inbox<WorkerCommand<A::Command>>,
    calls: Calls,
    lookups: Slab<(LookupReply, Identity)>,
    capture: Capture,
    /// Tunnels to move at the end of this turn.
    move_hints: Vec<MoveHint>,
    flushed_at: Time,
    maintain_at: Time,
    /// When it may next take a new port for want of answers, and the pause before that.
    new_port: (Time, Duration),
    /// Puzzles that the solver's thread has.
    solving: Vec<PuzzleJob>,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Running,
    Pausing,
    Stopping,
}

pub(crate) struct Turn {
    /// Another is needed at once.
    pub more: bool,
    pub received_bytes: usize,
    pub woke_others: bool,
}

impl<A: Application> Worker<A> {
    pub fn new(
        node: Arc<Node<A::Command>>,
        parts: WorkerParts<A::Command>,
    ) -> io::Result<(Self, Core<A::Command>)> {
        let WorkerParts { index, io: WorkerIo { port, poll, table, routes, .. }, inbox } = parts;
        let (config, platform) =
            (node.protocol.clone(), Box::new(WorkerPlatform::new(&node, table, routes)));
        let core = Core {
            index,
            endpoint: Endpoint::for_worker(
                config,
                platform,
                node.bound_at,
                node.shared_state.clone(),
                index as u8,
            ),
            now: minimalt_io::now(),
            registry: poll.registry().try_clone()?,
            evicted: 0,
            links: Default::default(),
            inbound: Inbound::new(node.clone()),
            log_repaid_at: Time::ZERO,
            node,
        };
        let worker = Self {
            poll,
            port,
            inbox,
            calls: Calls::default(),
            lookups: Slab::new(),
            capture: Capture::default(),
            move_hints: Vec::new(),
            flushed_at: Time::ZERO,
            maintain_at: Time::ZERO,
            new_port: (Time::ZERO, Duration::ZERO),
            solving: Vec::new(),
            state: State::Running,
        };
        Ok((worker, core))
    }

    /// Runs on this thread until [`WorkerCommand::Stop`] or [`WorkerCommand::Pause`]. It polls for up
    /// to `spin` before it sleeps.
    pub fn run(
        &mut self,
        core: &mut Core<A::Command>,
        app: &mut A,
        spin: Duration,
    ) -> io::Result<()> {
        let (mut events, mut busy, mut spin) = (Events::with_capacity(1024), true, Spin::new(spin));
        self.state = State::Running;
        while self.state == State::Running || (self.state == State::Stopping && busy) {
            let awake = busy || core.precompute() || spin.pause(core.now);
            let wake_at = self.wake_at(core);
            self.wait(core, &mut events, if awake { Duration::ZERO } else { wake_at - core.now })?;
            let began = core.now;
            if busy || !events.is_empty() || began >= wake_at {
                let turn = self.turn(core, app, &events);
                busy = turn.more;
                spin.on_work(began, core.now, turn.received_bytes);
                spin.tune_waiting(&self.poll);
                if busy && turn.woke_others {
                    spin.yield_core(minimalt_io::now());
                }
            }
        }
        minimalt_sodium::wipe_stack();
        Ok(())
    }

    /// When it needs a turn even if no socket is ready.
    pub(crate) fn wake_at(&self, core: &Core<A::Command>) -> Time {
        let retry_at =
            if self.port.is_stalled() { self.flushed_at + SEND_RETRY } else { Time::NEVER };
        core.endpoint.deadline().min(self.maintain_at).min(retry_at)
    }

    pub(crate) fn wait(
        &mut self,
        core: &mut Core<A::Command>,
        events: &mut Events,
        timeout: Duration,
    ) -> io::Result<()> {
        match self.poll.poll(events, Some(timeout)) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => core.read_clock(),
        }
        Ok(())
    }

    /// Does a bounded share of each kind of work.
    pub(crate) fn turn(
        &mut self,
        core: &mut Core<A::Command>,
        app: &mut A,
        events: &Events,
    ) -> Turn {
        for event in events {
            match event.token() {
                token if token.0 < Port::FIRST_FREE_TOKEN => self.port.on_ready(token),
                _ => app.on_ready(event),
            }
        }
        let mut more = (0..COMMANDS_PER_TURN).all(|_| {
            self.inbox.next().map(|command| self.on_command(core, app, command)).is_some()
        });
        app.before_receive(core);
        let (Core { endpoint, inbound, index, now, .. }, mut received_bytes) = (&mut *core, 0);
        more |= self.port.receive(*now, |arrival, packet| {
            received_bytes += packet.len();
            self.capture.copy(arrival.origin.path, false, packet);
            inbound.on_packet(endpoint, arrival, packet);
        });
        more |= inbound.run_handshakes(*index, endpoint, &mut self.port);
        let queued = app.queued();
        let limit = queued + MIN_CONNECTIONS_PER_TURN.max(core.endpoint.events_waiting() / 4);
        while app.queued() < limit
            && let Some(event) = core.endpoint.next_event()
        {
            self.on_event(core, app, event);
        }
        let woke_others = app.queued() > queued;
        app.before_send(core);
        self.send(core);
        app.after_send(core);
        self.move_tunnels(core, app);
        core.endpoint.platform_mut::<WorkerPlatform>().table.settle();
        if core.now >= self.maintain_at {
            self.maintain(core, app);
        }
        more |= app.has_work() || core.endpoint.deadline() <= core.now;
        Turn { more, received_bytes, woke_others }
    }

    fn send(&mut self, core: &mut Core<A::Command>) {
        core.read_clock();
        match self.capture.is_on() {
            true => core.endpoint.poll(&mut self.capture.before(&mut self.port)),
            false => core.endpoint.poll(&mut self.port),
        }
        self.port.flush();
        self.flushed_at = core.now;
    }

    fn on_event(&mut self, core: &mut Core<A::Command>, app: &mut A, event: Event) {
        match event {
            Event::Incoming(incoming) => app.on_incoming(core, incoming),
            Event::Rejected { service, peer, why } => app.on_rejected(core, service, peer, why),
            Event::Changed(connection) => {
                self.calls.on_changed(&mut core.endpoint, connection);
                core.links.poll(&mut core.endpoint, connection);
                app.on_changed(core, connection);
            }
            Event::Found(id, result) => {
                let (reply, server) = self.lookups.remove(id.0 as usize);
                let explain = |failure| explained_refusal(&core.endpoint, failure, Some(server));
                let _ = reply.send(result.map_err(explain));
            }
            Event::Solve(job) => self.solve(core, job),
            Event::MoveHint(hint) => self.move_hints.push(hint),
            // If the mailbox is full the probe is lost, and its sender tries again.
            Event::ForwardProbe { worker, probe } => {
                _ = core.node.mailboxes[worker].try_send(WorkerCommand::Probe(probe))
            }
        }
    }

    fn solve(&mut self, core: &mut Core<A::Command>, job: PuzzleJob) {
        match core.node.solver.try_send((core.index, job)) {
            Ok(()) => self.solving.push(job),
            Err(_) => core.endpoint.solved(&job, None),
        }
    }

    pub(crate) fn on_command(
        &mut self,
        core: &mut Core<A::Command>,
        app: &mut A,
        command: WorkerCommand<A::Command>,
    ) {
        match command {
            WorkerCommand::Application(command) => app.on_command(core, command),
            WorkerCommand::Call(route, user, question, reply) => {
                self.calls.start(core, &route, user, question, reply)
            }
            WorkerCommand::Lookup(target, reply) => {
                let id = LookupId(self.lookups.insert((reply, target.identity)) as u64);
                core.endpoint.lookup(target, id);
            }
            WorkerCommand::OpenLink(route, service, link, on_datagram) => {
                let own = core
                    .node
                    .host_keys
                    .load()
                    .as_ref()
                    .map(|keys| Arc::new(keys.long_term().clone()));
                match core.connect(&route, service, own, true) {
                    Ok(key) => {
                        core.attach_link(key, link, on_datagram, Some(route.target().identity))
                    }
                    Err(refusal) => link.end(refusal),
                }
            }
            WorkerCommand::LinkReady(key) => core.links.poll(&mut core.endpoint, key),
            WorkerCommand::Redirect(target) => core.endpoint.redirect(&target),
            WorkerCommand::GiveUpOn(target) => core.endpoint.give_up_on(&target),
            WorkerCommand::Dialled(seen) => core.endpoint.note_seen(|path| seen.get(path).copied()),
            WorkerCommand::CloseRelayed => core.endpoint.close_relayed(),
            WorkerCommand::Probe(probe) => core.endpoint.answer_probe(probe),
            WorkerCommand::Packet(arrival, mut packet) => {
                core.inbound.on_packet(&mut core.endpoint, arrival, &mut packet)
            }
            WorkerCommand::Solved(job, solution) => {
                self.solving.retain(|other| *other != job);
                core.endpoint.solved(&job, solution);
            }
            WorkerCommand::Capture(sender) => self.capture.start(sender),
            WorkerCommand::NetworkChanged => self.on_network_changed(core),
            WorkerCommand::RouterRestarted => core.endpoint.router_restarted(),
            WorkerCommand::Blocked(networks) => core.endpoint.close_tunnels_from(|address| {
                networks.iter().any(|network| network.contains(&address))
            }),
            WorkerCommand::PortsClosed(peers) => core.endpoint.on_ports_closed(&peers),
            WorkerCommand::KeysRotated => self.maintain(core, app),
            WorkerCommand::Rekey(reply) => _ = reply.send(core.endpoint.rekey_all()),
            WorkerCommand::Report { max_tunnels, reply } => {
                drop(reply.send(self.report(core, max_tunnels)))
            }
            WorkerCommand::Socket(reply) => {
                drop(reply.send(self.port.udp_socket().try_clone_to_owned()))
            }
            WorkerCommand::Pause => self.state = State::Pausing,
            WorkerCommand::Drain => {
                self.calls.expire(&mut core.endpoint, Time::NEVER);
                core.endpoint.drain();
            }
            WorkerCommand::Stop => {
                self.state = State::Stopping;
                core.endpoint.close_all();
            }
        }
    }

    fn on_network_changed(&mut self, core: &mut Core<A::Command>) {
        let endpoint = &mut core.endpoint;
        endpoint.platform_mut::<WorkerPlatform>().sources.clear();
        self.port.on_network_changed();
        if let Some(site) = &core.node.site {
            self.port.set_router_takes_batches(site.takes_batches());
        }
        if endpoint.network_changed(false) && core.node.may_change_port {
            self.change_port(endpoint);
        }
    }

    fn change_port(&mut self, endpoint: &mut Endpoint) {
        match self.port.change_port() {
            Ok(()) => _ = endpoint.network_changed(true),
            Err(error) => tracing::warn!("cannot take a new port: {error}"),
        }
    }

    fn change_port_if_stuck(&mut self, core: &mut Core<A::Command>) {
        let (due, pause) = self.new_port;
        if !core.node.may_change_port || !core.endpoint.wants_new_port(NEW_PORT_AFTER) {
            // A search that a new port has restarted is too young to count.
            self.new_port.1 = if core.now > due + NEW_PORT_AFTER { Duration::ZERO } else { pause };
        } else if core.now >= due {
            let pause = (2 * pause).clamp(NEW_PORT_AFTER, MAX_NEW_PORT_PAUSE);
            self.new_port = (core.now + pause, pause);
            self.change_port(&mut core.endpoint);
        }
    }

    fn move_tunnels(&mut self, core: &mut Core<A::Command>, app: &mut A) {
        let is_overloaded = core.endpoint.is_nearly_full() || core.inbound.handshakes.has_backlog();
        core.node.steering.set_overloaded(core.index as u8, is_overloaded);
        while let Some(hint) = self.move_hints.pop() {
            let is_full = core.node.mailboxes[usize::from(hint.worker)].is_full();
            if !is_full && !core.node.steering.is_overloaded(hint.worker) {
                app.on_move_hint(core, hint);
            }
        }
    }

    fn maintain(&mut self, core: &mut Core<A::Command>, app: &mut A) {
        self.maintain_at = core.now + MAINTAIN_EVERY;
        core.endpoint.maintain();
        self.change_port_if_stuck(core);
        let closed = Arc::new(self.port.take_closed_ports());
        // ICMP comes to any worker's socket.
        for mailbox in core.node.mailboxes.iter().filter(|_| !closed.is_empty()) {
            mailbox.try_send(WorkerCommand::PortsClosed(closed.clone()));
        }
        core.inbound.forwarder.forget_old(core.now);
        self.calls.expire(&mut core.endpoint, core.now);
        app.maintain(core);
        minimalt_sodium::wipe_stack();
    }

    fn report(&self, core: &Core<A::Command>, max_tunnels: usize) -> Report {
        let Core { endpoint, inbound, evicted, .. } = core;
        let (buffered_bytes, reserved_bytes) = endpoint.memory();
        let (mut protocol, mut port) = (endpoint.counters(), self.port.counters());
        protocol.connections_evicted += evicted;
        port += inbound.forwarder.counters;
        Report {
            protocol,
            port,
            tunnel_count: endpoint.tunnel_count(),
            tunnels: endpoint.tunnels().take(max_tunnels).collect(),
            connections: endpoint.connection_count().saturating_sub(core.links.count()),
            silent_servers: endpoint
                .silent_servers(SILENT_AFTER)
                .take(MAX_SILENT_REPORTED)
                .collect(),
            buffered_bytes,
            reserved_bytes,
            pooled_bytes: endpoint.pooled_bytes(),
            first_packets_shed: inbound.handshakes.shed,
            capture_dropped: self.capture.dropped,
        }
    }
}
