//! `reload --take-over`. systemd can start a process inside a running service only to reload it, and
//! waits for that process to end.

use super::{print, reload};
use anyhow::{Context, Result, bail, ensure};
use minimalt_api::{ApiCommand, Status};
use minimalt_client::Client;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf, absolute};
use std::process::{Command, Stdio};
use std::time::Duration;

const LOOK_EVERY: Duration = Duration::from_millis(20);

async fn status(client: &Client) -> Result<Status> {
    let (_, json) = client.command(&ApiCommand::Status { max_tunnels: Some(0) }).await?;
    Ok(serde_json::from_str(&json)?)
}

pub async fn upgrade(client: &Client, config: Option<PathBuf>) -> Result<()> {
    let old = status(client).await?;
    if !old.binary_replaced {
        return reload(client).await;
    }
    let mut daemon = Command::new(std::env::current_exe()?);
    daemon.args(["daemon", "--take-over", "--socket"]).arg(client.socket());
    // Otherwise it would keep this command's standard error open, and lose its log with that.
    daemon.env(minimalt_daemon::SAME_LOG_VARIABLE, "1");
    // A unit whose ExecStart alone was overridden must not change its configuration unnoticed.
    if let Some(config) = config {
        ensure!(
            old.config.as_deref().map(Path::new) == Some(&absolute(&config)?),
            "the daemon reads {:?}, not {config:?}\n  fix: give --config the same file; under systemd, in ExecReload",
            old.config.unwrap_or_default()
        );
        daemon.arg("--config").arg(config);
    }
    let spawned = daemon.stdin(Stdio::null()).stdout(Stdio::null()).process_group(0).spawn();
    let mut successor = spawned.context("cannot start the new daemon")?;
    loop {
        if let Some(exit) = successor.try_wait()? {
            bail!(
                "the new daemon did not take over ({exit}); the reason is above, or in the daemon's log"
            );
        }
        match status(client).await {
            Ok(new) if new.pid == successor.id() => {
                return print(format!(
                    "minimalt {} has taken over, as process {}",
                    new.version, new.pid
                ));
            }
            _ => tokio::time::sleep(LOOK_EVERY).await,
        }
    }
}
