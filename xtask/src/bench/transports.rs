//! Everything that carries the workloads.

use self::Start::*;
use super::driver::{Driver, Sockets};
use super::{Bench, Tunnelled, forwarders, libraries, ours, plain_tcp};
use anyhow::Result;
use minimalt_lab::Datapath::{self, Udp, Xdp, XdpBothWays};
use minimalt_lab::{INTERFACE, Lab};
use minimalt_workload::Workload::{self, Bulk, Connections, Exchanges, Parallel, Peers, Tunnels};

pub(super) const SLEEPING: &str = "spin = '0s'";
/// It runs only when the command line names the program.
pub(super) const NEWER_WIREGUARD: &str = "wireguard-go-new";

#[derive(Clone, Copy)]
enum Start {
    Tcp,
    /// A protocol and options of `xtask/peers`.
    Linked(&'static str, &'static str),
    /// Our library behind the gate, with these options too.
    LinkedOnXdp(&'static str),
    /// Our daemons, with these lines of configuration.
    Api(Datapath, &'static [&'static str]),
    Forward(Datapath, &'static [&'static str]),
    Stunnel,
    Spiped(&'static str),
    Wireguard,
    NewerWireguard,
}

pub(super) struct Transport {
    pub name: &'static str,
    pub about: &'static str,
    pub workloads: &'static [Workload],
    start: Start,
}

pub(super) fn tcp(lab: &Lab) -> Result<Box<dyn Driver>> {
    let (service, way) = plain_tcp(lab)?;
    Ok(Box::new(Sockets::new(lab, way, service)?))
}

impl Transport {
    pub fn runs_daemon(&self) -> bool {
        matches!(self.start, Api(..) | Forward(..))
    }

    pub fn start(&self, bench: &Bench, lab: &Lab) -> Result<Box<dyn Driver>> {
        match self.start {
            Tcp => tcp(lab),
            Linked(protocol, options) => libraries::start(bench, lab, protocol, options),
            LinkedOnXdp(options) => {
                libraries::start(bench, lab, "minimalt", &format!("{options},xdp={INTERFACE}"))
            }
            Api(datapath, lines) => {
                Tunnelled::for_bench(bench, lab, datapath, &lines.join("\n"), "")?.into_driver(lab)
            }
            Forward(datapath, lines) => {
                Ok(Box::new(ours::forward(bench, lab, datapath, &lines.join("\n"))?))
            }
            Stunnel => forwarders::stunnel(lab),
            Spiped(handshake) => forwarders::spiped(lab, handshake),
            Wireguard => forwarders::wireguard(lab, "wireguard-go".as_ref()),
            NewerWireguard => {
                let program = bench.options.wireguard_go.as_deref();
                forwarders::wireguard(lab, program.expect("it is chosen only with a program"))
            }
        }
    }
}

const fn row(
    name: &'static str,
    about: &'static str,
    workloads: &'static [Workload],
    start: Start,
) -> Transport {
    Transport { name, about, workloads, start }
}

const ALL: &[Workload] = &Workload::ALL;
const FORWARDED: &[Workload] = &[Connections, Parallel, Exchanges, Bulk];
const SERIAL: &[Workload] = &[Tunnels, Connections, Exchanges];
const CALLS: &[Workload] = &[Tunnels, Parallel, Exchanges];
const VARIANT: &[Workload] = &[Exchanges, Bulk];

/// Each sleeps when it has nothing to do, unless its name says that it polls.
#[rustfmt::skip]
pub(super) static TRANSPORTS: &[Transport] = &[
    row("tcp", "unencrypted", ALL, Tcp),
    row("rustls", "TLS 1.3, full handshakes", &[Tunnels, Parallel, Exchanges, Peers, Bulk], Linked("tls", "full")),
    row("rustls-resumed", "TLS 1.3, resumed", &[Tunnels, Parallel], Linked("tls", "resumed")),
    row("quinn", "full handshakes; a connection is a stream", ALL, Linked("quic", "full")),
    row("quinn-0rtt", "the request in 0-RTT", &[Tunnels], Linked("quic", "resumed")),
    row("library", "ours, on UDP", ALL, Linked("minimalt", "full")),
    row("library-xdp", "ours, on XDP", ALL, LinkedOnXdp("full")),
    row("tonic", "gRPC over rustls", CALLS, Linked("grpc", "full")),
    row("rpc", "our typed calls, on UDP", CALLS, Linked("rpc", "full")),
    row("udp", "our daemons, by the API", ALL, Api(Udp, &[SLEEPING])),
    row("xdp", "our daemons, by the API", ALL, Api(Xdp, &[SLEEPING])),
    row("udp-box0", "box version 0", VARIANT, Api(Udp, &[SLEEPING, "versions = [0]"])),
    row("xdp-send", "sending by AF_XDP too", VARIANT, Api(XdpBothWays, &[SLEEPING])),
    row("xdp-one-time", "one-time IDs", VARIANT, Api(Xdp, &[SLEEPING, "one_time_ids = true"])),
    row("forward-udp", "ours, TCP in and out", FORWARDED, Forward(Udp, &[SLEEPING])),
    row("forward-xdp", "ours, TCP in and out", FORWARDED, Forward(Xdp, &[SLEEPING])),
    row("stunnel", "TLS 1.3, resumption on", FORWARDED, Stunnel),
    row("spiped", "10 at once, which is its backlog", FORWARDED, Spiped("-g")),
    row("spiped-fast", "no forward secrecy", &[Connections, Parallel], Spiped("-f")),
    row("wireguard-go", "TCP in a tunnel that is up", FORWARDED, Wireguard),
    row(NEWER_WIREGUARD, "the one from --wireguard-go", FORWARDED, NewerWireguard),
    row("tcp-polling", "unencrypted", SERIAL, Linked("tcp", "polling")),
    row("rustls-polling", "full handshakes", &[Tunnels, Exchanges], Linked("tls", "polling")),
    row("quinn-polling", "full handshakes", SERIAL, Linked("quic", "polling")),
    row("library-polling", "ours, on UDP", SERIAL, Linked("minimalt", "polling")),
    row("library-xdp-polling", "ours, on XDP", SERIAL, LinkedOnXdp("polling")),
    row("udp-polling", "the daemons' default", ALL, Api(Udp, &[])),
    row("xdp-polling", "the daemons' default", ALL, Api(Xdp, &[])),
    row("forward-udp-polling", "the daemons' default", FORWARDED, Forward(Udp, &[])),
    row("forward-xdp-polling", "the daemons' default", FORWARDED, Forward(Xdp, &[])),
];
