//! The Unix socket API and the commands on top of it.

use crate::support::*;
use minimalt_client::{Client, Code, Dial, Error};
use minimalt_lab::{Daemon, Datapath, output, wait_for};
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::process::Command;

on_both_datapaths!(
    bad_lines_get_clear_errors_and_harm_nothing,
    bad_frames_reset_only_their_own_connection,
    framed_messages_arrive_whole_with_their_functions,
    tcp_peers_see_half_closes_and_resets_as_they_were,
);

const TCP_SERVICE: &str = "[service.tcp]\nto = 'tcp:127.0.0.1:90'\nallow = ['anyone']";

fn listen(daemon: &Daemon, service: &str, allow: &str) -> UnixStream {
    let mut offer = daemon.api(format!("LISTEN {service} allow={allow}\n")).unwrap();
    expect_ok(&mut offer);
    offer
}

fn bad_lines_get_clear_errors_and_harm_nothing(datapath: Datapath) {
    let pair = Pair::start(direct(), datapath, "connect_timeout = '2s'", TCP_SERVICE);
    let (bystander, host, key) = (pair.open(""), pair.server.host(), &pair.server.key);
    let stranger = keygen(&pair.lab, "stranger.key");
    for (line, expected) in [
        (String::new(), "bad-request the command is missing"),
        ("GET / HTTP/1.1".into(), "bad-request the command is not one of"),
        ("CONNECT".into(), "bad-request HOST is missing"),
        (format!("CONNECT {host} mode=framed"), "bad-request SERVICE is missing"),
        (format!("CONNECT {host} echo colour=red"), "bad-request \"colour=red\" is unknown"),
        (
            format!("CONNECT {host} echo mode=raw mode=raw"),
            "bad-request \"mode=raw\" is unknown or repeated",
        ),
        (
            format!("CONNECT {host} echo mode=fast"),
            "bad-request \"fast\" is not one of: raw, framed",
        ),
        (format!("CONNECT {host} \x1b[2J"), "bad-request \"\\u{1b}[2J\": a service name has"),
        ("CONNECT abc@10.77.0.1:7400 echo".into(), "bad-request the key before the @ is wrong"),
        (
            format!("CONNECT {}@10.77.0.1:7400 echo", "a".repeat(52)),
            "bad-request that is not a valid public key",
        ),
        (
            format!("CONNECT {key}@10.77.0.1:x echo"),
            "bad-request \"10.77.0.1:x\" is not ADDRESS:PORT",
        ),
        ("x".repeat(5000), "bad-request the line is longer than 4096 bytes"),
        ("CONNECT nowhere echo".into(), "not-found \"nowhere\" is no alias"),
        (format!("CONNECT {key}@172.16.0.1:7400 echo"), "not-found this host has no route"),
        (format!("CONNECT {host} echo user=nobody"), "not-found the daemon has no user"),
        (format!("CONNECT {host} missing"), "refused the server offers no such service"),
        (format!("CONNECT {host} tcp"), "refused the server could not reach the service"),
        (format!("CONNECT {stranger}@10.77.0.1:7400 echo"), "timeout no answer from the server"),
        ("ACCEPT echo".into(), "not-found nothing offers echo"),
        ("LISTEN x".into(), "bad-request allow=WHO is missing"),
        ("LISTEN x allow=anyone".into(), "denied this daemon has no key"),
    ] {
        let answer = read_line(&mut pair.client.api(format!("{line}\n")).unwrap());
        assert!(answer.starts_with(&format!("ERR {expected}")), "{line:?} got {answer:?}");
    }
    assert!(read_line(&mut pair.client.api(b"\xff\n").unwrap()).contains("not UTF-8"));
    let mut unfinished = pair.client.api("STATUS").unwrap();
    unfinished.shutdown(Shutdown::Write).unwrap();
    assert!(read_line(&mut unfinished).contains("no newline"));
    check_still_echoes(&bystander);
}

