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
const FRAMES: usize = 20_000;
const REPEATS: u32 = 1000;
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
    for (name, counter, repeats) in [
        ("Drop an unknown ID, 1,000 runs of each frame", Counter::DroppedUnknown, REPEATS),
        ("Drop an unknown ID, one run of each", Counter::DroppedUnknown, 1),
        ("Pose a puzzle, one run of each", Counter::PuzzlesPosed, 1),
        ("Check a solution, one run of each", Counter::PuzzlesSolved, 1),
        ("The timer's share of one run: pass another port", Counter::Passed, 1),
    ] {
        let mut row = vec![name.to_owned()];
        for (from, to) in [(CLIENT.into(), SERVER.into()), (CLIENT_V6.into(), SERVER_V6.into())] {
            let (from, to) = (
                SocketAddr::new(from, 5000),
                SocketAddr::new(to, PORT + u16::from(counter == Counter::Passed)),
            );
            let run = |_| {
                let key = ClientKey(std::array::from_fn(|_| fastrand::u8(..)));
                let time = (minimalt_datapath::now().as_nanos() / 1_000_000) as u32;
                let solution = Solution::for_sender(
                    secrets.puzzle_key(time),
                    TunnelId::of(&key),
                    &key,
                    from,
                    10,
                    time,
                );
                let packet = match counter {
                    Counter::PuzzlesPosed => first_packet(&KNOCK, key, 0, None),
                    Counter::PuzzlesSolved => first_packet(&KNOCK, key, 0, Some(solution)),
                    _ => shaped_packet(Kind::ToServer, any_id(), 64),
                };
                let run = steering.with_program(|program| {
                    program.test_run(&udp_frame(from, to, &packet), repeats)
                });
                Ok(run.context("it is loaded")??.duration.as_nanos() as f64)
            };
            let before = steering.stats()[0][counter];
            let nanos = (0..FRAMES).map(run).collect::<Result<Vec<_>>>()?;
            let counted = steering.stats()[0][counter] - before;
            ensure!(
                counted * 1000 >= FRAMES as u64 * u64::from(repeats) * 999,
                "{name}: the gate gave another verdict"
            );
            row.push(figure(percentile(&nanos, 0.5)));
        }
        rows.push(row);
    }
    table::print(&rows);
    Ok(())
}
