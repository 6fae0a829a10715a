//! The keys of one-time addresses: the access-router role, and a host behind one.

use super::file::{File, Parsed, Role};
use super::{Allow, Warning};
use anyhow::{Context, Result, bail, ensure};
use ipnet::Ipv6Net;
use minimalt_directory::HostAddress;
use minimalt_proto::Placement;
use minimalt_proto::wire::prefix::Prefix;
use minimalt_xdp::SendMode;
use std::net::IpAddr;
use std::path::Path;

#[derive(Clone)]
pub struct RouterSettings {
    /// The inside, and the outside.
    pub interfaces: [String; 2],
    pub prefix: Prefix,
}

fn prefix(text: &str) -> Result<Prefix> {
    let Ok(network) = text.trim().parse::<Ipv6Net>() else {
        bail!("{text:?} is not an IPv6 prefix, such as \"2001:db8:1::/64\"");
    };
    ensure!(Prefix::LENGTHS.contains(&network.prefix_len()), "it must be from /48 to /64");
    ensure!(
        network == network.trunc(),
        "it has bits set beyond its length\n  fix: write \"{}\"",
        network.trunc()
    );
    Prefix::new(network.addr(), network.prefix_len()).context("it must be global, or unique local")
}

/// `None` for a host that is no access router.
pub(super) fn settings(file: &File) -> Result<Option<RouterSettings>> {
    let router = match (&file.router, file.has_role(Role::AccessRouter)) {
        (None, false) => return Ok(None),
        (Some(_), false) => bail!("[router] needs \"access-router\" in `roles`"),
        (None, true) => bail!(
            "an access router needs a [router] table\n  fix: give it `inside`, `outside`, `prefix` and `allow`"
        ),
        (Some(router), true) => router,
    };
    let interfaces = [router.inside.clone(), router.outside.clone()];
    ensure!(router.inside != router.outside, "[router] needs two interfaces");
    if let Some(shared) = interfaces.iter().find(|name| file.interface.contains(name)) {
        bail!(
            "the gate and the access router cannot both be on {shared}\n  fix: remove it from `interface`"
        );
    }
    ensure!(file.access_router.is_none(), "an access router cannot have `access_router` itself");
    ensure!(
        !router.allow.is_empty(),
        "an access router must say whom it serves\n  fix: list the hosts' keys, or \"file:PATH\", in `router.allow`"
    );
    Ok(Some(RouterSettings {
        interfaces,
        prefix: prefix(&router.prefix).context("`router.prefix`")?,
    }))
}

pub(super) fn allow(
    file: &File,
    folder: &Path,
    warnings: &mut Vec<Warning>,
) -> Result<Option<Allow>> {
    let Some(router) = &file.router else { return Ok(None) };
    let mut allow = Allow::parse(&router.allow, folder).context("`router.allow`")?;
    warnings.append(&mut allow.warnings);
    Ok(Some(allow))
}

/// Refuses whatever would show the own address of a host behind a router.
pub(super) fn placement(file: &File) -> Result<Placement> {
    if file.access_router.is_none() {
        return Ok(if file.relay.is_empty() { Placement::Direct } else { Placement::Relayed });
    }
    ensure!(
        file.key.is_some(),
        "an access router knows its hosts by key, so `access_router` needs `key`\n  fix: run `minimalt keygen host.key`, and set key = \"host.key\""
    );
    if let Some(Parsed(HostAddress::Numeric(router))) = &file.access_router {
        ensure!(
            router
                .addresses
                .iter()
                .all(|at| matches!(at.ip(), IpAddr::V6(ip) if !ip.is_unicast_link_local())),
            "`access_router` needs the router's unique local or global IPv6 address on this link, since it knows this host by the address that calls it"
        );
    }
    let conflicts = [
        ("`relay`", !file.relay.is_empty()),
        ("`listen_tcp`", file.listen_tcp.is_some()),
        ("the relay role", file.has_role(Role::Relay)),
        ("`xdp.send`", file.xdp.send.is_some_and(|mode| mode != SendMode::Udp)),
    ];
    if let Some((key, _)) = conflicts.into_iter().find(|(_, is_set)| *is_set) {
        bail!(
            "{key} would show this host's own address, which `access_router` hides\n  fix: remove one of them"
        );
    }
    Ok(Placement::BehindRouter)
}
