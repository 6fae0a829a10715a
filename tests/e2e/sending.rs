//! Which way packets leave a daemon on XDP, and in what order applications are served.

use crate::support::*;
use minimalt_lab::{Datapath, INTERFACE, Lab, Offloads, wait_for};
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

on_both_datapaths!(crowd_is_answered_and_ended_beside_a_stream_that_never_pauses);

fn exchange_until_sent_by_xdp(pair: &Pair, stream: &UnixStream) {
    wait_for("both ends to send by AF_XDP", || {
        (0..200).for_each(|_| check_still_echoes(stream));
        [&pair.client, &pair.server].iter().all(|daemon| daemon.count("counters/sent_xdp") > 100)
    })
    .unwrap();
}

#[test]
fn busy_peers_small_packets_go_by_af_xdp_and_its_batches_by_udp() {
    let pair = Pair::routed(Datapath::Xdp);
    assert_eq!(pair.client.status()["xdp"]["send"], "mixed");
    let stream = pair.open("");
    check_still_echoes(&stream);
    assert_eq!(pair.client.count("counters/sent_xdp"), 0);

    exchange_until_sent_by_xdp(&pair, &stream);
    let before = pair.client.count("counters/sent_udp");
    transfer(&stream, 10 << 20, || {});
    assert!(pair.client.count("counters/sent_udp") - before > 1000);
}

#[test]
fn all_goes_by_udp_where_a_link_is_shaped_or_has_several_queues() {
    let shaped = direct();
    shaped
        .client
        .run(&format!("tc qdisc add dev {INTERFACE} root tbf rate 1gbit burst 1m limit 10m"))
        .unwrap();
    for lab in [shaped, Lab::direct(Offloads::Wire, 2).unwrap()] {
        let pair = Pair::start(lab, Datapath::Xdp, "", "");
        let stream = pair.open("");
        (0..3000).for_each(|_| check_still_echoes(&stream));
        assert_eq!(pair.client.count("counters/sent_xdp"), 0);
    }
}

#[test]
fn small_packet_does_not_overtake_a_batch_that_waits_in_a_qdisc() {
    let pair = Pair::direct(Datapath::Xdp);
    let mut stream = pair.open("");
    exchange_until_sent_by_xdp(&pair, &stream);
    transfer(&pair.open(""), 10 << 20, || {});
    let shape = format!("tc qdisc add dev {INTERFACE} root tbf rate 20mbit burst 4k limit 10m");
    pair.lab.client.run(&shape).unwrap();

    // Overtaken packets would count as lost, and halve the window.
    let window = || pair.client.count("tunnels/0/congestion_window");
    let (before, mut answer) = (window(), vec![0; 12_050]);
    for _ in 0..40 {
        stream.write_all(&[1; 12_000]).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(1));
        stream.write_all(&[2; 50]).unwrap();
        stream.read_exact(&mut answer).unwrap();
    }
    assert!(window() >= before, "the window fell from {before} to {}", window());
}

fn crowd_is_answered_and_ended_beside_a_stream_that_never_pauses(datapath: Datapath) {
    let pair = Pair::direct(datapath);
    let stream = pair.open("");
    std::thread::scope(|scope| {
        scope.spawn(|| std::io::copy(&mut &stream, &mut std::io::sink()));
        let crowd = scope.spawn(|| {
            let callers: Vec<_> =
                (0..200u8).map(|number| pair.connect("echo", &[number])).collect();
            for (number, mut caller) in (0..).zip(callers) {
                expect_ok(&mut caller);
                caller.shutdown(Shutdown::Write).unwrap();
                assert_eq!(read_rest(caller), [number]);
            }
        });
        while !crowd.is_finished() {
            (&stream).write_all(&[0; 65_536]).unwrap();
        }
        stream.shutdown(Shutdown::Write).unwrap();
    });
    wait_for("every connection to end", || pair.server.count("connections") == 0).unwrap();
}
