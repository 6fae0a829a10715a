//! One-time addresses, between two sites.

mod errors;
mod observing;
mod operating;
mod surviving;

use crate::support::*;
use minimalt_lab::{Daemon, Datapath, Echo, Sites, Sniffer, wait_for};
use minimalt_proto::wire::token::Token;
use std::collections::HashMap;
use std::net::Ipv6Addr;
use std::os::unix::net::UnixStream;
use std::path::Path;

/// Hosts that all offer `echo`. Each site's first host is on XDP, and the others are on UDP.
struct World {
    hosts: [Vec<Daemon>; 2],
    routers: [Option<Daemon>; 2],
    echo: Echo,
    sites: Sites,
}

fn binary() -> &'static Path {
    BINARY.as_ref()
}

impl World {
    fn start(sites: Sites, has_router: [bool; 2], config: &str) -> Self {
        let echo = Echo::start(sites.lab.path("echo.sock")).unwrap();
        let routers = [0, 1]
            .map(|site| has_router[site].then(|| sites.start_router(binary(), site).unwrap()));
        let hosts = [0, 1].map(|site| {
            let start = |index| {
                let datapath = if index == 0 { Datapath::Xdp } else { Datapath::Udp };
                let config = format!("{}{config}\n{}", datapath.config(), echo.config());
                sites.start_host(binary(), (site, index), routers[site].as_ref(), &config).unwrap()
            };
            (0..sites.sites[site].hosts.len()).map(start).collect()
        });
        Self { hosts, routers, echo, sites }
    }

    /// Both sites have a router.
    fn hidden(hosts: usize) -> Self {
        Self::start(Sites::new(hosts, 1).unwrap(), [true; 2], "")
    }

    fn router(&self, site: usize) -> &Daemon {
        self.routers[site].as_ref().unwrap()
    }

    fn routed(&self, site: usize, counter: &str) -> u64 {
        self.router(site).count(&format!("router/counters/{counter}"))
    }

    /// On the first site's outside link.
    fn sniff(&self) -> Sniffer {
        Sniffer::start(&self.sites.core, "site1").unwrap()
    }
}

/// A connection to `echo` whose tunnel is past its set-up.
fn open(client: &Daemon, server: &Daemon) -> UnixStream {
    let mut stream = client.api(format!("CONNECT {} echo\n", server.address())).unwrap();
    expect_ok(&mut stream);
    (0..2).for_each(|_| check_still_echoes(&stream));
    stream
}

const UDP: u8 = 17;
const ICMP: u8 = 58;

fn carries(frame: &[u8], protocol: u8) -> bool {
    frame.len() >= 70 && frame[12..14] == [0x86, 0xdd] && frame[20] == protocol
}

fn address_at(frame: &[u8], offset: usize) -> Ipv6Addr {
    <[u8; 16]>::try_from(&frame[offset..offset + 16]).unwrap().into()
}

/// The source, and the destination.
fn addresses(frame: &[u8]) -> [Ipv6Addr; 2] {
    [22, 38].map(|offset| address_at(frame, offset))
}

fn has_token(frame: &[u8]) -> bool {
    carries(frame, UDP) && Token::of(&frame[62..]).is_some()
}

/// In no header, nor in one that an error quotes.
#[track_caller]
fn check_no_own_address(frames: &[Vec<u8>], sites: &[u16]) {
    for frame in frames.iter().filter(|frame| carries(frame, UDP) || carries(frame, ICMP)) {
        let is_error = frame[20] == ICMP && frame[54] < 128;
        let quoted = if is_error { &[70, 86][..] } else { &[] };
        for address in [22, 38].iter().chain(quoted).map(|offset| address_at(frame, *offset)) {
            let is_own =
                sites.iter().any(|site| address.segments()[..4] == [0xfd00 + site, 0, 0, 0]);
            assert!(!is_own, "{address} is on the outside link: {frame:02x?}");
        }
    }
}

/// Of the packets under tokens, and the addresses in the sites' prefixes. Returns how many those are.
#[track_caller]
fn check_no_repeat(frames: &[Vec<u8>]) -> usize {
    let mut seen = HashMap::new();
    for frame in frames.iter().filter(|frame| has_token(frame)) {
        let is_hidden = |it: &Ipv6Addr| matches!(it.segments(), [0x2001, 0xdb8, 1 | 2, ..]);
        for address in addresses(frame).into_iter().filter(is_hidden) {
            if let Some(earlier) = seen.insert(address, frame) {
                panic!("{address} is in both of\n{earlier:02x?}\n{frame:02x?}");
            }
        }
    }
    seen.len()
}
