//! QEMU and the guests' kernels, from Debian's suites. They are unpacked under `target/`, by an apt
//! with its own state, so nothing is installed on this host.

use crate::repository;
use anyhow::{Context, Result};
use minimalt_lab::output;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
/// Older versions of QEMU have no igb.
const TOOLS_SUITE: &str = "trixie-backports";
const TOOLS: [&str; 4] = ["qemu-system-x86", "busybox-static", "xdp-tools", "bpftool"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Kernel {
    #[value(name = "6.1")]
    Linux6_1,
    #[value(name = "6.12")]
    Linux6_12,
    Newest,
}

impl Kernel {
    pub const ALL: [Self; 3] = [Self::Linux6_1, Self::Linux6_12, Self::Newest];

    fn suite(self) -> &'static str {
        match self {
            Self::Linux6_1 => "bookworm",
            Self::Linux6_12 => "trixie",
            Self::Newest => "trixie-backports",
        }
    }
}

pub struct Packages {
    folder: PathBuf,
    mirror: Option<String>,
}

/// The Debian mirror that this host's apt uses.
fn host_mirror() -> Result<String> {
    let query = ["indextargets", "--format", "$(REPO_URI)", "Label: Debian"];
    let mirrors = output(Command::new("apt-get").args(query))?;
    let first = mirrors.lines().next().map(str::to_owned);
    first.context("apt knows no Debian mirror\n  fix: run `apt-get update`, or give --mirror")
}

/// Unpacks every package in `from`. `to` appears only when it is complete.
fn unpack(from: &Path, to: &Path) -> Result<()> {
    let script = r#"rm -rf "$1.part"; for file in "$0"/*.deb; do dpkg-deb -x "$file" "$1.part"; done
        rm "$0"/*.deb; mv "$1.part" "$1""#;
    output(Command::new("sh").args(["-ec", script]).args([from, to])).map(drop)
}

impl Packages {
    pub fn new(mirror: Option<String>) -> Self {
        Self { folder: repository().join("target/drivers"), mirror }
    }

    fn apt(&self, program: &str) -> Command {
        let mut apt = Command::new(program);
        for (option, name) in [
            ("Dir::Etc::SourceList", "sources.list"),
            ("Dir::State::Lists", "lists"),
            ("Dir::Cache", "cache"),
        ] {
            apt.arg("-o").arg(format!("{option}={}", self.folder.join(name).display()));
        }
        for option in
            ["Dir::Etc::SourceParts=-", "Dir::State::Status=/dev/null", "APT::Sandbox::User=root"]
        {
            apt.args(["-o", option]);
        }
        apt.arg("-qq").current_dir(self.downloads());
        apt
    }

    fn downloads(&self) -> PathBuf {
        self.folder.join("cache/archives")
    }

    fn update(&self) -> Result<()> {
        fs::create_dir_all(self.folder.join("lists/partial"))?;
        fs::create_dir_all(self.downloads().join("partial"))?;
        let mirror = self.mirror.clone().map_or_else(host_mirror, Ok)?;
        let source = |kernel: Kernel| {
            format!("deb [signed-by={KEYRING}] {mirror} {} main\n", kernel.suite())
        };
        fs::write(self.folder.join("sources.list"), Kernel::ALL.map(source).concat())?;
        output(self.apt("apt-get").arg("update")).map(drop)
    }

    /// The root of a tree that holds the tools and their libraries.
    pub fn tools(&self) -> Result<PathBuf> {
        let root = self.folder.join("tools");
        if !root.exists() {
            eprintln!("Fetching QEMU and the guests' tools");
            self.update()?;
            let options = ["--download-only", "--no-install-recommends", "-t", TOOLS_SUITE];
            output(self.apt("apt-get").args(options).arg("install").args(TOOLS))?;
            unpack(&self.downloads(), &root)?;
        }
        Ok(root)
    }

    /// The root of a tree that holds the kernel and its modules.
    pub fn kernel(&self, kernel: Kernel) -> Result<PathBuf> {
        let root = self.folder.join(format!("linux-{}", kernel.suite()));
        if !root.exists() {
            eprintln!("Fetching the kernel of {}", kernel.suite());
            self.update()?;
            let newest = format!("linux-image-amd64/{}", kernel.suite());
            let mut packages = self.dependencies(&newest, &["linux-image-"])?;
            let image = packages.first().context("the suite has no kernel")?;
            // Newer kernels come in several packages.
            packages.extend(self.dependencies(image, &["linux-binary-", "linux-modules-"])?);
            output(self.apt("apt-get").arg("download").args(packages))?;
            unpack(&self.downloads(), &root)?;
        }
        Ok(root)
    }

    fn dependencies(&self, package: &str, prefixes: &[&str]) -> Result<Vec<String>> {
        let listed = output(self.apt("apt-cache").args(["depends", package]))?;
        let names = listed.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
        let wanted = |name: &&str| prefixes.iter().any(|prefix| name.starts_with(prefix));
        Ok(names.filter(wanted).map(str::to_owned).collect())
    }
}
