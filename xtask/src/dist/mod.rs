//! Builds the Debian package, and tries each way of installing.

pub mod check;
mod emulated;
mod licences;
mod target;

pub use target::Target;

use crate::{BINARY_VARIABLE, build_helper, cargo, has_started_over, repository};
use anyhow::{Context, Result, ensure};
use minimalt_lab::output;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};
use target::ARM64_ROOT;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const DOC: &str = "usr/share/doc/minimalt";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Way {
    /// The package, by dpkg in a scratch copy of this system
    Deb,
    /// The last commit, by `cargo install --git`
    Git,
}

#[derive(clap::Args)]
pub struct Options {
    /// Build only for these [default: host, and arm64 if its toolchain is installed]
    #[arg(long, value_delimiter = ',')]
    arch: Vec<Target>,
    /// Then install in these ways, and carry a transfer with each. arm64 runs under qemu-user
    #[arg(long, num_args = 0..=1, value_delimiter = ',', default_missing_value = "deb,git")]
    check: Vec<Way>,
}

fn shell(folder: &Path, line: &str) -> Result<String> {
    Ok(output(Command::new("sh").args(["-ec", line]).current_dir(folder))?.trim().into())
}

/// Copies a file, and makes the folders above it.
pub fn copy(from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
    let (from, to) = (from.as_ref(), to.as_ref());
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::copy(from, to).map(drop).with_context(|| format!("cannot copy {}", from.display()))
}

fn stage(root: &Path, target: Target) -> Result<()> {
    let architecture = target.architecture()?;
    let multiarch =
        shell(root, &format!("dpkg-architecture -a{architecture} -qDEB_HOST_MULTIARCH"))?;
    for (from, to) in [
        ("minimalt.toml", "etc/minimalt/minimalt.toml"),
        ("minimalt.service", "lib/systemd/system/minimalt.service"),
        ("minimalt-user.service", "usr/lib/systemd/user/minimalt.service"),
        ("minimalt.lua", &format!("usr/lib/{multiarch}/wireshark/plugins/minimalt.lua")),
    ] {
        copy(repository().join("packaging").join(from), root.join(to))?;
    }
    // In the checkout's layout, so that the pages' links hold.
    let pages = "git ls-files README.md 'LICENSE-*' docs examples tests/vectors.txt";
    for page in shell(repository(), pages)?.lines() {
        copy(repository().join(page), root.join(DOC).join(page))?;
    }
    fs::write(root.join(DOC).join("copyright"), licences::notices(target.tuple())?)?;
    copy(target.build_daemon()?, root.join("usr/bin/minimalt"))?;
    output(Command::new(build_helper("minimalt-manuals")?).arg(root.join("usr/share")))?;
    // Debian's bash-completion looks for the bare name. Symbols stay, for panics and profilers.
    let finish = "mv usr/share/bash-completion/completions/minimalt.bash \
            usr/share/bash-completion/completions/minimalt
        gzip -9n usr/share/man/man1/*
";
    shell(root, &format!("{finish}{} --strip-debug usr/bin/minimalt", target.tool("strip")))
        .map(drop)
}

fn describe(work: &Path, root: &Path, architecture: &str) -> Result<()> {
    let size = shell(root, "du -sk --apparent-size . | cut -f 1")?;
    for file in fs::read_dir(repository().join("packaging/debian"))? {
        let file = file?;
        copy(file.path(), root.join("DEBIAN").join(file.file_name()))?;
    }
    // dpkg-shlibdeps insists on a source package's folder, and names a cross toolchain's own packages.
    let libraries = format!(
        "mkdir debian; touch debian/control; export DEB_HOST_ARCH={architecture}
        dpkg-shlibdeps -l{ARM64_ROOT}/lib -O root/usr/bin/minimalt > depends
        sed 's/^shlibs:Depends=//; s/:arm64//g; s/-arm64-cross//g' depends"
    );
    let control = fs::read_to_string(root.join("DEBIAN/control"))?
        .replace("@VERSION@", VERSION)
        .replace("@ARCHITECTURE@", architecture)
        .replace("@SIZE@", &size)
        .replace("@LIBRARIES@", &shell(work, &libraries)?);
    fs::write(root.join("DEBIAN/control"), control)?;
    let sums = "find lib usr -type f | LC_ALL=C sort | xargs md5sum > DEBIAN/md5sums
        chmod -R u=rwX,go=rX .";
    shell(root, sums).map(drop)
}

/// Builds it, unless the run before sudo has.
pub fn package(target: Target) -> Result<PathBuf> {
    let (folder, architecture) = (target.folder(), target.architecture()?);
    fs::create_dir_all(&folder)?;
    let package = folder.join(format!("minimalt_{VERSION}_{architecture}.deb"));
    if has_started_over() {
        return Ok(package);
    }
    let work = tempfile::tempdir_in(folder)?;
    let root = work.path().join("root");
    fs::create_dir(&root)?;
    stage(&root, target)?;
    describe(work.path(), &root, &architecture)?;
    let mut build = Command::new("dpkg-deb");
    build.env("SOURCE_DATE_EPOCH", shell(repository(), "git log -1 --format=%ct")?);
    output(build.args(["--root-owner-group", "--build"]).arg(&root).arg(&package))?;
    Ok(package)
}

/// As a process of its own, since it may have to start over under sudo.
fn try_installed(way: &str, file: &Path) -> Result<()> {
    let mut check = Command::new(env::current_exe()?);
    check.args(["try-installed", way]).env(BINARY_VARIABLE, file);
    ensure!(check.status()?.success(), "{} fails its check", file.display());
    Ok(())
}

/// Host first, so that a failure of the cross build leaves its package.
fn default_targets() -> Result<Vec<Target>> {
    if Target::Host.architecture()? == Target::Arm64.architecture()? {
        return Ok(vec![Target::Host]);
    }
    let toolchain =
        Target::Arm64.check_toolchain().inspect_err(|why| eprintln!("NOT BUILT: {why}"));
    Ok([Target::Host].into_iter().chain(toolchain.ok().map(|()| Target::Arm64)).collect())
}

pub fn run(options: &Options) -> Result<()> {
    let targets = if options.arch.is_empty() { default_targets()? } else { options.arch.clone() };
    targets.iter().try_for_each(|target| target.check_toolchain())?;
    for target in targets {
        let package = package(target)?;
        println!("{}", package.display());
        match target {
            Target::Host => check_on_host(options, &package)?,
            Target::Arm64 if options.check.is_empty() => {}
            Target::Arm64 => emulated::run(&package, &Target::Host.build_daemon()?)?,
        }
    }
    Ok(())
}

fn check_on_host(options: &Options, package: &Path) -> Result<()> {
    if options.check.contains(&Way::Deb) {
        try_installed("deb", package)?;
    }
    if options.check.contains(&Way::Git) {
        let (root, url) = (tempfile::tempdir()?, format!("file://{}", repository().display()));
        let mut install = cargo();
        install.args(["install", "--locked", "--git", &url, "minimalt", "--root"]).arg(root.path());
        ensure!(install.status()?.success(), "`cargo install --git` fails");
        try_installed("git", &root.path().join("bin/minimalt"))?;
    }
    Ok(())
}
