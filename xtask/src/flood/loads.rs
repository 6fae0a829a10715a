//! The loads. All go to the lab's server, from addresses of the lab's client.

use super::Bench;
use anyhow::{Context, Result};
use minimalt_lab::{CLIENT, PORT, SERVER, first_packet, shaped_packet, udp_frame};
use minimalt_proto::wire::header::{ClientKey, Header, Kind, KnockKey, LONG_TERM_SLOT, TunnelId};
use minimalt_proto::wire::puzzle::{Puzzle, Solution};
use quinn_udp::{Transmit, UdpSocketState};
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

/// Packets in one GSO send: what fits if they are first packets.
const BATCH: usize = 54;
const SMALL: usize = 64;
/// Different batches that a load cycles through.
const POOL: usize = 64;
/// How often a load looks again at the time, the live ID or its puzzle.
const REFRESH: Duration = Duration::from_millis(500);

/// Sends a little, and says how many packets that was.
type Burst<'a> = Box<dyn FnMut() -> Result<usize> + 'a>;

pub struct Load {
    pub name: &'static str,
    prepare: for<'a> fn(&'a Attacker) -> Result<Burst<'a>>,
}

pub const LOADS: [Load; 9] = [
    Load {
        name: "random junk",
        prepare: |a| Ok(a.crowd(|| (0..SMALL).map(|_| fastrand::u8(..)).collect())),
    },
    Load {
        name: "unknown IDs",
        prepare: |a| {
            Ok(a.crowd(|| {
                shaped_packet(Kind::ToServer, TunnelId::from_bits(fastrand::u64(..)), SMALL)
            }))
        },
    },
    Load {
        name: "first packets",
        prepare: |a| Ok(a.crowd(|| first_packet(&a.knock, new_key(), 0, None))),
    },
    Load {
        name: "probes",
        prepare: |a| Ok(a.crowd(|| first_packet(&a.knock, new_key(), LONG_TERM_SLOT, None))),
    },
    Load { name: "wrong solutions", prepare: |a| a.wrong_solutions() },
    Load { name: "one solution replayed", prepare: |a| a.replayed_solution() },
    Load { name: "real solver", prepare: |a| a.solver() },
    Load {
        name: "live ID, from others",
        prepare: |a| {
            a.live_tunnel().map(|(id, _)| a.crowd(|| shaped_packet(Kind::ToServer, id, SMALL)))
        },
    },
    Load { name: "live ID, as the peer", prepare: |a| a.impostor() },
];

impl Load {
    /// Returns the number of packets offered.
    pub fn send(&self, bench: &Bench, rate: f64, span: Duration) -> Result<usize> {
        bench.lab.client.enter(|| {
            let attacker = Attacker::new(bench)?;
            let (started, mut sent) = (Instant::now(), 0);
            while started.elapsed() < span {
                let (mut burst, until) =
                    ((self.prepare)(&attacker)?, span.min(started.elapsed() + REFRESH));
                // Time lost to preparing or to the scheduler is not made up for with a burst.
                let mut due = Instant::now();
                while started.elapsed() < until {
                    let count = burst()?;
                    sent += count;
                    due = (due + Duration::from_secs_f64(count as f64 / rate))
                        .max(Instant::now() - Duration::from_micros(100));
                    std::thread::sleep(due.saturating_duration_since(Instant::now()));
                }
            }
            Ok(sent)
        })
    }
}

struct Attacker<'a> {
    bench: &'a Bench,
    knock: KnockKey,
    socket: UdpSocket,
    offloads: UdpSocketState,
}

fn new_key() -> ClientKey {
    ClientKey(std::array::from_fn(|_| fastrand::u8(..)))
}

impl<'b> Attacker<'b> {
    fn new(bench: &'b Bench) -> Result<Self> {
        let socket = UdpSocket::bind("0.0.0.0:0")?;
        let offloads = UdpSocketState::new((&socket).into())?;
        Ok(Self { bench, knock: KnockKey::of(&bench.pair.server.key.parse()?), socket, offloads })
    }

    /// `packets` are all of one length. A send that the link refuses was still offered.
    fn send(&self, source: Ipv4Addr, packets: &[u8], count: usize) -> usize {
        let segment_size = (count > 1).then(|| packets.len() / count);
        let transmit = Transmit {
            destination: (SERVER, PORT).into(),
            ecn: None,
            contents: packets,
            segment_size,
            src_ip: Some(source.into()),
        };
        match self.offloads.try_send((&self.socket).into(), &transmit) {
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => 0,
            _ => count,
        }
    }

