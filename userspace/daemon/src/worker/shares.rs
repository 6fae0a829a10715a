//! When descriptors, or memory for local calls, run short, the caller that holds most gives way.

use super::agenda::Urgency;
use super::{Holder, Slot, Worker};
use crate::shared::refusal_for;
use minimalt_client::{Code, Refusal};
use minimalt_proto::{Census, Claimant, ConnectionKey, Contest, ResetCode, Time};
use nix::sys::resource::{Resource, getrlimit};
use socket2::Socket;
use std::os::fd::AsRawFd;

const MAX_RESERVE: u64 = 256;
/// A uid with no more unfinished lines than this is only slow.
const FEW_GREETINGS: usize = 16;

/// Linux gives out the lowest free descriptor, so a new one's number tells how many are in use.
#[derive(Default)]
pub(super) struct Shares {
    limit: u64,
    pub census: Census<ConnectionKey>,
    pub evicted: u64,
}

impl Shares {
    /// The limit can be changed from outside.
    pub fn tidy(&mut self, now: Time) {
        self.limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
        self.census.forget_if_stale(now);
    }

    fn is_among_last(&self, socket: &Socket, reserve_divisor: u64) -> bool {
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
    /// For the socket of a new connection, which is in no epoll set. A `local` one has yet to get its memory.
    pub(super) fn make_room(
        &mut self,
        socket: &mut Socket,
        claimant: Claimant,
        local: bool,
    ) -> Result<(), Refusal> {
        if self.shares.is_in_reserve(socket) && self.drop_greeting(FEW_GREETINGS) {
            move_down(socket);
        }
        let refusal = match self.endpoint.shortage().filter(|_| local) {
            _ if self.shares.is_in_reserve(socket) => out_of_descriptors(),
            Some(shortage) => refusal_for(shortage),
            None => return Ok(()),
        };
        if self.shares.census.is_stale(self.now) {
            let sessions = self.slots.iter().filter_map(|(_, slot)| match slot {
                Slot::Session(session) => Some((session.claimant, session.connection)),
                Slot::Greeting(_) | Slot::Listener(_) => None,
            });
            self.shares.census = Census::take(self.now, sessions);
        }
        match self.shares.census.contest(claimant, |key| self.holders.contains_key(key)) {
            Contest::Evict(victim) => self.evict(victim),
            Contest::Admit if !self.shares.is_among_last(socket, 2) => {}
            Contest::Admit | Contest::Refuse => return Err(refusal),
        }
        move_down(socket);
        Ok(())
    }

    fn evict(&mut self, victim: ConnectionKey) {
        if let Some(&Holder::Slot(slot)) = self.holders.get(victim) {
            self.shares.evicted += 1;
            self.endpoint.reset(victim, ResetCode::Busy);
            self.schedule(slot, Urgency::Now);
            self.run_session(slot, Urgency::Now);
            self.tend_sockets();
        }
    }
}
