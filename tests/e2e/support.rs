use minimalt_lab::{Daemon, Datapath, Echo, Lab, Offloads, PORT, SERVER, wait_for};
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, UdpSocket};
use std::os::unix::net::UnixStream;
use std::process::{Command, Output, Stdio};

pub const BINARY: &str = env!("CARGO_BIN_EXE_minimalt");

/// Runs each named function once on native XDP and once on UDP.
macro_rules! on_both_datapaths {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            fn xdp() {
                super::$name(minimalt_lab::Datapath::Xdp);
            }

            #[test]
            fn udp() {
                super::$name(minimalt_lab::Datapath::Udp);
            }
        }
    )*};
}
pub(crate) use on_both_datapaths;

/// Two daemons, and an `echo` service on the server.
pub struct Pair {
    pub client: Daemon,
    pub server: Daemon,
    pub echo: Echo,
    pub lab: Lab,
}

impl Pair {
    pub fn direct(datapath: Datapath) -> Self {
        Self::start(direct(), datapath, "", "")
    }

    pub fn routed(datapath: Datapath) -> Self {
        Self::start(Lab::routed(1).unwrap(), datapath, "", "")
    }

    pub fn start(lab: Lab, datapath: Datapath, client: &str, server: &str) -> Self {
        let (echo, datapath) = (Echo::start(lab.path("echo.sock")).unwrap(), datapath.config());
        let server =
            Daemon::server(&lab, BINARY, &format!("{datapath}{server}\n{}", echo.config()))
                .unwrap();
        let client = Daemon::client(&lab, BINARY, &format!("{datapath}{client}")).unwrap();
        Self { client, server, echo, lab }
    }

    /// `rest` is the service and any options.
    pub fn connect(&self, rest: &str, first: &[u8]) -> UnixStream {
        self.client
            .api([format!("CONNECT {} {rest}\n", self.server.host()).as_bytes(), first].concat())
            .unwrap()
    }

    /// A connection to `echo` that has been accepted.
    pub fn open(&self, options: &str) -> UnixStream {
        let mut stream = self.connect(&format!("echo {options}"), b"");
        expect_ok(&mut stream);
        stream
    }

    pub fn check_echo(&self) {
        check_echo(&self.client, &self.server.host(), "");
    }

    pub fn transfer(&self, len: usize) {
        transfer(&self.open(""), len, || {});
    }

    /// A socket of the client's host that is not the daemon's.
    pub fn outsider(&self) -> UdpSocket {
        let socket = self.lab.client.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
        socket.connect(SocketAddr::from((SERVER, PORT))).unwrap();
        socket
    }
}

pub fn direct() -> Lab {
    Lab::direct(Offloads::Wire, 1).unwrap()
}

pub fn read_line(stream: &mut impl Read) -> String {
    let (mut line, mut byte) = (Vec::new(), [0]);
    while stream.read(&mut byte).unwrap() == 1 && byte != *b"\n" {
        line.push(byte[0]);
    }
    String::from_utf8(line).unwrap()
}

#[track_caller]
pub fn expect_ok(stream: &mut impl Read) -> String {
    let line = read_line(stream);
    assert!(line.starts_with("OK"), "{line}");
    line
}

pub fn field<'a>(line: &'a str, key: &str) -> &'a str {
    line.split(' ').find_map(|word| word.strip_prefix(key)?.strip_prefix('=')).unwrap()
}

pub fn read_rest(mut stream: impl Read) -> Vec<u8> {
    let mut rest = Vec::new();
    stream.read_to_end(&mut rest).unwrap();
    rest
}

#[track_caller]
pub fn check_echo(client: &Daemon, host: &str, options: &str) {
    let mut stream = client.api(format!("CONNECT {host} echo {options}\nhello")).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    expect_ok(&mut stream);
    assert_eq!(read_rest(stream), b"hello");
}

/// For tests that count rekeys or follow an ID, since each post-quantum exchange ends in a rekey.
pub const NO_OWN_REKEYS: &str = "post_quantum = 'off'\n";

#[track_caller]
pub fn check_still_echoes(mut stream: &UnixStream) {
    let mut answer = [0; 5];
    stream.write_all(b"again").unwrap();
    stream.read_exact(&mut answer).unwrap();
    assert_eq!(&answer, b"again");
}

pub fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::fill(&mut bytes);
    bytes
}

/// Sends `len` random bytes through an echo and compares what comes back. `midway` runs once half of
/// them have, with the rest in flight.
pub fn transfer(stream: &UnixStream, len: usize, midway: impl FnOnce()) {
    let (sent, mut reader, mut writer) = (random_bytes(len), stream, stream);
    let mut received = vec![0; len / 2];
    std::thread::scope(|scope| {
        scope.spawn(|| {
            writer.write_all(&sent).and_then(|()| writer.shutdown(Shutdown::Write)).unwrap()
        });
        reader.read_exact(&mut received).unwrap();
        midway();
        reader.read_to_end(&mut received).unwrap();
    });
    assert_eq!(received.len(), len);
    assert!(received == sent, "the bytes differ");
}

pub fn frame(kind: u8, function: u16, payload: &[u8]) -> Vec<u8> {
    [&[kind][..], &function.to_be_bytes(), &(payload.len() as u32).to_be_bytes(), payload].concat()
}

pub fn read_frame(stream: &mut impl Read) -> (u8, u16, Vec<u8>) {
    let mut header = [0; 7];
    stream.read_exact(&mut header).unwrap();
    let mut payload = vec![0; u32::from_be_bytes(header[3..].try_into().unwrap()) as usize];
    stream.read_exact(&mut payload).unwrap();
    (header[0], u16::from_be_bytes([header[1], header[2]]), payload)
}

pub fn run_with_input(command: &mut Command, input: &[u8]) -> Output {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stdin = child.stdin.take().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || drop(stdin.write_all(input)));
        child.wait_with_output().unwrap()
    })
}

/// The command must fail, and its message must hold each of `parts`.
#[track_caller]
pub fn expect_error(command: &mut Command, parts: &[&str]) -> String {
    let output = run_with_input(command, b"");
    let message = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(1), "{message}");
    assert!(parts.iter().all(|part| message.contains(part)), "expected {parts:?} in: {message}");
    message
}

pub fn keygen(lab: &Lab, name: &str) -> String {
    minimalt_lab::output(Command::new(BINARY).arg("keygen").arg(lab.path(name)))
        .unwrap()
        .trim()
        .into()
}

pub fn contains(haystack: &[u8], needle: &[u8]) -> bool {
    haystack.windows(needle.len()).any(|window| window[0] == needle[0] && window == needle)
}

/// A script that runs the binary under `prefix`.
pub fn wrapped_binary(lab: &Lab, prefix: &str) -> std::path::PathBuf {
    let (path, script) =
        (lab.path("wrapper"), format!("#!/bin/sh\nexec {prefix} {BINARY} \"$@\"\n"));
    // Written by another process, or a child that another test forks could hold it open and busy.
    let mut write = Command::new("sh");
    write.args(["-ec", "cat > \"$0\"; chmod +x \"$0\""]).arg(&path);
    assert!(run_with_input(&mut write, script.as_bytes()).status.success());
    path
}

#[track_caller]
pub fn expect_log(daemon: &Daemon, parts: &[&str]) {
    let has_line =
        || daemon.process.log().lines().any(|line| parts.iter().all(|part| line.contains(part)));
    assert!(wait_for("a log line", has_line).is_ok(), "no line has {parts:?}");
}
