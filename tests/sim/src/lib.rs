//! A client and a server joined by a bad network, in virtual time. Everything follows from a seed,
//! and the protocol's promises are checked after every step.

mod costs;
mod flows;
mod host;
mod network;
mod observer;
mod promises;
mod router;
mod routes;
pub mod scenario;
mod sites;
mod spy;
mod tokens;

pub use flows::{Flow, FlowId, Outcome, Plan};
pub use host::{Collector, Host};
pub use network::{Conditions, EcnFault, Fate, Packet};
pub use observer::{Observer, Reading};
pub use router::Router;
pub use routes::Routes;
pub use spy::Spy;

use costs::heap_growth;
use flows::Flows;
use minimalt_proto::wire::boxing::Version;
use minimalt_proto::{Config, Event, Identity, PostQuantum, Request, Target, Time};
use minimalt_sodium::{Secret, SigningKey};
use network::Network;
use promises::Promises;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

pub const SERVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1)), 7400);
pub const SERVER_V6: SocketAddr =
    SocketAddr::new(IpAddr::V6(Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 1)), 7400);
/// Addresses that a server may have listed, but where nothing listens.
pub const DEAD: [SocketAddr; 2] = [
    SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 2)), 7400),
    SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 3)), 7400),
];
/// The port that a relay has lent the server.
pub const RELAY: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 9)), 20_000);
/// An address that forged packets name, and that never answers.
pub const VICTIM: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 9, 9, 9)), 53);

/// More steps than this without time passing is a busy loop.
const MAX_STEPS_PER_INSTANT: u32 = 100_000;

pub struct Sim {
    pub client: Host,
    pub server: Host,
    pub network: Network,
    pub flows: Flows,
    pub target: Arc<Target>,
    pub user: Arc<SigningKey>,
    pub rng: fastrand::Rng,
    promises: Promises,
    now: Time,
    moves: u16,
    /// The client looks a silent server up again.
    follows_moves: bool,
}

fn signing_key(rng: &mut fastrand::Rng) -> SigningKey {
    SigningKey::from_seed(Secret::filled_by(|bytes| rng.fill(bytes)))
}

impl Sim {
    /// Default settings on a clean path with a 20 ms round trip.
    pub fn pair() -> Self {
        Self::with(Config::default())
    }

    pub fn with(config: Config) -> Self {
        Self::new(0, config.clone(), config, &Version::ALL)
    }

