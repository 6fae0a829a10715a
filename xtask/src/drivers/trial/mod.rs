//! One cell: sets the guest's network up, runs the daemon there, and calls it from the host.

mod router;
mod sharing;
mod take_over;

use super::cells::{Cell, Link, Nic};
use super::guest::Guest;
use super::image::Image;
use super::packages::Kernel;
use super::trunk::VLAN;
use crate::dist::check::call;
use anyhow::{Context, Result, ensure};
use minimalt_lab::{CLIENT, Daemon, INTERFACE, PORT, SERVER, SERVER_V6, wait_for};
use serde_json::Value;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

const TRANSFER_BYTES: usize = 4 << 20;
const CLIENTS: usize = 12;
/// More than one first flight.
const CLIENT_BYTES: usize = 30_000;
const STANDARD_PACKET: u64 = 1472;

pub struct Trial<'a> {
    pub guest: &'a mut Guest,
    pub binary: &'a Path,
    pub image: &'a Image,
    pub kernel: Kernel,
    pub nic: Nic,
    pub cell: Cell,
}

/// What a cell that passed ran on.
pub struct Outcome {
    pub summary: String,
    /// The daemon's reason for each fallback.
    pub reasons: Vec<String>,
}

pub fn count(status: &Value, path: &str) -> u64 {
    status.pointer(path).and_then(Value::as_u64).unwrap_or(0)
}

