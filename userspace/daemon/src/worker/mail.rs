//! What other threads ask of a worker.

use super::Worker;
use super::platform::WorkerPlatform;
use crate::shared::{Mail, Report};
use minimalt_proto::{LookupId, Time};

const MAIL_PER_TURN: usize = 256;

impl Worker {
    /// True if there may be more.
    pub(super) fn read_mail(&mut self) -> bool {
        (0..MAIL_PER_TURN).all(|_| self.mail.try_recv().map(|mail| self.on_mail(*mail)).is_ok())
    }

    pub(super) fn on_mail(&mut self, mail: Mail) {
        match mail {
            Mail::Connect(caller, route, wish) => self.connect(caller, route, wish),
            Mail::Call(route, wish, question, reply) => self.call(&route, wish, question, reply),
            Mail::Answer(connection, answer) => self.answer(connection, &answer),
            Mail::Reloaded(reply) => _ = reply.send(self.apply_policy()),
            Mail::Forward(listener, forward) => self.add_listener(listener, forward),
            Mail::ForwardEnded(forward) => self.end_forward(&forward),
            Mail::Tap(sender) => self.tap.start(sender),
            Mail::Accept(caller, service, connection) => {
                self.accept_from_backlog(caller, service, connection)
            }
            Mail::Withdrawn(connection) => self.on_withdrawn(connection),
            Mail::Evict(victim) => self.evict_for_another_worker(victim),
            Mail::Lookup(target, reply) => {
                let ticket = LookupId(self.lookups.insert(reply) as u64);
                self.endpoint.lookup(target, ticket);
            }
            Mail::Inquiry(inquiry) => self.endpoint.answer_probe(inquiry),
            Mail::Migration(migration) => self.take_tunnel(*migration),
            Mail::Packet(arrival, mut packet) => self.on_forwarded_packet(arrival, &mut packet),
            Mail::Solved(job, solution) => self.endpoint.solved(&job, solution),
            Mail::NetworkChanged => self.on_network_changed(),
            Mail::Blocked(networks) => self.endpoint.close_tunnels_from(|address| {
                networks.iter().any(|network| network.contains(&address))
            }),
            Mail::PortsClosed(peers) => self.endpoint.on_ports_closed(&peers),
            Mail::KeysRotated => self.tidy(),
            Mail::Rekey(reply) => _ = reply.send(self.endpoint.rekey_all()),
            Mail::Report { max_tunnels, reply } => drop(reply.send(self.report(max_tunnels))),
            Mail::Drain => {
                self.door = None;
                self.abandon_calls(Time::NEVER);
                self.endpoint.drain();
            }
            Mail::Stop => {
                self.stopping = true;
                self.endpoint.close_all();
            }
        }
    }

    /// Sends the request to the worker that it is for. If that is overloaded, it comes back.
    pub(super) fn pass(&mut self, worker: usize, mail: Mail) -> Result<(), Box<Mail>> {
        if worker != self.index {
            return self.shared.mailboxes[worker].try_send(mail);
        }
        self.on_mail(mail);
        Ok(())
    }

    fn on_network_changed(&mut self) {
        self.endpoint.platform_mut::<WorkerPlatform>().sources.clear();
        self.port.on_network_changed();
        if self.endpoint.network_changed(false) && self.may_change_port {
            match self.port.change_port() {
                Ok(()) => _ = self.endpoint.network_changed(true),
                Err(error) => tracing::warn!("cannot take a new port after a move: {error}"),
            }
        }
    }

    fn report(&self, max_tunnels: usize) -> Report {
        let (buffered_bytes, reserved_bytes) = self.endpoint.memory();
        let mut protocol = self.endpoint.counters();
        protocol.connections_evicted += self.shares.evicted;
        Report {
            protocol,
            port: self.stragglers.add_to(self.port.counters()),
            tunnel_count: self.endpoint.tunnel_count(),
            tunnels: self.endpoint.tunnels().take(max_tunnels).collect(),
            connections: self.endpoint.connection_count(),
            capture_dropped: self.tap.dropped,
            buffered_bytes,
            reserved_bytes,
            pooled_bytes: self.endpoint.pooled_bytes(),
            first_packets_shed: self.handshakes.shed,
        }
    }
}
