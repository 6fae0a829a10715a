//! Who may call a service.

use crate::config::{locate, text};
use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use minimalt_proto::Identity;
use std::path::Path;

const MAX_KEY_FILE: u64 = 16 << 20;
const MAX_WARNINGS: usize = 20;
const KEY_TEXT_LEN: usize = 52;

#[derive(Debug, Clone, Default)]
pub struct Allow {
    anyone: bool,
    any_key: bool,
    /// With their labels.
    keys: HashMap<Identity, String>,
    pub warnings: Vec<Warning>,
}

impl Allow {
    /// Each entry is a key, `file:PATH`, `any-key` or `anyone`. Paths start at `folder`.
    pub fn parse(entries: &[impl AsRef<str>], folder: &Path) -> Result<Self> {
        ensure!(
            !entries.is_empty(),
            "`allow` is empty; list keys, \"file:PATH\", \"any-key\" or \"anyone\""
        );
        let mut allow = Self::default();
        for entry in entries.iter().map(|entry| entry.as_ref().trim()) {
            if entry.eq_ignore_ascii_case("anyone") {
                allow.anyone = true;
            } else if entry.eq_ignore_ascii_case("any-key") {
                allow.any_key = true;
            } else if let Some(path) = key_file(entry) {
                let file = KeyFile::read(&locate(folder, path))?;
                allow.keys.extend(file.entries);
                allow.warnings.extend(file.warnings);
            } else {
                let key = public_key(entry)
                    .context("`allow` takes keys, \"file:PATH\", \"any-key\" and \"anyone\"")?;
                allow.keys.insert(key, String::new());
                allow.warnings.extend((!key.is_valid()).then(|| Warning {
                    problem: format!("`allow` has {key}, which is mistyped, and is nobody's key"),
                    fix: "copy it again from `minimalt pubkey`",
                }));
            }
        }
        Ok(allow)
    }

    pub fn admits(&self, user: Option<&Identity>) -> bool {
        self.anyone || user.is_some_and(|user| self.any_key || self.keys.contains_key(user))
    }

    /// The same list, with no files, and sorted.
    pub fn entries(&self) -> Vec<String> {
        let words = [self.anyone.then_some("anyone"), self.any_key.then_some("any-key")];
        let words = words.into_iter().flatten().map(String::from);
        let mut entries: Vec<_> = words.chain(self.keys.keys().map(Identity::to_string)).collect();
        entries.sort();
        entries
    }

    pub fn label(&self, user: &Identity) -> Option<&str> {
        self.keys.get(user).map(String::as_str).filter(|label| !label.is_empty())
    }
}

pub fn key_file(entry: &str) -> Option<&str> {
    entry
        .split_once(':')
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("file"))
        .map(|(_, path)| path)
}

/// The errors never quote the text, which may be a secret key given by mistake.
pub fn public_key(text: &str) -> Result<Identity> {
    ensure!(
        !crate::config::keyfile::looks_secret(text),
        "this is a secret key; `minimalt pubkey FILE` prints the public one"
    );
    Ok(text.parse()?)
}

/// A slip in a file that an earlier release took in silence, and that must not stop a daemon.
#[derive(Debug, Clone)]
pub struct Warning {
    pub problem: String,
    pub fix: &'static str,
}

impl Warning {
    pub fn on_one_line(&self) -> String {
        format!("{} (fix: {})", self.problem, self.fix)
    }
}

/// Lines of `KEY label`.
#[derive(Default)]
pub struct KeyFile {
    pub entries: Vec<(Identity, String)>,
    /// Keys that stand inside labels. A list that refuses must count them, and one that admits must not.
    pub strays: Vec<Identity>,
    pub warnings: Vec<Warning>,
}

fn keys_inside(label: &str) -> impl Iterator<Item = Identity> {
    let texts = label.as_bytes().windows(KEY_TEXT_LEN).filter_map(|text| str::from_utf8(text).ok());
    texts.filter_map(|text| text.parse().ok()).filter(Identity::is_valid)
}

impl KeyFile {
    pub fn read(path: &Path) -> Result<Self> {
        let mut file = Self::default();
        for (number, line) in text::lines(&text::read(path, MAX_KEY_FILE)?) {
            let place = || format!("{} line {number}", path.display());
            let (key, label) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
            let (key, label) = (public_key(key).with_context(place)?, label.trim());
            let strays = file.strays.len();
            file.strays.extend(keys_inside(label));
            let slips = [
                (!key.is_valid()).then_some((
                    "its key is mistyped, and is nobody's",
                    "copy it again from `minimalt pubkey`",
                )),
                (file.strays.len() > strays).then_some((
                    "it holds a second key, which counts in `revoked` and not in `allow`",
                    "put each key on a line of its own",
                )),
            ];
            for (problem, fix) in
                slips.into_iter().flatten().take(MAX_WARNINGS - file.warnings.len())
            {
                file.warnings.push(Warning { problem: format!("{}: {problem}", place()), fix });
            }
            file.entries.push((key, label.to_owned()));
        }
        Ok(file)
    }
}
