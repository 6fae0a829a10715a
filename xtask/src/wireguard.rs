//! A wireguard-go device in one of the lab's namespaces, set up through its control socket.

use anyhow::{Result, ensure};
use data_encoding::HEXLOWER;
use minimalt_lab::{Lab, Namespace, Process, wait_for};
use minimalt_sodium::Secret;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

/// The most that fits in 1,500 bytes over IPv4.
const MTU: u16 = 1440;

pub struct Device {
    pub process: Process,
    control: PathBuf,
    public_key: String,
}

impl Device {
    /// `inner` is its address inside the tunnel, with a prefix length. A `port` of 0 is any.
    pub fn start(
        (lab, namespace): (&Lab, &Namespace),
        program: &Path,
        name: &str,
        (port, inner): (u16, &str),
    ) -> Result<Self> {
        // It keeps its control socket under `/run`, so there it sees a folder of the lab's.
        let folder = lab.path(name);
        std::fs::create_dir(&folder)?;
        let mut command = namespace.command("unshare");
        command.args(["--mount", "sh", "-ec", "mount --bind \"$0\" /run; exec \"$@\""]);
        command.arg(&folder).arg(program).args(["-f", name]);
        let mut process = Process::spawn(&mut command, &folder.join("log"))?;
        let control = folder.join(format!("wireguard/{name}.sock"));
        wait_for("wireguard-go", || process.has_exited() || control.exists())?;
        ensure!(!process.has_exited(), "wireguard-go exited: {}", process.log());
        let secret = Secret::random();
        let public_key = HEXLOWER.encode(&minimalt_sodium::public_key(&secret));
        let device = Self { process, control, public_key };
        device.set(&format!(
            "private_key={}\nlisten_port={port}\n",
            HEXLOWER.encode(secret.expose())
        ))?;
        namespace.run(&format!(
            "ip addr add {inner} dev {name}; ip link set {name} mtu {MTU} txqueuelen 10000 up"
        ))?;
        Ok(device)
    }

    /// Takes lines of WireGuard's configuration protocol.
    pub fn set(&self, lines: &str) -> Result<()> {
        let (mut control, mut answer) = (UnixStream::connect(&self.control)?, String::new());
        write!(control, "set=1\n{lines}\n")?;
        control.shutdown(Shutdown::Write).and_then(|()| control.read_to_string(&mut answer))?;
        ensure!(answer.trim() == "errno=0", "wireguard-go refuses a setting: {answer}");
        Ok(())
    }

    /// The lines that make it another's peer.
    pub fn as_peer(&self, inner: Ipv4Addr, endpoint: Option<SocketAddr>) -> String {
        let endpoint = endpoint.map(|address| format!("endpoint={address}\n")).unwrap_or_default();
        format!("public_key={}\nallowed_ip={inner}/32\n{endpoint}", self.public_key)
    }
}
