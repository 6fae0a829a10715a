//! The long-term certificate: an X.509 chain for a name, and its leaf's word for an identity key.

use crate::{Date, Name};
use anyhow::{Context, Result, anyhow, bail, ensure};
use data_encoding::BASE64;
use minimalt_proto::Identity;
use minimalt_proto::wire::Malformed;
use minimalt_proto::wire::codec::Reader;
use rustls::SignatureScheme;
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivateKeyDer, ServerName, SignatureVerificationAlgorithm};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use webpki::EndEntityCert;
use x509_cert::der::{Decode, Encode};

const FORMAT: u8 = 0;
const BEGIN: &str = "-----BEGIN MINIMALT CERTIFICATE-----";
const END: &str = "-----END MINIMALT CERTIFICATE-----";
const MAX_CHAIN: usize = 7;
/// Leaves room in a record for all else.
const MAX_LEN: usize = 15 * 1024;

/// How a leaf may sign, by TLS's numbers.
const SCHEMES: [(SignatureScheme, &dyn SignatureVerificationAlgorithm); 4] = [
    (SignatureScheme::ED25519, webpki::ring::ED25519),
    (SignatureScheme::ECDSA_NISTP256_SHA256, webpki::ring::ECDSA_P256_SHA256),
    (SignatureScheme::ECDSA_NISTP384_SHA384, webpki::ring::ECDSA_P384_SHA384),
    (SignatureScheme::RSA_PSS_SHA256, webpki::ring::RSA_PSS_2048_8192_SHA256_LEGACY_KEY),
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Certificate {
    pub name: Name,
    pub identity: Identity,
    pub not_after: Date,
    pub(crate) scheme: u16,
    pub(crate) signature: Vec<u8>,
    /// The leaf first. Never empty.
    pub(crate) chain: Vec<CertificateDer<'static>>,
}

/// Files that were joined by `cat` may lack a newline between them, or have a byte-order mark there.
fn clean_pem(pem: &str) -> String {
    let pem = pem.replace("-----BEGIN", "\n-----BEGIN").replace('\u{feff}', "");
    pem.lines().map(str::trim).collect::<Vec<_>>().join("\n") + "\n"
}

pub(crate) fn read_chain(pem: &str) -> Result<Vec<CertificateDer<'static>>> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(clean_pem(pem).as_bytes())
        .collect::<Result<_, _>>()
        .map_err(|_| anyhow!("its PEM is damaged"))?;
    ensure!(!chain.is_empty(), "it holds no PEM block that starts with BEGIN CERTIFICATE");
    Ok(chain)
}

fn expiry(certificate: &CertificateDer) -> Result<Date> {
    let parsed = x509_cert::Certificate::from_der(certificate)
        .map_err(|error| anyhow!("the chain holds a damaged certificate: {error}"))?;
    Ok(Date(parsed.tbs_certificate.validity.not_after.to_unix_duration().as_secs()))
}

const WARN_BEFORE_EXPIRY: u64 = 14 * 86_400;

impl Certificate {
    pub fn expires_soon(&self) -> bool {
        self.not_after.0 < Date::now().0 + WARN_BEFORE_EXPIRY
    }

    /// From an ordinary PEM chain and its leaf's key. Without `name`, the leaf's first is taken.
    pub fn from_chain(
        identity: Identity,
        name: Option<Name>,
        chain: &str,
        leaf_key: &str,
    ) -> Result<Self> {
        let chain = read_chain(chain).context("cannot read the chain")?;
        ensure!(chain.len() <= MAX_CHAIN, "a chain has at most {MAX_CHAIN} certificates");
        let leaf = EndEntityCert::try_from(&chain[0]).map_err(|error| {
            anyhow!("the leaf is unusable: {error}\n  fix: issue it as X.509 version 3, with a subjectAltName")
        })?;
        let name =
            name.or_else(|| leaf.valid_dns_names().find_map(|name| name.parse().ok())).context(
                "the first certificate names no single host\n  fix: put the leaf first, with a DNS \
             subjectAltName; for a wildcard, give --name",
            )?;
        ensure!(covers(&leaf, &name), "the leaf is not valid for {name}");
        let key = PrivateKeyDer::from_pem_slice(clean_pem(leaf_key).as_bytes()).map_err(|_| {
            anyhow!("the leaf key is no unencrypted PEM private key\n  fix: decrypt it with `openssl pkey`")
        })?;
        let signer = (rustls::crypto::ring::sign::any_supported_type(&key).ok())
            .and_then(|key| key.choose_scheme(&SCHEMES.map(|(scheme, _)| scheme)))
            .context(
                "the leaf key must be Ed25519, ECDSA P-256 or P-384, or RSA of 2,048 to 4,096 bits",
            )?;
        let scheme = signer.scheme().into();
        let mut certificate = Self {
            name,
            identity,
            not_after: Date(u64::MAX),
            scheme,
            signature: Vec::new(),
            chain,
        };
        certificate.not_after = certificate.expiry()?;
        certificate.signature = signer.sign(&certificate.statement())?;
        ensure!(
            certificate.leaf_vouches(),
            "the leaf key does not belong to the chain's first certificate"
        );
        ensure!(
            certificate.encode().len() <= MAX_LEN,
            "the chain is larger than the limit of {MAX_LEN} bytes"
        );
        Ok(certificate)
    }

