//! A server's handling of first packets: new tunnels and probes.

use super::Endpoint;
use super::shared_state::{Ending, Location, Shard};
use crate::handles::Owner;
use crate::host_keys::HostKeys;
use crate::limits::BASE_PACKET;
use crate::rekey::{FirstKeys, OpenedBy};
use crate::tunnel::{Arrival, Server, Side};
use crate::wire::boxing::Version;
use crate::wire::codec::Writer;
use crate::wire::header::{
    ANSWER_HEADER, FIRST_HEADER, FirstFields, Header, Kind, LONG_TERM_SLOT, Role, TunnelId,
};
use crate::wire::probe::{Answer, Question, Verdict};
use crate::wire::schedule::ChainKey;
use crate::{Counters, Ecn, Event, Origin, PacketSink, Path, PendingProbe};
use minimalt_sodium::agree;

/// Selects the counter for a dropped packet.
type DropCounter = fn(&mut Counters) -> &mut u64;
const MALFORMED: DropCounter = |counters| &mut counters.dropped_malformed;
const UNKNOWN: DropCounter = |counters| &mut counters.dropped_unknown;
const FORGED: DropCounter = |counters| &mut counters.dropped_forged;
const REPLAY: DropCounter = |counters| &mut counters.dropped_replay;
const FULL: DropCounter = |counters| &mut counters.dropped_full;

impl Endpoint {
    pub(super) fn on_first_packet(&mut self, header: &Header, from: Origin, packet: &mut [u8]) {
        let fields = FirstFields::read(packet);
        let result = match self.cx.host.platform.host_keys() {
            Some(_) if TunnelId::of(&fields.key) != header.id => Err(MALFORMED),
            Some(keys) if fields.slot == LONG_TERM_SLOT => {
                self.on_probe(&keys, header, from.path, packet)
            }
            Some(_) => self.accept_tunnel(header, from, packet),
            None => Err(UNKNOWN),
        };
        if let Err(counter) = result {
            *counter(&mut self.cx.counters) += 1;
        }
    }

    /// Checks run cheapest first, and nothing is kept for a packet that does not authenticate.
    fn accept_tunnel(
        &mut self,
        header: &Header,
        from: Origin,
        packet: &mut [u8],
    ) -> Result<(), DropCounter> {
        let (now, len, fields) = (self.cx.now, packet.len(), FirstFields::read(packet));
        let is_full = self.is_full_for(from.path.remote.ip());
        let state = self.shared.clone();
        let mut guard = state.lock(header.id, now);
        let shard = &mut *guard;
        // Read the keys under the lock, or a rotation could have freed their replay set.
        let keys = self.cx.host.platform.host_keys().ok_or(UNKNOWN)?;
        let version = keys.accepts(fields.version).ok_or(MALFORMED)?;
        let ephemeral =
            keys.live(shard.now).find(|key| key.slot() == fields.slot).ok_or(UNKNOWN)?;
        let accepted = shard.replays.entry(ephemeral.serial).or_default();
        if accepted.contains(&header.id) {
            return Err(REPLAY);
        }
        if is_full || accepted.len() >= shard.max_replays {
            return Err(FULL);
        }

        self.cx.counters.handshakes += 1;
        let (client_key, server) = (fields.key, keys.identity());
        let shared = agree(&ephemeral.secret, &client_key.0).ok_or(FORGED)?;
        let chain = ChainKey::first(&shared, &client_key, &ephemeral.public, &server, version);
        let text = version.open(&chain.client_key(), packet, FIRST_HEADER).map_err(|_| FORGED)?;

        // The client can have boxed this as soon as the ephemeral key existed.
        let erase_at = ephemeral.created + self.cx.config.erasure_window();
        let first = FirstKeys { role: Role::Server, version, chain, client_key, erase_at };
        self.reclaim_announced_id(header);
        let cx = &mut self.cx;
        let opened = self.tunnels.try_insert_with_key(|key| {
            // The gate must know the ID before the client can learn that it was accepted.
            if !cx.host.claim(header.gate_key(), Owner::Tunnel(key), from.path.remote) {
                return Err(FULL);
            }
            Ok(Server::accept(cx, key, &first, from.path, ephemeral.serial))
        });
        let key = opened.inspect_err(|_| minimalt_sodium::wipe(text))?;
        accepted.insert(header.id);
        shard.locations.insert(self.tunnels[key].core.handle, Location::At(cx.host.worker, key));
        drop(guard);
        cx.counters.tunnels_opened += 1;
        let arrival = Arrival { from, len, opened_by: OpenedBy::Current, by_token: false };
        self.with_tunnel(key, |tunnel, cx| {
            tunnel.on_plaintext(cx, arrival, text);
            // A client that holds its data back waits for this answer, which nothing else would hasten.
            tunnel.core.ping_due |= tunnel.core.connections.highest_used() == 0;
        });
        Ok(())
    }

