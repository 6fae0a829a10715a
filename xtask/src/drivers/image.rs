//! The guest's initramfs: busybox, the daemon, a few of this host's programs, and the drivers.

use crate::dist::copy;
use crate::repository;
use crate::vm::add_libraries;
use anyhow::{Context, Result};
use minimalt_lab::{Namespace, output};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const MODULES: [&str; 6] = ["virtio_pci", "virtio_net", "igb", "vmxnet3", "8021q", "bonding"];
const PROGRAMS: [&str; 2] = ["ip", "ethtool"];
/// What the guest's web server has at `/file`.
pub const WEB_FILE_BYTES: usize = 1 << 20;

pub struct Image {
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    /// The public key of the guest's `/host.key`.
    pub key: String,
    pub web_file: Vec<u8>,
    _folder: tempfile::TempDir,
}

fn find(root: &Path, pattern: &str) -> Result<Option<PathBuf>> {
    let found = output(Command::new("find").arg(root).args(["-type", "f", "-name", pattern]))?;
    Ok(found.lines().next().map(PathBuf::from))
}

/// Appends a module to `order`, after those that it needs. A built-in one has no file.
fn add_module(tree: &Path, name: &str, order: &mut Vec<(String, Vec<u8>)>) -> Result<()> {
    let pattern = name.replace('-', "_").replace('_', "[-_]") + ".ko*";
    if order.iter().any(|(held, _)| *held == pattern) {
        return Ok(());
    }
    let Some(file) = find(tree, &pattern)? else { return Ok(()) };
    let module = Command::new("xz").arg("-dcf").arg(file).output().context("cannot run xz")?.stdout;
    let needs = module.split(|byte| *byte == 0).find_map(|text| text.strip_prefix(b"depends="));
    for needed in str::from_utf8(needs.unwrap_or_default())?.split_terminator(',') {
        add_module(tree, needed, order)?;
    }
    order.push((pattern, module));
    Ok(())
}

impl Image {
    pub fn build(binary: &Path, tools: &Path, kernel_tree: &Path) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let root = folder.path().join("root");
        copy(repository().join("xtask/src/drivers/init"), root.join("init"))?;
        copy(tools.join("usr/bin/busybox"), root.join("bin/busybox"))?;
        copy(binary, root.join("tools/minimalt"))?;
        add_libraries(&root, binary)?;
        for name in PROGRAMS {
            let found = output(Namespace::host().command("which").arg(name))
                .with_context(|| format!("{name} is not installed"))?;
            copy(found.trim(), root.join("tools").join(name))?;
            add_libraries(&root, found.trim().as_ref())?;
        }
        let mut modules = Vec::new();
        MODULES.iter().try_for_each(|name| add_module(kernel_tree, name, &mut modules))?;
        fs::create_dir(root.join("modules"))?;
        for (index, (_, module)) in modules.iter().enumerate() {
            fs::write(root.join(format!("modules/{index:02}.ko")), module)?;
        }
        let mut web_file = vec![0; WEB_FILE_BYTES];
        fastrand::fill(&mut web_file);
        fs::create_dir(root.join("www"))?;
        fs::write(root.join("www/file"), &web_file)?;
        let key = output(Command::new(binary).arg("keygen").arg(root.join("host.key")))?;
        let pack = "strip tools/minimalt; find . | bin/busybox cpio -o -H newc > ../initramfs";
        output(Command::new("sh").args(["-ec", pack]).current_dir(&root))?;
        Ok(Self {
            kernel: find(kernel_tree, "vmlinuz*")?.context("the package holds no kernel")?,
            initramfs: folder.path().join("initramfs"),
            key: key.trim().into(),
            web_file,
            _folder: folder,
        })
    }
}
