//! What each verdict costs the gate, by `BPF_PROG_TEST_RUN` with full maps of IDs and tunnel indexes.

use super::replay::{MAX_PACKETS, Replay};
use crate::table::{self, percentile};
use anyhow::{Result, ensure};
use minimalt_flood::random_key;
use minimalt_io::{Counter, PuzzleMode, Secrets, Settings, Steering};
use minimalt_lab::{
    CLIENT, CLIENT_V6, Namespace, PORT, SERVER, SERVER_V6, first_packet, pin_thread, shaped_packet,
    udp_frame,
};
use minimalt_proto::wire::header::{ClientKey, Kind, KnockKey, Role, TunnelId};
use minimalt_proto::wire::puzzle::Solution;
use minimalt_proto::wire::token::{TOKEN_LEN, Token, TokenContent, TokenKey, TunnelIndex};
use minimalt_xdp::{DeviceSettings, Program, Socket};
use std::cell::Cell;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

const TUNNELS: u32 = 100_000;
const KNOCK: KnockKey = KnockKey([1; 16]);
const ROUNDS: usize = 21;
const SINGLE_RUNS: u16 = 1000;
/// Few enough that those of many runs do not fill the gate's table.
const SOLUTIONS: u32 = 15_000;
/// Solutions last 4 s, so quicker rounds would fill that table too.
const LEAST_ROUND: Duration = Duration::from_millis(2500);
const REPEATS: u32 = 200_000;

#[derive(Clone, Copy, PartialEq)]
enum Runs {
    /// One frame, which the kernel repeats.
    Repeated,
    /// One run over many frames, each with a new ID or tunnel index.
    NewIds,
    /// The same, but all of one tunnel.
    OneId,
    /// A system call for each frame, so the gate's code is cold and the clock is timed too.
    Single,
}

/// What a packet has in place of an ID.
#[derive(Clone, Copy, PartialEq)]
enum Label {
    Id,
    NewestKey,
    /// The gate tries this second.
    OlderKey,
}

const CASES: [(&str, Counter, Runs, Label); 15] = {
    use {Counter::*, Label::*, Runs::*};
    [
        ("Pass another port, repeated", Passed, Repeated, Id),
        ("Drop an unknown ID, repeated", DroppedUnknown, Repeated, Id),
        ("Drop a forged token, repeated", DroppedTokenForged, Repeated, NewestKey),
        ("Drop a spent token, repeated", DroppedTokenSpent, Repeated, NewestKey),
        ("Pass another port, replayed", Passed, NewIds, Id),
        ("Drop new IDs, replayed", DroppedUnknown, NewIds, Id),
        ("Pose puzzles to new IDs, replayed", PuzzlesPosed, NewIds, Id),
        ("Check solutions of new IDs, replayed", PuzzlesSolved, NewIds, Id),
        ("Steer one tunnel's tokens, replayed", Steered, OneId, NewestKey),
        ("The same, under the older key", Steered, OneId, OlderKey),
        ("Steer all tunnels' tokens, replayed", Steered, NewIds, NewestKey),
        ("Pass another port, single runs", Passed, Single, Id),
        ("Drop, single runs", DroppedUnknown, Single, Id),
        ("Pose a puzzle, single runs", PuzzlesPosed, Single, Id),
        ("Check a solution, single runs", PuzzlesSolved, Single, Id),
    ]
};

struct FullGate {
    steering: Arc<Steering>,
    program: Arc<Program>,
    secrets: Secrets,
    older_key: TokenKey,
    tokens_issued: Cell<u32>,
    _socket: Arc<Socket>,
    /// The socket would be unbound with it.
    _namespace: Namespace,
}

/// Even tunnel indexes have this peer, and odd ones the same over IPv6.
fn peer(index: u32) -> SocketAddr {
    SocketAddr::new(if index.is_multiple_of(2) { CLIENT.into() } else { CLIENT_V6.into() }, 1)
}

impl FullGate {
    fn load(one_time_ids: bool) -> Result<Self> {
        let settings = Settings {
            port: PORT,
            addresses: vec![SERVER.into(), SERVER_V6.into()],
            puzzle_mode: PuzzleMode::Always,
            puzzle_bits: 10,
            one_time_ids,
            ..Settings::new(true, 1, 10_000_000)
        };
        let secrets = Secrets::random(KNOCK);
        let indexes = if one_time_ids { TUNNELS } else { 0 };
        let program = Arc::new(Program::load(TUNNELS, indexes)?);
        let _namespace = Namespace::new()?;
        let _socket = _namespace.enter(|| program.prepare_test_runs(&DeviceSettings::default()))?;
        let steering = Arc::new(Steering::new(settings, secrets, Some(program.clone()))?);
        let mut tunnels = steering.table(0)?;
        let mut claim =
            |_| tunnels.claim(TunnelId::of(&random_key()).at(Role::Server), (CLIENT, 1).into());
        ensure!((0..TUNNELS).all(&mut claim), "the map is full");
        let claim = |index| tunnels.claim(TunnelIndex(index).gate_key(), peer(index));
        ensure!((0..indexes).all(claim), "the map is full");
        steering.rotate_token_keys()?;
        Ok(Self {
            steering,
            program,
            secrets,
            older_key: *secrets.tokens.newest(),
            tokens_issued: Cell::new(0),
            _socket,
            _namespace,
        })
    }

