//! The daemon's life as a process: starting, signals, draining and systemd.

use crate::config::Config;
use crate::control::{Daemon, notify};
use crate::listeners::{self, LateListener};
use crate::{logging, privileges, process};
use anyhow::Result;
use minimalt_io::Datapath;
use minimalt_xdp::XdpHandle;
use sd_notify::NotifyState;
use std::path::PathBuf;
use tokio::signal::unix::{SignalKind, signal};

/// Runs until it is told to stop. It must be inside a tokio `LocalSet`.
pub async fn run(config: Option<PathBuf>, socket: Option<PathBuf>) -> Result<()> {
    process::harden()?;
    let mut config = Config::load(config, socket)?;
    logging::init(config.log_format);
    // Signals still have their usual effect, so they end this wait.
    config.datapath.listen = listeners::wait_for_address("listen", &config.listen).await;
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hangup = signal(SignalKind::hangup())?;
    let (listener, socket_file) =
        process::bind_api(&config.socket, config.socket_group.as_deref())?;
    let bind = |key, place: &Option<_>| {
        place.clone().map(|place| LateListener::bind(key, place)).transpose()
    };
    let (metrics, tcp) =
        (bind("metrics", &config.metrics)?, bind("listen_tcp", &config.listen_tcp)?);
    let datapath = minimalt_xdp::open(&config.datapath, &config.xdp)?;
    // Capabilities belong to a thread, so this comes before any other starts.
    privileges::drop_all(config.run_as.as_ref())?;
    logging::write_in_background()?;
    let daemon = Daemon::start(config, datapath, listener, false)?;
    metrics.into_iter().for_each(|listener| daemon.serve_metrics(listener));
    tcp.into_iter().for_each(|listener| daemon.serve_tcp(listener));
    daemon.log_ready(&socket_file.0);
    logging::flush();
    notify(&[NotifyState::Ready]);
    minimalt_sodium::wipe_stack();

    let (reloader, drain) = (daemon.reloader(), daemon.drain());
    let mut stop =
        async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    tokio::task::spawn_local(async move {
        while hangup.recv().await.is_some() {
            // It logs its own failure.
            let _ = reloader.reload().await;
        }
    });
    let follow_signals = async {
        stop().await;
        drop(socket_file);
        tracing::info!("draining");
        notify(&[NotifyState::Stopping]);
        // A second signal does not wait.
        tokio::select! { () = drain => {}, () = stop() => {} }
        Ok(())
    };
    daemon.run_until(follow_signals).await?;
    tracing::info!("stopped");
    Ok(())
}

/// Starts a daemon on UDP that serves only this process. Returns it, and its socket's name.
pub fn start_private(config: Config) -> Result<(Daemon, PathBuf)> {
    process::harden()?;
    let ((listener, name), datapath) =
        (process::bind_private()?, Datapath::bind(&config.datapath)?);
    // A client may have a privileged port of its own still to bind.
    if config.host_key.is_some() {
        privileges::drop_all(None)?;
    }
    Ok((Daemon::start(config, (datapath, XdpHandle::default()), listener, true)?, name))
}