    /// The earliest of its own and its chain's.
    pub(crate) fn expiry(&self) -> Result<Date> {
        self.chain.iter().try_fold(self.not_after, |least, link| Ok(least.min(expiry(link)?)))
    }

    /// Equal for equal certificates.
    pub fn digest(&self) -> [u8; 16] {
        minimalt_sodium::hash("minimalt certificate digest", &[&self.encode()])
    }

    fn claims(&self) -> Vec<u8> {
        let name = self.name.as_str().as_bytes();
        [&[FORMAT, name.len() as u8], name, &self.identity.0, &self.not_after.0.to_be_bytes()]
            .concat()
    }

    /// What the leaf signs. As in TLS 1.3, the spaces keep a TLS server with the same key from being
    /// tricked into signing one.
    pub(crate) fn statement(&self) -> Vec<u8> {
        [&[b' '; 64][..], b"minimalt long-term certificate\0", &self.claims()].concat()
    }

    pub(crate) fn leaf_vouches(&self) -> bool {
        let scheme = SCHEMES.iter().find(|(scheme, _)| u16::from(*scheme) == self.scheme);
        let (Some((_, algorithm)), Ok(leaf)) = (scheme, EndEntityCert::try_from(&self.chain[0]))
        else {
            return false;
        };
        leaf.verify_signature(*algorithm, &self.statement(), &self.signature).is_ok()
    }

    /// Whether this Ed25519 key signed the leaf.
    pub(crate) fn is_issued_by(&self, authority: &Identity) -> bool {
        let check = || {
            let leaf = x509_cert::Certificate::from_der(&self.chain[0]).ok()?;
            let signature = leaf.signature.as_bytes()?.try_into().ok()?;
            minimalt_sodium::verify(&authority.0, &leaf.tbs_certificate.to_der().ok()?, signature)
                .ok()
        };
        check().is_some()
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = self.claims();
        bytes.extend(self.scheme.to_be_bytes());
        for part in [&self.signature[..]].into_iter().chain(self.chain.iter().map(|link| &link[..]))
        {
            bytes.extend((part.len() as u16).to_be_bytes());
            bytes.extend(part);
        }
        bytes
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut body = Reader(bytes);
        let [format, name_len] = body.array()?;
        let name = Name::from_bytes(body.bytes(name_len.into())?).map_err(|_| Malformed)?;
        let (identity, not_after) =
            (Identity(body.array()?), Date(u64::from_be_bytes(body.array()?)));
        let (scheme, mut parts) = (u16::from_be_bytes(body.array()?), Vec::new());
        while !body.0.is_empty() {
            let len = u16::from_be_bytes(body.array()?);
            parts.push(body.bytes(len.into())?.to_vec());
        }
        if format != FORMAT || bytes.len() > MAX_LEN || !(2..=MAX_CHAIN + 1).contains(&parts.len())
        {
            return Err(Malformed);
        }
        let signature = parts.remove(0);
        let chain = parts.into_iter().map(Into::into).collect();
        Ok(Self { name, identity, not_after, scheme, signature, chain })
    }

    /// The certificate file. Its comments are only for people.
    pub fn to_text(&self) -> String {
        let Self { name, identity, not_after, .. } = self;
        let lines: Vec<_> = self.encode().chunks(48).map(|line| BASE64.encode(line)).collect();
        format!(
            "# name: {name}\n# key: {identity}\n# expires: {not_after}\n{BEGIN}\n{}\n{END}",
            lines.join("\n")
        )
    }

    pub fn from_text(text: &str) -> Result<Self> {
        let mut lines = text.lines().map(str::trim);
        if !lines.any(|line| line.eq_ignore_ascii_case(BEGIN)) {
            if text.contains("BEGIN CERTIFICATE") {
                bail!("it is a plain X.509 certificate\n  fix: convert it with `minimalt cert`");
            }
            bail!(
                "it has no line {BEGIN}\n  fix: make one with `minimalt ca sign` or `minimalt cert`"
            );
        }
        let body: String = lines.take_while(|line| !line.eq_ignore_ascii_case(END)).collect();
        let bytes = BASE64.decode(body.as_bytes()).unwrap_or_default();
        ensure!(
            bytes.first().is_none_or(|format| *format == FORMAT),
            "a newer minimalt wrote it\n  fix: upgrade"
        );
        (Self::decode(&bytes).ok().filter(Self::leaf_vouches))
            .context("it is damaged or cut short\n  fix: copy or issue it again")
    }
}

pub(crate) fn covers(leaf: &EndEntityCert, name: &Name) -> bool {
    ServerName::try_from(name.as_str())
        .is_ok_and(|name| leaf.verify_is_valid_for_subject_name(&name).is_ok())
}

impl Serialize for Certificate {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_bytes(&self.encode())
    }
}

impl<'de> Deserialize<'de> for Certificate {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Self::decode(serde_bytes::deserialize(from)?)
            .map_err(|Malformed| serde::de::Error::custom("a certificate is damaged"))
    }
}
