//! One binary for all targets. `cargo xtask fuzz` names one in `MINIMALT_FUZZ`.

#![no_main]

use minimalt_fuzz::{TARGETS, Target};
use std::sync::LazyLock;

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("MINIMALT_FUZZ").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).expect("MINIMALT_FUZZ names a target")
});

libfuzzer_sys::fuzz_target!(
    init: {
        // libFuzzer reads the corpus, which is the working folder, after this.
        for (index, seed) in (TARGET.seeds)().iter().enumerate() {
            std::fs::write(format!("seed-{index}"), seed).expect("the corpus is writable");
        }
    },
    |input: &[u8]| (TARGET.run)(input)
);