    fn token_frame(&self, verdict: Counter, key: &TokenKey, index: u32, to: IpAddr) -> Vec<u8> {
        let counter = self.tokens_issued.replace(self.tokens_issued.get() + 1);
        let Token(mut token) = key.seal(TokenContent { tunnel: TunnelIndex(index), counter });
        token[TOKEN_LEN - 1] ^= u8::from(verdict == Counter::DroppedTokenForged);
        udp_frame(peer(index), SocketAddr::new(to, PORT), &[&token[..], &[0; 48]].concat())
    }

    fn frame(&self, verdict: Counter, key: ClientKey, from: SocketAddr, to: IpAddr) -> Vec<u8> {
        let (id, time) = (TunnelId::of(&key), (minimalt_io::now().as_nanos() / 1_000_000) as u32);
        let solution = Solution::for_sender(self.secrets.puzzle_key(time), id, from, 10, time);
        let packet = match verdict {
            Counter::PuzzlesPosed => first_packet(&KNOCK, key, 0, None),
            Counter::PuzzlesSolved => first_packet(&KNOCK, key, 0, Some(solution)),
            _ => shaped_packet(Kind::ToServer, id, 64),
        };
        udp_frame(from, SocketAddr::new(to, PORT + u16::from(verdict == Counter::Passed)), &packet)
    }

    fn median_nanos(
        &self,
        replay: &mut Replay,
        verdict: Counter,
        runs: Runs,
        label: Label,
        [from, to]: [IpAddr; 2],
    ) -> Result<f64> {
        let (calls, repeats) = match runs {
            Runs::Repeated => (1, REPEATS),
            Runs::Single => (SINGLE_RUNS, 1),
            _ if verdict == Counter::PuzzlesSolved => (1, SOLUTIONS),
            Runs::NewIds | Runs::OneId => (1, MAX_PACKETS),
        };
        let (before, one_key) = (self.steering.stats()[verdict], random_key());
        let newest = *self.steering.table(0)?.token_keys().unwrap_or_default().newest();
        let frame = |port| {
            let key = if runs == Runs::NewIds { random_key() } else { one_key };
            let pair = if runs == Runs::NewIds { fastrand::u32(..TUNNELS / 2) } else { 0 };
            let index = 2 * pair + u32::from(from.is_ipv6());
            match label {
                Label::Id => self.frame(verdict, key, SocketAddr::new(from, port), to),
                Label::NewestKey => self.token_frame(verdict, &newest, index, to),
                Label::OlderKey => self.token_frame(verdict, &self.older_key, index, to),
            }
        };
        let call = |port| {
            if matches!(runs, Runs::NewIds | Runs::OneId) {
                return replay.nanos(&self.program.descriptor()?, repeats, || frame(port));
            }
            Ok(self.program.test_run(&frame(port), repeats)?.duration.as_nanos() as f64)
        };
        let nanos = (1..=calls).map(call).collect::<Result<Vec<_>>>()?;
        // A solution that finds its bucket full gets a new puzzle.
        let counted = self.steering.stats()[verdict] - before;
        ensure!(
            counted * 100 >= u64::from(calls) * u64::from(repeats) * 99,
            "the verdict was {verdict:?} for only {counted} of {calls} × {repeats} packets"
        );
        Ok(percentile(&nanos, 0.5))
    }
}

fn measure() -> Result<Vec<Vec<String>>> {
    pin_thread(0);
    let gates = [FullGate::load(false)?, FullGate::load(true)?];
    let families = [[CLIENT.into(), SERVER.into()], [CLIENT_V6.into(), SERVER_V6.into()]];
    let (cases, mut replay) = (CASES, Replay::load()?);
    let mut results = vec![[Vec::new(), Vec::new()]; cases.len()];
    for _ in 0..ROUNDS {
        let started = Instant::now();
        for ((_, verdict, runs, label), results) in cases.iter().zip(&mut results) {
            let gate = &gates[usize::from(*label != Label::Id)];
            for (ends, results) in families.iter().zip(results) {
                results.push(gate.median_nanos(&mut replay, *verdict, *runs, *label, *ends)?);
            }
        }
        std::thread::sleep(LEAST_ROUND.saturating_sub(started.elapsed()));
    }
    let cell = |rounds: &Vec<f64>| {
        let [median, least, most] = [0.5, 0.0, 1.0].map(|share| percentile(rounds, share));
        format!("{median} ({least} to {most})")
    };
    let rows = cases
        .iter()
        .zip(&results)
        .map(|((name, ..), [v4, v6])| vec![name.to_string(), cell(v4), cell(v6)]);
    Ok([["Gate, ns", "IPv4", "IPv6"].map(String::from).to_vec()].into_iter().chain(rows).collect())
}

pub fn print() -> Result<()> {
    // On a thread of its own, so that the pinning ends with it.
    table::print(&std::thread::spawn(measure).join().expect("it does not panic")?);
    Ok(())
}
