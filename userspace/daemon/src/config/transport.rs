//! The keys that set up the protocol and the datapath.

use super::file::File;
use anyhow::{Result, ensure};
use minimalt_io::Options;
use minimalt_proto::wire::boxing::Version;
use minimalt_proto::{Identity, Placement};
use minimalt_sodium::SigningKey;
use minimalt_xdp::SendMode;
use std::net::SocketAddr;

pub(super) fn settings(
    file: &File,
    versions: &[Version],
    listen: SocketAddr,
    host_key: Option<&SigningKey>,
) -> Result<(minimalt_proto::Config, Options, minimalt_xdp::Options)> {
    let placement = super::router::placement(file)?;
    let is_hidden = placement == Placement::BehindRouter;
    ensure!(
        listen.is_ipv6() || !(is_hidden || file.router.is_some()),
        "the use of one-time addresses needs IPv6\n  fix: remove `listen`, or set it to \"[::]:7400\""
    );
    let mut protocol = minimalt_proto::Config {
        congestion: file.congestion,
        ecn: file.ecn,
        post_quantum: file.post_quantum,
        placement,
        // Both would show its own address.
        tcp_fallback: file.tcp_fallback && !is_hidden,
        hole_punching: file.hole_punching && !is_hidden,
        rekey_interval: file.rekey_interval,
        ephemeral_interval: file.ephemeral_interval,
        connect_timeout: file.connect_timeout,
        idle_timeout: file.idle_timeout,
        peer_timeout: file.peer_timeout,
        keepalive_interval: file.keepalive_interval,
        max_key_lifetime: file.max_key_lifetime,
        resend_after_restart: file.resend_after_restart,
        one_time_ids: file.one_time_ids,
        require_one_time_ids: file.require_one_time_ids,
        pad_packets: file.pad_packets,
        max_tunnels: file.max_tunnels,
        max_memory: u64::from(file.max_memory_mib) << 20,
        max_puzzle_bits: file.puzzle.max_bits,
        ..Default::default()
    };
    minimalt_runtime::engine::ranges::check_protocol(&protocol)?;
    if !versions.contains(&protocol.preferred_version) {
        protocol.preferred_version = versions[0];
    }
    let mut datapath = Options::new(listen, &protocol, host_key.map(Identity::of).as_ref());
    datapath.workers = file.workers;
    if let Some(rate) = file.puzzle.first_packets_per_second {
        datapath.first_packets_per_worker = rate;
    }
    let xdp = minimalt_xdp::Options {
        interfaces: file.interface.clone(),
        preference: file.datapath,
        attach: file.xdp.mode,
        // Only the UDP socket has the hop limit that keeps packets in while the router is down.
        send: is_hidden.then_some(SendMode::Udp).or(file.xdp.send),
        zero_copy: file.xdp.zero_copy,
        puzzles: file.xdp.puzzles,
        sharing: file.xdp.share,
    };
    Ok((protocol, datapath, xdp))
}
