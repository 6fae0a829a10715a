//! From what a tunnel has to say to sealed packets.

use super::one_time::Supply;
use super::{Link, Side, Tunnel};
use crate::context::Context;
use crate::limits::BASE_PACKET;
use crate::transport::{PacketInfo, SentFrame};
use crate::wire::codec::Writer;
use crate::wire::frame::{Ack, Frame, MAX_SMALL_FRAME};
use crate::wire::header::{FirstFields, Header, Kind, KnockKey, Role, SHORT_HEADER};
use crate::wire::token::TOKEN_LEN;
use crate::{PacketSink, Path};

/// A header, a trailer, a packet number, a challenge and an acknowledgment.
const MIN_USEFUL_PACKET: usize = SHORT_HEADER + 16 + 8 + MAX_SMALL_FRAME + Ack::MIN_ROOM;
/// The most that a packet with nothing but a challenge takes.
const CHALLENGE_PACKET: usize = SHORT_HEADER + 16 + 8 + 28;
/// A tunnel that has sent less has no use for larger packets.
const BYTES_BEFORE_MTU_SEARCH: u64 = 8 * BASE_PACKET as u64;

/// How a packet is wrapped.
#[derive(Clone, Copy)]
struct Envelope {
    path: Path,
    max_len: usize,
    padded: bool,
    first: Option<(FirstFields, KnockKey)>,
}

impl Link {
    /// Boxes one packet under the current keys, which must exist. Returns its number and length.
    fn emit(
        &mut self,
        cx: &mut Context,
        sink: &mut dyn PacketSink,
        envelope: Envelope,
        fill: impl FnOnce(&mut Self, &mut Context, &mut Writer),
    ) -> (u64, usize) {
        let kind = match (envelope.first, self.keys.role) {
            (Some(_), _) => Kind::First,
            (None, Role::Client) => Kind::ToServer,
            (None, Role::Server) => Kind::ToClient,
        };
        let (header_len, trailer_len) = (kind.header_len(), self.keys.version.trailer_len());
        let packet = cx.host.reserve(sink, envelope.path, envelope.max_len);
        let number = self.recovery.take_number(|| u16::from_ne_bytes(cx.host.random()));
        let token = self.take_token(cx);
        let mut out = Writer::new(&mut packet[header_len..envelope.max_len - trailer_len]);
        out.varint(number);
        fill(self, cx, &mut out);
        if envelope.padded {
            out.pad_to(out.written() + out.room());
        }
        let len = header_len + out.written() + trailer_len;

        let current = self.keys.current.as_mut().expect("the caller checked for keys");
        current.used = true;
        if let Some(token) = token {
            packet[..TOKEN_LEN].copy_from_slice(&token.0);
        } else {
            Header { kind, id: current.id, nonce: current.next_nonce }.write(packet);
            current.next_nonce += 1;
        }
        if let Some((fields, knock)) = envelope.first {
            fields.write(packet, &knock);
        }
        self.keys.version.seal(&current.send, &mut packet[..len], header_len);
        sink.commit(len);
        self.paths.on_sent(envelope.path, len);
        self.bytes_sent += len as u64;
        cx.counters.packets_sent += 1;
        (number, len)
    }

    /// Writes the challenge that goes in every packet to an unproved address, any news of packets
    /// received, and of tokens. Returns what the acknowledgment covered.
    fn write_preamble(&mut self, cx: &mut Context, out: &mut Writer) -> Option<u64> {
        if let (None, Some(candidate)) = (self.paths.validated, &self.paths.candidate) {
            Frame::Puzzle(candidate.challenge).write(out);
        }
        let reported = self.acks.has_news().then(|| self.acks.write(cx.now, out));
        self.write_token_frames(cx, out);
        reported
    }
}

impl Tunnel {
    /// Sends up to `quota` packets. True if there may be more.
    pub fn transmit(&mut self, cx: &mut Context, sink: &mut dyn PacketSink, quota: usize) -> bool {
        if let Side::Client(client) = &mut self.side {
            client.send_probe(&mut self.link, cx, sink);
        }
        self.challenge_newcomer(cx, sink);
        (0..quota).all(|_| self.send_packet(cx, sink))
    }

    fn envelope(&self, cx: &Context) -> Option<Envelope> {
        let current = self.link.keys.current.as_ref()?;
        let (path, credit) = self.link.paths.active();
        let timed_out = self.link.recovery.owes_timeout_packet();
        // After a timeout the path may have shrunk, and the server may be short of credit.
        let size = if timed_out { BASE_PACKET } else { self.link.recovery.mtu() };
        // Padding would spend the credit that an answer needs.
        let padded = cx.config.pad_packets && self.link.paths.validated.is_some();
        let mut envelope = Envelope { path, max_len: size.min(credit), padded, first: None };
        if let Side::Client(client) = &self.side {
            let is_first = !current.confirmed && !self.link.has_token();
            envelope.padded |= timed_out || is_first;
            if is_first {
                envelope.max_len = client.min_first_packet;
                envelope.first = Some(client.first_fields(self.link.keys.version, current));
            }
        }
        (envelope.max_len >= MIN_USEFUL_PACKET).then_some(envelope)
    }

