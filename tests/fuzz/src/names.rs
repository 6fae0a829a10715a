//! What a directory and its clients take from each other: RPCs, service records and certificates.

use minimalt_directory::{Answer, Certificate, Date, Question, ServiceRecord, Trust, authority};
use minimalt_proto::wire::boxing::Version;
use minimalt_proto::{HostKeys, Identity, Time};
use minimalt_sodium::{SIGNATURE_LEN, Secret, SigningKey, hash};
use std::sync::LazyLock;
use std::time::Duration;

const NOW: Date = Date(1_800_000_000);
const NAME: &str = "web.example.org";

fn key(seed: u8) -> SigningKey {
    SigningKey::from_seed(Secret::filled_by(|bytes| bytes.fill(seed)))
}

static AUTHORITY: LazyLock<SigningKey> = LazyLock::new(|| key(1));
static HOST: LazyLock<SigningKey> = LazyLock::new(|| key(2));
static TRUST: LazyLock<Trust> = LazyLock::new(|| {
    let (mut trust, root) = (Trust::default(), authority::root(&AUTHORITY, NOW).unwrap());
    trust.add_authorities(&root).unwrap();
    trust
});

/// A fuzzer would never find the host's signature, so each input is given it.
fn signed(body: &[u8]) -> Vec<u8> {
    [body, &HOST.sign(&hash::<64>("minimalt service record", &[body]))].concat()
}

pub fn run(input: &[u8]) {
    if let Some((function, payload)) = input.split_first_chunk() {
        let function = u16::from_be_bytes(*function);
        let _ = (Question::parse(function, payload), Answer::parse(function, payload));
    }
    if let Ok(Ok(certificate)) = str::from_utf8(input).map(Certificate::from_text) {
        assert_eq!(Certificate::from_text(&certificate.to_text()).ok(), Some(certificate));
    }
    match TRUST.verify(&signed(input), None, NOW) {
        Ok(record) => assert_eq!(record.certificate.name.as_str(), NAME, "a forgery was trusted"),
        Err(distrust) => assert!(!distrust.to_string().contains(char::is_control)),
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (name, wall) = (NAME.parse().unwrap(), Duration::from_secs(NOW.0));
    let certificate =
        authority::sign(&AUTHORITY, name, Identity::of(&HOST), NOW, Date(NOW.0 + 86_400)).unwrap();
    let keys = HostKeys::new(
        HOST.clone(),
        &Version::ALL,
        Duration::from_secs(300),
        Secret::random(),
        Time::ZERO,
        wall,
    );
    let record = ServiceRecord::sign(
        &certificate,
        keys.signed_record(),
        &minimalt_proto::Target::new(certificate.identity, vec![minimalt_sim::SERVER]),
        &HOST,
    );
    let body = record[..record.len() - SIGNATURE_LEN].to_vec();
    assert!(TRUST.verify(&signed(&body), None, NOW).is_ok(), "the seed gets past no signature");
    let question = Question::RequestCert(certificate.name.clone());
    let (function, payload) = question.encode();
    vec![body, certificate.to_text().into_bytes(), [&function.to_be_bytes()[..], &payload].concat()]
}
