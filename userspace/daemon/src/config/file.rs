//! The configuration file, as written. `docs/configuration.md` explains each key.

use super::StreamAddress;
use super::forms::{Advertised, Listener, Numeric, Ports, Uid, name_or_number};
use super::lists::{list, optional_list};
use crate::logging::LogFormat;
use minimalt_directory::{HostAddress, Name};
use minimalt_io::PuzzleMode;
use minimalt_proto::Algorithm;
use minimalt_proto::PostQuantum;
use minimalt_runtime::engine::Defence;
use minimalt_xdp::{AttachMode, Preference, PuzzleSender, SendMode, Sharing};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

const DNS_PORT: u16 = 53;
const METRICS_PORT: u16 = 9740;

/// A string that is parsed as it is read, so that its error has a line number.
#[derive(Debug)]
pub struct Parsed<T>(pub T);

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        String::deserialize(from)?.trim().parse().map(Self).map_err(D::Error::custom)
    }
}

/// One of a few words, in any letter case.
pub trait Keyword: Copy + PartialEq + 'static {
    const WORDS: &[(&str, Self)];

    fn from_word(text: &str) -> Result<Self, String> {
        let found = Self::WORDS.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim()));
        found.map(|(_, value)| *value).ok_or_else(|| {
            let words: Vec<_> = Self::WORDS.iter().map(|(word, _)| *word).collect();
            format!("{text:?} is not one of: {}", words.join(", "))
        })
    }

    fn word(self) -> &'static str {
        Self::WORDS.iter().find(|(_, value)| *value == self).expect("every value has a word").0
    }
}

impl Keyword for Preference {
    const WORDS: &[(&str, Self)] = &[("auto", Self::Auto), ("xdp", Self::Xdp), ("udp", Self::Udp)];
}

impl Keyword for Algorithm {
    const WORDS: &[(&str, Self)] = &[("bbr", Self::Bbr), ("cubic", Self::Cubic)];
}

impl Keyword for PostQuantum {
    const WORDS: &[(&str, Self)] =
        &[("auto", Self::Auto), ("require", Self::Require), ("off", Self::Off)];
}

impl Keyword for PuzzleMode {
    const WORDS: &[(&str, Self)] =
        &[("auto", Self::Auto), ("always", Self::Always), ("never", Self::Never)];
}

impl Keyword for Option<AttachMode> {
    const WORDS: &[(&str, Self)] = &[
        ("auto", None),
        ("native", Some(AttachMode::Native)),
        ("generic", Some(AttachMode::Generic)),
    ];
}

impl Keyword for Option<SendMode> {
    const WORDS: &[(&str, Self)] = &[
        ("auto", None),
        ("xdp", Some(SendMode::Xdp)),
        ("udp", Some(SendMode::Udp)),
        ("mixed", Some(SendMode::Mixed)),
    ];
}

impl Keyword for Option<bool> {
    const WORDS: &[(&str, Self)] = &[("auto", None), ("true", Some(true)), ("false", Some(false))];
}

impl Keyword for Option<PuzzleSender> {
    const WORDS: &[(&str, Self)] = &[
        ("auto", None),
        ("gate", Some(PuzzleSender::Gate)),
        ("daemon", Some(PuzzleSender::Daemon)),
    ];
}

impl Keyword for Sharing {
    const WORDS: &[(&str, Self)] = &[
        ("true", Self::Version2),
        ("false", Self::Off),
        ("2", Self::Version2),
        ("3", Self::Version3),
    ];
}

impl Keyword for LogFormat {
    const WORDS: &[(&str, Self)] = &[("text", Self::Text), ("json", Self::Json)];
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Directory,
    Names,
    Relay,
    AccessRouter,
}

impl Keyword for Role {
    const WORDS: &[(&str, Self)] = &[
        ("directory", Self::Directory),
        ("names", Self::Names),
        ("relay", Self::Relay),
        ("access-router", Self::AccessRouter),
    ];
}

impl FromStr for Role {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::from_word(text)
    }
}

fn keyword<'de, D: Deserializer<'de>, T: Keyword>(from: D) -> Result<T, D::Error> {
    T::from_word(&String::deserialize(from)?).map_err(D::Error::custom)
}

