//! What `serve --key` prints: the command that reaches it.

use super::print;
use anyhow::Result;
use minimalt_daemon::config::StreamAddress;
use minimalt_proto::Identity;
use minimalt_runtime::engine::{preferred_address, reachable_addresses};
use std::net::SocketAddr;

/// The command goes alone to standard output, so that a script can take it.
pub(super) fn print_invitation(
    service: &str,
    allow: &[String],
    target: &StreamAddress,
    (key, listen): (Identity, SocketAddr),
) -> Result<()> {
    let address = preferred_address(listen);
    // A shell would take brackets for a pattern.
    let host =
        if address.is_ipv6() { format!("'{key}@{address}'") } else { format!("{key}@{address}") };
    let command = match target {
        StreamAddress::Udp(to) => {
            format!("minimalt forward udp:127.0.0.1:{} {host} {service}", to.port())
        }
        _ => format!("minimalt connect {host} {service}"),
    };
    eprintln!("Reach it, through UDP port {}, with:", address.port());
    print(&command)?;
    if service.eq_ignore_ascii_case("ssh")
        || matches!(target, StreamAddress::Tcp(to) if to.port() == 22)
    {
        eprintln!("For ssh: ssh -o ProxyCommand=\"{command}\" {}", address.ip());
    }
    if !allow.iter().any(|entry| entry.trim().eq_ignore_ascii_case("anyone")) {
        eprintln!("Callers must add `--key FILE`, with a key that --allow admits.");
    }
    let others = reachable_addresses(listen).into_iter().filter(|other| *other != address);
    let others: Vec<_> = others.map(|other| other.to_string()).collect();
    if !others.is_empty() {
        eprintln!("This host's other addresses: {}", others.join(", "));
    }
    Ok(())
}
