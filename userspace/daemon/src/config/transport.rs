//! The keys that set up the protocol and the datapath.

use super::file::File;
use anyhow::Result;
use minimalt_datapath::{MAX_WORKERS, Options};
use minimalt_proto::Identity;
use minimalt_proto::limits::{MAX_IDS_PER_TUNNEL, MAX_LOOKUPS};
use minimalt_proto::wire::boxing::Version;
use minimalt_proto::wire::header::KnockKey;
use minimalt_sodium::SigningKey;
use std::net::SocketAddr;

/// About a third of one core's key agreements.
const FIRST_PACKETS_PER_SECOND: u64 = 10_000;

pub(super) fn settings(
    file: &File,
    versions: &[Version],
    listen: SocketAddr,
    host_key: Option<&SigningKey>,
) -> Result<(minimalt_proto::Config, Options)> {
    let mut protocol = minimalt_proto::Config {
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
    if !versions.contains(&protocol.preferred_version) {
        protocol.preferred_version = versions[0];
    }
    // Admission is paced so that a replay set cannot fill during its key's life.
    let sustainable = protocol.max_replay_entries as u64 / (2 * file.ephemeral_interval.as_secs());
    let first_packets = FIRST_PACKETS_PER_SECOND.min(sustainable) as u32;
    // Each worker's share of the tunnels is rounded up.
    let max_slots = file.max_tunnels as u32 + u32::from(MAX_WORKERS);
    let datapath = Options {
        listen,
        interfaces: file.interface.clone(),
        preference: file.datapath,
        attach: file.xdp.mode,
        send: file.xdp.send,
        zero_copy: file.xdp.zero_copy,
        puzzles: file.xdp.puzzles,
        sharing: file.xdp.share,
        workers: file.workers,
        knock: host_key.map(|key| KnockKey::of(&Identity::of(key))),
        first_packets_per_worker: file.puzzle.first_packets_per_second.unwrap_or(first_packets),
        max_ids: (file.max_tunnels * MAX_IDS_PER_TUNNEL + MAX_LOOKUPS) as u32,
        max_slots: if protocol.uses_one_time_ids() { max_slots } else { 0 },
    };
    Ok((protocol, datapath))
}
