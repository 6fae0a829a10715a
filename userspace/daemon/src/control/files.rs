//! Files are read on other threads, since a pipe, a dead mount or a name server can take for ever.

use anyhow::{Context, Result};
use std::time::Duration;
use tokio::sync::Semaphore;

const TIMEOUT: Duration = Duration::from_secs(30);

/// A read that hangs keeps its thread, and its permit.
static READERS: Semaphore = Semaphore::const_new(16);

pub(super) async fn read<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let on_another_thread = async {
        let permit = READERS.acquire().await?;
        let run = move || {
            let (result, _permit) = (work(), permit);
            minimalt_sodium::wipe_stack();
            result
        };
        tokio::task::spawn_blocking(run).await?
    };
    let timed = tokio::time::timeout(TIMEOUT, on_another_thread).await.ok();
    timed.with_context(|| {
        format!(
            "the files were not read within {TIMEOUT:?}; is one a pipe, or on a mount that hangs?"
        )
    })?
}
