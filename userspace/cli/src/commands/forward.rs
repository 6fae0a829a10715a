//! `forward`: a local listener whose callers all go to one service.

use super::local::LocalListener;
use super::running::{spawn, until_stopped, warn};
use super::udp;
use anyhow::{Context, Result, ensure};
use minimalt_api::{ApiCommand, Connect};
use minimalt_client::{Client, Dial};
use minimalt_daemon::config::StreamAddress;
use minimalt_directory::HostAddress;
use minimalt_proto::ServiceName;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::io::AsyncBufReadExt;

const OFFER_EVERY: Duration = Duration::from_secs(1);

/// Finds at the start the mistakes that would fail every connection.
pub(super) fn check_destination(host: &str, service: Option<&str>) -> Result<()> {
    service.map(str::parse::<ServiceName>).transpose()?;
    ensure!(
        !host.is_empty() && !host.contains(|c: char| c == ' ' || c == '=' || c.is_control()),
        "{host:?} is not an alias, a name or KEY@ADDRESS:PORT"
    );
    if host.contains('@') {
        host.parse::<HostAddress>().map_err(anyhow::Error::msg)?;
    }
    Ok(())
}

/// Has the daemon serve the listener, and logs its reports until it goes.
async fn hand_over(client: &Client, dial: &Dial, listener: BorrowedFd<'_>) -> Result<()> {
    let (_, stream) = client.begin(&ApiCommand::Forward(Connect::new(dial, false))).await?;
    minimalt_io::descriptors::send(stream.get_ref().as_fd(), b"\n", &[listener])?;
    let mut lines = stream.lines();
    while let Some(report) = lines.next_line().await? {
        warn(&anyhow::Error::msg(report));
    }
    Ok(())
}

pub async fn forward(
    client: Client,
    listen: &StreamAddress,
    dial: Dial,
    idle_timeout: Option<Duration>,
) -> Result<()> {
    check_destination(&dial.host, Some(&dial.service))?;
    if let StreamAddress::Udp(place) = listen {
        let address =
            place.resolve_one().await.with_context(|| format!("cannot listen on {listen}"))?;
        return until_stopped(udp::forward(client, address, dial, idle_timeout)).await;
    }
    ensure!(idle_timeout.is_none(), "--idle-timeout is only for a udp: listener");
    let way = Arc::new((client, dial));
    until_stopped(async {
        let (mut listener, mut offer_at) = (LocalListener::bind(listen)?, Instant::now());
        tracing::info!("forwarding {}", listener.address()?);
        loop {
            if Instant::now() >= offer_at {
                // Failing that, as for a user who is no admin, this process carries the connections.
                listener = listener
                    .lend(async |socket| drop(hand_over(&way.0, &way.1, socket).await))
                    .await?;
                offer_at = Instant::now() + OFFER_EVERY;
            }
            let (local, way) = (listener.accept().await, way.clone());
            spawn(async move {
                let mut first = Vec::new();
                local.waiting_input(&mut first)?;
                local.call(&way.0, &way.1, first).await
            });
        }
    })
    .await
}
