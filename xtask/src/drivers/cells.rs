//! The matrix: each NIC, and the set-ups that it is tried in.

use super::packages::Kernel;

/// Of each guest.
pub const CPUS: u32 = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Nic {
    Igb,
    Virtio,
    /// virtio-net behind an IOMMU, which its zero-copy mode needs
    VirtioIommu,
    Vmxnet3,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Link {
    Plain,
    Vlan,
    /// Active-backup, with a failover between the transfers.
    Bond,
    /// The guest is an access router, with a NIC on each side.
    Routed,
}

#[derive(Debug, Clone, Copy)]
pub struct Cell {
    pub name: &'static str,
    /// `None` where the driver cannot change them.
    pub queues: Option<u32>,
    /// `ethtool -L` raises the queues to this while the daemon runs.
    pub grow_to: Option<u32>,
    /// Sets `xdp.zero_copy = false`. Otherwise the daemon chooses.
    pub copy: bool,
    /// Sets `xdp.send = "xdp"`.
    pub send_by_xdp: bool,
    /// The gate is in a dispatcher, and xdp-filter comes and goes. Otherwise it attaches alone.
    pub shared: bool,
    pub mtu: u32,
    pub ipv6: bool,
    pub link: Link,
}

impl Nic {
    pub const ALL: [Self; 4] = [Self::Igb, Self::Virtio, Self::VirtioIommu, Self::Vmxnet3];

    pub fn name(self) -> &'static str {
        match self {
            Self::Igb => "igb",
            Self::Virtio => "virtio",
            Self::VirtioIommu => "virtio-iommu",
            Self::Vmxnet3 => "vmxnet3",
        }
    }

    pub fn is_virtio(self) -> bool {
        matches!(self, Self::Virtio | Self::VirtioIommu)
    }

    /// As QEMU's `-device` takes it.
    pub fn model(self) -> &'static str {
        match self {
            Self::Virtio => "virtio-net-pci,mq=on,vectors=10,disable-legacy=on",
            Self::VirtioIommu => {
                "virtio-net-pci,mq=on,vectors=10,disable-legacy=on,iommu_platform=on"
            }
            other => other.name(),
        }
    }

    pub fn cells(self) -> Vec<Cell> {
        let usual = Cell {
            name: "2-queues",
            queues: (self != Self::Vmxnet3).then_some(CPUS),
            grow_to: None,
            copy: false,
            send_by_xdp: false,
            shared: false,
            mtu: 1500,
            ipv6: false,
            link: Link::Plain,
        };
        let one = Cell { name: "1-queue", queues: Some(1), ..usual };
        let four = Cell { name: "4-queues", queues: Some(4), ..usual };
        let copy = Cell { name: "4-queues-copy", copy: true, send_by_xdp: true, ..four };
        let growing = Cell { name: "1-then-4-queues", grow_to: Some(4), ..one };
        let jumbo = Cell { name: "mtu-9000", mtu: 9000, ..usual };
        let ipv6 = Cell { name: "ipv6", ipv6: true, ..usual };
        let vlan = Cell { name: "vlan", link: Link::Vlan, ..usual };
        let bond = Cell { name: "bond", link: Link::Bond, ..usual };
        let shared = Cell { name: "xdp-filter", shared: true, ..usual };
        let router = Cell { name: "access-router", link: Link::Routed, ..four };
        match self {
            Self::Igb => {
                vec![one, usual, four, copy, growing, jumbo, ipv6, vlan, bond, shared, router]
            }
            Self::Virtio => vec![one, usual, four, copy, jumbo, ipv6, vlan, bond, shared, router],
            Self::VirtioIommu => vec![one, usual, four, jumbo, shared],
            Self::Vmxnet3 => vec![usual, jumbo, ipv6, vlan, bond],
        }
    }
}

impl Cell {
    /// Whether the driver has native XDP in this set-up, so that a fallback is a failure.
    pub fn must_be_native(&self, nic: Nic, kernel: Kernel) -> bool {
        let has_xdp = nic != Nic::Vmxnet3 || kernel != Kernel::Linux6_1;
        has_xdp && (self.mtu == 1500 || (nic.is_virtio() && kernel != Kernel::Linux6_1))
    }

    pub fn must_be_zero_copy(&self, nic: Nic, kernel: Kernel) -> bool {
        let has_it = matches!(nic, Nic::Igb | Nic::VirtioIommu) && kernel == Kernel::Newest;
        has_it && !self.copy && self.mtu == 1500
    }
}
