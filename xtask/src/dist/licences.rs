//! The package's copyright file, with the notices of all that is linked into the binary.

use crate::{cargo, repository};
use anyhow::{Context, Result};
use minimalt_lab::output;
use serde_json::Value;
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

const NOTICE_FILES: [&str; 5] = ["LICENSE", "LICENCE", "COPYING", "COPYRIGHT", "NOTICE"];

fn notices_in(folder: &Path) -> Result<Vec<String>> {
    let mut notices = Vec::new();
    for file in fs::read_dir(folder)? {
        let (path, name) = file.map(|file| (file.path(), file.file_name()))?;
        let name = name.to_string_lossy().to_uppercase();
        if path.is_file() && NOTICE_FILES.iter().any(|start| name.starts_with(start)) {
            notices.push(String::from_utf8_lossy(&fs::read(path)?).trim().to_owned());
        }
    }
    Ok(notices)
}

pub fn notices(tuple: &str) -> Result<String> {
    let tree = "tree --locked --package minimalt --edges normal,no-proc-macro --prefix none";
    let linked = output(cargo().args(tree.split(' ')).args(["--target", tuple]))?;
    let metadata = "metadata --locked --format-version 1 --filter-platform";
    let metadata: Value =
        serde_json::from_str(&output(cargo().args(metadata.split(' ')).arg(tuple))?)?;

    let mut holders = BTreeMap::<String, Vec<String>>::new();
    for package in metadata["packages"].as_array().context("cargo lists no packages")? {
        let field = |name: &str| package[name].as_str().unwrap_or_default();
        let name = format!("{} v{}", field("name"), field("version"));
        if package["source"].is_null() || !linked.lines().any(|line| line == name) {
            continue;
        }
        let folder = Path::new(field("manifest_path")).with_file_name("");
        let mut notices = notices_in(&folder)?;
        if field("name") == "libsodium-sys-stable" {
            // It carries libsodium itself as an archive.
            let mut tar = Command::new("tar");
            tar.args(["-xzOf", "LATEST.tar.gz", "libsodium-stable/LICENSE"]).current_dir(&folder);
            notices.push(output(&mut tar)?);
        }
        if notices.is_empty() {
            notices.push("These crates name their licence and include no text of it.".into());
        }
        for notice in notices {
            holders.entry(notice).or_default().push(format!("{name} ({})", field("license")));
        }
    }

    let mut text = format!(
        "minimalt is licensed under the MIT licence, which follows, or under Apache-2.0, as you\n\
         choose. After it come the notices of the libraries that are linked into it.\n\n{}",
        fs::read_to_string(repository().join("LICENSE-MIT"))?
    );
    for (notice, crates) in holders {
        text += &format!("\n{}\n{}\n\n{notice}\n", "=".repeat(72), crates.join("\n"));
    }
    Ok(text)
}
