//! A worker: one thread that owns some tunnels and their applications' sockets, and never waits for
//! anything but work.

mod agenda;
mod buffers;
mod calls;
mod forwards;
mod framing;
mod greeting;
mod grounds;
mod handshakes;
mod incoming;
mod mail;
mod migration;
mod packets;
mod platform;
mod proxy;
mod session;
mod shares;
mod spin;
mod tap;

pub use framing::FrameParser;
pub use greeting::Door;
pub use migration::Migration;

use crate::config::Policy;
use crate::shared::{Mail, Shared};
use agenda::Agenda;
use anyhow::Result;
use buffers::Scratch;
use calls::Call;
use foldhash::HashMap;
use greeting::Greeting;
use grounds::Grounds;
use handshakes::Handshakes;
use minimalt_io::{Port, Routes, TunnelTable, now};
use minimalt_proto::{
    Config, ConnectionKey, Endpoint, Event, Failure, Found, Incoming, MoveHint, ResetCode,
    SharedState, Time,
};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use packets::Stragglers;
use platform::WorkerPlatform;
use session::Session;
use shares::Shares;
use slab::Slab;
use slotmap::SecondaryMap;
use std::collections::VecDeque;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;
use tap::Tap;
use tokio::sync::oneshot;

const DOOR_TOKEN: Token = Token(Port::FIRST_FREE_TOKEN);
const FIRST_SLOT_TOKEN: usize = Port::FIRST_FREE_TOKEN + 1;
/// Also the longest sleep, since epoll's timeout does not count suspended time.
const TIDY_INTERVAL: Duration = Duration::from_secs(1);
const SEND_RETRY: Duration = Duration::from_micros(100);

/// An application's socket.
#[expect(clippy::large_enum_variant, reason = "nearly all are sessions")]
enum Slot {
    Greeting(Greeting),
    Session(Session),
    Listener(forwards::Listener),
}

/// Where a connection that this worker holds has got to.
#[derive(Clone, Copy)]
enum ConnectionOwner {
    Slot(usize),
    /// With the uid that offers its service.
    Backlog(Incoming, u32),
    /// The daemon itself is the application.
    Call,
}

struct Turn {
    more: bool,
    /// Bytes of packets.
    received: usize,
    /// An application has something new to act on.
    gave_work: bool,
}

pub struct Setup {
    pub index: usize,
    pub shared: Arc<Shared>,
    pub config: Config,
    pub ledger: Arc<SharedState>,
    pub routes: Routes,
    pub table: TunnelTable,
    pub port: Port,
    pub bound_at: Time,
    pub poll: Poll,
    pub mail: Receiver<Box<Mail>>,
    /// One worker takes the API's new sockets.
    pub door: Option<Door>,
    pub may_change_port: bool,
    pub spin: Duration,
}

pub struct Worker {
    index: usize,
    shared: Arc<Shared>,
    policy: Arc<Policy>,
    endpoint: Endpoint,
    port: Port,
    poll: Poll,
    mail: Receiver<Box<Mail>>,
    door: Option<Door>,
    may_change_port: bool,
    handshakes: Handshakes,
    /// Tunnels to move at the end of this turn.
    misplaced: Vec<MoveHint>,
    stragglers: Stragglers,
    slots: Slab<Slot>,
    holders: SecondaryMap<ConnectionKey, ConnectionOwner>,
    agenda: Agenda,
    /// Connections to reset if they have not ended by then.
    doomed: VecDeque<(Time, ConnectionKey)>,
    orphans: VecDeque<(Time, ConnectionKey)>,
    shares: Shares,
    /// The slots of greetings that have more to read.
    greeted: Vec<usize>,
    lookups: Slab<oneshot::Sender<Result<Box<Found>, Failure>>>,
    calls: HashMap<ConnectionKey, Call>,
    tap: Tap,
    /// The slots of listeners that may have callers.
    calling: Vec<usize>,
    listeners: Vec<usize>,
    scratch: Scratch,
    now: Time,
    flushed_at: Time,
    tidy_at: Time,
    log_repaid_at: Time,
    /// The worker that gets the next connection that wants its own tunnel.
    next_worker: usize,
    stopping: bool,
}

