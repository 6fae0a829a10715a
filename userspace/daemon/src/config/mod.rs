//! The configuration, checked, with its files read.

mod access;
mod address;
pub mod file;
mod forms;
mod lists;
mod naming;
mod policy;
mod proxies;
mod relay;
mod router;
mod transport;

pub use access::{Allow, Warning, key_file, public_key};
pub use address::StreamAddress;
pub use forms::{Listener, Uid, locate};
pub use naming::{read_pem, read_revocations};
pub use policy::{CONFIGURED_UID, Policy, Service};
pub use proxies::{DEFAULT_IDLE_TIMEOUT, ProxyKind, ProxyTable};
pub use router::RouterSettings;

use crate::logging::LogFormat;
use anyhow::{Context, Result, anyhow, bail, ensure};
use file::File;
use minimalt_api::path_from_env;
use minimalt_directory::{DEFAULT_PORT, HostAddress, Place};
use minimalt_io::{MAX_WORKERS, Options};
use minimalt_proto::Identity;
use minimalt_proto::wire::boxing::Version;
use minimalt_proto::wire::puzzle::MAX_BITS;
use minimalt_runtime::engine::ranges::{DAY, SECOND, check_number, check_time};
use minimalt_runtime::engine::wildcard;
use minimalt_runtime::{keyfile, text};
use minimalt_sodium::SigningKey;
use minimalt_xdp::Preference;
use std::path::{Path, PathBuf};
use std::time::Duration;

const SYSTEM_CONFIG: &str = "/etc/minimalt/minimalt.toml";
const SYSTEM_STATE: &str = "/var/lib/minimalt";
const MAX_FILE: u64 = 4 << 20;

const RELOADABLE: &[&str] = &[
    "admin_uids",
    "advertise",
    "certificate",
    "directory",
    "dns",
    "drain_timeout",
    "format",
    "forward",
    "host",
    "name",
    "register_interval",
    "relay",
    "relay_allow",
    "relay_packets_per_second",
    "relay_ports",
    "revocations",
    "revoked",
    "roles",
    "service",
    "socks",
    "trust",
    "user",
];

pub struct Config {
    pub host_key: Option<SigningKey>,
    pub versions: Vec<Version>,
    pub listen: Place,
    pub listen_tcp: Option<Place>,
    pub access_router: Option<HostAddress>,
    /// Set on an access router.
    pub router: Option<RouterSettings>,
    /// If `listen` is a name, its address is still to be set here.
    pub datapath: Options,
    pub xdp: minimalt_xdp::Options,
    /// Nobody expects this daemon at its port, so it may take another when it moves.
    pub port_is_random: bool,
    /// With the limits of the whole daemon, not yet shared among workers.
    pub protocol: minimalt_proto::Config,
    pub puzzle: file::Puzzle,
    pub socket: PathBuf,
    pub socket_group: Option<String>,
    /// The folder for what must outlive a restart. It need not exist.
    pub state: Option<PathBuf>,
    pub drain_timeout: Duration,
    pub spin: Duration,
    pub run_as: Option<nix::unistd::User>,
    pub metrics: Option<Place>,
    pub log_format: LogFormat,
    pub policy: Policy,
    /// The file that was read, if any.
    pub path: Option<PathBuf>,
    /// Its keys that only a restart applies, as written.
    pub fixed: toml::Table,
}

fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

fn account(name: &str) -> Result<nix::unistd::User> {
    use nix::unistd::User;
    let found =
        name.parse().map_or_else(|_| User::from_name(name), |uid: u32| User::from_uid(uid.into()));
    found?.with_context(|| format!("run_as: there is no account {name:?}"))
}

/// Tables are flattened, so that each key can be named.
fn fixed_keys(contents: &str) -> toml::Table {
    let mut table: toml::Table = contents.parse().unwrap_or_default();
    for name in ["puzzle", "router", "xdp"] {
        if let Some(toml::Value::Table(inner)) = table.remove(name) {
            table.extend(inner.into_iter().map(|(key, value)| (format!("{name}.{key}"), value)));
        }
    }
    table.retain(|key, _| {
        !RELOADABLE.contains(&key) && !["puzzle.mode", "puzzle.bits", "router.allow"].contains(&key)
    });
    table
}

fn default_path() -> Option<PathBuf> {
    if is_root() {
        return Some(SYSTEM_CONFIG.into());
    }
    let base = path_from_env("XDG_CONFIG_HOME")
        .or_else(|| Some(path_from_env("HOME")?.join(".config")))?;
    Some(base.join("minimalt/minimalt.toml"))
}

/// systemd sets the variable.
fn default_state() -> Option<PathBuf> {
    let own = || {
        let base = path_from_env("XDG_STATE_HOME");
        Some(base.or_else(|| Some(path_from_env("HOME")?.join(".local/state")))?.join("minimalt"))
    };
    path_from_env("STATE_DIRECTORY")
        .or_else(|| if is_root() { Some(SYSTEM_STATE.into()) } else { own() })
}

/// The error names the line without quoting it, since it may be a secret key pasted by mistake.
pub fn parse(contents: &str) -> Result<File> {
    ensure!(!keyfile::looks_secret(contents), "this is a secret key, not a configuration");
    toml::from_str(contents).map_err(|error| {
        let before = error.span().and_then(|span| contents.get(..span.start)).unwrap_or_default();
        let index = before.matches('\n').count();
        let line = contents.lines().nth(index).unwrap_or_default();
        let is_misplaced = error.message().starts_with("unknown field")
            && line.contains('=')
            && toml::from_str::<File>(line).is_ok();
        let fix = is_misplaced
            .then(|| "move it above the first [table]".into())
            .or_else(|| forms::hint(line));
        let fix = fix.map(|fix| format!("\n  fix: {fix}")).unwrap_or_default();
        anyhow!("line {}: {}{fix}", 1 + index, error.message().trim_end())
    })
}

