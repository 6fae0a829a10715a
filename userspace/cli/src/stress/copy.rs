//! The copy of the daemon: the user's settings, with a key and a service of its own.

use super::network::{FOLDER, LINK};
use anyhow::{Context, Result, bail, ensure};
use minimalt_api::{ApiCommand, Status};
use minimalt_client::Client;
use minimalt_daemon::config::Config;
use minimalt_directory::DEFAULT_PORT;
use minimalt_flood::SERVER;
use minimalt_runtime::keyfile;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use tokio::net::UnixListener;

pub const COPY_COMMAND: &str = "stress-copy";
pub(super) const SERVICE: &str = "echo";
const START_TIMEOUT: Duration = Duration::from_secs(60);

/// The others name this host's files, addresses, accounts or peers.
const COPIED: &[&str] = &[
    "congestion",
    "connect_timeout",
    "ecn",
    "ephemeral_interval",
    "idle_timeout",
    "keepalive_interval",
    "max_memory_mib",
    "max_tunnels",
    "one_time_ids",
    "pad_packets",
    "peer_timeout",
    "post_quantum",
    "puzzle",
    "rekey_interval",
    "require_one_time_ids",
    "spin",
    "versions",
];
const COPIED_XDP: &[&str] = &["mode", "puzzles", "send"];

fn path(name: &str) -> PathBuf {
    Path::new(FOLDER).join(name)
}

/// `written` is the user's file.
pub(super) fn settings(mut written: toml::Table, workers: u8, uses_xdp: bool) -> Result<String> {
    let mut xdp = written.get("xdp").and_then(|xdp| xdp.as_table()).cloned().unwrap_or_default();
    xdp.retain(|key, _| COPIED_XDP.contains(&key));
    // A dispatcher would be pinned in this host's BPF file system.
    xdp.insert("share".into(), false.into());
    written.retain(|key, _| COPIED.contains(&key));
    written.insert("xdp".into(), xdp.into());
    let interface = if uses_xdp { format!("interface = '{LINK}'") } else { String::new() };
    let own = format!(
        "key = 'host.key'\nsocket = 'api.sock'\nstate = 'state'\nlisten = '{SERVER}:{DEFAULT_PORT}'\n\
         workers = {workers}\n{interface}\nservice.{SERVICE} = {{ to = 'unix:echo.sock', allow = 'anyone' }}"
    );
    written.extend(own.parse::<toml::Table>()?);
    Ok(written.to_string())
}

/// It is killed when this is dropped, and when this process ends.
pub(super) struct DaemonCopy {
    process: Child,
    client: Client,
    pub config: Config,
}

impl DaemonCopy {
    pub fn spawn(settings: &str) -> Result<Self> {
        keyfile::create(&path("host.key"))?;
        fs::write(path("minimalt.toml"), settings)?;
        let config = Config::load(Some(path("minimalt.toml")), None)?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("minimalt").args([COPY_COMMAND, &std::process::id().to_string()]);
        command.env_clear().env("MINIMALT_LOG", "error").stdin(Stdio::null()).stdout(Stdio::null());
        let process = command
            .stderr(File::create(path("log"))?)
            .spawn()
            .context("cannot start the daemon")?;
        Ok(Self { process, client: Client::new(path("api.sock")), config })
    }

    /// Starts its service, and waits until it answers.
    pub async fn until_ready(&mut self) -> Result<Status> {
        let (listener, started) = (UnixListener::bind(path("echo.sock"))?, Instant::now());
        tokio::spawn(async move {
            loop {
                let Ok((mut stream, _)) = listener.accept().await else { continue };
                tokio::spawn(async move {
                    let (mut input, mut output) = stream.split();
                    tokio::io::copy(&mut input, &mut output).await
                });
            }
        });
        loop {
            match self.status().await {
                Err(_)
                    if self.process.try_wait()?.is_none() && started.elapsed() < START_TIMEOUT =>
                {
                    tokio::time::sleep(Duration::from_millis(20)).await
                }
                status => return status,
            }
        }
    }

    pub async fn status(&mut self) -> Result<Status> {
        let answer = self.client.command(&ApiCommand::Status { max_tunnels: None }).await;
        if let Some(exit) = self.process.try_wait()? {
            bail!(
                "the copy of the daemon has ended ({exit}): {}",
                fs::read_to_string(path("log"))?.trim()
            );
        }
        Ok(serde_json::from_str(&answer?.1)?)
    }

    pub fn cpu_time(&self) -> Result<Duration> {
        Ok(nix::time::clock_getcpuclockid(Pid::from_raw(self.process.id() as i32))?.now()?.into())
    }
}

impl Drop for DaemonCopy {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

pub async fn run_copy(parent: i32) -> Result<()> {
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    ensure!(nix::unistd::getppid().as_raw() == parent, "only `minimalt stress` can start this");
    minimalt_daemon::run(Some(path("minimalt.toml")), None, false).await
}
