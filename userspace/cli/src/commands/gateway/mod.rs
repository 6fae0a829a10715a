//! `gateway`: carries the TCP connections of machines that know nothing about us. Its entry side
//! takes what nftables redirects to it, and its exit side delivers for another gateway.

mod entry;
mod exit;
mod routes;

use super::local::LocalListener;
use super::proxy::Proxy;
use super::running::{spawn, until_stopped};
use super::serve::Offer;
use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use ipnet::IpNet;
use minimalt_daemon::config::StreamAddress;
use routes::{Route, Routes};
use std::sync::Arc;

const EXIT_SERVICE: &str = "gateway";
/// The function of a connection's first message to an exit: `ADDRESS:PORT`, a newline, and then the
/// program's first bytes. Another layout would take another number.
const OPENING: u16 = 1;

#[derive(clap::Args)]
pub struct GatewayOptions {
    /// The tcp:ADDRESS:PORT that nftables redirects to; may be repeated
    #[arg(required_unless_present = "exit")]
    listen: Vec<StreamAddress>,
    /// Send a prefix to the gateway on HOST, whose service is `gateway` unless named
    #[arg(long, value_name = "PREFIX=HOST[/SERVICE]", requires = "listen")]
    via: Vec<Route>,
    /// Send a prefix to a service of HOST itself, which is the port's number unless named
    #[arg(long, value_name = "PREFIX=HOST[/SERVICE]", requires = "listen")]
    route: Vec<Route>,
    /// Deliver other gateways' connections to addresses in this prefix; may be repeated
    #[arg(long, value_name = "PREFIX", value_parser = routes::prefix, value_delimiter = ',', requires = "allow")]
    exit: Vec<IpNet>,
    /// Who may use the exit: a public key, file:PATH, any-key or anyone; may be repeated
    #[arg(long, value_name = "WHO", value_delimiter = ',', requires = "exit")]
    allow: Vec<String>,
    /// The service that the exit is offered as
    #[arg(long, value_name = "NAME", default_value = EXIT_SERVICE, requires = "exit")]
    service: String,
}

pub async fn gateway(proxy: Proxy, options: GatewayOptions) -> Result<()> {
    let GatewayOptions { listen, via, route, exit, allow, service } = options;
    let (proxy, routes) = (Arc::new(proxy), Arc::new(Routes::new(via, route)?));
    let enter = async |listen: &StreamAddress| -> Result<()> {
        ensure!(
            matches!(listen, StreamAddress::Tcp(_)),
            "nftables cannot redirect TCP to {listen}\n  fix: listen on tcp:ADDRESS:PORT"
        );
        let listener = LocalListener::bind(listen)?;
        tracing::info!("gateway on {}", listener.address()?);
        loop {
            spawn(entry::carry(proxy.clone(), routes.clone(), listener.accept().await));
        }
    };
    let deliver = async {
        if exit.is_empty() {
            return Ok(());
        }
        let offer = Offer { service, allow, max_delay: proxy.template.max_delay, datagrams: false };
        let (source, prefixes) = (format!("{exit:?}"), Arc::<[IpNet]>::from(exit));
        let answer = |connection, caller| {
            exit::deliver(proxy.router.dialler.clone(), prefixes.clone(), connection, caller)
        };
        offer.keep(&proxy.client, &source, || Ok(()), answer).await
    };
    let both =
        async { tokio::try_join!(try_join_all(listen.iter().map(enter)), deliver).map(drop) };
    until_stopped(both).await.inspect(|()| proxy.router.log_total())
}
