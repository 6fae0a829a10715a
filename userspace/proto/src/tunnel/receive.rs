//! Opens a tunnel's packets, and hands out their frames.

use super::liveness::Liveness;
use super::{Arrival, CloseReason, Core, Side, Tunnel};
use crate::context::Context;
use crate::error::{Reject, Result};
use crate::limits::{INVALID_PACKET_RATE, MAX_JUMBO_PACKET};
use crate::rekey::OpenedBy;
use crate::wire::codec::Reader;
use crate::wire::frame::{Frame, split_grant};
use crate::wire::header::{Header, SHORT_HEADER};
use crate::wire::token::Token;
use crate::{Ecn, Origin, Path};
use arrayvec::ArrayVec;

impl Tunnel {
    /// False if the packet does not open.
    pub fn receive(
        &mut self,
        cx: &mut Context,
        header: &Header,
        from: Origin,
        packet: &mut [u8],
    ) -> bool {
        let (len, header_len) = (packet.len(), header.kind.header_len());
        let opened = self.core.keys.open(&mut cx.host, cx.now, header.id, header_len, packet);
        let Some((text, opened_by)) = opened else {
            cx.counters.dropped_forged += 1;
            self.on_invalid_packet(cx, header, from.path);
            return false;
        };
        if !self.on_plaintext(cx, Arrival { from, len, opened_by, by_token: false }, text) {
            self.on_invalid_packet(cx, header, from.path);
        }
        true
    }

    /// Tries each generation in turn. A token names none, so that an observer cannot see a rekey.
    pub fn receive_by_token(&mut self, cx: &mut Context, from: Origin, packet: &mut [u8]) -> bool {
        // A failed try may destroy the packet.
        let mut sealed = ArrayVec::<u8, MAX_JUMBO_PACKET>::new();
        sealed.try_extend_from_slice(packet).expect("no longer packet has a token");
        for (id, needs_derivation) in self.core.keys.candidates() {
            let repaid_at = &mut self.core.invalid_packets_repaid_at;
            if needs_derivation && !INVALID_PACKET_RATE.take(repaid_at, cx.now) {
                break;
            }
            let opened = self.core.keys.open(&mut cx.host, cx.now, id, SHORT_HEADER, packet);
            if let Some((text, opened_by)) = opened {
                let arrival = Arrival { from, len: sealed.len(), opened_by, by_token: true };
                self.on_plaintext(cx, arrival, text);
                return true;
            }
            packet[..sealed.len()].copy_from_slice(&sealed);
        }
        cx.counters.dropped_forged += 1;
        false
    }

    /// Wipes `text` when done with it. False if the packet is a duplicate.
    pub fn on_plaintext(&mut self, cx: &mut Context, arrival: Arrival, text: &mut [u8]) -> bool {
        let arrival = Arrival { from: self.core.origin(arrival.from), ..arrival };
        cx.counters.rekeys += u64::from(arrival.opened_by == OpenedBy::Announced);
        let is_new = self.read_packet(cx, arrival, Reader(text));
        match is_new {
            Ok(true) => {}
            Ok(false) => cx.counters.dropped_duplicate += 1,
            Err(Reject::NotNow) => {
                cx.counters.dropped_over_cap += 1;
                // Send the challenge anyway, since a validated address may be under the cap.
                self.core.ping_due |= self.core.connections.is_unvalidated();
            }
            Err(Reject::Violation) => self.core.close_for_violation(cx),
        }
        self.dispatch_outcomes(cx);
        minimalt_sodium::wipe(text);
        is_new != Ok(false)
    }

    /// A forgery or a replay. The gate limits those from other addresses. It cannot tell those with
    /// the peer's address from the peer's own, so too many throttle the ID and cause a rekey.
    fn on_invalid_packet(&mut self, cx: &mut Context, header: &Header, from: Path) {
        let core = &mut self.core;
        if from.remote == core.path.peer()
            && !INVALID_PACKET_RATE.take(&mut core.invalid_packets_repaid_at, cx.now)
            && core.keys.throttle(header.id)
        {
            cx.counters.ids_throttled += 1;
            cx.host.platform.update(header.gate_key(), from.remote, true);
            self.request_rekey();
        }
    }

