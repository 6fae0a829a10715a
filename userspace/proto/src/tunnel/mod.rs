//! A tunnel. What both ends do alike is in [`Core`], and the rest in [`Client`] and [`Server`].

mod affinity;
mod client;
mod connections;
mod exchange;
mod liveness;
mod one_time;
mod receive;
mod server;
mod transmit;

pub(crate) use client::Client;
pub(crate) use server::Server;

use crate::context::Context;
use crate::handles::{Owner, TunnelKey};
use crate::rekey::{FirstKeys, KeyChain, OpenedBy};
use crate::snapshot::{Reason, read_reason};
use crate::transport::{Acks, Outcome, Recovery, SentFrame, TunnelPath};
use crate::wire::header::{GateKey, TunnelId};
use crate::wire::schedule::Handle;
use crate::{Failure, Origin, PathKind, Time, TunnelInfo, Via};
use affinity::Affinity;
use connections::Connections;
use liveness::Liveness;
use one_time::OneTimeIds;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// A tunnel that has carried less is not worth a look at its route's MTU.
const BYTES_BEFORE_JUMBO: u64 = 64 * 1024;
const SHRINK_AFTER_SILENCE: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum CloseReason {
    /// This end closed it, and tells the peer.
    Local(#[serde(deserialize_with = "read_reason")] Reason),
    /// This end no longer trusts the server, and sends no request to it again.
    Revoked,
    /// The peer closed it, and had seen no connection above this ID.
    Goodbye { highest_seen: u64 },
    /// The answer to a probe says that the server does not have it.
    Gone { quiet: Duration, full: bool },
}

/// What is known of an authentic packet, besides its plaintext.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Arrival {
    pub from: Origin,
    pub len: usize,
    pub opened_by: OpenedBy,
    pub by_token: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Core {
    key: TunnelKey,
    keys: KeyChain,
    /// These two name the tunnel in probes and in the shared state, whatever its generation.
    pub first_id: TunnelId,
    pub handle: Handle,
    pub connections: Connections,
    pub path: TunnelPath,
    /// Once set, the endpoint removes the tunnel in its next poll.
    pub close_reason: Option<CloseReason>,
    recovery: Recovery,
    acks: Acks,
    one_time: Option<Box<OneTimeIds>>,
    affinity: Affinity,
    pub ping_due: bool,
    /// A service has accepted one of its connections.
    pub has_served: bool,
    opened_at: Time,
    heard_at: Time,
    liveness: Liveness,
    invalid_packets_repaid_at: Time,
    bytes_sent: u64,
    bytes_received: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Side {
    Client(Box<Client>),
    Server(Server),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Tunnel {
    pub core: Core,
    pub side: Side,
    /// Its entry in the endpoint's timers, which may be earlier than its deadline.
    pub timer: Time,
    /// It is in the endpoint's run queue.
    pub queued: bool,
}

impl Core {
    fn new(cx: &mut Context, key: TunnelKey, first: &FirstKeys, path: TunnelPath) -> Self {
        Self {
            key,
            keys: KeyChain::new(first, cx.now),
            first_id: TunnelId::of(&first.client_key),
            handle: first.chain.handle(),
            connections: Connections::new(key, first.role, first.chain.session(), cx.now),
            path,
            close_reason: None,
            recovery: Recovery::new(u16::from_ne_bytes(cx.host.random())),
            acks: Acks::new(),
            one_time: None,
            affinity: Affinity::default(),
            ping_due: false,
            has_served: false,
            opened_at: cx.now,
            heard_at: cx.now,
            liveness: Liveness::Heard,
            invalid_packets_repaid_at: Time::ZERO,
            bytes_sent: 0,
            bytes_received: 0,
        }
    }

    fn owner(&self) -> Owner {
        Owner::Tunnel(self.key)
    }

    /// Every ID that it has claimed, except that of a probe.
    pub fn gate_keys(&self) -> Vec<GateKey> {
        self.keys.ids().map(|(id, _)| id).chain(self.token_gate_key()).collect()
    }

    /// Tells the gate the peer's address, for each ID.
    pub fn update_gate(&self, cx: &mut Context) {
        let (platform, peer) = (&mut cx.host.platform, self.path.peer());
        self.keys.ids().for_each(|(id, throttled)| platform.update(id, peer, throttled));
        match (self.token_gate_key(), self.peer_prefix()) {
            (Some(key), Some(prefix)) => platform.update_prefix(key, prefix),
            (Some(key), None) => platform.update(key, peer, false),
            (None, _) => {}
        }
    }

    fn resend_all(&mut self, cx: &mut Context) {
        self.recovery.resend_all(&mut self.path, cx.now, &mut cx.outcomes);
        // Its opening packet has no frame that would be sent again.
        self.ping_due |= self.connections.is_held();
    }

    fn on_new_path(&mut self, cx: &mut Context) {
        self.liveness = Liveness::Heard;
        self.resend_all(cx);
        self.path.reset_estimates();
    }

    fn find_own_packet_limit(&mut self, cx: &mut Context) {
        if !self.path.mtu.knows_own_limit()
            && self.bytes_sent + self.bytes_received >= BYTES_BEFORE_JUMBO
            && let Some(path) = self.path.validated()
        {
            let limit = if cx.config.pad_packets || path.via != Via::Udp {
                0
            } else {
                cx.host.platform.max_packet(path)
            };
            self.path.mtu.set_own_limit(limit);
        }
    }

    /// Under one-time IDs, marks would tell one flow's packets from another's.
    fn may_use_ecn(&self, cx: &Context) -> bool {
        cx.config.ecn && self.one_time.is_none()
    }

    fn close_for_violation(&mut self, cx: &mut Context) {
        cx.counters.protocol_violations += 1;
        self.close("the peer broke the protocol");
        // They were never sent, so they would be tried on one new tunnel after another.
        self.connections.fail_held(cx, Failure::ServerBrokeProtocol);
    }

    pub fn close(&mut self, reason: &'static str) {
        self.close_reason.get_or_insert(CloseReason::Local(reason));
    }
}

impl Tunnel {
    fn new(core: Core, side: Side) -> Box<Self> {
        Box::new(Self { core, side, timer: Time::NEVER, queued: false })
    }

    pub fn client(&self) -> Option<&Client> {
        match &self.side {
            Side::Client(client) => Some(client),
            Side::Server(_) => None,
        }
    }

    /// Hands each frame that loss recovery found acknowledged or lost to whatever sent it.
    fn dispatch_outcomes(&mut self, cx: &mut Context) {
        let (core, mut outcomes) = (&mut self.core, std::mem::take(&mut cx.outcomes));
        for outcome in outcomes.drain(..) {
            match (outcome, &mut self.side) {
                (Outcome::Acked(SentFrame::Ack { below }), _) => core.acks.on_ack_acked(below),
                (Outcome::Lost(SentFrame::MaxPacket), _) => core.path.mtu.announce_own_limit(),
                (_, Side::Client(client)) => client.on_outcome(core, outcome),
                (_, Side::Server(server)) => server.on_outcome(outcome),
            }
            core.connections.on_outcome(cx, outcome);
        }
        cx.outcomes = outcomes;
    }

    /// Does whatever is due, so that each deadline moves into the future or the tunnel closes.
    /// `tunnel_count` is the endpoint's.
    pub fn run_timers(&mut self, cx: &mut Context, tunnel_count: usize) {
        if self.core.run_token_timers(cx) {
            self.request_rekey();
        }
        let core = &mut self.core;
        core.find_own_packet_limit(cx);
        core.check_liveness(cx.now);
        if cx.now >= core.keys.deadline() {
            core.keys.erase_expired(&mut cx.host, cx.now);
        }
        if cx.now >= core.recovery.deadline(&core.path) {
            let deferred = core.recovery.defer_timeout(&core.path, cx.now, &mut cx.timeouts);
            if let (Some(until), Side::Client(client)) = (deferred, &mut self.side) {
                client.delay_probe(core, until);
            }
            core.recovery.on_deadline(&mut core.path, cx.now, &mut cx.outcomes);
        }
        match &mut self.side {
            Side::Client(client) => client.run_timers(core, cx),
            Side::Server(server) => server.run_timers(core, cx, tunnel_count),
        }
        self.dispatch_outcomes(cx);
    }

    pub fn deadline(&self, cx: &Context) -> Time {
        let core = &self.core;
        let side = match &self.side {
            Side::Client(client) => client.deadline(core, cx),
            Side::Server(server) => server.deadline(core, cx),
        };
        // An overdue send is blocked by something else, so a timer would only spin.
        let sends = [core.acks.due(), core.connections.send_at, core.token_request_at()];
        let timers = [
            core.connections.sweep_at,
            core.keys.deadline(),
            core.recovery.deadline(&core.path),
            core.tokens_expire_at(),
            core.liveness_deadline(),
        ];
        sends.into_iter().filter(|due| *due > cx.now).chain(timers).fold(side, Time::min)
    }

    /// Frees the empty queues of a tunnel that is idle or quiet.
    pub fn shrink(&mut self, now: Time) {
        let core = &mut self.core;
        if core.connections.count() == 0 || now - core.heard_at > SHRINK_AFTER_SILENCE {
            core.recovery.shrink();
            core.connections.shrink();
        }
    }

    pub fn request_rekey(&mut self) {
        match &mut self.side {
            Side::Client(client) => client.rekey_wanted = true,
            Side::Server(server) => server.request_rekey(),
        }
    }

    /// Whether it has this ID only because its client announced it, which proves no key.
    pub fn has_only_announced(&self, id: TunnelId) -> bool {
        self.client().is_none() && self.core.first_id != id
    }

    pub fn release_ids(&mut self, cx: &mut Context) {
        self.core.keys.release_all(&mut cx.host);
        self.core.stop_one_time_ids(cx);
        if let Side::Client(client) = &mut self.side {
            client.stop_probes(cx);
        }
    }

    pub fn info(&self, now: Time) -> TunnelInfo {
        let core = &self.core;
        TunnelInfo {
            role: core.keys.role,
            id: core.keys.current.as_ref().map(|current| current.id),
            server: self.client().map(|client| client.target.identity),
            peer: core.path.peer(),
            path: match core.path.active().via {
                Via::Udp if self.client().is_some_and(Client::is_relayed) => PathKind::Relay,
                Via::Udp => PathKind::Direct,
                Via::Relay { by_tcp: false, .. } => PathKind::Relay,
                Via::Relay { .. } | Via::TcpClient { .. } | Via::TcpServer => PathKind::Tcp,
            },
            validated: core.path.validated().is_some(),
            version: core.keys.version,
            generation: core.keys.earliest(),
            connections: core.connections.count(),
            rtt: core.path.rtt.smoothed(),
            mtu: core.path.mtu.current(),
            congestion_window: core.path.congestion_window(),
            ecn: core.path.uses_ecn(),
            post_quantum: core.keys.mixes.is_in_use(),
            one_time_addresses: core.uses_one_time_addresses(),
            peer_prefix: core.peer_prefix(),
            packets_in_flight: core.recovery.packets_in_flight(),
            bytes_sent: core.bytes_sent,
            bytes_received: core.bytes_received,
            age: now - core.opened_at,
            silence: now - core.heard_at,
        }
    }
}
