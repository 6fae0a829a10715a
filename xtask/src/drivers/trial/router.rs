//! The guest as an access router. The lab's client is its host, on `eth0`, and a peer with no router
//! is beyond `eth1`.

use super::{Outcome, TRANSFER_BYTES, Trial, count};
use crate::dist::check::check_echo;
use anyhow::{Result, ensure};
use minimalt_lab::{Daemon, Echo, INTERFACE, Namespace, PORT, Sniffer, output, wait_for};
use std::collections::HashSet;
use std::process::Command;

const PREFIX: &str = "2001:db8:1::/48";

impl Trial<'_> {
    pub(super) fn route(&mut self) -> Result<Outcome> {
        let (lab, outside) = (&self.guest.lab, Namespace::new()?);
        lab.client.run(&format!(
            "ip link set trunk0 netns {}; ip -6 addr flush dev {INTERFACE} scope global
             ip addr add fd01::2/64 dev {INTERFACE}; ip route add 2001:db8::/32 via fd01::1",
            outside.path()
        ))?;
        outside.run(&format!(
            "ip link set trunk0 mtu 1500 up; ip addr add 2001:db8:f::1/64 dev trunk0
             ip route add {PREFIX} via 2001:db8:f::2"
        ))?;
        let keygen = |name| output(Command::new(self.binary).arg("keygen").arg(lab.path(name)));
        let (host_key, peer_key) = (keygen("hidden.key")?, keygen("peer.key")?);
        self.guest.run(&format!(
            r#"echo 1 > /proc/sys/net/ipv6/conf/all/forwarding; ip link set eth1 up
               ip addr add fd01::1/64 dev eth0 nodad; ip addr add 2001:db8:f::2/64 dev eth1 nodad
               printf '%s\n' 'key="/host.key"' 'roles="access-router"' [router] 'inside="eth0"' 'outside="eth1"' 'prefix="{PREFIX}"' 'allow="{}"' > /config
               minimalt daemon --config /config > /log 2>&1 & daemon=$!
               until grep -q ready, /log || ! kill -0 $daemon; do sleep 0.2; done; cat /log; kill -0 $daemon
               until ping6 -c 1 -W 1 2001:db8:f::1 && ping6 -c 1 -W 1 fd01::2; do sleep 0.2; done"#,
            host_key.trim()
        ))?;

        let (lab, router) = (&self.guest.lab, &self.image.key);
        let echo = Echo::start(lab.path("routed.sock"))?;
        let start = |namespace, name: &str, keys: &str| {
            let config = format!("key = '{name}.key'\n{keys}\n{}", echo.config());
            Daemon::start(lab, namespace, self.binary, name, &config)
        };
        let host =
            start(&lab.client, "hidden", &format!("access_router = '{router}@[fd01::1]:{PORT}'"))?;
        let peer = start(&outside, "peer", "one_time_ids = true")?;
        wait_for("the access router", || host.status()["address"].is_string())?;
        let sniffer = Sniffer::start(&outside, "trunk0")?;
        check_echo(&peer, &host.address(), TRANSFER_BYTES)?;
        let peer_address = format!("{}@[2001:db8:f::1]:{PORT}", peer_key.trim());
        check_echo(&host, &peer_address, TRANSFER_BYTES)?;
        let frames = sniffer.stop();
        let pairs: HashSet<_> = frames.iter().filter_map(|frame| frame.get(22..54)).collect();
        ensure!(
            pairs.len() > frames.len() * 9 / 10,
            "{} packets had only {} pairs of addresses",
            frames.len(),
            pairs.len()
        );

        let status = self.status()?;
        let modes = ["inside", "outside"].map(|side| &status["router"][side]["mode"]);
        ensure!(modes == ["native"; 2], "the router is not native: {status}");
        ensure!(
            count(&status, "/router/counters/dropped_invalid") == 0,
            "it dropped packets: {status}"
        );
        self.guest.run("kill -9 $daemon; wait $daemon; minimalt daemon --config /config > /log 2>&1 & daemon=$!")?;
        wait_for("the host to return", || {
            self.status().is_ok_and(|it| it["router"]["hosts"][0].is_object())
        })?;
        check_echo(&host, &peer_address, TRANSFER_BYTES)?;
        self.guest.check_kernel()?;
        Ok(Outcome { summary: "native".into(), reasons: Vec::new() })
    }
}
