//! What is known of each driver: what it requires for XDP, and whether XDP may send from it.
//! `docs/drivers.md` tells which of this has been run, and which is read from Linux's source.

use super::{Device, Feature, NETVSC};
use crate::AttachMode;
use minimalt_io::SetupError;
use netlink_packet_route::link::BondMode;

const VETH: &str = "veth";
const VIRTIO: &str = "virtio_net";
const VMXNET3: &str = "vmxnet3";
const STANDARD_MTU: u32 = 1500;

/// Drivers with native XDP, and the largest MTU at which each takes a frame in one buffer.
const MAX_MTUS: [(&str, u32); 16] = [
    ("bnxt_en", STANDARD_MTU),
    ("ena", 3498),
    ("gve", 2032),
    (NETVSC, 3498),
    ("i40e", 3046),
    ("ice", 3046),
    ("igb", 3046),
    ("igc", STANDARD_MTU),
    ("ixgbe", 3046),
    ("mlx4_en", 3046),
    ("mlx5_core", 3498),
    ("sfc", 3046),
    ("tun", u32::MAX),
    (VETH, 3498),
    (VIRTIO, 3498),
    (VMXNET3, 3046),
];
const REFUSE_LRO: [&str; 4] = ["gve", NETVSC, "ixgbe", "mlx5_core"];
const WANT_HALF_THE_QUEUES: [&str; 2] = ["ena", "gve"];

/// How a device runs, as far as it affects XDP_TX.
#[derive(Debug, Clone, Copy)]
pub(crate) struct TransmitSetup {
    pub mode: AttachMode,
    pub zero_copy: bool,
    /// The driver added queues for XDP when the gate was attached.
    pub has_own_queues: bool,
    pub cpus: u32,
    /// The configuration allows XDP_TX on a driver that is not listed here.
    pub is_trusted: bool,
}

impl Device {
    fn max_mtu(&self) -> Option<u32> {
        MAX_MTUS.iter().find(|(name, _)| *name == self.driver.name).map(|(_, mtu)| *mtu)
    }

    fn lacks_native_xdp(&self) -> bool {
        match (self.driver.has(Feature::Native), self.max_mtu()) {
            // Kernels that report no features predate XDP in vmxnet3.
            (None, Some(_)) => self.driver.name == VMXNET3,
            (None, None) => self.link.kind.is_some(),
            // ena reports no XDP while its MTU or queue count rules it out.
            (Some(has_it), known) => !has_it && known.is_none(),
        }
    }

    /// The known reasons why this device cannot have native XDP. A fix that begins "run `" is a
    /// whole command.
    pub fn obstacles(&self) -> Vec<SetupError> {
        let (name, driver) = (&self.link.name, self.driver.name.as_str());
        if self.lacks_native_xdp() {
            return vec![SetupError::new(
                format!("{name} ({driver}) has no native XDP"),
                "set xdp.mode = \"generic\", or datapath = \"udp\"",
            )];
        }
        let mut found = Vec::new();
        let mut add = |problem: String, command: String| {
            found.push(SetupError::new(
                problem,
                format!("run `{command}`, or set datapath = \"udp\""),
            ));
        };
        let (mtu, max_mtu) = (self.link.mtu, self.max_mtu().unwrap_or(STANDARD_MTU));
        if mtu > max_mtu && self.driver.has(Feature::MultiBuffer) != Some(true) {
            let bond = self.controller.as_ref().filter(|link| link.bond_mode.is_some());
            add(
                format!("the MTU of {name} is {mtu}, and {driver} is known to allow XDP {max_mtu}"),
                format!("ip link set {} mtu {max_mtu}", bond.map_or(name, |bond| &bond.name)),
            );
        }
        if self.driver.has_lro && REFUSE_LRO.contains(&driver) {
            add(
                format!("{driver} refuses XDP while LRO is on"),
                format!("ethtool -K {name} lro off"),
            );
        }
        let (queues, half) = (self.driver.receive_queues, self.driver.max_receive_queues / 2);
        if WANT_HALF_THE_QUEUES.contains(&driver) && (1..queues).contains(&half) {
            let counts = match self.driver.has_combined_channels {
                true => format!("combined {half}"),
                false => format!("rx {half} tx {half}"),
            };
            add(
                format!("{name} uses {queues} queues, and {driver} allows XDP with up to {half}"),
                format!("ethtool -L {name} {counts}"),
            );
        }
        found
    }

