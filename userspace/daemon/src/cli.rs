use crate::address::StreamAddress;
use crate::commands::{self, GatewayOptions, Offer, Proxy};
use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use futures_util::FutureExt;
use minimalt_client::{Client, Dial, MAX_DELAY};
use std::path::PathBuf;
use std::time::Duration;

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
        to.calling.dial(to.host, to.service)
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
    },
    /// Attach the gate for the daemon that starts this
    #[command(name = minimalt_xdp::HELPER_COMMAND, hide = true)]
    Helper { interfaces: Vec<String> },
    #[command(flatten)]
    Api(ApiCommand),
}

#[derive(Subcommand)]
enum ApiCommand {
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
    /// Measure the round trip to a host
    Ping {
        host: String,
        #[arg(long, short, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
        count: u32,
    },
    /// Show a host's verified record
    Lookup { host: String },
    /// Apply the configuration file again, all or nothing
    Reload,
    /// Rekey every tunnel now
    Rekey,
    /// Choose when the gate demands puzzles
    Puzzle {
        #[arg(value_parser = ["auto", "always", "never"], ignore_case = true)]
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
        let command = match self.command {
            Command::Admin(command) => return command.run(self.socket),
            Command::Helper { interfaces } => return crate::control::run_helper(&interfaces),
            Command::Daemon { config } => crate::control::run(config, self.socket).left_future(),
            Command::Api(command) => command
                .run(self.socket.map_or_else(Client::from_environment, Client::new))
                .right_future(),
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let result = runtime.block_on(command);
        // A read of standard input or a DNS lookup cannot be cancelled, and must not hold up the exit.
        runtime.shutdown_background();
        crate::logging::flush();
        result
    }
}

impl ApiCommand {
    async fn run(self, client: Client) -> Result<()> {
        match self {
            Self::Connect(to) => commands::connect(&client, &to.into()).await,
            Self::Serve { service, to, allow, delay: Delay { max_delay } } => {
                let datagrams = matches!(to, StreamAddress::Udp(_));
                commands::serve(&client, Offer { service, allow, max_delay, datagrams }, to).await
            }
            Self::Forward { listen, to, idle_timeout } => {
                commands::forward(client, &listen, to.into(), idle_timeout).await
            }
            Self::Socks { listen, proxying } => {
                commands::socks(proxying.start(client)?, &listen).await
            }
            Self::Gateway { options, proxying } => {
                commands::gateway(proxying.start(client)?, options).await
            }
            Self::Status { json, watch } => commands::status(&client, json, watch).await,
            Self::Ping { host, count } => commands::ping(&client, &host, count).await,
            Self::Lookup { host } => commands::lookup(&client, &host).await,
            Self::Reload => commands::reload(&client).await,
            Self::Rekey => commands::rekey(&client).await,
            Self::Puzzle { mode, bits } => {
                commands::order(&client, ["PUZZLE", &mode], bits.map(|bits| format!("bits={bits}")))
                    .await
            }
            Self::Block { cidr, duration } => {
                let option = duration.map(|duration| format!("for={}ms", duration.as_millis()));
                commands::order(&client, ["BLOCK", &cidr], option).await
            }
            Self::Unblock { cidr } => commands::order(&client, ["UNBLOCK", &cidr], None).await,
        }
    }
}
