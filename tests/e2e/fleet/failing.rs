//! Take-overs that go wrong.

use super::load::{Load, call_once};
use super::*;
use crate::gate::attached_program;
use crate::stock::AS_NOBODY;
use minimalt_lab::{Process, Signal};
use minimalt_proto::wire::header::{Header, Kind};
use std::collections::HashSet;
use std::os::unix::net::UnixStream;
use std::process::Command;

/// The daemons of a take-over talk only by these, on their first threads.
const CALLS: [&str; 2] = ["sendmsg", "recvmsg"];

/// Has strace give a process's first thread a signal at one of its calls from now on.
fn trip(lab: &Lab, pid: u32, (call, number): (&str, u32), signal: &str) -> Process {
    let mut strace = lab.server.command("strace");
    strace.args(["-o", "/dev/null", "-p", &pid.to_string(), "-e", call, "-e"]);
    strace.arg(format!("inject={call}:signal={signal}:when={number}"));
    let mut strace = Process::spawn(&mut strace, &lab.path(&format!("strace-{pid}.log"))).unwrap();
    wait_for("strace", || strace.has_exited() || strace.log().contains("attached")).unwrap();
    assert!(!strace.has_exited(), "{}", strace.log());
    strace
}

/// It waits for SIGCONT, so that strace can be there from its start.
fn stopped_successor(pair: &Pair) -> Process {
    let successor = pair.server.successor();
    let mut shell = Command::new("sh");
    shell
        .args(["-c", "kill -STOP $$; exec \"$@\"", "sh"])
        .arg(successor.get_program())
        .args(successor.get_args());
    shell.envs(successor.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let process = Process::spawn(&mut shell, &pair.lab.path("server.log")).unwrap();
    wait_for("the shell to stop", || is_stopped(&process)).unwrap();
    process
}

fn is_stopped(process: &Process) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", process.id())).unwrap_or_default();
    stat.contains(") T ") || stat.contains(") t ")
}

/// Tries one take-over, and leaves a daemon running. False if the step never came.
fn kill_at(pair: &mut Pair, kills_old: bool, step: (&str, u32)) -> bool {
    let mut new = stopped_successor(pair);
    let victim = if kills_old { pair.server.process.id() } else { new.id() };
    let strace = trip(&pair.lab, victim, step, "KILL");
    new.signal(Signal::SIGCONT);
    let old = &mut pair.server.process;
    wait_for("one of them to exit", || new.has_exited() || old.has_exited()).unwrap();
    let mut pid = None;
    wait_for("the survivor", || {
        pid = pair.server.try_status().ok().and_then(|status| status["pid"].as_u64());
        pid.is_some() || (new.has_exited() && pair.server.process.has_exited())
    })
    .unwrap();
    drop(strace);
    let has_new_run = pid == Some(new.id().into());
    let was_killed = !if has_new_run || kills_old { &mut pair.server.process } else { &mut new }
        .wait()
        .unwrap()
        .success();
    match pid {
        Some(_) if has_new_run => pair.server.process = new,
        Some(_) => {}
        None => pair.server.restart().unwrap(),
    }
    was_killed
}

fn killing_at_each_step_repeats_no_nonce_and_no_delivery(kills_old: bool) {
    let mut pair = Pair::start(Lab::routed(1).unwrap(), Datapath::Udp, "", "");
    let (socket, host) = (pair.client.socket.clone(), pair.server.host());
    pair.lab.hop().start_capture();
    let call = |number| {
        let _ = call_once(&socket, &host, number);
        std::thread::sleep(std::time::Duration::from_millis(1));
    };
    let (survived, _) = Load::during(&[], call, |_| {
        let mut survived = Vec::new();
        for call in CALLS {
            for number in 1.. {
                let witness = loop {
                    // The first may be the one to find that the server has restarted.
                    let mut stream = pair.connect("echo", b"");
                    if read_line(&mut stream).starts_with("OK") {
                        break stream;
                    }
                };
                let was_killed = kill_at(&mut pair, kills_old, (call, number));
                survived.push(still_echoes(&witness));
                if !was_killed {
                    break;
                }
            }
        }
        survived
    });
    let lost = survived.iter().filter(|survived| !**survived).count();
    assert!(survived.len() >= 15, "there were only {} steps", survived.len());
    // A successor's death costs connections only once it has said that it has them.
    assert!(if kills_old { lost + 4 < survived.len() } else { lost <= 4 }, "{survived:?}");

    let packets = pair.lab.hop().captured();
    let from_server = packets.iter().filter(|packet| !packet.to_server);
    let sealed = from_server
        .filter_map(|packet| Header::parse(&packet.payload))
        .filter(|it| it.kind == Kind::ToClient);
    let mut used = HashSet::new();
    sealed.for_each(|Header { id, nonce, .. }| {
        assert!(used.insert((id, nonce)), "a nonce was used twice")
    });
    let requests = pair.echo.first_bytes();
    assert!(used.len() > 100 && requests.len() > 100);
    let mut seen = HashSet::new();
    for request in requests.iter().filter(|request| request.starts_with(b"request")) {
        assert!(seen.insert(request), "{} came twice", String::from_utf8_lossy(request));
    }
}