impl Trial<'_> {
    pub fn run(&mut self) -> Result<Outcome> {
        let interface = self.set_up_network()?;
        if self.cell.link == Link::Routed {
            return self.route();
        }
        self.start_daemon(interface)?;
        let outcome = self.exercise().and_then(|outcome| {
            self.take_over()?;
            self.bounce_link()?;
            if self.cell.shared {
                self.share_with_filter()?;
            }
            Ok(outcome)
        });
        let state =
            self.guest.run("minimalt status --json | tr -d ' \\n' | sed 's/.[a-z_]*.:0,//g'; echo; grep -v admitted /log; dmesg | tail -n 5")?;
        // A driver that is left in a bad state shows it when it next starts.
        self.guest.run(
            "kill -9 $daemon; wait $daemon; sleep 1; ip link set eth0 down; ip link set eth0 up",
        )?;
        outcome.map_err(|error| anyhow::anyhow!("{error:#}\n{state}"))
    }

    /// Returns the interface that has the addresses.
    fn set_up_network(&mut self) -> Result<&'static str> {
        let Cell { queues, mtu, link, .. } = self.cell;
        self.guest.trunk.set_tagged(link == Link::Vlan);
        self.guest.run(
            "ip link del bond0; ip link del vlan0; echo 1 > /proc/sys/net/ipv6/conf/all/keep_addr_on_down
             for nic in eth0 eth1; do ip addr flush dev $nic; ip link set $nic down; done",
        )?;
        if let Some(queues) = queues {
            self.guest.run(&format!("ethtool -L eth0 combined {queues}"))?;
        }
        if self.nic == Nic::Igb {
            // QEMU's igb sends a GSO batch as one datagram, and igb hashes UDP without its ports.
            self.guest.run(
                "for nic in eth0 eth1; do ethtool -K $nic tx-udp-segmentation off; done
                 ethtool -N eth0 rx-flow-hash udp4 sdfn; ethtool -N eth0 rx-flow-hash udp6 sdfn",
            )?;
        }
        // QEMU's vmxnet3 filters by the address that it started with.
        let own_macs = if self.nic == Nic::Vmxnet3 { "fail_over_mac active" } else { "" };
        let (interface, commands) = match link {
            Link::Plain | Link::Routed => ("eth0", format!("ip link set eth0 mtu {mtu}")),
            Link::Vlan => (
                "vlan0",
                format!("ip link set eth1 up; ip link add vlan0 link eth1 type vlan id {VLAN}"),
            ),
            Link::Bond => (
                "bond0",
                format!(
                    "ip link add bond0 type bond mode active-backup miimon 100 {own_macs}
                 ip link set eth0 master bond0; ip link set eth1 master bond0"
                ),
            ),
        };
        self.guest.run(&format!(
            "{commands}
             ip link set {interface} up
             ip addr add {SERVER}/8 dev {interface}; ip addr add {SERVER_V6}/8 dev {interface} nodad"
        ))?;
        let host = format!("ip link set {INTERFACE} mtu {mtu}; ip neigh flush dev {INTERFACE}");
        self.guest.lab.client.run(&host)?;
        Ok(interface)
    }

    pub fn start_daemon(&mut self, interface: &str) -> Result<()> {
        let copy = if self.cell.copy { "xdp.zero_copy=false" } else { "" };
        let share = self.cell.shared;
        let send = if self.cell.send_by_xdp { r#"'xdp.send="xdp"'"# } else { "" };
        self.guest.run(&format!(
            r#"printf '%s\n' 'key="/host.key"' 'interface="{interface}"' {copy} {send} xdp.share={share} > /config
               echo 'service.echo={{to="tcp:127.0.0.1:9000",allow=["anyone"]}}' >> /config
               echo 'service.web={{to="tcp:127.0.0.1:80",allow=["anyone"]}}' >> /config
               minimalt daemon --config /config > /log 2>&1 & daemon=$!
               until grep -q ready, /log || ! kill -0 $daemon; do sleep 0.2; done; cat /log; kill -0 $daemon"#
        ))?;
        self.wait_for_link()
    }

    /// Attaching a program resets some NICs.
    pub fn wait_for_link(&mut self) -> Result<()> {
        wait_for("the link", || self.guest.run(&format!("ping -c 1 -W 1 {CLIENT}")).is_ok())
    }

    pub fn status(&mut self) -> Result<Value> {
        let text = self.guest.run("minimalt status --json | tr -d '\\n'")?;
        serde_json::from_str(&text).context(text)
    }

    fn host(&self) -> String {
        let address: IpAddr = if self.cell.ipv6 { SERVER_V6.into() } else { SERVER.into() };
        format!("{}@{}", self.image.key, SocketAddr::new(address, PORT))
    }

    /// A new daemon, so a new port, and perhaps another queue.
    pub fn client(&self) -> Result<Daemon> {
        Daemon::client(&self.guest.lab, self.binary, "connect_timeout = '20s'")
    }

    pub fn echo(&self, client: &Daemon, len: usize) -> Result<()> {
        let mut sent = vec![0; len];
        fastrand::fill(&mut sent);
        let back = call(client, &self.host(), "echo", &sent)?;
        ensure!(back == sent, "{len} bytes were sent, and {} that differ came back", back.len());
        Ok(())
    }

    fn curl(&self, client: &Daemon) -> Result<()> {
        let _forward = client
            .background(&["forward", "tcp:127.0.0.1:8080", &self.host(), "web"], "forwarding")?;
        let (lab, url) = (&self.guest.lab, "http://127.0.0.1:8080/file");
        lab.client.run(&format!("curl -sSf -m 60 -o {} {url}", lab.path("file").display()))?;
        ensure!(std::fs::read(lab.path("file"))? == self.image.web_file, "curl got other bytes");
        Ok(())
    }

    fn exercise(&mut self) -> Result<Outcome> {
        if let Some(queues) = self.cell.grow_to {
            self.guest.run(&format!("ethtool -L eth0 combined {queues}"))?;
            let is_bound = |status: Value| count(&status, "/xdp/queues") == u64::from(queues);
            wait_for("sockets on the new queues", || self.status().is_ok_and(is_bound))?;
            self.wait_for_link()?;
        }
        let client = self.client()?;
        self.echo(&client, TRANSFER_BYTES).context("the transfer")?;
        ensure!(client.status()["tunnels"][0]["ecn"] == true, "ECN marks did not reach the guest");
        ensure!(self.status()?["tunnels"][0]["ecn"] == true, "ECN marks did not leave the guest");
        let packet = client.count("tunnels/0/mtu");
        ensure!(self.cell.mtu == 1500 || packet > STANDARD_PACKET, "packets stayed at {packet}");
        if self.cell.link == Link::Bond {
            self.guest.run("ip link set bond0 type bond active_slave eth1")?;
            self.wait_for_link()?;
        }
        self.curl(&client)?;
        drop(client);

        self.guest.run("minimalt puzzle always")?;
        for number in 1..=CLIENTS {
            let echoed = self.echo(&self.client()?, CLIENT_BYTES);
            echoed.with_context(|| format!("client {number} of {CLIENTS}, with puzzles"))?;
        }
        let status = self.status()?;
        ensure!(count(&status, "/gate/puzzles_solved") >= CLIENTS as u64, "too few solutions");
        if status["xdp"].is_null() { self.judge_fallback(&status) } else { self.judge_xdp(&status) }
    }

    /// The gate goes when its link does, and must come back with it.
    fn bounce_link(&mut self) -> Result<()> {
        let nic = if self.cell.link == Link::Plain { "eth0" } else { "eth1" };
        let before = self.status()?["interfaces"].clone();
        self.guest.run(&format!("ip link set {nic} down"))?;
        wait_for("the gate to go", || self.status().is_ok_and(|now| now["interfaces"] != before))?;
        self.guest.run(&format!("ip link set {nic} up"))?;
        wait_for("the gate to return", || {
            self.status().is_ok_and(|now| now["interfaces"] == before)
        })?;
        self.wait_for_link()?;
        self.echo(&self.client()?, CLIENT_BYTES).context("after the link came back")
    }

    fn judge_xdp(&self, status: &Value) -> Result<Outcome> {
        let xdp = &status["xdp"];
        ensure!(xdp["mode"] == "native", "the gate is not in native mode");
        ensure!(count(status, "/counters/received_udp") == 0, "packets reached the kernel socket");
        ensure!(count(status, "/counters/dropped_undelivered") == 0, "the kernel lost packets");
        let zero_copy = xdp["zero_copy"] == true;
        ensure!(zero_copy || !self.cell.must_be_zero_copy(self.nic, self.kernel), "it copies");
        if xdp["send"] == "xdp" {
            let [by_xdp, by_udp] =
                ["/counters/sent_xdp", "/counters/sent_udp"].map(|path| count(status, path));
            ensure!(by_xdp > by_udp, "AF_XDP sent {by_xdp} packets, and the kernel {by_udp}");
        }
        let [handed_over, received] =
            ["/counters/handed_over", "/counters/received_xdp"].map(|path| count(status, path));
        // A failover changes a tunnel's queue. So does virtio-net without RSS, which receives a flow
        // on the queue that last sent it.
        let is_local =
            handed_over * 10 < received || self.cell.link == Link::Bond || self.nic.is_virtio();
        ensure!(is_local, "{handed_over} of {received} packets were handed between workers");

        let all = count(xdp, "/queues");
        let modes = match count(xdp, "/zero_copy_queues") {
            0 => format!("copy ×{all}"),
            some if some < all => format!("zero-copy ×{some}, copy ×{}", all - some),
            _ => format!("zero-copy ×{all}"),
        };
        let puzzles = if xdp["puzzles"] == "daemon" { ", daemon's puzzles" } else { "" };
        let reasons = ["copy_reason", "puzzles_reason"].map(|field| xdp[field].as_str());
        Ok(Outcome {
            summary: modes + puzzles,
            reasons: reasons.into_iter().flatten().map(str::to_owned).collect(),
        })
    }

    /// If `check` prints a command as its fix, the gate must attach by itself once that has run.
    fn judge_fallback(&mut self, status: &Value) -> Result<Outcome> {
        let reason = status["fallback_reason"].as_str().context("it fell back with no reason")?;
        ensure!(!self.cell.must_be_native(self.nic, self.kernel), "it fell back: {reason}");
        let report = self.guest.run("minimalt check --config /config; true")?;
        let fixes = report.lines().filter_map(|line| line.trim().strip_prefix("fix: run `"));
        let commands: Vec<_> = fixes.filter_map(|fix| Some(fix.split_once('`')?.0)).collect();
        for command in &commands {
            self.guest.run(command)?;
        }
        if !commands.is_empty() {
            let is_native = |status: Value| status["xdp"]["mode"] == "native";
            wait_for("the fix to work", || self.status().is_ok_and(is_native))
                .context(report.clone())?;
        }
        let summary = if commands.is_empty() { "UDP" } else { "UDP, native after the fix" };
        Ok(Outcome { summary: summary.into(), reasons: vec![reason.into()] })
    }
}
