//! Decides whether a record speaks for a name.

use crate::certificate::{covers, read_chain};
use crate::{Certificate, Date, Distrust, Name, RevocationList, ServiceRecord};
use anyhow::{Result, anyhow};
use foldhash::HashSet;
use minimalt_proto::Identity;
use minimalt_rpc::{Code, Refusal};
use rustls_pki_types::{TrustAnchor, UnixTime};
use std::sync::Arc;
use std::time::Duration;
use webpki::{EndEntityCert, KeyUsage};

/// How many seconds a clock may be wrong by.
pub const CLOCK_SKEW: u64 = 300;

/// An Ed25519 key's SubjectPublicKeyInfo, without its outer tag and the key itself.
const ED25519_PREFIX: &[u8] = b"\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

/// A digest of one trusted CA.
pub type AuthorityId = [u8; 16];

#[derive(Clone, Default)]
pub struct Trust {
    anchors: Vec<TrustAnchor<'static>>,
    /// Of hosts and users.
    pub revoked: HashSet<Identity>,
    pub(crate) lists: Vec<Arc<RevocationList>>,
    /// They have keys that newer lists have lost.
    pub(crate) earlier_lists: Vec<Arc<RevocationList>>,
}

impl Trust {
    /// Trusts every certificate in a PEM file.
    pub fn add_authorities(&mut self, pem: &str) -> Result<()> {
        for root in read_chain(pem)? {
            let anchor = webpki::anchor_from_trusted_cert(&root)
                .map_err(|error| anyhow!("it holds an unusable certificate: {error}"))?;
            self.anchors.push(anchor.to_owned());
        }
        Ok(())
    }

    pub fn is_revoked(&self, key: &Identity) -> bool {
        self.revoked.contains(key) || self.all_lists().any(|list| list.keys().contains(key))
    }

    /// The CAs' lists that are in force.
    pub fn lists(&self) -> &[Arc<RevocationList>] {
        &self.lists
    }

    pub fn all_lists(&self) -> impl Iterator<Item = &Arc<RevocationList>> {
        self.lists.iter().chain(&self.earlier_lists)
    }

    pub(crate) fn has_authority(&self, key: &Identity) -> bool {
        let keys = self.anchors.iter().map(|anchor| &anchor.subject_public_key_info);
        keys.filter_map(|info| info.strip_prefix(ED25519_PREFIX)).any(|own| own == key.0)
    }

    pub fn authorities(&self) -> HashSet<AuthorityId> {
        let digest = |anchor: &TrustAnchor| {
            let constraints = anchor.name_constraints.as_deref().unwrap_or_default();
            let parts = [&*anchor.subject, &anchor.subject_public_key_info, constraints];
            minimalt_sodium::hash("minimalt authority", &parts)
        };
        self.anchors.iter().map(digest).collect()
    }

    pub fn check_host(&self, key: Identity) -> Result<(), Refusal> {
        let revoked = || Code::Untrusted.because(format!("the host's key {key} is revoked"));
        if self.is_revoked(&key) { Err(revoked()) } else { Ok(()) }
    }

    pub fn has_authorities(&self) -> bool {
        !self.anchors.is_empty()
    }

    pub fn has_all_authorities_of(&self, other: &Self) -> bool {
        other.anchors.iter().all(|anchor| self.anchors.contains(anchor))
    }

    /// `asked` is the name that the record was given for, if any.
    pub fn verify(
        &self,
        record: &[u8],
        asked: Option<&Name>,
        now: Date,
    ) -> Result<ServiceRecord, Distrust> {
        let record = ServiceRecord::open(record)?;
        if asked.is_some_and(|asked| *asked != record.certificate.name) {
            return Err(Distrust::OtherName(record.certificate.name));
        }
        self.check(&record.certificate, now).map(|()| record)
    }

