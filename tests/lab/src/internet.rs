//! Sites around one router, each behind its own kind of NAT. Site N's public addresses are in
//! 198.18.N.0/24 and 2001:db8:N::/48.

use crate::topology::{WIRE, cable};
use crate::{INTERFACE, Namespace};
use anyhow::Result;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Nat {
    /// Public addresses, and no firewall.
    None,
    KeepsPorts,
    RandomPorts,
    BlocksUdp,
}

pub struct Internet {
    pub router: Namespace,
    sites: u8,
}

/// Its gateway calls its links `wan` and `lan`. Unless it has no NAT, it lets only answers in, in
/// both families, and its hosts are in 192.168.1.0/24, like those of every other site.
pub struct Site {
    pub gateway: Namespace,
    pub number: u8,
    lan: String,
    hosts: u8,
}

pub(crate) fn router() -> Result<Namespace> {
    let router = Namespace::new()?;
    router.sysctl("ipv4/ip_forward", "1")?;
    router.sysctl("ipv6/conf/all/forwarding", "1").map(|()| router)
}

impl Internet {
    pub fn new() -> Result<Self> {
        Ok(Self { router: router()?, sites: 0 })
    }

    pub fn add_site(&mut self, nat: Nat) -> Result<Site> {
        self.sites += 1;
        let (gateway, n) = (router()?, self.sites);
        cable([(&self.router, &format!("site{n}")), (&gateway, "wan")], 1, "")?;
        self.router.run(&format!(
            "ip addr add 198.18.{n}.253/30 dev site{n}; ip addr add 2001:db8:{n}:1::1/64 dev site{n}
             ip route add 198.18.{n}.0/25 via 198.18.{n}.254; ip route add 2001:db8:{n}::/64 via 2001:db8:{n}:1::2"
        ))?;
        let lan = if nat == Nat::None { format!("198.18.{n}") } else { "192.168.1".into() };
        gateway.run(&format!(
            "ip addr add 198.18.{n}.254/30 dev wan; ip addr add 2001:db8:{n}:1::2/64 dev wan
             ip route add default via 198.18.{n}.253; ip route add default via 2001:db8:{n}:1::1
             ip link add lan type bridge mcast_snooping 0; ip link set lan up
             ip addr add {lan}.1/25 dev lan; ip addr add 2001:db8:{n}::1/64 dev lan"
        ))?;
        if nat != Nat::None {
            let random = if nat == Nat::RandomPorts { "fully-random" } else { "" };
            let unasked = "iifname wan meta l4proto { tcp, udp } ct state new drop";
            gateway.run(&format!(
                "nft 'table inet site {{
                    chain nat {{ type nat hook postrouting priority 100; meta nfproto ipv4 oifname wan masquerade {random}; }}
                    chain input {{ type filter hook input priority 0; {unasked}; }}
                    chain forward {{ type filter hook forward priority 0; {unasked}; }}
                }}'"
            ))?;
        }
        let site = Site { gateway, number: n, lan, hosts: 1 };
        if nat == Nat::BlocksUdp {
            site.block("meta l4proto udp")?;
        }
        Ok(site)
    }
}

impl Site {
    /// The first is host 2 of its subnets.
    pub fn add_host(&mut self, queues: u32) -> Result<Namespace> {
        self.hosts += 1;
        let (host, Self { gateway, number, lan, hosts }) = (Namespace::new()?, &*self);
        let port = format!("host{hosts}");
        cable([(gateway, &port), (&host, INTERFACE)], queues, WIRE)?;
        gateway.run(&format!("ip link set {port} master lan"))?;
        host.run(&format!(
            "ip addr add {lan}.{hosts}/25 dev {INTERFACE}; ip route add default via {lan}.1"
        ))?;
        host.run(&format!("ip addr add 2001:db8:{number}::{hosts}/64 dev {INTERFACE}"))
            .map(|_| host)
    }

    /// Hosts start with IPv6 on their link alone.
    pub fn route_ipv6(&self, host: &Namespace) -> Result<()> {
        host.run(&format!("ip route add default via 2001:db8:{}::1", self.number)).map(drop)
    }

    /// Drops what matches this nftables expression on its way out, in place of any earlier one.
    pub fn block(&self, expression: &str) -> Result<()> {
        self.unblock()?;
        self.gateway
            .run(&format!("nft 'add rule inet blocks forward oifname wan {expression} drop'"))
            .map(drop)
    }

    pub fn unblock(&self) -> Result<()> {
        let chain = "add chain inet blocks forward { type filter hook forward priority 1; }";
        self.gateway
            .run(&format!("nft 'add table inet blocks; {chain}; flush table inet blocks'"))
            .map(drop)
    }
}
