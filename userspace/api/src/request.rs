//! The line that starts every use of the socket.

use ipnet::IpNet;
use minimalt_rpc::{Code, Dial, Error, MAX_DELAY, MAX_LINE, Refusal};
use serde::{Deserialize, Serialize};
use std::fmt::Display;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

const VERBS: &str = "CONNECT, LISTEN, ACCEPT, FORWARD, STATUS, CONNECTIONS, LOOKUP, RESOLVE, RELOAD, CAPTURE, REKEY, PUZZLE, BLOCK, UNBLOCK, TAKEOVER";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Request {
    Connect(Connect),
    Accept { service: String, mode: Mode },
    Command(ApiCommand),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Connect {
    pub host: String,
    pub service: String,
    pub user: Option<String>,
    pub mode: Mode,
    pub own_tunnel: bool,
}

/// How the socket carries its connection. The default is a raw byte stream.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mode {
    pub framed: bool,
    /// A second end frame tells the application that the peer has all it sent.
    pub confirm: bool,
    pub datagrams: bool,
    /// How long small writes may wait to share a packet.
    pub max_delay: Duration,
}

/// The requests that are not connections.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ApiCommand {
    Listen {
        service: String,
        allow: Vec<String>,
    },
    Status {
        max_tunnels: Option<usize>,
    },
    Connections,
    Lookup {
        host: String,
    },
    Resolve {
        host: String,
    },
    Forward(Connect),
    Reload,
    Capture,
    Rekey,
    Puzzle {
        mode: PuzzleMode,
        bits: Option<u8>,
    },
    Block {
        network: IpNet,
        duration: Option<Duration>,
    },
    Unblock {
        network: IpNet,
    },
    /// What follows its `OK` is between two daemons.
    TakeOver,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum PuzzleMode {
    Auto,
    Always,
    Never,
}

impl PuzzleMode {
    pub const WORDS: [&str; 3] = ["auto", "always", "never"];
}

impl FromStr for PuzzleMode {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        Ok([Self::Auto, Self::Always, Self::Never][choose(text, &Self::WORDS)?])
    }
}

impl Connect {
    pub fn new(dial: &Dial, framed: bool) -> Self {
        let Dial { host, service, user, own_tunnel, max_delay, datagrams } = dial.clone();
        let mode = Mode { framed, confirm: framed, datagrams, max_delay };
        Self { host, service, user, mode, own_tunnel }
    }
}

fn bad(explanation: impl Display) -> Refusal {
    Code::BadRequest.because(explanation)
}

fn value<T: FromStr<Err: Display>>(text: &str) -> Result<T, Refusal> {
    text.parse().map_err(|error| bad(format!("{text:?}: {error}")))
}

fn choose(text: &str, words: &[&str]) -> Result<usize, Refusal> {
    let found = words.iter().position(|word| word.eq_ignore_ascii_case(text));
    found.ok_or_else(|| bad(format!("{text:?} is not one of: {}", words.join(", "))))
}

/// An address alone stands for itself.
pub fn parse_prefix(text: &str) -> Result<IpNet, Refusal> {
    let parsed = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    parsed
        .map(|network| network.trunc())
        .map_err(|_| bad(format!("{text:?} is no address or prefix, such as 10.0.0.0/8")))
}

