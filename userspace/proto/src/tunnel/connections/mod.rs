//! A tunnel's connections: their IDs, the credit to open them, and how they leave.

mod frames;

use crate::connection::{Connection, Stage};
use crate::context::Context;
use crate::handles::TunnelKey;
use crate::lazy::Lazy;
use crate::limits::{INITIAL_CREDIT, MAX_CONNECTIONS_PER_TUNNEL};
use crate::ranges::RangeSet;
use crate::users::Claim;
use crate::wire::header::Role;
use crate::wire::schedule::TunnelSession;
use crate::{ConnectionKey, Failure, Identity, ResetCode, Time};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

pub(super) const CONTROL: u64 = 0;
/// The connections that a tunnel may have and still take from the second half of the reserve.
const FAIR_SHARE: usize = 1;
const MIN_SWEEP_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Connections {
    tunnel: TunnelKey,
    pub(super) role: Role,
    pub(super) session: TunnelSession,
    pub(super) live: Lazy<BTreeMap<u64, ConnectionKey>>,
    /// Every ID ever used, so that a late frame cannot create a connection twice.
    pub(super) used: RangeSet,
    /// The highest ID that the client may use.
    pub(super) credit: u64,
    pub(super) credit_lost: bool,
    pub(super) closed: u64,
    waiting_for_credit: Lazy<VecDeque<ConnectionKey>>,
    /// Those with something to send, in turn.
    pub(super) ready: Lazy<VecDeque<ConnectionKey>>,
    /// When they stop waiting for company, and about how many bytes wait.
    pub(super) send_at: Time,
    pub(super) waiting_bytes: u32,
    /// Those whose opening RPC may now be whole.
    pub(super) unread: Lazy<BTreeSet<u64>>,
    pub(super) windows_due: Lazy<BTreeSet<u64>>,
    pub(super) resets_unacknowledged: Lazy<BTreeMap<u64, ResetCode>>,
    pub(super) resets_due: Lazy<BTreeSet<u64>>,
    /// Bytes by which their windows and buffers have grown.
    pub growth: u64,
    /// When to look for connections that have waited too long for a verdict, or for a fragment.
    pub(super) sweep_at: Time,
    pub(super) last_busy: Time,
    /// The client has yet to prove any address. Its connections count against the strangers' share.
    pub(super) unproved: bool,
    /// The server has yet to answer, so its gate may still turn away what has been sent.
    pub(super) keeps_datagrams: bool,
}

impl Connections {
    pub(super) fn new(tunnel: TunnelKey, role: Role, session: TunnelSession, now: Time) -> Self {
        Self {
            tunnel,
            role,
            session,
            live: Lazy::new(),
            used: RangeSet::default(),
            credit: INITIAL_CREDIT,
            credit_lost: false,
            closed: 0,
            waiting_for_credit: Lazy::new(),
            ready: Lazy::new(),
            send_at: Time::NEVER,
            waiting_bytes: 0,
            unread: Lazy::new(),
            windows_due: Lazy::new(),
            resets_unacknowledged: Lazy::new(),
            resets_due: Lazy::new(),
            growth: 0,
            sweep_at: Time::NEVER,
            last_busy: now,
            unproved: role == Role::Server,
            keeps_datagrams: role == Role::Client,
        }
    }

    /// Not counting connection 0.
    pub fn count(&self) -> usize {
        let control = usize::from(self.live.contains_key(&CONTROL));
        self.live.len() - control + self.waiting_for_credit.len()
    }

    /// Of them all, connection 0 included.
    pub fn keys(&self) -> Vec<ConnectionKey> {
        self.live.values().chain(self.waiting_for_credit.iter()).copied().collect()
    }

    /// Those with an ID, but for connection 0.
    pub fn calls(&self) -> impl Iterator<Item = ConnectionKey> {
        self.live.iter().filter(|(id, _)| **id != CONTROL).map(|(_, key)| *key)
    }

    /// After the tunnel and its connections have moved to another endpoint.
    pub fn rename(
        &mut self,
        tunnel: TunnelKey,
        renamed: impl Fn(ConnectionKey) -> Option<ConnectionKey>,
    ) {
        self.tunnel = tunnel;
        let rename = |key: &mut ConnectionKey| renamed(*key).map(|new| *key = new).is_some();
        self.live.retain(|_, key| rename(key));
        self.waiting_for_credit.retain_mut(rename);
        self.ready.retain_mut(rename);
    }

    pub(super) fn shrink(&mut self) {
        self.live.shrink();
        self.waiting_for_credit.shrink();
        self.ready.shrink();
        self.unread.shrink();
        self.windows_due.shrink();
        self.resets_unacknowledged.shrink();
        self.resets_due.shrink();
    }

