use crate::commands::{self, GatewayOptions, Offer, Proxy};
use crate::{standalone, stress};
use anyhow::{Result, anyhow};
use clap::{Args, Parser, Subcommand};
use minimalt_api::{ApiCommand, PuzzleMode, parse_prefix};
use minimalt_client::{Client, Dial, MAX_DELAY};
use minimalt_daemon::config::Listener;
use minimalt_daemon::config::StreamAddress;
use minimalt_proto::Identity;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;
use tokio::task::LocalSet;

/// MinimaLT: encrypted connections with data in the first packet.
#[derive(Parser)]
#[command(name = "minimalt", version)]
pub struct Cli {
    /// The daemon's API socket
    #[arg(long, global = true, env = "MINIMALT_SOCKET", value_name = "PATH")]
    socket: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Args)]
struct Destination {
    /// An alias, a certified name, or KEY@ADDRESS:PORT
    host: String,
    service: String,
    #[command(flatten)]
    calling: Calling,
    #[command(flatten)]
    own: OwnKey,
}

#[derive(Args)]
struct OwnKey {
    /// Call as the user whose secret key is in FILE, with no daemon
    #[arg(long, value_name = "FILE", conflicts_with = "user")]
    key: Option<PathBuf>,
}

impl OwnKey {
    fn apply(&self, calling: Calling) -> Calling {
        let user = self.key.as_ref().map(|_| standalone::KEY_USER.into());
        Calling { user: user.or(calling.user), ..calling }
    }
}

#[derive(Args)]
struct Calling {
    /// Call as this user, whose key the daemon holds
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    #[command(flatten)]
    delay: Delay,
}

impl Calling {
    fn dial(self, host: String, service: String) -> Dial {
        Dial { user: self.user, max_delay: self.delay.max_delay, ..Dial::new(host, service) }
    }
}

#[derive(Args)]
struct Delay {
    /// Let small messages wait this long, such as 5ms, to share a packet
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = max_delay)]
    max_delay: Duration,
}

fn max_delay(text: &str) -> Result<Duration> {
    let delay = humantime::parse_duration(text)?;
    anyhow::ensure!(delay <= MAX_DELAY, "it can be at most {MAX_DELAY:?}");
    Ok(delay)
}

/// For the commands whose callers choose the destination.
#[derive(Args)]
struct Proxying {
    #[command(flatten)]
    calling: Calling,
    /// Send destinations that have no record as unencrypted TCP. FILE remembers the names seen with
    /// a record, which never fall back
    #[arg(long, value_name = "FILE")]
    plain_fallback: Option<PathBuf>,
}

impl Proxying {
    fn start(self, client: Client) -> Result<Proxy> {
        let template = self.calling.dial(String::new(), String::new());
        Proxy::new(client, template, self.plain_fallback)
    }
}

impl From<Destination> for Dial {
    fn from(to: Destination) -> Self {
        to.own.apply(to.calling).dial(to.host, to.service)
    }
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Admin(crate::admin::Command),
    /// Run the daemon in the foreground
    Daemon {
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// Replace the daemon that owns the API socket, keeping every connection; with none, just start
        #[arg(long)]
        take_over: bool,
    },
    /// Flood a copy of the daemon, in namespaces of its own, while honest clients call it
    Stress(stress::Options),
    /// Be the copy of the daemon for the `stress` that starts this
    #[command(name = stress::COPY_COMMAND, hide = true)]
    StressCopy { parent: i32 },
    /// Attach the gate for the daemon that starts this
    #[command(name = minimalt_xdp::HELPER_COMMAND, hide = true)]
    Helper { interfaces: Vec<String> },
    #[command(flatten)]
    Client(ClientCommand),
}

#[derive(Subcommand)]
enum ClientCommand {
    /// Join standard input and output to a service
    Connect(Destination),
    /// Offer a service for as long as this runs
    Serve {
        service: String,
        /// tcp:ADDRESS:PORT, udp:ADDRESS:PORT or unix:PATH
        #[arg(long, value_name = "TARGET")]
        to: StreamAddress,
        /// A public key, file:PATH, any-key or anyone; may be repeated
        #[arg(long, value_name = "WHO", required = true, value_delimiter = ',')]
        allow: Vec<String>,
        /// Serve with no daemon, as the host whose secret key is in FILE, which is made if it is missing
        #[arg(long, value_name = "FILE")]
        key: Option<PathBuf>,
        /// With --key, the UDP address to listen on [default: :7400]
        #[arg(long, value_name = "ADDRESS:PORT", requires = "key", value_parser = listen_address)]
        listen: Option<SocketAddr>,
        #[command(flatten)]
        delay: Delay,
    },
    /// Forward a local listener to a service
    Forward {
        /// tcp:ADDRESS:PORT, udp:ADDRESS:PORT or unix:PATH
        listen: StreamAddress,
        #[command(flatten)]
        to: Destination,
        /// With udp:, end a source's connection after this much silence [default: 1m]
        #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
        idle_timeout: Option<Duration>,
    },
    /// Run a SOCKS5 proxy: the name asked for is the host, and the port is the service
    Socks {
        /// tcp:ADDRESS:PORT or unix:PATH
        listen: StreamAddress,
        #[command(flatten)]
        proxying: Proxying,
        #[command(flatten)]
        own: OwnKey,
    },
    /// Carry TCP connections that nftables redirects here, or deliver those of another gateway
    Gateway {
        #[command(flatten)]
        options: GatewayOptions,
        #[command(flatten)]
        proxying: Proxying,
    },
    /// Show the datapath, tunnels and gate counters
    Status {
        #[arg(long)]
        json: bool,
        /// Show it again every second
        #[arg(long)]
        watch: bool,
    },
    /// List the live connections: service, user, peer, path, age and bytes
    Connections {
        #[arg(long)]
        json: bool,
    },
    /// Measure the round trip to a host
    Ping {
        host: String,
        #[arg(long, short, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
        count: u32,
    },
    /// Show a host's verified record
    Lookup { host: String },
    /// Apply the configuration file again, all or nothing
    Reload {
        /// If the daemon's binary has been replaced, start this one in the background to take it over
        #[arg(long)]
        take_over: bool,
        /// With --take-over, the daemon's configuration
        #[arg(long, value_name = "FILE", requires = "take_over")]
        config: Option<PathBuf>,
    },
    /// Rekey every tunnel now
    Rekey,
    /// Choose when the gate demands puzzles
    Puzzle {
        #[arg(value_parser = PuzzleMode::WORDS, ignore_case = true)]
        mode: String,
        /// The least difficulty; each bit doubles a client's work
        #[arg(long, value_name = "N")]
        bits: Option<u8>,
    },
    /// Drop all packets to our port from an address or prefix
    Block {
        cidr: String,
        /// Lift the block after this long, such as 10m
        #[arg(long = "for", value_name = "TIME", value_parser = humantime::parse_duration)]
        duration: Option<Duration>,
    },
    /// Lift a block
    Unblock { cidr: String },
}

