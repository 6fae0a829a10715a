//! Decides what a tunnel sends, and builds and seals its packets.

use super::one_time::TokenSupply;
use super::{Core, Side, Tunnel};
use crate::context::Context;
use crate::limits::BASE_PACKET;
use crate::transport::{PacketInfo, SentFrame};
use crate::wire::codec::Writer;
use crate::wire::frame::{Ack, Frame, MAX_SMALL_FRAME};
use crate::wire::header::{FirstFields, Header, Kind, KnockKey, Role, SHORT_HEADER};
use crate::wire::token::TOKEN_LEN;
use crate::{Ecn, PacketSink, Path};

/// A header, a trailer, a packet number, a challenge and an acknowledgment.
const MIN_USEFUL_PACKET: usize = SHORT_HEADER + 16 + 8 + MAX_SMALL_FRAME + Ack::MIN_ROOM;
/// The longest packet with nothing but a challenge.
const CHALLENGE_PACKET: usize = SHORT_HEADER + 16 + 8 + 28;
/// A tunnel that has sent less has no use for larger packets.
const BYTES_BEFORE_MTU_SEARCH: u64 = 8 * BASE_PACKET as u64;
/// A peer that has sent less is no cause of congestion, and is not offered ECN.
const BYTES_BEFORE_ECN: u64 = 8 * BASE_PACKET as u64;

/// All about a packet except its frames.
#[derive(Clone, Copy)]
struct Envelope {
    path: Path,
    max_len: usize,
    padded: bool,
    first: Option<(FirstFields, KnockKey)>,
    ecn: Ecn,
}

impl Envelope {
    fn short(path: Path, max_len: usize, padded: bool) -> Self {
        Self { path, max_len, padded, first: None, ecn: Ecn::NotEct }
    }
}

impl Core {
    /// Sends one packet under the current keys, which must exist.
    fn emit(
        &mut self,
        cx: &mut Context,
        sink: &mut dyn PacketSink,
        envelope: Envelope,
        write_frames: impl FnOnce(&mut Self, &mut Context, &mut Writer),
    ) -> PacketInfo {
        let kind = match (envelope.first, self.keys.role) {
            (Some(_), _) => Kind::First,
            (None, Role::Client) => Kind::ToServer,
            (None, Role::Server) => Kind::ToClient,
        };
        let (header_len, trailer_len) = (kind.header_len(), self.keys.version.trailer_len());
        let (token, suffix) = self.take_token(cx).unzip();
        let (to, address) = suffix
            .flatten()
            .map_or((envelope.path, None), |it| self.destination(cx, envelope.path, it));
        let address = address.as_ref().map_or(&[][..], |suffix| &suffix.0);
        // Any link has room for it after a base packet. A longer one must fit the MTU with it.
        let max_len =
            envelope.max_len - if envelope.max_len > BASE_PACKET { address.len() } else { 0 };
        let packet = cx.host.reserve(sink, to, max_len + address.len());
        let number = self.recovery.take_number(|| u16::from_ne_bytes(cx.host.random()));
        let mut out = Writer::new(&mut packet[header_len..max_len - trailer_len]);
        out.varint(number);
        write_frames(self, cx, &mut out);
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
        packet[len..][..address.len()].copy_from_slice(address);
        sink.commit(len + address.len(), envelope.ecn);
        self.path.on_sent(envelope.path, len);
        self.bytes_sent += len as u64;
        cx.counters.packets_sent += 1;
        PacketInfo {
            number,
            size: (len + envelope.max_len - max_len) as u16,
            is_mtu_probe: false,
            is_ect: envelope.ecn == Ecn::Ect0,
        }
    }

    /// Writes the frames that ask for no acknowledgment. Returns the ACK, if there is one.
    fn write_preamble(&mut self, cx: &mut Context, out: &mut Writer) -> Option<SentFrame> {
        if let Some(challenge) = self.path.challenge() {
            Frame::Puzzle(challenge).write(out);
        }
        if self.acks.has_news()
            && self.bytes_received >= BYTES_BEFORE_ECN
            && self.may_use_ecn(cx)
            && out.room() >= MIN_USEFUL_PACKET
        {
            Frame::EcnCounts(self.acks.ecn_counts).write(out);
        }
        let below = self.acks.has_news().then(|| self.acks.write(cx.now, out));
        self.write_token_frames(cx, out);
        below.map(|below| SentFrame::Ack { below })
    }

    fn write_packet_limit(&mut self, out: &mut Writer) {
        if out.room() >= MAX_SMALL_FRAME
            && let Some(len) = self.path.mtu.take_announcement()
        {
            Frame::MaxPacket { len }.write(out);
            // A peer that does not know the frame would not acknowledge it.
            Frame::Ping.write(out);
            self.recovery.record(SentFrame::MaxPacket);
        }
    }

    /// False if no probe is due.
    fn send_mtu_probe(&mut self, cx: &mut Context, sink: &mut dyn PacketSink) -> bool {
        let searches = !cx.config.pad_packets && self.bytes_sent >= BYTES_BEFORE_MTU_SEARCH;
        let Some(path) = self.path.validated().filter(|_| searches) else { return false };
        let Some(max_len) = self.path.mtu.poll_probe(cx.now) else { return false };
        let envelope = Envelope::short(path, max_len, true);
        let info = self.emit(cx, sink, envelope, |_, _, out| Frame::Ping.write(out));
        sink.end_batch();
        self.recovery.on_sent(&mut self.path, cx.now, PacketInfo { is_mtu_probe: true, ..info });
        true
    }