fn still_echoes(mut stream: &UnixStream) -> bool {
    stream.write_all(b"again").and_then(|()| stream.read_exact(&mut [0; 5])).is_ok()
}

#[test]
fn killing_the_old_daemon_at_each_step_repeats_nothing() {
    killing_at_each_step_repeats_no_nonce_and_no_delivery(true);
}

#[test]
fn killing_the_successor_at_each_step_repeats_nothing() {
    killing_at_each_step_repeats_no_nonce_and_no_delivery(false);
}

#[test]
fn old_daemon_carries_on_past_a_successor_that_is_refused_or_hangs() {
    let mut pair =
        Pair::start(direct(), Datapath::Xdp, "", "admin_uids = [0, 65534]\nsocket_group = 65534");
    let (stream, program) = (pair.open(""), attached_program(&pair.lab.server));
    let good = std::fs::read_to_string(pair.lab.path("server.toml")).unwrap();
    keygen(&pair.lab, "other.key");
    for (config, complaint) in [
        (format!("nonsense = 1\n{good}"), "unknown field"),
        (good.replace("server.key", "other.key"), "cannot change these: key"),
        (good.replace("lab0", "lab9"), "there is no interface"),
        (format!("listen = ':7401'\n{good}"), "cannot change these: listen"),
        (format!("metrics = '127.0.0.1:1'\nlisten_tcp = '127.0.0.1:1'\n{good}"), "cannot listen"),
    ] {
        pair.server.edit_config(|_| config).unwrap();
        expect_error(&mut pair.server.successor(), &[complaint]);
    }
    pair.server.edit_config(|_| good).unwrap();
    let mut elsewhere = pair.lab.client.command(BINARY);
    elsewhere.args(["daemon", "--take-over", "--config"]).arg(pair.lab.path("server.toml"));
    expect_error(&mut elsewhere, &["another network namespace"]);
    expect_error(&mut pair.server.cli(&["daemon", "--take-over"]), &["server.toml", "--config"]);
    let mut admin = pair.lab.server.command("setpriv");
    admin.args(AS_NOBODY).arg(installed_binary(&pair.lab)).args([
        "daemon",
        "--take-over",
        "--socket",
    ]);
    expect_error(
        admin.arg(&pair.server.socket).env("XDG_CONFIG_HOME", "/nonexistent"),
        &["only root"],
    );

    // Its eighth read is within the snapshot, so traffic has stopped.
    let mut hung = stopped_successor(&pair);
    let strace = trip(&pair.lab, hung.id(), ("recvmsg", 8), "STOP");
    hung.signal(Signal::SIGCONT);
    expect_log(&pair.server, &["carries on", "stopped answering"]);
    check_still_echoes(&stream);
    assert_eq!(hung.wait().unwrap().code(), None, "it must not keep its copies of the sockets");
    drop(strace);
    let by_xdp = pair.server.count("counters/received_xdp");
    wait_for("XDP", || {
        still_echoes(&stream) && pair.server.count("counters/received_xdp") > by_xdp
    })
    .unwrap();
    assert_eq!(attached_program(&pair.lab.server), program);
    pair.server.take_over().unwrap();
    check_still_echoes(&stream);
}

/// The checkout may be closed to other accounts.
fn installed_binary(lab: &Lab) -> std::path::PathBuf {
    lab.server.run(&format!("install {BINARY} {}", lab.path("minimalt").display())).unwrap();
    lab.path("minimalt")
}

#[test]
fn command_that_was_refused_stays_refused_in_the_successor() {
    let mut pair = Pair::start(direct(), Datapath::Udp, "", "");
    let mut offer = pair.server.api("LISTEN mine allow=anyone\n").unwrap();
    expect_ok(&mut offer);
    let socket = pair.server.socket.clone();
    let offer_too = |_| {
        let mut rival = UnixStream::connect(&socket).unwrap();
        rival.write_all(b"LISTEN mine allow=anyone\n").unwrap();
        let answer = read_line(&mut rival);
        assert!(answer.starts_with("ERR"), "{answer}");
    };
    Load::during(&[], offer_too, |_| (0..20).for_each(|_| pair.server.take_over().unwrap()));
    assert!(
        read_line(&mut pair.server.api("LISTEN mine allow=anyone\n").unwrap()).starts_with("ERR")
    );
}