    fn read_packet(
        &mut self,
        cx: &mut Context,
        arrival: Arrival,
        mut text: Reader,
    ) -> Result<bool> {
        let (core, number) = (&mut self.core, text.varint()?);
        // A duplicate must change nothing. The first packet under a new key cannot be one.
        if core.acks.is_duplicate(number) && arrival.opened_by != OpenedBy::Announced {
            return Ok(false);
        }
        if cx.now - core.heard_at > core.path.rtt.timeout() {
            core.recovery.on_peer_returned();
        }
        (core.heard_at, core.liveness) = (cx.now, Liveness::Heard);
        core.bytes_received += arrival.len as u64;
        core.note_reader(cx, arrival.from);
        match &mut self.side {
            Side::Client(client) => client.on_packet(core, cx, arrival),
            Side::Server(server) => server.on_packet(core, cx, arrival, number),
        }

        let (mut wants_ack, mut ecn_counts, Origin { path, ecn, .. }) = (false, None, arrival.from);
        while let Some(frame) = Frame::next(&mut text)? {
            wants_ack |= frame.wants_ack();
            match frame {
                Frame::EcnCounts(counts) if self.core.may_use_ecn(cx) => ecn_counts = Some(counts),
                Frame::Ack(ack) => {
                    let Core { recovery, path, .. } = &mut self.core;
                    recovery.on_ack(path, cx.now, &ack, ecn_counts, &mut cx.outcomes)?;
                    self.dispatch_outcomes(cx);
                }
                _ => self.on_frame(cx, path, frame)?,
            }
        }
        if let Side::Client(client) = &mut self.side {
            client.after_packet(&self.core, cx, arrival);
        }
        cx.counters.congestion_marks += u64::from(ecn == Ecn::Ce);
        self.core.acks.on_packet(cx.now, number, ecn, wants_ack);
        Ok(true)
    }

    fn on_frame(&mut self, cx: &mut Context, from: Path, frame: Frame) -> Result {
        let core = &mut self.core;
        match frame {
            Frame::Ping | Frame::EcnCounts(_) => {}
            Frame::Data { connection, offset, bytes, end } => {
                core.connections.on_data(cx, connection, offset, bytes, end)?;
                match &mut self.side {
                    Side::Client(client) => client.on_data(core, cx)?,
                    Side::Server(server) => server.read_creates(core, cx)?,
                }
            }
            Frame::Datagram { connection, fragment, bytes } => {
                core.connections.on_datagram(cx, connection, fragment, bytes)?;
                if let Side::Client(client) = &mut self.side {
                    client.on_datagram(cx);
                }
            }
            Frame::Reset { connection, code } => core.connections.on_reset(cx, connection, code)?,
            Frame::Window { connection, limit, epochs } => {
                core.connections.on_window(cx, connection, limit, epochs)?
            }
            Frame::Goodbye { highest_seen } => {
                core.close_reason.get_or_insert(CloseReason::Goodbye { highest_seen });
            }
            Frame::Tokens { first, tokens } => {
                core.on_tokens(cx, first, None, tokens.iter().map(|token| (Token(*token), None)))?
            }
            Frame::SiteTokens { first, prefix, grants } => {
                let grants = grants.iter().map(split_grant).map(|(token, to)| (token, Some(to)));
                core.on_tokens(cx, first, Some(prefix), grants)?
            }
            Frame::WantTokens { up_to, urgent } => core.on_tokens_wanted(cx, up_to, urgent)?,
            Frame::MaxPacket { len } => core.path.mtu.set_peer_limit(len),
            _ => match &mut self.side {
                Side::Client(client) => client.on_frame(core, cx, from, frame)?,
                Side::Server(server) => server.on_frame(core, cx, from, frame)?,
            },
        }
        Ok(())
    }
}
