//! From an arriving packet to its frames.

use super::liveness::Liveness;
use super::{CloseReason, Side, Tunnel};
use crate::Path;
use crate::context::Context;
use crate::error::Reject;
use crate::limits::{INVALID_PACKET_RATE, MAX_JUMBO_PACKET};
use crate::rekey::OpenedBy;
use crate::wire::codec::Reader;
use crate::wire::frame::Frame;
use crate::wire::header::{Header, SHORT_HEADER};
use arrayvec::ArrayVec;

/// An authentic packet's circumstances.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Arrival {
    pub from: Path,
    pub len: usize,
    pub opened_by: OpenedBy,
    pub by_token: bool,
}

impl Tunnel {
    /// False if the packet does not open.
    pub fn receive(
        &mut self,
        cx: &mut Context,
        header: &Header,
        from: Path,
        packet: &mut [u8],
    ) -> bool {
        if self.link.close_reason.is_some() {
            cx.counters.dropped_unknown += 1;
            return false;
        }
        let len = packet.len();
        let duplicates = cx.counters.dropped_duplicate;
        let Some((text, opened_by)) =
            self.link.keys.open(cx, header.id, header.kind.header_len(), packet)
        else {
            cx.counters.dropped_forged += 1;
            self.on_invalid_packet(cx, header, from);
            return false;
        };
        self.on_plaintext(cx, Arrival { from, len, opened_by, by_token: false }, text);
        if cx.counters.dropped_duplicate > duplicates {
            self.on_invalid_packet(cx, header, from);
        }
        true
    }

    /// A token names no generation, so that a rekey does not show. Each is tried in turn.
    pub fn receive_by_token(&mut self, cx: &mut Context, from: Path, packet: &mut [u8]) {
        if self.link.close_reason.is_some() {
            cx.counters.dropped_unknown += 1;
            return;
        }
        // A failed try may destroy the packet.
        let mut sealed = ArrayVec::<u8, MAX_JUMBO_PACKET>::new();
        sealed.try_extend_from_slice(packet).expect("no longer packet has a token");
        for (id, needs_key_agreement) in self.link.keys.candidates() {
            if needs_key_agreement
                && !INVALID_PACKET_RATE.take(&mut self.link.invalid_packets_repaid_at, cx.now)
            {
                break;
            }
            if let Some((text, opened_by)) = self.link.keys.open(cx, id, SHORT_HEADER, packet) {
                let arrival = Arrival { from, len: sealed.len(), opened_by, by_token: true };
                return self.on_plaintext(cx, arrival, text);
            }
            packet[..sealed.len()].copy_from_slice(&sealed);
        }
        cx.counters.dropped_forged += 1;
    }

    /// Wipes `text` when done with it.
    pub fn on_plaintext(&mut self, cx: &mut Context, arrival: Arrival, text: &mut [u8]) {
        match self.read_packet(cx, arrival, Reader(text)) {
            Ok(()) => {}
            Err(Reject::NotNow) => {
                cx.counters.dropped_over_cap += 1;
                // Something must carry the challenge, since proving the address may lift the cap.
                self.link.ping_due |= self.link.connections.unproved;
            }
            Err(Reject::Violation) => {
                cx.counters.protocol_violations += 1;
                self.link.close("the peer broke the protocol");
            }
        }
        self.settle(cx);
        minimalt_sodium::wipe(text);
    }

    /// A forgery or a replay. Garbage from elsewhere has the gate's small budget. Garbage that bears the peer's own address
    /// cannot be told from the peer, so the ID is throttled and left behind.
    fn on_invalid_packet(&mut self, cx: &mut Context, header: &Header, from: Path) {
        let link = &mut self.link;
        let peer = link.paths.peer();
        if from.remote != peer
            || INVALID_PACKET_RATE.take(&mut link.invalid_packets_repaid_at, cx.now)
            || !link.keys.throttle(header.id)
        {
            return;
        }
        cx.counters.ids_throttled += 1;
        cx.host.platform.update(header.gate_key(), peer, true);
        self.request_rekey();
    }

