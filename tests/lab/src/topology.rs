//! The networks that the lab can build.

use crate::{Hop, Namespace, Taps, wait_for};
use anyhow::Result;
use std::fs::Permissions;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use tempfile::TempDir;

/// The name of the client's link and of the server's, each in its own namespace.
pub const INTERFACE: &str = "lab0";
pub const PORT: u16 = 7400;
pub const SERVER: Ipv4Addr = minimalt_flood::SERVER;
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

pub(crate) fn cable(ends: [(&Namespace, &str); 2], queues: u32, offloads: &str) -> Result<()> {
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

const BPF_RETURN: u16 = 6;
pub(crate) const WIRE: &str = "tso off gso off tx-udp-segmentation off gro on";

impl Lab {
    /// On namespaces that the caller joins.
    pub fn between(client: Namespace, server: Namespace) -> Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix("minimalt-")
            .permissions(Permissions::from_mode(0o755))
            .tempdir()?;
        Ok(Self { client, server, router: None, folder })
    }

    /// Both ends on this host's loopback, which needs no root.
    pub fn loopback() -> Result<Self> {
        Self::between(Namespace::host(), Namespace::host())
    }

    /// The client and server on one veth pair. Every address of the lab is on that link.
    pub fn direct(offloads: Offloads, queues: u32) -> Result<Self> {
        let lab = Self::between(Namespace::new()?, Namespace::new()?)?;
        let offloads = if offloads == Offloads::Wire { WIRE } else { "" };
        cable([(&lab.client, INTERFACE), (&lab.server, INTERFACE)], queues, offloads)?;
        lab.address_one_link().map(|()| lab)
    }

    /// As [`Self::direct`], on two taps with this many queues each.
    pub fn tapped(queues: usize) -> Result<(Self, Taps)> {
        let lab = Self::between(Namespace::new()?, Namespace::new()?)?;
        let taps = Taps::start([&lab.client, &lab.server], queues)?;
        lab.address_one_link().map(|()| (lab, taps))
    }

    fn address_one_link(&self) -> Result<()> {
        for (namespace, subnet, host) in [(&self.client, 78, 2), (&self.server, 77, 1)] {
            assign(namespace, INTERFACE, subnet, host)?;
            namespace.run(&format!(
                "ip route add 10.0.0.0/8 dev {INTERFACE}; ip route add fd00::/8 dev {INTERFACE}"
            ))?;
        }
        Ok(())
    }

    /// client ═ router ─ hop ─ server. The client's second link, `lab1`, is 10.79.0.2. The router is
    /// host 9 of each subnet, and calls its links `near0`, `near1` and `far`.
    pub fn routed(queues: u32) -> Result<Self> {
        let mut lab = Self::between(Namespace::new()?, Namespace::new()?)?;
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

    /// Writes frames to the client's link, as if from its kernel, and addressed to the server's.
    pub fn injector(&self) -> Result<impl Fn(&mut [u8]) -> bool + use<>> {
        let (socket, server) =
            (self.client.frame_socket(INTERFACE)?, self.server.link_address(INTERFACE)?);
        let mac = server.addr().unwrap_or_default();
        // It only sends, so nothing should be copied to it.
        socket.attach_filter(&[socket2::SockFilter::new(BPF_RETURN, 0, 0, 0)])?;
        Ok(move |frame: &mut [u8]| {
            frame[..6].copy_from_slice(&mac);
            socket.send(frame).is_ok()
        })
    }

    /// Moves each link's receive work, XDP included, to threads on its own side's CPU. Otherwise
    /// veth charges it to the sender. Attaching a program undoes this.
    pub fn thread_receive_work(&self) -> Result<()> {
        for namespace in [&self.client, &self.server] {
            // The threads are known only by the link's name, which other labs use too.
            let threads = || {
                namespace.run(&format!("grep -ls '^napi/{INTERFACE}-' /proc/[0-9]*/comm || true"))
            };
            let before = threads()?;
            namespace.run(&format!("unshare --mount sh -ec 'mount -t sysfs none /sys; echo 1 > /sys/class/net/{INTERFACE}/threaded'"))?;
            let after = threads()?;
            let new: Vec<_> = after
                .lines()
                .filter(|path| !before.contains(path))
                .filter_map(|path| path.split('/').nth(2))
                .collect();
            let queues = namespace.run(&format!(
                "ethtool -l {INTERFACE} | awk '/^RX:/ {{ n = $2 }} END {{ print n }}'"
            ))?;
            let Some(cpu) = namespace.cpu.filter(|_| queues.trim().parse() == Ok(new.len())) else {
                anyhow::bail!(
                    "cannot tell which NAPI threads are this lab's; is another lab starting?"
                );
            };
            for thread in new {
                namespace.run(&format!("taskset -pc {cpu} {thread}"))?;
            }
        }
        Ok(())
    }

    /// Gives the client's namespace every address of 10.200.0.0/16, to send floods from.
    pub fn add_crowd(&self) -> Result<()> {
        self.client.run("ip route add local 10.200.0.0/16 dev lo")?;
        self.server
            .run(&format!("ip route add 10.200.0.0/16 via {CLIENT} dev {INTERFACE} onlink"))
            .map(drop)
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
