//! The guest's kernel, which is unpacked and never installed, and its initramfs.

use crate::dist::copy;
use crate::repository;
use anyhow::{Context, Result};
use minimalt_lab::{Lab, output};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// In the order of loading. A kernel may have some built in.
const MODULES: [&str; 8] = [
    "drivers/virtio/virtio_ring",
    "drivers/virtio/virtio",
    "drivers/virtio/virtio_pci_legacy_dev",
    "drivers/virtio/virtio_pci_modern_dev",
    "drivers/virtio/virtio_pci",
    "net/core/failover",
    "drivers/net/net_failover",
    "drivers/net/virtio_net",
];
/// This host's, each with the libraries that it needs.
const PROGRAMS: [&str; 9] = [
    "/bin/busybox",
    "/bin/systemctl",
    "/lib/systemd/systemd",
    "/usr/bin/dpkg",
    "/usr/bin/dpkg-deb",
    "/usr/bin/dpkg-split",
    "/usr/bin/getent",
    "/usr/bin/tar",
    "/usr/sbin/sshd",
];
/// Makes a package that has the same files and a later version, and the keys for ssh.
const PREPARE: &str = r#"
    dpkg-deb --raw-extract packages/older.deb ../unpacked
    sed -i '/^Version:/s/$/+1/' ../unpacked/DEBIAN/control
    dpkg-deb -Zgzip -z1 --root-owner-group --build ../unpacked packages/newer.deb
    ssh-keygen -q -t ed25519 -N '' -f etc/ssh/host
    ssh-keygen -q -t ed25519 -N '' -f ../user; mv ../user.pub etc/ssh
"#;

pub struct Kernel {
    folder: PathBuf,
    release: String,
}

impl Kernel {
    pub fn fetch(package: &str) -> Result<Self> {
        let depends = output(Command::new("apt-cache").args(["depends", package]))?;
        let names = depends.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
        let release = names
            .chain([package])
            .find_map(|name| name.strip_prefix("linux-image-"))
            .with_context(|| format!("{package} is not a kernel"))?;
        let folder = repository().join("target/vm").join(release);
        if !folder.exists() {
            eprintln!("Fetching Linux {release}");
            let script = "mkdir -p \"$0.part\"; cd \"$0.part\"; apt-get -qq download \"$1\"
                dpkg-deb --extract ./*.deb .; rm ./*.deb; mv \"$0.part\" \"$0\"";
            let package = format!("linux-image-{release}");
            output(Command::new("sh").args(["-ec", script]).arg(&folder).arg(package))?;
        }
        Ok(Self { folder, release: release.into() })
    }

    pub fn image(&self) -> PathBuf {
        self.folder.join(format!("boot/vmlinuz-{}", self.release))
    }
}

pub fn add_libraries(root: &Path, program: &Path) -> Result<()> {
    // ldd fails on a static program, which needs nothing.
    let listed = Command::new("ldd").arg(program).output()?.stdout;
    let listed = String::from_utf8_lossy(&listed);
    let mut libraries = listed.split_whitespace().filter(|word| word.starts_with('/'));
    libraries.try_for_each(|library| copy(library, root.join(&library[1..])))
}

/// Returns the initramfs, and the public key of the host in it.
pub fn build(
    lab: &Lab,
    [binary, package]: [&Path; 2],
    kernel: &Kernel,
) -> Result<(PathBuf, String)> {
    let root = lab.path("guest");
    output(Command::new("cp").arg("-r").arg(repository().join("xtask/src/vm/guest")).arg(&root))?;
    copy(package, root.join("packages/older.deb"))?;
    output(Command::new("sh").args(["-ec", PREPARE]).current_dir(&root))?;
    for program in PROGRAMS {
        copy(program, root.join(&program[1..]))?;
        add_libraries(&root, program.as_ref())?;
    }
    add_libraries(&root, binary)?;
    let modules = kernel.folder.join(format!("lib/modules/{}/kernel", kernel.release));
    for (index, module) in MODULES.iter().enumerate() {
        let file = modules.join(module).with_extension("ko");
        if file.exists() {
            copy(file, root.join(format!("modules/{index}.ko")))?;
        }
    }
    let key = output(Command::new(binary).arg("keygen").arg(root.join("etc/minimalt/host.key")))?;
    let pack = "mkdir dev; find . ! -name host.key ! -name host -exec chmod go+rX {} +
        find . | cpio --quiet -o -H newc > ../initramfs";
    output(Command::new("sh").args(["-ec", pack]).current_dir(&root))?;
    fs::remove_dir_all(root)?;
    Ok((lab.path("initramfs"), key.trim().into()))
}
