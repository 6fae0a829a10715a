//! Stock programs through `socks` and `forward`.

mod fallback;

use crate::stock::{self, aliased, assert_hidden, curl, service, wait_for_log};
use crate::support::*;
use minimalt_lab::{Faults, Lab, PATIENCE, Process, output, wait_for};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::Duration;

const PROXY: &str = "socks5h://127.0.0.1:1080";
const GREETING: [u8; 3] = [5, 1, 0];
const ECHO_SERVICE: &str = "[service.7]\nto = 'unix:echo.sock'\nallow = ['anyone']\n";

fn socks(pair: &Pair, options: &[&str]) -> Process {
    let arguments = [&["socks", "tcp:127.0.0.1:1080"], options].concat();
    pair.client.background(&arguments, "SOCKS5 on").unwrap()
}

/// A connection to the proxy, with `opening` written to it.
fn knock(lab: &Lab, opening: &[u8]) -> TcpStream {
    let mut stream = lab.client.enter(|| TcpStream::connect("127.0.0.1:1080")).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(opening).unwrap();
    stream
}

fn handshake(name: &str, port: u16) -> Vec<u8> {
    [&GREETING[..], &[5, 1, 0, 3, name.len() as u8], name.as_bytes(), &port.to_be_bytes()].concat()
}

/// The connection, and the code of the proxy's reply.
fn ask(lab: &Lab, name: &str, port: u16) -> (TcpStream, u8) {
    let (mut stream, mut replies) = (knock(lab, &handshake(name, port)), [0; 12]);
    stream.read_exact(&mut replies).unwrap();
    (stream, replies[3])
}

#[track_caller]
fn assert_echoes(mut stream: &TcpStream) {
    stream.write_all(b"hello\n").unwrap();
    assert_eq!(read_line(&mut stream), "hello");
}

