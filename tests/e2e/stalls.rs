//! Nothing outside the daemon that stalls or runs short stops it.

use crate::support::*;
use minimalt_lab::{Daemon, Datapath, Echo, INTERFACE, Process, Signal, wait_for};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;

fn make_pipe(path: &std::path::Path) {
    nix::unistd::mkfifo(path, nix::sys::stat::Mode::S_IRWXU).unwrap();
}

#[test]
fn log_that_nobody_reads_stops_neither_traffic_nor_the_exit() {
    let lab = direct();
    let (pipe, echo) = (lab.path("pipe"), Echo::start(lab.path("echo.sock")).unwrap());
    make_pipe(&pipe);
    let mut full =
        File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(&pipe).unwrap();
    while full.write(&[0; 4096]).is_ok() {}
    let binary = wrapped_binary(&lab, &format!("2> {}", pipe.display()));
    let mut server = Daemon::server(&lab, binary, &echo.config()).unwrap();
    check_echo(&Daemon::client(&lab, BINARY, "").unwrap(), &server.host(), "");
    for _ in 0..4200 {
        assert!(read_rest(server.api("RELOAD\n").unwrap()).starts_with(b"OK"));
    }
    assert!(server.count("counters/log_lines_dropped") > 0);
    server.process.signal(Signal::SIGTERM);
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn pipe_named_as_a_list_holds_up_only_its_own_reload() {
    let lab = direct();
    let list = lab.path("list");
    fs::write(&list, "").unwrap();
    let pair = Pair::start(lab, Datapath::Udp, "", "revoked = 'list'");
    fs::remove_file(&list).unwrap();
    make_pipe(&list);
    expect_error(&mut pair.server.cli(&["reload"]), &["nothing was changed", "is a pipe"]);

    let mut writer = File::options().read(true).write(true).open(&list).unwrap();
    let (descriptors, mut waiting) =
        (pair.server.process.descriptors(), pair.server.api("RELOAD\n").unwrap());
    wait_for("the read", || pair.server.process.descriptors() >= descriptors + 2).unwrap();
    pair.check_echo();
    assert_eq!(pair.server.count("tunnel_count"), 1);
    writer.write_all(b"# nobody\n").unwrap();
    drop(writer);
    expect_ok(&mut waiting);
}

#[test]
fn client_that_moves_with_no_free_descriptor_carries_on() {
    let pair = Pair::direct(Datapath::Xdp);
    let (stream, client) = (pair.open(""), &pair.lab.client);
    let limit =
        |soft| client.run(&format!("prlimit --pid {} --nofile={soft}:", pair.client.process.id()));
    limit(3).unwrap();
    let renumber =
        format!("ip -4 addr flush dev {INTERFACE}; ip addr add 10.78.0.3/8 dev {INTERFACE}");
    client.run(&renumber).unwrap();
    check_still_echoes(&stream);
    limit(1000).unwrap();
    wait_for("the gate to guard the new address", || {
        let before = pair.client.count("counters/received_xdp");
        check_still_echoes(&stream);
        pair.client.count("counters/received_xdp") > before
    })
    .unwrap();
}

#[test]
fn low_limit_on_descriptors_is_an_error_and_no_panic() {
    let lab = direct();
    fs::write(
        lab.path("low.toml"),
        format!("socket = 'low.sock'\nworkers = 2\n{}", Datapath::Xdp.config()),
    )
    .unwrap();
    let mut outcomes = std::collections::BTreeSet::new();
    for limit in (16..=80).step_by(4) {
        let mut command = lab.server.command("prlimit");
        command
            .args([&format!("--nofile={limit}"), BINARY, "daemon", "--config"])
            .arg(lab.path("low.toml"));
        let mut daemon = Process::spawn(&mut command, &lab.path(&format!("{limit}.log"))).unwrap();
        wait_for("an outcome", || daemon.has_exited() || daemon.log().contains("ready,")).unwrap();
        daemon.signal(Signal::SIGTERM);
        outcomes.insert(daemon.wait().unwrap().code());
        assert!(!daemon.log().contains("panicked"), "with {limit}: {}", daemon.log());
    }
    assert_eq!(Vec::from_iter(outcomes), [Some(0), Some(1)]);
}
