//! LOOKUP.

use crate::config::file::Keyword;
use crate::server::Node;
use crate::shared::Shared;
use data_encoding::HEXLOWER;
use minimalt_api::reply::{Certified, Found};
use minimalt_directory::Verified;
use minimalt_proto::wire::boxing::Version;
use minimalt_rpc::Refusal;

fn with_commas(items: impl IntoIterator<Item: ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

/// The words that follow `OK`.
pub(super) async fn lookup(node: &Node, shared: &Shared, text: &str) -> Result<String, Refusal> {
    let host = shared.policy.load().host(text)?.0;
    let route = shared.resolver.find(&host).await.map_err(|miss| miss.refusal)?;
    let found = node.probe(route.target()).await.map_err(|refusal| {
        let Some(record) = route.record() else { return refusal };
        let Verified { certificate, source, target, .. } = &**record;
        let (name, key, addresses) =
            (&certificate.name, target.identity, with_commas(target.addresses.iter().take(4)));
        let given = format!("the directory {source} has {name} as {key} at {addresses}");
        refusal.code.because(format!("{given}, but: {}", refusal.explanation))
    })?;
    let versions =
        Version::ALL.into_iter().filter(|version| found.record.versions & version.bit() != 0);
    let reply = Found {
        server: found.record.identity.to_string(),
        address: found.address,
        source: if route.record().is_some() { "directory" } else { "probe" }.into(),
        ephemeral: HEXLOWER.encode(&found.record.ephemeral),
        slot: found.record.slot,
        versions: with_commas(versions.map(|version| version as u8)),
        remaining_ms: found.remaining.as_millis() as u64,
        rtt_us: found.rtt.as_micros() as u64,
    };
    let reply = format!(
        "{reply} transport={} post_quantum={}",
        if found.by_tcp { "tcp" } else { "udp" },
        found.record.post_quantum.word()
    );
    let Some(record) = route.record() else { return Ok(reply) };
    let certified = Certified {
        directory: record.source.clone(),
        name: record.certificate.name.to_string(),
        expires: record.expires.to_string(),
        advertised: with_commas(&record.target.addresses),
    };
    Ok(format!("{reply} {certified}"))
}