fn read_key(path: &Path) -> Result<SigningKey> {
    let text = path.to_string_lossy();
    let inline = |name: &str| keyfile::looks_secret(name) || name.parse::<Identity>().is_ok();
    ensure!(
        path.exists() || !text.rsplit('/').next().is_some_and(inline),
        "`key` takes the name of a key file, not a key"
    );
    keyfile::read_private(path)
}

impl Config {
    /// `socket` is from the command line or the environment, and counts if the file names none.
    pub fn load(path: Option<PathBuf>, socket: Option<PathBuf>) -> Result<Self> {
        Self::load_edited(path, socket, |_| {})
    }

    /// As [`Self::load`], with changes to what the file says.
    pub fn load_edited(
        path: Option<PathBuf>,
        socket: Option<PathBuf>,
        edit: impl FnOnce(&mut File),
    ) -> Result<Self> {
        let build = |mut file, folder: &Path| {
            edit(&mut file);
            Self::from_file(file, folder, socket)
        };
        let Some(path) = path.or_else(|| default_path().filter(|path| path.exists())) else {
            return build(File::default(), Path::new("."));
        };
        let contents = text::read(&path, MAX_FILE)?;
        let absolute = std::path::absolute(&path)?;
        let folder = absolute.parent().map(Path::to_owned).unwrap_or_default();
        let config = parse(&contents).and_then(|file| build(file, &folder));
        let config = config.with_context(|| path.display().to_string())?;
        Ok(Self { path: Some(absolute), fixed: fixed_keys(&contents), ..config })
    }

    fn from_file(file: File, folder: &Path, socket: Option<PathBuf>) -> Result<Self> {
        check_ranges(&file)?;
        let host_key = file.key.as_ref().map(|path| read_key(&locate(folder, path))).transpose()?;
        ensure!(
            host_key.is_some() || (file.service.is_empty() && file.roles.is_empty()),
            "a daemon needs a key to serve\n  fix: run `minimalt keygen host.key`, and set key = \"host.key\""
        );
        ensure!(
            !file.interface.is_empty() || file.datapath != Preference::Xdp,
            "datapath = \"xdp\" needs an interface\n  fix: set `interface`, such as \"eth0\""
        );
        let repeated = (1..file.interface.len())
            .find(|at| file.interface[..*at].contains(&file.interface[*at]));
        if let Some(at) = repeated {
            bail!("`interface` lists {:?} twice", file.interface[at]);
        }
        let versions: Option<Vec<_>> =
            file.versions.iter().map(|v| Version::from_wire(*v)).collect();
        let versions =
            versions.filter(|known| !known.is_empty()).context("`versions` lists 0, 1 or both")?;
        let listen = match &file.listen {
            Some(listen) => listen.0.0.clone(),
            None => Place::Address(wildcard(if host_key.is_some() { DEFAULT_PORT } else { 0 })),
        };
        let address =
            if let Place::Address(address) = listen { address } else { wildcard(listen.port()) };
        ensure!(
            host_key.is_some() || file.listen_tcp.is_none(),
            "`listen_tcp` needs `key`\n  fix: remove it; a caller falls back to TCP by itself"
        );
        let (protocol, datapath, xdp) =
            transport::settings(&file, &versions, address, host_key.as_ref())?;
        let default_socket = || minimalt_api::user_socket().filter(|_| !is_root());
        Ok(Self {
            datapath,
            xdp,
            port_is_random: listen.port() == 0 && host_key.is_none(),
            listen,
            listen_tcp: file.listen_tcp.as_ref().map(|place| place.0.0.clone()),
            access_router: file.access_router.as_ref().map(|router| router.0.clone()),
            router: router::settings(&file)?,
            versions,
            protocol,
            puzzle: file.puzzle,
            socket: (file
                .socket
                .as_ref()
                .map(|path| locate(folder, path))
                .or(socket)
                .or_else(default_socket))
            .unwrap_or_else(|| minimalt_api::SYSTEM_SOCKET.into()),
            socket_group: file.socket_group.clone(),
            state: file.state.as_ref().map(|path| locate(folder, path)).or_else(default_state),
            drain_timeout: file.drain_timeout,
            spin: file.spin,
            run_as: file.run_as.as_deref().map(account).transpose()?,
            metrics: file.metrics.as_ref().map(|place| place.0.0.clone()),
            log_format: file.log_format,
            policy: Policy::new(file, folder, host_key.as_ref().map(Identity::of))?,
            host_key,
            path: None,
            fixed: toml::Table::new(),
        })
    }
}

fn check_ranges(file: &File) -> Result<()> {
    ensure!(file.format == 0, "this minimalt reads format 0, not {}\n  fix: upgrade", file.format);
    let first_packets = file.puzzle.first_packets_per_second.unwrap_or(1);
    check_time("register_interval", file.register_interval, SECOND, 60 * SECOND)?;
    check_time("spin", file.spin, Duration::ZERO, minimalt_runtime::engine::MAX_SPIN)?;
    check_time("drain_timeout", file.drain_timeout, Duration::ZERO, DAY)?;
    check_number("workers", file.workers.unwrap_or(1), 1, MAX_WORKERS)?;
    check_number("puzzle.bits", file.puzzle.bits, 0, MAX_BITS)?;
    check_number("puzzle.first_packets_per_second", first_packets, 1, 10_000_000)
}
