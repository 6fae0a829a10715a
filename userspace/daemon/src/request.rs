//! The line that starts every use of the API socket.

use crate::config::file::Keyword;
use ipnet::IpNet;
use minimalt_client::{Code, Refusal};
use minimalt_io::PuzzleMode;
use minimalt_proto::wire::puzzle::MAX_BITS;
use minimalt_proto::{Framing, ServiceName};
use std::fmt::Display;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

pub const MAX_DELAY: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq, Eq)]
pub enum Request {
    Connect(Connect),
    Accept { service: ServiceName, mode: Mode },
    Control(Order),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Connect {
    pub host: String,
    pub service: ServiceName,
    pub user: Option<String>,
    pub mode: Mode,
    pub own_tunnel: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Mode {
    pub framing: Framing,
    /// A second end frame tells the application that the peer has all it sent.
    pub confirm: bool,
    pub datagrams: bool,
    /// How long small writes may wait for company.
    pub max_delay: Duration,
}

impl Mode {
    pub const RAW: Self =
        Self { framing: Framing::Raw, confirm: false, datagrams: false, max_delay: Duration::ZERO };
}

/// The requests that the control plane answers.
#[derive(Debug, PartialEq, Eq)]
pub enum Order {
    Listen { service: ServiceName, allow: Vec<String> },
    Status { max_tunnels: usize },
    Lookup { host: String },
    Resolve { host: String },
    Forward(Connect),
    Reload,
    Capture,
    Rekey,
    Puzzle { mode: PuzzleMode, bits: Option<u8> },
    Block { network: IpNet, duration: Option<Duration> },
    Unblock { network: IpNet },
}

impl Keyword for Framing {
    const WORDS: &[(&str, Self)] = &[("raw", Self::Raw), ("framed", Self::Framed)];
}

impl Keyword for bool {
    const WORDS: &[(&str, Self)] = &[("yes", true), ("no", false)];
}

fn bad(explanation: impl Display) -> Refusal {
    Code::BadRequest.because(explanation)
}

fn value<T: FromStr<Err: Display>>(text: &str) -> Result<T, Refusal> {
    text.parse().map_err(|error| bad(format!("{text:?}: {error}")))
}

fn network(text: &str) -> Result<IpNet, Refusal> {
    let parsed = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    parsed
        .map(|network| network.trunc())
        .map_err(|_| bad(format!("{text:?} is no address or prefix, such as 10.0.0.0/8")))
}

/// What follows the verb. Whatever is not taken is an error.
struct Words<'a>(Vec<&'a str>);

impl<'a> Words<'a> {
    fn next(&mut self, name: &str) -> Result<&'a str, Refusal> {
        match self.0.first() {
            Some(word) if !word.contains('=') => Ok(self.0.remove(0)),
            _ => Err(bad(format!("{name} is missing"))),
        }
    }

    fn option(&mut self, key: &str) -> Option<&'a str> {
        let value =
            |word: &'a str| word.split_once('=').filter(|(name, _)| name.eq_ignore_ascii_case(key));
        let index = self.0.iter().position(|word| value(word).is_some())?;
        value(self.0.remove(index)).map(|(_, value)| value)
    }

    fn mode(&mut self) -> Result<Mode, Refusal> {
        let framing =
            self.option("mode").map_or(Ok(Framing::Raw), Framing::from_word).map_err(bad)?;
        let mut framed_option =
            |key| match self.option(key).map_or(Ok(false), bool::from_word).map_err(bad)? {
                true if framing == Framing::Raw => Err(bad(format!("{key}=yes needs mode=framed"))),
                wanted => Ok(wanted),
            };
        let (confirm, datagrams) = (framed_option("confirm")?, framed_option("datagrams")?);
        let max_delay = self.duration("max_delay")?.unwrap_or_default();
        if max_delay > MAX_DELAY {
            return Err(bad(format!("max_delay is at most {MAX_DELAY:?}")));
        }
        Ok(Mode { framing, confirm, datagrams, max_delay })
    }

    fn connect(&mut self) -> Result<Connect, Refusal> {
        Ok(Connect {
            host: self.next("HOST")?.into(),
            service: value(self.next("SERVICE")?)?,
            user: self.option("user").map(Into::into),
            mode: self.mode()?,
            own_tunnel: match self.option("tunnel") {
                None | Some("shared") => false,
                Some("own") => true,
                Some(other) => return Err(bad(format!("{other:?} is not one of: shared, own"))),
            },
        })
    }

    fn duration(&mut self, key: &str) -> Result<Option<Duration>, Refusal> {
        Ok(self.option(key).map(value::<humantime::Duration>).transpose()?.map(Into::into))
    }
}

impl Request {
    pub fn parse(line: &[u8]) -> Result<Self, Refusal> {
        let line = str::from_utf8(line).map_err(|_| bad("the line is not UTF-8"))?;
        let mut words =
            Words(line.trim_start_matches('\u{feff}').split_ascii_whitespace().collect());
        let request = match words.next("the command")?.to_ascii_uppercase().as_str() {
            "CONNECT" => Self::Connect(words.connect()?),
            "ACCEPT" => {
                Self::Accept { service: value(words.next("SERVICE")?)?, mode: words.mode()? }
            }
            verb => Self::Control(Order::parse(verb, &mut words)?),
        };
        match words.0.first() {
            Some(word) => Err(bad(format!("{word:?} is unknown or repeated"))),
            None => Ok(request),
        }
    }
}

impl Order {
    fn parse(verb: &str, words: &mut Words) -> Result<Self, Refusal> {
        Ok(match verb {
            "LISTEN" => Self::Listen {
                service: value(words.next("SERVICE")?)?,
                allow: words
                    .option("allow")
                    .ok_or_else(|| bad("allow=WHO is missing"))?
                    .split(',')
                    .map(Into::into)
                    .collect(),
            },
            "STATUS" => {
                Self::Status { max_tunnels: words.option("tunnels").map_or(Ok(usize::MAX), value)? }
            }
            "LOOKUP" => Self::Lookup { host: words.next("HOST")?.into() },
            "RESOLVE" => Self::Resolve { host: words.next("HOST")?.into() },
            "FORWARD" => Self::Forward(words.connect()?),
            "RELOAD" => Self::Reload,
            "CAPTURE" => Self::Capture,
            "REKEY" => Self::Rekey,
            "PUZZLE" => Self::Puzzle {
                mode: PuzzleMode::from_word(words.next("the mode")?).map_err(bad)?,
                bits: match words.option("bits").map(value).transpose()? {
                    Some(bits) if bits > MAX_BITS => {
                        return Err(bad(format!("a puzzle has at most {MAX_BITS} bits")));
                    }
                    bits => bits,
                },
            },
            "BLOCK" => Self::Block {
                network: network(words.next("CIDR")?)?,
                duration: words.duration("for")?,
            },
            "UNBLOCK" => Self::Unblock { network: network(words.next("CIDR")?)? },
            _ => {
                let known = "CONNECT, LISTEN, ACCEPT, FORWARD, STATUS, LOOKUP, RESOLVE, RELOAD, CAPTURE, REKEY, PUZZLE, BLOCK, UNBLOCK";
                return Err(bad(format!("the command is not one of: {known}")));
            }
        })
    }

    pub fn needs_admin(&self) -> bool {
        !matches!(
            self,
            Self::Listen { .. } | Self::Status { .. } | Self::Lookup { .. } | Self::Resolve { .. }
        )
    }
}
