//! One-time IDs, as an observer between two daemons sees them.

use crate::classifier::{self, nearest_neighbour};
use crate::support::*;
use minimalt_lab::{Captured, Daemon, Datapath, Faults, Lab, Offloads, output, wait_for};
use minimalt_proto::wire::header::{FirstFields, Header, Kind, LONG_TERM_SLOT};
use minimalt_proto::wire::token::Token;
use std::collections::{HashMap, HashSet};
use std::io::{Read, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::time::Instant;

on_both_datapaths!(
    packets_of_twenty_tunnels_cannot_be_sorted_into_flows,
    forged_and_replayed_tokens_die_in_the_gate,
    padded_packets_have_one_size,
    tokens_reach_the_worker_that_owns_their_tunnel,
);

const ON: &str = "one_time_ids = true\n";
const TUNNELS: usize = 20;
const GENERATIONS: usize = 3;
const EXCHANGES: usize = 10;
const MESSAGE: usize = 600;

/// The fields of a short header, and their halves.
const FIELDS: [Range<usize>; 6] = [0..8, 8..16, 16..24, 24..32, 0..4, 12..16];

fn number(packet: &Captured, field: &Range<usize>) -> u64 {
    classifier::number(&packet.payload[field.clone()])
}

fn exchange(mut stream: &UnixStream, len: usize) {
    let (sent, mut received) = (random_bytes(len), vec![0; len]);
    stream.write_all(&sent).unwrap();
    stream.read_exact(&mut received).unwrap();
    assert!(received == sent);
}

/// Probes and their answers have IDs of their own, and carry nothing of a tunnel's traffic. A stall
/// of a busy machine can cause one.
fn is_probe(packet: &Captured) -> bool {
    Header::parse(&packet.payload).is_some_and(|header| match header.kind {
        Kind::First => FirstFields::read(&packet.payload).slot == LONG_TERM_SLOT,
        kind => kind == Kind::Answer,
    })
}

/// Waits until no tunnel has anything to send again.
fn settle(pair: &Pair) {
    let is_quiet = |daemon: &Daemon| daemon.count("buffered_bytes") == 0;
    wait_for("quiet", || is_quiet(&pair.client) && is_quiet(&pair.server)).unwrap();
}

/// Runs the tunnels through loss and two rekeys each. Returns all their packets after set-up, and
/// those that carry a message with their true tunnels. They take turns so that the test knows
/// those; the classifiers see neither time nor order.
fn observe(datapath: Datapath, config: &str) -> (Vec<Captured>, Vec<(usize, Captured)>) {
    let pair =
        Pair::start(Lab::routed(1).unwrap(), datapath, &format!("{NO_OWN_REKEYS}{config}"), config);
    let streams: Vec<_> = (0..TUNNELS).map(|_| pair.open("tunnel=own")).collect();
    (0..3).for_each(|_| streams.iter().for_each(|stream| exchange(stream, 10)));
    settle(&pair);
    pair.lab.hop().set(Faults { loss: 0.03, ..Faults::default() });
    pair.lab.hop().start_capture();
    let mut turns = Vec::new();
    for generation in 0..GENERATIONS {
        if generation > 0 {
            output(&mut pair.client.cli(&["rekey"])).unwrap();
            let due = (generation * TUNNELS) as u64;
            wait_for("the rekeys", || pair.server.count("rekeys") >= due).unwrap();
        }
        for (tunnel, stream) in streams.iter().enumerate() {
            // The hop keeps order, so after this it holds nothing of the last turn.
            exchange(stream, 10);
            turns.push((Instant::now(), tunnel));
            (0..EXCHANGES).for_each(|_| exchange(stream, MESSAGE));
            settle(&pair);
        }
    }
    let (probes, all): (Vec<_>, Vec<_>) = pair.lab.hop().captured().into_iter().partition(is_probe);
    println!("{} packets of tunnels, {} of probes", all.len(), probes.len());
    assert!(probes.len() < all.len() / 20);
    let label = |packet: &Captured| {
        let turn = turns.iter().rfind(|(began, _)| *began <= packet.time)?;
        (MESSAGE..MESSAGE + 300).contains(&packet.payload.len()).then(|| (turn.1, packet.clone()))
    };
    let labelled = all.iter().filter_map(label).collect();
    (all, labelled)
}

/// Among the packets that go the same way.
fn best_classifier(packets: &[(usize, Captured)]) -> f64 {
    let score = |to_server| {
        let one_way = packets.iter().filter(|(_, packet)| packet.to_server == to_server);
        let fields = |packet| Vec::from_iter(FIELDS.iter().map(|field| number(packet, field)));
        nearest_neighbour(&Vec::from_iter(one_way.map(|(tunnel, it)| (*tunnel, fields(it)))))
    };
    (score(true) + score(false)) / 2.0
}

fn packets_of_twenty_tunnels_cannot_be_sorted_into_flows(datapath: Datapath) {
    let ordinary = best_classifier(&observe(datapath, "").1);
    let (all, labelled) = observe(datapath, ON);
    let by_token = best_classifier(&labelled);
    println!("sorted rightly: {ordinary:.3} with IDs, {by_token:.3} with tokens");
    assert!(labelled.len() >= 2 * TUNNELS * GENERATIONS * EXCHANGES);
    assert_eq!(ordinary, 1.0);
    // Chance is 0.05, with a standard deviation under 0.009.
    assert!(by_token < 0.1);

    assert!(all.iter().all(|packet| Token::of(&packet.payload).is_some()), "an ID shows");
    for field in &FIELDS[..4] {
        let mut values: Vec<_> = all.iter().map(|packet| number(packet, field)).collect();
        values.sort_unstable();
        assert!(values.windows(2).all(|pair| pair[1] - pair[0] > 1 << 16), "{field:?} counts");
    }
    for bit in 2..256 {
        let set = all.iter().filter(|packet| packet.payload[bit / 8] & 0x80 >> (bit % 8) != 0);
        let share = set.count() as f64 / all.len() as f64;
        assert!((0.4..0.6).contains(&share), "bit {bit} is set in {share} of the packets");
    }
    assert_eq!(all.iter().map(|packet| (packet.from, packet.to)).collect::<HashSet<_>>().len(), 2);
}

fn forged_and_replayed_tokens_die_in_the_gate(datapath: Datapath) {
    let pair = Pair::start(Lab::routed(1).unwrap(), datapath, ON, ON);
    let (stream, outsider) = (pair.open(""), pair.outsider());
    pair.lab.hop().start_capture();
    exchange(&stream, 700);
    let mut capture = pair.lab.hop().captured().into_iter();
    let real =
        capture.find(|packet| packet.to_server && packet.payload.len() > 700).unwrap().payload;
    let mut forged = real.clone();
    forged[15] ^= 1;
    for (packet, counter) in
        [(real, "gate/dropped_token_spent"), (forged, "gate/dropped_token_forged")]
    {
        (0..10).for_each(|_| _ = outsider.send(&packet).unwrap());
        wait_for(counter, || pair.server.count(counter) == 10).unwrap();
    }
    check_still_echoes(&stream);
    for counter in ["dropped_forged", "dropped_duplicate", "dropped_unknown"] {
        assert_eq!(pair.server.count(&format!("counters/{counter}")), 0, "{counter}");
    }
}

fn padded_packets_have_one_size(datapath: Datapath) {
    let config = format!("{ON}pad_packets = true\n");
    let pair = Pair::start(Lab::routed(1).unwrap(), datapath, &config, &config);
    let stream = pair.open("");
    check_still_echoes(&stream);
    pair.lab.hop().start_capture();
    [1, 300, 1190, 30_000].into_iter().for_each(|len| exchange(&stream, len));
    let mut sizes = HashMap::new();
    for packet in pair.lab.hop().captured() {
        *sizes.entry(packet.payload.len()).or_insert(0) += 1;
    }
    assert!(sizes.len() == 1 && sizes[&1200] > 50, "{sizes:?}");
}

fn tokens_reach_the_worker_that_owns_their_tunnel(datapath: Datapath) {
    let config = format!("{ON}workers = 3\n");
    let pair = Pair::start(Lab::direct(Offloads::Wire, 2).unwrap(), datapath, &config, &config);
    for _ in 0..12 {
        transfer(&pair.open("tunnel=own"), 1 << 20, || {});
    }
    for daemon in [&pair.client, &pair.server] {
        assert!(daemon.count("counters/tokens_used") > 8000);
        wait_for("the slots to be given up", || daemon.count("tunnel_ids") == 0).unwrap();
    }
}

#[test]
fn client_that_requires_one_time_ids_fails_clearly_without_them() {
    let required = "require_one_time_ids = true\n";
    let pair = Pair::start(direct(), Datapath::Udp, required, "");
    let mut connect = pair.client.cli(&["connect", &pair.server.host(), "echo"]);
    expect_error(&mut connect, &["does not offer one-time IDs", "one_time_ids = true"]);
    assert_eq!(pair.server.count("counters/tunnels_opened"), 0);

    let pair = Pair::start(direct(), Datapath::Udp, required, ON);
    pair.check_echo();
    assert!(pair.server.count("counters/tokens_used") > 0);
}
