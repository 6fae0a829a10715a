//! The service record: both certificates and the addresses, signed by the host's identity.

use crate::{Certificate, Date, Distrust};
use minimalt_proto::Target;
use minimalt_proto::wire::codec::{CRITICAL, Reader, Writer, skip_unknown};
use minimalt_proto::wire::record::Record;
use minimalt_proto::wire::{Malformed, address};
use minimalt_sodium::{SIGNATURE_LEN, SigningKey, hash, verify};
use std::net::SocketAddr;
use std::time::Duration;

pub const MAX_RECORD: usize = 16 * 1024;
pub const MAX_ADDRESSES: usize = 16;
const FORMAT: u8 = 0;
const CERTIFICATE: u8 = CRITICAL | 1;
const EPHEMERAL: u8 = CRITICAL | 2;
const ADDRESS: u8 = CRITICAL | 3;
const TCP_PORT: u8 = 4;
const MAX_TCP_PORTS: usize = 4;
/// No daemon's setting gives a key a longer life.
const MAX_LIFETIME: u64 = 2 * 86_400;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServiceRecord {
    pub certificate: Certificate,
    /// When the certificate or any of its chain expires.
    pub expires: Date,
    pub ephemeral: Record,
    /// In order of preference. Never empty.
    pub addresses: Vec<SocketAddr>,
    /// As in [`Target`].
    pub tcp_ports: Vec<(SocketAddr, u16)>,
}

fn signed_digest(body: &[u8]) -> [u8; 64] {
    hash("minimalt service record", &[body])
}

impl ServiceRecord {
    /// Takes the first [`MAX_ADDRESSES`] addresses.
    pub fn sign(
        certificate: &Certificate,
        ephemeral: &[u8],
        target: &Target,
        key: &SigningKey,
    ) -> Vec<u8> {
        let mut bytes = vec![0; MAX_RECORD];
        let mut out = Writer::new(&mut bytes);
        out.bytes(&[FORMAT]);
        out.element(CERTIFICATE, |out| out.bytes(&certificate.encode()));
        out.element(EPHEMERAL, |out| out.bytes(ephemeral));
        let addresses = &target.addresses[..target.addresses.len().min(MAX_ADDRESSES)];
        for address in addresses {
            out.element(ADDRESS, |out| out.bytes(&address::encode(*address)));
        }
        for (address, port) in target.tcp_ports.iter().take(MAX_TCP_PORTS) {
            if let Some(index) = addresses.iter().position(|listed| listed == address) {
                out.element(TCP_PORT, |out| out.bytes(&[index as u8]).bytes(&port.to_be_bytes()));
            }
        }
        let body = ..out.written();
        [&bytes[body], &key.sign(&signed_digest(&bytes[body]))].concat()
    }

    /// Checks the form and the identity's signatures, but not whether the identity has the name.
    pub fn open(bytes: &[u8]) -> Result<Self, Distrust> {
        if bytes.first().is_some_and(|format| *format != FORMAT) {
            return Err(Distrust::UnknownFormat);
        }
        Self::read(bytes).map_err(|Malformed| Distrust::Altered)
    }

    fn read(bytes: &[u8]) -> Result<Self, Malformed> {
        let (signed, signature) = bytes.split_last_chunk::<SIGNATURE_LEN>().ok_or(Malformed)?;
        let (mut body, mut certificate, mut ephemeral) = (Reader(signed), None, None);
        let (mut addresses, mut tcp_ports) = (Vec::new(), Vec::new());
        body.byte()?;
        while let Some((kind, mut value)) = body.element()? {
            match kind {
                CERTIFICATE => certificate = Some(value.0),
                EPHEMERAL => ephemeral = Some(value.0),
                ADDRESS => addresses.push(address::decode(value.array()?)),
                TCP_PORT if tcp_ports.len() < MAX_TCP_PORTS => {
                    let address = addresses.get(usize::from(value.byte()?)).ok_or(Malformed)?;
                    tcp_ports.push((*address, u16::from_be_bytes(value.array()?)));
                }
                other => skip_unknown(other)?,
            }
        }
        let certificate = Certificate::decode(certificate.ok_or(Malformed)?)?;
        verify(&certificate.identity.0, &signed_digest(signed), signature)
            .map_err(|_| Malformed)?;
        let ephemeral = Record::verify(ephemeral.ok_or(Malformed)?)?;
        let sound = bytes.len() <= MAX_RECORD
            && ephemeral.identity == certificate.identity
            && (1..=MAX_ADDRESSES).contains(&addresses.len())
            && addresses.iter().all(address::is_unicast);
        let expires = certificate.expiry().map_err(|_| Malformed)?;
        sound
            .then_some(Self { certificate, expires, ephemeral, addresses, tcp_ports })
            .ok_or(Malformed)
    }

    /// How long the ephemeral key is advertised for.
    pub fn lifetime(&self) -> Duration {
        let Record { not_before, not_after, .. } = self.ephemeral;
        Duration::from_secs(not_after.saturating_sub(not_before).clamp(1, MAX_LIFETIME))
    }

    /// What is left of that at `wall`, the time since 1970.
    pub fn remaining(&self, wall: Duration) -> Duration {
        Duration::from_secs(self.ephemeral.not_after).saturating_sub(wall).min(self.lifetime())
    }
}
