//! The `--allow` of a command that offers a service. Its files are read with this user's rights,
//! which the daemon may lack, and again whenever they change.

use super::running::warn;
use anyhow::Result;
use minimalt_client::MAX_LINE;
use minimalt_daemon::config::{Allow, key_file, locate};
use minimalt_proto::Identity;
use minimalt_sodium::{Secret, SigningKey};
use std::cell::RefCell;
use std::convert::Infallible;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokio::sync::watch;

const LOOK_EVERY: Duration = Duration::from_millis(250);
/// So that all fit a socket's buffer, which an older daemon never reads.
const MAX_LABEL: usize = 256;

/// Each file's inode, length and time of change, if it is there.
type Stamps = Vec<Option<(u64, u64, i64, i64)>>;

pub(super) struct Allowed {
    /// With absolute paths.
    entries: Vec<String>,
    stamps: RefCell<Stamps>,
    current: watch::Sender<Allow>,
}

fn stamps(entries: &[String]) -> Stamps {
    let stamp = |path| {
        std::fs::metadata(path)
            .ok()
            .map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
    };
    entries.iter().filter_map(|entry| key_file(entry)).map(stamp).collect()
}

fn log_warnings(allow: Allow) -> Allow {
    allow.warnings.iter().for_each(|warning| tracing::warn!("{}", warning.on_one_line()));
    allow
}

impl Allowed {
    pub fn new(entries: &[String]) -> Result<Self> {
        let here: PathBuf = std::env::current_dir().unwrap_or_default();
        let absolute = |entry: &String| match key_file(entry.trim()) {
            Some(path) => format!("file:{}", locate(&here, path).display()),
            None => entry.clone(),
        };
        let entries: Vec<_> = entries.iter().map(absolute).collect();
        Ok(Self {
            stamps: stamps(&entries).into(),
            current: watch::Sender::new(log_warnings(Allow::parse(&entries, Path::new(""))?)),
            entries,
        })
    }

    /// For the keys that [`Self::for_daemon`] gives without their files.
    pub fn labels(&self) -> Vec<(String, String)> {
        let list = self.current.borrow();
        let labelled = |key: String| {
            Some((list.label(&key.parse().ok()?)?.chars().take(MAX_LABEL).collect(), key))
        };
        self.for_daemon()
            .into_iter()
            .filter_map(labelled)
            .map(|(label, key)| (key, label))
            .collect()
    }

    /// For a LISTEN: the keys themselves, unless they would not fit in its line.
    pub fn for_daemon(&self) -> Vec<String> {
        let keys = self.current.borrow().entries();
        if keys.is_empty() {
            // A LISTEN cannot list no key, so it lists one that nobody holds.
            vec![Identity::of(&SigningKey::from_seed(Secret::random())).to_string()]
        } else if keys.join(",").len() < MAX_LINE - 100 {
            keys
        } else {
            self.entries.clone()
        }
    }

    /// Takes up each change once it has lasted, since a file may be caught half written. A read that
    /// fails for want of descriptors is tried again.
    pub async fn follow(&self) -> Infallible {
        let mut before = stamps(&self.entries);
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            let now = stamps(&self.entries);
            if std::mem::replace(&mut before, now.clone()) != now || *self.stamps.borrow() == now {
                continue;
            }
            match Allow::read_again(&self.entries, Path::new("")).map(log_warnings) {
                Ok(allow) => {
                    self.stamps.replace(now);
                    self.current.send_if_modified(|held| {
                        std::mem::replace(held, allow).entries() != held.entries()
                    });
                }
                Err(error) => warn(&error.context("the list of who is allowed stays as it was")),
            }
        }
    }

    /// Ends when the list is no longer what it is now.
    pub fn change(&self) -> impl Future<Output = ()> + use<> {
        let mut lists = self.current.subscribe();
        async move { _ = lists.changed().await }
    }

    /// Ends when the user is not allowed. For a new caller, a change counts at once.
    pub fn exclusion(&self, user: Option<Identity>) -> impl Future<Output = ()> + use<> {
        let excludes = move |allow: &Allow| !allow.admits(user.as_ref());
        let is_out = *self.stamps.borrow() != stamps(&self.entries)
            && Allow::read_again(&self.entries, Path::new("")).is_ok_and(|allow| excludes(&allow));
        let mut lists = self.current.subscribe();
        async move { drop(lists.wait_for(|allow| is_out || excludes(allow)).await) }
    }
}