impl Worker {
    pub fn run(setup: Setup) -> Result<()> {
        let Setup {
            index,
            shared,
            config,
            ledger,
            routes,
            table,
            port,
            bound_at,
            poll,
            mail,
            door,
            may_change_port,
            spin,
        } = setup;
        if let Some(door) = &door {
            poll.registry().register(
                &mut SourceFd(&door.as_raw_fd()),
                DOOR_TOKEN,
                Interest::READABLE,
            )?;
        }
        let platform = WorkerPlatform::new(shared.clone(), table, port.address().ip(), routes);
        let mut worker = Self {
            endpoint: Endpoint::for_worker(
                config,
                Box::new(platform),
                bound_at,
                ledger,
                index as u8,
            ),
            policy: shared.policy.load_full(),
            calls: HashMap::default(),
            tap: Tap::default(),

            calling: Vec::new(),
            listeners: Vec::new(),
            index,
            shared,
            port,
            poll,
            mail,
            door,
            may_change_port,
            handshakes: Handshakes::new(),
            misplaced: Vec::new(),
            stragglers: Stragglers::default(),
            slots: Slab::new(),
            holders: SecondaryMap::new(),
            agenda: Agenda::default(),
            doomed: VecDeque::new(),
            orphans: VecDeque::new(),
            shares: Shares::default(),
            greeted: Vec::new(),
            lookups: Slab::new(),
            scratch: Scratch::new(),
            now: now(),
            flushed_at: Time::ZERO,
            tidy_at: Time::ZERO,
            log_repaid_at: Time::ZERO,
            next_worker: 0,
            stopping: false,
        };

        let (mut events, mut busy, mut spin) =
            (Events::with_capacity(1024), true, spin::Spin::new(spin));
        while busy || !worker.stopping {
            let awake = busy || worker.endpoint.precompute() || spin.pause(worker.now);
            let retry_at =
                if worker.port.is_stalled() { worker.flushed_at + SEND_RETRY } else { Time::NEVER };
            let wake_at = worker.endpoint.deadline().min(worker.tidy_at).min(retry_at);
            let timeout = if awake { Duration::ZERO } else { wake_at - worker.now };
            match worker.poll.poll(&mut events, Some(timeout)) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    return Err(error.into());
                }
                _ => worker.read_clock(),
            }
            let began = worker.now;
            if busy || !events.is_empty() || began >= wake_at {
                let turn = worker.turn(&events);
                busy = turn.more;
                spin.on_work(began, worker.now, turn.received);
                spin.tune_waiting(&worker.poll);
                if busy && turn.gave_work {
                    spin.give_way(now());
                }
            }
        }
        Ok(())
    }

    /// Does a bounded share of each kind of work.
    fn turn(&mut self, events: &Events) -> Turn {
        for event in events {
            match event.token() {
                DOOR_TOKEN => self.door.iter_mut().for_each(Door::on_ready),
                Token(token @ FIRST_SLOT_TOKEN..) => {
                    self.on_socket_ready(token - FIRST_SLOT_TOKEN, event)
                }
                token => self.port.on_ready(token),
            }
        }
        while let Some(slot) = self.greeted.pop() {
            self.continue_greeting(slot);
        }
        let mut more = self.read_mail() | self.admit_callers() | self.admit_forwarded();
        let (received, more_packets) = self.receive_packets();
        more |= more_packets;
        let gave_work = self.take_events();
        self.run_sessions();
        self.read_clock();
        match self.tap.is_on() {
            true => self.endpoint.poll(&mut self.tap.before(&mut self.port)),
            false => self.endpoint.poll(&mut self.port),
        }
        self.port.flush();
        self.flushed_at = self.now;
        self.tend_sockets();
        self.migrate();
        self.endpoint.platform_mut::<WorkerPlatform>().table.settle();
        if self.now >= self.tidy_at {
            self.tidy();
        }
        more |= !self.agenda.is_empty() || self.endpoint.deadline() <= self.now;
        Turn { more, received, gave_work }
    }

    fn read_clock(&mut self) {
        self.now = now();
        self.endpoint.set_time(self.now);
    }

    fn on_socket_ready(&mut self, slot: usize, event: &mio::event::Event) {
        match self.slots.get_mut(slot) {
            Some(Slot::Listener(_)) if self.calling.contains(&slot) => {}
            Some(Slot::Listener(_)) => self.calling.push(slot),
            // It may evict a socket whose event is still to come.
            Some(Slot::Greeting(_)) => self.greeted.push(slot),
            Some(Slot::Session(session)) => {
                let urgency = session.on_ready(event);
                self.schedule(slot, urgency);
            }
            None => {}
        }
    }

    fn on_event(&mut self, event: Event) {
        match event {
            Event::Incoming(incoming) => self.on_incoming(incoming),
            Event::AuthenticationFailed { service, claimed, peer } => {
                if self.may_log() {
                    tracing::info!(%service, %peer, %claimed, "refused: {}", Failure::Refused(ResetCode::BadAuthenticator));
                }
            }
            Event::Changed(connection) => match self.holders.get(connection) {
                Some(ConnectionOwner::Slot(slot)) => self.on_session_changed(*slot),
                Some(ConnectionOwner::Backlog(incoming, _)) => self.on_backlog_changed(*incoming),
                Some(ConnectionOwner::Call) => self.advance_call(connection),
                None => {}
            },
            Event::Found(ticket, result) => {
                drop(self.lookups.remove(ticket.0 as usize).send(result))
            }
            Event::Solve(job) => {
                if self.shared.solver.try_send((self.index, job)).is_err() {
                    self.endpoint.solved(&job, None);
                }
            }
            Event::MoveHint(tunnel) => self.misplaced.push(tunnel),
            // If the mailbox is full the probe is lost, and its sender tries again.
            Event::ForwardProbe { worker, probe: inquiry } => {
                drop(self.shared.mailboxes[worker].try_send(Mail::Inquiry(inquiry)))
            }
        }
    }

    fn tidy(&mut self) {
        self.tidy_at = self.now + TIDY_INTERVAL;
        self.endpoint.maintain();
        let closed = Arc::new(self.port.take_closed_ports());
        // ICMP comes to any worker's socket.
        for worker in (0..self.shared.mailboxes.len()).filter(|_| !closed.is_empty()) {
            let _ = self.pass(worker, Mail::PortsClosed(closed.clone()));
        }
        self.stragglers.forget_old(self.now);
        self.expire_greetings();
        // In case an accept failed for want of descriptors, and its readiness was lost.
        self.calling.clone_from(&self.listeners);
        self.abandon_calls(self.now);
        for queue in [&mut self.doomed, &mut self.orphans] {
            while let Some((_, connection)) = queue.pop_front_if(|(due, _)| *due <= self.now) {
                if self.holders.contains_key(connection) {
                    self.endpoint.reset(connection, ResetCode::Aborted);
                }
            }
        }
        self.orphans.retain(|(_, connection)| self.holders.contains_key(*connection));
        self.tidy_shares();
        self.scratch.wipe();
        minimalt_sodium::wipe_stack();
    }
}
