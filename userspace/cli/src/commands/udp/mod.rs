//! `forward udp:` and `serve --to udp:`: one datagram of a connection for each of UDP's.

mod flows;

pub(super) use flows::forward;

use super::running::warn;
use anyhow::{Context, Result, anyhow, ensure};
use minimalt_client::frame::MAX_DATAGRAM;
use minimalt_client::{Connection, Message, Receiver};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use tokio::net::UdpSocket;

/// One byte over, so that a datagram that is too large shows.
const BUFFER_LEN: usize = MAX_DATAGRAM + 1;

fn fits(len: usize, from: SocketAddr) -> bool {
    if len > MAX_DATAGRAM {
        warn(&anyhow!("dropped a datagram from {from}: the limit is {MAX_DATAGRAM} bytes"));
    }
    len <= MAX_DATAGRAM
}

/// False after a clean end.
async fn next_datagram(receiver: &mut Receiver, message: &mut Message) -> Result<bool> {
    let more = receiver.receive_into(message).await?;
    ensure!(
        !more || message.is_datagram,
        "the peer sent a stream where datagrams belong; use udp: at both ends"
    );
    Ok(more)
}

/// Serves one caller from a socket of its own, until the caller ends.
pub(super) async fn relay(connection: Connection, target: SocketAddr) -> Result<()> {
    let Connection { mut sender, mut receiver } = connection;
    let unreachable = || format!("cannot reach udp:{target}");
    let any: IpAddr =
        if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await.with_context(unreachable)?;
    socket.connect(target).await.with_context(unreachable)?;
    let (end, mut ended) = tokio::sync::oneshot::channel();
    let requests = async {
        let mut message = Message::default();
        while next_datagram(&mut receiver, &mut message).await? {
            socket.send(&message.payload).await.with_context(unreachable)?;
        }
        let _ = end.send(());
        Ok(receiver.closed().await?)
    };
    let replies = async {
        let mut buffer = vec![0; BUFFER_LEN];
        loop {
            let len = tokio::select! {
                received = socket.recv(&mut buffer) => received.with_context(unreachable)?,
                _ = &mut ended => break,
            };
            // If the daemon stops taking datagrams, the receiver learns why.
            if fits(len, target) && sender.send_datagram(0, &buffer[..len]).await.is_err() {
                break;
            }
        }
        let _ = sender.finish().await;
        anyhow::Ok(())
    };
    tokio::try_join!(requests, replies).map(drop)
}