impl Cli {
    pub fn run(self) -> Result<()> {
        match &self.command {
            Command::Helper { interfaces } => return minimalt_daemon::run_helper(interfaces),
            // It can change its namespaces only while it has one thread.
            Command::Stress(options) => return stress::run(options),
            _ => {}
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let result = runtime.block_on(LocalSet::new().run_until(async {
            match self.command {
                Command::Admin(command) => command.run(self.socket).await,
                Command::Daemon { config, take_over } => {
                    minimalt_daemon::run(config, self.socket, take_over).await
                }
                Command::Client(command) => command.start(self.socket).await,
                Command::StressCopy { parent } => stress::run_copy(parent).await,
                Command::Helper { .. } | Command::Stress(_) => Ok(()),
            }
        }));
        // A read of standard input or a DNS lookup cannot be cancelled, and must not hold up the exit.
        runtime.shutdown_background();
        minimalt_daemon::logging::flush();
        result
    }
}

impl ClientCommand {
    /// Finds the daemon, or starts one of its own.
    async fn start(self, socket: Option<PathBuf>) -> Result<()> {
        let (is_named, client) =
            (socket.is_some(), socket.map_or_else(Client::from_environment, Client::new));
        let key = match &self {
            Self::Serve { key: Some(key), listen, .. } => {
                let (key, listen) = (key.clone(), *listen);
                let serve = async |client, identity, address| {
                    self.run(client, Some((identity, address))).await
                };
                return standalone::serve(&key, listen, serve).await;
            }
            Self::Serve { .. } if !is_named && standalone::is_absent(&client) => {
                let served = self.run(client, None).await;
                return served.map_err(|error| {
                    anyhow!("{error:#}; or add --key FILE, to serve with no daemon")
                });
            }
            Self::Connect(to) | Self::Forward { to, .. } => to.own.key.clone(),
            Self::Socks { own, .. } => own.key.clone(),
            Self::Ping { .. } | Self::Lookup { .. } => None,
            _ => return self.run(client, None).await,
        };
        if key.is_some() || (!is_named && standalone::is_absent(&client)) {
            return standalone::call(key.as_deref(), async |client| self.run(client, None).await)
                .await;
        }
        self.run(client, None).await
    }

    /// `host` is this process's own identity and address, if it serves with no daemon.
    async fn run(self, client: Client, host: Option<(Identity, SocketAddr)>) -> Result<()> {
        let silently = async |command| Ok(client.command(&command).await.map(drop)?);
        match self {
            Self::Connect(to) => commands::connect(&client, &to.into()).await,
            Self::Serve { service, to, allow, delay: Delay { max_delay }, .. } => {
                let datagrams = matches!(to, StreamAddress::Udp(_));
                commands::serve(&client, Offer { service, allow, max_delay, datagrams }, to, host)
                    .await
            }
            Self::Forward { listen, to, idle_timeout } => {
                commands::forward(client, &listen, to.into(), idle_timeout).await
            }
            Self::Socks { listen, proxying, own } => {
                let proxying = Proxying { calling: own.apply(proxying.calling), ..proxying };
                commands::socks(proxying.start(client)?, &listen).await
            }
            Self::Gateway { options, proxying } => {
                commands::gateway(proxying.start(client)?, options).await
            }
            Self::Status { json, watch } => commands::status(&client, json, watch).await,
            Self::Ping { host, count } => commands::ping(&client, &host, count).await,
            Self::Lookup { host } => commands::lookup(&client, &host).await,
            Self::Connections { json } => commands::connections(&client, json).await,
            Self::Reload { take_over: true, config } => commands::upgrade(&client, config).await,
            Self::Reload { .. } => commands::reload(&client).await,
            Self::Rekey => commands::rekey(&client).await,
            Self::Puzzle { mode, bits } => {
                silently(ApiCommand::Puzzle { mode: mode.parse()?, bits }).await
            }
            Self::Block { cidr, duration } => {
                silently(ApiCommand::Block { network: parse_prefix(&cidr)?, duration }).await
            }
            Self::Unblock { cidr } => {
                silently(ApiCommand::Unblock { network: parse_prefix(&cidr)? }).await
            }
        }
    }
}

fn listen_address(text: &str) -> Result<std::net::SocketAddr, String> {
    let Listener(place) = text.parse::<Listener>()?;
    place.resolve_one_blocking().map_err(|error| format!("cannot resolve {place}: {error}"))
}
