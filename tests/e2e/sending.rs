//! Which way packets leave a daemon on XDP, and in what order applications are served.

use crate::support::*;
use minimalt_lab::{Daemon, Datapath, Echo, INTERFACE, wait_for};
use std::io::Write;
use std::net::Shutdown;

on_both_datapaths!(crowd_is_answered_and_ended_beside_a_stream_that_never_pauses);

#[test]
fn copy_mode_sends_by_udp_unless_af_xdp_is_demanded() {
    for (setting, send) in [("auto", "udp"), ("mixed", "udp"), ("xdp", "xdp")] {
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
            server.count(&format!("counters/sent_{send}")) > 100
        })
        .unwrap();
        assert_eq!(server.count("counters/sent_xdp") == 0, send == "udp");
    }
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
