//! Moves a tunnel, with its applications' sockets, to the worker that reads its packets.

use super::session::Session;
use super::{ConnectionOwner, Worker};
use crate::config::Policy;
use crate::shared::Mail;
use minimalt_proto::{MoveHint, MovedTunnel, ResetCode};
use std::sync::Arc;

pub struct Migration {
    tunnel: MovedTunnel,
    sessions: Vec<Session>,
    /// What its connections were last checked against.
    policy: Arc<Policy>,
}

impl Worker {
    /// Call when no session waits to be watched or closed.
    pub(super) fn migrate(&mut self) {
        let steering = &self.shared.steering;
        steering.set_overloaded(
            self.index as u8,
            self.endpoint.is_nearly_full() || self.handshakes.has_backlog(),
        );
        while let Some(misplaced) = self.misplaced.pop() {
            if !self.shared.steering.is_overloaded(misplaced.worker) {
                self.send_tunnel(misplaced);
            }
        }
    }

    fn send_tunnel(&mut self, misplaced: MoveHint) {
        // Other threads know a connection in a backlog or a call by its worker.
        let can_move =
            |connection| matches!(self.holders.get(connection), Some(ConnectionOwner::Slot(_)));
        let Some(tunnel) = self.endpoint.export_tunnel(misplaced, can_move) else { return };
        let mut sessions = Vec::new();
        for connection in tunnel.held_connections() {
            if let Some(ConnectionOwner::Slot(slot)) = self.holders.remove(connection)
                && let Some(mut session) = self.remove_session(slot)
            {
                session.leave(self.poll.registry());
                sessions.push(session);
            }
        }
        let worker = usize::from(misplaced.worker);
        let shared_target =
            tunnel.target().filter(|(_, is_shared)| *is_shared).map(|(target, _)| target.clone());
        self.stragglers.on_departure(tunnel.gate_keys(), worker, self.now);
        let migration = Box::new(Migration { tunnel, sessions, policy: self.policy.clone() });
        match self.pass(worker, Mail::Migration(migration)) {
            Ok(()) => {
                shared_target.into_iter().for_each(|target| self.shared.set_home(target, worker))
            }
            Err(mail) => self.on_mail(*mail),
        }
    }

    pub(super) fn take_tunnel(&mut self, Migration { tunnel, sessions, policy }: Migration) {
        self.stragglers.on_arrival(&tunnel.gate_keys());
        let renamed = self.endpoint.import_tunnel(tunnel);
        for mut session in sessions {
            session.connection = renamed[&session.connection];
            // News of a reload, or of a forward's end, may have missed it on its way.
            if session.via.as_ref().is_some_and(|via| via.reports.is_closed()) {
                self.endpoint.reset(session.connection, ResetCode::Aborted);
            }
            self.add_session(session);
        }
        let latest = self.shared.policy.load_full();
        if !Arc::ptr_eq(&policy, &latest) {
            self.enforce(&policy, &latest);
        }
    }
}
