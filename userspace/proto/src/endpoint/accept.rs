//! A server's handling of first packets: new tunnels and probes.

use super::Endpoint;
use super::shared_state::{Ending, Location, Shard};
use crate::handles::Owner;
use crate::host_keys::HostKeys;
use crate::limits::BASE_PACKET;
use crate::rekey::{KeyChain, OpenedBy};
use crate::tunnel::{Arrival, Server, Side};
use crate::wire::boxing::Version;
use crate::wire::codec::Writer;
use crate::wire::header::{
    ANSWER_HEADER, FIRST_HEADER, FirstFields, Header, Kind, LONG_TERM_SLOT, Role, TunnelId,
};
use crate::wire::probe::{Answer, Question, Verdict};
use crate::wire::schedule::ChainKey;
use crate::{Counters, Event, PacketSink, Path, PendingProbe};
use minimalt_sodium::agree;

/// Picks the counter for a dropped packet.
type Drop = fn(&mut Counters) -> &mut u64;
const MALFORMED: Drop = |counters| &mut counters.dropped_malformed;
const UNKNOWN: Drop = |counters| &mut counters.dropped_unknown;
const FORGED: Drop = |counters| &mut counters.dropped_forged;
const REPLAY: Drop = |counters| &mut counters.dropped_replay;
const FULL: Drop = |counters| &mut counters.dropped_full;

impl Endpoint {
    pub(super) fn on_first_packet(&mut self, header: &Header, from: Path, packet: &mut [u8]) {
        let fields = FirstFields::read(packet);
        let result = match self.cx.host.platform.host_keys() {
            Some(_) if TunnelId::of(&fields.key) != header.id => Err(MALFORMED),
            Some(keys) if fields.slot == LONG_TERM_SLOT => {
                self.on_probe(&keys, header, fields, from, packet)
            }
            Some(_) => self.open_tunnel(header, fields, from, packet),
            None => Err(UNKNOWN),
        };
        if let Err(counter) = result {
            *counter(&mut self.cx.counters) += 1;
        }
    }

    /// Checks run cheapest first, and nothing is kept for a packet that does not authenticate.
    fn open_tunnel(
        &mut self,
        header: &Header,
        fields: FirstFields,
        from: Path,
        packet: &mut [u8],
    ) -> Result<(), Drop> {
        let (now, len, is_full) = (self.cx.now, packet.len(), self.is_full_for(from.remote.ip()));
        let shared = self.shared.clone();
        let mut guard = shared.lock(header.id, now);
        let shard = &mut *guard;
        // Read under the lock: keys from before it may have lost their replay set since.
        let keys = self.cx.host.platform.host_keys().ok_or(UNKNOWN)?;
        let version = keys.accepts(fields.version).ok_or(MALFORMED)?;
        let ephemeral =
            keys.live(shard.now).find(|key| key.slot() == fields.slot).ok_or(UNKNOWN)?;
        let accepted = shard.replays.of(ephemeral.serial);
        if accepted.contains(&header.id) {
            return Err(REPLAY);
        }
        if is_full || accepted.len() >= shard.max_replays {
            return Err(FULL);
        }

        self.cx.counters.handshakes += 1;
        let shared = agree(&ephemeral.secret, &fields.key.0).ok_or(FORGED)?;
        let first =
            ChainKey::first(&shared, &fields.key, &ephemeral.public, &keys.identity(), version);
        let text = version.open(&first.client_key(), packet, FIRST_HEADER).map_err(|_| FORGED)?;

        // The client can have boxed this as soon as the ephemeral key existed.
        let erase_at = ephemeral.created + self.cx.config.erasure_window();
        let chain = KeyChain::new(Role::Server, version, &first, fields.key, now, erase_at);
        self.reclaim_announced_id(header);
        let cx = &mut self.cx;
        let opened = self.tunnels.try_insert_with_key(|key| {
            // The gate must know the ID before the client can learn that it was accepted.
            let claimed = cx.host.claim(header.gate_key(), Owner::Tunnel(key), from.remote);
            let origin = (header.id, ephemeral.serial);
            let open = || Box::new(Server::accept(cx, key, chain, &first, from, origin));
            claimed.then(open).ok_or(FULL)
        });
        let key = opened.inspect_err(|_| minimalt_sodium::wipe(text))?;
        accepted.insert(header.id);
        let home = Location::At { worker: self.cx.host.worker, tunnel: key };
        shard.locations.insert(self.tunnels[key].link.handle, home);
        drop(guard);
        self.cx.counters.tunnels_opened += 1;
        self.cx.tunnel_count = self.tunnels.len();
        let arrival = Arrival { from, len, opened_by: OpenedBy::Current, by_token: false };
        self.with_tunnel(key, |tunnel, cx| tunnel.on_plaintext(cx, arrival, text));
        Ok(())
    }