#[test]
fn line_may_come_in_pieces_and_in_any_case_with_crlf() {
    let pair = Pair::direct(Datapath::Udp);
    let mut stream = pair.client.api("").unwrap();
    for byte in format!("connect {}  ECHO Mode=Raw\r\n", pair.server.host().to_uppercase()).bytes()
    {
        stream.write_all(&[byte]).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    assert_eq!(field(&expect_ok(&mut stream), "server"), pair.server.key);
    check_still_echoes(&stream);
}

fn bad_frames_reset_only_their_own_connection(datapath: Datapath) {
    let pair = Pair::direct(datapath);
    let bystander = pair.open("");
    for (bytes, reason) in [
        (frame(9, 0, b""), "no frame of kind 9"),
        (vec![0, 0, 0, 0, 0x10, 0, 1], "at most 1048576 bytes"),
        (frame(1, 0, b"x"), "an end frame has no payload"),
        ([frame(1, 0, b""), frame(0, 0, b"x")].concat(), "only a reset may follow"),
    ] {
        let mut stream = pair.open("mode=framed");
        stream.write_all(&bytes).unwrap();
        let (kind, _, explanation) = read_frame(&mut stream);
        assert!(
            kind == 2 && contains(&explanation, reason.as_bytes()),
            "{}",
            String::from_utf8_lossy(&explanation)
        );
    }
    check_still_echoes(&bystander);
    wait_for("the others to be freed", || pair.server.count("connections") == 1).unwrap();
}

fn framed_messages_arrive_whole_with_their_functions(datapath: Datapath) {
    let pair = Pair::direct(datapath);
    let _offer = listen(&pair.server, "rpc", "anyone");
    let messages = [(7, Vec::new()), (65_535, random_bytes(1 << 20)), (1, b"x".to_vec())];
    let bytes: Vec<u8> =
        messages.iter().flat_map(|(function, payload)| frame(0, *function, payload)).collect();
    for mode in ["framed", "raw"] {
        let mut caller = pair.connect("rpc mode=framed", b"");
        let mut service = pair.server.api(format!("ACCEPT rpc mode={mode}\n")).unwrap();
        assert_eq!(
            field(&expect_ok(&mut service), "session"),
            field(&expect_ok(&mut caller), "session")
        );
        std::thread::scope(|scope| {
            scope.spawn(|| caller.write_all(&[&bytes[..], &frame(1, 0, b"")].concat()).unwrap());
            if mode == "framed" {
                messages.iter().for_each(|(function, payload)| {
                    assert!(read_frame(&mut service) == (0, *function, payload.clone()))
                });
                assert_eq!(read_frame(&mut service).0, 1);
                service.write_all(&[frame(0, 0, b"bye"), frame(1, 0, b"")].concat()).unwrap();
            } else {
                assert!(
                    read_rest(&service)
                        == messages
                            .iter()
                            .flat_map(|(_, payload)| payload.clone())
                            .collect::<Vec<_>>()
                );
                service.write_all(b"bye").and_then(|()| service.shutdown(Shutdown::Write)).unwrap();
            }
        });
        assert_eq!(read_rest(caller), [frame(0, 0, b"bye"), frame(1, 0, b"")].concat());
    }
}

fn tcp_peers_see_half_closes_and_resets_as_they_were(datapath: Datapath) {
    // For one who is no admin, `forward` carries the bytes itself.
    let admins = if datapath == Datapath::Udp { "admin_uids = [1]" } else { "" };
    let mut pair = Pair::start(direct(), datapath, admins, TCP_SERVICE);
    let listener = pair.lab.server.enter(|| TcpListener::bind("127.0.0.1:90")).unwrap();
    let forward = pair
        .client
        .background(&["forward", "tcp:127.0.0.1:91", &pair.server.host(), "tcp"], "forwarding")
        .unwrap();
    let descriptors = || {
        [&forward, &pair.client.process, &pair.server.process].map(|process| process.descriptors())
    };
    let namespace = pair.lab.client.clone();
    let open = || {
        let mut caller = namespace.enter(|| TcpStream::connect("127.0.0.1:91")).unwrap();
        let mut service = listener.accept().unwrap().0;
        service.write_all(b"hi\n").unwrap();
        assert_eq!(read_line(&mut caller), "hi");
        [caller, service]
    };
    let is_reset = |mut stream: &TcpStream| {
        stream.read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::ConnectionReset)
    };
    // Once this is open, the listener has changed hands.
    let kept = open();
    let idle = descriptors();
    for first in [0, 1] {
        let ends = open();
        ends[first].shutdown(Shutdown::Write).unwrap();
        assert_eq!(read_rest(&ends[1 - first]), b"");
        (&ends[1 - first])
            .write_all(b"late answer")
            .and_then(|()| ends[1 - first].shutdown(Shutdown::Write))
            .unwrap();
        assert_eq!(read_rest(&ends[first]), b"late answer");

        let mut ends = Vec::from(open());
        socket2::SockRef::from(&ends.remove(first))
            .set_linger(Some(std::time::Duration::ZERO))
            .unwrap();
        assert!(is_reset(&ends[0]));
    }
    wait_for("sockets to be closed", || {
        descriptors().iter().zip(&idle).all(|(held, idle)| held <= idle)
    })
    .unwrap();

    pair.server.process.kill();
    pair.client.process.kill();
    assert!(kept.iter().all(is_reset));
}

