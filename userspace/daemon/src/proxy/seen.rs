//! The names once seen with a record. Whoever can later hide a record must not gain plaintext.
//!
//! The file is only appended to, and is read again when it changes. So several proxies can share
//! one, and a name that is deleted from it is released at once.

use super::destination::canonical;
use anyhow::{Context, Result, ensure};
use foldhash::HashSet;
use minimalt_runtime::text;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::SystemTime;

const FORMAT: &str = "minimalt-seen-names-v0";
const MAX_NAMES: usize = 100_000;
const MAX_FILE: u64 = 32 << 20;

pub(super) struct Seen {
    path: PathBuf,
    names: HashSet<String>,
    /// The file's inode, length and time when `names` was read from it.
    stamp: Option<(u64, u64, SystemTime)>,
    /// A name could not be written, so the file no longer proves that a name was never seen.
    incomplete: bool,
}

impl Seen {
    pub fn open(path: PathBuf) -> Result<Self> {
        let mut seen = Self { path, names: HashSet::default(), stamp: None, incomplete: false };
        let name = seen.path.display().to_string();
        let file = File::options().create(true).append(true).mode(0o600).open(&seen.path);
        if file.with_context(|| format!("cannot write {name}"))?.metadata()?.len() == 0 {
            seen.append(FORMAT).with_context(|| format!("cannot write {name}"))?;
        }
        seen.refresh()?;
        Ok(seen)
    }

    fn refresh(&mut self) -> Result<()> {
        let name = self.path.display();
        let file = fs::metadata(&self.path).with_context(|| format!("cannot read {name}"))?;
        let stamp = Some((file.ino(), file.len(), file.modified()?));
        if stamp != self.stamp {
            let contents = text::read(&self.path, MAX_FILE)?;
            let mut lines = text::lines(&contents).map(|(_, line)| line);
            ensure!(
                lines.next().is_some_and(|line| line.eq_ignore_ascii_case(FORMAT)),
                "{name} does not start with the line {FORMAT}; name another file for the plain fallback"
            );
            let names = lines.filter_map(|line| line.split_whitespace().next());
            (self.names, self.stamp) = (names.map(canonical).collect(), stamp);
        }
        Ok(())
    }

    fn append(&self, line: &str) -> Result<()> {
        let mut file = File::options().read(true).append(true).open(&self.path)?;
        let mut last = *b"\n";
        if let Some(offset) = file.metadata()?.len().checked_sub(1) {
            file.read_exact_at(&mut last, offset)?;
        }
        let gap = if last == *b"\n" { "" } else { "\n" };
        file.write_all(format!("{gap}{line}\n").as_bytes())?;
        Ok(file.sync_data()?)
    }

    /// It cannot fail, since the connection that it is for is encrypted anyway.
    pub fn remember(&mut self, name: &str) {
        let written = self.refresh().and_then(|()| {
            if self.names.contains(name) {
                return Ok(());
            }
            ensure!(self.names.len() < MAX_NAMES, "it is at its limit of {MAX_NAMES} names");
            self.append(name)
        });
        if let Err(error) = written
            && !std::mem::replace(&mut self.incomplete, true)
        {
            let file = self.path.display();
            tracing::error!("cannot add {name} to {file}, so nothing falls back now: {error:#}");
        }
    }

    pub fn ensure_never_seen(&mut self, name: &str) -> Result<()> {
        self.refresh()?;
        let file = self.path.display();
        ensure!(
            !self.names.contains(name),
            "it once had a record and now has none; to allow plain TCP, delete it from {file}"
        );
        ensure!(
            self.names.len() < MAX_NAMES,
            "nothing falls back while {file} holds {MAX_NAMES} names; delete some"
        );
        ensure!(
            !self.incomplete,
            "nothing falls back, since a name could not be added to {file}; mend that and restart"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(seen: &mut Seen, name: &str) -> String {
        format!("{:#}", seen.ensure_never_seen(name).unwrap_err())
    }

    #[test]
    fn file_is_read_as_people_save_it_and_shared_between_proxies() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("seen");
        fs::write(&path, format!("\u{feff}# mine\r\n{FORMAT}\r\n\r\nOld.Example. # why")).unwrap();
        let [mut one, mut other] = [(); 2].map(|()| Seen::open(path.clone()).unwrap());
        other.ensure_never_seen("new.example").unwrap();
        one.remember("new.example");
        for name in ["old.example", "new.example"] {
            assert!(refusal(&mut other, name).contains("once had a record"));
        }
        fs::write(&path, FORMAT).unwrap();
        one.ensure_never_seen("old.example").unwrap();
    }

    #[test]
    fn nothing_falls_back_when_the_file_is_full_lost_or_foreign() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("seen");
        let mut seen = Seen::open(path.clone()).unwrap();
        let names = String::from_iter((0..MAX_NAMES).map(|index| format!("host{index}\n")));
        fs::write(&path, format!("{FORMAT}\n{names}")).unwrap();
        assert!(refusal(&mut seen, "new").contains("holds 100000 names"));

        fs::remove_file(&path).unwrap();
        assert!(refusal(&mut seen, "new").contains("cannot read"));
        seen.remember("lost");
        fs::write(&path, FORMAT).unwrap();
        assert!(refusal(&mut seen, "lost").contains("could not be added"));

        fs::write(&path, "minimalt-seen-names-v1\n").unwrap();
        assert!(Seen::open(path).is_err());
    }
}