    pub fn request_rekey(&mut self) {
        match &mut self.side {
            Side::Client(client) => client.rekey_wanted = true,
            Side::Server(server) => server.request_rekey(),
        }
    }

    fn read_packet(
        &mut self,
        cx: &mut Context,
        arrival: Arrival,
        mut text: Reader,
    ) -> Result<(), Reject> {
        let link = &mut self.link;
        let number = text.varint()?;
        // A new key is news whatever the number; anything else repeated must move nothing.
        if link.acks.is_duplicate(number) && arrival.opened_by != OpenedBy::Announced {
            cx.counters.dropped_duplicate += 1;
            return Ok(());
        }
        if cx.now - link.heard_at > link.recovery.rtt.timeout() {
            link.recovery.on_peer_returned();
        }
        (link.heard_at, link.liveness) = (cx.now, Liveness::Heard);
        link.bytes_received += arrival.len as u64;
        link.note_reader(cx, arrival.from);
        match &mut self.side {
            Side::Client(client) => client.on_packet(link, cx, arrival),
            Side::Server(server) => {
                server.on_packet(link, cx, arrival, link.acks.is_newest(number))
            }
        }

        let mut wants_ack = false;
        while let Some(frame) = Frame::next(&mut text)? {
            wants_ack |= frame.wants_ack();
            self.on_frame(cx, arrival.from, frame)?;
        }
        self.link.acks.on_packet(cx.now, number, wants_ack);
        Ok(())
    }

    fn on_frame(&mut self, cx: &mut Context, from: Path, frame: Frame) -> Result<(), Reject> {
        let link = &mut self.link;
        match (frame, &mut self.side) {
            (Frame::Ping, _) => {}
            (Frame::Ack(ack), _) => {
                link.recovery.on_ack(cx.now, &ack, &mut cx.outcomes)?;
                self.settle(cx);
            }
            (Frame::Data { connection, offset, bytes, end }, side) => {
                link.connections.on_data(cx, connection, offset, bytes, end)?;
                match side {
                    Side::Client(client) => client.on_data(link, cx)?,
                    Side::Server(server) => server.read_openings(link, cx)?,
                }
            }
            (Frame::Datagram { connection, fragment, bytes }, side) => {
                link.connections.on_datagram(cx, connection, fragment, bytes)?;
                if let Side::Client(client) = side {
                    client.expect_more(cx);
                }
            }
            (Frame::Reset { connection, code }, _) => {
                link.connections.on_reset(cx, connection, code)?
            }
            (Frame::Window { connection, limit }, _) => {
                link.connections.on_window(cx, connection, limit)
            }
            (Frame::Goodbye { highest_seen }, _) => {
                link.close_reason.get_or_insert(CloseReason::Goodbye { highest_seen });
            }
            (Frame::Tokens { first, tokens }, _) => link.on_tokens(cx, first, tokens)?,
            (Frame::WantTokens { up_to, urgent }, _) => link.on_tokens_wanted(cx, up_to, urgent)?,
            (Frame::MaxPacket { len }, _) => link.on_peer_packet_limit(len),
            (Frame::Credit { highest }, Side::Client(_)) => link.connections.on_credit(cx, highest),
            (Frame::Puzzle(puzzle), Side::Client(client)) => client.on_puzzle(link, cx, puzzle),
            (Frame::RekeyNow { generation }, Side::Client(client)) => {
                client.rekey_wanted |= generation == link.keys.earliest();
            }
            (Frame::Solution(secret), Side::Server(server)) => {
                server.on_solution(link, cx, from, &secret)?
            }
            (Frame::NextTid(announcement), Side::Server(server)) => {
                if link.keys.contradicts(&announcement) {
                    return Err(Reject::Violation);
                }
                if link.keys.is_news(&announcement) && !server.hold(link, cx, announcement) {
                    return Err(Reject::NotNow);
                }
            }
            _ => return Err(Reject::Violation),
        }
        Ok(())
    }
}
