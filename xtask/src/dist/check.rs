//! Runs what was installed, in the lab. This machine's own files and services are left as they are.

use super::{Way, copy};
use anyhow::{Context, Result, ensure};
use minimalt_lab::{Daemon, Datapath, Echo, Lab, Offloads, Process, output, wait_for};
use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

const TRANSFER_BYTES: usize = 32 << 20;
const UNIT: &str = include_str!("../../../packaging/minimalt.service");

/// This system under an overlay in memory, without the checkout, and with a `/run` in which no
/// systemd is to be found. The mounts end with the process that holds them.
const SCRATCH_SYSTEM: &str = r#"
    lab=$0 checkout=$1 root=$0/scratch/root
    mkdir "$lab/scratch"; mount -t tmpfs none "$lab/scratch"; cd "$lab/scratch"
    mkdir root upper work
    mount -t overlay none -o lowerdir=/,upperdir=upper,workdir=work root
    for folder in /dev /proc /sys; do mount --rbind $folder "$root$folder"; done
    mkdir -p "$root$lab" "$root$checkout"
    mount --bind "$lab" "$root$lab"
    mount -t tmpfs none "$root/run"; mount -t tmpfs none "$root$checkout"
    echo mounted; exec sleep 600
"#;

/// Sends `request` to a service, and returns all that it answers.
pub fn call(client: &Daemon, host: &str, service: &str, request: &[u8]) -> Result<Vec<u8>> {
    let stream = client.api(format!("CONNECT {host} {service}\n"))?;
    let (mut reader, mut line, mut answer) = (BufReader::new(&stream), String::new(), Vec::new());
    reader.read_line(&mut line)?;
    ensure!(line.starts_with("OK"), "{service}: {line}");
    std::thread::scope(|scope| {
        scope
            .spawn(|| (&stream).write_all(request).and_then(|()| stream.shutdown(Shutdown::Write)));
        reader.read_to_end(&mut answer)
    })?;
    Ok(answer)
}

pub fn check_echo(client: &Daemon, host: &str, len: usize) -> Result<()> {
    let mut sent = vec![0; len];
    fastrand::fill(&mut sent);
    let back = call(client, host, "echo", &sent)?;
    ensure!(back == sent, "{len} bytes were sent, and {} that differ came back", back.len());
    println!("{} MiB went there and back intact.", len >> 20);
    Ok(())
}

/// Makes a script that runs `program` with the script's arguments.
pub(super) fn write_script(path: &Path, program: &str) -> Result<()> {
    fs::write(path, format!("#!/bin/sh\nexec {program} \"$@\"\n"))?;
    Ok(fs::set_permissions(path, Permissions::from_mode(0o755))?)
}

fn transfer(lab: &Lab, binary: &Path) -> Result<()> {
    let (echo, xdp) = (Echo::start(lab.path("echo.sock"))?, Datapath::Xdp.config());
    fs::set_permissions(lab.path("echo.sock"), Permissions::from_mode(0o666))?;
    let server = Daemon::server(lab, binary, &format!("{xdp}{}", echo.config()))?;
    check_echo(&Daemon::client(lab, binary, &xdp)?, &server.host(), TRANSFER_BYTES)?;
    ensure!(server.count("gate/steered") > 0, "the gate saw nothing");
    Ok(())
}

struct ScratchSystem {
    holder: Process,
    root: PathBuf,
}

impl ScratchSystem {
    fn mount(lab: &Lab) -> Result<Self> {
        let mut unshare = lab.server.command("unshare");
        unshare.args(["--mount", "--propagation", "private", "sh", "-ec", SCRATCH_SYSTEM]);
        unshare.arg(lab.path("")).arg(crate::repository());
        let mut holder = Process::spawn(&mut unshare, &lab.path("scratch.log"))?;
        wait_for("the overlay", || holder.has_exited() || holder.log().contains("mounted\n"))?;
        ensure!(!holder.has_exited(), "cannot mount an overlay: {}", holder.log());
        Ok(Self { holder, root: lab.path("scratch/root") })
    }

    /// A shell prefix that runs a command inside.
    fn inside(&self) -> String {
        format!("nsenter --target {} --mount chroot '{}'", self.holder.id(), self.root.display())
    }

    /// With what it prints as errors, too.
    fn run(&self, line: &str) -> Result<String> {
        let script =
            format!("PATH=/usr/sbin:/usr/bin:/sbin:/bin {} sh -ec \"$0\" 2>&1", self.inside());
        let done = Command::new("sh").args(["-c", &script, line]).output()?;
        let said = String::from_utf8_lossy(&done.stdout).into_owned();
        ensure!(done.status.success(), "`{line}` failed: {said}");
        Ok(said)
    }
}

fn try_package(lab: &Lab, package: &Path) -> Result<()> {
    let (system, copied) = (ScratchSystem::mount(lab)?, lab.path("minimalt.deb"));
    copy(package, &copied)?;
    // Slim images tell dpkg to leave manuals out.
    system.run(&format!("dpkg --path-include='*' --install '{}'", copied.display()))?;
    for silent in [
        "dpkg --verify minimalt",
        "systemd-analyze verify /lib/systemd/system/minimalt.service",
        "XDG_RUNTIME_DIR=/run systemd-analyze verify --user /usr/lib/systemd/user/minimalt.service",
        "man minimalt minimalt-connect > /dev/null",
        "bash -n /usr/share/bash-completion/completions/minimalt",
    ] {
        let complaint = system.run(silent)?;
        ensure!(complaint.is_empty(), "`{silent}` says: {complaint}");
    }
    println!("The package installs, and both units pass systemd-analyze verify.");

    let granted = UNIT.lines().find_map(|line| line.strip_prefix("AmbientCapabilities="));
    let granted = granted.context("the unit grants no capabilities")?;
    let caps = granted.to_lowercase().replace("cap_", "+").replace(' ', ",");
    let program = format!(
        "{} setpriv --reuid minimalt --regid minimalt --init-groups --no-new-privs \
         --bounding-set -all,{caps} --inh-caps {caps} --ambient-caps {caps} --pdeathsig KILL \
         /usr/bin/minimalt",
        system.inside()
    );
    let wrapper = lab.path("as-the-unit");
    write_script(&wrapper, &program)?;
    let account = system.run("echo $(id -u minimalt):$(id -g minimalt)")?;
    output(Command::new("chown").arg(account.trim()).arg(lab.path("")))?;
    transfer(lab, &wrapper)?;

    let traces =
        "ip -br link; ip netns; ls -A /tmp /run /var/tmp /var/lib/minimalt /sys/fs/bpf || true";
    let before = system.run(traces)?;
    print!("{}", system.run("cd /; minimalt stress --seconds 9")?);
    ensure!(system.run(traces)? == before, "`minimalt stress` has left something behind");

    system.run(
        "dpkg --purge minimalt; test ! -e /usr/bin/minimalt; test ! -e /etc/minimalt/minimalt.toml",
    )?;
    println!("The package purges.");
    Ok(())
}

/// `file` is the package, or the binary that cargo installed.
pub fn run(file: &Path, way: Way) -> Result<()> {
    let lab = Lab::direct(Offloads::Wire, 1)?;
    match way {
        Way::Deb => try_package(&lab, file),
        Way::Git => transfer(&lab, file),
    }
}
