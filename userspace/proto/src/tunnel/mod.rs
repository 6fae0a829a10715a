//! A tunnel: what both ends do alike is in [`Link`], the rest in [`Client`] and [`Server`].

mod affinity;
mod client;
mod connections;
mod jumbo;
mod liveness;
mod one_time;
mod path;
mod receive;
mod server;
mod transmit;

pub(crate) use client::Client;
pub(crate) use connections::Connections;
pub(crate) use receive::Arrival;
pub(crate) use server::Server;

use crate::context::Context;
use crate::handles::{Owner, TunnelKey};
use crate::rekey::KeyChain;
use crate::transport::{Acks, Outcome, Recovery, SentFrame};
use crate::wire::header::TunnelId;
use crate::wire::schedule::{ChainKey, Handle};
use crate::{Path, Time, TunnelInfo};
use affinity::Affinity;
use jumbo::Jumbo;
use liveness::Liveness;
use one_time::OneTime;
use path::Paths;
use std::time::Duration;

/// How a tunnel ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CloseReason {
    /// By this end, which tells the peer.
    Closed(&'static str),
    /// By this end, which no longer trusts the server. No request is sent to it again.
    Revoked,
    /// By the peer, which had seen no connection above this ID.
    Goodbye { highest_seen: u64 },
    /// A probe's verdict.
    Gone { quiet: Duration, full: bool },
}

pub(crate) struct Link {
    pub key: TunnelKey,
    pub keys: KeyChain,
    pub handle: Handle,
    pub connections: Connections,
    pub recovery: Recovery,
    pub close_reason: Option<CloseReason>,
    paths: Paths,
    acks: Acks,
    one_time: Option<Box<OneTime>>,
    jumbo: Jumbo,
    affinity: Affinity,
    ping_due: bool,
    opened_at: Time,
    heard_at: Time,
    liveness: Liveness,
    invalid_packets_repaid_at: Time,
    bytes_sent: u64,
    bytes_received: u64,
}

pub(crate) enum Side {
    Client(Box<Client>),
    Server(Server),
}

pub(crate) struct Tunnel {
    pub link: Link,
    pub side: Side,
    /// Its entry in the endpoint's timers, which may be earlier than need be.
    pub armed: Time,
    /// It is in the endpoint's queue of tunnels with something to do.
    pub queued: bool,
}

impl Link {
    fn new(
        cx: &mut Context,
        key: TunnelKey,
        keys: KeyChain,
        first: &ChainKey,
        paths: Paths,
        rtt: Duration,
    ) -> Self {
        Self {
            key,
            handle: first.handle(),
            connections: Connections::new(key, keys.role, first.session(), cx.now),
            recovery: Recovery::new(
                rtt,
                paths.peer().is_ipv6(),
                u16::from_ne_bytes(cx.host.random()),
            ),
            keys,
            close_reason: None,
            paths,
            acks: Acks::new(),
            one_time: None,
            jumbo: Jumbo::default(),
            affinity: Affinity::default(),
            ping_due: false,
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

    pub fn is_proved(&self) -> bool {
        !self.connections.unproved
    }

    pub fn is_idle(&self) -> bool {
        self.connections.count() == 0 && self.connections.resets_unacknowledged.is_empty()
    }

    pub fn peer(&self) -> std::net::SocketAddr {
        self.paths.peer()
    }

    fn on_new_path(&mut self, cx: &mut Context, path: Path) {
        self.liveness = Liveness::Heard;
        self.recovery.on_new_path(cx.now, path.remote.is_ipv6(), &mut cx.outcomes);
        self.forget_own_packet_limit();
    }

    pub fn close(&mut self, reason: &'static str) {
        self.close_reason.get_or_insert(CloseReason::Closed(reason));
    }
}

impl Tunnel {
    fn new(link: Link, side: Side) -> Self {
        Self { link, side, armed: Time::NEVER, queued: false }
    }

    /// Hands what loss recovery found to whatever sent it.
    pub fn settle(&mut self, cx: &mut Context) {
        let mut outcomes = std::mem::take(&mut cx.outcomes);
        for outcome in outcomes.drain(..) {
            match (outcome, &mut self.side) {
                (Outcome::Acknowledged(SentFrame::Report { below }), _) => {
                    self.link.acks.on_report_arrived(below);
                }
                (Outcome::Lost(SentFrame::MaxPacket), _) => self.link.on_packet_limit_lost(),
                (_, Side::Client(client)) => client.on_outcome(&mut self.link, outcome),
                (_, Side::Server(server)) => server.on_outcome(outcome),
            }
            self.link.connections.on_outcome(cx, outcome);
        }
        cx.outcomes = outcomes;
    }

    /// Does whatever is due. Every timer here moves past the present, or the tunnel ends.
    pub fn advance(&mut self, cx: &mut Context) {
        self.advance_tokens(cx);
        let link = &mut self.link;
        link.find_own_packet_limit(cx);
        link.check_liveness(cx);
        if cx.now >= link.keys.deadline() {
            link.keys.erase_expired(cx);
        }
        if cx.now >= link.recovery.deadline() {
            link.recovery.on_deadline(cx.now, &mut cx.outcomes);
        }
        match &mut self.side {
            Side::Client(client) => client.advance(link, cx),
            Side::Server(server) => server.advance(link, cx),
        }
        self.settle(cx);
    }

    pub fn deadline(&self, cx: &Context) -> Time {
        let link = &self.link;
        let own = match &self.side {
            Side::Client(client) => client.deadline(link, cx),
            Side::Server(server) => server.deadline(link, cx),
        };
        // What is overdue could not be sent, and waits for whatever blocks it.
        let sends = [link.acks.due(), link.connections.send_at];
        let own = sends.into_iter().filter(|due| *due > cx.now).fold(own, Time::min);
        let timers = [
            link.keys.deadline(),
            link.recovery.deadline(),
            link.token_deadline(cx.now),
            link.liveness_deadline(),
        ];
        timers.into_iter().fold(own, Time::min)
    }

    /// Gives back what a burst made the queues grow to, once the tunnel is idle or has been quiet a while.
    pub fn shrink(&mut self, now: Time) {
        let link = &mut self.link;
        if link.connections.count() == 0 || now - link.heard_at > Duration::from_millis(100) {
            link.recovery.shrink();
            link.connections.shrink();
        }
    }

    /// Whether it has this ID only because its client announced it, which proves no key.
    pub fn has_only_announced(&self, id: TunnelId) -> bool {
        matches!(&self.side, Side::Server(server) if server.first_id != id)
    }

    pub fn release_ids(&mut self, cx: &mut Context) {
        self.link.keys.release_all(cx);
        self.link.stop_one_time_ids(cx);
        if let Side::Client(client) = &mut self.side {
            client.stop_probing(cx);
        }
    }

    pub fn info(&self, now: Time) -> TunnelInfo {
        let link = &self.link;
        TunnelInfo {
            role: link.keys.role,
            id: link.keys.current.as_ref().map(|current| current.id),
            server: match &self.side {
                Side::Client(client) => Some(client.target.identity),
                Side::Server(_) => None,
            },
            peer: link.paths.peer(),
            validated: link.paths.validated.is_some(),
            version: link.keys.version,
            generation: link.keys.earliest(),
            connections: link.connections.count(),
            rtt: link.recovery.rtt.smoothed,
            mtu: link.recovery.mtu(),
            congestion_window: link.recovery.window(),
            packets_in_flight: link.recovery.packets_in_flight(),
            bytes_sent: link.bytes_sent,
            bytes_received: link.bytes_received,
            age: now - link.opened_at,
            silence: now - link.heard_at,
        }
    }
}
