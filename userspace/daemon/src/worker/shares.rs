//! When descriptors, or memory for local calls, run short, the caller that holds most gives way.

use super::agenda::Urgency;
use super::{ConnectionOwner, Worker};
use crate::descriptors::{Holding, Victim};
use crate::shared::{Mail, refusal_for};
use minimalt_client::{Code, Refusal};
use minimalt_proto::{Admission, ConnectionKey, Holder, Holdings, ResetCode};
use nix::sys::resource::{Resource, getrlimit};
use socket2::Socket;
use std::os::fd::AsRawFd;

const MAX_RESERVE: u64 = 256;
/// A uid with no more unfinished lines than this is only slow.
pub(super) const FEW_GREETINGS: usize = 16;
/// The worker that takes the API's new sockets.
const DOOR_WORKER: usize = 0;

/// Linux gives out the lowest free descriptor, so a new one's number tells how many are in use.
#[derive(Default)]
pub(super) struct Shares {
    limit: u64,
    /// Of all workers' connections.
    descriptors: Holdings<Holding>,
    /// Of this worker's connections.
    memory: Holdings<Holding>,
    pub evicted: u64,
}

impl Shares {
    fn is_among_last(&self, socket: &impl AsRawFd, reserve_divisor: u64) -> bool {
        let reserve = (self.limit / 8).min(MAX_RESERVE) / reserve_divisor;
        self.limit > 0 && socket.as_raw_fd() as u64 >= self.limit - reserve
    }

    /// A socket that has waited may have its number from a burst that is over.
    pub fn is_in_reserve(&self, socket: &mut Socket) -> bool {
        if self.is_among_last(socket, 1) {
            move_down(socket);
        }
        self.is_among_last(socket, 1)
    }

    /// The last half of the reserve is the admins', and the daemon's own.
    pub fn is_for_admins(&self, socket: &mut Socket) -> bool {
        self.is_in_reserve(socket) && self.is_among_last(socket, 2)
    }
}

pub(super) fn out_of_descriptors() -> Refusal {
    Code::Busy.because("the daemon is out of file descriptors; raise its limit")
}

/// Takes the descriptor that was just freed, before the one who lost it can.
pub(super) fn move_down(socket: &mut Socket) {
    if let Some(lower) =
        socket.try_clone().ok().filter(|lower| lower.as_raw_fd() < socket.as_raw_fd())
    {
        *socket = lower;
    }
}

impl Worker {
    /// The limit can be changed from outside.
    pub(super) fn tidy_shares(&mut self) {
        debug_assert!(
            self.shared.descriptors.count(self.index) <= self.holders.len(),
            "a connection that has left this worker is still counted"
        );
        let shares = &mut self.shares;
        shares.limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
        shares.descriptors.forget_if_stale(self.now);
        shares.memory.forget_if_stale(self.now);
        let has_plenty =
            || self.poll.registry().try_clone().is_ok_and(|next| !shares.is_among_last(&next, 1));
        let mut placeholders = self.shared.descriptors.placeholders();
        if !placeholders.is_empty() && has_plenty() {
            placeholders.clear();
        }
    }

    pub(super) fn count_holder(&mut self, claimant: Holder, connection: ConnectionKey) {
        self.shared.descriptors.add((self.index, connection), claimant);
        for census in [&mut self.shares.descriptors, &mut self.shares.memory] {
            if !census.is_stale(self.now) {
                census.add(claimant, (self.index, connection));
            }
        }
    }

    /// For the socket of a new connection, which is in no epoll set. A `local` one has yet to get its memory.
    pub(super) fn make_room(
        &mut self,
        socket: &mut Socket,
        claimant: Holder,
        local: bool,
    ) -> Result<(), Refusal> {
        if self.shares.is_in_reserve(socket) {
            self.contest_descriptor(socket, claimant)?;
        }
        let Some(shortage) = self.endpoint.shortage().filter(|_| local) else { return Ok(()) };
        let descriptors = &self.shared.descriptors;
        if self.shares.memory.is_stale(self.now) {
            self.shares.memory = descriptors.census(self.now, self.index..self.index + 1);
        }
        match self.shares.memory.admit(claimant, |victim| descriptors.remove(victim)) {
            Admission::Evict((_, victim)) => self.evict(Victim::Connection(victim)),
            Admission::Admit => {}
            Admission::Refuse => return Err(refusal_for(shortage)),
        }
        Ok(())
    }

    fn contest_descriptor(&mut self, socket: &mut Socket, claimant: Holder) -> Result<(), Refusal> {
        let descriptors = &self.shared.descriptors;
        let victim = if descriptors.has_spare_lines() {
            Some((DOOR_WORKER, Victim::UnfinishedLine))
        } else {
            if self.shares.descriptors.is_stale(self.now) {
                let workers = 0..self.shared.mailboxes.len();
                self.shares.descriptors = descriptors.census(self.now, workers);
            }
            match self.shares.descriptors.admit(claimant, |victim| descriptors.remove(victim)) {
                Admission::Evict((worker, victim)) => Some((worker, Victim::Connection(victim))),
                Admission::Admit => None,
                Admission::Refuse => return Err(out_of_descriptors()),
            }
        };
        match victim {
            Some((worker, victim)) if worker == self.index => self.evict(victim),
            // Its number comes too late for this newcomer, which takes an earlier victim's.
            Some((worker, victim)) => {
                let asked = self.shared.mailboxes[worker].try_send(Mail::Evict(victim));
                if asked.is_ok() {
                    descriptors.placeholders().pop();
                }
            }
            None => {}
        }
        if self.shares.is_for_admins(socket) { Err(out_of_descriptors()) } else { Ok(()) }
    }

    pub(super) fn evict_for_another_worker(&mut self, victim: Victim) {
        self.evict(victim);
        let placeholder = self.poll.registry().try_clone().ok();
        let placeholder = placeholder.filter(|freed| !self.shares.is_among_last(freed, 1));
        self.shared.descriptors.placeholders().extend(placeholder);
    }

    fn evict(&mut self, victim: Victim) {
        let Victim::Connection(victim) = victim else {
            self.drop_greeting(FEW_GREETINGS);
            return;
        };
        if let Some(&ConnectionOwner::Slot(slot)) = self.holders.get(victim) {
            self.shares.evicted += 1;
            self.endpoint.reset(victim, ResetCode::Busy);
            self.schedule(slot, Urgency::Now);
            self.run_session(slot, Urgency::Now);
            self.tend_sockets();
        }
    }
}
