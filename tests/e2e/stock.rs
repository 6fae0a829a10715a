//! Debian's own servers, started inside the lab.

use crate::support::Pair;
use minimalt_lab::{Lab, Process, output, wait_for};
use std::fs;
use std::net::TcpStream;
use std::process::Command;

fn wait_for_port(lab: &Lab, port: u16) {
    wait_for("a server to listen", || {
        lab.server.enter(|| TcpStream::connect(("127.0.0.1", port)).is_ok())
    })
    .unwrap();
}

/// Serves the lab's folder on port 80 of the server's loopback, and with PROXY on port 81.
pub fn nginx(lab: &Lab) -> Process {
    let folder = lab.path("").display().to_string();
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {folder}tmp;"));
    let config = format!(
        "daemon off; master_process off; pid {folder}nginx.pid; events {{}}
         http {{ {} access_log off; sendfile on;
           server {{ listen 127.0.0.1:80; root {folder}; }}
           server {{ listen 127.0.0.1:81 proxy_protocol; return 200 $proxy_protocol_addr; }} }}",
        temporary.concat()
    );
    fs::write(lab.path("nginx.conf"), config).unwrap();
    let mut command = lab.server.command("nginx");
    let nginx = Process::spawn(
        command.args(["-e", "stderr", "-c"]).arg(lab.path("nginx.conf")),
        &lab.path("nginx.log"),
    )
    .unwrap();
    wait_for_port(lab, 80);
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
    wait_for_port(lab, 22);
    sshd
}

pub fn ssh(pair: &Pair, remote_command: &str) -> Command {
    let proxy =
        format!("ProxyCommand={} connect {} ssh", crate::support::BINARY, pair.server.host());
    let mut ssh = pair.lab.client.command("ssh");
    ssh.env("MINIMALT_SOCKET", &pair.client.socket)
        .args(["-F", "none", "-o", &proxy, "-i"])
        .arg(pair.lab.path("ssh_user"));
    ssh.args([
        "-oBatchMode=yes",
        "-oStrictHostKeyChecking=no",
        "-oUserKnownHostsFile=/dev/null",
        "root@server",
        remote_command,
    ]);
    ssh
}
