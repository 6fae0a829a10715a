//! Records in the DNS: one TXT record at `_minimalt.NAME`, which holds a tag and base64.

use crate::Name;
use anyhow::{Context, Result, anyhow, bail, ensure};
use arc_swap::ArcSwapOption;
use data_encoding::BASE64;
use hickory_proto::op::{Message, ResponseCode, UpdateMessage, update_message};
use hickory_proto::rr::rdata::TXT;
use hickory_proto::rr::rdata::tsig::TsigAlgorithm;
use hickory_proto::rr::{self, RData, Record, RecordType, TSigner};
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::net::{DnsError, NetError};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const FAMILY: &[u8] = b"mlt";
const TAG: &str = "mlt0 ";
const MAX_STRING: usize = 255;
const TIMEOUT: Duration = Duration::from_secs(4);
/// Seconds by which a TSIG signature's time may be off, as RFC 8945 recommends.
const FUDGE: u16 = 300;

fn owner(name: &Name) -> Result<rr::Name> {
    Ok(rr::Name::from_ascii(format!("_minimalt.{name}."))?)
}

fn text_record(name: &Name, record: &[u8], ttl: Duration) -> Result<Record> {
    let text = TAG.to_owned() + &BASE64.encode(record);
    let text = RData::TXT(TXT::try_new(text.as_bytes().chunks(MAX_STRING))?);
    Ok(Record::from_rdata(owner(name)?, ttl.as_secs() as u32, text))
}

pub struct Resolver {
    servers: Vec<SocketAddr>,
    /// It is made when it is needed, and again after a failure, since the system's settings may
    /// come late or change.
    inner: ArcSwapOption<TokioResolver>,
}

impl Resolver {
    /// With no `servers`, it asks the system's.
    pub fn new(servers: Vec<SocketAddr>) -> Self {
        Self { servers, inner: ArcSwapOption::empty() }
    }

    fn build(servers: &[SocketAddr]) -> Result<TokioResolver> {
        let server = |address: &SocketAddr| {
            let mut server = NameServerConfig::udp_and_tcp(address.ip());
            server.connections.iter_mut().for_each(|way| way.port = address.port());
            server
        };
        let config =
            ResolverConfig::from_parts(None, Vec::new(), servers.iter().map(server).collect());
        let mut builder = match servers {
            [] => {
                TokioResolver::builder_tokio().context("cannot read the system's DNS settings")?
            }
            _ => TokioResolver::builder_with_config(config, TokioRuntimeProvider::default()),
        };
        let options = builder.options_mut();
        // The directory has its own cache, and a zone's negative TTL would hide a new host for long.
        (options.cache_size, options.negative_max_ttl) = (0, Some(Duration::ZERO));
        (options.timeout, options.use_hosts_file) = (TIMEOUT / 3, ResolveHosts::Never);
        Ok(builder.build()?)
    }

    /// The record, unverified, and how long it may be kept. `None` if the DNS says that there is none.
    pub async fn resolve(&self, name: &Name) -> Result<Option<(Vec<u8>, Duration)>> {
        let inner =
            self.inner.load_full().map_or_else(|| Self::build(&self.servers).map(Arc::new), Ok)?;
        let found = Self::look_up(&inner, name).await;
        self.inner.store(found.is_ok().then_some(inner));
        found
    }

    async fn look_up(resolver: &TokioResolver, name: &Name) -> Result<Option<(Vec<u8>, Duration)>> {
        let lookup = tokio::time::timeout(TIMEOUT, resolver.lookup(owner(name)?, RecordType::TXT));
        let found = match lookup.await.context("no answer")? {
            Err(NetError::Dns(DnsError::NoRecordsFound(absence))) => {
                // Otherwise it is a referral, from a server that does not recurse.
                let is_final = absence.response_code == ResponseCode::NXDomain
                    || (absence.response_code == ResponseCode::NoError
                        && (absence.soa.is_some() || absence.ns.is_none()));
                ensure!(is_final, "the server does not say whether there is a record");
                return Ok(None);
            }
            found => found?,
        };
        let texts = found.answers().iter().filter_map(|answer| match &answer.data {
            RData::TXT(text) => Some(text.txt_data.concat()),
            _ => None,
        });
        let ours: Vec<_> = texts.filter(|text| text.starts_with(FAMILY)).collect();
        if ours.is_empty() {
            return Ok(None);
        }
        let text = ours
            .iter()
            .find(|text| text.starts_with(TAG.as_bytes()))
            .context("the record is in a newer format")?;
        let record = BASE64.decode(&text[TAG.len()..]).context("the TXT record is damaged")?;
        Ok(Some((record, found.valid_until().saturating_duration_since(Instant::now()))))
    }
}

/// Sends signed dynamic updates (RFC 2136 and 8945).
pub struct Publisher {
    pub server: SocketAddr,
    pub zone: Name,
    signer: TSigner,
}