/// For words that may be written as a boolean or a number.
fn scalar_keyword<'de, D: Deserializer<'de>, T: Keyword>(from: D) -> Result<T, D::Error> {
    let value = toml::Value::deserialize(from)?;
    T::from_word(&value.as_str().map_or_else(|| value.to_string(), Into::into))
        .map_err(D::Error::custom)
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct File {
    pub format: u32,
    pub key: Option<PathBuf>,
    pub listen: Option<Parsed<Listener>>,
    pub listen_tcp: Option<Parsed<Listener>>,
    pub tcp_fallback: bool,
    pub hole_punching: bool,
    #[serde(deserialize_with = "list")]
    pub relay: Vec<Parsed<HostAddress>>,
    #[serde(deserialize_with = "list")]
    pub relay_allow: Vec<String>,
    pub relay_ports: Parsed<Ports>,
    pub relay_packets_per_second: u32,
    pub access_router: Option<Parsed<HostAddress>>,
    pub router: Option<Router>,
    #[serde(deserialize_with = "list")]
    pub interface: Vec<String>,
    #[serde(deserialize_with = "keyword")]
    pub datapath: Preference,
    pub socket: Option<PathBuf>,
    #[serde(deserialize_with = "name_or_number")]
    pub socket_group: Option<String>,
    #[serde(deserialize_with = "optional_list")]
    pub admin_uids: Option<Vec<Uid>>,
    pub workers: Option<u8>,
    #[serde(deserialize_with = "list")]
    pub versions: Vec<u8>,
    pub max_tunnels: usize,
    pub max_memory_mib: u32,
    #[serde(with = "humantime_serde")]
    pub rekey_interval: Duration,
    #[serde(with = "humantime_serde")]
    pub ephemeral_interval: Duration,
    #[serde(with = "humantime_serde")]
    pub connect_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub idle_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub peer_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub keepalive_interval: Duration,
    #[serde(with = "humantime_serde")]
    pub drain_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub max_key_lifetime: Option<Duration>,
    #[serde(deserialize_with = "keyword")]
    pub congestion: Algorithm,
    pub ecn: bool,
    #[serde(deserialize_with = "scalar_keyword")]
    pub post_quantum: PostQuantum,
    pub resend_after_restart: bool,
    pub one_time_ids: bool,
    pub require_one_time_ids: bool,
    pub pad_packets: bool,
    #[serde(with = "humantime_serde")]
    pub spin: Duration,
    #[serde(deserialize_with = "name_or_number")]
    pub run_as: Option<String>,
    pub metrics: Option<Parsed<Listener<METRICS_PORT>>>,
    #[serde(deserialize_with = "keyword")]
    pub log_format: LogFormat,
    pub name: Option<Parsed<Name>>,
    pub certificate: Option<PathBuf>,
    #[serde(deserialize_with = "list")]
    pub advertise: Vec<Parsed<Advertised>>,
    #[serde(deserialize_with = "list")]
    pub trust: Vec<PathBuf>,
    pub revoked: Option<PathBuf>,
    #[serde(deserialize_with = "list")]
    pub revocations: Vec<PathBuf>,
    pub state: Option<PathBuf>,
    #[serde(deserialize_with = "list")]
    pub directory: Vec<Parsed<HostAddress>>,
    #[serde(deserialize_with = "list")]
    pub roles: Vec<Parsed<Role>>,
    #[serde(with = "humantime_serde")]
    pub register_interval: Duration,
    pub dns: Dns,
    pub xdp: Xdp,
    pub puzzle: Puzzle,
    pub service: BTreeMap<String, Service>,
    pub user: BTreeMap<String, User>,
    pub host: BTreeMap<String, Host>,
    pub forward: BTreeMap<String, Forward>,
    pub socks: BTreeMap<String, Socks>,
}

impl Default for File {
    fn default() -> Self {
        let protocol = minimalt_proto::Config::default();
        Self {
            format: 0,
            key: None,
            listen: None,
            listen_tcp: None,
            tcp_fallback: protocol.tcp_fallback,
            hole_punching: protocol.hole_punching,
            relay: Vec::new(),
            relay_allow: Vec::new(),
            // Below the ports that Linux gives to clients.
            relay_ports: Parsed(Ports(20_000..=29_999)),
            relay_packets_per_second: 50_000,
            access_router: None,
            router: None,
            interface: Vec::new(),
            datapath: Preference::Auto,
            socket: None,
            socket_group: None,
            admin_uids: None,
            workers: None,
            versions: vec![0, 1],
            max_tunnels: protocol.max_tunnels,
            max_memory_mib: (protocol.max_memory >> 20) as u32,
            rekey_interval: protocol.rekey_interval,
            ephemeral_interval: protocol.ephemeral_interval,
            connect_timeout: protocol.connect_timeout,
            idle_timeout: protocol.idle_timeout,
            peer_timeout: protocol.peer_timeout,
            keepalive_interval: protocol.keepalive_interval,
            drain_timeout: Duration::from_secs(10),
            max_key_lifetime: None,
            congestion: protocol.congestion,
            ecn: protocol.ecn,
            post_quantum: protocol.post_quantum,
            resend_after_restart: protocol.resend_after_restart,
            one_time_ids: false,
            require_one_time_ids: false,
            pad_packets: false,
            spin: Duration::from_micros(200),
            run_as: None,
            metrics: None,
            log_format: LogFormat::Text,
            name: None,
            certificate: None,
            advertise: Vec::new(),
            trust: Vec::new(),
            revoked: None,
            revocations: Vec::new(),
            state: None,
            directory: Vec::new(),
            roles: Vec::new(),
            register_interval: minimalt_directory::Settings::default().register_interval,
            dns: Dns::default(),
            xdp: Xdp::default(),
            puzzle: Puzzle::default(),
            service: BTreeMap::new(),
            user: BTreeMap::new(),
            host: BTreeMap::new(),
            forward: BTreeMap::new(),
            socks: BTreeMap::new(),
        }
    }
}

impl File {
    pub fn has_role(&self, role: Role) -> bool {
        self.roles.iter().any(|own| own.0 == role)
    }

    pub fn is_directory(&self) -> bool {
        self.has_role(Role::Directory) || self.has_role(Role::Names)
    }

    /// Leaves the settings of the datapath and the protocol, and nothing that names a file.
    pub fn clear_files(&mut self) {
        let kept = (self.datapath, self.workers);
        self.clear_server_settings();
        (self.datapath, self.workers) = kept;
        (self.trust, self.revoked, self.revocations, self.user, self.host) = Default::default();
    }

    /// Leaves what a client needs, on one UDP socket of its own.
    pub fn clear_server_settings(&mut self) {
        (self.key, self.listen, self.metrics, self.run_as) = (None, None, None, None);
        (self.name, self.certificate, self.admin_uids) = (None, None, None);
        (self.datapath, self.workers, self.dns) = (Preference::Udp, None, Dns::default());
        (self.listen_tcp, self.relay, self.relay_allow) = Default::default();
        (self.access_router, self.router) = (None, None);
        self.advertise.clear();
        self.roles.clear();
        (self.service, self.forward, self.socks) = Default::default();
        self.host.values_mut().for_each(|host| host.warm = false);
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Router {
    pub inside: String,
    pub outside: String,
    pub prefix: String,
    #[serde(deserialize_with = "list")]
    pub allow: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Xdp {
    #[serde(deserialize_with = "keyword")]
    pub mode: Option<AttachMode>,
    #[serde(deserialize_with = "keyword")]
    pub send: Option<SendMode>,
    #[serde(deserialize_with = "scalar_keyword")]
    pub zero_copy: Option<bool>,
    #[serde(deserialize_with = "keyword")]
    pub puzzles: Option<PuzzleSender>,
    #[serde(deserialize_with = "scalar_keyword")]
    pub share: Sharing,
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Dns {
    /// `None` is the system's, and an empty list is none at all.
    #[serde(deserialize_with = "optional_list")]
    pub resolvers: Option<Vec<Parsed<Numeric<DNS_PORT>>>>,
    pub update: Option<DnsUpdate>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DnsUpdate {
    pub server: Parsed<Numeric<DNS_PORT>>,
    pub zone: Parsed<Name>,
    pub key: PathBuf,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Puzzle {
    #[serde(deserialize_with = "keyword")]
    pub mode: PuzzleMode,
    pub bits: u8,
    pub max_bits: u8,
    pub first_packets_per_second: Option<u32>,
}

impl Default for Puzzle {
    fn default() -> Self {
        let max_bits = minimalt_proto::Config::default().max_puzzle_bits;
        Self {
            mode: PuzzleMode::Auto,
            bits: Defence::DEFAULT_BITS,
            max_bits,
            first_packets_per_second: None,
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Service {
    pub to: Option<Parsed<StreamAddress>>,
    #[serde(default, deserialize_with = "list")]
    pub uids: Vec<Uid>,
    #[serde(deserialize_with = "list")]
    pub allow: Vec<String>,
    #[serde(default)]
    pub proxy_protocol: bool,
    #[serde(default, with = "humantime_serde")]
    pub max_delay: Duration,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct User {
    pub key: PathBuf,
    #[serde(deserialize_with = "list")]
    pub uids: Vec<Uid>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Host {
    pub address: Parsed<minimalt_directory::Host>,
    pub user: Option<String>,
    #[serde(default)]
    pub warm: bool,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Forward {
    pub listen: Parsed<StreamAddress>,
    pub host: String,
    /// Never `None`. Services for SOCKS are named by their ports.
    #[serde(deserialize_with = "name_or_number")]
    pub service: Option<String>,
    pub user: Option<String>,
    #[serde(default, with = "humantime_serde")]
    pub max_delay: Duration,
    #[serde(default, with = "humantime_serde")]
    pub idle_timeout: Option<Duration>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Socks {
    pub listen: Parsed<StreamAddress>,
    pub user: Option<String>,
    #[serde(default, with = "humantime_serde")]
    pub max_delay: Duration,
    pub plain_fallback: Option<PathBuf>,
}
