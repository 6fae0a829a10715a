//! The line that answers a request.

use std::fmt::{self, Display, Write};

/// With its newline.
pub const MAX_LINE: usize = 4096;
const USUAL_FIELDS_LEN: usize = 192;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Code {
    /// By the server.
    Refused,
    /// By this daemon or endpoint.
    Denied,
    NotFound,
    Untrusted,
    Timeout,
    Busy,
    BadRequest,
    UnknownOutcome,
}

const CODES: [(Code, &str); 8] = [
    (Code::Refused, "refused"),
    (Code::Denied, "denied"),
    (Code::NotFound, "not-found"),
    (Code::Untrusted, "untrusted"),
    (Code::Timeout, "timeout"),
    (Code::Busy, "busy"),
    (Code::BadRequest, "bad-request"),
    (Code::UnknownOutcome, "unknown-outcome"),
];

impl Code {
    /// Whether it is certain that the service got nothing.
    pub fn is_safe_to_retry(self) -> bool {
        self != Self::UnknownOutcome
    }

    pub fn because(self, explanation: impl Display) -> Refusal {
        Refusal { code: self, explanation: explanation.to_string() }
    }
}

impl Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(CODES[*self as usize].1)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{code}: {explanation}")]
pub struct Refusal {
    pub code: Code,
    pub explanation: String,
}

impl Refusal {
    pub fn overloaded() -> Self {
        Code::Busy.because("too many requests are waiting at this end")
    }

    pub fn unanswered() -> Self {
        Code::UnknownOutcome.because("the daemon went away before it answered")
    }

    /// One line of bounded length, whatever the explanation holds.
    pub fn to_line(&self) -> String {
        let printable = self.explanation.chars().map(|c| if c.is_control() { ' ' } else { c });
        format!("ERR {} {}\n", self.code, printable.take(MAX_LINE / 8).collect::<String>())
    }
}

/// The `key=value` words of an `OK` line.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Fields(String);

impl Fields {
    /// What a caller learns once the service has accepted.
    pub fn connected(server: impl Display, session: impl Display) -> Self {
        Self::from_words(format_args!("server={server} session={session}"))
    }

    /// What a service learns of its caller.
    pub fn accepted(user: Option<impl Display>, session: impl Display, peer: impl Display) -> Self {
        let user = user.as_ref().map_or(&"-" as &dyn Display, |user| user);
        Self::from_words(format_args!("user={user} session={session} peer={peer}"))
    }

    /// `format!` would grow the string three times for each connection.
    fn from_words(words: fmt::Arguments) -> Self {
        let mut text = String::with_capacity(USUAL_FIELDS_LEN);
        text.write_fmt(words).expect("a string takes any text");
        Self(text)
    }

    pub fn to_line(&self) -> String {
        ["OK ", &self.0, "\n"].concat()
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    }

    /// A line that is not understood promises nothing.
    pub fn parse(line: &str) -> Result<Self, Refusal> {
        let (first, rest) = split_word(line.trim_end());
        if first == "OK" {
            return Ok(Self(rest.into()));
        }
        let (name, explanation) = split_word(rest);
        let known = CODES.iter().find(|(_, known)| first == "ERR" && *known == name);
        Err(match known {
            Some((code, _)) => code.because(explanation),
            None => Code::UnknownOutcome.because(format!("the daemon answered {line:?}")),
        })
    }
}

fn split_word(text: &str) -> (&str, &str) {
    text.split_once(' ').unwrap_or((text, ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_reads_back_from_one_line() {
        for (code, _) in CODES {
            assert_eq!(Fields::parse(&code.because("a\nb").to_line()), Err(code.because("a b")));
        }
    }

    #[test]
    fn unknown_keys_are_ignored_and_unknown_codes_promise_nothing() {
        assert_eq!(Fields::parse("OK users=2 user=-\n").unwrap().get("user"), Some("-"));
        assert!(!Fields::parse("ERR novel x\n").unwrap_err().code.is_safe_to_retry());
    }
}
