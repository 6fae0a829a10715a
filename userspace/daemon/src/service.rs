//! The daemon's life as a process: starting, signals, draining and systemd.

use crate::config::Config;
use crate::control::{Daemon, Predecessor, ReadyDaemon, notify};
use crate::listeners::{self, LateListener, Listeners};
use crate::router::Router;
use crate::{logging, privileges, process};
use anyhow::{Context, Result};
use minimalt_io::Datapath;
use minimalt_xdp::XdpHandle;
use sd_notify::NotifyState;
use std::io;
use std::path::PathBuf;
use tokio::signal::unix::{Signal, SignalKind, signal};

fn catch_signals() -> io::Result<[Signal; 3]> {
    Ok([
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
        signal(SignalKind::hangup())?,
    ])
}

/// An account that the daemon changes to could not make the folder.
fn make_state_folder(config: &Config) {
    let has_lists = config.policy.has_directory() || !config.policy.revocation_files.is_empty();
    if let Some((folder, account)) = config.state.as_ref().zip(config.run_as.as_ref())
        && has_lists
        && !folder.exists()
    {
        // If this fails, so does storing a list, which says why.
        let _ = std::fs::create_dir_all(folder).and_then(|()| {
            std::os::unix::fs::lchown(folder, Some(account.uid.into()), Some(account.gid.into()))
        });
    }
}

/// Runs until it is told to stop, or is taken over. It must be inside a tokio `LocalSet`.
pub async fn run(config: Option<PathBuf>, socket: Option<PathBuf>, take_over: bool) -> Result<()> {
    process::harden()?;
    let (is_named, mut config) = (config.is_some(), Config::load(config, socket)?);
    logging::init(config.log_format);
    let socket = config.socket.clone();
    let cannot_take_over = || format!("cannot take over from the daemon at {}", socket.display());
    let found = take_over.then(|| Predecessor::find(&config, is_named)).transpose();
    let mut predecessor = found.with_context(cannot_take_over)?.flatten();
    let mut signals = None;
    // Until they are caught, signals end this wait, or a take-over.
    if predecessor.is_none() {
        config.datapath.listen = listeners::wait_for_address("listen", &config.listen).await;
        signals = Some(catch_signals()?);
    }
    let inherited = predecessor.as_mut().map(|old| std::mem::take(&mut old.listeners));
    let listeners = Listeners::new(config.socket_group.clone(), inherited.unwrap_or_default());
    let api = listeners.api(&socket)?;
    let bind = |key, place: &Option<_>| {
        place.clone().map(|place| LateListener::bind(&listeners, key, place)).transpose()
    };
    let (metrics, tcp) =
        (bind("metrics", &config.metrics)?, bind("listen_tcp", &config.listen_tcp)?);
    // Now, since a port below 1024 takes a privilege.
    let tables = config.policy.proxies.iter().map(|table| listeners.for_table(table));
    let tables = tables.collect::<Result<Vec<_>>>()?;
    let (datapath, xdp) = match &mut predecessor {
        Some(old) => old.open_datapath(&config).with_context(cannot_take_over)?,
        None => minimalt_xdp::open(&config.datapath, &config.xdp)?,
    };
    let links = predecessor.as_mut().map(Predecessor::take_router_links).unwrap_or_default();
    let router = config.router.as_ref().zip(config.host_key.as_ref());
    let router = router.map(|(settings, key)| Router::attach(settings, key, links)).transpose()?;
    make_state_folder(&config);
    // Capabilities belong to a thread, so this comes before any other starts.
    privileges::drop_all(config.run_as.as_ref())?;
    logging::write_in_background()?;
    let ready = ReadyDaemon::new(
        config,
        (datapath, xdp, router),
        (api.socket.try_clone()?, listeners.clone()),
        false,
    )?;
    drop(tables);
    let (daemon, attach) = match predecessor {
        Some(old) => ready
            .take_over(old)
            .map(|(daemon, attach)| (daemon, Some(attach)))
            .with_context(cannot_take_over)?,
        None => (ready.start()?, None),
    };
    let [mut terminate, mut interrupt, mut hangup] = signals.map_or_else(catch_signals, Ok)?;
    listeners.own_files();
    metrics.into_iter().for_each(|listener| daemon.serve_metrics(listener));
    tcp.into_iter().for_each(|listener| daemon.serve_tcp(listener));
    minimalt_sodium::wipe_stack();

    let log_ready = daemon.log_ready(&socket);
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
        if let Some(attach) = attach {
            attach.await?;
        }
        log_ready.await;
        logging::flush();
        notify(&[NotifyState::Ready]);
        stop().await;
        drop(api);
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
    let sockets = (listener, Listeners::new(None, Default::default()));
    Ok((
        ReadyDaemon::new(config, (datapath, XdpHandle::default(), None), sockets, true)?.start()?,
        name,
    ))
}
