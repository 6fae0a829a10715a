//! From a redirected connection to the host that carries it.

use super::routes::Routes;
use super::{EXIT_SERVICE, OPENING};
use crate::commands::local::Local;
use crate::commands::proxy::Proxy;
use anyhow::{Context, Result, ensure};
use socket2::SockAddr;
use std::net::SocketAddr;
use std::sync::Arc;

fn canonical(address: SockAddr) -> Result<SocketAddr> {
    let address = address.as_socket().context("it is no TCP connection")?;
    Ok(SocketAddr::new(address.ip().to_canonical(), address.port()))
}

/// Where the connection was going before nftables turned it here.
fn original_destination(local: &Local) -> Result<Option<SocketAddr>> {
    let socket = local.socket();
    let here = canonical(socket.local_addr()?)?;
    // With no connection tracking this fails, and then nothing was redirected.
    let original = if here.is_ipv4() { socket.original_dst_v4() } else { socket.original_dst_v6() };
    Ok(original.ok().map(canonical).transpose()?.filter(|original| *original != here))
}

pub(super) async fn carry(proxy: Arc<Proxy>, routes: Arc<Routes>, local: Local) -> Result<()> {
    let from = canonical(local.socket().peer_addr()?)?;
    let to = original_destination(&local)?.with_context(|| {
        format!("refused {from}: it came directly; only what nftables redirects is carried")
    })?;
    ensure!(
        !proxy.router.dialler.made(from, to),
        "refused a loop: the gateway's own connection to {to} was redirected to it; exempt its \
         user with `meta skuid`"
    );
    route(&proxy, &routes, local, to).await.with_context(|| format!("from {from} to {to}"))
}

async fn route(proxy: &Proxy, routes: &Routes, mut local: Local, to: SocketAddr) -> Result<()> {
    // A destination with a route never falls back. One without may be an alias.
    let Some(route) = routes.find(to.ip()) else {
        let to = to.into();
        return proxy.carry(local, &to, proxy.choose(&to).await?).await;
    };
    if !route.is_exit {
        let service = route.service.clone().unwrap_or_else(|| to.port().to_string());
        return proxy.call(local, proxy.dial(&route.host, service)).await;
    }
    let dial = proxy.dial(&route.host, route.service.as_deref().unwrap_or(EXIT_SERVICE));
    let mut opening = format!("{to}\n").into_bytes();
    local.imminent_input(&mut opening).await?;
    let connection = proxy.client.connect_with(&dial, OPENING, &opening).await?;
    drop(opening);
    local.join(connection).await
}
