//! The keys of the relay role.

use super::file::{File, Role};
use super::{Allow, Warning};
use anyhow::{Context, Result, ensure};
use minimalt_directory::DEFAULT_PORT;
use minimalt_runtime::engine::ranges::check_number;
use minimalt_runtime::engine::relay::RelaySettings;
use std::path::Path;

#[derive(Clone)]
pub struct RelayPolicy {
    pub allow: Allow,
    pub settings: RelaySettings,
}

/// `None` for a host that is no relay.
pub(super) fn policy(
    file: &File,
    folder: &Path,
    warnings: &mut Vec<Warning>,
) -> Result<Option<RelayPolicy>> {
    let is_relay = file.has_role(Role::Relay);
    ensure!(is_relay || file.relay_allow.is_empty(), "`relay_allow` needs \"relay\" in `roles`");
    if !is_relay {
        return Ok(None);
    }
    ensure!(
        !file.relay_allow.is_empty(),
        "a relay must say whom it lends a port\n  fix: list the hosts' keys, or \"file:PATH\", in `relay_allow`"
    );
    check_number("relay_packets_per_second", file.relay_packets_per_second, 100, 10_000_000)?;
    let port = file.listen.as_ref().map_or(DEFAULT_PORT, |listen| listen.0.0.port());
    ensure!(
        file.relay_ports.0.0 != (port..=port),
        "`relay_ports` needs ports besides that of `listen`"
    );
    let mut allow = Allow::parse(&file.relay_allow, folder).context("`relay_allow`")?;
    warnings.append(&mut allow.warnings);
    let settings = RelaySettings::new(
        file.relay_ports.0.0.clone(),
        file.relay_packets_per_second,
        allow.keys(),
    );
    Ok(Some(RelayPolicy { allow, settings }))
}
