//! Who is calling, and what a reload does about it.

use crate::support::*;
use minimalt_lab::{Datapath, PORT, Process, SERVER, Signal, wait_for};
use std::fs;
use std::io::Write;
use std::os::unix::net::UnixStream;

/// Alice, Bob and Carol have keys at the client; `staff` allows those in `staff.keys`.
fn with_users(client: &str) -> (Pair, [String; 3]) {
    let (lab, names) = (direct(), ["alice", "bob", "carol"]);
    let keys = names.map(|name| keygen(&lab, &format!("{name}.key")));
    fs::write(lab.path("staff.keys"), format!("{} Alice\n{} Bob\n", keys[0], keys[1])).unwrap();
    fs::write(lab.path("revoked.keys"), "").unwrap();
    let users =
        names.map(|name| format!("[user.{name}]\nkey = '{name}.key'\nuids = [0]\n")).concat();
    let server = "revoked = 'revoked.keys'\n[service.staff]\nto = 'unix:echo.sock'\nallow = ['file:staff.keys']\n\
                  [service.web]\nto = 'tcp:127.0.0.1:80'\nallow = ['any-key']\nproxy_protocol = true";
    (Pair::start(lab, Datapath::Xdp, &format!("{client}{users}"), server), keys)
}

fn open(pair: &Pair, rest: &str) -> UnixStream {
    let mut stream = pair.connect(&format!("{rest} mode=framed"), b"");
    expect_ok(&mut stream);
    stream
}

/// False if it has been reset.
fn is_alive(stream: &mut UnixStream) -> bool {
    let _ = stream.write_all(&frame(0, 0, b"alive"));
    read_frame(stream).0 == 0
}

#[test]
fn reload_ends_the_connections_that_are_no_longer_allowed_and_no_others() {
    let (mut pair, [alice, bob, carol]) = with_users("");
    let mut streams =
        ["staff user=alice", "staff user=bob", "echo user=bob", "echo user=carol", "echo"]
            .map(|rest| open(&pair, rest));
    assert!(
        read_line(&mut pair.connect("staff user=carol", b"no"))
            .contains("does not allow this user")
    );

    fs::write(pair.lab.path("staff.keys"), format!("{alice}\n{carol}")).unwrap();
    assert!(pair.server.reload().unwrap().contains("connections reset: 1"));
    assert_eq!(streams.each_mut().map(is_alive), [true, false, true, true, true]);
    assert!(read_line(&mut pair.connect("staff user=bob", b"no")).starts_with("ERR refused"));
    open(&pair, "staff user=carol");

    let [first, _, second, third, fourth] = streams;
    let mut streams = [first, second, third, fourth];
    fs::write(pair.lab.path("revoked.keys"), bob).unwrap();
    pair.server.process.signal(Signal::SIGHUP);
    wait_for("the reload", || pair.server.process.log().matches("reloaded").count() == 2).unwrap();
    assert_eq!(streams.each_mut().map(is_alive), [true, false, true, true]);
    assert!(read_line(&mut pair.connect("echo user=bob", b"no")).contains("revoked"));

    let [first, _, second, third] = streams;
    pair.client
        .edit_config(|text| text.replace("'carol.key'\nuids = [0]", "'carol.key'\nuids = [1]"))
        .unwrap();
    pair.client.reload().unwrap();
    assert_eq!([first, second, third].each_mut().map(is_alive), [true, false, true]);
    assert!(read_line(&mut pair.connect("echo user=carol", b"no")).starts_with("ERR denied"));
    assert_eq!(pair.echo.callers(), 6);
}

#[test]
fn reload_is_all_or_nothing_and_names_what_needs_a_restart() {
    let (pair, _) = with_users("");
    let mut stream = open(&pair, "staff user=alice");
    pair.server
        .edit_config(|text| {
            text.replace("[service.staff]", "[service.crew]").replace("any-key", "any-kye")
        })
        .unwrap();
    expect_error(&mut pair.server.cli(&["reload"]), &["nothing was changed", "[service.web]"]);
    assert!(is_alive(&mut stream));

    let more = "max_tunnels = 9\npuzzle = { mode = 'always', max_bits = 9 }\n";
    pair.server.edit_config(|text| more.to_owned() + &text.replace("any-kye", "any-key")).unwrap();
    let report = pair.server.reload().unwrap();
    assert!(report.trim_end().ends_with("restart: max_tunnels, puzzle.max_bits"), "{report}");
    assert!(!is_alive(&mut stream));
    assert_eq!(pair.server.status()["puzzle"]["mode"], "always");
    open(&pair, "crew user=alice");
}

