//! Who may call a service.

use super::locate;
use anyhow::{Context, Result, ensure};
use hashlink::LinkedHashMap;
use minimalt_proto::Identity;
use minimalt_runtime::{keyfile, text};
use serde::{Deserialize, Serialize};
use std::path::Path;

const MAX_KEY_FILE: u64 = 16 << 20;
const MAX_WARNINGS: usize = 20;
const KEY_TEXT_LEN: usize = 52;
const COPY_AGAIN: &str = "copy it again from `minimalt pubkey`";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Allow {
    anyone: bool,
    any_key: bool,
    /// With their labels, in the order written.
    keys: LinkedHashMap<Identity, String>,
    #[serde(skip)]
    pub warnings: Vec<Warning>,
}

impl Allow {
    /// Each entry is a key, `file:PATH`, `any-key` or `anyone`. Paths start at `folder`.
    pub fn parse(entries: &[impl AsRef<str>], folder: &Path) -> Result<Self> {
        Self::with_files(entries, |path| KeyFile::read(&locate(folder, path)))
    }

    /// For entries that are in use: a file or a line that has gone wrong admits nobody, with a warning.
    pub fn read_again(entries: &[String], folder: &Path) -> Result<Self> {
        Self::with_files(entries, |path| KeyFile::read_again(&locate(folder, path)))
    }

    fn with_files(
        entries: &[impl AsRef<str>],
        read: impl Fn(&str) -> Result<KeyFile>,
    ) -> Result<Self> {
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
                let file = read(path)?;
                allow.keys.extend(file.entries);
                allow.warnings.extend(file.warnings);
            } else {
                let key = public_key(entry)
                    .context("`allow` takes keys, \"file:PATH\", \"any-key\" and \"anyone\"")?;
                allow.keys.insert(key, String::new());
                allow.warnings.extend((!key.is_valid()).then(|| Warning {
                    problem: format!("`allow` has {key}, which is mistyped, and is nobody's key"),
                    fix: COPY_AGAIN,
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

    pub fn keys(&self) -> impl Iterator<Item = Identity> {
        self.keys.keys().copied()
    }

    pub fn lists(&self, user: &Identity) -> bool {
        self.keys.contains_key(user)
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
        !keyfile::looks_secret(text),
        "this is a secret key; `minimalt pubkey FILE` prints the public one"
    );
    Ok(text.parse()?)
}

/// A mistake in a file that must not stop a daemon, since version 0 accepts it.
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
    /// Keys that stand inside labels or comments. A list that refuses must count them, and one that admits must not.
    pub strays: Vec<Identity>,
    pub warnings: Vec<Warning>,
}

fn keys_inside(label: &str) -> impl Iterator<Item = Identity> {
    let texts = label.as_bytes().windows(KEY_TEXT_LEN).filter_map(|text| str::from_utf8(text).ok());
    texts.filter_map(|text| text.parse().ok()).filter(Identity::is_valid)
}

/// A key that was appended to a file whose last line was a comment with no newline.
fn key_joined_to(comment: &str) -> Option<Identity> {
    comment.split_whitespace().find_map(|word| {
        let (before, key) = word.split_at_checked(word.len().checked_sub(KEY_TEXT_LEN)?)?;
        let is_joined = before.ends_with(|c: char| c.is_alphanumeric() || ".\u{feff}".contains(c));
        key.parse().ok().filter(|key: &Identity| is_joined && key.is_valid())
    })
}

impl KeyFile {
    /// A line that starts with no key is an error.
    pub fn read(path: &Path) -> Result<Self> {
        let (file, bad_line) = Self::parse(path, &text::read(path, MAX_KEY_FILE)?);
        bad_line.map_or(Ok(file), Err)
    }

    /// For a list that is in use. What cannot be read admits nobody, since the mistake may have come
    /// with a removal. It fails only when this process is short of descriptors or memory.
    fn read_again(path: &Path) -> Result<Self> {
        let (mut file, problem) = match text::read(path, MAX_KEY_FILE) {
            Ok(contents) => Self::parse(path, &contents),
            Err(error) if is_shortage(&error) => return Err(error),
            Err(error) => (Self::default(), Some(error)),
        };
        if let Some(error) = problem {
            file.warn(format!("{error:#}; this admits nobody"), "mend the file");
        }
        Ok(file)
    }

    /// Skips the lines that start with no key, and returns the error of the first.
    fn parse(path: &Path, contents: &str) -> (Self, Option<anyhow::Error>) {
        let (mut file, mut bad_line) = (Self::default(), None);
        for (number, line) in text::lines_with_comments(contents) {
            let place = format!("{} line {number}", path.display());
            if let Err(error) = file.add_line(line, &place) {
                bad_line.get_or_insert(error.context(place));
            }
        }
        (file, bad_line)
    }

    fn add_line(&mut self, line: &str, place: &str) -> Result<()> {
        if line.starts_with('#') {
            self.add_strays(key_joined_to(line), place, "a key runs into its comment, and");
            return Ok(());
        }
        let (key, label) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let (key, label) = (public_key(key)?, label.trim());
        if !key.is_valid() {
            self.warn(format!("{place}: its key is mistyped, and is nobody's"), COPY_AGAIN);
        }
        self.add_strays(keys_inside(label), place, "it holds a second key, which");
        self.entries.push((key, label.to_owned()));
        Ok(())
    }

    fn add_strays(&mut self, keys: impl IntoIterator<Item = Identity>, place: &str, mistake: &str) {
        let before = self.strays.len();
        self.strays.extend(keys);
        if self.strays.len() > before {
            let problem = format!("{place}: {mistake} counts in `revoked` and not in `allow`");
            self.warn(problem, "put each key on a line of its own");
        }
    }

    fn warn(&mut self, problem: String, fix: &'static str) {
        if self.warnings.len() < MAX_WARNINGS {
            self.warnings.push(Warning { problem, fix });
        }
    }
}

fn is_shortage(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref().and_then(std::io::Error::raw_os_error);
    matches!(code, Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM))
}
