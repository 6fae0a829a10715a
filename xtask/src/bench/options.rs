//! What to measure, and for how long.

use super::link::Link;
use super::transports::TRANSPORTS;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use minimalt_workload::Workload;
use std::path::PathBuf;
use std::time::Duration;

#[derive(clap::Args)]
pub struct Options {
    /// Fewer and shorter rounds, the wire link only, and 100,000 idle tunnels at most
    #[arg(long)]
    pub quick: bool,
    /// Only what these targets need
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u8).range(1..=14))]
    pub item: Vec<u8>,
    /// Only these rows of the side-by-side table
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(TRANSPORTS.iter().map(|t| t.name)))]
    pub transport: Vec<String>,
    /// Only these columns of it
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(Workload::ALL.map(Workload::name))
        .map(|name| Workload::named(&name).expect("it is one of the names")))]
    pub workload: Vec<Workload>,
    /// By default all in a full run, else the wire link
    #[arg(long, value_delimiter = ',')]
    link: Vec<Link>,
    /// The length of each measurement
    #[arg(long, value_parser = |text: &str| anyhow::Ok(Duration::try_from_secs_f64(text.parse()?)?))]
    seconds: Option<Duration>,
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// Round trips for target 1 and Figure 6, in milliseconds
    #[arg(long, value_delimiter = ',', value_name = "MS")]
    rtt: Vec<f64>,
    /// Numbers of idle tunnels for target 7
    #[arg(long, value_delimiter = ',', value_name = "N")]
    idle: Vec<usize>,
    /// A line of configuration for both daemons; may be repeated
    #[arg(long, value_name = "LINE")]
    pub config: Vec<String>,
    #[arg(long, value_name = "LINE")]
    pub client_config: Vec<String>,
    #[arg(long, value_name = "LINE")]
    pub server_config: Vec<String>,
    /// Another build of the daemon, to take turns with this one in the side-by-side table; may be repeated
    #[arg(long, value_name = "PATH")]
    pub compare: Vec<PathBuf>,
    /// A newer wireguard-go, to run beside the installed one
    #[arg(long, value_name = "PATH")]
    pub wireguard_go: Option<PathBuf>,
    /// Where to write every sample [default: target/bench.json]
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Where to draw the paper's Figure 6 [default: target/figure6.svg]
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,
}

impl Options {
    pub fn names_cells(&self) -> bool {
        !self.transport.is_empty() || !self.workload.is_empty()
    }

    pub fn wants_item(&self, item: u8) -> bool {
        let everything = self.item.is_empty() && !self.names_cells();
        self.item.contains(&item) || (everything && self.links().contains(&Link::Wire))
    }

    pub fn links(&self) -> &[Link] {
        match &self.link[..] {
            [] if self.quick || self.names_cells() => &[Link::Wire],
            [] => &[Link::Wire, Link::Jumbo, Link::Queues, Link::Veth],
            chosen => chosen,
        }
    }

    pub fn span(&self) -> Duration {
        self.seconds.unwrap_or(Duration::from_millis(if self.quick { 150 } else { 200 }))
    }

    pub fn rounds(&self) -> u32 {
        self.rounds.unwrap_or(if self.quick { 3 } else { 11 })
    }

    pub fn round_trips_ms(&self) -> &[f64] {
        match &self.rtt[..] {
            [] if self.quick => &[10.0, 50.0, 200.0],
            [] => &[0.125, 0.5, 2.0, 10.0, 50.0, 200.0],
            chosen => chosen,
        }
    }

    pub fn idle_tunnels(&self) -> &[usize] {
        match &self.idle[..] {
            [] if self.quick => &[100_000],
            [] => &[100_000, 1_000_000],
            chosen => chosen,
        }
    }
}