    /// While the validated address stays in use, a new one gets nothing but its challenge.
    fn send_challenge(&mut self, cx: &mut Context, sink: &mut dyn PacketSink) {
        if self.keys.current.is_some()
            && !self.is_out_of_tokens()
            && let Some((path, challenge)) = self.path.poll_challenge(cx.now, CHALLENGE_PACKET)
        {
            let envelope = Envelope::short(path, CHALLENGE_PACKET, false);
            self.emit(cx, sink, envelope, |_, _, out| Frame::Puzzle(challenge).write(out));
        }
    }
}

impl Tunnel {
    /// Sends up to `quota` packets. True if there may be more.
    pub fn transmit(&mut self, cx: &mut Context, sink: &mut dyn PacketSink, quota: usize) -> bool {
        match &mut self.side {
            Side::Client(client) => client.send_probes(&mut self.core, cx, sink),
            Side::Server(server) => server.send_punches(&self.core, cx, sink),
        }
        self.core.send_challenge(cx, sink);
        (0..quota).all(|_| self.send_packet(cx, sink))
    }

    /// `None` without keys, credit or an address to send to.
    fn envelope(&self, cx: &Context) -> Option<Envelope> {
        let (core, current) = (&self.core, self.core.keys.current.as_ref()?);
        // The client's router would pass nothing, and the packet would show the set-up's address.
        if self.client().is_none() && core.is_out_of_tokens() && core.peer_prefix().is_some() {
            return None;
        }
        let timed_out = core.recovery.owes_timeout_packet();
        // After a timeout the path's MTU may have fallen, and the server may be short of credit.
        let max_len =
            core.path.credit().min(if timed_out { BASE_PACKET } else { core.path.mtu.current() });
        // Padding would spend the credit that an answer needs.
        let padded = cx.config.pad_packets && core.path.validated().is_some();
        let mut envelope = Envelope::short(core.path.active(), max_len, padded);
        if let Side::Client(client) = &self.side {
            let is_first = !current.confirmed && !core.has_token();
            envelope.padded |= timed_out || is_first;
            if is_first {
                envelope.max_len = client.min_first_packet;
                envelope.first = Some(client.first_fields(core, current));
            }
        }
        (envelope.max_len >= MIN_USEFUL_PACKET).then_some(envelope)
    }

    /// Whether any frame that asks for an acknowledgment is due.
    fn poll_frames(&mut self, cx: &mut Context, max_len: usize) -> bool {
        let core = &mut self.core;
        let side_has_frames = match &self.side {
            Side::Client(client) => client.has_frames(core, cx.now),
            Side::Server(server) => server.has_frames(core),
        };
        // Send delayed data now if an ACK is due, since the packet goes out anyway.
        let threshold = if cx.now >= core.acks.due() { 0 } else { max_len - MIN_USEFUL_PACKET };
        core.connections.poll_frames(cx, threshold)
            || side_has_frames
            || core.ping_due
            || core.path.mtu.has_announcement()
            || core.owes_many_tokens(cx)
    }

    /// False if there is nothing that may be sent now.
    fn send_packet(&mut self, cx: &mut Context, sink: &mut dyn PacketSink) -> bool {
        let Some(mut envelope) = self.envelope(cx) else { return false };
        let must_send = match self.core.token_supply(cx.now) {
            TokenSupply::Enough => self.core.recovery.owes_timeout_packet(),
            TokenSupply::Request => true,
            TokenSupply::Wait => return false,
        };
        let has_frames = !must_send && self.poll_frames(cx, envelope.max_len);
        let Self { core, side, .. } = self;
        if !must_send && !has_frames {
            core.recovery.on_out_of_data(&core.path);
        }
        if !(must_send || (has_frames && core.recovery.poll_send(&mut core.path, cx.now))) {
            let ack_is_due = cx.now >= core.acks.due();
            if ack_is_due {
                core.emit(cx, sink, envelope, |core, cx, out| _ = core.write_preamble(cx, out));
            }
            return ack_is_due;
        }
        if !must_send && envelope.first.is_none() {
            if core.send_mtu_probe(cx, sink) {
                return true;
            }
            envelope.ecn = core.path.poll_ecn();
        }
        // Without a token the packet shows the tunnel's ID, so it carries no connection's frames.
        let shows_id = core.is_out_of_tokens();
        let info = core.emit(cx, sink, envelope, |core, cx, out| {
            if let Some(ack) = core.write_preamble(cx, out) {
                core.recovery.record(ack);
            }
            let before = out.written();
            match side {
                Side::Client(client) => client.write_frames(core, cx.now, out),
                Side::Server(server) => server.write_frames(core, out),
            }
            core.write_packet_limit(out);
            if !shows_id {
                core.connections.write_frames(cx, out, &mut core.recovery);
            }
            if out.written() == before {
                Frame::Ping.write(out);
            }
            if envelope.first.is_some() {
                core.fill_with_tokens(cx, out);
            }
        });
        core.ping_due = false;
        core.recovery.on_sent(&mut core.path, cx.now, info);
        true
    }

    /// Sent once. If it is lost, the peer finds out by a probe or a timeout.
    pub fn send_goodbye(&mut self, cx: &mut Context, sink: &mut dyn PacketSink) {
        let is_known_to_peer = self.client().is_none() || self.core.connections.is_established();
        let Some(envelope) = self.envelope(cx).filter(|_| is_known_to_peer) else { return };
        self.core.emit(cx, sink, envelope, |core, cx, out| {
            Frame::Goodbye { highest_seen: core.connections.highest_used() }.write(out);
            if core.acks.has_news() {
                core.acks.write(cx.now, out);
            }
        });
    }
}
