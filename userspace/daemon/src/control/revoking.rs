//! Puts each new revocation list in force.

use super::reload::Reloader;
use super::revocations::RevocationFiles;
use crate::shared::Shared;
use std::time::Duration;
use tokio::time::{sleep, timeout};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// How long a daemon that has just started holds back callers with keys, while no directory answers.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// Ends when a directory's lists are in force, or none has answered in time.
pub(super) async fn until_checked(shared: &Shared, reloader: &Reloader) {
    if timeout(FIRST_ANSWER_TIMEOUT, shared.revocations.until_checked()).await.is_ok() {
        reloader.enforce_revocations().await;
    }
}

pub(super) async fn follow(shared: &Shared, reloader: &Reloader, files: &RevocationFiles) {
    let (mut lists, mut reloads) = (shared.revocations.subscribe(), reloader.subscribe());
    lists.mark_changed();
    loop {
        tokio::select! {
            _ = lists.changed() => {
                reloader.enforce_revocations().await;
                files.store().await;
            }
            _ = reloads.changed() => files.refresh(true).await,
            () = sleep(LOOK_EVERY) => {
                files.refresh(false).await;
                if files.needs_storing() {
                    files.store().await;
                }
            }
        }
    }
}
