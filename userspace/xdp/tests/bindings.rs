//! The bindings are checked in, so that no build needs libclang.

use bindgen::callbacks::{DeriveInfo, IntKind, ParseCallbacks};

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
fn bindings_match_the_c_headers() {
    check("bpf/shared.h", "../io/src/bindings.rs");
    check("bpf/router/shared.h", "src/router/bindings.rs");
}

fn check(header: &str, path: &str) {
    let bindings = bindgen::builder()
        .header(format!("../../{header}"))
        .allowlist_file(".*/shared.h")
        .raw_line(format!(
            "// Generated from {header} by userspace/xdp/tests/bindings.rs. Do not edit."
        ))
        .raw_line("#![allow(non_camel_case_types)]")
        .disable_header_comment()
        .layout_tests(false)
        .derive_debug(false)
        .prepend_enum_name(false)
        .parse_callbacks(Box::new(Callbacks));
    let expected = bindings.generate().unwrap().to_string();
    if std::env::var_os("UPDATE_BINDINGS").is_some() {
        std::fs::write(path, &expected).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == expected,
        "{path} is out of date\n  fix: run this test with UPDATE_BINDINGS=1"
    );
}
