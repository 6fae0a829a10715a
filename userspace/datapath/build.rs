//! Compiles the gate, which the library embeds.

use std::env;
use std::process::{Command, exit};

fn main() {
    println!("cargo::rerun-if-changed=../../bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    let object = env::var("OUT_DIR").expect("cargo sets OUT_DIR") + "/gate.o";
    // Debian keeps asm/types.h in a folder that clang does not search when it targets BPF.
    let arch_headers = format!("-idirafter/usr/include/{}-linux-gnu", env::consts::ARCH);
    let status = Command::new(&clang)
        .args(["-target", "bpfel", "-mcpu=v3", "-O2", "-g", "-Wall", "-Wextra", "-Werror"])
        .args(["-fno-strict-aliasing", "-fdebug-compilation-dir=.", &arch_headers])
        .args(["-c", "../../bpf/gate.c", "-o", &object])
        .status();
    if !status.is_ok_and(|status| status.success()) {
        eprintln!("error: cannot compile bpf/gate.c with {clang}");
        eprintln!("  fix: apt install clang libbpf-dev, or set CLANG");
        exit(1);
    }
}
