use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

/// Leaves room for the label that the DNS puts before it.
const MAX_LEN: usize = 243;
const MAX_LABEL: usize = 63;

/// A host's name: lower case, without a trailing dot, and safe to print wherever it came from.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Name(Box<str>);

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error(
    "a host name is at most {MAX_LEN} letters, digits, dashes and dots, such as web.example.org"
)]
pub struct NameError;

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, NameError> {
        str::from_utf8(bytes).map_err(|_| NameError)?.parse()
    }

    pub fn is_within(&self, zone: &Name) -> bool {
        self.0.strip_suffix(&*zone.0).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    }
}

impl FromStr for Name {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let text = text.strip_suffix('.').unwrap_or(text);
        let is_label = |label: &str| {
            (1..=MAX_LABEL).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
                && label.trim_matches('-') == label
        };
        // Such a last label would make it an IPv4 address.
        let is_numeric = |label: &str| match label.strip_prefix("0x").or(label.strip_prefix("0X")) {
            Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
            None => label.bytes().all(|byte| byte.is_ascii_digit()),
        };
        let mut labels = text.rsplit('.');
        if text.len() > MAX_LEN
            || !labels.clone().all(is_label)
            || labels.next().is_some_and(is_numeric)
        {
            return Err(NameError);
        }
        Ok(Self(text.to_ascii_lowercase().into()))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_fold_and_hold_nothing_strange() {
        let name = |text: &str| text.parse::<Name>();
        assert_eq!(name("Web.Example.ORG."), name("web.example.org"));
        for bad in ["", ".", "a..b", "a b", "a\n", "*.a", "10.0.0.1", "-a", "é", &"a.".repeat(130)]
        {
            assert_eq!(name(bad), Err(NameError), "{bad:?}");
        }
        let zone = name("example.org").unwrap();
        assert!(name("a.example.org").unwrap().is_within(&zone));
        assert!(!name("anexample.org").unwrap().is_within(&zone));
    }
}
