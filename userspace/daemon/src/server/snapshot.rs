//! What a worker's API server hands to a daemon that takes over.

use super::journal::Journal;
use super::listener::PendingRequests;
use super::sessions::Entries;
use super::{ApiServer, Core, questions};
use foldhash::HashMap;
use minimalt_proto::{ConnectionKey, Incoming, snapshot_format};
use std::sync::LazyLock;

snapshot_format!(pub SavingServer, SavedServer {
    sessions: Entries,
    journal: Journal,
    backlog: HashMap<ConnectionKey, (Incoming, u32)>,
    held_back: Option<Vec<Incoming>>,
    questions: questions::Arriving,
    pending: PendingRequests,
});

impl ApiServer {
    /// The listeners are not in it. The control plane has them too, and gives them to the workers again.
    pub fn save(&self) -> SavingServer<'_> {
        static NONE: LazyLock<PendingRequests> = LazyLock::new(PendingRequests::default);
        SavingServer {
            sessions: self.sessions.entries(),
            journal: &self.sessions.journal,
            backlog: &self.backlog,
            held_back: &self.held_back,
            questions: &self.questions,
            pending: self.listener.as_ref().map_or(&NONE, |listener| listener.pending()),
        }
    }

    /// Call after the endpoint and the offers are restored. It resets what the policy no longer
    /// allows, but touches no socket until the worker runs. Returns how many that is.
    pub fn restore(
        &mut self,
        core: &mut Core,
        saved: SavedServer,
        keeps_authorities: bool,
    ) -> usize {
        (self.backlog, self.held_back, self.questions) =
            (saved.backlog, saved.held_back, saved.questions);
        self.sessions.journal = saved.journal;
        for (key, entry) in saved.sessions {
            self.sessions.insert(core, key, entry.session);
        }
        if let Some(listener) = &mut self.listener {
            listener.restore(&core.registry, saved.pending);
        }
        self.policy = self.shared.policy.load_full();
        self.enforce(core, &self.policy.clone(), keeps_authorities)
    }
}
