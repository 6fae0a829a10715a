use super::load::{Load, call_once};
use super::*;
use crate::gate::attached_program;
use minimalt_lab::{INTERFACE, Process, Signal};

/// The kernel announces each change of a link's program, so no gap can pass unseen.
fn watch_link(lab: &Lab) -> Process {
    let mut monitor = lab.server.command("ip");
    let monitor =
        Process::spawn(monitor.args(["-o", "monitor", "link"]), &lab.path("monitor.log")).unwrap();
    let announce =
        || lab.server.run(&format!("ip link set {INTERFACE} alias {}", fastrand::u32(..))).unwrap();
    wait_for("the monitor", || (announce(), monitor.log().contains(INTERFACE)).1).unwrap();
    monitor
}

fn under_load(pair: &mut Pair, mut take_overs: impl FnMut(&mut Pair, &Load)) {
    let open = ["", "", "tunnel=own"].map(|options| pair.open(options));
    let (socket, host) = (pair.client.socket.clone(), pair.server.host());
    let call = |number| call_once(&socket, &host, number).unwrap();
    let ((), calls) = Load::during(&open, call, |load| take_overs(pair, load));
    assert_eq!(pair.echo.callers(), calls + open.len() as u64, "a call was delivered twice");
}

#[test]
fn hundred_take_overs_under_load_lose_nothing_and_never_detach_the_gate() {
    let lab = Lab::direct(Offloads::Wire, 2).unwrap();
    let mut pair = Pair::start(lab, Datapath::Xdp, "", "workers = 2");
    let (monitor, mut programs) = (watch_link(&pair.lab), std::collections::HashSet::new());
    under_load(&mut pair, |pair, load| {
        for _ in 0..100 {
            load.wait_for_progress();
            pair.server.take_over().unwrap();
            programs.insert(attached_program(&pair.lab.server).unwrap());
        }
        load.wait_for_progress();
    });
    assert_eq!(programs.len(), 100, "a successor kept the old gate");
    let announced = monitor.log();
    let mut ours = announced.lines().filter(|line| line.contains(INTERFACE));
    assert_eq!(ours.find(|line| !line.contains(" xdp")), None);
    assert_eq!(
        (pair.server.count("xdp/queues"), pair.server.count("gate_in_daemon/dropped_unknown")),
        (2, 0)
    );
    pair.check_echo();
    assert!(pair.server.count("counters/received_xdp") > 0 && pair.server.count("rekeys") > 0);
    pair.server.process.signal(Signal::SIGTERM);
    assert!(pair.server.process.wait().unwrap().success());
    assert!(attached_program(&pair.lab.server).is_none() && !pair.server.socket.exists());
}

fn both_ends_with_one_time_ids_and_puzzles(datapath: Datapath) {
    let tokens = "one_time_ids = true\n";
    let mut pair =
        Pair::start(direct(), datapath, tokens, &format!("{tokens}puzzle.mode = 'always'"));
    under_load(&mut pair, |pair, load| {
        for _ in 0..4 {
            for daemon in [&mut pair.client, &mut pair.server] {
                load.wait_for_progress();
                daemon.take_over().unwrap();
            }
        }
        load.wait_for_progress();
    });
    assert!(pair.server.count("counters/tokens_used") > 0);
    assert_eq!(pair.server.count("counters/token_recoveries"), 0);
}

on_both_datapaths!(both_ends_with_one_time_ids_and_puzzles);

