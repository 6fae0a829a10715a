//! What a daemon holds on to.

use crate::gate::dump_map;
use crate::support::*;
use minimalt_lab::{Datapath, wait_for};
use std::io::Write;
use std::time::Duration;

#[test]
fn stalled_reader_blocks_no_other_connection_and_holds_bounded_memory() {
    let pair = Pair::direct(Datapath::Xdp);
    let (mut stalled, block) = (pair.open(""), random_bytes(65_536));
    stalled.set_write_timeout(Some(Duration::from_secs(1))).unwrap();
    let written = (0..10_000).take_while(|_| stalled.write_all(&block).is_ok()).count();
    // Two windows and two send buffers, at their largest.
    assert!(written * block.len() < 65 << 20, "{written} blocks were taken");
    let held = pair.client.count("buffered_bytes") + pair.server.count("buffered_bytes");

    pair.transfer(100 << 20);
    assert_eq!(pair.client.count("tunnel_count"), 1);
    let now_held = || pair.client.count("buffered_bytes") + pair.server.count("buffered_bytes");
    wait_for("the other's buffers to be freed", || now_held() <= held).unwrap();
    drop(stalled);
    wait_for("all buffers to be freed", || now_held() == 0).unwrap();
}

#[test]
fn hundred_thousand_connections_leak_no_descriptor_memory_or_map_entry() {
    let pair = Pair::start(direct(), Datapath::Xdp, "idle_timeout = '1s'", "");
    let (daemons, host) = ([&pair.client, &pair.server], pair.server.host());
    let descriptors = daemons.map(|daemon| daemon.process.descriptors());
    let churn = |count: usize| {
        let caller = || {
            for index in 0..count / 8 {
                match index % 100 {
                    0 => check_echo(&pair.client, &host, "tunnel=own"),
                    1 => assert!(
                        read_line(&mut pair.connect("missing", b"")).starts_with("ERR refused")
                    ),
                    2 => drop(pair.connect("echo mode=framed", &frame(0, 0, b"abandoned"))),
                    _ => check_echo(&pair.client, &host, ""),
                }
            }
        };
        std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(caller))));
        let left =
            ["connections", "tunnel_count", "tunnel_ids", "buffered_bytes", "reserved_bytes"];
        wait_for("all to be freed", || {
            daemons.iter().all(|daemon| left.iter().all(|name| daemon.count(name) == 0))
        })
        .unwrap();
        daemons.map(|daemon| daemon.process.memory())
    };
    let (warm, after) = (churn(10_000), churn(100_000));
    assert!(
        warm.iter().zip(after).all(|(warm, after)| after < warm + 1_000_000),
        "{warm:?} grew to {after:?}"
    );
    wait_for("descriptors to be closed", || {
        daemons.iter().zip(descriptors).all(|(d, before)| d.process.descriptors() <= before)
    })
    .unwrap();
    assert_eq!(dump_map(&pair.lab, "mlt_tunnels"), serde_json::json!([]));
}
