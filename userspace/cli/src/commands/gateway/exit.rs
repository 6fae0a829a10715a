//! From another gateway's connection to the machine that it names.

use super::OPENING;
use crate::commands::local::Local;
use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use minimalt_client::{Connection, Fields, Message};
use minimalt_daemon::proxy::Dialler;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;
use tokio::io::AsyncWriteExt;

const OPENING_TIMEOUT: Duration = Duration::from_secs(15);

/// Services on these addresses trust their callers for being near, so a wide prefix leaves them out.
fn is_private_to_the_machine_or_link(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_loopback() || address.is_link_local(),
        IpAddr::V6(address) => address.is_loopback() || address.is_unicast_link_local(),
    }
}

fn may_dial(prefixes: &[IpNet], address: IpAddr) -> bool {
    let covers = |prefix: &IpNet| {
        let ends = [prefix.network(), prefix.broadcast()];
        prefix.contains(&address)
            && (!is_private_to_the_machine_or_link(address)
                || ends.into_iter().all(is_private_to_the_machine_or_link))
    };
    // Linux takes the unspecified address to mean this machine.
    !address.is_unspecified() && prefixes.iter().any(covers)
}

fn parse_opening(message: &Message) -> Option<(SocketAddr, &[u8])> {
    let end = message.payload.iter().position(|byte| *byte == b'\n')?;
    let to: SocketAddr = str::from_utf8(&message.payload[..end]).ok()?.parse().ok()?;
    let to = SocketAddr::new(to.ip().to_canonical(), to.port());
    (message.function == OPENING).then_some((to, &message.payload[end + 1..]))
}

pub(super) async fn deliver(
    dialler: Dialler,
    prefixes: Arc<[IpNet]>,
    mut connection: Connection,
    caller: Fields,
) -> Result<()> {
    let delivered = async {
        let opening = tokio::time::timeout(OPENING_TIMEOUT, connection.receiver.receive()).await;
        let opening = opening.context("it named no destination in time")??.unwrap_or_default();
        let (to, first) = parse_opening(&opening)
            .context("it named no destination; only `gateway --via` can use an exit")?;
        ensure!(may_dial(&prefixes, to.ip()), "refused {to}, which no --exit prefix allows");
        let mut dialled = dialler.dial(to).await.with_context(|| format!("cannot reach {to}"))?;
        dialled.stream.write_all(first).await.with_context(|| to.to_string())?;
        drop(opening);
        Local::Tcp(dialled.stream).join(connection).await.with_context(|| to.to_string())
    };
    let field = |key| caller.get(key).unwrap_or("-");
    delivered.await.with_context(|| format!("user {} at {}", field("user"), field("peer")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exit_dials_only_inside_its_prefixes_and_loopback_only_when_named() {
        for (prefix, destination, allowed) in [
            ("10.1.0.0/16", "10.1.2.3:80", true),
            ("10.1.0.0/16", "10.2.0.1:80", false),
            ("0.0.0.0/0", "127.0.0.1:80", false),
            ("0.0.0.0/0", "0.0.0.0:80", false),
            ("0.0.0.0/0", "169.254.0.1:80", false),
            ("::/0", "[::1]:80", false),
            ("::/0", "[::]:80", false),
            ("::/0", "[::ffff:10.1.2.3]:80", false),
            ("127.0.0.0/8", "127.0.0.1:80", true),
        ] {
            let payload = format!("{destination}\nGET").into_bytes();
            let opening = Message { function: OPENING, payload, ..Message::default() };
            let (to, first) = parse_opening(&opening).unwrap();
            assert_eq!(first, b"GET");
            assert_eq!(may_dial(&[prefix.parse().unwrap()], to.ip()), allowed, "{destination}");
        }
    }
}