#[test]
fn stock_nginx_logs_the_callers_key() {
    let (pair, [alice, ..]) = with_users("");
    let folder = pair.lab.path("").display().to_string();
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {folder}tmp;"))
        .concat();
    let config = format!(
        "daemon off; master_process off; user root; pid {folder}nginx.pid; events {{}}
         http {{ {temporary} log_format who '$proxy_protocol_addr $proxy_protocol_tlv_0xe0 $proxy_protocol_tlv_0xe1';
           access_log {folder}access.log who; server {{ listen 127.0.0.1:80 proxy_protocol; return 204; }} }}"
    );
    fs::write(pair.lab.path("nginx.conf"), config).unwrap();
    // nginx reads TLVs from 1.23.2 on. Where the system's is older, scripts/test fetches this one.
    let newer = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/nginx/bin/nginx");
    let mut command =
        pair.lab.server.command(if fs::exists(newer).unwrap() { newer } else { "nginx" });
    let mut nginx = Process::spawn(
        command.args(["-e", "stderr", "-c"]).arg(pair.lab.path("nginx.conf")),
        &pair.lab.path("nginx.log"),
    )
    .unwrap();
    wait_for("nginx", || nginx.has_exited() || pair.lab.path("nginx.pid").exists()).unwrap();

    let mut stream = pair.connect("web user=alice", b"GET / HTTP/1.0\r\n\r\n");
    let line = expect_ok(&mut stream);
    assert!(read_rest(stream).starts_with(b"HTTP/1.1 204"));
    let expected = format!("{} {alice} {}\n", minimalt_lab::CLIENT, field(&line, "session"));
    wait_for("the log line", || {
        fs::read_to_string(pair.lab.path("access.log")).unwrap() == expected
    })
    .unwrap();
}

#[test]
fn authenticator_copied_from_another_tunnel_is_refused() {
    use minimalt_proto::wire::boxing::Version;
    use minimalt_proto::wire::codec::{Reader, Writer};
    use minimalt_proto::wire::frame::Frame;
    use minimalt_proto::wire::header::*;
    use minimalt_proto::wire::rpc::Create;
    use minimalt_proto::wire::schedule::{ChainKey, authenticator};
    use minimalt_proto::{Identity, ResetCode};
    use minimalt_sodium::{Secret, agree, agreement_key, public_key};

    let (pair, _) = with_users("");
    let record =
        expect_ok(&mut pair.client.api(format!("LOOKUP {}\n", pair.server.host())).unwrap());
    let ephemeral = data_encoding::HEXLOWER
        .decode(field(&record, "ephemeral").as_bytes())
        .unwrap()
        .try_into()
        .unwrap();
    let (server, service) =
        (pair.server.key.parse::<Identity>().unwrap(), "staff".parse().unwrap());
    let alice = minimalt_runtime::keyfile::read(&pair.lab.path("alice.key")).unwrap();
    let (user, shared) = (
        Identity::of(&alice),
        agree(alice.agreement_secret(), &agreement_key(&server.0).unwrap()).unwrap(),
    );

    let mut proof = None;
    let refusals = [(); 2].map(|()| {
        let secret = Secret::random();
        let key = ClientKey(public_key(&secret));
        let chain = ChainKey::first(
            &agree(&secret, &ephemeral).unwrap(),
            &key,
            &ephemeral,
            &server,
            Version::Salsa,
        );
        let proof = *proof.get_or_insert(authenticator(
            &shared,
            &user,
            &server,
            &chain.session().connection(1),
            &service,
        ));
        let mut packet = vec![0; 1200];
        Header { kind: Kind::First, id: TunnelId::of(&key), nonce: 0 }.write(&mut packet);
        let slot = field(&record, "slot").parse().unwrap();
        FirstFields { version: 0, slot, key, solution: None }
            .write(&mut packet, &KnockKey::of(&server));
        let create = Create { service, user: Some((user, proof)) }.encode();
        Frame::Data { connection: 1, offset: 0, bytes: &create, end: false }
            .write(Writer::new(&mut packet[FIRST_HEADER..]).varint(0));
        Version::Salsa.seal(&chain.client_key(), &mut packet, FIRST_HEADER);
        let socket = pair.outsider();
        socket.set_read_timeout(Some(minimalt_lab::PATIENCE)).unwrap();
        socket.send(&packet).unwrap();
        loop {
            let len = socket.recv(&mut packet).unwrap();
            let mut frames = Reader(
                Version::Salsa.open(&chain.server_key(), &mut packet[..len], SHORT_HEADER).unwrap(),
            );
            let _number = frames.varint();
            while let Some(frame) = Frame::next(&mut frames).unwrap() {
                match frame {
                    Frame::Reset { connection: 1, code } => return Some(code),
                    Frame::Data { connection: 1, .. } => return None,
                    _ => {}
                }
            }
        }
    });
    assert_eq!(refusals, [None, Some(ResetCode::BadAuthenticator)]);
    wait_for("the first to be served", || pair.echo.callers() == 1).unwrap();
    expect_log(&pair.server, &["could not verify"]);
}

