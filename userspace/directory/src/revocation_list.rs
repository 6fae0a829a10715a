//! A CA's signed, numbered list of revoked keys. `docs/names.md` has its two forms.

use crate::Date;
use anyhow::{Context, Result, ensure};
use data_encoding::HEXLOWER_PERMISSIVE as HEX;
use minimalt_proto::Identity;
use minimalt_proto::wire::Malformed;
use minimalt_proto::wire::codec::Reader;
use minimalt_sodium::{SIGNATURE_LEN, SigningKey, hash, verify};
use std::collections::BTreeSet;
use std::time::SystemTime;

const FORMAT: u8 = 0;
const HEADING: &str = "minimalt-revocations-v";

/// Its signature holds. Whether its authority counts is for [`crate::Settings::obeys`] to say.
#[derive(Debug, PartialEq, Eq)]
pub struct RevocationList {
    authority: Identity,
    number: u64,
    issued: Date,
    keys: BTreeSet<Identity>,
    encoded: Vec<u8>,
}

fn body(authority: Identity, number: u64, issued: Date, keys: &BTreeSet<Identity>) -> Vec<u8> {
    let mut bytes =
        [&[FORMAT][..], &authority.0, &number.to_be_bytes(), &issued.0.to_be_bytes()].concat();
    bytes.extend(keys.iter().flat_map(|key| key.0));
    bytes
}

fn digest(body: &[u8]) -> [u8; 64] {
    hash("minimalt revocation list", &[body])
}

impl RevocationList {
    pub const MAX_KEYS: usize = 32_768;
    pub const MAX_FILE: u64 = 4 << 20;
    pub(super) const MAX_LEN: usize = 49 + 32 * Self::MAX_KEYS + SIGNATURE_LEN;

    pub fn sign(
        key: &SigningKey,
        number: u64,
        issued: Date,
        keys: BTreeSet<Identity>,
    ) -> Result<Self> {
        ensure!(keys.len() <= Self::MAX_KEYS, "a list holds at most {} keys", Self::MAX_KEYS);
        let authority = Identity::of(key);
        let mut encoded = body(authority, number, issued, &keys);
        encoded.extend(key.sign(&digest(&encoded)));
        Ok(Self { authority, number, issued, keys, encoded })
    }

    pub fn authority(&self) -> Identity {
        self.authority
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn issued(&self) -> Date {
        self.issued
    }

    pub fn keys(&self) -> &BTreeSet<Identity> {
        &self.keys
    }

    pub fn encoded(&self) -> &[u8] {
        &self.encoded
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let (signed, signature) = bytes.split_last_chunk().ok_or(Malformed)?;
        let mut rest = Reader(signed);
        let (format, authority) = (rest.byte()?, Identity(rest.array()?));
        let (number, issued) =
            (u64::from_be_bytes(rest.array()?), u64::from_be_bytes(rest.array()?));
        let (keys, []) = rest.0.as_chunks() else { return Err(Malformed) };
        let is_sound = format == FORMAT
            && bytes.len() <= Self::MAX_LEN
            && issued <= Date::LAST
            && keys.is_sorted_by(|one, next| one < next);
        if !is_sound || verify(&authority.0, &digest(signed), signature).is_err() {
            return Err(Malformed);
        }
        let keys = keys.iter().copied().map(Identity).collect();
        Ok(Self { authority, number, issued: Date(issued), keys, encoded: bytes.into() })
    }

    pub fn to_text(&self) -> String {
        let Self { authority, number, issued, keys, encoded } = self;
        let keys: String = keys.iter().map(|key| format!("revoked {key}\n")).collect();
        let signature = HEX.encode(&encoded[encoded.len() - SIGNATURE_LEN..]);
        format!(
            "{HEADING}{FORMAT}\nauthority {authority}\nnumber {number}\nissued {issued}\n\
             {keys}signature {signature}\n"
        )
    }

    /// Takes the lines that are neither blank nor comments, with their numbers.
    pub fn from_lines<'a>(mut lines: impl Iterator<Item = (usize, &'a str)>) -> Result<Self> {
        let heading = lines.next().map(|(_, line)| line.to_lowercase()).unwrap_or_default();
        let format = heading.strip_prefix(HEADING).context(
            "it is no revocation list\n  fix: make one with `minimalt ca revoke`; a plain list of keys goes in `revoked`",
        )?;
        ensure!(format == FORMAT.to_string(), "a newer minimalt wrote it\n  fix: upgrade");
        let mut fields = Fields::default();
        for (number, line) in lines {
            fields.read(line).with_context(|| format!("line {number} is damaged"))?;
        }
        let Fields { authority, number, issued, keys, signature } = fields;
        let signed = authority.zip(number).zip(issued).map(|((authority, number), issued)| {
            [body(authority, number, issued, &keys), signature].concat()
        });
        signed.and_then(|bytes| Self::decode(&bytes).ok()).context(
            "its signature does not hold\n  fix: restore the file, and change it only with `minimalt ca revoke`",
        )
    }
}

#[derive(Default)]
struct Fields {
    authority: Option<Identity>,
    number: Option<u64>,
    issued: Option<Date>,
    keys: BTreeSet<Identity>,
    signature: Vec<u8>,
}

impl Fields {
    fn read(&mut self, line: &str) -> Option<()> {
        let mut words = line.split_whitespace();
        let (name, value) = (words.next()?.to_lowercase(), words.next()?);
        match name.as_str() {
            "authority" => self.authority = Some(value.parse().ok()?),
            "number" => self.number = Some(value.parse().ok()?),
            "issued" => {
                let time = humantime::parse_rfc3339(&value.to_uppercase()).ok()?;
                self.issued =
                    Some(Date(time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs()));
            }
            "revoked" => _ = self.keys.insert(value.parse().ok()?),
            "signature" => self.signature = HEX.decode(value.as_bytes()).ok()?,
            _ => return None,
        }
        words.next().is_none_or(|word| word.starts_with('#')).then_some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use minimalt_sodium::Secret;

    fn list() -> RevocationList {
        let key = SigningKey::from_seed(Secret::random());
        RevocationList::sign(&key, 7, Date::now(), [Identity([3; 32]), Identity([1; 32])].into())
            .unwrap()
    }

    fn read(text: &str) -> Result<RevocationList> {
        RevocationList::from_lines(text.lines().enumerate())
    }

    #[test]
    fn reads_back_in_any_letter_case() {
        let list = list();
        assert_eq!(read(&list.to_text()).unwrap(), list);
        assert_eq!(read(&list.to_text().to_uppercase()).unwrap(), list);
        assert_eq!(read(&list.to_text().to_lowercase()).unwrap(), list);
    }

    #[test]
    fn no_line_can_be_removed_and_no_byte_changed() {
        let list = list();
        for line in list.to_text().lines() {
            assert!(read(&list.to_text().replace(&format!("{line}\n"), "")).is_err(), "{line}");
        }
        for index in 0..list.encoded.len() {
            let mut altered = list.encoded.clone();
            altered[index] ^= 1;
            assert!(RevocationList::decode(&altered).is_err());
            assert!(RevocationList::decode(&list.encoded[..index]).is_err());
        }
    }
}
