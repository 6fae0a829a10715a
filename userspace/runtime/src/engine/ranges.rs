//! The range of each setting.

use minimalt_proto::Config;
use minimalt_proto::wire::puzzle::MAX_BITS;
use std::fmt::Display;
use std::time::Duration;

pub const DAY: Duration = Duration::from_secs(86_400);
pub const SECOND: Duration = Duration::from_secs(1);

pub fn check_number<T: PartialOrd + Display>(
    name: &str,
    value: T,
    least: T,
    most: T,
) -> anyhow::Result<()> {
    anyhow::ensure!(least <= value && value <= most, "`{name}` must be from {least} to {most}");
    Ok(())
}

pub fn check_time(
    name: &str,
    value: Duration,
    least: Duration,
    most: Duration,
) -> anyhow::Result<()> {
    let (from, to) = (humantime::format_duration(least), humantime::format_duration(most));
    anyhow::ensure!((least..=most).contains(&value), "`{name}` must be from {from} to {to}");
    Ok(())
}

/// The errors use the names of the daemon's configuration.
pub fn check_protocol(config: &Config) -> anyhow::Result<()> {
    check_time("rekey_interval", config.rekey_interval, SECOND, DAY)?;
    check_time("ephemeral_interval", config.ephemeral_interval, SECOND, DAY)?;
    check_time("connect_timeout", config.connect_timeout, SECOND, DAY)?;
    check_time("idle_timeout", config.idle_timeout, SECOND, DAY)?;
    check_time("peer_timeout", config.peer_timeout, SECOND, 30 * DAY)?;
    check_time("keepalive_interval", config.keepalive_interval, SECOND, DAY)?;
    check_number("max_tunnels", config.max_tunnels, 1, 1 << 24)?;
    check_number("max_memory_mib", config.max_memory >> 20, 1, 1 << 20)?;
    check_number("puzzle.max_bits", config.max_puzzle_bits, 0, MAX_BITS)
}