#[track_caller]
fn assert_reset(mut stream: &TcpStream) {
    assert_eq!(stream.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[test]
fn curl_gets_a_page_through_socks_in_one_round_trip_and_the_capture_hides_it() {
    let web = service("80", "tcp:127.0.0.1:80");
    let pair = aliased(Lab::routed(1).unwrap(), &["web.test"], "", &web);
    let (_nginx, page, _socks) =
        (stock::nginx(&pair.lab), stock::page(&pair.lab), socks(&pair, &[]));
    let (hop, delay) = (pair.lab.hop(), Duration::from_millis(25));
    output(&mut pair.client.cli(&["lookup", "web.test"])).unwrap();
    assert_eq!(pair.server.count("tunnel_count"), 0);

    // By cause and effect, not by the clock: the page sets out while the client has heard nothing.
    hop.set(Faults { delay, to_client_blocked: true, ..Faults::default() });
    hop.start_capture();
    let fetched = std::thread::scope(|scope| {
        let fetch = || output(&mut curl(&pair.lab.client, &["-x", PROXY, "http://web.test/page"]));
        let fetched = scope.spawn(fetch);
        // Nothing else that the server sends to an address it has not validated is this long.
        let holds_page = |packet: &minimalt_lab::Captured| {
            !packet.to_server && (page.len()..1200).contains(&packet.payload.len())
        };
        wait_for("the page", || hop.captured().iter().any(holds_page)).unwrap();
        assert_eq!(pair.client.count("tunnels/0/bytes_received"), 0);
        hop.set(Faults { delay, ..Faults::default() });
        fetched.join().unwrap()
    });
    assert_eq!(fetched.unwrap(), page);
    assert_hidden(&pair.lab, &["attack at", "GET /page", "web.test", "nginx"]);
}

#[test]
fn first_bytes_through_socks_ride_in_the_first_packet() {
    let mut pair =
        aliased(Lab::routed(1).unwrap(), &["vm"], "", &service("90", "tcp:127.0.0.1:90"));
    let listener = pair.lab.server.enter(|| TcpListener::bind("127.0.0.1:90")).unwrap();
    let _socks = socks(&pair, &[]);
    output(&mut pair.client.cli(&["lookup", "vm"])).unwrap();
    pair.lab.hop().set(Faults { loss: 1.0, ..Faults::default() });
    pair.lab.hop().start_capture();
    let _caller = knock(&pair.lab, &[&handshake("vm", 90)[..], b"pay 5\n"].concat());
    wait_for("the first packet", || !pair.lab.hop().captured().is_empty()).unwrap();

    // The server gets that packet and no other.
    pair.client.process.kill();
    pair.lab.hop().set(Faults::default());
    pair.outsider().send(&pair.lab.hop().captured()[0].payload).unwrap();
    let mut served = listener.accept().unwrap().0;
    served.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(read_line(&mut served), "pay 5");
}

#[test]
fn socks_takes_addresses_keys_and_users_and_lets_the_server_speak_first() {
    let lab = direct();
    let user = keygen(&lab, "user.key");
    let private = format!("[service.90]\nto = 'tcp:127.0.0.1:90'\nallow = ['{user}']");
    let me = "[user.me]\nkey = 'user.key'\nuids = [0]";
    let pair = aliased(lab, &["10.0.0.5", "fd00::5"], me, &private);
    let listener = pair.lab.server.enter(|| TcpListener::bind("127.0.0.1:90")).unwrap();
    let _socks = socks(&pair, &["--user", "me"]);
    let v6 = "fd00::5".parse::<std::net::Ipv6Addr>().unwrap().octets();
    for opening in [
        [&GREETING[..], &[5, 1, 0, 1, 10, 0, 0, 5, 0, 90]].concat(),
        [&GREETING[..], &[5, 1, 0, 4], &v6, &[0, 90]].concat(),
        handshake(&pair.server.host(), 90),
    ] {
        let (mut caller, mut replies) = (knock(&pair.lab, &opening), [0; 12]);
        caller.read_exact(&mut replies).unwrap();
        assert_eq!(replies, [5, 0, 5, 0, 0, 1, 0, 0, 0, 0, 0, 0]);
        listener.accept().unwrap().0.write_all(b"welcome").unwrap();
        assert_eq!(read_rest(caller), b"welcome");
    }
    let elsewhere = pair.lab.client.enter(|| TcpStream::connect((minimalt_lab::CLIENT, 1080)));
    assert_eq!(elsewhere.unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn malformed_socks_requests_get_clear_errors_and_harm_nobody() {
    let pair = aliased(direct(), &["vm"], "", ECHO_SERVICE);
    let socks = socks(&pair, &[]);
    let (bystander, silent) = (ask(&pair.lab, "vm", 7).0, knock(&pair.lab, b""));
    let request = |rest: &[u8]| [&GREETING[..], rest].concat();
    let reply = |code| vec![5, 0, 5, code, 0, 1, 0, 0, 0, 0, 0, 0];
    for (opening, answer, logged) in [
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), vec![5, 0xff], "not SOCKS5 (its first byte is 71)"),
        (vec![4, 1, 0, 80, 10, 0, 0, 5, 0], vec![5, 0xff], "not SOCKS5 (its first byte is 4)"),
        (vec![5, 1, 2], vec![5, 0xff], "insists on a login"),
        (request(&[4, 1, 0, 1]), reply(1), "not of version 5"),
        (request(&[5, 3, 0, 1, 0, 0, 0, 0, 0, 0]), reply(7), "command 3 is not CONNECT"),
        (request(&[5, 1, 0, 9]), reply(8), "no address type 9"),
        (request(&[5, 1, 0, 3, 200, b'v']), vec![5, 0], "cut short"),
        (handshake("", 7), reply(1), "its name is empty"),
        (handshake("vm 7\nforged", 7), reply(1), "characters that no host's has"),
        (handshake("key@vm", 7), reply(2), "the key before the @ is wrong"),
        (handshake("stranger.test", 7), reply(2), "stranger.test port 7: it has no record"),
    ] {
        let stream = knock(&pair.lab, &opening);
        stream.shutdown(Shutdown::Write).unwrap();
        assert_eq!(read_rest(stream), answer, "{logged}");
        wait_for_log(&socks, logged);
        assert_echoes(&bystander);
    }
    assert_eq!(read_rest(silent), reply(1)[2..]);
    wait_for_log(&socks, "none came within 5s");
    assert!(!socks.log().contains("forged"));
    assert_echoes(&bystander);
}

#[test]
fn handshakes_past_the_limit_make_the_oldest_give_way() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let pair = aliased(direct(), &["vm"], "", ECHO_SERVICE);
    let socks = socks(&pair, &[]);
    let bystander = ask(&pair.lab, "vm", 7).0;
    assert_echoes(&bystander);
    let full = socks.descriptors() + 1024;
    let connect = |_| TcpStream::connect("127.0.0.1:1080").unwrap();
    let silent = pair.lab.client.enter(|| Vec::from_iter((0..1100).map(connect)));
    assert_echoes(&bystander);
    assert_echoes(&ask(&pair.lab, "vm", 7).0);
    wait_for("the log", || socks.log().contains("later programs came before it")).unwrap();
    assert!(socks.descriptors() <= full + 2);
    drop(silent);
}

#[test]
fn dead_target_is_a_reset_and_a_log_line_and_harms_nobody() {
    let services = service("90", "tcp:127.0.0.1:90") + ECHO_SERVICE;
    let pair = aliased(direct(), &["vm"], "", &services);
    let socks = socks(&pair, &[]);
    let bystander = ask(&pair.lab, "vm", 7).0;
    let dead = ["serve", "92", "--to", "tcp:127.0.0.1:90", "--allow", "anyone"];
    let serve = pair.server.background(&dead, "serving").unwrap();
    for (port, logged) in [
        (90, "vm port 90: refused: the server could not reach the service"),
        (91, "vm port 91: refused: the server offers no such service"),
        (92, "vm port 92: "),
    ] {
        let (stream, code) = ask(&pair.lab, "vm", port);
        assert_eq!(code, 0);
        assert_reset(&stream);
        wait_for_log(&socks, logged);
        assert_echoes(&bystander);
    }
    wait_for_log(&serve, "cannot reach tcp:127.0.0.1:90: Connection refused");
}

#[test]
fn psql_and_ssh_work_through_forward_and_the_capture_hides_them() {
    let services = service("db", "tcp:127.0.0.1:5432") + stock::SSH_SERVICE;
    let pair = aliased(Lab::routed(1).unwrap(), &["vm"], "", &services);
    let (_postgres, _sshd) = (stock::Postgres::start(&pair.lab), stock::sshd(&pair.lab));
    let _forwards = [("tcp:127.0.0.1:15432", "db"), ("tcp:127.0.0.1:2222", "ssh")]
        .map(|(at, to)| pair.client.background(&["forward", at, "vm", to], "forwarding").unwrap());
    pair.lab.hop().start_capture();

    let database = "host=127.0.0.1 port=15432 user=tester dbname=postgres sslmode=disable";
    let mut psql = pair.lab.client.command("psql");
    psql.args(["-XAt", database, "-c", "select upper('attack at dawn'), 6 * 7"]);
    assert_eq!(output(&mut psql).unwrap(), "ATTACK AT DAWN|42\n");

    // OpenSSH no longer waits for the server's banner, so this shows that it comes unasked.
    let mut mute = pair.lab.client.enter(|| TcpStream::connect("127.0.0.1:2222")).unwrap();
    assert!(read_line(&mut mute).starts_with("SSH-2.0-"));
    assert_eq!(
        output(&mut stock::ssh_with(&pair, "Port=2222", "echo $((6 * 7))")).unwrap(),
        "42\n"
    );
    assert_hidden(&pair.lab, &["attack at", "ATTACK AT", "tester", "SSH-2.0"]);
}

#[test]
fn mistaken_arguments_name_the_cause() {
    let lab = direct();
    for (arguments, cause) in [
        ("socks udp:127.0.0.1:1080", "takes streams"),
        ("socks tcp:192.0.2.1:1080", "cannot listen on tcp:192.0.2.1:1080"),
        ("socks tcp:127.0.0.1:0 --plain-fallback absent/seen", "cannot write absent/seen"),
        ("connect vm echo --max-delay 2s", "at most 1s"),
        ("forward tcp:127.0.0.1:0 vm echo --idle-timeout 1s", "only for a udp: listener"),
        ("gateway unix:gateway.sock", "nftables cannot redirect"),
        ("gateway --exit 10.0.0.0/8", "--allow"),
        ("gateway --exit 10.0.0.1/8 --allow anyone", "the network is 10.0.0.0/8"),
        ("gateway tcp:127.0.0.1:0 --via 10.0.0.0/8", "PREFIX=HOST"),
    ] {
        let mut command = lab.client.command(BINARY);
        let ran = run_with_input(command.current_dir(lab.path("")).args(arguments.split(' ')), b"");
        let message = String::from_utf8_lossy(&ran.stderr);
        assert!(!ran.status.success() && message.contains(cause), "{arguments}: {message}");
    }
}