    pub fn new(seed: u64, client: Config, server: Config, versions: &[Version]) -> Self {
        costs::fill_secret_pool();
        let mut rng = fastrand::Rng::with_seed(seed);
        let key = signing_key(&mut rng);
        let target = Target::new(Identity::of(&key), vec![SERVER, SERVER_V6]);
        Self {
            client: Host::new(client, client_address(0, false), None, rng.fork()),
            server: Host::new(server, SERVER, Some((key, versions.to_vec())), rng.fork()),
            network: Network::new(rng.fork()),
            flows: Flows::default(),
            target: Arc::new(target),
            user: Arc::new(signing_key(&mut rng)),
            rng,
            promises: Promises::default(),
            now: Time::ZERO,
            moves: 0,
            follows_moves: false,
        }
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn start(&mut self, plan: Plan) -> FlowId {
        let request = Request {
            target: self.target.clone(),
            service: plan.service.parse().expect("a valid service name"),
            user: plan.with_user.then(|| self.user.clone()),
            own_tunnel: plan.own_tunnel,
        };
        let (id, endpoint) = (self.flows.add(plan, self.now), self.client.endpoint_at(self.now));
        self.client.costs.heap += heap_growth(|| self.flows.start(endpoint, request, id, self.now));
        id
    }

    /// Runs one flow to its outcome.
    pub fn complete(&mut self, plan: Plan) -> &Flow {
        let flow = self.start(plan);
        self.finish(flow)
    }

    pub fn finish(&mut self, flow: FlowId) -> &Flow {
        let limit = Duration::from_secs(2 * 3600);
        assert!(self.run_until(limit, |sim| sim.flows[flow].outcome.is_some()), "a flow hangs");
        &self.flows[flow]
    }

    /// A small exchange that leaves the record known and no tunnel open.
    pub fn learn_record(&mut self) {
        self.complete(Plan { own_tunnel: true, ..Plan::exchange() });
        self.run_until_tunnels_expire();
        self.network.capture.clear();
    }

    pub fn run_for(&mut self, span: Duration) {
        self.run_until(span, |_| false);
    }

    pub fn run_until_tunnels_expire(&mut self) {
        let empty = |sim: &Self| {
            let hosts = [&sim.client, &sim.server];
            sim.network.is_empty() && hosts.iter().all(|host| host.endpoint.tunnel_count() == 0)
        };
        assert!(self.run_until(Duration::from_secs(3 * 3600), empty), "a tunnel never ends");
    }

    /// False if `limit` passes first.
    pub fn run_until(&mut self, limit: Duration, mut done: impl FnMut(&Self) -> bool) -> bool {
        let (end, mut steps) = (self.now + limit, 0);
        loop {
            self.step();
            if done(self) {
                return true;
            }
            let wakes = [self.client.wake_at(), self.server.wake_at(), self.network.next_arrival()];
            // An application's alarm that passes during a suspend fires when the client wakes.
            let alarm = self.flows.wake_at().max(self.client.asleep_until);
            let next = wakes.into_iter().fold(alarm, Time::min);
            if next > end {
                self.now = end;
                return false;
            }
            steps = if next > self.now { 0 } else { steps + 1 };
            assert!(steps < MAX_STEPS_PER_INSTANT, "an endpoint spins without time passing");
            self.now = self.now.max(next);
        }
    }

    fn step(&mut self) {
        let now = self.now;
        while let Some(packet) = self.network.take_arrived(now) {
            self.arrive(packet);
        }
        let requires_mix = [&self.client, &self.server]
            .map(|it| it.config.post_quantum)
            .contains(&PostQuantum::Require);
        for is_server in [true, false] {
            let host = if is_server { &mut self.server } else { &mut self.client };
            if !host.tick(now) {
                continue;
            }
            let mut sent = host.collector();
            let looks_up = !is_server && self.follows_moves;
            let heap = heap_growth(|| {
                if looks_up
                    && host.endpoint.silent_servers(Duration::from_millis(400)).next().is_some()
                {
                    host.endpoint.redirect(&self.target);
                }
                while let Some(event) = host.endpoint.next_event() {
                    match event {
                        Event::Solve(job) => host.endpoint.solved(&job, job.puzzle.solve()),
                        event => self.flows.on_event(&mut host.endpoint, is_server, event, now),
                    }
                }
                self.flows.resume(&mut host.endpoint, is_server, now);
                host.endpoint.poll(&mut sent);
                host.endpoint.precompute();
            });
            self.promises.check_erasure(host, now);
            if is_server && requires_mix {
                promises::check_post_quantum(host);
            }
            host.check_costs(heap, now);
            let host = if is_server { &self.server } else { &self.client };
            for (path, bytes, ecn) in sent.packets {
                let (from, by_tcp) = routes::source(path, host.source(path.local));
                // Where nothing listens, no connection is made, and so no packet is sent.
                if by_tcp && !self.network.routes.tcp {
                    continue;
                }
                let packet =
                    Packet { from, to: path.remote, bytes, ecn, by_tcp, sent: now, outside: None };
                let Some(packet) = self.leave_site(packet, is_server) else { continue };
                self.promises.on_sent(&packet, host.endpoint.counters().rekeys);
                self.network.send(packet);
            }
        }
    }

    fn arrive(&mut self, packet: Packet) {
        if DEAD.contains(&packet.to) && !self.network.routes.server_addresses().contains(&packet.to)
        {
            return;
        }
        let Some(seen) = self.enter_site(&packet) else { return };
        if packet.is_to_server() && self.server.port_is_closed {
            self.client.endpoint_at(self.now).on_ports_closed(&[packet.to].into_iter().collect());
        } else if packet.is_to_server() {
            self.promises.on_server_received(&packet);
            if let Some(puzzle) =
                self.server.receive(&seen, self.now).and_then(|it| self.leave_site(it, true))
            {
                self.promises.on_sent(&puzzle, 0);
                self.network.send(puzzle);
            }
        } else if packet.to == self.client.address && self.client.port_is_closed {
            self.server.endpoint_at(self.now).on_ports_closed(&[packet.to].into_iter().collect());
        } else if packet.to == self.client.address {
            self.promises.on_client_received(&packet);
            self.client.receive(&seen, self.now);
        }
    }

    /// A peer that lies may grant a token again. It must still be used only once under one key.
    pub fn allow_repeated_tokens(&mut self) {
        self.promises.tokens_may_repeat = true;
    }

    /// Hands a packet straight to its destination, as an attacker would.
    pub fn deliver(&mut self, packet: Packet) {
        self.arrive(packet);
        self.step();
    }

    /// The client takes a new address, and knows it.
    pub fn move_client(&mut self, ipv6: bool) {
        self.moves += 1;
        self.client.move_to(client_address(self.moves, ipv6), self.now);
    }

    /// A NAT gives the client another port, unknown to it.
    pub fn rebind_nat(&mut self) {
        self.client.address.set_port(self.client.address.port().wrapping_add(1));
    }

    /// The server takes other addresses, and the client is told, as by a directory.
    pub fn move_server(&mut self) {
        self.follows_moves = true;
        self.network.routes.has_moved ^= true;
        let addresses = self.network.routes.server_addresses();
        self.server.set_addresses(addresses, self.now);
        let relay = self.target.addresses.iter().filter(|address| **address == RELAY);
        self.target =
            Target::new(self.target.identity, relay.chain(addresses).copied().collect()).into();
    }

    /// The client is given the relay's port, and no other address.
    pub fn hide_server(&mut self) {
        self.target = Target::new(self.target.identity, vec![RELAY]).into();
    }

    /// Kills the server, and starts it again after `downtime`.
    pub fn crash_server(&mut self, downtime: Duration) {
        self.flows.forget_server_side();
        self.server.restart(self.now + downtime);
    }

    /// The server goes back to a snapshot and keeps its ephemeral keys, as no daemon may.
    pub fn roll_back_server(&mut self, snapshot: &[Vec<u8>; 2]) {
        self.flows.forget_server_side();
        self.server.restore(snapshot, self.now);
    }

    /// What must hold when all is over.
    pub fn check_nothing_is_left(&mut self) {
        self.run_until_tunnels_expire();
        self.run_for(self.client.config.connect_timeout * 2);
        self.flows.check_outcomes();
        for host in [&self.client, &self.server] {
            assert_eq!(host.claimed_ids(), 0, "an ID is left in the gate");
            assert_eq!(host.endpoint.memory(), (0, 0), "buffer memory is left over");
            assert_eq!(
                host.endpoint.counters().protocol_violations,
                0,
                "an honest peer was blamed"
            );
        }
    }
}

fn client_address(moves: u16, ipv6: bool) -> SocketAddr {
    let [high, low] = moves.to_be_bytes();
    let v6 = IpAddr::from([0xfd01, moves, 0, 0, 0, 0, 0, 2]);
    SocketAddr::new(if ipv6 { v6 } else { IpAddr::from([10, 1, high, low]) }, 40_000)
}
