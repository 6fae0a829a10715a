//! Finds the devices that receive an interface's packets, and what they are capable of.

mod ethtool;
mod links;
mod quirks;

pub use ethtool::{Driver, Feature, enable_gro};
pub use links::Link;
pub(crate) use quirks::TransmitSetup;

use crate::AttachMode;
use minimalt_io::SetupError;
use netlink_packet_route::link::InfoKind;
use nix::ifaddrs::getifaddrs;
use std::io;
use std::net::IpAddr;

const NETVSC: &str = "hv_netvsc";

/// A link that the gate runs on. A socket bound to a link above it would receive nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Device {
    pub link: Link,
    pub driver: Driver,
    /// The index of the configured interface: this link, or one above it.
    pub interface: u32,
    /// The bond or bridge that it is a port of.
    pub controller: Option<Link>,
    /// A virtual function, to which netvsc hands its own program.
    pub inherits_program: bool,
    /// The IDs of the host's VLANs on it.
    pub vlans: Vec<u16>,
}

impl Device {
    /// Generic XDP runs on a stacked link too, so in that mode it is the interface itself.
    pub fn under(
        links: &[Link],
        name: &str,
        mode: Option<AttachMode>,
    ) -> Result<Vec<Self>, SetupError> {
        Self::resolve(links, name, mode, Driver::of)
    }

    fn resolve(
        links: &[Link],
        name: &str,
        mode: Option<AttachMode>,
        driver: impl Fn(&Link) -> io::Result<Driver>,
    ) -> Result<Vec<Self>, SetupError> {
        let Some(named) = links.iter().find(|link| link.name == name) else {
            let problem = format!("there is no interface {name:?}");
            return Err(SetupError::new(problem, "see `ip link`, and correct `interface`"));
        };
        if !named.is_ethernet {
            let problem = format!("{name} is not an Ethernet link");
            return Err(SetupError::new(problem, "set datapath = \"udp\""));
        }
        let find = |index: Option<u32>| links.iter().find(|link| Some(link.index) == index);
        let device = |link: &Link, inherits_program| {
            let is_on_it = |vlan: &&Link| {
                vlan.lower
                    .is_some_and(|lower| lower == link.index || Some(lower) == link.controller)
            };
            io::Result::Ok(Self {
                link: link.clone(),
                driver: driver(link)?,
                interface: named.index,
                controller: find(link.controller).cloned(),
                inherits_program,
                vlans: links.iter().filter(is_on_it).filter_map(|link| link.vlan).collect(),
            })
        };
        if mode == Some(AttachMode::Generic) {
            return Ok(vec![device(named, false)?]);
        }
        let base = find(named.vlan.and(named.lower)).unwrap_or(named);
        let ports = links.iter().filter(|link| link.controller == Some(base.index));
        let mut devices = Vec::new();
        if base.kind == Some(InfoKind::Bond) {
            devices = ports.map(|port| device(port, false)).collect::<Result<_, _>>()?;
        } else {
            devices.push(device(base, false)?);
            if devices[0].driver.name == NETVSC {
                for function in ports {
                    devices.push(device(function, true)?);
                }
            }
        }
        if devices.is_empty() {
            return Err(SetupError::new(format!("the bond {} has no ports", base.name), "add one"));
        }
        Ok(devices)
    }

    pub fn is_the_interface(&self) -> bool {
        self.link.index == self.interface
    }
}

/// The host's addresses that a socket bound to `bound` receives on, those of `interfaces` first. Packets
/// for another interface's address can arrive on these too.
pub(crate) fn addresses(interfaces: &[String], bound: IpAddr) -> io::Result<Vec<IpAddr>> {
    if !bound.is_unspecified() {
        return Ok(vec![bound]);
    }
    let mut entries: Vec<_> = getifaddrs()?.collect();
    entries.sort_by_key(|entry| !interfaces.contains(&entry.interface_name));
    let addresses = entries.iter().filter_map(|entry| {
        let address = entry.address?;
        let v4 = address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
        v4.or(address.as_sockaddr_in6().filter(|_| bound.is_ipv6()).map(|v6| v6.ip().into()))
    });
    Ok(addresses.filter(|address| !address.is_loopback()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stacked_interface_resolves_to_the_devices_that_receive() {
        let link = |index, name: &str| Link {
            index,
            name: name.into(),
            is_ethernet: true,
            ..Link::default()
        };
        let links = [
            Link { kind: Some(InfoKind::Bond), ..link(1, "bond0") },
            Link { controller: Some(1), ..link(2, "port0") },
            Link { controller: Some(1), ..link(3, "port1") },
            Link { lower: Some(1), vlan: Some(100), ..link(4, "vlan0") },
            link(5, NETVSC),
            Link { controller: Some(5), ..link(6, "function") },
        ];
        let resolve = |name, mode| {
            let driver = |link: &Link| Ok(Driver { name: link.name.clone(), ..Driver::default() });
            let devices = Device::resolve(&links, name, mode, driver).unwrap().into_iter();
            devices.map(|d| (d.link.index, d.inherits_program, d.vlans)).collect::<Vec<_>>()
        };
        assert_eq!(resolve("vlan0", None), [(2, false, vec![100]), (3, false, vec![100])]);
        assert_eq!(resolve("vlan0", Some(AttachMode::Generic)), [(4, false, vec![])]);
        assert_eq!(resolve(NETVSC, None), [(5, false, vec![]), (6, true, vec![])]);
    }
}
