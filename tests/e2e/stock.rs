//! Debian's own servers, started inside the lab, and their clients.

use crate::support::{BINARY, Pair, contains};
use minimalt_lab::{Daemon, Datapath, Echo, Lab, Namespace, Process, Signal, output, wait_for};
use std::fs;
use std::net::TcpStream;
use std::process::Command;

fn wait_for_port(namespace: &Namespace, port: u16) {
    wait_for("a server to listen", || {
        namespace.enter(|| TcpStream::connect(("127.0.0.1", port)).is_ok())
    })
    .unwrap();
}

/// Serves the lab's folder on port 80 of the server's loopback, and with PROXY on port 81.
pub fn nginx(lab: &Lab) -> Process {
    nginx_in(lab, &lab.server, "127.0.0.1:80")
}

/// `listen` is nginx's directive, and must cover port 80 of the loopback.
pub fn nginx_in(lab: &Lab, namespace: &Namespace, listen: &str) -> Process {
    let folder = lab.path("").display().to_string();
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {folder}tmp;"));
    let config = format!(
        "daemon off; master_process off; pid {folder}nginx.pid; events {{}}
         http {{ {} access_log off; sendfile on;
           server {{ listen {listen}; root {folder}; }}
           server {{ listen 127.0.0.1:81 proxy_protocol; return 200 $proxy_protocol_addr; }} }}",
        temporary.concat()
    );
    fs::write(lab.path("nginx.conf"), config).unwrap();
    let mut command = namespace.command("nginx");
    let nginx = Process::spawn(
        command.args(["-e", "stderr", "-c"]).arg(lab.path("nginx.conf")),
        &lab.path("nginx.log"),
    )
    .unwrap();
    wait_for_port(namespace, 80);
    nginx
}

pub const SSH_SERVICE: &str = "[service.ssh]\nto = 'tcp:127.0.0.1:22'\nallow = ['anyone']\n";

pub fn sshd(lab: &Lab) -> Process {
    for key in ["ssh_host", "ssh_user"] {
        output(
            Command::new("ssh-keygen")
                .args(["-q", "-t", "ed25519", "-N", "", "-f"])
                .arg(lab.path(key)),
        )
        .unwrap();
    }
    let folder = lab.path("").display().to_string();
    let config = format!(
        "ListenAddress 127.0.0.1\nHostKey {folder}ssh_host\nAuthorizedKeysFile {folder}ssh_user.pub\n\
         StrictModes no\nPidFile none\nUsePAM yes\n"
    );
    fs::write(lab.path("sshd_config"), config).unwrap();
    // sshd wants /run/sshd, so it gets a /run of its own.
    let line = format!(
        "mount -t tmpfs none /run; mkdir /run/sshd; exec /usr/sbin/sshd -D -e -f {folder}sshd_config"
    );
    let sshd = Process::spawn(
        lab.server.command("unshare").args(["--mount", "sh", "-ec", &line]),
        &lab.path("sshd.log"),
    )
    .unwrap();
    wait_for_port(&lab.server, 22);
    sshd
}

pub fn ssh(pair: &Pair, remote_command: &str) -> Command {
    let proxy = format!("ProxyCommand={} connect {} ssh", BINARY, pair.server.host());
    ssh_with(pair, &proxy, remote_command)
}

/// `way` is the option that says how to reach the server.
pub fn ssh_with(pair: &Pair, way: &str, remote_command: &str) -> Command {
    let mut ssh = ssh_from(&pair.lab, way, remote_command);
    ssh.env("MINIMALT_SOCKET", &pair.client.socket);
    ssh
}

pub fn ssh_from(lab: &Lab, way: &str, remote_command: &str) -> Command {
    let mut ssh = lab.client.command("ssh");
    ssh.args(["-F", "none", "-o", way, "-i"]).arg(lab.path("ssh_user"));
    ssh.args([
        "-oBatchMode=yes",
        "-oStrictHostKeyChecking=no",
        "-oUserKnownHostsFile=/dev/null",
        "root@127.0.0.1",
        remote_command,
    ]);
    ssh
}