/// The words that have yet to be parsed.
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

    /// Whether the option has the second of its two values.
    fn flag(&mut self, key: &str, values: [&str; 2]) -> Result<bool, Refusal> {
        self.option(key).map_or(Ok(false), |text| Ok(choose(text, &values)? == 1))
    }

    fn duration(&mut self, key: &str) -> Result<Option<Duration>, Refusal> {
        Ok(self.option(key).map(value::<humantime::Duration>).transpose()?.map(Into::into))
    }

    fn mode(&mut self) -> Result<Mode, Refusal> {
        let framed = self.flag("mode", ["raw", "framed"])?;
        let mut framed_flag = |key| match self.flag(key, ["no", "yes"])? {
            true if !framed => Err(bad(format!("{key}=yes needs mode=framed"))),
            wanted => Ok(wanted),
        };
        let (confirm, datagrams) = (framed_flag("confirm")?, framed_flag("datagrams")?);
        let max_delay = self.duration("max_delay")?.unwrap_or_default();
        if max_delay > MAX_DELAY {
            return Err(bad(format!("max_delay is at most {MAX_DELAY:?}")));
        }
        Ok(Mode { framed, confirm, datagrams, max_delay })
    }

    fn connect(&mut self) -> Result<Connect, Refusal> {
        Ok(Connect {
            host: self.next("HOST")?.into(),
            service: self.next("SERVICE")?.into(),
            user: self.option("user").map(Into::into),
            mode: self.mode()?,
            own_tunnel: self.flag("tunnel", ["shared", "own"])?,
        })
    }

    fn command(&mut self, verb: &str) -> Result<ApiCommand, Refusal> {
        Ok(match verb {
            "LISTEN" => {
                let service = self.next("SERVICE")?.into();
                let allow = self.option("allow").ok_or_else(|| bad("allow=WHO is missing"))?;
                ApiCommand::Listen { service, allow: allow.split(',').map(Into::into).collect() }
            }
            "STATUS" => {
                ApiCommand::Status { max_tunnels: self.option("tunnels").map(value).transpose()? }
            }
            "LOOKUP" => ApiCommand::Lookup { host: self.next("HOST")?.into() },
            "RESOLVE" => ApiCommand::Resolve { host: self.next("HOST")?.into() },
            "FORWARD" => ApiCommand::Forward(self.connect()?),
            "CONNECTIONS" => ApiCommand::Connections,
            "TAKEOVER" => ApiCommand::TakeOver,
            "RELOAD" => ApiCommand::Reload,
            "CAPTURE" => ApiCommand::Capture,
            "REKEY" => ApiCommand::Rekey,
            "PUZZLE" => ApiCommand::Puzzle {
                mode: self.next("the mode")?.parse()?,
                bits: self.option("bits").map(value).transpose()?,
            },
            "BLOCK" => ApiCommand::Block {
                network: parse_prefix(self.next("CIDR")?)?,
                duration: self.duration("for")?,
            },
            "UNBLOCK" => ApiCommand::Unblock { network: parse_prefix(self.next("CIDR")?)? },
            _ => return Err(bad(format!("the command is not one of: {VERBS}"))),
        })
    }
}

/// A line that is being built.
pub struct Line(Vec<String>);

impl Line {
    pub fn of(words: &[&str]) -> Self {
        Self(words.iter().map(ToString::to_string).collect())
    }

    fn option(mut self, key: &str, value: Option<impl Display>) -> Self {
        self.0.extend(value.map(|value| format!("{key}={value}")));
        self
    }

    fn duration(self, key: &str, value: Option<Duration>) -> Self {
        self.option(
            key,
            value.map(|value| match value.subsec_nanos() {
                0 => format!("{}s", value.as_secs()),
                _ => format!("{}us", value.as_micros()),
            }),
        )
    }

    fn mode(self, mode: &Mode) -> Self {
        self.option("mode", mode.framed.then_some("framed"))
            .option("confirm", mode.confirm.then_some("yes"))
            .option("datagrams", mode.datagrams.then_some("yes"))
            .duration("max_delay", Some(mode.max_delay).filter(|delay| !delay.is_zero()))
    }

    fn connect(verb: &str, to: &Connect) -> Self {
        Self::of(&[verb, &to.host, &to.service])
            .option("user", to.user.as_ref())
            .option("tunnel", to.own_tunnel.then_some("own"))
            .mode(&to.mode)
    }