    pub(super) fn idle_since(&self) -> Option<Time> {
        (self.count() == 0).then_some(self.last_busy)
    }

    pub(super) fn highest_used(&self) -> u64 {
        self.used.last().map_or(0, |last| last.end - 1)
    }

    /// A server's next grant, if the client may soon need it.
    pub(super) fn credit_due(&self) -> Option<u64> {
        let possible = self.closed + MAX_CONNECTIONS_PER_TUNNEL;
        let running_low =
            self.credit - self.highest_used() < self.credit.min(MAX_CONNECTIONS_PER_TUNNEL) / 2;
        let due = self.credit_lost || (running_low && possible > self.credit);
        (self.role == Role::Server && due).then_some(possible)
    }

    /// How long a connection may wait for its verdict. The server gives up first, so that the
    /// client learns that nothing was delivered.
    fn patience(&self, cx: &Context) -> Duration {
        let timeout = cx.config.connect_timeout;
        if self.role == Role::Client { timeout } else { timeout * 2 / 3 }
    }

    fn adopt(&mut self, cx: &mut Context, key: ConnectionKey) {
        let patience = self.patience(cx);
        let connection = &mut cx.connections[key];
        connection.tunnel = Some(self.tunnel);
        self.growth += connection.growth();
        self.sweep_at = self.sweep_at.min(connection.created + patience);
    }

    /// Takes on a client's new connection.
    pub fn attach(&mut self, cx: &mut Context, key: ConnectionKey) {
        self.adopt(cx, key);
        self.waiting_for_credit.push_back(key);
        self.spend_credit(cx);
    }

    pub(super) fn spend_credit(&mut self, cx: &mut Context) {
        while self.highest_used() < self.credit
            && let Some(key) = self.waiting_for_credit.pop_front()
        {
            let id = self.highest_used() + 1;
            self.number(cx, key, id);
            let connection = &mut cx.connections[key];
            // The authenticator covers the session ID, so it can be filled in only now.
            if let Some(request) = connection.request()
                && let Some(user_key) = &request.user
            {
                let claim = Claim {
                    user: Identity::of(user_key),
                    server: request.target.identity,
                    session: &connection.session,
                    service: &request.service,
                };
                let rpc = request.create_rpc(cx.users.prove(&claim, user_key).unwrap_or_default());
                connection.send.rewrite_start(&mut cx.memory, &rpc);
            }
            self.wake(cx, key);
        }
    }

    fn number(&mut self, cx: &mut Context, key: ConnectionKey, id: u64) {
        let connection = &mut cx.connections[key];
        (connection.id, connection.session) = (Some(id), self.session.connection(id));
        self.used.insert(id..id + 1);
        self.live.insert(id, key);
    }

    /// Takes on a connection that the client has begun, or refuses it for want of memory.
    pub(super) fn create(&mut self, cx: &mut Context, id: u64) -> Option<ConnectionKey> {
        let greedy = cx.memory.has_used_half_the_reserve() && self.count() > FAIR_SHARE;
        if greedy || !cx.memory.admit_connection() {
            self.used.insert(id..id + 1);
            self.send_reset(id, ResetCode::Busy);
            return None;
        }
        cx.memory.unvalidated_connections += usize::from(self.unproved);
        let key = cx.connections.insert(Connection::new(Stage::Creating, cx.now));
        self.adopt(cx, key);
        self.number(cx, key, id);
        Some(key)
    }

    pub(super) fn on_address_proved(&mut self, cx: &mut Context, address: IpAddr) {
        if std::mem::take(&mut self.unproved) {
            cx.memory.unvalidated_connections -= self.count();
            cx.just_proved = Some((address, self.tunnel));
        }
    }

    pub(super) fn control(&mut self, cx: &mut Context) -> ConnectionKey {
        *self.live.entry(CONTROL).or_insert_with(|| {
            let mut control = Connection::new(Stage::Control, cx.now);
            (control.tunnel, control.id) = (Some(self.tunnel), Some(CONTROL));
            cx.connections.insert(control)
        })
    }

    /// Gives a connection a turn at sending, if it has something to send.
    pub fn wake(&mut self, cx: &mut Context, key: ConnectionKey) {
        self.wake_by(cx, key, Time::ZERO);
    }

    /// As [`Self::wake`], for what the application wrote, which may wait for company.
    pub fn on_written(&mut self, cx: &mut Context, key: ConnectionKey, len: usize) {
        let delay = cx.connections[key].max_delay;
        if delay.is_zero() {
            return self.wake(cx, key);
        }
        if self.wake_by(cx, key, cx.now + delay) {
            self.waiting_bytes = self.waiting_bytes.saturating_add(len as u32);
        }
    }

