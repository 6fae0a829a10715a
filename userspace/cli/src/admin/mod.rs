//! The operator's commands: keys, certificates, checks and captures.

mod capture;
mod certificates;
mod check;
mod finding;
mod firewall;
mod interface;

use crate::commands::print;
use anyhow::Result;
use minimalt_client::Client;
use minimalt_directory::Name;
use minimalt_proto::Identity;
use minimalt_runtime::keyfile;
use std::path::{Path, PathBuf};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a new secret key, and print its public key
    Keygen { file: PathBuf },
    /// Print the public key of a secret key
    Pubkey { file: PathBuf },
    /// Check the configuration, and whether this host can run XDP
    Check {
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
    },
    /// Run a private certificate authority
    #[command(subcommand)]
    Ca(certificates::Ca),
    /// Print a certificate file made from an ordinary PEM chain and key
    Cert {
        /// The host's public key
        #[arg(value_name = "PUBKEY")]
        key: String,
        /// The leaf first, then any intermediates
        #[arg(long, value_name = "FILE")]
        chain: PathBuf,
        #[arg(long, value_name = "FILE")]
        leaf_key: PathBuf,
        /// The name to certify, if not the leaf's first
        #[arg(long)]
        name: Option<Name>,
    },
    /// Write the daemon's packets, still encrypted, as a pcap file until interrupted
    Capture {
        /// A new file, or - for standard output
        file: PathBuf,
        /// Stop after this many packets
        #[arg(long, short)]
        count: Option<u64>,
    },
}

impl Command {
    pub async fn run(self, socket: Option<PathBuf>) -> Result<()> {
        match self {
            Self::Keygen { file } => keygen(&file),
            Self::Pubkey { file } => pubkey(&file),
            Self::Check { config } => check::run(config, socket).await,
            Self::Ca(command) => command.run(),
            Self::Cert { key, chain, leaf_key, name } => {
                certificates::cert(&key, name, &chain, &leaf_key)
            }
            Self::Capture { file, count } => {
                capture::run(
                    &socket.map_or_else(Client::from_environment, Client::new),
                    &file,
                    count,
                )
                .await
            }
        }
    }
}

fn keygen(file: &Path) -> Result<()> {
    print(Identity::of(&keyfile::create(file)?))
}

fn pubkey(file: &Path) -> Result<()> {
    let key = keyfile::read(file)?;
    if let Err(exposed) = keyfile::check_private(file) {
        eprintln!("warning: {exposed}");
    }
    print(Identity::of(&key))
}