    fn batches(mut packet: impl FnMut() -> Vec<u8>) -> impl FnMut() -> Vec<u8> {
        move || (0..BATCH).map(|_| packet()).collect::<Vec<_>>().concat()
    }

    /// Each batch comes from another of 65,000 addresses.
    fn crowd(&self, packet: impl FnMut() -> Vec<u8>) -> Burst<'_> {
        let pool: Vec<_> = std::iter::repeat_with(Self::batches(packet)).take(POOL).collect();
        Box::new(move || {
            let source = Ipv4Addr::new(10, 200, fastrand::u8(..), fastrand::u8(1..255));
            Ok(self.send(source, &pool[fastrand::usize(..POOL)], BATCH))
        })
    }

    /// They are fresh, so that the gate must check each one.
    fn wrong_solutions(&self) -> Result<Burst<'_>> {
        let time = (minimalt_io::now().as_nanos() / 1_000_000) as u32;
        let guess = move || Solution { bits: 10, time, secret: fastrand::u128(..).to_le_bytes() };
        Ok(self.crowd(move || first_packet(&self.knock, new_key(), 0, Some(guess()))))
    }

    /// The puzzles that have come back, for whichever of the keys they are for.
    fn puzzles(&self, keys: &[(TunnelId, ClientKey)]) -> Vec<(ClientKey, Puzzle)> {
        let (mut buffer, mut found) = ([0; 4096], Vec::new());
        while let Ok(len) = self.socket.recv(&mut buffer) {
            for reply in buffer[..len].chunks(40) {
                let id = Header::parse(reply).map(|header| header.id);
                found.extend(
                    keys.iter()
                        .find(|(ours, _)| Some(*ours) == id)
                        .map(|(_, key)| (*key, Puzzle::from_packet(reply))),
                );
            }
        }
        found
    }

    fn replayed_solution(&self) -> Result<Burst<'_>> {
        let key = new_key();
        let (mut batch, mut solved) =
            (first_packet(&self.knock, key, 0, None).repeat(BATCH), false);
        Ok(Box::new(move || {
            if !solved && let Some((_, puzzle)) = self.puzzles(&[(TunnelId::of(&key), key)]).pop() {
                (batch, solved) =
                    (first_packet(&self.knock, key, 0, puzzle.solve()).repeat(BATCH), true);
            }
            Ok(self.send(CLIENT, &batch, BATCH))
        }))
    }

    /// Spends all its CPU on solving, and uses each solution three times.
    fn solver(&self) -> Result<Burst<'_>> {
        Ok(Box::new(move || {
            let keys: Vec<_> =
                (0..BATCH).map(|_| new_key()).map(|key| (TunnelId::of(&key), key)).collect();
            let batch: Vec<_> =
                keys.iter().map(|(_, key)| first_packet(&self.knock, *key, 0, None)).collect();
            let mut sent = self.send(CLIENT, &batch.concat(), BATCH);
            std::thread::sleep(Duration::from_micros(300));
            for (key, puzzle) in self.puzzles(&keys) {
                sent += self.send(
                    CLIENT,
                    &first_packet(&self.knock, key, 0, puzzle.solve()).repeat(3),
                    3,
                );
            }
            Ok(sent)
        }))
    }

    /// The established tunnel's ID and address, as an eavesdropper would have them.
    fn live_tunnel(&self) -> Result<(TunnelId, SocketAddr)> {
        let status = self.bench.pair.server.status();
        let tunnels = status["tunnels"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|tunnel| tunnel["id"].is_string());
        let oldest = tunnels
            .max_by_key(|tunnel| tunnel["age_ms"].as_u64())
            .context("the established tunnel is gone")?;
        let text = |name: &str| oldest[name].as_str().unwrap_or_default();
        Ok((TunnelId::from_bits(u64::from_str_radix(text("id"), 16)?), text("peer").parse()?))
    }

    fn impostor(&self) -> Result<Burst<'_>> {
        let ((id, peer), inject) = (self.live_tunnel()?, self.bench.lab.injector()?);
        let mut frame =
            udp_frame(peer, (SERVER, PORT).into(), &shaped_packet(Kind::ToServer, id, SMALL));
        Ok(Box::new(move || {
            (0..BATCH).for_each(|_| _ = inject(&mut frame));
            Ok(BATCH)
        }))
    }
}