    pub fn check(&self, certificate: &Certificate, now: Date) -> Result<(), Distrust> {
        use webpki::Error::*;
        if self.is_revoked(&certificate.identity) {
            return Err(Distrust::Revoked(certificate.identity));
        }
        let leaf = EndEntityCert::try_from(&certificate.chain[0]).map_err(|_| Distrust::Altered)?;
        let check_at = |seconds| {
            let time = UnixTime::since_unix_epoch(Duration::from_secs(seconds));
            let (algorithms, usage) = (webpki::ALL_VERIFICATION_ALGS, KeyUsage::server_auth());
            leaf.verify_for_usage(
                algorithms,
                &self.anchors,
                &certificate.chain[1..],
                time,
                usage,
                None,
                None,
            )
            .map(drop)
        };
        let checked = check_at(now.0).or_else(|error| match error {
            CertExpired { .. } => check_at(now.0.saturating_sub(CLOCK_SKEW)),
            CertNotValidYet { .. } => check_at(now.0 + CLOCK_SKEW),
            other => Err(other),
        });
        checked.map_err(|error| match error {
            CertExpired { not_after, .. } => {
                Distrust::Expired { not_after: Date(not_after.as_secs()), now }
            }
            CertNotValidYet { not_before, .. } => {
                Distrust::NotYetValid { not_before: Date(not_before.as_secs()), now }
            }
            // The second is what another CA with the same name gives.
            UnknownIssuer | InvalidSignatureForPublicKey => Distrust::UnknownCa,
            CaUsedAsEndEntity => Distrust::LeafIsCa,
            other => Distrust::BadChain(other.to_string()),
        })?;
        if !covers(&leaf, &certificate.name) {
            return Err(Distrust::WrongName);
        }
        if !certificate.leaf_vouches() {
            return Err(Distrust::Altered);
        }
        if certificate.not_after.0.saturating_add(CLOCK_SKEW) < now.0 {
            return Err(Distrust::Expired { not_after: certificate.not_after, now });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::authority::{self, DAY};
    use minimalt_proto::wire::boxing::Version;
    use minimalt_proto::{HostKeys, Time};
    use minimalt_sodium::{Secret, SigningKey};

    const ISSUED: u64 = 1_800_000_000;

    fn record(alter: impl FnOnce(&mut Certificate)) -> (Trust, Vec<u8>) {
        let [ca, host] = [(); 2].map(|()| SigningKey::from_seed(Secret::random()));
        let mut trust = Trust::default();
        trust.add_authorities(&authority::root(&ca, Date(ISSUED)).unwrap()).unwrap();
        let (name, until) = ("web.example".parse().unwrap(), Date(ISSUED + DAY));
        let mut certificate =
            authority::sign(&ca, name, Identity::of(&host), Date(ISSUED), until).unwrap();
        assert_eq!(Certificate::from_text(&certificate.to_text()).unwrap(), certificate);
        alter(&mut certificate);
        let span = Duration::from_secs(300);
        let keys =
            HostKeys::new(host.clone(), &Version::ALL, span, Secret::random(), Time::ZERO, span);
        let address = "10.0.0.1:7400".parse().unwrap();
        (
            trust,
            ServiceRecord::sign(
                &certificate,
                keys.signed_record(),
                &minimalt_proto::Target::new(certificate.identity, vec![address]),
                &host,
            ),
        )
    }

    #[test]
    fn no_byte_of_a_record_can_be_changed_or_cut() {
        let (trust, record) = record(|_| {});
        assert!(trust.verify(&record, None, Date(ISSUED)).is_ok());
        for index in 0..record.len() {
            let mut altered = record.clone();
            altered[index] ^= 1 << (index % 8);
            assert!(trust.verify(&altered, None, Date(ISSUED)).is_err(), "byte {index}");
            assert!(trust.verify(&record[..index], None, Date(ISSUED)).is_err());
        }
    }

    #[test]
    fn host_cannot_rewrite_its_own_certificate() {
        let verdict = |(trust, record): (Trust, Vec<u8>)| {
            trust.verify(&record, None, Date(ISSUED)).unwrap_err()
        };
        assert_eq!(
            verdict(record(|c| c.name = "bank.example".parse().unwrap())),
            Distrust::WrongName
        );
        assert_eq!(verdict(record(|c| c.not_after.0 += 1)), Distrust::Altered);
    }

    #[test]
    fn record_expires_with_its_chain_whatever_its_leaf_claims() {
        let [ca, leaf] = [(); 2].map(|()| SigningKey::from_seed(Secret::random()));
        let (name, until) = ("web.example".parse().unwrap(), Date(ISSUED + DAY));
        let mut certificate =
            authority::sign(&ca, name, Identity::of(&leaf), Date(ISSUED), until).unwrap();
        certificate.not_after = Date(u64::MAX);
        assert_eq!(certificate.expiry().unwrap(), until);
    }

    #[test]
    fn clocks_may_be_a_little_wrong_and_the_error_gives_both_times() {
        let (trust, record) = record(|_| {});
        let at = |seconds| {
            trust.verify(&record, None, Date(seconds)).map(drop).map_err(|e| e.to_string())
        };
        assert_eq!(at(ISSUED + DAY + CLOCK_SKEW), Ok(()));
        assert_eq!(at(ISSUED - 3600 - CLOCK_SKEW), Ok(()));
        let late = at(ISSUED + 2 * DAY).unwrap_err();
        assert!(
            late.contains("2027-01-16T08:00:00Z") && late.contains("2027-01-17T08:00:00Z"),
            "{late}"
        );
        let early = at(ISSUED - DAY).unwrap_err();
        assert!(
            early.contains("2027-01-15T07:00:00Z") && early.contains("2027-01-14T08:00:00Z"),
            "{early}"
        );
    }
}