    pub fn wake_by(&mut self, cx: &mut Context, key: ConnectionKey, deadline: Time) -> bool {
        let connection = &mut cx.connections[key];
        let ready = connection.id.is_some() && connection.has_something_to_send();
        if ready {
            self.send_at = self.send_at.min(deadline);
            if !std::mem::replace(&mut connection.queued, true) {
                self.ready.push_back(key);
            }
        }
        ready
    }

    /// After the application has read: grants more window, or lets a finished connection go.
    pub fn on_consumed(&mut self, cx: &mut Context, key: ConnectionKey, rtt: Duration) {
        let connection = &mut cx.connections[key];
        if connection.is_open() {
            connection.recv.tune(cx.now, rtt, &mut cx.memory, &mut self.growth);
        }
        if connection.recv.grant() {
            self.windows_due.extend(connection.id);
        }
        self.retire_if_finished(cx, key);
    }

    pub(super) fn retire_if_finished(&mut self, cx: &mut Context, key: ConnectionKey) {
        let connection = &cx.connections[key];
        if connection.recv.is_drained() && connection.send.is_complete() {
            self.closed += 1;
            self.detach(cx, key);
            cx.collect(key);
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
            self.send_reset(
                id,
                if refusable || !code.is_refusal() { code } else { ResetCode::Aborted },
            );
        }
        self.detach(cx, key);
        cx.fail(key, failure);
    }

    pub fn reset_malformed(&mut self, cx: &mut Context, key: ConnectionKey) {
        let failure = cx.connections[key].failure_for("the peer sent a malformed RPC");
        cx.counters.protocol_violations += 1;
        self.reset(cx, key, ResetCode::Aborted, failure);
    }

    /// Gives up on the partial datagrams that are due by `now`. Returns when the next is.
    fn expire_datagrams(&mut self, cx: &mut Context, key: ConnectionKey, now: Time) -> Time {
        if cx.connections[key].datagrams.is_none() {
            return Time::NEVER;
        }
        let (datagrams, mut account) = cx.datagrams(key, &mut self.growth);
        datagrams.expire(&mut account, now);
        datagrams.deadline()
    }

    pub(super) fn detach(&mut self, cx: &mut Context, key: ConnectionKey) {
        if cx.connections[key].datagrams.is_some() {
            let (datagrams, mut account) = cx.datagrams(key, &mut self.growth);
            datagrams.expire(&mut account, Time::NEVER);
            datagrams.forget_kept(&mut account);
        }
        let connection = &mut cx.connections[key];
        self.growth -= connection.growth();
        self.last_busy = cx.now;
        (connection.tunnel, connection.queued) = (None, false);
        match connection.id {
            Some(id) => {
                cx.memory.unvalidated_connections -= usize::from(self.unproved && id != CONTROL);
                self.live.remove(&id);
                self.unread.remove(&id);
                self.windows_due.remove(&id);
            }
            None => self.waiting_for_credit.retain(|waiting| *waiting != key),
        }
    }

    /// When the tunnel ends.
    pub fn detach_all(&mut self, cx: &mut Context) -> Vec<ConnectionKey> {
        let all = self.keys();
        self.waiting_for_credit.clear();
        all.iter().for_each(|key| self.detach(cx, *key));
        all
    }

    /// `too_hard` is the difficulty of a puzzle that the client would not solve.
    pub(super) fn sweep(&mut self, cx: &mut Context, too_hard: Option<u8>) {
        if cx.now < self.sweep_at {
            return;
        }
        let (patience, mut next) = (self.patience(cx), Time::NEVER);
        let all: Vec<_> =
            self.waiting_for_credit.iter().chain(self.live.values()).copied().collect();
        for key in all {
            next = next.min(self.expire_datagrams(cx, key, cx.now));
            let connection = &cx.connections[key];
            if matches!(connection.stage, Stage::Open | Stage::Control) {
                continue;
            }
            if cx.now < connection.created + patience {
                next = next.min(connection.created + patience);
                continue;
            }
            let failure = match (too_hard, connection.id) {
                (_, None) => Failure::LocalLimit("connections to this server"),
                (Some(bits), _) => Failure::PuzzleTooHard { bits, sent: true },
                (None, _) => connection.failure_for("there was no verdict in time"),
            };
            self.reset(cx, key, ResetCode::Busy, failure);
        }
        self.sweep_at = next.max(cx.now + MIN_SWEEP_INTERVAL);
    }
}
