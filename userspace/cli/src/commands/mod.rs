//! The commands that talk to a daemon.

mod allowed;
mod bridge;
mod connections;
mod forward;
mod gateway;
mod inspect;
mod invitation;
mod local;
mod proxy;
mod running;
mod serve;
mod socks;
mod status;
mod table;
mod udp;
mod upgrade;

pub use bridge::connect;
pub use connections::connections;
pub use forward::forward;
pub use gateway::{GatewayOptions, gateway};
pub use inspect::{lookup, ping};
pub use proxy::Proxy;
pub use serve::{Offer, serve};
pub use socks::socks;
pub use status::status;
pub use table::table;
pub use upgrade::upgrade;

use anyhow::{Context, Result};
use minimalt_api::ApiCommand;
use minimalt_api::reply::Rekeyed;
use minimalt_client::Client;
use std::fmt::Display;
use std::io::Write;

/// Unlike `println!`, it does not panic when the reader has gone.
pub fn print(line: impl Display) -> Result<()> {
    writeln!(std::io::stdout(), "{line}").context("cannot write to standard output")
}

pub async fn reload(client: &Client) -> Result<()> {
    print(client.command(&ApiCommand::Reload).await?.1.trim_end())
}

pub async fn rekey(client: &Client) -> Result<()> {
    let (fields, _) = client.command(&ApiCommand::Rekey).await?;
    print(format!("tunnels rekeying: {}", Rekeyed::parse(&fields)?.tunnels))
}
