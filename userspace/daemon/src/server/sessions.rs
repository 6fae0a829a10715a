//! A worker's sessions, and the order in which they run.

use super::journal::{Call, Journal, Outcome};
use super::{Core, tokens};
use crate::authorization::Authorization;
use crate::session::{Scratch, Session, Step};
use crate::shared::Shared;
use minimalt_proto::{ConnectionKey, ResetCode, Time};
use serde::{Deserialize, Serialize};
use slotmap::SecondaryMap;
use socket2::Socket;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

/// How long a session that has only an end to pass on may wait behind those with data.
const ENDING_DELAY: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Priority {
    Ending,
    Data,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub session: Session,
    #[serde(skip)]
    queued: Option<Priority>,
    /// The last [`Step::WaitAtMost`] that was given a deadline.
    #[serde(skip)]
    timeout: Option<Duration>,
}

/// Boxed, since idle tunnels have keys too.
pub(super) type Entries = SecondaryMap<ConnectionKey, Box<Entry>>;

pub(super) struct Sessions {
    shared: Arc<Shared>,
    entries: Entries,
    run_queue: VecDeque<ConnectionKey>,
    endings: VecDeque<ConnectionKey>,
    endings_wait_since: Option<Time>,
    deadlines: Vec<(Time, ConnectionKey)>,
    /// System calls that can wait until the packets have left.
    to_watch: Vec<ConnectionKey>,
    to_close: Vec<Socket>,
    pub scratch: Scratch,
    pub journal: Journal,
}

impl Sessions {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            entries: SecondaryMap::new(),
            run_queue: VecDeque::new(),
            endings: VecDeque::new(),
            endings_wait_since: None,
            deadlines: Vec::new(),
            to_watch: Vec::new(),
            to_close: Vec::new(),
            scratch: Scratch::new(),
            journal: Journal::default(),
        }
    }

    pub fn entries(&self) -> &Entries {
        &self.entries
    }

    pub fn iter(&self) -> impl Iterator<Item = (ConnectionKey, &Session)> {
        self.entries.iter().map(|(key, entry)| (key, &entry.session))
    }

    pub fn contains(&self, key: ConnectionKey) -> bool {
        self.entries.contains_key(key)
    }

    pub fn has_work(&self) -> bool {
        !self.run_queue.is_empty() || !self.endings.is_empty()
    }

    pub fn queued(&self) -> usize {
        self.run_queue.len()
    }

    pub fn insert(&mut self, core: &mut Core, key: ConnectionKey, session: Session) {
        core.endpoint.set_max_delay(key, session.max_delay);
        self.shared.descriptors.add((core.index, key), session.holder);
        self.entries.insert(key, Box::new(Entry { session, queued: None, timeout: None }));
        self.schedule(key, Priority::Data);
    }

    /// Takes it off this worker, whether it has ended or moves to another.
    pub fn remove(&mut self, core: &Core, key: ConnectionKey) -> Option<Session> {
        self.shared.descriptors.remove((core.index, key));
        Some(self.entries.remove(key)?.session)
    }

    /// Resets those that are `unwanted`, and counts them.
    pub fn reset_where(
        &self,
        core: &mut Core,
        mut unwanted: impl FnMut(&Session) -> bool,
    ) -> usize {
        let mut count = 0;
        for (key, _) in self.entries.iter().filter(|(_, entry)| unwanted(&entry.session)) {
            core.endpoint.reset(key, ResetCode::Aborted);
            count += 1;
        }
        count
    }

    pub fn on_ready(&mut self, key: ConnectionKey, event: &mio::event::Event) {
        if let Some(entry) = self.entries.get_mut(key) {
            entry.session.socket.on_ready(event);
            self.schedule(
                key,
                if event.is_read_closed() { Priority::Ending } else { Priority::Data },
            );
        }
    }

    pub fn on_changed(&mut self, core: &Core, key: ConnectionKey) {
        if let Some(entry) = self.entries.get(key) {
            let is_ending = entry.session.is_delivering() && core.endpoint.is_drained(key);
            self.schedule(key, if is_ending { Priority::Ending } else { Priority::Data });
        }
    }

    fn schedule(&mut self, key: ConnectionKey, priority: Priority) {
        let queued = &mut self.entries[key].queued;
        if *queued < Some(priority) {
            *queued = Some(priority);
            match priority {
                Priority::Ending => self.endings.push_back(key),
                Priority::Data => self.run_queue.push_back(key),
            }
        }
    }

    /// Gives each that has something to do one turn.
    pub fn run_queued(&mut self, core: &mut Core) {
        let has_data = !self.run_queue.is_empty();
        for _ in 0..self.run_queue.len() {
            self.run_queue.pop_front().into_iter().for_each(|key| self.run_if_queued(core, key));
        }
        if self.endings.is_empty()
            || (has_data
                && core.now < *self.endings_wait_since.get_or_insert(core.now) + ENDING_DELAY)
        {
            return;
        }
        self.endings_wait_since = None;
        while let Some(key) = self.endings.pop_front() {
            self.run_if_queued(core, key);
        }
    }

    fn run_if_queued(&mut self, core: &mut Core, key: ConnectionKey) {
        if self.entries.get(key).is_some_and(|entry| entry.queued.is_some()) {
            self.run(core, key);
        }
    }

    pub fn run(&mut self, core: &mut Core, key: ConnectionKey) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        entry.queued = None;
        let step = entry.session.pump(&mut core.endpoint, key, &mut self.scratch);
        if step != Step::Done && !entry.session.socket.is_watched() {
            self.to_watch.push(key);
        }
        match step {
            Step::Done => self.end(core, key),
            Step::Again => self.schedule(key, Priority::Data),
            Step::WaitAtMost(timeout) if entry.timeout.replace(timeout) != Some(timeout) => {
                self.deadlines.push((core.now + timeout, key))
            }
            Step::WaitAtMost(_) | Step::Wait => {}
        }
    }

    fn end(&mut self, core: &mut Core, key: ConnectionKey) {
        if let Some(session) = self.remove(core, key) {
            if let Authorization::Serving { service, user, .. } = session.authorization {
                self.journal.add_bytes(
                    service,
                    session.socket.bytes_read,
                    session.socket.bytes_written,
                );
                if let Some((peer, cause)) = session.target_failure(core.endpoint.age(key)) {
                    let policy = self.shared.policy.load();
                    let (call, outcome) = (
                        Call { service, user, peer },
                        Outcome::target_failed(&policy, &service, cause),
                    );
                    self.journal.record((&policy, &self.shared.offers), core.now, call, outcome);
                }
            }
            core.endpoint.release(key);
            self.to_close.push(session.socket.socket);
        }
    }

    pub fn update_sockets(&mut self, core: &mut Core) {
        while let Some(key) = self.to_watch.pop() {
            if let Some(entry) = self.entries.get_mut(key)
                && entry.session.socket.watch(&core.registry, tokens::of_session(key)).is_err()
            {
                self.end(core, key);
            }
        }
        self.to_close.clear();
    }

    pub fn maintain(&mut self, core: &mut Core) {
        debug_assert!(self.shared.descriptors.count(core.index) <= self.entries.len());
        self.deadlines.retain(|(_, key)| self.entries.contains_key(*key));
        for (_, key) in self.deadlines.extract_if(.., |(due, _)| *due <= core.now) {
            core.endpoint.reset(key, ResetCode::Aborted);
        }
        self.scratch.wipe();
    }
}
