//! The real binary, run as a user would.

use crate::{INTERFACE, Lab, Namespace, PATIENCE, PORT, Process, SERVER, output, wait_for};
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Datapath {
    /// Native, with whichever way of sending the daemon chooses.
    Xdp,
    /// Native, sending by AF_XDP too.
    XdpBothWays,
    GenericXdp,
    Udp,
}

impl Datapath {
    /// Top-level keys. The demands are strict, so that a fallback is a failure.
    pub fn config(self) -> String {
        let xdp = match self {
            Self::Udp => return "datapath = 'udp'\n".into(),
            Self::Xdp => "mode = 'native'",
            Self::XdpBothWays => "mode = 'native', send = 'xdp'",
            Self::GenericXdp => "mode = 'generic'",
        };
        format!("datapath = 'xdp'\ninterface = '{INTERFACE}'\nxdp = {{ {xdp} }}\n")
    }
}

pub struct Daemon {
    pub process: Process,
    pub socket: PathBuf,
    /// Its public key, if it has one.
    pub key: String,
    binary: PathBuf,
    namespace: Namespace,
    config: PathBuf,
}

impl Daemon {
    /// In the server's namespace, with a new key.
    pub fn server(lab: &Lab, binary: impl AsRef<Path>, config: &str) -> Result<Self> {
        let key = output(Command::new(binary.as_ref()).arg("keygen").arg(lab.path("server.key")))?;
        let daemon = Self::start(
            lab,
            &lab.server,
            binary,
            "server",
            &format!("key = 'server.key'\n{config}"),
        )?;
        Ok(Self { key: key.trim().into(), ..daemon })
    }

    pub fn client(lab: &Lab, binary: impl AsRef<Path>, config: &str) -> Result<Self> {
        Self::start(lab, &lab.client, binary, "client", config)
    }

    /// Its files are in the lab's folder, named after it.
    pub fn start(
        lab: &Lab,
        namespace: &Namespace,
        binary: impl AsRef<Path>,
        name: &str,
        text: &str,
    ) -> Result<Self> {
        let (config, socket) =
            (lab.path(&format!("{name}.toml")), lab.path(&format!("{name}.sock")));
        fs::write(&config, format!("socket = '{name}.sock'\n{text}"))?;
        let (binary, namespace) = (binary.as_ref().to_owned(), namespace.clone());
        let process = spawn(&namespace, &binary, &config)?;
        let mut daemon = Self { process, socket, key: String::new(), binary, namespace, config };
        daemon.wait_until_ready()?;
        Ok(daemon)
    }

    fn wait_until_ready(&mut self) -> Result<()> {
        wait_for("the daemon to start", || self.process.has_exited() || self.try_status().is_ok())?;
        ensure!(!self.process.has_exited(), "the daemon exited: {}", self.process.log());
        Ok(())
    }

    /// SIGKILL, if it still runs, and an immediate start.
    pub fn restart(&mut self) -> Result<()> {
        self.process.kill();
        self.process = spawn(&self.namespace, &self.binary, &self.config)?;
        self.wait_until_ready()
    }

    /// `daemon --take-over`, with the same configuration.
    pub fn successor(&self) -> Command {
        let mut successor = command(&self.namespace, &self.binary, &self.config);
        successor.arg("--take-over");
        successor
    }

    /// Returns once the old process has exited, which it must do cleanly.
    pub fn take_over(&mut self) -> Result<()> {
        let mut new = Process::spawn(&mut self.successor(), &self.config.with_extension("log"))?;
        wait_for("a take-over", || new.has_exited() || self.process.has_exited())?;
        let is_clean = !new.has_exited() && self.process.wait()?.success();
        ensure!(is_clean, "the take-over failed: {}", new.log());
        self.process = new;
        Ok(())
    }

    /// Changes the configuration file, for the next reload or restart.
    pub fn edit_config(&self, edit: impl FnOnce(String) -> String) -> Result<()> {
        Ok(fs::write(&self.config, edit(fs::read_to_string(&self.config)?))?)
    }

    /// Returns its report.
    pub fn reload(&self) -> Result<String> {
        output(&mut self.cli(&["reload"]))
    }

    /// How a client names this server.
    pub fn host(&self) -> String {
        format!("{}@{SERVER}:{PORT}", self.key)
    }

    /// As its status gives it.
    pub fn address(&self) -> String {
        self.status()["address"].as_str().expect("it has a key and an address").into()
    }

    /// `minimalt` with these arguments, in the daemon's namespace and talking to it.
    pub fn cli(&self, arguments: &[&str]) -> Command {
        let mut command = self.namespace.command(&self.binary);
        command.args(arguments).env("MINIMALT_SOCKET", &self.socket);
        command
    }

    /// Starts a command that keeps running, and waits until its log holds `ready`.
    pub fn background(&self, arguments: &[&str], ready: &str) -> Result<Process> {
        let log = self.config.with_extension(format!("{}.log", fastrand::u32(..)));
        let mut process = Process::spawn(&mut self.cli(arguments), &log)?;
        wait_for(ready, || process.has_exited() || process.log().contains(ready))?;
        ensure!(!process.has_exited(), "{arguments:?} exited: {}", process.log());
        Ok(process)
    }

    /// A socket on the API, with `opening` written to it.
    pub fn api(&self, opening: impl AsRef<[u8]>) -> Result<UnixStream> {
        let mut stream = UnixStream::connect(&self.socket)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        stream.write_all(opening.as_ref())?;
        Ok(stream)
    }

    pub fn try_status(&self) -> Result<Value> {
        let mut answer = String::new();
        self.api("STATUS tunnels=100\n")?.read_to_string(&mut answer)?;
        Ok(serde_json::from_str(answer.strip_prefix("OK\n").with_context(|| answer.clone())?)?)
    }

    pub fn status(&self) -> Value {
        self.try_status()
            .unwrap_or_else(|error| panic!("no status: {error:#}\n{}", self.process.log()))
    }

    /// A number from the status, such as `gate/steered`.
    pub fn count(&self, path: &str) -> u64 {
        let found = self.status().pointer(&format!("/{path}")).and_then(Value::as_u64);
        found.unwrap_or_else(|| panic!("the status has no number at {path}"))
    }
}

/// Its state stays in the lab's folder.
fn command(namespace: &Namespace, binary: &Path, config: &Path) -> Command {
    let mut command = namespace.command(binary);
    command.args(["daemon", "--config"]).arg(config);
    command.env("STATE_DIRECTORY", config.with_extension("state"));
    command
}

fn spawn(namespace: &Namespace, binary: &Path, config: &Path) -> Result<Process> {
    Process::spawn(&mut command(namespace, binary, config), &config.with_extension("log"))
}
