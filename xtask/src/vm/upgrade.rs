//! Upgrades the guest's package from an ssh login that the daemon itself carries.

use anyhow::{Context, Result, ensure};
use minimalt_lab::{Daemon, Lab};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::Stdio;

const LAST_WORDS: &str = "the login is alive";

pub fn within_a_login(lab: &Lab, binary: &Path, client: &Daemon, host: &str) -> Result<()> {
    let mut ssh = lab.client.command("timeout");
    ssh.args(["300", "ssh", "-F", "none", "-oBatchMode=yes", "-oLogLevel=error"]);
    ssh.args(["-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null"]);
    ssh.arg(format!("-oProxyCommand='{}' connect {host} ssh", binary.display()));
    ssh.env("MINIMALT_SOCKET", &client.socket).arg("-i").arg(lab.path("user"));
    ssh.args(["root@guest", "sh /etc/upgrade.sh 2>&1"]);
    let mut ssh = ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut typed, shown) = ssh.stdin.take().zip(ssh.stdout.take()).context("ssh has no pipes")?;
    let mut transcript = String::new();
    for line in BufReader::new(shown).lines() {
        let line = line?;
        if line.starts_with("upgraded") {
            writeln!(typed, "{LAST_WORDS}")?;
        }
        transcript += &(line + "\n");
    }
    let is_whole = ssh.wait()?.success() && transcript.trim_end().ends_with(LAST_WORDS);
    ensure!(is_whole, "the upgrade failed, or ended the login:\n{transcript}");
    println!("One ssh login outlived an upgrade that failed, and then one that took over.");
    Ok(())
}
