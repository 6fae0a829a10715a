//! Coverage-guided fuzzing by libFuzzer, on the stable compiler.

use anyhow::{Result, ensure};
use std::process::Command;

const TARGETS: [&str; 4] = ["names", "text", "wire", "tunnel"];
const COVERAGE: &str = "--cfg fuzzing -Cdebug-assertions -Cpasses=sancov-module \
    -Cllvm-args=-sanitizer-coverage-level=4 -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
    -Cllvm-args=-sanitizer-coverage-pc-table -Cllvm-args=-sanitizer-coverage-trace-compares";

#[derive(clap::Args)]
pub struct Options {
    /// By default all, one after another
    #[arg(value_parser = TARGETS)]
    targets: Vec<String>,
    /// For each target
    #[arg(long, default_value_t = 600)]
    seconds: u32,
}

pub fn run(options: &Options) -> Result<()> {
    // Naming the platform keeps the flags away from build scripts.
    let platform = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
    let folder = crate::repository().join("target");
    let mut build = crate::cargo();
    build.args([
        "build",
        "--package",
        "minimalt-fuzz",
        "--features",
        "libfuzzer",
        "--target",
        &platform,
    ]);
    ensure!(
        build.arg("--target-dir").arg(&folder).env("RUSTFLAGS", COVERAGE).status()?.success(),
        "the targets do not build"
    );

    for name in TARGETS
        .iter()
        .filter(|name| options.targets.is_empty() || options.targets.iter().any(|t| t == *name))
    {
        let corpus = folder.join("corpus").join(name);
        std::fs::create_dir_all(&corpus)?;
        let mut fuzzer = Command::new(folder.join(&platform).join("debug/minimalt-fuzz"));
        fuzzer.env("MINIMALT_FUZZ", name).current_dir(&corpus);
        fuzzer.args([
            ".",
            "-verbosity=0",
            "-print_funcs=0",
            "-print_final_stats=1",
            "-timeout=20",
            "-max_len=4096",
        ]);
        println!("{name}: {} s", options.seconds);
        let status = fuzzer.arg(format!("-max_total_time={}", options.seconds)).status()?;
        ensure!(status.success(), "{name} failed; the input is in {}", corpus.display());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_target_is_left_out() {
        assert_eq!(super::TARGETS[..], minimalt_fuzz::TARGETS.map(|target| target.name));
    }
}
