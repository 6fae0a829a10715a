//! The architectures that a package is built for.

use super::shell;
use crate::{BINARY_VARIABLE, cargo, repository};
use anyhow::{Result, ensure};
use std::env;
use std::path::PathBuf;

const ARM64_TUPLE: &str = "aarch64-unknown-linux-gnu";
/// Where Debian's cross toolchain keeps its libraries.
pub const ARM64_ROOT: &str = "/usr/aarch64-linux-gnu";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Target {
    /// This machine's
    Host,
    /// aarch64, by a cross toolchain
    Arm64,
}

impl Target {
    /// As Debian names it.
    pub fn architecture(self) -> Result<String> {
        match self {
            Self::Host => shell(repository(), "dpkg --print-architecture"),
            Self::Arm64 => Ok("arm64".into()),
        }
    }

    /// As cargo names it.
    pub fn tuple(self) -> &'static str {
        match self {
            Self::Host => "host-tuple",
            Self::Arm64 => ARM64_TUPLE,
        }
    }

    /// The name of one of the toolchain's programs.
    pub fn tool(self, name: &str) -> String {
        match self {
            Self::Host => name.into(),
            Self::Arm64 => format!("aarch64-linux-gnu-{name}"),
        }
    }

    /// Each has its own, so that `minimalt_*.deb` names one package.
    pub fn folder(self) -> PathBuf {
        repository().join(match self {
            Self::Host => "target/dist",
            Self::Arm64 => "target/dist/arm64",
        })
    }

    pub fn check_toolchain(self) -> Result<()> {
        let has = |line: &str| self == Self::Host || shell(repository(), line).is_ok();
        ensure!(
            has(&format!("command -v {} && ls {ARM64_ROOT}/include/stdio.h", self.tool("gcc"))),
            "arm64 needs a cross compiler: apt install gcc-aarch64-linux-gnu libc6-dev-arm64-cross"
        );
        ensure!(
            has(&format!("ls \"$(rustc --print target-libdir --target {ARM64_TUPLE})\"")),
            "arm64 needs Rust's library for it: rustup target add {ARM64_TUPLE}"
        );
        Ok(())
    }

    /// By itself, so that it has the features that `cargo install` gives it and no others.
    pub fn build_daemon(self) -> Result<PathBuf> {
        let mut build = cargo();
        build.args(["build", "--quiet", "--locked", "--release", "--package", "minimalt"]);
        let binary = match (self, env::var_os(BINARY_VARIABLE)) {
            (Self::Host, Some(binary)) => return Ok(binary.into()),
            (Self::Host, None) => "minimalt".into(),
            (Self::Arm64, _) => {
                build.args(["--target", ARM64_TUPLE]);
                build.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", self.tool("gcc"));
                format!("../{ARM64_TUPLE}/release/minimalt")
            }
        };
        ensure!(build.status()?.success(), "the daemon does not build");
        Ok(env::current_exe()?.with_file_name(binary))
    }
}
