//! `[forward.NAME]` and `[socks.NAME]`.

use super::*;
use std::net::{TcpListener, UdpSocket};
use std::os::unix::net::UnixStream;

fn forward(name: &str, listen: &str, service: &str) -> String {
    format!("[forward.{name}]\nlisten = '{listen}'\nhost = 'far'\nservice = '{service}'\n")
}

/// The client has the alias `far`, and the user `backup`, whom alone the service `22` admits.
fn start(tables: &str) -> (Pair, String) {
    let lab = direct();
    let user = keygen(&lab, "backup.key");
    let services = format!(
        "service.22 = {{ to = 'unix:echo.sock', allow = '{user}' }}\nservice.dns = {{ to = 'udp:127.0.0.1:53', allow = 'anyone' }}"
    );
    let pair = Pair::start(lab, Datapath::Udp, "", &services);
    let base = format!(
        "socket = 'client.sock'\ndatapath = 'udp'\nhost.far.address = '{}'\nuser.backup = {{ key = 'backup.key', uids = 4242 }}\n",
        pair.server.host()
    );
    pair.client
        .edit_config(|_| format!("{base}{tables}"))
        .and_then(|()| pair.client.reload())
        .unwrap();
    (pair, base)
}

fn socks_request(host: &str, port: u16) -> Vec<u8> {
    [&[5, 1, 0, 5, 1, 0, 3, host.len() as u8][..], host.as_bytes(), &port.to_be_bytes()].concat()
}

#[track_caller]
fn expect_socks_reply(mut stream: &TcpStream, code: u8) {
    let mut replies = [0; 12];
    stream.read_exact(&mut replies).unwrap();
    assert_eq!(replies[..4], [5, 0, 5, code]);
}

fn through_socks(lab: &Lab, host: &str, port: u16, code: u8) -> TcpStream {
    let mut stream = call_port(&lab.client, 1080).unwrap();
    stream.write_all(&socks_request(host, port)).unwrap();
    expect_socks_reply(&stream, code);
    stream
}

#[test]
fn reload_changes_one_table_and_leaves_the_others_connections() {
    let kept = forward("kept", "tcp:127.0.0.1:8001", "22")
        + "user = 'backup'\n[socks.all]\nlisten = 'tcp:127.0.0.1:1080'\nuser = 'backup'\n";
    let (pair, base) = start(
        &(kept.clone()
            + &forward("changed", "tcp:127.0.0.1:8002", "echo")
            + &forward("gone", "unix:gone.sock", "echo")),
    );
    let (lab, client) = (&pair.lab, &pair.client);
    let [first, changed] = [8001, 8002].map(|port| call_port(&lab.client, port).unwrap());
    let (gone, proxied) =
        (UnixStream::connect(lab.path("gone.sock")).unwrap(), through_socks(lab, "far", 22, 0));
    [&first, &changed, &proxied].into_iter().for_each(check_echoes);
    check_echoes(&gone);
    let tables = Vec::from_iter(connections(client).iter().map(|one| one["proxy"].to_string()));
    assert!(tables.len() == 4 && tables.contains(&"\"socks.all\"".into()), "{tables:?}");
    through_socks(lab, "unknown.example", 22, 2);

    let _taken = lab.client.enter(|| TcpListener::bind("127.0.0.1:8009")).unwrap();
    for (tables, complaint) in [
        (
            forward("new", "tcp:127.0.0.1:8003", "echo")
                + &forward("taken", "tcp:127.0.0.1:8009", "echo"),
            "[forward.taken]: cannot listen",
        ),
        (
            forward("a", "tcp:127.0.0.1:8003", "echo")
                + &forward("b", "tcp:127.0.0.1:8003", "echo"),
            "both listen on",
        ),
        (forward("a", "tcp:127.0.0.1:8003", "echo").replace("far", "typo"), "is no alias"),
        (forward("a", "tcp:127.0.0.1:8003", "echo") + "user = 'typo'", "there is no [user.typo]"),
    ] {
        client.edit_config(|_| format!("{base}{tables}")).unwrap();
        expect_error(&mut client.cli(&["reload"]), &["nothing was changed", complaint]);
        assert!(call_port(&lab.client, 8003).is_err());
        check_echoes(&changed);
    }

    let new = forward("changed", "tcp:127.0.0.1:8002", "22")
        + &forward("new", "tcp:127.0.0.1:8003", "echo");
    client.edit_config(|_| format!("{base}{}{new}", kept.replace("far", "Far"))).unwrap();
    assert_eq!(client.reload().unwrap().trim(), "reloaded; connections reset: 2");
    assert!(
        (&changed).read(&mut [0]).is_err()
            && read_rest(&gone).is_empty()
            && !lab.path("gone.sock").exists()
    );
    [&first, &proxied, &call_port(&lab.client, 8003).unwrap()].into_iter().for_each(check_echoes);
    assert!(call_port(&lab.client, 8002).and_then(|mut refused| refused.read(&mut [0])).is_err());
    expect_log(client, &["[forward.changed]", "allow"]);
}

