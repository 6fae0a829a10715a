//! The frames that belong to connections: reading them, writing them, and their close_reason.

use super::{CONTROL, Connections};
use crate::connection::Stage;
use crate::context::Context;
use crate::error::Reject;
use crate::stream::Account;
use crate::transport::{Outcome, Recovery, SentFrame};
use crate::wire::codec::Writer;
use crate::wire::frame::{Fragment, Frame, MAX_SMALL_FRAME, data_overhead, write_data};
use crate::wire::header::Role;
use crate::wire::rpc::CRITICAL;
use crate::{ConnectionKey, Failure, ResetCode, Time};

/// With memory scarce, a peer that acknowledges no refusals is owed no more than this many.
const MAX_BUSY_REFUSALS: usize = 64;

/// Past this, a peer that has not proved its address gets no more room for datagrams. It holds what
/// fits in the packets that a client sends before it hears back.
const UNPROVED_GROWTH: u64 = 96 * 1024;

impl Connections {
    /// True for an ID that the client may use and has not.
    fn is_new(&self, id: u64) -> Result<bool, Reject> {
        match (id == CONTROL || self.used.contains(id), self.role) {
            (true, _) => Ok(false),
            (false, Role::Server) if id <= self.credit => Ok(true),
            (false, _) => Err(Reject::Violation),
        }
    }

    /// `None` for a connection that has ended or is refused.
    fn find_or_create(
        &mut self,
        cx: &mut Context,
        id: u64,
    ) -> Result<Option<ConnectionKey>, Reject> {
        Ok(match self.live.get(&id) {
            _ if id == CONTROL && self.role == Role::Server && !cx.memory.is_plentiful() => {
                return Err(Reject::NotNow);
            }
            _ if id == CONTROL => Some(self.control(cx)),
            Some(key) => Some(*key),
            None if !self.is_new(id)? => None,
            None if self.unproved && cx.memory.is_closed_to_unvalidated() => {
                return Err(Reject::NotNow);
            }
            // This packet has reached the reserve. Who may take from it is known by the next.
            None if cx.memory.is_tight() && cx.holdings.is_stale(cx.now) => {
                return Err(Reject::NotNow);
            }
            None if cx.memory.is_scarce()
                && self.resets_unacknowledged.len() >= MAX_BUSY_REFUSALS =>
            {
                return Err(Reject::NotNow);
            }
            None => self.create(cx, id),
        })
    }

    pub fn on_datagram(
        &mut self,
        cx: &mut Context,
        id: u64,
        fragment: Fragment,
        bytes: &[u8],
    ) -> Result<(), Reject> {
        if id == CONTROL {
            return Err(Reject::Violation);
        }
        let Some(key) = self.find_or_create(cx, id)? else {
            cx.counters.datagrams_dropped += u64::from(fragment.offset == 0);
            return Ok(());
        };
        if self.unproved && (self.growth >= UNPROVED_GROWTH || cx.memory.has_many_unvalidated()) {
            cx.counters.datagrams_dropped += u64::from(fragment.offset == 0);
            return Ok(());
        }
        let now = cx.now;
        let (datagrams, mut account) = cx.datagrams(key, &mut self.growth);
        let arrived = datagrams.on_fragment(&mut account, now, fragment, bytes);
        self.sweep_at = self.sweep_at.min(datagrams.deadline());
        if arrived && cx.connections[key].is_open() {
            cx.notify(key);
        }
        Ok(())
    }

    /// The gate has turned the first flight away, and its datagrams with it.
    pub fn resend_datagrams(&mut self, cx: &mut Context) {
        for key in self.keys() {
            let connection = &mut cx.connections[key];
            connection.datagrams.iter_mut().for_each(|datagrams| datagrams.resend_kept());
            if connection.has_datagrams_to_send() {
                connection.send.hold_end();
                self.wake(cx, key);
            }
        }
    }