    /// The sender has proved the key behind the ID, so a tunnel that announced it named another's.
    fn reclaim_announced_id(&mut self, header: &Header) {
        if let Some(Owner::Tunnel(key)) = self.cx.host.owner(header.gate_key()) {
            self.cx.counters.protocol_violations += 1;
            self.with_tunnel(key, |tunnel, cx| {
                tunnel.link.close("the peer announced another's key");
                tunnel.release_ids(cx);
            });
        }
    }

    fn on_probe(
        &mut self,
        keys: &HostKeys,
        header: &Header,
        fields: FirstFields,
        from: Path,
        packet: &mut [u8],
    ) -> Result<(), Drop> {
        if fields.version != Version::Salsa as u8 {
            return Err(MALFORMED);
        }
        self.cx.counters.handshakes += 1;
        let shared = agree(keys.long_term.agreement_secret(), &fields.key.0).ok_or(FORGED)?;
        let chain = ChainKey::for_probe(&shared, &fields.key, &keys.identity());
        let text =
            Version::Salsa.open(&chain.client_key(), packet, FIRST_HEADER).map_err(|_| FORGED)?;
        let question = Question::parse(text);
        minimalt_sodium::wipe(text);
        let question = question.map_err(|_| MALFORMED)?;
        self.reclaim_announced_id(header);
        self.answer_probe(Box::new(PendingProbe {
            from,
            id: header.id,
            key: chain.server_key(),
            question,
        }));
        Ok(())
    }

    /// Answers a probe in the next poll.
    pub fn answer_probe(&mut self, probe: Box<PendingProbe>) {
        self.pending_probes.push_back(probe);
    }

    pub(super) fn answer_probes(&mut self, sink: &mut dyn PacketSink) {
        while let Some(probe) = self.pending_probes.pop_front() {
            let verdict = match probe
                .question
                .map(|question| self.verdict_on(&question, probe.from))
                .transpose()
            {
                Ok(verdict) => verdict,
                Err(Location::At { worker, .. }) => {
                    self.cx.events.push_back(Event::ForwardProbe { worker: worker.into(), probe });
                    continue;
                }
                // The client asks again.
                Err(Location::InTransit) => {
                    self.cx.counters.dropped_unknown += 1;
                    continue;
                }
            };
            let Some(keys) = self.cx.host.platform.host_keys() else { continue };
            // No probe is shorter than this. It can be replayed, so the nonce is random.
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
            sink.commit(len);
            self.cx.counters.probes_answered += 1;
            self.cx.counters.packets_sent += 1;
        }
    }

    /// Only the worker that has a live tunnel can speak for it.
    fn verdict_on(&mut self, question: &Question, from: Path) -> Result<Verdict, Location> {
        let mut shard = self.shared.lock(question.first_id, self.cx.now);
        let home = match shard.locations.get(&question.handle) {
            Some(home) => *home,
            None => return Ok(self.verdict_on_absent(&mut shard, question, from)),
        };
        drop(shard);
        let mut verdict = Err(home);
        if let Location::At { worker, tunnel } = home
            && worker == self.cx.host.worker
        {
            self.with_tunnel(tunnel, |tunnel, cx| {
                if let Side::Server(server) = &mut tunnel.side {
                    verdict = Ok(server.on_question(&mut tunnel.link, cx, question));
                }
            });
        }
        verdict
    }

    fn verdict_on_absent(&self, shard: &mut Shard, question: &Question, from: Path) -> Verdict {
        let (now, mut full, keys) =
            (shard.now, self.is_full_for(from.remote.ip()), self.cx.host.platform.host_keys());
        let mut live = keys.iter().flat_map(|keys| keys.live(now));
        if let Some(ephemeral) = live.find(|key| key.public == question.ephemeral) {
            let accepted = shard.replays.of(ephemeral.serial);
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
