//! The frames that belong to connections: reading them, writing them, and repeating lost ones.

use super::{CONTROL, Connections, Handshake};
use crate::connection::{Connection, Stage};
use crate::context::Context;
use crate::error::{Reject, Result};
use crate::memory::Account;
use crate::transport::{Outcome, Recovery, SentFrame};
use crate::wire::codec::Writer;
use crate::wire::frame::{Epochs, Fragment, Frame, MAX_SMALL_FRAME, data_overhead, write_data};
use crate::wire::header::Role;
use crate::wire::rpc::CRITICAL;
use crate::{ConnectionKey, Failure, ResetCode, Time};

/// While memory is scarce, a tunnel with this many unacknowledged resets gets no new connections.
const MAX_BUSY_REFUSALS: usize = 64;
/// A client with no validated address gets no more room than this for datagrams. It is enough for
/// all that a client sends before it hears back.
const MAX_UNVALIDATED_GROWTH: u64 = 96 * 1024;

impl Connections {
    /// True for an ID that the client may use and has not.
    fn is_new(&self, id: u64) -> Result<bool> {
        match (id == CONTROL || self.used.contains(id), self.role) {
            (true, _) => Ok(false),
            (false, Role::Server) if id <= self.credit => Ok(true),
            (false, _) => Err(Reject::Violation),
        }
    }

    /// `None` for a connection that has ended or is refused.
    fn find_or_create(&mut self, cx: &mut Context, id: u64) -> Result<Option<ConnectionKey>> {
        if id == CONTROL {
            let has_room = self.role == Role::Client || cx.memory.is_plentiful();
            return if has_room { Ok(Some(self.open_control(cx))) } else { Err(Reject::NotNow) };
        }
        let live = self.live.get(&id).copied();
        if live.is_some() || !self.is_new(id)? {
            return Ok(live);
        }
        let must_wait = (self.is_unvalidated() && cx.memory.is_closed_to_unvalidated())
            // This packet has reached the reserve. The holdings are counted before the next one.
            || (cx.memory.is_tight() && cx.holdings.is_stale(cx.now))
            || (cx.memory.is_scarce() && self.resets_unacknowledged.len() >= MAX_BUSY_REFUSALS);
        if must_wait { Err(Reject::NotNow) } else { Ok(self.create(cx, id)) }
    }

    pub fn on_datagram(
        &mut self,
        cx: &mut Context,
        id: u64,
        fragment: Fragment,
        bytes: &[u8],
    ) -> Result {
        if id == CONTROL {
            return Err(Reject::Violation);
        }
        let key = self.find_or_create(cx, id)?;
        let over_cap = self.is_unvalidated()
            && (self.growth >= MAX_UNVALIDATED_GROWTH || cx.memory.has_many_unvalidated());
        let Some(key) = key.filter(|_| !over_cap) else {
            cx.counters.datagrams_dropped += u64::from(fragment.offset == 0);
            return Ok(());
        };
        let now = cx.now;
        let is_readable = cx.with_account(key, &mut self.growth, |connection, account| {
            let datagrams = connection.open_datagrams();
            let is_whole = datagrams.on_fragment(account, now, fragment, bytes);
            self.sweep_at = self.sweep_at.min(datagrams.deadline());
            is_whole && connection.is_open()
        });
        if is_readable {
            cx.notify(key);
        }
        Ok(())
    }

    /// The gate dropped the first packets and posed a puzzle, so their datagrams never arrived.
    pub fn resend_datagrams(&mut self, cx: &mut Context) {
        for key in self.keys() {
            let connection = &mut cx.connections[key];
            connection.datagrams.iter_mut().for_each(|datagrams| datagrams.resend_kept());
            if connection.has_datagrams_to_send() {
                connection.send.hold_end();
                self.schedule(cx, key, Time::ZERO);
            }
        }
    }

    pub fn on_data(
        &mut self,
        cx: &mut Context,
        id: u64,
        offset: u64,
        bytes: &[u8],
        end: bool,
    ) -> Result {
        if id == CONTROL && end {
            return Err(Reject::Violation);
        }
        let Some(key) = self.find_or_create(cx, id)? else { return Ok(()) };
        let connection = &mut cx.connections[key];
        if connection.recv.on_data(&mut cx.memory, offset, bytes, end)? {
            match connection.stage {
                Stage::Open => cx.notify(key),
                Stage::Offered => {}
                _ => drop(self.unread.insert(id)),
            }
        }
        Ok(())
    }