    /// Fails if a word would be read as two, or would start another line.
    pub fn encode(self) -> Result<String, Error> {
        let is_bad =
            |word: &&String| word.is_empty() || word.contains(|c: char| c == ' ' || c.is_control());
        if let Some(word) = self.0.iter().find(is_bad) {
            return Err(Error::Invalid(format!(
                "{word:?} is empty, or has a space or control character"
            )));
        }
        let line = self.0.join(" ") + "\n";
        if line.len() > MAX_LINE {
            return Err(Error::Invalid(format!("the request is longer than {MAX_LINE} bytes")));
        }
        Ok(line)
    }
}

impl Request {
    /// Takes a line with or without its newline.
    pub fn parse(line: &[u8]) -> Result<Self, Refusal> {
        let line = str::from_utf8(line).map_err(|_| bad("the line is not UTF-8"))?;
        let mut words =
            Words(line.trim_start_matches('\u{feff}').split_ascii_whitespace().collect());
        let request = match words.next("the command")?.to_ascii_uppercase().as_str() {
            "CONNECT" => Self::Connect(words.connect()?),
            "ACCEPT" => {
                Self::Accept { service: words.next("SERVICE")?.into(), mode: words.mode()? }
            }
            verb => Self::Command(words.command(verb)?),
        };
        match words.0.first() {
            Some(word) => Err(bad(format!("{word:?} is unknown or repeated"))),
            None => Ok(request),
        }
    }

    pub fn encode(&self) -> Result<String, Error> {
        match self {
            Self::Connect(to) => Line::connect("CONNECT", to).encode(),
            Self::Accept { service, mode } => Line::of(&["ACCEPT", service]).mode(mode).encode(),
            Self::Command(command) => command.encode(),
        }
    }
}

impl ApiCommand {
    pub fn encode(&self) -> Result<String, Error> {
        let line = match self {
            Self::Listen { service, allow } => {
                Line::of(&["LISTEN", service]).option("allow", Some(allow.join(",")))
            }
            Self::Status { max_tunnels } => Line::of(&["STATUS"]).option("tunnels", *max_tunnels),
            Self::Lookup { host } => Line::of(&["LOOKUP", host]),
            Self::Resolve { host } => Line::of(&["RESOLVE", host]),
            Self::Forward(to) => Line::connect("FORWARD", to),
            Self::Connections => Line::of(&["CONNECTIONS"]),
            Self::TakeOver => Line::of(&["TAKEOVER"]),
            Self::Reload => Line::of(&["RELOAD"]),
            Self::Capture => Line::of(&["CAPTURE"]),
            Self::Rekey => Line::of(&["REKEY"]),
            Self::Puzzle { mode, bits } => {
                Line::of(&["PUZZLE", PuzzleMode::WORDS[*mode as usize]]).option("bits", *bits)
            }
            Self::Block { network, duration } => {
                Line::of(&["BLOCK", &network.to_string()]).duration("for", *duration)
            }
            Self::Unblock { network } => Line::of(&["UNBLOCK", &network.to_string()]),
        };
        line.encode()
    }

    pub fn needs_admin(&self) -> bool {
        !matches!(
            self,
            Self::Listen { .. }
                | Self::Status { .. }
                | Self::Connections
                | Self::Lookup { .. }
                | Self::Resolve { .. }
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_request_encodes_as_it_was_read() {
        let lines = "CONNECT vm web user=a tunnel=own mode=framed confirm=yes max_delay=1500us
            ACCEPT web mode=framed datagrams=yes\nLISTEN web allow=anyone,any-key\nFORWARD vm web
            STATUS tunnels=3\nLOOKUP vm\nRESOLVE vm\nRELOAD\nCAPTURE\nREKEY\nPUZZLE never bits=9
            BLOCK 10.0.0.0/8 for=600s\nUNBLOCK ::1/128";
        for line in lines.lines().map(str::trim) {
            assert_eq!(Request::parse(line.as_bytes()).unwrap().encode().unwrap().trim_end(), line);
        }
    }
}
