//! The networks that the lab can build.

use crate::{Hop, Namespace, wait_for};
use anyhow::Result;
use std::fs::Permissions;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use tempfile::TempDir;

/// The name of the client's link and of the server's, each in its own namespace.
pub const INTERFACE: &str = "lab0";
pub const PORT: u16 = 7400;
pub const SERVER: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);
pub const SERVER_V6: Ipv6Addr = Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, 0, 1);
pub const CLIENT: Ipv4Addr = Ipv4Addr::new(10, 78, 0, 2);
pub const CLIENT_V6: Ipv6Addr = Ipv6Addr::new(0xfd78, 0, 0, 0, 0, 0, 0, 2);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Offloads {
    /// Packets are split to the MTU and merged again, as on a real wire.
    Wire,
    /// veth's default, which passes 64 KiB packets whole.
    Veth,
}

pub struct Lab {
    pub client: Namespace,
    pub server: Namespace,
    router: Option<(Namespace, Hop)>,
    /// Last, so that it outlives whatever has files in it.
    folder: TempDir,
}

fn cable(ends: [(&Namespace, &str); 2], queues: u32, offloads: &str) -> Result<()> {
    let [(near, near_name), (far, far_name)] = ends;
    let queues = format!("numrxqueues {queues} numtxqueues {queues}");
    near.run(&format!(
        "ip link add {near_name} {queues} type veth peer name {far_name} {queues} netns {}",
        far.path()
    ))?;
    for (namespace, name) in ends {
        let tune = if offloads.is_empty() {
            String::new()
        } else {
            format!("ethtool -K {name} {offloads};")
        };
        namespace.run(&format!("{tune} ip link set {name} up"))?;
    }
    // The kernel starts a link's queues a little after it is set up.
    let is_up = |(namespace, name): &(&Namespace, &str)| {
        namespace.run(&format!("ip link show {name}")).is_ok_and(|link| link.contains("state UP"))
    };
    wait_for("a link to come up", || ends.iter().all(is_up))
}

fn assign(namespace: &Namespace, link: &str, subnet: u8, host: u8) -> Result<()> {
    let line = format!(
        "ip addr add 10.{subnet}.0.{host}/24 dev {link}; ip addr add fd{subnet}::{host}/64 dev {link}"
    );
    namespace.run(&line).map(drop)
}

const WIRE: &str = "tso off gso off tx-udp-segmentation off gro on";

impl Lab {
    fn with(client: Namespace, server: Namespace) -> Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix("minimalt-")
            .permissions(Permissions::from_mode(0o755))
            .tempdir()?;
        Ok(Self { client, server, router: None, folder })
    }

    /// Both ends on this host's loopback, which needs no root.
    pub fn loopback() -> Result<Self> {
        Self::with(Namespace::host(), Namespace::host())
    }

    /// The client and server on one veth pair. Every address of the lab is on that link.
    pub fn direct(offloads: Offloads, queues: u32) -> Result<Self> {
        let lab = Self::with(Namespace::new()?, Namespace::new()?)?;
        let offloads = if offloads == Offloads::Wire { WIRE } else { "" };
        cable([(&lab.client, INTERFACE), (&lab.server, INTERFACE)], queues, offloads)?;
        for (namespace, subnet, host) in [(&lab.client, 78, 2), (&lab.server, 77, 1)] {
            assign(namespace, INTERFACE, subnet, host)?;
            namespace.run(&format!(
                "ip route add 10.0.0.0/8 dev {INTERFACE}; ip route add fd00::/8 dev {INTERFACE}"
            ))?;
        }
        Ok(lab)
    }

    /// client ═ router ─ hop ─ server. The client's second link, `lab1`, is 10.79.0.2. The router is
    /// host 9 of each subnet, and calls its links `near0`, `near1` and `far`.
    pub fn routed(queues: u32) -> Result<Self> {
        let mut lab = Self::with(Namespace::new()?, Namespace::new()?)?;
        let (router, middle) = (Namespace::new()?, Namespace::new()?);
        middle.sysctl("ipv6/conf/default/disable_ipv6", "1")?;
        // The hop copies frames through user space, so they must be whole, checksums and all.
        let whole = format!("{WIRE} tx off");
        cable([(&lab.client, INTERFACE), (&router, "near0")], queues, &whole)?;
        cable([(&lab.client, "lab1"), (&router, "near1")], 1, &whole)?;
        cable([(&router, "far"), (&middle, "near")], 1, &whole)?;
        cable([(&middle, "far"), (&lab.server, INTERFACE)], queues, &whole)?;
        middle.run("ip link set near gro_max_size 0; ip link set far gro_max_size 0")?;
        for (link, subnet) in [("near0", 78), ("near1", 79), ("far", 77)] {
            assign(&router, link, subnet, 9)?;
        }
        router.sysctl("ipv4/ip_forward", "1")?;
        router.sysctl("ipv6/conf/all/forwarding", "1")?;
        assign(&lab.client, "lab1", 79, 2)?;
        for (namespace, subnet, host) in [(&lab.client, 78, 2), (&lab.server, 77, 1)] {
            assign(namespace, INTERFACE, subnet, host)?;
            namespace.run(&format!("ip route add 10.0.0.0/8 via 10.{subnet}.0.9; ip route add fd00::/8 via fd{subnet}::9"))?;
        }
        lab.router = Some((router, Hop::start(middle, ["near", "far"])?));
        Ok(lab)
    }

    pub fn router(&self) -> &Namespace {
        &self.router.as_ref().expect("only a routed lab has a router").0
    }

    pub fn hop(&self) -> &Hop {
        &self.router.as_ref().expect("only a routed lab has a hop").1
    }

    /// A path in the lab's own folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }
}
