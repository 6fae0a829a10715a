//! Each kind of flood.

use super::network::CLIENT;
use anyhow::Result;
use minimalt_directory::DEFAULT_PORT as PORT;
use minimalt_flood::{
    Generator, SERVER, crowd_frames, first_packet, random_key, shaped_packet, udp_frame,
};
use minimalt_proto::wire::header::{
    ClientKey, Header, Kind, KnockKey, LONG_TERM_SLOT, PUZZLE_PACKET, TunnelId,
};
use minimalt_proto::wire::puzzle::{Puzzle, Solution};
use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

const SMALL: usize = 64;
/// First packets that the solver has out at once.
const SOLVER_BATCH: usize = 64;
const PUZZLE_WAIT: Duration = Duration::from_micros(300);
/// About a millisecond of guessing, so that a hard puzzle cannot outlast the flood.
const GUESSES: u64 = 1 << 16;
/// A solution lasts 4 s.
const REFRESH: Duration = Duration::from_secs(2);

/// What an attacker may know, who knows the server's key and has seen its traffic.
pub(super) struct Attacker<'a> {
    pub generator: &'a Generator,
    pub knock: KnockKey,
    pub live_id: TunnelId,
    pub peer: SocketAddr,
}

/// It sends for about this long, and returns the number of packets.
type Flood = fn(&Attacker, Duration) -> Result<u64>;

pub(super) const FLOODS: [(&str, Flood); 9] = [
    ("junk", |it, span| it.crowd(span, || (0..SMALL).map(|_| fastrand::u8(..)).collect())),
    ("unknown-ids", |it, span| {
        it.crowd(span, || {
            shaped_packet(Kind::ToServer, TunnelId::from_bits(fastrand::u64(..)), SMALL)
        })
    }),
    ("live-id", |it, span| it.crowd(span, || shaped_packet(Kind::ToServer, it.live_id, SMALL))),
    ("forged-peer", |it, span| {
        Ok(it.repeat(span, it.peer, &shaped_packet(Kind::ToServer, it.live_id, SMALL)))
    }),
    ("first-packets", |it, span| it.crowd(span, || first_packet(&it.knock, random_key(), 0, None))),
    ("probes", |it, span| {
        it.crowd(span, || first_packet(&it.knock, random_key(), LONG_TERM_SLOT, None))
    }),
    ("wrong-solutions", |it, span| refreshing(span, |span| it.wrong_solutions(span))),
    ("replayed-solution", |it, span| refreshing(span, |span| it.replayed_solution(span))),
    ("solved-puzzles", |it, span| it.solve_all(span)),
];

fn refreshing(span: Duration, send: impl Fn(Duration) -> Result<u64>) -> Result<u64> {
    let rounds = span.div_duration_f64(REFRESH).ceil() as u32;
    (0..rounds).map(|_| send(span / rounds)).sum()
}

fn solve(puzzle: &Puzzle, until: Instant) -> Option<Solution> {
    let starts = puzzle.guesses().step_by(GUESSES as usize).take_while(|_| Instant::now() < until);
    starts
        .map(|start| start..puzzle.guesses().end.min(start + GUESSES))
        .find_map(|some| puzzle.search(some))
}

impl Attacker<'_> {
    fn crowd(&self, span: Duration, payload: impl FnMut() -> Vec<u8>) -> Result<u64> {
        Ok(self.generator.send(&mut crowd_frames(PORT, payload), f64::INFINITY, span))
    }

    fn repeat(&self, span: Duration, source: SocketAddr, packet: &[u8]) -> u64 {
        let frame = udp_frame(source, (SERVER, PORT).into(), packet);
        self.generator.send(&mut vec![frame; SOLVER_BATCH], f64::INFINITY, span)
    }

    /// They are fresh, so that the gate must check each one.
    fn wrong_solutions(&self, span: Duration) -> Result<u64> {
        let time = (minimalt_io::now().as_nanos() / 1_000_000) as u32;
        let guess = || Solution { bits: 10, time, secret: fastrand::u128(..).to_le_bytes() };
        self.crowd(span, || first_packet(&self.knock, random_key(), 0, Some(guess())))
    }

    /// Sends a batch of first packets, and returns the puzzles that come back.
    fn draw_puzzles(&self, socket: &UdpSocket) -> Vec<(ClientKey, Puzzle)> {
        let keys = [(); SOLVER_BATCH].map(|()| random_key()).map(|key| (TunnelId::of(&key), key));
        keys.iter()
            .for_each(|(_, key)| drop(socket.send(&first_packet(&self.knock, *key, 0, None))));
        std::thread::sleep(PUZZLE_WAIT);
        let (mut reply, mut found) = ([0; PUZZLE_PACKET], Vec::new());
        while socket.recv(&mut reply).is_ok() {
            let id = Header::parse(&reply).map(|header| header.id);
            let ours = keys.iter().find(|(ours, _)| Some(*ours) == id);
            found.extend(ours.map(|(_, key)| (*key, Puzzle::from_packet(&reply))));
        }
        found
    }

    fn replayed_solution(&self, span: Duration) -> Result<u64> {
        let (socket, until, mut sent) = (own_socket()?, Instant::now() + span, 0);
        while Instant::now() < until {
            sent += SOLVER_BATCH as u64;
            if let Some((key, puzzle)) = self.draw_puzzles(&socket).pop() {
                let packet = first_packet(&self.knock, key, 0, solve(&puzzle, until));
                sent += self.repeat(until - Instant::now(), socket.local_addr()?, &packet);
            }
        }
        Ok(sent)
    }

    /// Spends all its CPU on solving, and uses each solution for as many key agreements as it buys.
    fn solve_all(&self, span: Duration) -> Result<u64> {
        let (socket, until, mut sent) = (own_socket()?, Instant::now() + span, 0);
        while Instant::now() < until {
            sent += SOLVER_BATCH as u64;
            for (key, puzzle) in self.draw_puzzles(&socket) {
                let packet = first_packet(&self.knock, key, 0, solve(&puzzle, until));
                sent += (0..minimalt_io::bindings::SOLUTION_AGREEMENTS)
                    .flat_map(|_| socket.send(&packet))
                    .count() as u64;
            }
        }
        Ok(sent)
    }
}

fn own_socket() -> Result<UdpSocket> {
    let socket = UdpSocket::bind((CLIENT, 0))?;
    socket.connect((SERVER, PORT)).and_then(|()| socket.set_nonblocking(true))?;
    Ok(socket)
}
