//! The order in which a worker attends to its applications: data before endings, and a part of a
//! crowd at a time.

use super::session::{Session, Step};
use super::{ConnectionOwner, FIRST_SLOT_TOKEN, Slot, Worker};
use minimalt_proto::{ConnectionKey, Time};
use mio::Token;
use socket2::Socket;
use std::collections::VecDeque;
use std::time::Duration;

const LAST_BYTES_TIMEOUT: Duration = Duration::from_secs(3);
/// As Linux waits for the other end of a TCP socket that has been closed.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(60);
/// How long an ending may be passed over for data.
const ENDING_DELAY: Duration = Duration::from_micros(200);
/// Applications hear of this many connections in one turn, or a quarter of those that wait. Served
/// all at once, a crowd moves as a convoy, and each host idles while the other works.
const MIN_SHARE: usize = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Urgency {
    None,
    /// Most likely there is only an end to pass on.
    Ending,
    Now,
}

/// Slots with something to do. An entry counts only while its session's urgency agrees.
#[derive(Default)]
pub(super) struct Agenda {
    now: VecDeque<usize>,
    endings: VecDeque<usize>,
    endings_due: Time,
    /// System calls that can wait until the packets have left.
    to_watch: Vec<usize>,
    to_close: Vec<Socket>,
}

impl Agenda {
    pub fn is_empty(&self) -> bool {
        self.now.is_empty() && self.endings.is_empty()
    }
}

impl Worker {
    pub(super) fn add_session(&mut self, session: Session) {
        let connection = session.connection;
        if !session.max_delay.is_zero() {
            self.endpoint.set_max_delay(connection, session.max_delay);
        }
        self.count_holder(session.claimant, connection);
        let slot = self.slots.insert(Slot::Session(session));
        self.holders.insert(connection, ConnectionOwner::Slot(slot));
        self.schedule(slot, Urgency::Now);
    }

    pub(super) fn schedule(&mut self, slot: usize, urgency: Urgency) {
        let Slot::Session(session) = &mut self.slots[slot] else { return };
        if urgency <= session.urgency {
            return;
        }
        session.urgency = urgency;
        if urgency == Urgency::Now {
            return self.agenda.now.push_back(slot);
        }
        if self.agenda.endings.is_empty() {
            self.agenda.endings_due = self.now + ENDING_DELAY;
        }
        self.agenda.endings.push_back(slot);
    }

    pub(super) fn on_session_changed(&mut self, slot: usize) {
        if let Slot::Session(session) = &self.slots[slot] {
            self.schedule(slot, session.urgency_of_change(&self.endpoint));
        }
    }

    /// Takes this turn's share of the endpoint's events. True if any gave an application work.
    pub(super) fn take_events(&mut self) -> bool {
        let share = MIN_SHARE.max(self.endpoint.events_waiting() / 4);
        let mut given = 0;
        while given < share
            && let Some(event) = self.endpoint.next_event()
        {
            let scheduled = self.agenda.now.len();
            self.on_event(event);
            given += usize::from(self.agenda.now.len() > scheduled);
        }
        given > 0
    }

    pub(super) fn run_sessions(&mut self) {
        let has_data = !self.agenda.now.is_empty();
        for _ in 0..self.agenda.now.len() {
            self.agenda
                .now
                .pop_front()
                .into_iter()
                .for_each(|slot| self.run_session(slot, Urgency::Now));
        }
        if !has_data || self.now >= self.agenda.endings_due {
            while let Some(slot) = self.agenda.endings.pop_front() {
                self.run_session(slot, Urgency::Ending);
            }
        }
    }

    pub(super) fn run_session(&mut self, slot: usize, urgency: Urgency) {
        let Some(Slot::Session(session)) = self.slots.get_mut(slot) else { return };
        if session.urgency != urgency {
            return;
        }
        session.urgency = Urgency::None;
        let step = session.pump(&mut self.endpoint, &mut self.scratch);
        if step != Step::Done && !session.is_watched() {
            self.agenda.to_watch.push(slot);
        }
        match step {
            Step::Done => self.end_session(slot),
            Step::Again => self.schedule(slot, Urgency::Now),
            Step::Doomed => {
                self.doomed.push_back((self.now + LAST_BYTES_TIMEOUT, session.connection))
            }
            Step::Orphaned => {
                self.orphans.push_back((self.now + ORPHAN_TIMEOUT, session.connection))
            }
            Step::Wait => {}
        }
    }

    /// Takes it off this worker, whether it has ended or moves to another.
    pub(super) fn remove_session(&mut self, slot: usize) -> Option<Session> {
        let Slot::Session(session) = self.slots.remove(slot) else { return None };
        self.shared.descriptors.remove((self.index, session.connection));
        Some(session)
    }

    fn end_session(&mut self, slot: usize) {
        if let Some(session) = self.remove_session(slot) {
            self.release(session.connection);
            self.agenda.to_close.push(session.into_socket());
        }
    }

    pub(super) fn release(&mut self, connection: ConnectionKey) {
        self.holders.remove(connection);
        self.endpoint.release(connection);
    }

    /// Call it before the next wait, so that no closed session's socket reports under a reused slot.
    pub(super) fn tend_sockets(&mut self) {
        while let Some(slot) = self.agenda.to_watch.pop() {
            if let Some(Slot::Session(session)) = self.slots.get_mut(slot)
                && session.watch(self.poll.registry(), Token(FIRST_SLOT_TOKEN + slot)).is_err()
            {
                self.end_session(slot);
            }
        }
        self.agenda.to_close.clear();
    }
}
