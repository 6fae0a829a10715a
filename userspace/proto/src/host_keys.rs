//! A server's long-term key and its two ephemeral slots.

use crate::limits::BASE_PACKET;
use crate::wire::boxing::Version;
use crate::wire::record::{FreshRecord, Record};
use crate::{Identity, Time};
use minimalt_sodium::{Secret, SigningKey, public_key};
use std::sync::Arc;
use std::time::Duration;

#[derive(Debug)]
pub(crate) struct Ephemeral {
    pub serial: u64,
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

/// What all of a host's records have in common.
#[derive(Debug, Clone, Copy)]
struct RecordTemplate {
    versions: u8,
    interval: Duration,
    one_time_ids: bool,
}

/// Immutable: a rotation makes a new one, and the older key is wiped with the last reference.
#[derive(Debug, Clone)]
pub struct HostKeys {
    pub(crate) long_term: SigningKey,
    template: RecordTemplate,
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
        let template = RecordTemplate { versions, interval, one_time_ids: false };
        let current = issue(&long_term, template, 0, ephemeral, now, wall);
        Self { long_term, template, current, previous: None }
    }

    /// The same keys, with records that offer one-time IDs from now on.
    pub fn offering_one_time_ids(&self) -> Self {
        let (template, key) =
            (RecordTemplate { one_time_ids: true, ..self.template }, &self.current);
        let current =
            issue(&self.long_term, template, key.serial, key.secret.clone(), key.created, key.wall);
        Self { template, current, ..self.clone() }
    }

    pub fn rotated(&self, ephemeral: Secret, now: Time, wall: Duration) -> Self {
        let serial = self.current.serial + 1;
        let current = issue(&self.long_term, self.template, serial, ephemeral, now, wall);
        let previous = Some(self.current.clone()).filter(|key| now < key.erase_at);
        Self { long_term: self.long_term.clone(), template: self.template, current, previous }
    }

    pub fn rotate_at(&self) -> Time {
        self.current.created + self.template.interval
    }

    pub fn identity(&self) -> Identity {
        Identity::of(&self.long_term)
    }

    pub fn long_term(&self) -> &SigningKey {
        &self.long_term
    }

    /// The current ephemeral record, as a directory stores it.
    pub fn signed_record(&self) -> &[u8] {
        &self.current.signed
    }

    pub(crate) fn serial(&self) -> u64 {
        self.current.serial
    }

    pub(crate) fn accepts(&self, version: u8) -> Option<Version> {
        Version::from_wire(version).filter(|version| self.template.versions & version.bit() != 0)
    }

    pub(crate) fn live(&self, now: Time) -> impl Iterator<Item = &Ephemeral> {
        let both = [Some(&*self.current), self.previous.as_deref()];
        both.into_iter().flatten().filter(move |key| now < key.erase_at)
    }

    pub(crate) fn record(&self, now: Time) -> FreshRecord<'_> {
        FreshRecord { remaining: self.current.usable_until - now, signed: &self.current.signed }
    }
}

fn issue(
    long_term: &SigningKey,
    template: RecordTemplate,
    serial: u64,
    secret: Secret,
    now: Time,
    wall: Duration,
) -> Arc<Ephemeral> {
    // A tunnel's first keys are erased no later than this key, so it needs time left to rekey.
    let advertised = template.interval * 7 / 4;
    let public = public_key(&secret);
    let record = Record {
        identity: Identity::of(long_term),
        ephemeral: public,
        slot: (serial % 2) as u8,
        versions: template.versions,
        min_first_packet: BASE_PACKET as u16,
        not_before: wall.as_secs(),
        not_after: (wall + advertised).as_secs(),
        one_time_ids: template.one_time_ids,
    };
    Arc::new(Ephemeral {
        serial,
        secret,
        public,
        created: now,
        erase_at: now + template.interval * 2,
        wall,
        usable_until: now + advertised,
        signed: record.sign(long_term),
    })
}
