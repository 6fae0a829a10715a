//! The commands that talk to a daemon.

mod allowed;
mod bridge;
mod forward;
mod gateway;
mod inspect;
mod local;
mod proxy;
mod running;
mod serve;
mod socks;
mod status;
mod udp;

pub use bridge::connect;
pub use forward::forward;
pub use gateway::{GatewayOptions, gateway};
pub use inspect::{lookup, ping};
pub use proxy::Proxy;
pub use serve::{Offer, serve};
pub use socks::socks;
pub use status::status;

use anyhow::{Context, Result};
use minimalt_client::Client;
use std::fmt::Display;
use std::io::Write;

/// Unlike `println!`, it does not panic when the reader has gone.
pub fn print(line: impl Display) -> Result<()> {
    writeln!(std::io::stdout(), "{line}").context("cannot write to standard output")
}

pub async fn reload(client: &Client) -> Result<()> {
    print(client.request(&["RELOAD"]).await?.1.trim_end())
}

pub async fn rekey(client: &Client) -> Result<()> {
    let (fields, _) = client.request(&["REKEY"]).await?;
    print(format!("tunnels rekeying: {}", fields.get("tunnels").unwrap_or("?")))
}

/// A request that has nothing to report but success.
pub async fn order(client: &Client, words: [&str; 2], option: Option<String>) -> Result<()> {
    let words: Vec<_> = words.into_iter().chain(option.as_deref()).collect();
    client.request(&words).await?;
    Ok(())
}
