//! The servers that a client is searching for, and what it has tried.

use crate::{Identity, Path, Time};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// Long enough for the application to hear of the failure, and ask.
const KEPT_AFTER_END: Duration = Duration::from_secs(10);
const MAX_KEPT: usize = 4096;
const MAX_ATTEMPTS: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Seen {
    Nothing,
    /// ICMP port unreachable, or a refused TCP connection.
    PortClosed,
    /// Something has accepted a TCP connection.
    Connected,
    /// The server's gate has answered, and the server has not.
    Puzzle,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Attempt {
    pub path: Path,
    pub seen: Seen,
}

#[derive(Default, Serialize, Deserialize)]
struct Search {
    probes: u32,
    /// Since when the server has been silent, or when the last probe ended.
    since: Time,
    attempts: Vec<Attempt>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Searches(HashMap<Identity, Search>);

impl Searches {
    pub fn begin(&mut self, server: Identity, now: Time) {
        let search = self.0.entry(server).or_default();
        if search.probes == 0 {
            *search = Search { since: now, ..Search::default() };
        }
        search.probes += 1;
    }

    pub fn end(&mut self, server: Identity, now: Time) {
        let is_full = self.0.len() > MAX_KEPT;
        let Some(search) = self.0.get_mut(&server) else { return };
        search.probes -= 1;
        if search.probes == 0 {
            search.since = now;
            if is_full || search.attempts.is_empty() {
                self.0.remove(&server);
            }
        }
    }

    pub fn note(&mut self, server: Identity, path: Path, seen: Seen) {
        let Some(Search { attempts, .. }) = self.0.get_mut(&server) else { return };
        let is_same = |it: &Attempt| (it.path.remote, it.path.via) == (path.remote, path.via);
        match attempts.iter().position(is_same) {
            Some(index) if seen != Seen::Nothing => attempts[index].seen = seen,
            None if attempts.len() < MAX_ATTEMPTS => attempts.push(Attempt { path, seen }),
            _ => {}
        }
    }

    pub fn on_answered(&mut self, server: Identity, now: Time) {
        if let Some(search) = self.0.get_mut(&server) {
            (search.since, search.attempts) = (now, Vec::new());
        }
    }

    pub fn note_all(&mut self, seen_on: impl Fn(&Path) -> Option<Seen>) {
        for attempt in self.0.values_mut().flat_map(|search| &mut search.attempts) {
            attempt.seen = seen_on(&attempt.path).unwrap_or(attempt.seen);
        }
    }

    pub fn is_running(&self, server: &Identity) -> bool {
        self.0.get(server).is_some_and(|search| search.probes > 0)
    }

    pub fn attempts(&self, server: &Identity) -> &[Attempt] {
        self.0.get(server).map_or(&[], |search| &search.attempts)
    }

    /// The servers that are being probed, and have not answered for this long.
    pub fn silent_for(&self, span: Duration, now: Time) -> impl Iterator<Item = Identity> {
        let silent = self.0.iter().filter(move |(_, it)| it.probes > 0 && now - it.since >= span);
        silent.map(|(server, _)| *server)
    }

    pub fn forget_old(&mut self, now: Time) {
        self.0.retain(|_, search| search.probes > 0 || now - search.since < KEPT_AFTER_END);
        self.0.shrink_to_fit();
    }
}
