//! The CAs' revocation lists on disk: the files of `revocations`, and the copies in `state`.

use super::files;
use crate::config::read_revocations;
use crate::shared::Shared;
use anyhow::{Context, Result};
use minimalt_directory::RevocationList;
use minimalt_io::now;
use minimalt_proto::Time;
use minimalt_runtime::text;
use std::cell::{Cell, RefCell};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Each file's path, and its inode, length and time of change if it is there.
type Stamps = Vec<(PathBuf, Option<(u64, u64, i64, i64)>)>;
type Found = Vec<(PathBuf, Result<Option<RevocationList>>)>;

pub(super) struct RevocationFiles {
    shared: Arc<Shared>,
    /// Has each CA's newest list under its key, and any earlier ones that still count.
    folder: Option<PathBuf>,
    stamps: RefCell<Stamps>,
    read_problem: RefCell<Option<String>>,
    write_problem: RefCell<Option<String>>,
    lost_key: RefCell<Option<String>>,
    /// When the files of `revocations` were last found in order.
    checked_at: Cell<Option<Time>>,
}

fn stamps(paths: &[PathBuf]) -> Stamps {
    let stamp = |file: fs::Metadata| (file.ino(), file.len(), file.ctime(), file.ctime_nsec());
    paths.iter().map(|path| (path.clone(), fs::metadata(path).ok().map(stamp))).collect()
}

fn read_all(paths: impl IntoIterator<Item = PathBuf>) -> Found {
    paths.into_iter().map(|path| (path.clone(), read_revocations(&path))).collect()
}

fn read_stored(folder: Option<&Path>) -> Found {
    let entries =
        folder.and_then(|folder| fs::read_dir(folder).ok()).into_iter().flatten().flatten();
    read_all(entries.map(|entry| entry.path()).filter(|path| path.extension().is_none()))
}

/// Another daemon may share the folder, and have a newer one.
fn store(path: &Path, list: &RevocationList) -> Result<()> {
    if read_revocations(path).ok().flatten().is_some_and(|held| held.number() >= list.number()) {
        return Ok(());
    }
    let folder = path.with_file_name("");
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    text::replace(path, &list.to_text())
}

/// Logs a problem when it is new.
fn note(slot: &RefCell<Option<String>>, problem: Option<String>) {
    let problem = problem.map(|text| text.replace("\n ", ";"));
    if let Some(problem) = problem.as_ref().filter(|_| *slot.borrow() != problem) {
        tracing::warn!("{problem}");
    }
    slot.replace(problem);
}

impl RevocationFiles {
    /// Reads what is there now. The caller puts it in force.
    pub fn open(shared: Arc<Shared>, state: Option<&Path>) -> Self {
        let (stamps, read_problem, write_problem, lost_key, checked_at) = Default::default();
        let folder = state.map(|state| state.join("revocations"));
        let this =
            Self { shared, folder, stamps, read_problem, write_problem, lost_key, checked_at };
        let own = read_all(this.shared.policy.load().revocation_files.clone());
        this.offer(read_stored(this.folder.as_deref()), own);
        this
    }

    fn offer(&self, stored: Found, own: Found) {
        let (revocations, names) =
            (&self.shared.revocations, self.shared.policy.load().names.clone());
        for (_, found) in stored {
            match found {
                // It may be of a CA that is no longer trusted.
                Ok(list) => drop(list.map(|list| revocations.offer(&names, Arc::new(list)))),
                Err(error) => tracing::warn!("{}", format!("{error:#}").replace("\n ", ";")),
            }
        }
        let problems = own.into_iter().filter_map(|(path, found)| match found {
            Ok(list) => {
                let why = revocations.offer(&names, Arc::new(list?)).err()?;
                Some(format!("{} does not count: {why}", path.display()))
            }
            Err(error) => Some(format!("{error:#}")),
        });
        note(&self.read_problem, Vec::from_iter(problems).pop());
    }

    /// Reads the files again if they have changed, or if `forced`.
    pub async fn refresh(&self, forced: bool) {
        let (paths, folder) =
            (self.shared.policy.load().revocation_files.clone(), self.folder.clone());
        if paths.is_empty() && !forced {
            return;
        }
        let old = Some(self.stamps.borrow().clone())
            .filter(|_| !forced && self.read_problem.borrow().is_none());
        let read = files::read(move || {
            let new = stamps(&paths);
            let stored = || read_stored(folder.as_deref().filter(|_| forced));
            Ok((old.as_ref() != Some(&new)).then(|| (new, stored(), read_all(paths))))
        });
        match read.await {
            Ok(Some((stamps, stored, own))) => {
                self.stamps.replace(stamps);
                self.offer(stored, own);
            }
            Ok(None) => {}
            Err(error) => note(&self.read_problem, Some(format!("`revocations`: {error:#}"))),
        }
        if self.read_problem.borrow().is_none() && !self.stamps.borrow().is_empty() {
            self.checked_at.set(Some(now()));
        }
    }

    pub async fn store(&self) {
        let (lists, folder) = (self.shared.revocations.lists(), self.folder.clone());
        let earlier = self.shared.revocations.earlier_lists();
        let stored = files::read(move || {
            let folder = || folder.as_deref().context("this account has no home folder");
            // These go first, since the newest takes the place of one of them.
            let earlier = earlier
                .iter()
                .map(|list| (list, format!("-{}-{}", list.number(), list.issued().0)));
            earlier.chain(lists.iter().map(|list| (list, String::new()))).try_for_each(
                |(list, suffix)| {
                    store(&folder()?.join(format!("{}{suffix}", list.authority())), list)
                },
            )
        });
        let explain = |error| {
            format!(
                "a restart would forget the revocations: {error:#} (fix: set `state` to a folder that the daemon may write)"
            )
        };
        note(&self.lost_key, self.shared.revocations.lost_key());
        note(&self.write_problem, stored.await.err().map(explain));
    }

    pub fn needs_storing(&self) -> bool {
        self.write_problem.borrow().is_some()
    }

    pub fn problem(&self) -> Option<String> {
        let own = self.read_problem.borrow().clone().or(self.write_problem.borrow().clone());
        own.or(self.lost_key.borrow().clone()).or_else(|| self.shared.revocations.problem())
    }

    pub fn checked_at(&self) -> Option<Time> {
        self.checked_at.get().max(self.shared.revocations.checked_at())
    }
}
