//! A tunnel's connections: their IDs, the credit to open them, and how they end.

mod frames;
mod idle;

use crate::connection::{Connection, Stage};
use crate::context::Context;
use crate::handles::TunnelKey;
use crate::lazy::Lazy;
use crate::limits::{BASE_PACKET, INITIAL_CREDIT, MAX_CONNECTIONS_PER_TUNNEL};
use crate::ranges::RangeSet;
use crate::stream::Datagrams;
use crate::users::Claim;
use crate::wire::header::Role;
use crate::wire::schedule::TunnelSession;
use crate::{ConnectionKey, Failure, Identity, ResetCode, Time};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

pub(super) const CONTROL: u64 = 0;
/// The connections that a tunnel may have and still take from the second half of the reserve.
const FAIR_SHARE: usize = 1;
const MIN_SWEEP_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Handshake {
    /// A client has not heard from the server, whose gate may yet drop all that was sent.
    AwaitingServer,
    /// A server has validated no address of the client, which may be anyone.
    AwaitingValidation,
    Done,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Connections {
    tunnel: TunnelKey,
    role: Role,
    handshake: Handshake,
    pub session: TunnelSession,
    /// No connection gets an ID, and so none is sent, until the keys are post-quantum.
    is_held: bool,
    live: Lazy<BTreeMap<u64, ConnectionKey>>,
    /// Every ID ever used, so that a late frame cannot create a connection twice.
    used: RangeSet,
    /// The highest ID that the client may use.
    credit: u64,
    credit_lost: bool,
    closed: u64,
    waiting_for_credit: Lazy<VecDeque<ConnectionKey>>,
    /// Those with something to send. The first `quiet` of them had less than a packet outstanding, and go ahead
    /// once. The rest take turns.
    ready: Lazy<VecDeque<ConnectionKey>>,
    quiet: u32,
    /// When delayed writes must be sent, and about how many bytes they are.
    pub send_at: Time,
    delayed_bytes: u32,
    /// Those whose opening RPC may now be whole.
    unread: Lazy<BTreeSet<u64>>,
    windows_due: Lazy<BTreeSet<u64>>,
    resets_unacknowledged: Lazy<BTreeMap<u64, ResetCode>>,
    resets_due: Lazy<BTreeSet<u64>>,
    /// Bytes by which their windows and buffers have grown.
    pub growth: u64,
    /// When to look for connections that are not accepted in time, for partial datagrams,
    /// and for idle windows.
    pub sweep_at: Time,
    pub last_busy: Time,
}

impl Connections {
    pub fn new(tunnel: TunnelKey, role: Role, session: TunnelSession, now: Time) -> Self {
        Self {
            tunnel,
            role,
            handshake: match role {
                Role::Client => Handshake::AwaitingServer,
                Role::Server => Handshake::AwaitingValidation,
            },
            session,
            is_held: false,
            live: Lazy::default(),
            used: RangeSet::default(),
            credit: INITIAL_CREDIT,
            credit_lost: false,
            closed: 0,
            waiting_for_credit: Lazy::default(),
            ready: Lazy::default(),
            quiet: 0,
            send_at: Time::NEVER,
            delayed_bytes: 0,
            unread: Lazy::default(),
            windows_due: Lazy::default(),
            resets_unacknowledged: Lazy::default(),
            resets_due: Lazy::default(),
            growth: 0,
            sweep_at: Time::NEVER,
            last_busy: now,
        }
    }

    pub fn is_established(&self) -> bool {
        self.handshake == Handshake::Done
    }

    pub fn is_unvalidated(&self) -> bool {
        self.handshake == Handshake::AwaitingValidation
    }

    pub fn is_held(&self) -> bool {
        self.is_held
    }

    pub fn hold(&mut self) {
        self.is_held = true;
    }

    pub fn let_go(&mut self, cx: &mut Context) {
        self.is_held = false;
        self.spend_credit(cx);
    }

    pub fn fail_held(&mut self, cx: &mut Context, failure: Failure) {
        while self.is_held
            && let Some(key) = self.waiting_for_credit.pop_front()
        {
            self.reset(cx, key, ResetCode::Aborted, failure);
        }
    }

    pub fn on_address_validated(&mut self, cx: &mut Context) {
        if std::mem::replace(&mut self.handshake, Handshake::Done) != Handshake::Done {
            cx.memory.unvalidated_connections -= self.count();
        }
    }

    pub fn on_server_answered(&mut self, cx: &mut Context) {
        if std::mem::replace(&mut self.handshake, Handshake::Done) != Handshake::Done {
            for &key in self.live.values() {
                cx.with_datagrams(key, &mut self.growth, Datagrams::forget_kept);
            }
        }
    }

    /// Not counting connection 0.
    pub fn count(&self) -> usize {
        let control = usize::from(self.live.contains_key(&CONTROL));
        self.live.len() - control + self.waiting_for_credit.len()
    }

    /// Including that of connection 0.
    pub fn keys(&self) -> Vec<ConnectionKey> {
        self.live.values().chain(self.waiting_for_credit.iter()).copied().collect()
    }

    /// The connections that have an ID, except connection 0.
    pub fn numbered(&self) -> impl Iterator<Item = ConnectionKey> {
        self.live.iter().filter(|(id, _)| **id != CONTROL).map(|(_, key)| *key)
    }

    /// After the tunnel and its connections have moved to another endpoint.
    pub fn remap(&mut self, tunnel: TunnelKey, new_keys: &HashMap<ConnectionKey, ConnectionKey>) {
        self.tunnel = tunnel;
        let remap = |key: &mut ConnectionKey| new_keys.get(key).map(|new| *key = *new).is_some();
        self.live.retain(|_, key| remap(key));
        self.waiting_for_credit.retain_mut(remap);
        self.ready.retain_mut(remap);
        self.quiet = 0;
    }

    pub fn shrink(&mut self) {
        self.live.shrink();
        self.waiting_for_credit.shrink();
        self.ready.shrink();
        self.unread.shrink();
        self.windows_due.shrink();
        self.resets_unacknowledged.shrink();
        self.resets_due.shrink();
    }

    pub fn idle_since(&self) -> Option<Time> {
        (self.count() == 0).then_some(self.last_busy)
    }

    pub fn has_unacknowledged_resets(&self) -> bool {
        !self.resets_unacknowledged.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.count() == 0 && !self.has_unacknowledged_resets()
    }

    /// The ID and key of a connection that may have a whole control RPC.
    pub fn pop_unread(&mut self) -> Option<(u64, ConnectionKey)> {
        self.unread.pop_first().map(|id| (id, self.live[&id]))
    }

    pub fn highest_used(&self) -> u64 {
        self.used.last().map_or(0, |last| last.end - 1)
    }

    /// A server's next grant, if the client may soon need it.
    fn credit_due(&self) -> Option<u64> {
        let possible = self.closed + MAX_CONNECTIONS_PER_TUNNEL;
        let running_low =
            self.credit - self.highest_used() < self.credit.min(MAX_CONNECTIONS_PER_TUNNEL) / 2;
        let due = self.credit_lost || (running_low && possible > self.credit);
        (self.role == Role::Server && due).then_some(possible)
    }

    /// The server gives up first, so that the client learns that nothing was delivered.
    fn accept_timeout(&self, cx: &Context) -> Duration {
        let timeout = cx.config.connect_timeout;
        if self.role == Role::Client { timeout } else { timeout * 2 / 3 }
    }

    fn adopt(&mut self, cx: &mut Context, key: ConnectionKey) {
        let accept_timeout = self.accept_timeout(cx);
        let connection = &mut cx.connections[key];
        connection.tunnel = Some(self.tunnel);
        self.growth += connection.growth();
        self.sweep_at = self.sweep_at.min(connection.created + accept_timeout);
    }

    /// Adds a client's new connection.
    pub fn attach(&mut self, cx: &mut Context, key: ConnectionKey) {
        self.adopt(cx, key);
        self.waiting_for_credit.push_back(key);
        self.spend_credit(cx);
    }

    fn spend_credit(&mut self, cx: &mut Context) {
        while !self.is_held
            && self.highest_used() < self.credit
            && let Some(key) = self.waiting_for_credit.pop_front()
        {
            let id = self.highest_used() + 1;
            self.assign_id(cx, key, id);
            let connection = &mut cx.connections[key];
            // The authenticator covers the session ID, so it can be filled in only now.
            if let Some(request) = connection.request()
                && let Some(user_key) = &request.user
            {
                let (user, server) = (Identity::of(user_key), request.target.identity);
                let claim =
                    Claim { user, server, session: connection.session, service: request.service };
                let rpc = request.create_rpc(cx.users.prove(&claim, user_key).unwrap_or_default());
                connection.send.rewrite_start(&mut cx.memory, &rpc);
            }
            self.schedule(cx, key, Time::ZERO);
        }
    }

    fn assign_id(&mut self, cx: &mut Context, key: ConnectionKey, id: u64) {
        let connection = &mut cx.connections[key];
        (connection.id, connection.session) = (Some(id), self.session.connection(id));
        self.used.insert(id..id + 1);
        self.live.insert(id, key);
    }

    /// Adds a connection that the client has begun, or refuses it if memory is short.
    fn create(&mut self, cx: &mut Context, id: u64) -> Option<ConnectionKey> {
        let over_share = cx.memory.is_reserve_half_used() && self.count() > FAIR_SHARE;
        if over_share || !cx.memory.admit_connection() {
            self.used.insert(id..id + 1);
            self.send_reset(id, ResetCode::Busy);
            return None;
        }
        cx.memory.unvalidated_connections += usize::from(self.is_unvalidated());
        let key = cx.connections.insert(Connection::new(Stage::Creating, cx.now));
        self.adopt(cx, key);
        self.assign_id(cx, key, id);
        Some(key)
    }

    /// Connection 0, which is made when it is first needed.
    pub fn open_control(&mut self, cx: &mut Context) -> ConnectionKey {
        *self.live.entry(CONTROL).or_insert_with(|| {
            let mut control = Connection::new(Stage::Control, cx.now);
            (control.tunnel, control.id) = (Some(self.tunnel), Some(CONTROL));
            cx.connections.insert(control)
        })
    }

    /// Schedules what the application has written, after the connection's `max_delay`.
    pub fn on_written(&mut self, cx: &mut Context, key: ConnectionKey, len: usize) {
        self.on_used(cx, key);
        let delay = cx.connections[key].max_delay;
        if delay.is_zero() {
            self.schedule(cx, key, Time::ZERO);
        } else if self.schedule(cx, key, cx.now + delay) {
            self.delayed_bytes = self.delayed_bytes.saturating_add(len as u32);
        }
    }

    /// Queues a connection to send by the deadline. False if it has nothing that can be sent.
    pub fn schedule(&mut self, cx: &mut Context, key: ConnectionKey, deadline: Time) -> bool {
        let connection = &mut cx.connections[key];
        let ready = connection.id.is_some() && connection.has_something_to_send();
        if ready {
            self.send_at = self.send_at.min(deadline);
            match std::mem::replace(&mut connection.queued, true) {
                true => {}
                false if connection.send.unacknowledged() <= BASE_PACKET as u64 => {
                    self.ready.insert(self.quiet as usize, key);
                    self.quiet += 1;
                }
                false => self.ready.push_back(key),
            }
        }
        ready
    }

    /// After the application has read: grants more window, or lets a finished connection go.
    pub fn on_consumed(&mut self, cx: &mut Context, key: ConnectionKey, rtt: Duration) {
        if cx.connections[key].is_open() {
            let now = cx.now;
            cx.with_account(key, &mut self.growth, |it, account| it.recv.tune(now, rtt, account));
        }
        self.on_used(cx, key);
        let connection = &mut cx.connections[key];
        if connection.recv.cancel_shrink() | connection.recv.grant() {
            self.windows_due.extend(connection.id);
        }
        self.retire_if_finished(cx, key);
    }

    fn retire_if_finished(&mut self, cx: &mut Context, key: ConnectionKey) {
        let connection = &cx.connections[key];
        if connection.recv.is_drained() && connection.send.is_complete() {
            self.closed += 1;
            self.detach(cx, key);
            cx.free_if_unused(key);
        }
    }

    fn send_reset(&mut self, id: u64, code: ResetCode) {
        self.resets_unacknowledged.insert(id, code);
        self.resets_due.insert(id);
    }

    /// Ends a connection at both ends.
    pub fn reset(
        &mut self,
        cx: &mut Context,
        key: ConnectionKey,
        code: ResetCode,
        failure: Failure,
    ) {
        let connection = &cx.connections[key];
        if let Some(id) = connection.id {
            // A refusal promises that the service got nothing.
            let refusable = matches!(connection.stage, Stage::Creating | Stage::Offered);
            let code = if refusable || !code.is_refusal() { code } else { ResetCode::Aborted };
            self.send_reset(id, code);
        }
        self.detach(cx, key);
        cx.fail(key, failure);
    }

    pub fn reset_malformed(&mut self, cx: &mut Context, key: ConnectionKey) {
        let failure = cx.connections[key].failure_for("the peer sent a malformed RPC");
        cx.counters.protocol_violations += 1;
        self.reset(cx, key, ResetCode::Aborted, failure);
    }

    fn detach(&mut self, cx: &mut Context, key: ConnectionKey) {
        cx.with_datagrams(key, &mut self.growth, |datagrams, account| {
            datagrams.expire(account, Time::NEVER);
            datagrams.forget_kept(account);
        });
        let connection = &mut cx.connections[key];
        self.growth -= connection.growth();
        self.last_busy = cx.now;
        (connection.tunnel, connection.queued) = (None, false);
        match connection.id {
            Some(id) => {
                let was_counted = self.is_unvalidated() && id != CONTROL;
                cx.memory.unvalidated_connections -= usize::from(was_counted);
                self.live.remove(&id);
                self.unread.remove(&id);
                self.windows_due.remove(&id);
            }
            None => self.waiting_for_credit.retain(|waiting| *waiting != key),
        }
    }

    /// Call when the tunnel ends.
    pub fn detach_all(&mut self, cx: &mut Context) -> Vec<ConnectionKey> {
        let all = self.keys();
        self.waiting_for_credit.clear();
        all.iter().for_each(|key| self.detach(cx, *key));
        all
    }

    /// Ends a client's connections that wait for the server's verdict.
    pub fn fail_requests(&mut self, cx: &mut Context, reason: &'static str) {
        for key in self.keys() {
            if cx.connections[key].request().is_some() {
                self.reset(cx, key, ResetCode::Aborted, cx.connections[key].failure_for(reason));
            }
        }
    }

    /// Ends what has waited too long. `too_hard` is the difficulty of any puzzle left unsolved.
    pub fn sweep(&mut self, cx: &mut Context, too_hard: Option<u8>) {
        if cx.now < self.sweep_at {
            return;
        }
        let (now, accept_timeout, mut next) = (cx.now, self.accept_timeout(cx), Time::NEVER);
        let all = Vec::from_iter(self.waiting_for_credit.iter().chain(self.live.values()).copied());
        for key in all {
            cx.with_datagrams(key, &mut self.growth, |datagrams, account| {
                datagrams.expire(account, now);
                next = next.min(datagrams.deadline());
            });
            next = next.min(self.shrink_if_idle(cx, key));
            let connection = &cx.connections[key];
            if matches!(connection.stage, Stage::Open | Stage::Control) {
                continue;
            }
            if cx.now < connection.created + accept_timeout {
                next = next.min(connection.created + accept_timeout);
                continue;
            }
            let failure = match (too_hard, connection.id) {
                (Some(bits), _) if self.is_held => Failure::PuzzleTooHard { bits, sent: false },
                _ if self.is_held && self.is_established() => Failure::ExchangeTimeout,
                _ if self.is_held => Failure::Timeout,
                (_, None) => Failure::LocalLimit("connections to this server"),
                (Some(bits), _) => Failure::PuzzleTooHard { bits, sent: true },
                (None, _) => connection.failure_for("it was neither accepted nor refused in time"),
            };
            self.reset(cx, key, ResetCode::Busy, failure);
        }
        self.sweep_at = next.max(cx.now + MIN_SWEEP_INTERVAL);
    }
}
