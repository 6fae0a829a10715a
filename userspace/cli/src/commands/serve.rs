//! `serve`: offers a service for as long as it runs, through restarts of the daemon.

use super::allowed::Allowed;
use super::invitation::print_invitation;
use super::local::Local;
use super::running::{RETRY_PAUSE, spawn, until_stopped, warn};
use super::udp;
use anyhow::{Context, Result, bail};
use minimalt_client::{Client, Connection, Error, Fields, Listener};
use minimalt_daemon::config::StreamAddress;
use minimalt_daemon::proxy::tcp_socket;
use minimalt_directory::Place;
use minimalt_proto::Identity;
use std::net::SocketAddr;
use std::time::Duration;
use tokio::net::UnixStream;

/// ACCEPTs that are kept waiting.
const ACCEPTORS: usize = 8;

pub struct Offer {
    pub service: String,
    pub allow: Vec<String>,
    pub max_delay: Duration,
    pub datagrams: bool,
}

impl Offer {
    /// Gives each connection to `answer`. Only the first attempt to offer it can fail.
    pub(super) async fn keep<F>(
        &self,
        client: &Client,
        source: &str,
        on_ready: impl FnOnce() -> Result<()>,
        answer: impl Fn(Connection, Fields) -> F,
    ) -> Result<()>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let allowed = Allowed::new(&self.allow)?;
        let listen = async || {
            let change = allowed.change();
            let mut listener = client.listen(&self.service, &allowed.for_daemon()).await?;
            for (key, label) in allowed.labels() {
                listener.label(&key, &label).await?;
            }
            Ok::<_, Error>((listener.max_delay(self.max_delay).datagrams(self.datagrams), change))
        };
        let accept_until_lost = async |listener: &Listener| loop {
            let (connection, caller) = match listener.accept_patiently().await {
                Ok(accepted) => accepted,
                Err(error) => return error,
            };
            let exclusion = allowed.exclusion(caller.get("user").and_then(|key| key.parse().ok()));
            let answering = answer(connection, caller);
            spawn(async {
                tokio::select! {
                    biased;
                    () = exclusion => bail!("reset a caller that is no longer allowed"),
                    answered = answering => answered,
                }
            });
        };
        let (mut listener, mut change) = listen().await?;
        on_ready()?;
        let accept_for_ever = async {
            loop {
                tracing::info!("serving {} from {source}", self.service);
                let acceptors = (0..ACCEPTORS).map(|_| Box::pin(accept_until_lost(&listener)));
                tokio::select! {
                    (error, ..) = futures_util::future::select_all(acceptors) => {
                        tracing::warn!("lost the daemon, and waiting for it: {error}");
                    }
                    () = change => tracing::info!("the list of who is allowed has changed"),
                }
                drop(listener);
                (listener, change) = loop {
                    tokio::time::sleep(RETRY_PAUSE).await;
                    match listen().await {
                        Ok(listening) => break listening,
                        Err(Error::NoDaemon { .. }) => {}
                        Err(error) => warn(&error.into()),
                    }
                };
            }
        };
        match tokio::select! { never = allowed.follow() => never, never = accept_for_ever => never } {}
    }
}

/// `host` is this process's own identity and address, if it serves with no daemon.
pub async fn serve(
    client: &Client,
    offer: Offer,
    target: StreamAddress,
    host: Option<(Identity, SocketAddr)>,
) -> Result<()> {
    let on_ready = || {
        host.map_or(Ok(()), |host| print_invitation(&offer.service, &offer.allow, &target, host))
    };
    let answer = |connection, _| relay(connection, target.clone());
    until_stopped(offer.keep(client, &target.to_string(), on_ready, answer)).await
}

async fn relay(connection: Connection, target: StreamAddress) -> Result<()> {
    let resolve = async |place: &Place| {
        place.resolve_one().await.with_context(|| format!("cannot resolve {place}"))
    };
    let dialled = match &target {
        StreamAddress::Udp(place) => return udp::relay(connection, resolve(place).await?).await,
        StreamAddress::Tcp(place) => {
            let address = resolve(place).await?;
            tcp_socket(address)?.connect(address).await.map(Local::Tcp)
        }
        StreamAddress::Unix(path) => UnixStream::connect(path).await.map(Local::Unix),
    };
    dialled.with_context(|| format!("cannot reach {target}"))?.join(connection).await
}