    fn has_frames(&mut self, cx: &mut Context, max_len: usize) -> bool {
        let own = match &self.side {
            Side::Client(client) => client.has_frames(&self.link, cx.now),
            Side::Server(server) => server.has_frames(),
        };
        // An acknowledgment that must leave anyway is company enough.
        let enough = if cx.now >= self.link.acks.due() { 0 } else { max_len - MIN_USEFUL_PACKET };
        self.link.connections.has_frames(cx, enough)
            || own
            || self.link.ping_due
            || self.link.owes_packet_limit()
            || self.link.owes_many_tokens()
    }

    fn send_packet(&mut self, cx: &mut Context, sink: &mut dyn PacketSink) -> bool {
        let Some(envelope) = self.envelope(cx) else { return false };
        let timed_out = self.link.recovery.owes_timeout_packet();
        let must_send = match self.link.supply(cx.now) {
            Supply::Enough => timed_out,
            Supply::Ask => true,
            Supply::Wait => return false,
        };
        let wants_ack = must_send
            || (self.has_frames(cx, envelope.max_len) && self.link.recovery.may_send(cx.now));
        if !wants_ack && cx.now < self.link.acks.due() {
            return false;
        }
        if wants_ack && !must_send && self.probe_mtu(cx, sink, envelope) {
            return true;
        }
        let (side, recovering) = (&mut self.side, self.link.is_dry());
        let (number, len) = self.link.emit(cx, sink, envelope, |link, cx, out| {
            let reported = link.write_preamble(cx, out);
            if !wants_ack {
                return;
            }
            if let Some(below) = reported {
                link.recovery.carry(SentFrame::Report { below });
            }
            let before = out.written();
            match side {
                Side::Client(client) => client.write_frames(link, cx, out),
                Side::Server(server) => server.write_frames(link, out),
            }
            link.write_packet_limit(out);
            if !recovering {
                link.connections.write_frames(cx, out, &mut link.recovery);
            }
            if out.written() == before {
                Frame::Ping.write(out);
            }
            if envelope.first.is_some() {
                link.fill_with_tokens(cx, out);
            }
            link.ping_due = false;
        });
        if wants_ack {
            let info = PacketInfo { number, size: len as u16, is_mtu_probe: false };
            self.link.recovery.on_sent(cx.now, info);
        }
        true
    }

    fn probe_mtu(
        &mut self,
        cx: &mut Context,
        sink: &mut dyn PacketSink,
        envelope: Envelope,
    ) -> bool {
        let link = &mut self.link;
        let settled = link.paths.validated.is_some() && envelope.first.is_none();
        if !settled || cx.config.pad_packets || link.bytes_sent < BYTES_BEFORE_MTU_SEARCH {
            return false;
        }
        let Some(max_len) = link.recovery.next_mtu_probe(cx.now) else { return false };
        let envelope = Envelope { max_len, padded: true, ..envelope };
        let (number, len) = link.emit(cx, sink, envelope, |_, _, out| Frame::Ping.write(out));
        sink.end_batch();
        link.recovery.on_sent(cx.now, PacketInfo { number, size: len as u16, is_mtu_probe: true });
        true
    }

    /// While the validated address stays in use, a new one gets nothing but its challenge.
    fn challenge_newcomer(&mut self, cx: &mut Context, sink: &mut dyn PacketSink) {
        let link = &mut self.link;
        let Some(candidate) = &link.paths.candidate else { return };
        if link.paths.validated.is_none()
            || link.keys.current.is_none()
            || link.is_dry()
            || !candidate.challenge_due
            || candidate.credit < CHALLENGE_PACKET
        {
            return;
        }
        let (path, challenge) = (candidate.path, Frame::Puzzle(candidate.challenge));
        let envelope = Envelope { path, max_len: CHALLENGE_PACKET, padded: false, first: None };
        link.emit(cx, sink, envelope, |_, _, out| challenge.write(out));
        link.paths.on_challenged(cx.now, link.recovery.rtt.smoothed);
    }

    /// Sent once. If it is lost, the peer finds out by a probe or a timeout.
    pub fn send_goodbye(&mut self, cx: &mut Context, sink: &mut dyn PacketSink) {
        if matches!(&self.side, Side::Client(client) if !client.opened) {
            return;
        }
        let Some(envelope) = self.envelope(cx) else { return };
        self.link.emit(cx, sink, envelope, |link, cx, out| {
            Frame::Goodbye { highest_seen: link.connections.highest_used() }.write(out);
            if link.acks.has_news() {
                link.acks.write(cx.now, out);
            }
        });
    }
}