#[test]
fn connect_exits_zero_only_after_a_clean_end() {
    let pair = Pair::direct(Datapath::Xdp);
    let (host, input) = (pair.server.host(), random_bytes(3 << 20));
    let clean = run_with_input(&mut pair.client.cli(&["connect", &host, "echo"]), &input);
    assert!(clean.status.success() && clean.stdout == input);
    expect_error(&mut pair.client.cli(&["connect", &host, "missing"]), &["error: refused"]);
    expect_error(
        &mut pair.client.cli(&["connect", &host, "echo", "--socket", "/nonexistent"]),
        &["cannot reach the daemon", "fix:"],
    );

    let _offer = listen(&pair.server, "crash", "anyone");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut service = pair.server.api("ACCEPT crash mode=framed\n").unwrap();
            expect_ok(&mut service);
            service.write_all(&frame(0, 0, b"half an answer")).unwrap();
        });
        expect_error(&mut pair.client.cli(&["connect", &host, "crash"]), &[]);
    });
}

#[test]
fn listen_holds_a_name_and_a_backlog_until_its_socket_closes() {
    let pair = Pair::direct(Datapath::Xdp);
    let offer = listen(&pair.server, "queue", "anyone");
    offer.shutdown(Shutdown::Write).unwrap();
    for taken in ["queue", "echo"] {
        assert!(
            read_line(&mut pair.server.api(format!("LISTEN {taken} allow=anyone\n")).unwrap())
                .starts_with("ERR busy")
        );
    }
    // An ACCEPT whose application has gone must not swallow a caller.
    drop(pair.server.api("ACCEPT queue\n").unwrap());
    let mut callers = ["first\n", "second\n"].map(|text| pair.connect("queue", text.as_bytes()));
    wait_for("the backlog", || pair.server.count("connections") == 2).unwrap();
    let mut service = pair.server.api("ACCEPT queue\n").unwrap();
    expect_ok(&mut service);
    assert_eq!(read_line(&mut service), "first");

    drop(offer);
    assert!(read_line(&mut callers[1]).starts_with("ERR refused"));
    drop(listen(&pair.server, "queue", "anyone"));
}

