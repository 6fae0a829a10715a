//! A server's long-term key and its two ephemeral slots.

use crate::Placement;
use crate::limits::BASE_PACKET;
use crate::wire::boxing::Version;
use crate::wire::record::{FreshRecord, Record};
use crate::{Config, Identity, PostQuantum, Time};
use minimalt_sodium::{Secret, SigningKey, public_key};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::time::Duration;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Ephemeral {
    pub serial: u64,
    #[serde(with = "crate::snapshot::secret")]
    pub secret: Secret,
    pub public: [u8; 32],
    pub created: Time,
    pub erase_at: Time,
    wall: Duration,
    usable_until: Time,
    signed: Vec<u8>,
}

impl Ephemeral {
    pub fn slot(&self) -> u8 {
        (self.serial % 2) as u8
    }
}

/// Makes ephemeral keys and their records.
#[derive(Debug, Clone)]
struct Issuer {
    long_term: SigningKey,
    versions: u8,
    interval: Duration,
    one_time_ids: bool,
    one_time_addresses: bool,
    post_quantum: PostQuantum,
}

impl Issuer {
    fn issue(&self, serial: u64, secret: Secret, now: Time, wall: Duration) -> Arc<Ephemeral> {
        // A tunnel's first keys are erased no later than this key, so it needs time left to rekey.
        let advertised = self.interval * 7 / 4;
        let public = public_key(&secret);
        let record = Record {
            identity: Identity::of(&self.long_term),
            ephemeral: public,
            slot: (serial % 2) as u8,
            versions: self.versions,
            min_first_packet: BASE_PACKET as u16,
            not_before: wall.as_secs(),
            not_after: (wall + advertised).as_secs(),
            one_time_ids: self.one_time_ids,
            one_time_addresses: self.one_time_addresses,
            post_quantum: self.post_quantum,
        };
        Arc::new(Ephemeral {
            serial,
            secret,
            public,
            created: now,
            erase_at: now + self.interval * 2,
            wall,
            usable_until: now + advertised,
            signed: record.sign(&self.long_term),
        })
    }
}

/// Immutable: a rotation makes a new one, and the older key is wiped with the last reference.
#[derive(Debug, Clone)]
pub struct HostKeys {
    issuer: Issuer,
    current: Arc<Ephemeral>,
    previous: Option<Arc<Ephemeral>>,
}

/// What a successor needs of [`HostKeys`]. It has the long-term key from its own configuration.
#[derive(Serialize, Deserialize)]
pub struct EphemeralKeys {
    current: Arc<Ephemeral>,
    previous: Option<Arc<Ephemeral>>,
}

impl HostKeys {
    /// `wall` is the time since 1970, for the signed record. Rotate every `interval`.
    pub fn new(
        long_term: SigningKey,
        versions: &[Version],
        interval: Duration,
        ephemeral: Secret,
        now: Time,
        wall: Duration,
    ) -> Self {
        let versions = versions.iter().fold(0, |bits, version| bits | version.bit());
        let issuer = Issuer {
            long_term,
            versions,
            interval,
            one_time_ids: false,
            one_time_addresses: false,
            post_quantum: PostQuantum::Off,
        };
        Self { current: issuer.issue(0, ephemeral, now, wall), previous: None, issuer }
    }

    /// The same keys, with records that offer what an endpoint with these settings takes.
    pub fn offering(&self, config: &Config) -> Self {
        let offers_unless = |placement| config.uses_one_time_ids() && config.placement != placement;
        let issuer = Issuer {
            // A client that knows only this offer would take each packet for a move.
            one_time_ids: offers_unless(Placement::BehindRouter),
            // A relay sends only to addresses that it has heard from.
            one_time_addresses: offers_unless(Placement::Relayed),
            post_quantum: config.post_quantum,
            ..self.issuer.clone()
        };
        let key = &self.current;
        let current = issuer.issue(key.serial, key.secret.clone(), key.created, key.wall);
        Self { issuer, current, previous: self.previous.clone() }
    }

    pub fn rotated(&self, ephemeral: Secret, now: Time, wall: Duration) -> Self {
        let current = self.issuer.issue(self.current.serial + 1, ephemeral, now, wall);
        let previous = Some(self.current.clone()).filter(|key| now < key.erase_at);
        Self { issuer: self.issuer.clone(), current, previous }
    }

    pub fn ephemeral_keys(&self) -> EphemeralKeys {
        EphemeralKeys { current: self.current.clone(), previous: self.previous.clone() }
    }

    /// They must be of a host with the same key and settings, and come with its replay sets.
    pub fn with_ephemeral_keys(&self, EphemeralKeys { current, previous }: EphemeralKeys) -> Self {
        Self { issuer: self.issuer.clone(), current, previous }
    }

    pub fn rotate_at(&self) -> Time {
        self.current.created + self.issuer.interval
    }

    pub fn identity(&self) -> Identity {
        Identity::of(self.long_term())
    }

    pub fn long_term(&self) -> &SigningKey {
        &self.issuer.long_term
    }

    /// The current ephemeral record, as a directory stores it.
    pub fn signed_record(&self) -> &[u8] {
        &self.current.signed
    }

    pub(crate) fn serial(&self) -> u64 {
        self.current.serial
    }

    pub(crate) fn accepts(&self, version: u8) -> Option<Version> {
        Version::from_wire(version).filter(|version| self.issuer.versions & version.bit() != 0)
    }

    pub(crate) fn live(&self, now: Time) -> impl Iterator<Item = &Ephemeral> {
        let both = [Some(&*self.current), self.previous.as_deref()];
        both.into_iter().flatten().filter(move |key| now < key.erase_at)
    }

    pub(crate) fn record(&self, now: Time) -> FreshRecord<'_> {
        FreshRecord { remaining: self.current.usable_until - now, signed: &self.current.signed }
    }
}