#[test]
fn warm_host_has_its_tunnel_before_the_first_request_and_after_a_restart() {
    let (mut pair, _) = with_users("idle_timeout = '1s'\n");
    let alias = format!(
        "[host.vm]\naddress = '{}@{SERVER}:{PORT}'\nuser = 'alice'\nwarm = true",
        pair.server.key
    );
    pair.client.edit_config(|text| text + &alias).unwrap();
    pair.client.reload().unwrap();
    for _ in 0..2 {
        // Past the idle timeout. Each of these calls has proved the user.
        wait_for("the tunnel to be kept", || pair.server.count("counters/connections_opened") > 4)
            .unwrap();
        let handshakes = pair.server.count("handshakes");
        let echoed = run_with_input(&mut pair.client.cli(&["connect", "vm", "staff"]), b"hello");
        assert_eq!(
            (&echoed.stdout[..], pair.server.count("handshakes")),
            (&b"hello"[..], handshakes)
        );
        pair.server.restart().unwrap();
    }
    assert!(!pair.server.process.log().contains("minimalt.warm"));
}

#[test]
fn reload_takes_offers_and_accepts_from_uids_that_have_lost_them() {
    let config = "admin_uids = [0, 1001]\n[service.x]\nallow = ['anyone']\nuids = [1000]";
    let pair = Pair::start(direct(), Datapath::Udp, "", config);
    pair.lab.server.run(&format!("chmod 777 {}", pair.server.socket.display())).unwrap();
    let script = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]); \
                  s.sendall(sys.argv[2].encode() + b'\\n'); print('sent'); [print(line) for line in s.makefile(errors='replace')]";
    let as_uid = |uid: &str, line: &str| {
        let mut python = pair.lab.server.command("setpriv");
        python
            .args(["--reuid", uid, "/usr/bin/python3", "-uc", script])
            .arg(&pair.server.socket)
            .arg(line);
        let process =
            Process::spawn(&mut python, &pair.lab.path(&format!("{}.log", fastrand::u32(..))))
                .unwrap();
        wait_for("its line", || {
            process.log().contains(if line == "ACCEPT x" { "sent" } else { "OK" })
        })
        .unwrap();
        process
    };
    let (mut offer, mut capture) =
        (as_uid("1000", "LISTEN x allow=anyone"), as_uid("1001", "CAPTURE"));
    let mut accepted = as_uid("1001", "ACCEPT x");
    let _held = open(&pair, "x");
    let waiting = as_uid("1001", "ACCEPT x");
    pair.server.edit_config(|text| text.replace("[0, 1001]", "[0]")).unwrap();
    assert!(pair.server.reload().unwrap().contains("connections reset: 1"));
    let _queued = pair.connect("x", b"secret");
    wait_for("the refusal", || waiting.log().contains("ERR denied")).unwrap();
    assert!(accepted.wait().is_ok() && capture.wait().is_ok());

    pair.server.edit_config(|text| text.replace("[1000]", "[1002]")).unwrap();
    pair.server.reload().unwrap();
    offer.wait().unwrap();
    as_uid("1002", "LISTEN x allow=anyone");
}
