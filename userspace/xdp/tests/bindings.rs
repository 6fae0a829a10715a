//! The bindings are checked in, so that no build needs libclang.

use bindgen::callbacks::{DeriveInfo, IntKind, ParseCallbacks};

const BINDINGS: &str = "../io/src/bindings.rs";

#[derive(Debug)]
struct Callbacks;

impl ParseCallbacks for Callbacks {
    fn add_derives(&self, _: &DeriveInfo) -> Vec<String> {
        vec!["bytemuck::Pod".into(), "bytemuck::Zeroable".into()]
    }

    fn int_macro(&self, name: &str, _: i64) -> Option<IntKind> {
        (name.ends_with("_NS") || name == "SOLUTION_PACKETS").then_some(IntKind::U64)
    }
}

#[test]
fn bindings_match_the_c_header() {
    let bindings = bindgen::builder()
        .header("../../bpf/shared.h")
        .allowlist_file(".*/shared.h")
        .raw_line("// Generated from bpf/shared.h by userspace/xdp/tests/bindings.rs. Do not edit.")
        .raw_line("#![allow(non_camel_case_types)]")
        .disable_header_comment()
        .layout_tests(false)
        .derive_debug(false)
        .prepend_enum_name(false)
        .parse_callbacks(Box::new(Callbacks));
    let expected = bindings.generate().unwrap().to_string();
    if std::env::var_os("UPDATE_BINDINGS").is_some() {
        std::fs::write(BINDINGS, &expected).unwrap();
    }
    assert!(
        std::fs::read_to_string(BINDINGS).unwrap() == expected,
        "{BINDINGS} is out of date\n  fix: run this test with UPDATE_BINDINGS=1"
    );
}
