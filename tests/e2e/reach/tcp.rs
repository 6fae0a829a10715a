//! `listen_tcp`, on a host with a public address.

use super::*;
use minimalt_lab::{PATIENCE, output};
use std::net::TcpStream;

const HOST: &str = "198.18.3.2:7400";

#[test]
fn client_uses_tcp_while_udp_is_blocked_and_unless_told_not_to() {
    let world = World::new(Nat::BlocksUdp, Nat::None);
    let host =
        world.keyed(&world.lab.server, "host", "listen_tcp = ':7400'\npuzzle.mode = 'always'");
    let (client, place) = (world.client(""), format!("{}@{HOST}", host.key));
    let strict = Daemon::start(
        &world.lab,
        &world.lab.client,
        BINARY,
        "strict",
        "tcp_fallback = false\nconnect_timeout = '2s'",
    )
    .unwrap();
    expect_error(
        &mut strict.cli(&["ping", "-c1", &place]),
        &["Tried 198.18.3.2:7400 (UDP: no answer)"],
    );
    assert!(output(&mut client.cli(&["ping", "-c1", &place])).unwrap().contains("by TCP"));
    transfer(&open(&client, &place), 8 << 20, || {
        expect_path(&client, &host, "tcp");
        world.near.unblock().unwrap();
        expect_path(&client, &host, "direct");
    });
}

#[test]
fn command_with_no_daemon_says_goodbye_over_tcp() {
    let world = World::new(Nat::BlocksUdp, Nat::None);
    let host = world.keyed(&world.lab.server, "host", "listen_tcp = ':7400'\nidle_timeout = '1h'");
    let mut connect = world.lab.client.command(BINARY);
    connect
        .args(["connect", "--key"])
        .arg(world.lab.path("host.key"))
        .args([&format!("{}@{HOST}", host.key), "echo"]);
    assert_eq!(run_with_input(&mut connect, b"hello").stdout, b"hello");
    wait_for("the tunnel to end", || host.count("tunnel_count") == 0).unwrap();
}

#[test]
fn strangers_are_closed_and_one_address_cannot_take_every_connection() {
    let world = World::new(Nat::BlocksUdp, Nat::None);
    let host = world.keyed(&world.lab.server, "host", "listen_tcp = ':7400'");
    let connect = |opening: &[u8]| {
        let mut stream = TcpStream::connect(HOST).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let _ = stream.write_all(opening);
        stream
    };
    let openings =
        [&b""[..], b"GET / HTTP/1.1\r\n", b"MLT\0\x1c\xe8\xff\xff", b"MLT\0\x1c\xe8\0\x01x"];
    let strangers =
        world.relay_host.enter(|| Vec::from_iter(openings.repeat(150).into_iter().map(connect)));
    assert!(host.count("tcp_connections") <= 256);
    check_echo(&world.client(""), &format!("{}@{HOST}", host.key), "");
    for mut stream in strangers {
        let end = stream.read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(end, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
    }
    wait_for("the count", || host.count("counters/tcp_refused") == 600).unwrap();
}
