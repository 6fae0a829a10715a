//! What the command line says of one end.

use anyhow::{Result, bail};
use std::net::SocketAddr;
use std::path::PathBuf;

/// An IPv4 and a UDP header.
const HEADERS: u16 = 28;

#[derive(Clone)]
pub struct Setup {
    /// The server's.
    pub address: SocketAddr,
    pub folder: PathBuf,
    pub resumes: bool,
    pub polls: bool,
    /// Where our library attaches its gate.
    pub xdp: Option<String>,
    pub udp_payload: u16,
}

impl Setup {
    /// `options` is a list such as `full,polling,xdp=lab0,mtu=9000`.
    pub fn new(options: &str, address: SocketAddr, folder: PathBuf) -> Result<Self> {
        let udp_payload = 1500 - HEADERS;
        let mut setup =
            Self { address, folder, resumes: false, polls: false, xdp: None, udp_payload };
        for option in options.split(',') {
            match option.split_once('=').unwrap_or((option, "")) {
                ("full", _) => setup.resumes = false,
                ("resumed", _) => setup.resumes = true,
                ("polling", _) => setup.polls = true,
                ("xdp", interface) => setup.xdp = Some(interface.into()),
                ("mtu", mtu) => setup.udp_payload = mtu.parse::<u16>()? - HEADERS,
                _ => bail!("no such option: {option}"),
            }
        }
        Ok(setup)
    }
}