    pub fn on_reset(&mut self, cx: &mut Context, id: u64, code: ResetCode) -> Result {
        if id == CONTROL {
            return Err(Reject::Violation);
        }
        if self.is_new(id)? {
            self.used.insert(id..id + 1);
            self.closed += 1;
        } else if let Some(&key) = self.live.get(&id) {
            let connection = &cx.connections[key];
            let failure = match connection.stage {
                Stage::Requested(_) if code.is_refusal() => Failure::Refused(code),
                _ if code == ResetCode::TargetDead => {
                    connection.failure_for("nothing listens at the service's udp: target")
                }
                _ => connection.failure_for("the other end aborted it"),
            };
            self.closed += 1;
            self.detach(cx, key);
            cx.fail(key, failure);
        }
        Ok(())
    }

    pub fn on_window(&mut self, cx: &mut Context, id: u64, limit: u64, epochs: Epochs) -> Result {
        let Some(&key) = self.live.get(&id) else { return Ok(()) };
        if cx.connections[key].send.set_limit(limit, epochs.own) {
            self.windows_due.insert(id);
        }
        self.schedule(cx, key, Time::ZERO);
        cx.with_account(key, &mut self.growth, |it, account| {
            it.recv.on_epoch_accepted(epochs.accepted, account)
        })
    }

    pub fn on_credit(&mut self, cx: &mut Context, highest: u64) {
        self.credit = self.credit.max(highest);
        self.spend_credit(cx);
    }

    /// Takes the next control RPC off a connection, skipping any that are unknown and not critical.
    pub fn take_control(
        &mut self,
        cx: &mut Context,
        key: ConnectionKey,
        known: &[u16],
    ) -> Result<Option<(u16, Vec<u8>)>> {
        let connection = &mut cx.connections[key];
        let mut found = None;
        while found.is_none()
            && let Some((function, body)) = connection.reader.peek_control(&connection.recv)?
        {
            connection.reader.drop_control(&mut connection.recv, &mut cx.memory, &body);
            if known.contains(&function) {
                found = Some((function, body));
            } else if function & CRITICAL != 0 {
                return Err(Reject::Violation);
            }
        }
        if connection.recv.grant_in_full() {
            self.windows_due.extend(connection.id);
        }
        Ok(found)
    }

    /// Whether a frame is due. Delayed writes are due early once they reach `threshold` bytes.
    pub fn poll_frames(&mut self, cx: &mut Context, threshold: usize) -> bool {
        let is_due = cx.now >= self.send_at || self.delayed_bytes as usize >= threshold;
        (self.skip_to_ready(cx).is_some() && is_due)
            || !self.resets_due.is_empty()
            || !self.windows_due.is_empty()
            || self.credit_due().is_some()
    }

    /// Drops connections with nothing to send from the queue, and returns the next one and its ID.
    fn skip_to_ready(&mut self, cx: &mut Context) -> Option<(ConnectionKey, u64)> {
        while let Some(&key) = self.ready.front() {
            if let Some(connection) = cx.connections.get_mut(key).filter(|c| c.queued) {
                if let Some(id) = connection.id.filter(|_| connection.has_something_to_send()) {
                    return Some((key, id));
                }
                connection.queued = false;
            }
            self.ready.pop_front();
            self.quiet = self.quiet.saturating_sub(1);
        }
        (self.send_at, self.delayed_bytes) = (Time::NEVER, 0);
        None
    }