    /// How many of the last queues may be removed with the program. virtio_net adds one for each CPU if
    /// it has room, and crashes later if it took them away under a zero-copy socket.
    pub(crate) fn temporary_queues(&self, cpus: u32, may_have_grown: bool) -> u32 {
        let has_some =
            self.driver.name == VIRTIO && may_have_grown && self.driver.receive_queues > cpus;
        if has_some { cpus } else { 0 }
    }

    /// Why the gate must not send puzzles from this device itself.
    pub(crate) fn cannot_transmit(&self, how: TransmitSetup) -> Option<&'static str> {
        let bond_mode = self.controller.as_ref().and_then(|link| link.bond_mode);
        if !self.vlans.is_empty() && self.driver.strips_vlan_tags {
            return Some("the NIC strips VLAN tags (rxvlan), so XDP would answer without one");
        }
        if bond_mode
            .is_some_and(|mode| !matches!(mode, BondMode::Ieee8023Ad | BondMode::BalanceXor))
        {
            return Some("in this mode of a bond, the kernel must choose the port that sends");
        }
        match self.driver.name.as_str() {
            _ if how.mode == AttachMode::Generic => None,
            VETH if self.driver.has(Feature::Transmit) != Some(true) => {
                Some("the other end of the veth is not known to take frames from XDP")
            }
            VIRTIO if how.zero_copy => Some("virtio_net drops what XDP sends in zero-copy mode"),
            VIRTIO if !how.has_own_queues && self.driver.receive_queues > how.cpus => {
                Some("virtio_net crashes if XDP sends with more queues than CPUs and none spare")
            }
            _ if self.max_mtu().is_none() && !how.is_trusted => {
                Some("XDP is not known to send safely on this driver")
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Driver, Link};
    use super::*;

    fn device(driver: &str, mtu: u32, queues: u32) -> Device {
        let driver = Driver {
            name: driver.into(),
            receive_queues: queues,
            max_receive_queues: 8,
            has_combined_channels: driver != "gve",
            has_lro: true,
            ..Driver::default()
        };
        Device {
            link: Link { name: "nic".into(), mtu, ..Link::default() },
            driver,
            ..Device::default()
        }
    }

    #[test]
    fn each_driver_gets_fixes_in_its_own_terms() {
        for (driver, commands) in [
            ("ena", &["ip link set nic mtu 3498", "ethtool -L nic combined 4"][..]),
            (
                "gve",
                &["ip link set nic mtu 2032", "ethtool -K nic lro off", "ethtool -L nic rx 4 tx 4"],
            ),
            ("igb", &["ip link set nic mtu 3046"]),
            ("mlx5_core", &["ip link set nic mtu 3498", "ethtool -K nic lro off"]),
            ("unlisted", &["ip link set nic mtu 1500"]),
        ] {
            let found = device(driver, 9001, 8).obstacles();
            let printed: Vec<_> =
                found.iter().filter_map(|found| found.fix.split('`').nth(1)).collect();
            assert_eq!(printed, commands);
        }
    }

    #[test]
    fn gate_sends_only_where_that_is_known_to_be_safe() {
        let how = TransmitSetup {
            mode: AttachMode::Native,
            zero_copy: false,
            has_own_queues: false,
            cpus: 2,
            is_trusted: false,
        };
        for (driver, queues, how, may_send) in [
            (VIRTIO, 2, how, true),
            (VIRTIO, 4, how, false),
            (VIRTIO, 4, TransmitSetup { is_trusted: true, ..how }, false),
            (VIRTIO, 4, TransmitSetup { has_own_queues: true, ..how }, true),
            (VIRTIO, 2, TransmitSetup { zero_copy: true, ..how }, false),
            (VETH, 1, how, false),
            ("unlisted", 1, how, false),
            ("unlisted", 1, TransmitSetup { is_trusted: true, ..how }, true),
        ] {
            let reason = device(driver, 1500, queues).cannot_transmit(how);
            assert_eq!(reason.is_none(), may_send, "{driver}, {queues} queues, {how:?}");
        }
    }
}
