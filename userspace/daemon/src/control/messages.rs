//! What the two daemons of a take-over say to each other. `docs/architecture.md` has the order.

use crate::config::Config;
use anyhow::{Result, ensure};
use minimalt_io::handover::Descriptor;
use minimalt_proto::wire::boxing::Version;
use minimalt_proto::{Identity, PostQuantum, Time};
use serde::{Deserialize, Serialize};
use socket2::Socket;
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

/// The settings that tunnels, records and sockets depend on, which a take-over cannot change.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Fixed {
    key: Option<Identity>,
    listen: String,
    versions: Vec<Version>,
    ephemeral_interval: Duration,
    one_time_ids: bool,
    #[serde(default)]
    has_access_router: bool,
    post_quantum: PostQuantum,
    socket_group: Option<String>,
}

impl Fixed {
    pub fn of(config: &Config) -> Self {
        Self {
            key: config.host_key.as_ref().map(Identity::of),
            listen: config.listen.to_string(),
            versions: Version::ALL
                .into_iter()
                .filter(|one| config.versions.contains(one))
                .collect(),
            ephemeral_interval: config.protocol.ephemeral_interval,
            one_time_ids: config.protocol.uses_one_time_ids(),
            has_access_router: config.access_router.is_some(),
            post_quantum: config.protocol.post_quantum,
            socket_group: config.socket_group.clone(),
        }
    }

    pub fn check_same(&self, new: &Self) -> Result<()> {
        let keys = [
            ("key", self.key == new.key),
            ("listen", self.listen == new.listen),
            ("versions", self.versions == new.versions),
            ("ephemeral_interval", self.ephemeral_interval == new.ephemeral_interval),
            ("one_time_ids", self.one_time_ids == new.one_time_ids),
            ("access_router", self.has_access_router == new.has_access_router),
            ("post_quantum", self.post_quantum == new.post_quantum),
            ("socket_group", self.socket_group == new.socket_group),
        ];
        let changed =
            Vec::from_iter(keys.into_iter().filter(|(_, is_same)| !is_same).map(|(key, _)| key));
        ensure!(
            changed.is_empty(),
            "a take-over cannot change these: {}\n  fix: set them as the running daemon has them, or restart it",
            changed.join(", ")
        );
        Ok(())
    }
}

/// Where a process runs.
#[derive(Serialize, Deserialize)]
pub(super) struct Surroundings {
    pub network_namespace: Option<PathBuf>,
    pub control_group: Option<String>,
    pub is_systemd_service: bool,
    pub now: Time,
}

impl Surroundings {
    pub fn own() -> Self {
        Self {
            network_namespace: fs::read_link("/proc/self/ns/net").ok(),
            control_group: fs::read_to_string("/proc/self/cgroup").ok(),
            is_systemd_service: std::env::var_os("NOTIFY_SOCKET").is_some(),
            now: minimalt_io::now(),
        }
    }
}

/// All that a successor needs to make itself ready, while the old daemon runs on.
#[derive(Serialize, Deserialize)]
pub(super) struct Offer {
    pub fixed: Fixed,
    pub config: Option<PathBuf>,
    pub surroundings: Surroundings,
    pub has_gate: bool,
    /// Its standard error.
    pub log: Descriptor,
    /// The size of its table of descriptors, which the successor's needs before the pause.
    pub descriptors: u32,
    /// One for each worker.
    pub udp_sockets: Vec<Descriptor>,
    pub listeners: BTreeMap<String, Descriptor<Socket>>,
    /// An access router's XDP links, by interface.
    #[serde(default)]
    pub router_links: BTreeMap<u32, Descriptor>,
    /// Carries one [`Verdict`]. If it closes without one, the old daemon has died.
    pub verdict: Descriptor<UnixStream>,
}

/// From the successor.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Progress {
    Prepared,
    Restored,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Verdict {
    /// The old daemon has wiped its keys.
    Commit,
    /// The old daemon goes on, so its snapshot must never be used.
    Resume(String),
}
