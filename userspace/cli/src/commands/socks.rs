//! `socks`: a SOCKS5 proxy. The name asked for is the host, and the port is the service.

use super::local::{Local, LocalListener};
use super::proxy::Proxy;
use super::running::{spawn, until_stopped};
use anyhow::{Context, Result};
use minimalt_daemon::config::StreamAddress;
use minimalt_daemon::proxy::{Waiting, negotiate};
use std::sync::Arc;

pub async fn socks(proxy: Proxy, listen: &StreamAddress) -> Result<()> {
    let (proxy, mut waiting) = (Arc::new(proxy), Waiting::default());
    let stopped = until_stopped(async {
        let listener = LocalListener::bind(listen)?;
        tracing::info!("SOCKS5 on {}", listener.address()?);
        loop {
            let local = listener.accept().await;
            spawn(serve(proxy.clone(), local, waiting.join()));
        }
    });
    stopped.await.inspect(|()| proxy.router.log_total())
}

async fn serve(
    proxy: Arc<Proxy>,
    mut local: Local,
    displaced: impl Future<Output = ()>,
) -> Result<()> {
    let proxy = &*proxy;
    match negotiate(local.stream(), displaced, |to| async move { proxy.choose(&to).await }).await {
        Ok((to, way)) => proxy.carry(local, &to, way).await.with_context(|| to.to_string()),
        Err(error) => local.close().and(Err(error)),
    }
}
