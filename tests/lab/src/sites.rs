//! Two IPv6 sites, each with a router and hosts on a switch, and a core router between them.
//!
//! Site N's own addresses are fd0N::/64, with the router at 1 and the hosts from 2. They are routed
//! everywhere, so that a packet that shows one is seen, and not lost on the way.

use crate::internet::router;
use crate::topology::{WIRE, cable};
use crate::{Daemon, INTERFACE, Lab, Namespace, PORT, output, wait_for};
use anyhow::Result;
use std::fs;
use std::path::Path;
use std::process::Command;

pub struct Sites {
    /// It calls its links `site1` and `site2`, and is 2001:db8:fN::1 on each.
    pub core: Namespace,
    pub sites: [RoutedSite; 2],
    /// Its client is the first site's first host, and its server the second's.
    pub lab: Lab,
}

pub struct RoutedSite {
    pub number: usize,
    /// The first site has a /64, and the second a /48.
    pub prefix: &'static str,
    /// It calls its links `lan0` and `wan0`.
    pub router: Namespace,
    /// Its link to the router is `uplink`.
    pub switch: Namespace,
    pub hosts: Vec<Namespace>,
}

impl RoutedSite {
    fn new(core: &Namespace, number: usize, hosts: usize, queues: u32) -> Result<Self> {
        let (n, prefix) = (number, ["2001:db8:1::/64", "2001:db8:2::/48"][number - 1]);
        let (router, switch) = (router()?, Namespace::new()?);
        switch.sysctl("ipv6/conf/default/disable_ipv6", "1")?;
        // Checksums are finished at each link, so that one that is translated wrongly is dropped.
        let wire = format!("{WIRE} tx off rx off");
        cable([(core, &format!("site{n}")), (&router, "wan0")], queues, &wire)?;
        cable([(&router, "lan0"), (&switch, "uplink")], queues, &wire)?;
        switch.run("ip link add lan type bridge mcast_snooping 0; ip link set lan up; ip link set uplink master lan")?;
        core.run(&format!(
            "ip addr add 2001:db8:f{n}::1/64 dev site{n}
             for to in {prefix} fd0{n}::/64; do ip route add $to via 2001:db8:f{n}::2; done"
        ))?;
        router.run(&format!(
            "ip addr add 2001:db8:f{n}::2/64 dev wan0; ip addr add fd0{n}::1/64 dev lan0
             ip route add blackhole {prefix}
             ip route add 2001:db8::/32 via 2001:db8:f{n}::1; ip route add fd00::/8 via 2001:db8:f{n}::1"
        ))?;
        let add_host = |index: usize| {
            let (host, port) = (Namespace::new()?, format!("host{index}"));
            cable([(&switch, &port), (&host, INTERFACE)], queues, &wire)?;
            switch.run(&format!("ip link set {port} master lan"))?;
            host.run(&format!(
                "ip addr add fd0{n}::{}/64 dev {INTERFACE}
                 ip route add 2001:db8::/32 via fd0{n}::1; ip route add fd00::/8 via fd0{n}::1",
                index + 2
            ))?;
            Ok(host)
        };
        let hosts = (0..hosts).map(add_host).collect::<Result<_>>()?;
        Ok(Self { number, prefix, router, switch, hosts })
    }

    fn name(&self, index: usize) -> String {
        format!("host{}-{index}", self.number)
    }

    /// Its own address, as a caller would name it with no access router.
    pub fn own_address(&self, index: usize, key: &str) -> String {
        format!("{key}@[fd0{}::{}]:{PORT}", self.number, index + 2)
    }
}

impl Sites {
    pub fn new(hosts: usize, queues: u32) -> Result<Self> {
        let core = router()?;
        let sites =
            [RoutedSite::new(&core, 1, hosts, queues)?, RoutedSite::new(&core, 2, hosts, queues)?];
        let lab = Lab::between(sites[0].hosts[0].clone(), sites[1].hosts[0].clone())?;
        Ok(Self { core, sites, lab })
    }

    /// Makes the key unless it is there, and returns its public half.
    fn key(&self, binary: &Path, name: &str) -> Result<String> {
        let (secret, public) =
            (self.lab.path(&format!("{name}.key")), self.lab.path(&format!("{name}.public")));
        if !public.exists() {
            fs::write(&public, output(Command::new(binary).arg("keygen").arg(secret))?.trim())?;
        }
        Ok(fs::read_to_string(public)?)
    }

    /// A daemon with a key, in any of the lab's namespaces.
    pub fn daemon(
        &self,
        binary: &Path,
        namespace: &Namespace,
        name: &str,
        config: &str,
    ) -> Result<Daemon> {
        let key = self.key(binary, name)?;
        let mut daemon = Daemon::start(
            &self.lab,
            namespace,
            binary,
            name,
            &format!("key = '{name}.key'\n{config}"),
        )?;
        daemon.key = key;
        Ok(daemon)
    }

    /// The access router of `self.sites[site]`. It allows the keys in the file `hostsN.keys`.
    pub fn start_router(&self, binary: &Path, site: usize) -> Result<Daemon> {
        let site @ RoutedSite { number, prefix, router, hosts, .. } = &self.sites[site];
        let keys = (0..hosts.len()).map(|index| Ok(self.key(binary, &site.name(index))? + "\n"));
        fs::write(
            self.lab.path(&format!("hosts{number}.keys")),
            keys.collect::<Result<String>>()?,
        )?;
        let config = format!(
            "roles = ['access-router']\n[router]\ninside = 'lan0'\noutside = 'wan0'\n\
             prefix = '{prefix}'\nallow = ['file:hosts{number}.keys']\n"
        );
        self.daemon(binary, router, &format!("router{number}"), &config)
    }

    /// With a `router`, it returns once that has answered.
    pub fn start_host(
        &self,
        binary: &Path,
        (site, index): (usize, usize),
        router: Option<&Daemon>,
        config: &str,
    ) -> Result<Daemon> {
        let site = &self.sites[site];
        let behind = router
            .map(|it| format!("access_router = '{}@[fd0{}::1]:{PORT}'\n", it.key, site.number));
        let host = self.daemon(
            binary,
            &site.hosts[index],
            &site.name(index),
            &(behind.unwrap_or_default() + config),
        )?;
        wait_for("the access router", || host.status()["address"].is_string())?;
        Ok(host)
    }
}
