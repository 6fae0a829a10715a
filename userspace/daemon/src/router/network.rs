//! What an access router needs of its machine's network.

use crate::config::RouterSettings;
use anyhow::{Result, bail, ensure};
use ipnet::Ipv6Net;
use minimalt_xdp::router::{Interface, Side};
use nix::ifaddrs::getifaddrs;

/// Its addresses, each with the length of its subnet. `None` if the kernel cannot be asked.
pub(super) fn subnets(interface: &str) -> Option<Vec<Ipv6Net>> {
    let entries = getifaddrs().ok()?.filter(|entry| entry.interface_name == interface);
    let subnets = entries.filter_map(|entry| {
        let (address, mask) =
            (entry.address?.as_sockaddr_in6()?.ip(), entry.netmask?.as_sockaddr_in6()?.ip());
        Ipv6Net::with_netmask(address, mask).ok().filter(|_| !address.is_unicast_link_local())
    });
    Some(subnets.collect())
}

/// Returns the inside and the outside interface.
pub fn check(
    RouterSettings { interfaces: [inside, outside], prefix }: &RouterSettings,
) -> Result<[Interface; 2]> {
    let interfaces =
        [Interface::find(inside, Side::Inside)?, Interface::find(outside, Side::Outside)?];
    for name in [inside, outside] {
        let mut own = subnets(name).into_iter().flatten().map(|subnet| subnet.addr());
        if let Some(address) = own.find(|address| prefix.contains((*address).into())) {
            bail!(
                "{name} has the address {address}, in `router.prefix`, where the router drops all but its own\n  fix: give the router a prefix that nothing else uses"
            );
        }
        let forwarding =
            std::fs::read_to_string(format!("/proc/sys/net/ipv6/conf/{name}/forwarding"));
        ensure!(
            forwarding.is_ok_and(|value| value.trim() != "0"),
            "{name} does not forward IPv6\n  fix: sysctl net.ipv6.conf.all.forwarding=1"
        );
    }
    Ok(interfaces)
}
