//! Binds the daemon's ports. At boot a name may not resolve yet, and an address may be absent.

use anyhow::{Context, Result};
use minimalt_directory::Place;
use minimalt_runtime::engine::bind_tcp;
use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;
use tokio::net::TcpListener;

const RETRY_PAUSE: Duration = Duration::from_millis(500);

pub fn is_absent(address: SocketAddr) -> bool {
    let mut any_port = address;
    any_port.set_port(0);
    UdpSocket::bind(any_port).is_err_and(|error| error.kind() == ErrorKind::AddrNotAvailable)
}

fn warn_if_absent(key: &str, address: SocketAddr) {
    if is_absent(address) {
        tracing::warn!(
            "`{key}`: this host does not have {}; it will be served once it does",
            address.ip()
        );
    }
}

/// It starts no thread, so it can run before privileges are dropped.
pub async fn wait_for_address(key: &str, place: &Place) -> SocketAddr {
    let mut has_warned = false;
    loop {
        match place.resolve_one_blocking() {
            Ok(address) => {
                warn_if_absent(key, address);
                return address;
            }
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!("`{key}`: cannot resolve {place}, and waiting for it: {error}");
            }
            Err(_) => {}
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

/// A TCP listener that is bound at once if its name resolves, and otherwise when it does.
pub struct LateListener {
    key: &'static str,
    place: Place,
    bound: Option<TcpListener>,
}

impl LateListener {
    pub fn bind(key: &'static str, place: Place) -> Result<Self> {
        let bound = match place.resolve_one_blocking() {
            Ok(address) => Some(Self::bind_to(key, address)?),
            Err(error) => {
                tracing::warn!("`{key}`: cannot resolve {place}, and will keep trying: {error}");
                None
            }
        };
        Ok(Self { key, place, bound })
    }

    fn bind_to(key: &str, address: SocketAddr) -> Result<TcpListener> {
        warn_if_absent(key, address);
        let bound = bind_tcp(address).and_then(TcpListener::from_std);
        bound.with_context(|| format!("{key}: cannot listen on {address}"))
    }

    pub async fn ready(mut self) -> TcpListener {
        let mut has_warned = false;
        loop {
            if let Some(listener) = self.bound {
                return listener;
            }
            tokio::time::sleep(RETRY_PAUSE).await;
            match self.place.resolve_one().await.map(|address| Self::bind_to(self.key, address)) {
                Ok(Ok(listener)) => self.bound = Some(listener),
                Ok(Err(error)) if !std::mem::replace(&mut has_warned, true) => {
                    tracing::warn!("{error:#}")
                }
                _ => {}
            }
        }
    }
}
