//! The links on which transports are compared.

use super::pinned;
use anyhow::Result;
use minimalt_lab::{INTERFACE, Lab, Offloads};
use minimalt_workload::Workload::{self, Bulk, Exchanges, Peers};

const QUEUES: u32 = 4;
/// The rows for links other than the wire link.
const MAIN_ROWS: [&str; 7] = ["tcp", "rustls", "quinn", "library", "library-xdp", "udp", "xdp"];

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Link {
    /// Packets are split to an MTU of 1,500, and each side's core does its own receiving
    Wire,
    /// The wire link, with an MTU of 9,000
    Jumbo,
    /// The wire link, with 4 queues each way
    Queues,
    /// veth's default, which passes 64 KiB packets whole
    Veth,
}

impl Link {
    pub fn name(self) -> &'static str {
        match self {
            Self::Wire => "wire",
            Self::Jumbo => "jumbo",
            Self::Queues => "queues",
            Self::Veth => "veth",
        }
    }

    /// Whether a run has this cell when the command line names none.
    pub fn has_cell(self, transport: &str, workload: Workload) -> bool {
        let workloads: &[_] = match self {
            Self::Wire => return true,
            Self::Jumbo | Self::Veth => &[Bulk],
            Self::Queues => &[Exchanges, Peers, Bulk],
        };
        MAIN_ROWS.contains(&transport) && workloads.contains(&workload)
    }

    /// Each transport needs one of its own, since XDP changes a veth's offloads.
    pub fn build(self) -> Result<Lab> {
        let offloads = if self == Self::Veth { Offloads::Veth } else { Offloads::Wire };
        let lab = pinned(Lab::direct(offloads, if self == Self::Queues { QUEUES } else { 1 })?)?;
        for side in [&lab.client, &lab.server].into_iter().filter(|_| self == Self::Jumbo) {
            side.run(&format!("ip link set {INTERFACE} mtu 9000"))?;
        }
        lab.add_crowd().map(|()| lab)
    }

    /// Call once the transport is up, since attaching a program undoes this.
    pub fn settle(self, lab: &Lab) -> Result<()> {
        if self != Self::Veth {
            lab.thread_receive_work()?;
        }
        // TCP is faster here with CUBIC than with BBR, the default on some hosts.
        let line = "ip -4 route show table all | grep -v ^broadcast |
            while read -r route; do ip route change $route congctl cubic; done";
        lab.client.run(line).and_then(|_| lab.server.run(line)).map(drop)
    }
}
