//! The guest's initramfs: busybox, the daemon, stock tools, and the drivers.

use crate::dist::copy;
use crate::repository;
use crate::vm::add_libraries;
use anyhow::{Context, Result};
use minimalt_lab::{Namespace, output};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

const MODULES: [&str; 8] =
    ["virtio_pci", "virtio_net", "igb", "vmxnet3", "8021q", "bonding", "sch_ingress", "cls_bpf"];
const PROGRAMS: [&str; 2] = ["ip", "ethtool"];
/// These come with the fetched tools, and need their libraries, which are newer than this host's.
const FETCHED: [&str; 3] = ["xdp-filter", "xdp-loader", "bpftool"];
pub const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";
pub const LOADER: &str = "ld-linux-x86-64.so.2";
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

fn add_fetched(root: &Path, tools: &Path, name: &str) -> Result<()> {
    let (program, libraries) = (tools.join("usr/sbin").join(name), tools.join(LIBRARIES));
    let mut loader = Command::new(libraries.join(LOADER));
    let listed = output(loader.arg("--library-path").arg(&libraries).arg("--list").arg(&program))?;
    let needed = listed.split_whitespace().map(Path::new).filter(|path| path.starts_with(tools));
    for file in needed.chain([program.as_path()]) {
        copy(file, root.join("opt").join(file.file_name().unwrap_or_default()))?;
    }
    let script = root.join("tools").join(name);
    fs::write(
        &script,
        format!("#!/bin/sh\nexec /opt/{LOADER} --library-path /opt /opt/{name} \"$@\"\n"),
    )?;
    Ok(fs::set_permissions(script, fs::Permissions::from_mode(0o755))?)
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
        FETCHED.iter().try_for_each(|name| add_fetched(&root, tools, name))?;
        for object in fs::read_dir(tools.join(LIBRARIES).join("bpf"))? {
            let object = object?;
            copy(object.path(), root.join(LIBRARIES).join("bpf").join(object.file_name()))?;
        }
        let manual = fs::read_to_string(repository().join("docs/defence.md"))?;
        let commands = manual
            .split_once("## bpftool")
            .and_then(|(_, rest)| rest.split("```").nth(1)?.strip_prefix("sh"));
        fs::write(
            root.join("inspect"),
            commands
                .context("the manual has no bpftool commands")?
                .replace("ip link", "/tools/ip link"),
        )?;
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
