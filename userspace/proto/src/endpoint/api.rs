//! What an application does with a connection. Every key must be one that it still holds.

use super::Endpoint;
use crate::connection::{AppRef, Connection, Stage};
use crate::limits::{MAX_DATAGRAM, MAX_MESSAGE};
use crate::memory::Account;
use crate::wire::rpc::{ACCEPT, RpcHeader};
use crate::{
    ConnectionKey, Failure, Framing, Path, Request, ResetCode, SendState, Status, Time, TunnelInfo,
};
use std::io::IoSlice;
use std::time::Duration;

/// If a request came with the connection, the accept RPC waits this long for the answer.
const ACCEPT_DELAY: Duration = Duration::from_micros(500);
/// Less room than this is not worth a read from the application.
const MIN_SEND_SPACE: usize = 4096;
/// About what a frame adds to a small datagram.
const DATAGRAM_OVERHEAD: usize = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    /// All that has arrived is delivered.
    Waiting,
    /// The application took less than it was offered.
    Blocked,
    /// The peer ended its stream cleanly, and all of it is delivered.
    End,
}

impl Endpoint {
    /// What is written before the next poll travels in the first packet.
    pub fn connect(&mut self, request: Request) -> Result<ConnectionKey, Failure> {
        if self.cx.draining {
            return Err(super::connect::STOPPING);
        }
        if !self.cx.memory.admit_connection() {
            return Err(Failure::LocalLimit("memory for connections"));
        }
        let create = request.create_rpc([0; 32]);
        let mut connection = Connection::new(Stage::Requested(request), self.cx.now);
        connection.send.write(&mut self.cx.memory, &create);
        let key = self.cx.connections.insert(connection);
        self.dispatch(key, None);
        Ok(key)
    }

    /// Takes an incoming connection. Nothing of it is readable before this.
    pub fn accept(&mut self, key: ConnectionKey) {
        let connection = &mut self.cx.connections[key];
        if matches!(connection.stage, Stage::Offered) && connection.failure.is_none() {
            connection.stage = Stage::Open;
            connection.write_control(&mut self.cx.memory, ACCEPT, &[]);
            let expects_answer = connection.recv.has_unread();
            let due = if expects_answer { self.cx.now + ACCEPT_DELAY } else { Time::ZERO };
            self.with_core(key, |core, cx| {
                core.has_served = true;
                core.connections.schedule(cx, key, due);
            });
            self.make_room_for_connection(key);
        }
    }

    pub fn status(&self, key: ConnectionKey) -> Status {
        let connection = &self.cx.connections[key];
        Status {
            session: connection.is_open().then_some(connection.session),
            failure: connection.failure,
        }
    }

    pub fn age(&self, key: ConnectionKey) -> Duration {
        self.cx.now - self.cx.connections[key].created
    }

    pub fn tunnel_of(&self, key: ConnectionKey) -> Option<TunnelInfo> {
        Some(self.tunnels[self.cx.connections[key].tunnel?].info(self.cx.now))
    }

    /// The path that its tunnel uses now.
    pub fn path_of(&self, key: ConnectionKey) -> Option<Path> {
        Some(self.tunnels[self.cx.connections[key].tunnel?].core.path.active())
    }

    /// Whether the peer has proved that it receives on that path.
    pub fn is_validated(&self, key: ConnectionKey) -> bool {
        self.cx.connections[key]
            .tunnel
            .is_some_and(|it| self.tunnels[it].core.path.validated().is_some())
    }

    /// Bytes that may be written now, headers included. After a zero, an event announces more.
    pub fn poll_send_space(&mut self, key: ConnectionKey) -> usize {
        let connection = &self.cx.connections[key];
        if !connection.is_writable() {
            return 0;
        }
        if let Some(tunnel) = connection.tunnel {
            let window = self.tunnels[tunnel].core.path.congestion_window();
            self.with_account(key, |connection, account| connection.send.grow(window, account));
        }
        let connection = &mut self.cx.connections[key];
        let space = connection.send.space();
        connection.wants_space = space < MIN_SEND_SPACE;
        if connection.wants_space { 0 } else { space }
    }

    /// Starts a message whose payload follows by [`Self::write`]. The last one must be whole.
    pub fn begin_message(&mut self, key: ConnectionKey, function: u16, len: usize) {
        let connection = &mut self.cx.connections[key];
        assert!(connection.message_left == 0 && len <= MAX_MESSAGE, "the caller frames messages");
        connection.message_left = len;
        self.append(key, &RpcHeader { control: false, function, len: len as u32 }.encode());
    }

    pub fn write(&mut self, key: ConnectionKey, payload: &[u8]) {
        let left = &mut self.cx.connections[key].message_left;
        *left = left.checked_sub(payload.len()).expect("the caller frames messages");
        self.append(key, payload);
    }

    fn append(&mut self, key: ConnectionKey, bytes: &[u8]) {
        let connection = &mut self.cx.connections[key];
        if connection.is_writable() {
            connection.send.write(&mut self.cx.memory, bytes);
            self.with_core(key, |core, cx| core.connections.on_written(cx, key, bytes.len()));
        }
    }

    /// Lets this connection's small writes wait up to `delay` to share a packet. They go sooner
    /// when they fill one, or when the tunnel sends anything else.
    pub fn set_max_delay(&mut self, key: ConnectionKey, delay: Duration) {
        self.cx.connections[key].max_delay = delay;
    }

