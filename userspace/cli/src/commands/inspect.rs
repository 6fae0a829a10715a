//! `ping` and `lookup`. Both send a probe, so they work whatever services the host offers.

use super::print;
use anyhow::Result;
use minimalt_api::ApiCommand;
use minimalt_api::reply::{Certified, Found};
use minimalt_client::{Client, Fields};
use std::time::Duration;

const PING_INTERVAL: Duration = Duration::from_millis(200);

fn transport(fields: &Fields) -> &'static str {
    if fields.get("transport") == Some("tcp") { ", by TCP" } else { "" }
}

pub async fn ping(client: &Client, host: &str, count: u32) -> Result<()> {
    for index in 0..count {
        if index > 0 {
            tokio::time::sleep(PING_INTERVAL).await;
        }
        let (fields, _) = client.command(&ApiCommand::Lookup { host: host.into() }).await?;
        let Found { address, rtt_us, .. } = Found::parse(&fields)?;
        print(format!(
            "answer from {address}{}: time={:.3} ms",
            transport(&fields),
            rtt_us as f64 / 1000.0
        ))?;
    }
    Ok(())
}

pub async fn lookup(client: &Client, host: &str) -> Result<()> {
    let (fields, _) = client.command(&ApiCommand::Lookup { host: host.into() }).await?;
    let Found { server, address, source, ephemeral, slot, versions, remaining_ms, rtt_us } =
        Found::parse(&fields)?;
    if let Ok(Certified { directory, name, expires, advertised }) = Certified::parse(&fields) {
        print(format!(
            "name:          {name}, certified until {expires}\n\
             directory:     {directory}\n\
             advertised:    {advertised}"
        ))?;
    }
    print(format!(
        "key:           {server}\n\
         address:       {address}{}\n\
         source:        {source}, signed by the key, in {:.3} ms\n\
         ephemeral key: {ephemeral} (slot {slot})\n\
         good for:      {}\n\
         box versions:  {versions}\n\
         post-quantum:  {}",
        transport(&fields),
        rtt_us as f64 / 1000.0,
        humantime::format_duration(Duration::from_secs(remaining_ms / 1000)),
        fields.get("post_quantum").unwrap_or("unknown to this daemon"),
    ))
}
