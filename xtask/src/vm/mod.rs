//! Runs the daemon under Debian's own kernel in QEMU: a second verifier and a second driver. There
//! dpkg installs and upgrades the package and systemd runs it, so the unit's sandbox is tried too.

mod image;
mod upgrade;

pub use image::add_libraries;

use crate::dist::check::{call, check_echo};
use anyhow::{Context, Result, bail, ensure};
use minimalt_lab::{CLIENT, Daemon, Datapath, INTERFACE, Lab, Namespace, PORT, Process, SERVER};
use serde_json::Value;
use std::path::Path;
use std::time::{Duration, Instant};

const TRANSFER_BYTES: usize = 8 << 20;
/// Software emulation on a busy host is slow.
const BOOT_PATIENCE: Duration = Duration::from_secs(300);
/// The guest says this once the unit has started.
const READY: &str = "guest ready on ";

#[derive(clap::Args)]
pub struct Options {
    /// A kernel package that apt knows, or one that depends on it
    #[arg(long, default_value = "linux-image-cloud-amd64")]
    kernel: String,
    /// Use software emulation even where KVM starts
    #[arg(long)]
    emulate: bool,
}

/// Some hosts offer a `/dev/kvm` without it, under which an ordinary kernel hangs.
fn has_hardware_virtualisation() -> Result<bool> {
    let cpus = std::fs::read_to_string("/proc/cpuinfo")?;
    Ok(cpus.split_whitespace().any(|flag| flag == "vmx" || flag == "svm"))
}

fn boot(lab: &Lab, kernel: &Path, initramfs: &Path, options: &Options) -> Result<Process> {
    let mut qemu = lab.client.command("qemu-system-x86_64");
    if !options.emulate && has_hardware_virtualisation()? {
        qemu.args(["-accel", "kvm"]);
    }
    // QEMU takes the first accelerator that starts.
    qemu.args("-accel tcg -cpu max -m 768 -nodefaults -display none -serial stdio".split(' '));
    qemu.args(["-no-reboot", "-append", "console=ttyS0 quiet panic=-1"]);
    qemu.args(["-netdev", &format!("tap,id=lab,ifname={INTERFACE},script=no,downscript=no")]);
    qemu.args(["-device", "virtio-net-pci,netdev=lab,romfile="]);
    qemu.arg("-kernel").arg(kernel).arg("-initrd").arg(initramfs);
    Process::spawn(&mut qemu, &lab.path("console.log"))
}

fn exercise(lab: &Lab, binary: &Path, guest: &mut Process, key: &str) -> Result<()> {
    let started = Instant::now();
    while !guest.log().contains(READY) {
        if guest.has_exited() || started.elapsed() > BOOT_PATIENCE {
            bail!("the daemon did not start in the guest");
        }
        std::thread::sleep(Duration::from_millis(200));
    }
    let (client, host) =
        (Daemon::client(lab, binary, &Datapath::Udp.config())?, format!("{key}@{SERVER}:{PORT}"));
    upgrade::within_a_login(lab, binary, &client, &host)?;
    check_echo(&client, &host, TRANSFER_BYTES)?;
    // A rekey changes the gate's map, which the daemon must still be allowed to do.
    minimalt_lab::output(&mut client.cli(&["rekey"]))?;
    minimalt_lab::wait_for("a rekey", || client.count("rekeys") > 0)?;

    // The successor's gate counts from nothing, so it has yet to see a first packet.
    call(&client, &host, "echo tunnel=own", b"")?;
    let report = String::from_utf8(call(&client, &host, "report", b"")?)?;
    let status: Value = serde_json::from_str(&report).with_context(|| report.clone())?;
    ensure!(status["xdp"]["mode"] == "native", "the gate is not in native mode: {report}");
    let in_xdp = |name: &str| {
        let [all, in_daemon] = ["gate", "gate_in_daemon"].map(|gate| status[gate][name].as_u64());
        all.zip(in_daemon).map_or(0, |(all, in_daemon)| all - in_daemon)
    };
    let counts = ["steered", "puzzles_posed", "puzzles_solved"].map(in_xdp);
    ensure!(!counts.contains(&0), "the gate did not do all of its work: {report}");
    let ([steered, posed, solved], console) = (counts, guest.log());
    let kernel = console.split(READY).nth(1).and_then(|rest| rest.lines().next());
    println!("Linux {}, virtio-net, native XDP.", kernel.unwrap_or_default());
    println!(
        "The gate steered {steered} packets, posed {posed} puzzles and took {solved} solutions."
    );
    println!("The unit started, notified systemd and reloaded.");
    Ok(())
}

pub fn run(binary: &Path, package: &Path, options: &Options) -> Result<()> {
    let kernel = image::Kernel::fetch(&options.kernel)?;
    let mut lab = Lab::loopback()?;
    lab.client = Namespace::new()?;
    lab.client.run(&format!(
        "ip tuntap add {INTERFACE} mode tap; ip link set {INTERFACE} up
         ip addr add {CLIENT}/8 dev {INTERFACE}"
    ))?;
    let (initramfs, key) = image::build(&lab, [binary, package], &kernel)?;
    let mut guest = boot(&lab, &kernel.image(), &initramfs, options)?;
    exercise(&lab, binary, &mut guest, &key)
        .inspect_err(|_| eprintln!("The guest's console:\n{}", guest.log()))
}