#[test]
fn services_know_their_users_and_refuse_others() {
    let lab = direct();
    let [alice, bob] = ["alice.key", "bob.key"].map(|name| keygen(&lab, name));
    let users =
        "[user.alice]\nkey = 'alice.key'\nuids = [0]\n[user.bob]\nkey = 'bob.key'\nuids = [0]";
    let pair = Pair::start(lab, Datapath::Xdp, users, "");
    let _offers =
        [listen(&pair.server, "private", &alice), listen(&pair.server, "strangers", "any-key")];
    for (request, user) in [("private user=alice", &alice), ("strangers user=bob", &bob)] {
        let _caller = pair.connect(request, b"");
        let service = request.split(' ').next().unwrap();
        assert_eq!(
            field(&expect_ok(&mut pair.server.api(format!("ACCEPT {service}\n")).unwrap()), "user"),
            user
        );
    }
    for request in ["private user=bob", "private", "strangers"] {
        assert_eq!(
            read_line(&mut pair.connect(request, b"")),
            "ERR refused the service does not allow this user"
        );
    }

    let alias = format!("{users}\n[host.VM]\naddress = '{}'\nuser = 'alice'", pair.server.host());
    let with_alias = Daemon::start(&pair.lab, &pair.lab.client, BINARY, "aliased", &alias).unwrap();
    let _caller = with_alias.api("CONNECT vm. private\n").unwrap();
    assert_eq!(field(&expect_ok(&mut pair.server.api("ACCEPT private\n").unwrap()), "user"), alice);
}

#[test]
fn callers_uid_decides_what_it_may_do() {
    let lab = direct();
    keygen(&lab, "root.key");
    let config = "socket_group = '4242'\n[user.root]\nkey = 'root.key'\nuids = [0]\n[service.mine]\nuids = [4242]\nallow = ['anyone']";
    let pair = Pair::start(lab, Datapath::Udp, "", config);
    assert_eq!(std::fs::metadata(&pair.server.socket).unwrap().permissions().mode() & 0o777, 0o660);
    let _roots = listen(&pair.server, "roots", "anyone");
    let as_user = |line: &str| {
        let script = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]); \
                      s.send(sys.argv[2].encode() + b'\\n'); print(s.makefile().readline())";
        let mut command = Command::new("setpriv");
        command.args([
            "--reuid=4242",
            "--regid=4242",
            "--clear-groups",
            "/usr/bin/python3",
            "-c",
            script,
        ]);
        output(command.arg(&pair.server.socket).arg(line)).unwrap()
    };
    let borrowed_key = format!("CONNECT {} echo user=root", pair.server.host());
    for line in [
        "LISTEN other allow=anyone",
        "LISTEN mine allow=file:/etc/shadow",
        "ACCEPT roots",
        "REKEY",
        "PUZZLE never",
        "BLOCK ::/0",
        &borrowed_key,
    ] {
        assert!(as_user(line).starts_with("ERR denied"), "{line}");
    }
    for line in
        ["LISTEN mine allow=anyone", "STATUS", &format!("CONNECT {} echo", pair.server.host())]
    {
        assert!(as_user(line).starts_with("OK"), "{line}");
    }
}

#[test]
fn serve_and_forward_outlive_restarts_of_their_daemons() {
    let mut pair = Pair::direct(Datapath::Xdp);
    let [target, local] =
        ["echo.sock", "local.sock"].map(|name| format!("unix:{}", pair.lab.path(name).display()));
    let serve = pair
        .server
        .background(&["serve", "again", "--to", &target, "--allow", "anyone"], "serving")
        .unwrap();
    let _forward = pair
        .client
        .background(&["forward", &local, &pair.server.host(), "again"], "forwarding")
        .unwrap();
    for round in 1..=2 {
        wait_for("serve to be back", || serve.log().matches("serving").count() == round).unwrap();
        transfer(&UnixStream::connect(pair.lab.path("local.sock")).unwrap(), 1 << 20, || {});
        pair.server.restart().unwrap();
        pair.client.restart().unwrap();
    }
}