/// Reads what `tsig-keygen` or `keymgr -t` prints, or `ALGORITHM:NAME:SECRET`. No error quotes it.
fn read_key(text: &str) -> Result<TSigner> {
    let mut lines = text.lines().map(|line| line.trim_start_matches('#').trim());
    let short = lines.find_map(|line| {
        <[&str; 3]>::try_from(line.split(':').collect::<Vec<_>>())
            .ok()
            .filter(|_| !line.contains(' '))
    });
    let is_gap = |c: char| c.is_whitespace() || "\"{};".contains(c);
    let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let words: Vec<_> =
        lines.flat_map(|line| line.split(is_gap)).filter(|word| !word.is_empty()).collect();
    let after = |key: &str| {
        words.windows(2).find(|pair| pair[0].eq_ignore_ascii_case(key)).map(|pair| pair[1])
    };
    let [algorithm, name, secret] =
        short.or_else(|| Some([after("algorithm")?, after("key")?, after("secret")?])).context(
            "it holds no TSIG key\n  fix: save what `tsig-keygen NAME` or `keymgr -t NAME` prints",
        )?;
    let algorithm = match algorithm.to_ascii_lowercase().as_str() {
        "hmac-sha256" => TsigAlgorithm::HmacSha256,
        "hmac-sha384" => TsigAlgorithm::HmacSha384,
        "hmac-sha512" => TsigAlgorithm::HmacSha512,
        _ => bail!("its algorithm must be hmac-sha256, hmac-sha384 or hmac-sha512"),
    };
    let secret =
        BASE64.decode(secret.as_bytes()).map_err(|_| anyhow!("its secret is not base64"))?;
    let name = rr::Name::from_ascii(name).map_err(|_| anyhow!("its name is no DNS name"))?;
    Ok(TSigner::new(secret, algorithm, name, FUDGE)?)
}

impl Publisher {
    pub fn new(server: SocketAddr, zone: Name, key: &str) -> Result<Self> {
        Ok(Self { server, zone, signer: read_key(key)? })
    }

    /// Replaces the name's record. The name must be within the zone.
    pub async fn publish(&self, name: &Name, record: &[u8], ttl: Duration) -> Result<()> {
        let old = Record::update0(owner(name)?, 0, RecordType::TXT);
        let mut update = update_message::delete_rrset(old, self.zone_for(name)?, false);
        update.add_update(text_record(name, record, ttl)?);
        self.send(update).await
    }

    /// Removes this record, but not one that another name service has put in its place.
    pub async fn withdraw(&self, name: &Name, record: &[u8]) -> Result<()> {
        let old = text_record(name, record, Duration::ZERO)?;
        self.send(update_message::delete_by_rdata(old.into(), self.zone_for(name)?, false)).await
    }

    fn zone_for(&self, name: &Name) -> Result<rr::Name> {
        ensure!(name.is_within(&self.zone), "{name} is outside the zone {}", self.zone);
        Ok(rr::Name::from_ascii(format!("{}.", self.zone))?)
    }

    async fn send(&self, mut update: Message) -> Result<()> {
        let verifier = update.finalize(&self.signer, crate::Date::now().0)?;
        let reply = tokio::time::timeout(TIMEOUT, self.exchange(&update.to_vec()?))
            .await
            .context("no answer")??;
        match Message::from_vec(&reply)?.metadata.response_code {
            ResponseCode::NoError => {}
            code => bail!("it answered \"{code}\"; check the zone, the TSIG key and both clocks"),
        }
        verifier
            .context("the update is unsigned")?
            .verify(&reply)
            .context("its answer is not signed")?;
        Ok(())
    }

    async fn exchange(&self, request: &[u8]) -> Result<Vec<u8>> {
        let mut stream = TcpStream::connect(self.server).await?;
        stream.write_all(&[&u16::try_from(request.len())?.to_be_bytes(), request].concat()).await?;
        let mut reply = vec![0; stream.read_u16().await?.into()];
        stream.read_exact(&mut reply).await?;
        Ok(reply)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tsig_keys_read_as_both_servers_print_them() {
        for text in [
            "key \"site\" {\n\talgorithm HMAC-SHA256;\n\tsecret \"c2VjcmV0\";\n};\n",
            "# hmac-sha256:site:c2VjcmV0\nkey:\n  - id: site\n    algorithm: hmac-sha256\n    secret: c2VjcmV0\n",
            "\nhmac-sha256:site:c2VjcmV0",
        ] {
            let signer = read_key(text).unwrap();
            assert_eq!(
                (signer.key(), signer.signer_name().to_ascii()),
                (&b"secret"[..], "site.".into())
            );
        }
        let error = read_key("hmac-md5:site:c2VjcmV0").map(drop).unwrap_err().to_string();
        assert!(error.contains("algorithm") && !error.contains("c2VjcmV0"));
    }
}