    /// The sender has proved that it owns this ID, so any tunnel that announced it has lied.
    fn reclaim_announced_id(&mut self, header: &Header) {
        if let Some(Owner::Tunnel(key)) = self.cx.host.owner(header.gate_key()) {
            self.cx.counters.protocol_violations += 1;
            self.with_tunnel(key, |tunnel, cx| {
                tunnel.core.close("the peer announced another's key");
                tunnel.release_ids(cx);
            });
        }
    }

    fn on_probe(
        &mut self,
        keys: &HostKeys,
        header: &Header,
        from: Path,
        packet: &mut [u8],
    ) -> Result<(), DropCounter> {
        let fields = FirstFields::read(packet);
        if fields.version != Version::Salsa as u8 {
            return Err(MALFORMED);
        }
        self.cx.counters.handshakes += 1;
        let shared = agree(keys.long_term().agreement_secret(), &fields.key.0).ok_or(FORGED)?;
        let chain = ChainKey::for_probe(&shared, &fields.key, &keys.identity());
        let text =
            Version::Salsa.open(&chain.client_key(), packet, FIRST_HEADER).map_err(|_| FORGED)?;
        let question = Question::parse(text);
        minimalt_sodium::wipe(text);
        let question = question.map_err(|_| MALFORMED)?;
        self.reclaim_announced_id(header);
        let key = chain.server_key();
        self.answer_probe(Box::new(PendingProbe { from, id: header.id, key, question }));
        Ok(())
    }

    /// Answers a probe in the next poll.
    pub fn answer_probe(&mut self, probe: Box<PendingProbe>) {
        self.pending_probes.push_back(probe);
    }

    pub(super) fn answer_probes(&mut self, sink: &mut dyn PacketSink) {
        while let Some(probe) = self.pending_probes.pop_front() {
            let verdict = probe.question.map(|question| self.verdict_on(&question, probe.from));
            match verdict.transpose() {
                Ok(verdict) => self.send_answer(&probe, verdict, sink),
                Err(Location::At(worker, _)) => {
                    self.cx.events.push_back(Event::ForwardProbe { worker: worker.into(), probe });
                }
                // The client asks again.
                Err(Location::InTransit) => self.cx.counters.dropped_unknown += 1,
            }
        }
    }

    fn send_answer(
        &mut self,
        probe: &PendingProbe,
        verdict: Option<Verdict>,
        sink: &mut dyn PacketSink,
    ) {
        let Some(keys) = self.cx.host.platform.host_keys() else { return };
        // No probe is shorter than this, so there is no amplification. A probe can be replayed, so
        // the nonce is random.
        let packet = self.cx.host.reserve(sink, probe.from, BASE_PACKET);
        let nonce = u64::from_ne_bytes(self.cx.host.random());
        Header { kind: Kind::Answer, id: probe.id, nonce }.write(packet);
        packet[32..ANSWER_HEADER].copy_from_slice(&self.cx.host.random::<16>());
        let mut out = Writer::new(&mut packet[ANSWER_HEADER..]);
        Answer { record: keys.record(self.cx.now), verdict }.write(&mut out);
        if self.cx.config.pad_packets {
            out.pad_to(BASE_PACKET - ANSWER_HEADER);
        }
        let len = ANSWER_HEADER + out.written();
        Version::Salsa.seal(&probe.key, &mut packet[..len], ANSWER_HEADER);
        sink.commit(len, Ecn::NotEct);
        self.cx.counters.probes_answered += 1;
        self.cx.counters.packets_sent += 1;
    }

    /// Fails with the location of a live tunnel that is not here, since only its worker can answer.
    fn verdict_on(&mut self, question: &Question, from: Path) -> Result<Verdict, Location> {
        let mut shard = self.shared.lock(question.first_id, self.cx.now);
        let Some(&location) = shard.locations.get(&question.handle) else {
            return Ok(self.verdict_on_absent(&mut shard, question, from));
        };
        drop(shard);
        let mut verdict = Err(location);
        if let Location::At(worker, tunnel) = location
            && worker == self.cx.host.worker
        {
            self.with_tunnel(tunnel, |tunnel, cx| {
                if let Side::Server(server) = &mut tunnel.side {
                    verdict = Ok(server.on_question(&mut tunnel.core, cx, question));
                }
            });
        }
        verdict
    }

    fn verdict_on_absent(&self, shard: &mut Shard, question: &Question, from: Path) -> Verdict {
        let (now, keys) = (shard.now, self.cx.host.platform.host_keys());
        let mut full = self.is_full_for(from.remote.ip());
        let mut live = keys.iter().flat_map(|keys| keys.live(now));
        if let Some(ephemeral) = live.find(|key| key.public == question.ephemeral) {
            let accepted = shard.replays.entry(ephemeral.serial).or_default();
            if accepted.len() >= shard.max_replays {
                full = true;
            } else if full || question.abandon {
                if accepted.insert(question.first_id) {
                    shard.tombstones.add(question.handle, now, Ending::NeverOpened);
                }
            } else if !accepted.contains(&question.first_id) {
                return Verdict::Unopened;
            }
        }
        Verdict::Gone { quiet: shard.tombstones.quiet(&question.handle, now), full }
    }
}