    /// Acts on a connection, with the account of its tunnel if it has one.
    fn with_account<T>(
        &mut self,
        key: ConnectionKey,
        act: impl FnOnce(&mut Connection, &mut Account) -> T,
    ) -> T {
        let connection = &self.cx.connections[key];
        let growth = match connection.tunnel {
            Some(tunnel) => &mut self.tunnels[tunnel].core.connections.growth,
            None => &mut connection.growth(),
        };
        self.cx.with_account(key, growth, act)
    }

    /// Call after the application has read from a connection, or released it.
    fn on_consumed(&mut self, key: ConnectionKey) {
        self.with_core(key, |core, cx| {
            core.connections.on_consumed(cx, key, core.path.rtt.smoothed())
        });
    }

    /// Queues a datagram, which is sent once. False if it is dropped instead: it is over
    /// [`MAX_DATAGRAM`], the queue is full, or the connection is not writable.
    pub fn send_datagram(&mut self, key: ConnectionKey, function: u16, payload: &[u8]) -> bool {
        let queued = payload.len() <= MAX_DATAGRAM
            && self.cx.connections[key].is_writable()
            && self.with_account(key, |it, account| {
                it.open_datagrams().push(account, function, payload)
            });
        if queued {
            let len = DATAGRAM_OVERHEAD + payload.len();
            self.with_core(key, |core, cx| core.connections.on_written(cx, key, len));
        } else {
            self.cx.counters.datagrams_dropped += 1;
        }
        queued
    }

    /// Offers each datagram that has arrived, with its function, until `take` returns false; that
    /// one is kept. Some may still wait when [`Self::deliver`] reports the end, or after a failure.
    pub fn take_datagrams(&mut self, key: ConnectionKey, take: impl FnMut(u16, &[u8]) -> bool) {
        let connection = &self.cx.connections[key];
        if connection.is_open() && connection.datagrams.is_some() {
            self.with_account(key, |it, account| it.open_datagrams().take(account, take));
        }
    }

    /// A half-close: ends this direction cleanly. In mid-message it is a reset.
    pub fn finish(&mut self, key: ConnectionKey) {
        let connection = &mut self.cx.connections[key];
        if connection.message_left > 0 {
            self.reset(key, ResetCode::Aborted);
        } else if connection.is_writable() {
            connection.send.finish(connection.has_datagrams_to_send());
            self.with_core(key, |core, cx| _ = core.connections.schedule(cx, key, Time::ZERO));
        }
    }

    /// After [`SendState::InFlight`], an event announces the flush.
    pub fn poll_flush(&mut self, key: ConnectionKey) -> SendState {
        let connection = &mut self.cx.connections[key];
        connection.wants_flush = !connection.send.is_flushed();
        if connection.wants_flush { SendState::InFlight } else { SendState::Flushed }
    }

    /// Offers what has arrived to `write`, which returns how much it took. What arrived before a
    /// failure can still be read, but then never ends in [`Delivery::End`].
    pub fn deliver(
        &mut self,
        key: ConnectionKey,
        framing: Framing,
        write: impl FnMut(&[IoSlice]) -> usize,
    ) -> Delivery {
        let connection = &mut self.cx.connections[key];
        if !connection.is_open() {
            return Delivery::Waiting;
        }
        let Connection { reader, recv, .. } = connection;
        let before = recv.consumed();
        let Ok(blocked) = reader.deliver(recv, &mut self.cx.memory, framing, write) else {
            self.with_core(key, |core, cx| core.connections.reset_malformed(cx, key));
            self.cx.fail(key, Failure::Reset("the peer sent a malformed RPC"));
            return Delivery::Waiting;
        };
        let (progressed, drained) = (recv.consumed() > before, recv.is_drained());
        let ended = drained && connection.failure.is_none();
        if progressed || drained {
            self.on_consumed(key);
        }
        match (blocked, ended) {
            (true, _) => Delivery::Blocked,
            (false, true) => Delivery::End,
            (false, false) => Delivery::Waiting,
        }
    }

    /// Whether the peer has ended, and all its bytes have been read.
    pub fn is_drained(&self, key: ConnectionKey) -> bool {
        self.cx.connections[key].recv.is_drained()
    }

    /// Whether a framed reader has been given only whole messages so far.
    pub fn is_between_messages(&self, key: ConnectionKey) -> bool {
        self.cx.connections[key].reader.is_between_calls()
    }

    /// Aborts a connection, or with another code, refuses one that has not been accepted.
    pub fn reset(&mut self, key: ConnectionKey, code: ResetCode) {
        let failure = match self.cx.connections[key].failure_for("this end aborted it") {
            Failure::Timeout => Failure::Aborted,
            failure => failure,
        };
        self.with_core(key, |core, cx| core.connections.reset(cx, key, code, failure));
        self.cx.fail(key, failure);
    }

    /// Turns an incoming connection away, and gives its key up.
    pub fn refuse(&mut self, key: ConnectionKey, code: ResetCode) {
        self.reset(key, code);
        self.release(key);
    }

    /// Gives the key up. A connection that has ended in both directions still delivers its last
    /// bytes. Any other is reset.
    pub fn release(&mut self, key: ConnectionKey) {
        let connection = &self.cx.connections[key];
        if connection.send.is_open() || !connection.recv.is_drained() {
            self.reset(key, ResetCode::Aborted);
        }
        self.on_consumed(key);
        self.cx.connections[key].app = AppRef::None;
        self.cx.free_if_unused(key);
    }
}
