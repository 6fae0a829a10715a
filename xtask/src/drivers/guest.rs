//! A QEMU guest with two NICs of one model, bridged to the lab's client. `eth0` is on a tap, and
//! `eth1` on a [`Trunk`].

use super::cells::{CPUS, Nic};
use super::image::{Image, LIBRARIES, LOADER};
use super::trunk::Trunk;
use anyhow::{Result, bail, ensure};
use minimalt_lab::{CLIENT, CLIENT_V6, INTERFACE, Lab, Namespace, Process, wait_for};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

/// Software emulation on a busy host is slow.
const PATIENCE: Duration = Duration::from_secs(240);
/// How the kernel's reports of its own faults begin.
const KERNEL_FAULTS: [&str; 4] = ["Kernel panic", "BUG:", "Oops", "WARNING:"];

pub struct Guest {
    qemu: Process,
    shell: BufReader<UnixStream>,
    pub trunk: Trunk,
    pub lab: Lab,
}

fn network(nic: Nic) -> Result<Lab> {
    let mut lab = Lab::loopback()?;
    lab.client = Namespace::new()?;
    let queues = if nic.is_virtio() { "multi_queue" } else { "" };
    lab.client.run(&format!(
        "ip link add {INTERFACE} type bridge; ip tuntap add tap0 mode tap {queues}
         ip link add trunk0 type veth peer name trunk1; ethtool -K trunk0 tx off
         echo 1 > /proc/sys/net/ipv6/conf/trunk1/disable_ipv6
         for link in tap0 trunk0; do ip link set $link master {INTERFACE}; done
         for link in tap0 trunk0 trunk1 {INTERFACE}; do ip link set $link mtu 9000 up; done
         ip addr add {CLIENT}/8 dev {INTERFACE}; ip addr add {CLIENT_V6}/8 dev {INTERFACE}"
    ))?;
    Ok(lab)
}

impl Guest {
    pub fn boot(tools: &Path, image: &Image, nic: Nic) -> Result<Self> {
        let lab = network(nic)?;
        let [shell, trunk_end, guest_end] = ["shell", "trunk", "eth1"].map(|name| lab.path(name));
        let trunk = Trunk::start(&lab.client, "trunk1", &trunk_end, guest_end.clone())?;

        // QEMU is newer than this host's libraries, so it runs with its own.
        let libraries = tools.join(LIBRARIES);
        let mut qemu = lab.client.command(libraries.join(LOADER));
        qemu.env("QEMU_MODULE_DIR", libraries.join("qemu")).arg("--library-path").arg(&libraries);
        qemu.arg(tools.join("usr/bin/qemu-system-x86_64"));
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            qemu.arg("-L").arg(tools.join(firmware));
        }
        let (model, queues) = (nic.model(), if nic.is_virtio() { ",queues=4" } else { "" });
        let machine = format!(
            "-M q35 -accel tcg -cpu max -smp {CPUS} -m 1024 -nodefaults -display none -no-reboot
             -serial stdio -serial unix:{},server=on
             -netdev tap,id=n0,ifname=tap0,script=no,downscript=no,vhost=off{queues}
             -netdev dgram,id=n1,local.type=unix,local.path={},remote.type=unix,remote.path={}
             -device pcie-root-port,id=p0,chassis=1 -device {model},netdev=n0,bus=p0,romfile=
             -device pcie-root-port,id=p1,chassis=2 -device {model},netdev=n1,bus=p1,romfile=",
            shell.display(),
            guest_end.display(),
            trunk_end.display(),
        );
        qemu.args(machine.split_whitespace());
        qemu.arg("-kernel").arg(&image.kernel).arg("-initrd").arg(&image.initramfs).args([
            "-append",
            "console=ttyS0 loglevel=5 panic=-1 mitigations=off cryptomgr.notests",
        ]);
        let mut qemu = Process::spawn(&mut qemu, &lab.path("console.log"))?;
        let mut connected = None;
        wait_for("QEMU to start", || {
            connected = UnixStream::connect(&shell).ok();
            connected.is_some() || qemu.has_exited()
        })?;
        let Some(shell) = connected else { bail!("QEMU exited: {}", qemu.log()) };
        shell.set_read_timeout(Some(Duration::from_secs(1)))?;
        let mut guest = Self { qemu, shell: BufReader::new(shell), trunk, lab };
        guest.reply()?;
        Ok(guest)
    }

    /// Fails if the guest's kernel has reported a fault of its own.
    pub fn check_kernel(&self) -> Result<()> {
        let console = self.qemu.log();
        match KERNEL_FAULTS.iter().filter_map(|fault| console.find(fault)).min() {
            Some(start) => bail!("the kernel crashed\n{}", &console[start..]),
            None => Ok(()),
        }
    }

    /// The exit status of the last line, and what it printed.
    fn reply(&mut self) -> Result<(bool, String)> {
        let (started, mut bytes) = (Instant::now(), Vec::new());
        loop {
            let read = self.shell.read_until(b'\n', &mut bytes);
            let text = String::from_utf8_lossy(&bytes);
            if let Some((printed, status)) =
                text.strip_suffix('\n').and_then(|t| t.rsplit_once("@@ "))
            {
                return Ok((status == "0", printed.trim().into()));
            }
            if !read.is_ok_and(|len| len > 0) {
                self.check_kernel()?;
                let is_alive = !self.qemu.has_exited() && started.elapsed() < PATIENCE;
                ensure!(is_alive, "the guest stopped answering\n{}", self.qemu.log());
            }
        }
    }

    /// Runs shell commands, one on each line, and returns what the last prints.
    pub fn run(&mut self, commands: &str) -> Result<String> {
        let mut last = String::new();
        for line in commands.lines().map(str::trim) {
            writeln!(self.shell.get_mut(), "{line}")?;
            let (succeeded, printed) = self.reply()?;
            self.check_kernel()?;
            ensure!(succeeded, "`{line}` failed in the guest: {printed}");
            last = printed;
        }
        Ok(last)
    }
}
