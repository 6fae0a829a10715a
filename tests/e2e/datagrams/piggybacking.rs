//! `max_delay`: small messages wait to share a packet. The simulator counts the packets saved.

use super::*;
use std::io::Read;
use std::net::TcpStream;
use std::time::Instant;

const DELAY: Duration = Duration::from_millis(300);

#[test]
fn delayed_messages_of_a_hundred_connections_all_arrive() {
    let pair = Pair::routed(Datapath::Xdp);
    let mut offer = pair.server.api("LISTEN sink allow=anyone\n").unwrap();
    expect_ok(&mut offer);
    let open = |_| {
        let mut ours = pair.connect("sink max_delay=5ms", b"");
        let mut theirs = pair.server.api("ACCEPT sink\n").unwrap();
        expect_ok(&mut theirs);
        expect_ok(&mut ours);
        (ours, theirs)
    };
    let mut connections = Vec::from_iter((0..100).map(open));
    let messages = Vec::from_iter((0..20).map(|round| [round; 20]));
    for message in &messages {
        connections.iter_mut().for_each(|(ours, _)| ours.write_all(message).unwrap());
    }
    for (_, theirs) in &mut connections {
        let mut received = [0; 20 * 20];
        theirs.read_exact(&mut received).unwrap();
        assert_eq!(received, messages.as_flattened());
    }
}

/// A busy machine can only make a message later, so a least delay is safe to assert.
fn expect_delayed_echo(mut stream: impl Read + Write) {
    let mut round_trip = || {
        let started = Instant::now();
        stream.write_all(b"hello\n").unwrap();
        assert_eq!(read_line(&mut stream), "hello");
        started.elapsed()
    };
    // The first messages may leave early, in the packets that open the tunnel.
    wait_for("a message to be held back", || round_trip() >= DELAY * 9 / 10).unwrap();
}

#[test]
fn max_delay_of_the_api_and_of_each_command_holds_a_lone_message_back() {
    let pair = aliased(direct(), &["vm"], "", "");
    expect_delayed_echo(pair.open("max_delay=300ms"));
    let echo = format!("unix:{}", pair.lab.path("echo.sock").display());
    let serve = ["serve", "slow", "--to", &echo, "--allow", "anyone", "--max-delay", "300ms"];
    let _serve = pair.server.background(&serve, "serving").unwrap();
    for arguments in [&["slow"][..], &["echo", "--max-delay", "300ms"]] {
        let _forward = forward(&pair, "tcp:127.0.0.1:91", arguments);
        expect_delayed_echo(pair.lab.client.enter(|| TcpStream::connect("127.0.0.1:91")).unwrap());
    }
}
