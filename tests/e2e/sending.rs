//! Which way packets leave a daemon, what they cost it, and that no application is starved.

use crate::support::*;
use minimalt_lab::{Daemon, Datapath, Echo, INTERFACE, Lab, Offloads, wait_for};
use nix::sys::signal::Signal;
use std::io::Write;
use std::net::Shutdown;

on_both_datapaths!(
    packets_cause_no_allocations,
    many_calls_finish_beside_a_stream_that_never_pauses
);

#[test]
fn small_packets_leave_the_way_that_the_setting_says() {
    for (setting, send) in [("auto", "mixed"), ("udp", "udp"), ("xdp", "xdp")] {
        let way = if send == "udp" { "udp" } else { "xdp" };
        let config =
            format!("datapath = 'xdp'\ninterface = '{INTERFACE}'\nxdp.send = '{setting}'\n");
        let lab = direct();
        let echo = Echo::start(lab.path("echo.sock")).unwrap();
        let server = Daemon::server(&lab, BINARY, &(config + &echo.config())).unwrap();
        let client = Daemon::client(&lab, BINARY, "").unwrap();
        let mut stream = client.api(format!("CONNECT {} echo\n", server.host())).unwrap();
        expect_ok(&mut stream);
        assert_eq!(server.status()["xdp"]["send"], send);
        wait_for("packets to leave that way", || {
            (0..200).for_each(|_| check_still_echoes(&stream));
            server.count(&format!("counters/sent_{way}")) > 100
        })
        .unwrap();
        assert_eq!(server.count("counters/sent_xdp") == 0, send == "udp");
        let before = server.count("counters/sent_udp");
        transfer(&stream, 10 << 20, || {});
        assert!(send == "xdp" || server.count("counters/sent_udp") - before > 1000);
    }
}

#[test]
fn all_goes_by_udp_where_a_link_is_shaped_or_has_several_queues() {
    let shaped = direct();
    let shape = format!("tc qdisc add dev {INTERFACE} root tbf rate 1gbit burst 1m limit 10m");
    shaped.client.run(&shape).unwrap();
    for lab in [shaped, Lab::direct(Offloads::Wire, 2).unwrap()] {
        let pair = Pair::start(lab, Datapath::Xdp, "", "");
        let stream = pair.open("");
        (0..3000).for_each(|_| check_still_echoes(&stream));
        assert_eq!(pair.client.count("counters/sent_xdp"), 0);
    }
}

/// Calls of the allocator in the whole lives of two daemons that echo this many bytes, and their packets.
fn allocations_and_packets(datapath: Datapath, bytes: usize) -> (u64, u64) {
    let lab = direct();
    // glibc's libmemusage counts the calls, and prints a table when the process exits.
    let binary = lab.path("counted");
    let script = format!("#!/bin/sh\nLD_PRELOAD=libmemusage.so exec {BINARY} \"$@\"\n");
    // A child writes it, so that no other test's fork inherits a writer and makes it "text file busy".
    let install = format!("printf %s '{script}' > {0}; chmod +x {0}", binary.display());
    lab.client.run(&install).unwrap();
    let echo = Echo::start(lab.path("echo.sock")).unwrap();
    let server = Daemon::server(&lab, &binary, &(datapath.config() + &echo.config())).unwrap();
    let client = Daemon::client(&lab, &binary, &datapath.config()).unwrap();
    let mut stream = client.api(format!("CONNECT {} echo\n", server.host())).unwrap();
    expect_ok(&mut stream);
    transfer(&stream, bytes, || {});
    drop(stream);

    let (mut allocations, mut packets) = (0, 0);
    for mut daemon in [client, server] {
        packets +=
            daemon.count("counters/packets_sent") + daemon.count("counters/packets_received");
        daemon.process.signal(Signal::SIGTERM);
        daemon.process.wait().unwrap();
        let log = daemon.process.log();
        let calls = |(_, row): (_, &str)| row.split_whitespace().nth(1)?.parse::<u64>().ok();
        let rows = log.lines().filter_map(|line| line.split_once("alloc|"));
        allocations += rows.map(|row| calls(row).expect("a count")).sum::<u64>();
    }
    assert!(allocations > 0, "libmemusage printed no table");
    (allocations, packets)
}

fn packets_cause_no_allocations(datapath: Datapath) {
    let [(at_rest, _), (busy, packets)] =
        [1, 400 << 20].map(|bytes| allocations_and_packets(datapath, bytes));
    // What there is comes from buffers growing to their working size, and from the control plane.
    let allocations = busy.saturating_sub(at_rest);
    assert!(allocations < packets / 50, "{allocations} allocations for {packets} packets");
}

fn many_calls_finish_beside_a_stream_that_never_pauses(datapath: Datapath) {
    let pair = Pair::direct(datapath);
    let stream = pair.open("");
    std::thread::scope(|scope| {
        scope.spawn(|| std::io::copy(&mut &stream, &mut std::io::sink()));
        let calls = scope.spawn(|| {
            let callers: Vec<_> =
                (0..200u8).map(|number| pair.connect("echo", &[number])).collect();
            for (number, mut caller) in (0..).zip(callers) {
                expect_ok(&mut caller);
                caller.shutdown(Shutdown::Write).unwrap();
                assert_eq!(read_rest(caller), [number]);
            }
        });
        while !calls.is_finished() {
            (&stream).write_all(&[0; 65_536]).unwrap();
        }
        stream.shutdown(Shutdown::Write).unwrap();
    });
    wait_for("every connection to end", || pair.server.count("connections") == 0).unwrap();
}