#[test]
fn sockets_in_every_state_carry_on() {
    let config = "metrics = '127.0.0.1:9740'\n";
    let mut pair = Pair::start(direct(), Datapath::Udp, "", config);
    let host = pair.server.host();
    let mut offer = pair.server.api("LISTEN app allow=anyone\n").unwrap();
    expect_ok(&mut offer);
    let mut other = pair.server.api("LISTEN queued allow=anyone\n").unwrap();
    expect_ok(&mut other);
    let mut waiting_accept = pair.server.api("ACCEPT app\n").unwrap();
    let mut in_backlog = pair.connect("queued", b"early");
    let mut half_a_line = pair.client.api("CONNECT ").unwrap();
    let message = frame(0, 7, &random_bytes(2000));
    let mut half_a_frame = pair.connect("echo mode=framed", &message[..1000]);
    expect_ok(&mut half_a_frame);
    let mut capture = pair.server.api("CAPTURE\n").unwrap();
    expect_ok(&mut capture);
    let forward = pair
        .client
        .background(&["forward", "tcp:127.0.0.1:8080", &host, "echo"], "forwarding")
        .unwrap();
    let forwarded = call_port(&pair.lab.client, 8080).unwrap();
    check_echoes(&forwarded);
    output(&mut pair.server.cli(&["block", "10.9.0.0/16"])).unwrap();
    output(&mut pair.server.cli(&["puzzle", "always", "--bits", "3"])).unwrap();
    wait_for("the backlog", || pair.server.count("by_service/queued/admitted") == 1).unwrap();

    for _ in 0..2 {
        pair.server.take_over().and_then(|()| pair.client.take_over()).unwrap();
    }

    half_a_line.write_all(format!("{host} app\nhello").as_bytes()).unwrap();
    for stream in [&mut half_a_line, &mut waiting_accept] {
        expect_ok(stream);
    }
    let mut accepted = pair.server.api("ACCEPT queued\n").unwrap();
    for stream in [&mut accepted, &mut in_backlog] {
        expect_ok(stream);
    }
    for (mut stream, expected) in [(&waiting_accept, b"hello"), (&accepted, b"early")] {
        let mut got = [0; 5];
        stream.read_exact(&mut got).unwrap();
        assert_eq!(&got, expected);
    }
    half_a_frame.write_all(&message[1000..]).unwrap();
    let mut echoed = Vec::new();
    while echoed.len() < 2000 {
        echoed.extend(read_frame(&mut half_a_frame).2);
    }
    assert_eq!(echoed, message[7..]);
    check_echoes(&forwarded);
    check_echoes(call_port(&pair.lab.client, 8080).unwrap());
    assert!(
        pair.lab
            .server
            .run("curl -sf 127.0.0.1:9740/metrics")
            .unwrap()
            .contains("minimalt_tunnels 1")
    );
    let status = pair.server.status();
    assert_eq!(
        (&status["blocked"][0]["prefix"], &status["puzzle"]["mode"]),
        (&"10.9.0.0/16".into(), &"always".into())
    );
    assert_eq!(
        (status["handshakes"].as_u64(), status["pid"].as_u64()),
        (Some(2), Some(pair.server.process.id().into()))
    );
    capture.read_exact(&mut [0; 2000]).unwrap();

    // Their owners' ends still count.
    drop((offer, forward));
    wait_for("the offer to go", || !pair.server.status()["services"].to_string().contains("app"))
        .unwrap();
    assert!((&forwarded).read(&mut [0]).is_err());
}

#[test]
fn new_configuration_applies_and_what_it_forbids_is_reset() {
    let mut pair = Pair::start(
        direct(),
        Datapath::Udp,
        "",
        "service.gone = { to = 'unix:echo.sock', allow = 'anyone' }",
    );
    let (kept, mut ended) = (pair.open(""), pair.connect("gone mode=framed", b""));
    expect_ok(&mut ended);
    let xdp = Datapath::Xdp.config();
    pair.server
        .edit_config(|text| {
            text.replace("service.gone", "service.new").replace("datapath = 'udp'\n", &xdp)
        })
        .unwrap();
    pair.server.take_over().unwrap();
    assert_eq!(read_frame(&mut ended).0, 2);
    check_still_echoes(&kept);
    assert!(pair.server.count("gate/steered") > pair.server.count("gate_in_daemon/steered"));
    pair.server.edit_config(|text| text.replace(&xdp, "")).unwrap();
    pair.server.take_over().unwrap();
    check_still_echoes(&kept);
    wait_for("the gate to go", || attached_program(&pair.lab.server).is_none()).unwrap();
}

#[test]
fn with_no_daemon_it_just_starts_and_a_replaced_binary_is_taken_over_by_a_reload() {
    let lab = direct();
    let install = || {
        lab.server.run(&format!(
            "install {BINARY} {0}.new; mv {0}.new {0}",
            lab.path("minimalt").display()
        ))
    };
    install().unwrap();
    let mut daemon = Daemon::server(&lab, lab.path("minimalt"), "").unwrap();
    daemon.process.kill();
    daemon.process = Process::spawn(&mut daemon.successor(), &lab.path("second.log")).unwrap();
    expect_log(&daemon, &["ready"]);
    let mut reload = daemon.cli(&["reload", "--take-over", "--config"]);
    reload.arg(lab.path("server.toml"));
    assert!(output(&mut reload).unwrap().starts_with("reloaded"));
    install().unwrap();
    assert_eq!(daemon.status()["binary_replaced"], true);
    expect_error(
        &mut daemon.cli(&["reload", "--take-over", "--config", "/other.toml"]),
        &["the daemon reads"],
    );
    // This reads to the end of the command's output, which the successor must not keep open.
    let reloaded = output(&mut reload).unwrap();
    let (pid, is_stale) = (daemon.count("pid"), daemon.status()["binary_replaced"] == true);
    assert!(pid != u64::from(daemon.process.id()));
    expect_log(&daemon, &["took over"]);
    lab.server.run(&format!("kill {pid}")).unwrap();
    assert!(!is_stale && daemon.process.wait().unwrap().success());
    assert!(reloaded.contains("has taken over"));
}
