//! Compiles the gate, the dispatchers and the access router, which the library embeds.

use std::env;
use std::process::{Command, exit};

fn compile(source: &str, object: &str, defines: &[String]) {
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    let object = env::var("OUT_DIR").expect("cargo sets OUT_DIR") + "/" + object;
    // Debian keeps asm/types.h in a folder that clang does not search when it targets BPF.
    let arch_headers = format!("-idirafter/usr/include/{}-linux-gnu", env::consts::ARCH);
    let status = Command::new(&clang)
        .args(["-target", "bpfel", "-mcpu=v3", "-O2", "-g", "-Wall", "-Wextra", "-Werror"])
        .args(["-fno-strict-aliasing", "-fdebug-compilation-dir=.", &arch_headers])
        .args(defines)
        .args(["-c", &format!("../../bpf/{source}"), "-o", &object])
        .status();
    if !status.is_ok_and(|status| status.success()) {
        eprintln!("error: cannot compile bpf/{source} with {clang}");
        eprintln!("  fix: apt install clang libbpf-dev, or set CLANG");
        exit(1);
    }
}

fn main() {
    println!("cargo::rerun-if-changed=../../bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    compile("gate.c", "gate.o", &[]);
    compile("router/router.c", "router.o", &[]);
    // The loader takes a program's flags from its section, and its data's size from the object.
    for version in [2, 3] {
        for section in ["xdp", "xdp.frags"] {
            let defines = [format!("-DVERSION={version}"), format!("-DSECTION=\"{section}\"")];
            compile("dispatcher.c", &format!("dispatcher-{version}-{section}.o"), &defines);
        }
    }
}
