//! `socks`: a SOCKS5 proxy. The name asked for is the host, and the port is the service.

mod handshake;

use super::local::{Local, LocalListener};
use super::proxy::Proxy;
use super::running::{spawn, until_stopped, warn};
use anyhow::{Context, Result, anyhow};
use handshake::{Rejection, Reply, read_request};
use minimalt_client::{Code, Error};
use minimalt_daemon::config::StreamAddress;
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::oneshot;
use tokio::time::timeout;

/// Programs that have yet to say where they are going. With one more, the slowest gives way.
const MAX_HANDSHAKES: usize = 1024;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long, and through how many more bytes, a program that is turned away may take to hang up.
const FAREWELL: (Duration, u64) = (Duration::from_secs(1), 64 * 1024);

pub async fn socks(proxy: Proxy, listen: &StreamAddress) -> Result<()> {
    let (proxy, mut handshakes) = (Arc::new(proxy), VecDeque::<oneshot::Sender<()>>::new());
    let stopped = until_stopped(async {
        let listener = LocalListener::bind(listen)?;
        tracing::info!("SOCKS5 on {}", listener.address()?);
        loop {
            let (local, (place, turn)) = (listener.accept().await, oneshot::channel());
            if handshakes.len() == MAX_HANDSHAKES {
                handshakes.retain(|place| !place.is_closed());
                handshakes.drain(..usize::from(handshakes.len() == MAX_HANDSHAKES));
            }
            handshakes.push_back(place);
            spawn(serve(proxy.clone(), local, turn));
        }
    });
    stopped.await.inspect(|()| proxy.log_total())
}

async fn serve(proxy: Arc<Proxy>, mut local: Local, turn: oneshot::Receiver<()>) -> Result<()> {
    let late =
        |_| Err(Rejection::new(Reply::Failure, format!("none came within {HANDSHAKE_TIMEOUT:?}")));
    let request = tokio::select! {
        biased;
        request = timeout(HANDSHAKE_TIMEOUT, read_request(local.stream())) => request.unwrap_or_else(late),
        _ = turn => return Err(anyhow!("refused a SOCKS request: {MAX_HANDSHAKES} later programs came before it")),
    };
    let to = match request {
        Ok(to) => to,
        Err(rejection) => return turn_away(local, rejection).await,
    };
    let way = match proxy.choose(&to).await {
        Ok(way) => way,
        Err(error) => {
            let rejection = Rejection::new(reply_for(&error), format!("{to}: {error:#}"));
            return turn_away(local, rejection).await;
        }
    };
    // The server has heard nothing yet. From here on a failure can only be a reset.
    let carried = async {
        local.stream().write_all(&Reply::Succeeded.encode()).await?;
        proxy.carry(local, way).await
    };
    carried.await.with_context(|| to.to_string())
}

fn reply_for(error: &anyhow::Error) -> Reply {
    match (error.downcast_ref::<Error>(), error.downcast_ref::<io::Error>().map(io::Error::kind)) {
        (Some(Error::Refused(refusal)), _) => match refusal.code {
            Code::Untrusted | Code::Denied => Reply::NotAllowed,
            Code::Timeout | Code::NotFound => Reply::HostUnreachable,
            _ => Reply::Failure,
        },
        (Some(_), _) => Reply::Failure,
        (None, Some(io::ErrorKind::ConnectionRefused)) => Reply::ConnectionRefused,
        (None, Some(_)) => Reply::HostUnreachable,
        (None, None) => Reply::NotAllowed,
    }
}

async fn turn_away(mut local: Local, Rejection { answer, reason }: Rejection) -> Result<()> {
    warn(&anyhow!("refused a SOCKS request: {reason}"));
    // Closing over unread bytes would be a RST, which can destroy the answer.
    let farewell = async {
        local.stream().write_all(&answer).await?;
        local.stream().shutdown().await?;
        tokio::io::copy(&mut local.stream().take(FAREWELL.1), &mut tokio::io::sink()).await
    };
    let _ = timeout(FAREWELL.0, farewell).await;
    local.close()
}
