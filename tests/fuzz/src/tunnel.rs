//! Plaintext inside a valid box, to both ends of a live tunnel.
//!
//! The input is a list of steps: a byte of flags, a byte of length, and that many bytes. If its
//! own length is odd, the tunnel uses one-time IDs.

use minimalt_proto::Config;
use minimalt_proto::wire::codec::Reader;
use minimalt_proto::wire::rpc::Create;
use minimalt_sim::{Packet, Plan, SERVER, Sim, Spy, VICTIM};
use std::time::Duration;

const TO_SERVER: u8 = 1;
/// XOR the bytes over the last real packet in that direction, instead of sending them as they are.
const MUTATE: u8 = 2;
const FROM_ELSEWHERE: u8 = 4;
/// The top three bits choose a pause after the step.
const PAUSES_MS: [u64; 8] = [0, 0, 0, 1, 10, 30, 300, 20_000];
const MAX_STEPS: usize = 32;

pub fn run(input: &[u8]) {
    let mut sim = Sim::with(Config { one_time_ids: input.len() % 2 == 1, ..Config::default() });
    sim.allow_repeated_tokens();
    sim.flows.expect_lies = true;
    for (request, with_user) in [(28, false), (3000, true)] {
        sim.start(Plan { with_user, linger: Duration::from_secs(1), ..Plan::sized(request, 0) });
    }
    sim.run_for(Duration::from_millis(35));
    let (mut spy, mut steps) = (Spy::new(&sim), Reader(input));
    for _ in 0..MAX_STEPS {
        let Ok([flags, len]) = steps.array() else { break };
        let mut frames = steps.bytes(steps.0.len().min(len.into())).unwrap_or_default().to_vec();
        let to_server = flags & TO_SERVER != 0;
        let real = sim.network.capture.iter().rfind(|packet| packet.is_to_server() == to_server);
        if let Some(mut real) =
            real.filter(|_| flags & MUTATE != 0).and_then(|packet| spy.open(packet))
        {
            real.iter_mut().zip(&frames).for_each(|(byte, mask)| *byte ^= mask);
            frames = real;
        }
        let packet = spy.seal(to_server, &frames);
        let from =
            if flags & FROM_ELSEWHERE != 0 && packet.to == SERVER { VICTIM } else { packet.from };
        sim.deliver(Packet { from, ..packet });
        sim.run_for(Duration::from_millis(PAUSES_MS[usize::from(flags >> 5)]));
    }
    sim.client.endpoint.close_all();
    sim.server.endpoint.close_all();
    sim.run_for(Duration::from_secs(20));
    for host in [&sim.client, &sim.server] {
        assert_eq!((host.claimed_ids(), host.endpoint.memory()), (0, (0, 0)), "something leaked");
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let step = |flags: u8, bytes: &[u8]| [&[flags, bytes.len() as u8], bytes].concat();
    let frame = |kind: u8, body: &[u8]| [&[kind, 0, body.len() as u8], body].concat();
    let create = Create { service: "echo".parse().expect("it is a name"), user: None }.encode();
    let frames = [
        frame(3, &[&[3, 0], &create[..], &[0, 0, 7, 0, 0, 0, 2, 1, 2]].concat()),
        frame(4, &[1, 60, 1, 2, 3]),
        frame(20, &[1, 0, 7]),
        frame(3, &[0, 0, 1, 0, 4, 0, 0, 0, 1, 9]),
        frame(2, &[0, 1, 0]),
        [frame(5, &[2, 5]), frame(6, &[1, 0x7f, 0xff]), frame(1, &[])].concat(),
        [frame(7, &[0x7f, 0xff]), frame(8, &[0; 25]), frame(11, &[0])].concat(),
        [frame(9, &[0; 16]), frame(10, &[1; 33])].concat(),
        frame(12, &[1]),
        [frame(14, &[&[0x41, 0][..], &[0xc0; 32]].concat()), frame(15, &[0x7f, 0xff, 1])].concat(),
        [frame(13, &[1, 0, 0, 7, 4, 2, 3, 4]), frame(13, &[1, 0, 0, 7, 4, 0, 1, 2])].concat(),
    ];
    let both_ways = |bytes: &Vec<u8>| {
        [0xa0, 0xa0 | TO_SERVER]
            .map(|flags| [step(flags, bytes), step(flags | MUTATE, &[0; 20])].concat())
    };
    frames.iter().flat_map(both_ways).collect()
}
