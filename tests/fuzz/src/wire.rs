//! Every parser of the wire format, and whole packets through the Rust gate into an endpoint.

use minimalt_io::{PuzzleMode, Secrets, Settings, Steering};
use minimalt_proto::wire::codec::{Reader, Writer};
use minimalt_proto::wire::frame::Frame;
use minimalt_proto::wire::header::{FirstFields, Header, Kind, KnockKey, TunnelId};
use minimalt_proto::wire::probe::{Answer, Question};
use minimalt_proto::wire::record::{FreshRecord, Record};
use minimalt_proto::wire::rpc::{CREATE, CREATE_AUTH, Create, RpcHeader};
use minimalt_proto::{Path, Time};
use minimalt_sim::{Collector, SERVER, Sim, VICTIM};
use std::cell::RefCell;

thread_local! {
    static SERVER_SIDE: RefCell<(Sim, Steering)> = RefCell::new(server());
}

fn server() -> (Sim, Steering) {
    let sim = Sim::pair();
    let secrets = Secrets {
        knock: KnockKey::of(&sim.target.identity).0,
        owner: [1; 16],
        puzzle: [[2; 16]; 2],
        tokens: Default::default(),
    };
    let settings = Settings {
        puzzle_mode: PuzzleMode::Always,
        one_time_ids: true,
        ..Settings::new(true, 3, 1000)
    };
    (sim, Steering::new(settings, secrets, None).expect("it needs only memory"))
}

pub fn run(input: &[u8]) {
    let (mut frames, mut buffer) = (Reader(input), vec![0; input.len() + 8]);
    while let Ok(Some(frame)) = Frame::next(&mut frames) {
        frame.write(&mut Writer::new(&mut buffer));
        assert_eq!(Frame::next(&mut Reader(&buffer)), Ok(Some(frame)), "it does not read back");
        if let Frame::Ack(ack) = frame {
            assert!(ack.ranges().all(|range| !range.is_empty() && range.end <= ack.largest + 1));
        }
    }
    let _ = (
        Question::parse(input),
        Answer::parse(input),
        Record::verify(input),
        FreshRecord::read(Reader(input)),
    );
    let _ = (
        [CREATE, CREATE_AUTH].map(|function| Create::parse(function, input)),
        input.first_chunk().copied().map(RpcHeader::parse),
    );

    SERVER_SIDE.with_borrow_mut(|(sim, steering)| {
        let mut packet = input.to_vec();
        // A fuzzer would never find the ID or the knock, so half of its first packets are given them.
        if let Some(header) = Header::parse(&packet)
            .filter(|header| header.kind == Kind::First && header.nonce % 2 == 0)
        {
            let fields = FirstFields::read(&packet);
            Header { id: TunnelId::of(&fields.key), ..header }.write(&mut packet);
            fields.write(&mut packet, &KnockKey::of(&sim.target.identity));
        }
        steering.gate().decide(0, Time::ZERO, VICTIM, &packet);
        sim.server.tick(Time::ZERO);
        sim.server.endpoint.receive(Path::udp(SERVER.ip(), VICTIM).into(), &mut packet);
        let mut sent = Collector::default();
        sim.server.endpoint.poll(&mut sent);
        assert!(
            sent.packets.is_empty() && sim.server.claimed_ids() == 0,
            "a forgery had an effect"
        );
    });
}

pub fn seeds() -> Vec<Vec<u8>> {
    let lines = include_str!("../../vectors.txt").lines().filter_map(|line| line.split_once(" = "));
    let vectors: Vec<_> =
        lines.filter_map(|(_, hex)| data_encoding::HEXLOWER.decode(hex.as_bytes()).ok()).collect();
    // Plaintexts start with a packet number.
    let frames = vectors.iter().flat_map(|vector| [vector[1..].to_vec(), vector[2..].to_vec()]);
    frames.chain(vectors.iter().cloned()).collect()
}