    pub fn write_frames(&mut self, cx: &mut Context, out: &mut Writer, sent: &mut Recovery) {
        if out.room() >= MAX_SMALL_FRAME
            && let Some(highest) = self.credit_due()
        {
            (self.credit, self.credit_lost) = (highest, false);
            Frame::Credit { highest }.write(out);
            sent.record(SentFrame::Credit);
        }
        while out.room() >= MAX_SMALL_FRAME
            && !self.resets_due.is_empty()
            && let Some(connection) = self.resets_due.pop_first()
        {
            Frame::Reset { connection, code: self.resets_unacknowledged[&connection] }.write(out);
            sent.record(SentFrame::Reset { connection });
        }
        while out.room() >= MAX_SMALL_FRAME
            && !self.windows_due.is_empty()
            && let Some(connection) = self.windows_due.pop_first()
        {
            let Connection { recv, send, .. } = &cx.connections[self.live[&connection]];
            let epochs = Epochs { own: recv.epoch, accepted: send.accepted_epoch };
            Frame::Window { connection, limit: recv.limit(), epochs }.write(out);
            sent.record(SentFrame::Window { connection });
        }
        let before = out.written();
        while let Some((key, id)) = self.skip_to_ready(cx)
            && self.write_payload(cx, key, id, out, sent)
        {
            self.ready.rotate_left(1);
            self.quiet = self.quiet.saturating_sub(1);
        }
        self.delayed_bytes = self.delayed_bytes.saturating_sub((out.written() - before) as u32);
    }

    /// Writes one data or datagram frame of a connection. False if the packet has no room for it.
    fn write_payload(
        &mut self,
        cx: &mut Context,
        key: ConnectionKey,
        id: u64,
        out: &mut Writer,
        sent: &mut Recovery,
    ) -> bool {
        let connection = &mut cx.connections[key];
        let offset = connection.send.next_offset();
        if let Some(datagrams) = connection.datagrams.as_mut().filter(|d| d.has_outgoing())
            && (offset.is_none() || (datagrams.has_turn && connection.send.has_started()))
        {
            let (memory, growth, counters) = (&mut cx.memory, &mut self.growth, &mut cx.counters);
            let keep = self.handshake == Handshake::AwaitingServer;
            let written = datagrams.write(&mut Account { memory, growth, counters }, id, keep, out);
            datagrams.has_turn = !written;
            if !datagrams.has_outgoing() {
                connection.send.release_end();
            }
            return written;
        }
        let Some(offset) = offset else { return false };
        let Some(room @ 1..) = out.room().checked_sub(data_overhead(id, offset)) else {
            return false;
        };
        let segment = connection.send.take_segment(room);
        let fill = |to: &mut [u8]| connection.send.read(offset, to);
        write_data(out, id, offset, segment.len.into(), segment.end, fill);
        connection.first_sent.get_or_insert(cx.now);
        connection.datagrams.iter_mut().for_each(|datagrams| datagrams.has_turn = true);
        sent.record(SentFrame::Data { connection: id, segment });
        true
    }

    pub fn on_outcome(&mut self, cx: &mut Context, outcome: Outcome) {
        match outcome {
            Outcome::Acked(SentFrame::Data { connection, segment }) => {
                let Some(&key) = self.live.get(&connection) else { return };
                let connection = &mut cx.connections[key];
                connection.send.on_acknowledged(&mut cx.memory, segment);
                if (connection.wants_space && connection.send.has_much_space())
                    || (connection.wants_flush && connection.send.is_flushed())
                {
                    (connection.wants_space, connection.wants_flush) = (false, false);
                    cx.notify(key);
                }
                self.retire_if_finished(cx, key);
            }
            Outcome::Lost(SentFrame::Data { connection, segment }) => {
                let Some(&key) = self.live.get(&connection) else { return };
                cx.counters.data_frames_lost += 1;
                cx.connections[key].send.on_lost(segment);
                self.schedule(cx, key, Time::ZERO);
            }
            Outcome::Acked(SentFrame::Reset { connection }) => {
                self.resets_due.remove(&connection);
                self.closed += u64::from(self.resets_unacknowledged.remove(&connection).is_some());
            }
            Outcome::Lost(SentFrame::Reset { connection })
                if self.resets_unacknowledged.contains_key(&connection) =>
            {
                self.resets_due.insert(connection);
            }
            Outcome::Lost(SentFrame::Window { connection })
                if self.live.contains_key(&connection) =>
            {
                self.windows_due.insert(connection);
            }
            Outcome::Lost(SentFrame::Credit) => self.credit_lost = true,
            _ => {}
        }
    }
}
