//! Commands with no root, no daemon and no configuration.

use crate::stock::{self, wait_for_log};
use crate::support::*;
use minimalt_lab::{Lab, Namespace, Process, SERVER, Signal, output, wait_for};
use nix::sys::signal::kill;
use nix::unistd::Pid;
use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

const NOBODY: u32 = 65_534;

/// A lab whose `home` belongs to a user with no privileges, and has the binary.
fn lab() -> Lab {
    let lab = direct();
    fs::set_permissions(lab.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    fs::create_dir(lab.path("home")).unwrap();
    chown(lab.path("home"), Some(NOBODY), Some(NOBODY)).unwrap();
    output(Command::new("cp").arg(BINARY).arg(lab.path("home"))).unwrap();
    lab
}

/// What runs `line` as that user.
fn as_user(lab: &Lab, line: &str) -> String {
    let home = lab.path("home").display().to_string();
    format!(
        "setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups --pdeathsig KILL env -i -C {home} HOME={home} PATH={home} {line}"
    )
}

fn command(lab: &Lab, namespace: &Namespace, line: &str) -> Command {
    let mut command = namespace.command("env");
    command.args(as_user(lab, line).split(' '));
    command
}

fn start(lab: &Lab, namespace: &Namespace, line: &str, ready: &str) -> Process {
    let log = lab.path(&format!("{}.log", fastrand::u64(..)));
    let process = Process::spawn(&mut command(lab, namespace, line), &log).unwrap();
    wait_for_log(&process, ready);
    process
}

/// Returns it with the command that it prints.
fn serve(lab: &Lab, arguments: &str) -> (Process, String) {
    let server = start(lab, &lab.server, &format!("minimalt serve {arguments}"), "serving");
    let printed = server.log().lines().find(|line| line.starts_with("minimalt ")).unwrap().into();
    (server, printed)
}

#[test]
fn ssh_logs_in_with_the_command_that_serve_prints() {
    let lab = lab();
    let _sshd = stock::sshd(&lab);
    let arguments = "ssh --to tcp:127.0.0.1:22 --allow anyone --key k";
    let (mut server, printed) = serve(&lab, arguments);
    let mut ssh =
        stock::ssh_from(&lab, &format!("ProxyCommand={}", as_user(&lab, &printed)), "cat");
    let input = random_bytes(3 << 20);
    let login = run_with_input(&mut ssh, &input);
    assert!(
        login.status.success() && login.stdout == input,
        "{}",
        String::from_utf8_lossy(&login.stderr)
    );

    let (_second, elsewhere) = serve(&lab, arguments);
    assert_ne!(elsewhere, printed, "the usual port is taken");
    server.signal(Signal::SIGINT);
    assert!(server.wait().unwrap().success());
    assert_eq!(serve(&lab, arguments).1, printed);
}

#[test]
fn every_calling_command_works_alone_with_a_key_or_the_users_configuration() {
    let lab = lab();
    let (_nginx, page) = (stock::nginx(&lab), stock::page(&lab));
    let run = |line: &str| command(&lab, &lab.client, line);
    let alice = output(&mut run("minimalt keygen alice.key")).unwrap();
    let (_server, printed) =
        serve(&lab, &format!("80 --to tcp:127.0.0.1:80 --allow {} --key k", alice.trim()));
    let host = printed.split(' ').nth(2).unwrap();
    assert!(
        output(&mut run(&format!("minimalt ping -c 1 {host}")))
            .unwrap()
            .contains(&SERVER.to_string())
    );
    expect_error(&mut run(&printed), &["does not allow this user"]);
    expect_error(&mut run(&format!("{printed} --key missing")), &["cannot open missing"]);
    let fetched = run_with_input(&mut run(&format!("{printed} --key alice.key")), b"GET /page\r\n");
    assert!(
        fetched.status.success() && fetched.stdout == page.as_bytes() && fetched.stderr.is_empty()
    );

    // The settings of a server are for the daemon, and are passed over.
    let config = format!(
        "key = 'gone.key'\nlisten = ':1'\ninterface = 'eth9'\ndatapath = 'xdp'\n\
         user.alice = {{ key = '~/alice.key', uids = {NOBODY} }}\nhost.web = {{ address = '{host}', user = 'alice' }}"
    );
    fs::create_dir_all(lab.path("home/.config/minimalt")).unwrap();
    fs::write(lab.path("home/.config/minimalt/minimalt.toml"), config).unwrap();
    assert!(output(&mut run("minimalt lookup web")).unwrap().contains(&host[..52]));
    let _forward =
        start(&lab, &lab.client, "minimalt forward tcp:127.0.0.1:8080 web 80", "forwarding");
    let _socks = start(&lab, &lab.client, "minimalt socks tcp:127.0.0.1:1080", "SOCKS5");
    for arguments in [
        &["http://127.0.0.1:8080/page"][..],
        &["-x", "socks5h://127.0.0.1:1080", "http://web/page"],
    ] {
        assert_eq!(output(&mut stock::curl(&lab.client, arguments)).unwrap(), page);
    }
    for needs_daemon in ["minimalt status", "minimalt lookup web --socket none"] {
        expect_error(&mut run(needs_daemon), &["cannot reach the daemon"]);
    }
    let offer = "web --to tcp:127.0.0.1:80 --allow anyone";
    expect_error(
        &mut run(&format!("minimalt serve {offer}")),
        &["--key", "cannot reach the daemon"],
    );
    // A server has no use for the users.
    fs::remove_file(lab.path("home/alice.key")).unwrap();
    serve(&lab, &format!("{offer} --key other"));
}

#[test]
fn signal_ends_a_commands_connections_at_the_peer_unless_it_is_ignored() {
    let lab = lab();
    // Or a closed port would tell the peer.
    let rule = "add table ip t; add chain ip t c { type filter hook input priority 0; }; \
                add rule ip t c ip protocol icmp drop";
    lab.server.run(&format!("nft '{rule}'")).unwrap();
    lab.client.run(&format!("nft '{rule}'")).unwrap();
    let backend = lab.server.enter(|| TcpListener::bind("127.0.0.1:80")).unwrap();
    let (mut server, printed) = serve(&lab, "web --to tcp:127.0.0.1:80 --allow anyone --key k");
    let call = |prefix: &str| {
        let mut command = command(&lab, &lab.client, &format!("{prefix}{printed}"));
        let mut client = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (mut stream, _) = backend.accept().unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
        stream.write_all(b"x").unwrap();
        client.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        client.stdin.as_mut().unwrap().write_all(b"x").unwrap();
        stream.read_exact(&mut [0]).unwrap();
        (client, stream)
    };
    let send = |client: &Child, signal| kill(Pid::from_raw(client.id() as i32), signal).unwrap();
    for signal in [Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM] {
        let (mut client, mut stream) = call("/usr/bin/env --default-signal ");
        send(&client, signal);
        assert_eq!(stream.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert_eq!(client.wait().unwrap().signal(), Some(signal as i32));
    }

    let (mut client, mut stream) = call("/usr/bin/env --ignore-signal=HUP ");
    send(&client, Signal::SIGHUP);
    let mut input = client.stdin.take().unwrap();
    input.write_all(b"x").unwrap();
    stream.read_exact(&mut [0]).unwrap();
    server.signal(Signal::SIGHUP);
    server.wait().unwrap();
    wait_for("the caller to be reset", || client.try_wait().unwrap().is_some()).unwrap();
    assert_eq!(client.wait().unwrap().code(), Some(1));
}

#[test]
fn no_other_process_can_use_a_commands_own_daemon() {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixStream};
    let lab = lab();
    let _server = serve(&lab, "web --to tcp:127.0.0.1:80 --allow anyone --key k");
    let sockets = lab.server.run("cat /proc/net/unix").unwrap();
    let name = sockets.split_whitespace().find_map(|word| word.strip_prefix("@minimalt-")).unwrap();
    let address = SocketAddr::from_abstract_name(format!("minimalt-{name}")).unwrap();
    let mut stream = lab.server.enter(|| UnixStream::connect_addr(&address)).unwrap();
    let _ = stream.write_all(b"STATUS\n");
    assert!(!matches!(stream.read(&mut [0]), Ok(1)));
}
