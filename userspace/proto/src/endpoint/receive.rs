//! Finds the tunnel or lookup that a packet is for.

use super::Endpoint;
use crate::Origin;
use crate::context::Context;
use crate::handles::{Owner, TunnelKey};
use crate::limits::MAX_PACKET;
use crate::tunnel::Tunnel;
use crate::wire::header::{GateKey, Header, Kind};
use crate::wire::token::Token;
use arrayvec::ArrayVec;

/// What became of a packet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Received {
    Done,
    /// A first packet whose ID another tunnel has announced. It is left unchanged. If the gate
    /// would admit it as a new tunnel's, give it to [`Endpoint::receive_first`].
    IdCollision,
}

impl Endpoint {
    /// Whether [`Self::receive`] would spend a key agreement on this packet.
    pub fn needs_key_agreement(&self, packet: &[u8]) -> bool {
        let first = Header::parse(packet).filter(|header| header.kind == Kind::First);
        first.is_some_and(|header| self.cx.host.owner(header.gate_key()).is_none())
    }

    /// The ID that a packet is for, if this endpoint does not have it.
    pub fn unknown_id(&self, packet: &[u8]) -> Option<GateKey> {
        let host = &self.cx.host;
        let by_token =
            || Some(host.platform.token_keys()?.open(&Token::of(packet)?)?.tunnel.gate_key());
        let id = Header::parse(packet).map(|header| header.gate_key()).or_else(by_token);
        id.filter(|id| host.owner(*id).is_none())
    }

    /// Opens the packet in place, and leaves no plaintext in it.
    pub fn receive(&mut self, from: Origin, packet: &mut [u8]) -> Received {
        self.cx.counters.packets_received += 1;
        self.refresh_holdings();
        let path = from.path;
        let Some(header) = Header::parse(packet) else {
            self.receive_by_token(from, packet);
            return Received::Done;
        };
        match (self.cx.host.owner(header.gate_key()), header.kind) {
            (Some(Owner::Tunnel(key)), Kind::Puzzle | Kind::Answer) => {
                self.with_tunnel(key, |tunnel, cx| tunnel.on_reply(cx, &header, path, packet));
            }
            (Some(Owner::Tunnel(key)), Kind::First)
                if self.tunnels[key].has_only_announced(header.id) =>
            {
                // A failed try may destroy the packet.
                let mut copy = ArrayVec::<u8, MAX_PACKET>::new();
                copy.try_extend_from_slice(packet).expect("no longer packet is a first one");
                if !self.receive_in(key, |tunnel, cx| tunnel.receive(cx, &header, from, &mut copy))
                {
                    return Received::IdCollision;
                }
            }
            (Some(Owner::Tunnel(key)), _) => {
                self.receive_in(key, |tunnel, cx| tunnel.receive(cx, &header, from, packet));
            }
            (Some(Owner::Lookup(key)), _) => self.on_lookup_packet(key, &header, path, packet),
            (None, Kind::First) => self.on_first_packet(&header, from, packet),
            (None, _) => self.cx.counters.dropped_unknown += 1,
        }
        Received::Done
    }

    /// For a first packet that the gate has charged a key agreement for.
    pub fn receive_first(&mut self, from: Origin, packet: &mut [u8]) {
        if self.receive(from, packet) == Received::IdCollision
            && let Some(header) = Header::parse(packet)
        {
            self.on_first_packet(&header, from, packet);
        }
    }

    /// The gate has marked the token as spent. Packet numbers catch any replay that gets past it.
    fn receive_by_token(&mut self, from: Origin, packet: &mut [u8]) {
        let Some((token, keys)) = Token::of(packet).zip(self.cx.host.platform.token_keys()) else {
            return self.cx.counters.dropped_malformed += 1;
        };
        let owner = keys.open(&token).and_then(|it| self.cx.host.owner(it.tunnel.gate_key()));
        let Some(Owner::Tunnel(key)) = owner else { return self.cx.counters.dropped_unknown += 1 };
        self.receive_in(key, |tunnel, cx| tunnel.receive_by_token(cx, from, packet));
    }

    /// Has a tunnel receive a packet, unless it is closing. False if the packet does not open.
    fn receive_in(
        &mut self,
        key: TunnelKey,
        receive: impl FnOnce(&mut Tunnel, &mut Context) -> bool,
    ) -> bool {
        let (mut opened, mut validated) = (false, false);
        self.with_tunnel(key, |tunnel, cx| {
            if tunnel.core.close_reason.is_some() {
                return cx.counters.dropped_unknown += 1;
            }
            let was_unvalidated = tunnel.core.connections.is_unvalidated();
            opened = receive(tunnel, cx);
            validated = was_unvalidated && !tunnel.core.connections.is_unvalidated();
        });
        if validated {
            self.make_room_for_tunnel(key);
        }
        opened
    }
}