/// It takes no proxy or other setting from this machine.
pub fn curl(namespace: &Namespace, arguments: &[&str]) -> Command {
    let mut curl = namespace.command("env");
    curl.args(["-i", "curl", "-q", "-sS", "-g", "-m", "60"]).args(arguments);
    curl
}

/// A page for nginx to serve as `/page`. Returns its text.
pub fn page(lab: &Lab) -> String {
    let text = "attack at dawn ".repeat(40);
    fs::write(lab.path("page"), &text).unwrap();
    text
}

/// The hop's capture must have carried data, and show none of `secrets`.
#[track_caller]
pub fn assert_hidden(lab: &Lab, secrets: &[&str]) {
    let seen = Vec::from_iter(lab.hop().captured().into_iter().flat_map(|packet| packet.payload));
    assert!(seen.len() > 1200, "the capture has only {} bytes", seen.len());
    for secret in secrets {
        assert!(!contains(&seen, secret.as_bytes()), "{secret:?} is in the capture");
    }
}

/// A change of user clears the signal that ends a child with its test, so it is set again.
pub const AS_NOBODY: [&str; 5] =
    ["--reuid=65534", "--regid=65534", "--clear-groups", "--pdeathsig", "KILL"];

/// A new cluster on port 5432 of the server's loopback, whose superuser is `tester`.
pub struct Postgres(Process);

impl Postgres {
    pub fn start(lab: &Lab) -> Self {
        let versions = fs::read_dir("/usr/lib/postgresql").expect("postgresql is installed");
        let folders = versions.map(|version| version.unwrap().path().join("bin"));
        let programs = folders.filter(|folder| folder.join("initdb").exists()).max().unwrap();
        let cluster = lab.path("cluster");
        fs::create_dir(&cluster).unwrap();
        std::os::unix::fs::chown(&cluster, Some(65534), None).unwrap();
        let command = |program| {
            let mut command = lab.server.command("setpriv");
            command.args(AS_NOBODY).arg(programs.join(program)).arg("-D").arg(&cluster);
            command.current_dir(&cluster);
            command
        };
        output(command("initdb").args(["-U", "tester", "-A", "trust", "--no-sync", "--no-locale"]))
            .unwrap();
        let options = ["-h", "127.0.0.1", "-p", "5432", "-k", "", "-F"];
        let server = Process::spawn(command("postgres").args(options), &lab.path("postgres.log"));
        let server = Self(server.unwrap());
        wait_for("PostgreSQL", || server.0.log().contains("ready to accept connections")).unwrap();
        server
    }
}

impl Drop for Postgres {
    /// Killed outright, it would leave its shared memory behind.
    fn drop(&mut self) {
        self.0.signal(Signal::SIGINT);
        let _ = self.0.wait();
    }
}

/// Knows only that `hidden.test` is 192.0.2.7, on port 53 of the server's loopback.
pub fn dnsmasq(lab: &Lab) -> Process {
    let mut command = lab.server.command("dnsmasq");
    command.args(["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts"]);
    command.args([
        "--listen-address=127.0.0.1",
        "--bind-interfaces",
        "--address=/hidden.test/192.0.2.7",
    ]);
    let dnsmasq = Process::spawn(&mut command, &lab.path("dnsmasq.log")).unwrap();
    wait_for_log(&dnsmasq, "started");
    dnsmasq
}

#[track_caller]
pub fn wait_for_log(process: &Process, text: &str) {
    wait_for(text, || process.log().contains(text)).unwrap();
}

/// A pair whose client knows the server by each of `aliases`.
pub fn aliased(lab: Lab, aliases: &[&str], client: &str, server: &str) -> Pair {
    let echo = Echo::start(lab.path("echo.sock")).unwrap();
    let config = format!("{}{server}\n{}", Datapath::Xdp.config(), echo.config());
    let server = Daemon::server(&lab, BINARY, &config).unwrap();
    let table = |alias| format!("\n[host.'{alias}']\naddress = '{}'", server.host());
    let config = client.to_owned() + &String::from_iter(aliases.iter().map(table));
    Pair { client: Daemon::client(&lab, BINARY, &config).unwrap(), server, echo, lab }
}

/// The table that offers `target` to anyone.
pub fn service(name: &str, target: &str) -> String {
    format!("[service.{name}]\nto = '{target}'\nallow = ['anyone']\n")
}