#[test]
fn status_ping_and_lookup_describe_the_daemons() {
    let pair = Pair::direct(Datapath::Xdp);
    let (_open, host) = (pair.open(""), pair.server.host());
    let run = |daemon: &Daemon, arguments: &[&str]| output(&mut daemon.cli(arguments)).unwrap();
    let status: serde_json::Value =
        serde_json::from_str(&run(&pair.server, &["status", "--json"])).unwrap();
    assert_eq!(status["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(
        (&status["datapath"], &status["fallback_reason"]),
        (&"xdp".into(), &serde_json::Value::Null)
    );
    assert_eq!(
        (status["tunnels"].as_array().unwrap().len(), &status["rekeys"], &status["handshakes"]),
        (1, &0.into(), &2.into())
    );
    assert!(
        ["steered", "dropped_unknown", "puzzles_posed", "puzzles_solved"]
            .iter()
            .all(|name| status["gate"][name].is_u64())
    );
    let text = run(&pair.server, &["status"]);
    assert!(
        text.contains("xdp on lab0, native mode") && text.contains("tunnel from 10.78.0.2:"),
        "{text}"
    );
    assert_eq!(
        run(&pair.client, &["ping", &host, "-c", "2"])
            .matches("answer from 10.77.0.1:7400: time=")
            .count(),
        2
    );
    assert!(run(&pair.client, &["lookup", &host]).contains(&pair.server.key));
}

#[tokio::test]
async fn rust_client_calls_and_serves() {
    let pair = Pair::direct(Datapath::Xdp);
    let (client, server) = (Client::new(&pair.client.socket), Client::new(&pair.server.socket));
    let listener = server.listen("rpc", &["anyone"]).await.unwrap();
    let dial = Dial::new(pair.server.host(), "rpc");
    for resets in [false, true] {
        let mut caller = client.connect_with(&dial, 7, b"question").await.unwrap();
        let (mut service, who) = listener.accept().await.unwrap();
        assert_eq!(who.get("session"), caller.receiver.accepted().await.unwrap().get("session"));
        let message = service.receiver.receive().await.unwrap().unwrap();
        assert_eq!((message.function, &message.payload[..]), (7, &b"question"[..]));
        if resets { service.sender.reset().await } else { service.sender.finish().await }.unwrap();
        let end = caller.receiver.receive().await;
        assert!(if resets { matches!(end, Err(Error::Reset(_))) } else { matches!(end, Ok(None)) });
    }
    let mut refused = client.connect(&Dial::new(pair.server.host(), "missing")).await.unwrap();
    assert!(
        matches!(refused.receiver.receive().await, Err(Error::Refused(refusal)) if refusal.code == Code::Refused)
    );
    assert!(matches!(client.connect(&Dial::new("a b", "c\nREKEY")).await, Err(Error::Invalid(_))));
}

#[test]
fn daemon_out_of_descriptors_says_so_and_recovers() {
    let pair = Pair::direct(Datapath::Udp);
    let (bystander, limit) = (pair.open(""), pair.client.process.descriptors() + 5);
    output(
        Command::new("prlimit")
            .arg(format!("--pid={}", pair.client.process.id()))
            .arg(format!("--nofile={limit}")),
    )
    .unwrap();
    let hoard: Vec<_> = (0..20).map(|_| pair.client.api("").unwrap()).collect();
    assert!(
        read_line(&mut &hoard[19]).starts_with("ERR busy the daemon is out of file descriptors")
    );
    check_still_echoes(&bystander);
    drop(hoard);
    wait_for("descriptors to be freed", || pair.client.process.descriptors() <= limit - 5).unwrap();
    pair.check_echo();
}

#[tokio::test]
async fn daemon_that_dies_after_the_peers_end_is_no_clean_close() {
    let mut pair = Pair::routed(Datapath::Udp);
    let _offer = listen(&pair.server, "sink", "anyone");
    let mut caller = Client::new(&pair.client.socket)
        .connect(&Dial::new(pair.server.host(), "sink"))
        .await
        .unwrap();
    let mut service = pair.server.api("ACCEPT sink\n").unwrap();
    expect_ok(&mut service);
    service.shutdown(Shutdown::Write).unwrap();
    assert!(caller.receiver.receive().await.unwrap().is_none());

    pair.lab.hop().set(minimalt_lab::Faults { loss: 1.0, ..Default::default() });
    caller.sender.send(0, b"never arrives").await.and(caller.sender.finish().await).unwrap();
    wait_for("the daemon to take it", || pair.client.count("buffered_bytes") > 0).unwrap();
    pair.client.process.kill();
    assert!(caller.receiver.closed().await.is_err());
}