    pub fn stop_keeping_datagrams(&mut self, cx: &mut Context) {
        self.keeps_datagrams = false;
        for &key in self.live.values() {
            if cx.connections[key].datagrams.is_some() {
                let (datagrams, mut account) = cx.datagrams(key, &mut self.growth);
                datagrams.forget_kept(&mut account);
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
    ) -> Result<(), Reject> {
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

    pub fn on_reset(&mut self, cx: &mut Context, id: u64, code: ResetCode) -> Result<(), Reject> {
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

    pub fn on_window(&mut self, cx: &mut Context, id: u64, limit: u64) {
        if let Some(&key) = self.live.get(&id) {
            cx.connections[key].send.raise_limit(limit);
            self.wake(cx, key);
        }
    }

    pub fn on_credit(&mut self, cx: &mut Context, highest: u64) {
        self.credit = self.credit.max(highest);
        self.spend_credit(cx);
    }

    /// Takes the next control RPC off a connection, past any that are unknown and not critical.
    pub fn next_control(
        &mut self,
        cx: &mut Context,
        key: ConnectionKey,
        known: &[u16],
    ) -> Result<Option<(u16, Vec<u8>)>, Reject> {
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

    /// Writes that wait for company count once `enough` bytes of them do.
    pub fn has_frames(&mut self, cx: &mut Context, enough: usize) -> bool {
        let ripe = cx.now >= self.send_at || self.waiting_bytes as usize >= enough;
        (self.next_ready(cx).is_some() && ripe)
            || !self.resets_due.is_empty()
            || !self.windows_due.is_empty()
            || self.credit_due().is_some()
    }

    /// The connection whose turn it is, with its ID.
    fn next_ready(&mut self, cx: &mut Context) -> Option<(ConnectionKey, u64)> {
        while let Some(&key) = self.ready.front() {
            if let Some(connection) = cx.connections.get_mut(key).filter(|c| c.queued) {
                if let Some(id) = connection.id.filter(|_| connection.has_something_to_send()) {
                    return Some((key, id));
                }
                connection.queued = false;
            }
            self.ready.pop_front();
        }
        (self.send_at, self.waiting_bytes) = (Time::NEVER, 0);
        None
    }

    pub fn write_frames(&mut self, cx: &mut Context, out: &mut Writer, sent: &mut Recovery) {
        if out.room() >= MAX_SMALL_FRAME
            && let Some(highest) = self.credit_due()
        {
            (self.credit, self.credit_lost) = (highest, false);
            Frame::Credit { highest }.write(out);
            sent.carry(SentFrame::Credit);
        }
        while out.room() >= MAX_SMALL_FRAME
            && !self.resets_due.is_empty()
            && let Some(connection) = self.resets_due.pop_first()
        {
            Frame::Reset { connection, code: self.resets_unacknowledged[&connection] }.write(out);
            sent.carry(SentFrame::Reset { connection });
        }
        while out.room() >= MAX_SMALL_FRAME
            && !self.windows_due.is_empty()
            && let Some(connection) = self.windows_due.pop_first()
        {
            let limit = cx.connections[self.live[&connection]].recv.limit();
            Frame::Window { connection, limit }.write(out);
            sent.carry(SentFrame::Window { connection });
        }
        let before = out.written();
        while let Some((key, id)) = self.next_ready(cx)
            && self.take_turn(cx, key, id, out, sent)
        {
            self.ready.rotate_left(1);
        }
        self.waiting_bytes = self.waiting_bytes.saturating_sub((out.written() - before) as u32);
    }

    /// Writes one frame of a connection. False if the packet has no room for it.
    fn take_turn(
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
            let (memory, counters) = (&mut cx.memory, &mut cx.counters);
            let mut account = Account { memory, tunnel_growth: &mut self.growth, counters };
            let written = datagrams.write(&mut account, id, self.keeps_datagrams, out);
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
        sent.carry(SentFrame::Data { connection: id, segment });
        true
    }

    pub fn on_outcome(&mut self, cx: &mut Context, outcome: Outcome) {
        match outcome {
            Outcome::Acknowledged(SentFrame::Data { connection, segment }) => {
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
                self.wake(cx, key);
            }
            Outcome::Acknowledged(SentFrame::Reset { connection }) => {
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
