//! When descriptors, or memory for local calls, run short, the caller that holds most is evicted.

use super::listener::FEW_PENDING;
use super::{ApiServer, Command, Core, LISTENING_WORKER};
use crate::descriptors::{DescriptorLimit, Descriptors, Holding, Victim, out_of_descriptors};
use minimalt_proto::{Admission, Holder, Holdings, ResetCode, Time};
use minimalt_rpc::Refusal;
use minimalt_runtime::engine::refusal_for;
use socket2::Socket;

pub(super) struct Pressure {
    pub limit: DescriptorLimit,
    /// Of all workers' connections.
    descriptors: Holdings<Holding>,
    /// Of this worker's connections.
    memory: Holdings<Holding>,
}

impl Pressure {
    pub fn new() -> Self {
        Self {
            limit: DescriptorLimit::current(),
            descriptors: Holdings::default(),
            memory: Holdings::default(),
        }
    }

    pub fn count(&mut self, holder: Holder, holding: Holding, now: Time) {
        for holdings in [&mut self.descriptors, &mut self.memory] {
            if !holdings.is_stale(now) {
                holdings.add(holder, holding);
            }
        }
    }

    pub fn maintain(&mut self, core: &Core, all: &Descriptors) {
        self.limit = DescriptorLimit::current();
        self.descriptors.forget_if_stale(core.now);
        self.memory.forget_if_stale(core.now);
        let mut placeholders = all.placeholders();
        if !placeholders.is_empty() && self.placeholder(core).is_some() {
            placeholders.clear();
        }
    }

    /// The lowest free descriptor, unless that is in the reserve.
    fn placeholder(&self, core: &Core) -> Option<mio::Registry> {
        core.registry.try_clone().ok().filter(|lowest| self.limit.is_below_reserve(lowest))
    }

    /// Who must give up a descriptor for a newcomer, and on which worker.
    fn descriptor_victim(
        &mut self,
        core: &Core,
        all: &Descriptors,
        holder: Holder,
    ) -> Result<Option<(usize, Victim)>, Refusal> {
        if all.has_excess_requests() {
            return Ok(Some((LISTENING_WORKER, Victim::PendingRequest)));
        }
        if self.descriptors.is_stale(core.now) {
            self.descriptors = all.snapshot(core.now, 0..core.node.mailboxes.len());
        }
        match self.descriptors.admit(holder, |victim| all.remove(victim)) {
            Admission::Evict((worker, victim)) => Ok(Some((worker, Victim::Connection(victim)))),
            Admission::Admit => Ok(None),
            Admission::Refuse => Err(out_of_descriptors()),
        }
    }

    fn memory_victim(
        &mut self,
        core: &Core,
        all: &Descriptors,
        holder: Holder,
    ) -> Result<Option<Victim>, Refusal> {
        let Some(shortage) = core.endpoint.shortage() else { return Ok(None) };
        if self.memory.is_stale(core.now) {
            self.memory = all.snapshot(core.now, core.index..core.index + 1);
        }
        match self.memory.admit(holder, |victim| all.remove(victim)) {
            Admission::Evict((_, victim)) => Ok(Some(Victim::Connection(victim))),
            Admission::Admit => Ok(None),
            Admission::Refuse => Err(refusal_for(shortage)),
        }
    }
}

impl ApiServer {
    /// For the socket of a new connection, which is in no epoll set.
    pub(super) fn admit_socket(
        &mut self,
        core: &mut Core,
        socket: &mut Socket,
        holder: Holder,
    ) -> Result<(), Refusal> {
        if !self.pressure.limit.stays_in_reserve(socket) {
            return Ok(());
        }
        match self.pressure.descriptor_victim(core, &self.shared.descriptors, holder)? {
            Some((worker, victim)) if worker == core.index => self.evict(core, victim),
            // That worker frees the descriptor too late for this socket, which takes one freed earlier.
            Some((worker, victim)) if !core.node.mailboxes[worker].is_full() => {
                core.node.send(worker, Command::Evict(victim));
                self.shared.descriptors.placeholders().pop();
            }
            _ => {}
        }
        if self.pressure.limit.stays_in_admin_reserve(socket) {
            Err(out_of_descriptors())
        } else {
            Ok(())
        }
    }

    /// For a local call. The endpoint does the same for its peers' calls.
    pub(super) fn admit_call(&mut self, core: &mut Core, holder: Holder) -> Result<(), Refusal> {
        let victim = self.pressure.memory_victim(core, &self.shared.descriptors, holder)?;
        victim.into_iter().for_each(|victim| self.evict(core, victim));
        Ok(())
    }

    pub(super) fn evict_for_another_worker(&mut self, core: &mut Core, victim: Victim) {
        self.evict(core, victim);
        self.shared.descriptors.placeholders().extend(self.pressure.placeholder(core));
    }

    fn evict(&mut self, core: &mut Core, victim: Victim) {
        match (victim, &mut self.listener) {
            (Victim::Connection(key), _) if self.sessions.contains(key) => {
                core.evicted += 1;
                core.endpoint.reset(key, ResetCode::Busy);
                self.sessions.run(core, key);
                self.sessions.update_sockets(core);
            }
            (Victim::PendingRequest, Some(listener)) => {
                listener.evict(&core.registry, FEW_PENDING);
                self.shared.descriptors.set_has_excess_requests(listener.has_excess_requests());
            }
            _ => {}
        }
    }
}
