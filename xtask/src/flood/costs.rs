//! What each verdict costs the gate, by `BPF_PROG_TEST_RUN` with a full tunnel map.

use crate::table::{self, figure, percentile};
use anyhow::{Context, Result, ensure};
use minimalt_datapath::{Counter, Program, PuzzleMode, Secrets, Settings, Steering};
use minimalt_lab::{
    CLIENT, CLIENT_V6, PORT, SERVER, SERVER_V6, first_packet, shaped_packet, udp_frame,
};
use minimalt_proto::wire::header::{ClientKey, Kind, KnockKey, Role, TunnelId};
use minimalt_proto::wire::puzzle::Solution;
use std::net::SocketAddr;
use std::sync::Arc;

const TUNNELS: u32 = 100_000;
const SINGLE_RUNS: u32 = 5000;
/// A call with repeats waits for an RCU grace period, so those calls must be few.
const REPEATED_CALLS: u32 = 15;
const REPEATS: u32 = 200_000;
const KNOCK: KnockKey = KnockKey([1; 16]);

pub fn print() -> Result<()> {
    let settings = Settings {
        port: PORT,
        addresses: vec![SERVER.into(), SERVER_V6.into()],
        puzzle_mode: PuzzleMode::Always,
        puzzle_bits: 10,
        ..Settings::new(true, 1, 10_000_000)
    };
    let secrets = Secrets::random(KNOCK);
    let steering = Arc::new(Steering::new(settings, secrets, secrets));
    steering.set_program(Some(Program::load(TUNNELS, 1)?))?;
    let (mut tunnels, any_id) = (steering.table(0)?, || TunnelId::from_bits(fastrand::u64(..)));
    ensure!(
        (0..TUNNELS).all(|_| tunnels.claim(any_id().at(Role::Server), (CLIENT, 1).into())),
        "the map is full"
    );

    let mut rows = vec![["Gate, median ns", "IPv4", "IPv6"].map(String::from).to_vec()];
    // Posing rewrites the frame, and a solution is soon spent, so neither can be repeated in the kernel.
    // One ID keeps its bucket of the map in the CPU's cache; a new ID each time does not.
    for (name, counter, repeats, one_id) in [
        ("Drop an unknown ID, repeated", Counter::DroppedUnknown, REPEATS, true),
        ("Pass another port, repeated", Counter::Passed, REPEATS, true),
        ("Pass another port, single runs", Counter::Passed, 1, true),
        ("Drop, single runs, one ID", Counter::DroppedUnknown, 1, true),
        ("Pose a puzzle, single runs, one ID", Counter::PuzzlesPosed, 1, true),
        ("Check a solution, single runs, one ID", Counter::PuzzlesSolved, 1, true),
        ("Drop, single runs, new IDs", Counter::DroppedUnknown, 1, false),
        ("Pose a puzzle, single runs, new IDs", Counter::PuzzlesPosed, 1, false),
        ("Check a solution, single runs, new IDs", Counter::PuzzlesSolved, 1, false),
    ] {
        let calls = if repeats == 1 { SINGLE_RUNS } else { REPEATED_CALLS };
        let mut row = vec![name.to_owned()];
        for (from, to) in [(CLIENT.into(), SERVER.into()), (CLIENT_V6.into(), SERVER_V6.into())] {
            let to = SocketAddr::new(to, PORT + u16::from(counter == Counter::Passed));
            let run = |call: u32| {
                let from = SocketAddr::new(from, 1 + call as u16);
                let key = ClientKey(std::array::from_fn(|_| {
                    if one_id && repeats == 1 { 7 } else { fastrand::u8(..) }
                }));
                let time = (minimalt_datapath::now().as_nanos() / 1_000_000) as u32;
                let solution = Solution::for_sender(
                    secrets.puzzle_key(time),
                    TunnelId::of(&key),
                    from,
                    10,
                    time,
                );
                let packet = match counter {
                    Counter::PuzzlesPosed => first_packet(&KNOCK, key, 0, None),
                    Counter::PuzzlesSolved => first_packet(&KNOCK, key, 0, Some(solution)),
                    _ => shaped_packet(Kind::ToServer, TunnelId::of(&key), 64),
                };
                let run = steering.with_program(|program| {
                    program.test_run(&udp_frame(from, to, &packet), repeats)
                });
                Ok(run.context("it is loaded")??.duration.as_nanos() as f64)
            };
            let before = steering.stats()[0][counter];
            let nanos = (0..calls).map(run).collect::<Result<Vec<_>>>()?;
            let counted = steering.stats()[0][counter] - before;
            ensure!(
                counted * 1000 >= u64::from(calls * repeats) * 999,
                "{name}: the gate gave another verdict"
            );
            row.push(figure(percentile(&nanos, 0.5)));
        }
        rows.push(row);
    }
    table::print(&rows);
    Ok(())
}