#[test]
fn every_kind_of_proxied_connection_outlives_a_take_over() {
    let socks =
        "[socks.all]\nlisten = 'tcp:127.0.0.1:1080'\nuser = 'backup'\nplain_fallback = 'seen'\n";
    let (mut pair, _) = start(
        &(forward("dns", "udp:127.0.0.1:5353", "dns")
            + &forward("db", "unix:db.sock", "echo")
            + socks),
    );
    let (lab, bind) = (&pair.lab, |address| {
        UdpSocket::bind(address).inspect(|it| it.set_read_timeout(Some(PATIENCE)).unwrap())
    });
    let (target, source) = (
        lab.server.enter(|| bind("127.0.0.1:53")).unwrap(),
        lab.client.enter(|| bind("127.0.0.1:0")).unwrap(),
    );
    let ask = |len: usize| {
        let (sent, mut buffer) = (random_bytes(len), vec![0; 20_000]);
        source.send_to(&sent, "127.0.0.1:5353").unwrap();
        let (got, from) = target.recv_from(&mut buffer).unwrap();
        target.send_to(&buffer[..got], from).unwrap();
        let back = source.recv(&mut buffer).unwrap();
        assert_eq!(buffer[..back], sent);
        from
    };
    let flow = ask(100);
    let plain_server = lab.client.enter(|| TcpListener::bind("127.0.0.1:8080")).unwrap();
    let (tunnelled, plain) =
        (through_socks(lab, "far", 22, 0), through_socks(lab, "127.0.0.1", 8080, 0));
    let (mut far_end, forwarded) =
        (plain_server.accept().unwrap().0, UnixStream::connect(lab.path("db.sock")).unwrap());
    let (request, mut unfinished) =
        (socks_request("far", 22), call_port(&lab.client, 1080).unwrap());
    unfinished.write_all(&request[..6]).and_then(|()| unfinished.peek(&mut [0])).unwrap();

    let sent = random_bytes(20 << 20);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (&plain)
                .write_all(&sent)
                .and_then(|()| plain.shutdown(std::net::Shutdown::Write))
                .unwrap()
        });
        let mut received = vec![0; 1 << 20];
        far_end.read_exact(&mut received).unwrap();
        pair.client.take_over().unwrap();
        far_end.read_to_end(&mut received).unwrap();
        assert!(received == sent, "the bytes differ");
    });
    pair.client.take_over().unwrap();
    far_end.write_all(b"done").unwrap();
    drop(far_end);
    assert_eq!(read_rest(&plain), b"done");
    unfinished.write_all(&request[6..]).unwrap();
    expect_socks_reply(&unfinished, 0);
    [&tunnelled, &unfinished].into_iter().for_each(check_echoes);
    [&forwarded, &UnixStream::connect(pair.lab.path("db.sock")).unwrap()]
        .into_iter()
        .for_each(check_echoes);
    assert_eq!([ask(0), ask(16_384)], [flow; 2], "the flow has a new connection");
}

#[test]
fn socks_table_lends_no_key_that_it_does_not_name() {
    let (pair, _) = start("host.far.user = 'backup'\n[socks.all]\nlisten = 'tcp:127.0.0.1:1080'\n");
    through_socks(&pair.lab, "far", 22, 2);
    expect_log(&pair.client, &["[socks.all]", "set `user` in the table"]);
    assert_eq!(pair.echo.callers(), 0);
}
