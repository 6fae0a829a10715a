//! Hosts behind NATs, networks that block UDP, and servers that move. The simulator has the times.

mod healing;
mod relays;
mod take_over;
mod tcp;

use crate::stock::{service, ssh_from, sshd};
use crate::support::*;
use minimalt_lab::{Daemon, Datapath, Echo, Internet, Lab, Namespace, Nat, Site, wait_for};
use serde_json::Value;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Stdio;

/// The first host of the first site.
const RELAY: &str = "198.18.1.2";

/// A relay, and a site each for the lab's client and server.
pub struct World {
    pub relay_host: Namespace,
    near: Site,
    far: Site,
    echo: Echo,
    internet: Internet,
    relay_site: Site,
    pub lab: Lab,
}

impl World {
    pub fn new(client: Nat, server: Nat) -> Self {
        let mut internet = Internet::new().unwrap();
        let [mut relay_site, mut near, mut far] =
            [Nat::None, client, server].map(|nat| internet.add_site(nat).unwrap());
        let lab = Lab::between(near.add_host(2).unwrap(), far.add_host(2).unwrap()).unwrap();
        let echo = Echo::start(lab.path("echo.sock")).unwrap();
        Self {
            relay_host: relay_site.add_host(1).unwrap(),
            near,
            far,
            echo,
            internet,
            relay_site,
            lab,
        }
    }

    fn keyed(&self, namespace: &Namespace, name: &str, config: &str) -> Daemon {
        let key = keygen(&self.lab, &format!("{name}.key"));
        let config = format!("key = '{name}.key'\n{config}\n{}", self.echo.config());
        let mut daemon = Daemon::start(&self.lab, namespace, BINARY, name, &config).unwrap();
        daemon.key = key;
        daemon
    }

    fn relay(&self, config: &str) -> Daemon {
        let config =
            format!("roles = 'relay'\nrelay_allow = 'any-key'\nlisten_tcp = ':7400'\n{config}");
        self.keyed(&self.relay_host, "relay", &config)
    }

    /// Returns once it has its port.
    fn hidden(&self, namespace: &Namespace, name: &str, relay: &Daemon, config: &str) -> Daemon {
        let host =
            self.keyed(namespace, name, &format!("relay = '{}@{RELAY}'\n{config}", relay.key));
        wait_for("a port at the relay", || address(&host).contains(RELAY)).unwrap();
        host
    }

    fn client(&self, config: &str) -> Daemon {
        Daemon::client(&self.lab, BINARY, config).unwrap()
    }
}

fn address(host: &Daemon) -> String {
    host.status()["address"].as_str().unwrap().into()
}

fn open(client: &Daemon, address: &str) -> UnixStream {
    let mut stream = client.api(format!("CONNECT {address} echo\n")).unwrap();
    expect_ok(&mut stream);
    stream
}

fn tunnel(client: &Daemon, host: &Daemon) -> Value {
    let tunnels = client.status()["tunnels"].as_array().unwrap().clone();
    tunnels.into_iter().find(|tunnel| tunnel["server"] == host.key).unwrap_or_default()
}

#[track_caller]
fn expect_path(client: &Daemon, host: &Daemon, path: &str) {
    let waited = wait_for(path, || tunnel(client, host)["path"] == path);
    assert!(waited.is_ok(), "not {path}: {}", tunnel(client, host));
}

#[test]
fn every_pair_of_nats_connects_and_goes_direct_if_it_can() {
    use Nat::*;
    const KINDS: [Nat; 4] = [None, KeepsPorts, RandomPorts, BlocksUdp];
    let mut world = World::new(None, None);
    let relay = world.relay("");
    let mut sites = [KINDS; 2].map(|kinds| kinds.map(|nat| world.internet.add_site(nat).unwrap()));
    let [near, far] =
        sites.each_mut().map(|sites| sites.each_mut().map(|site| site.add_host(1).unwrap()));
    let hosts =
        [0, 1, 2, 3].map(|index| world.hidden(&far[index], &format!("host{index}"), &relay, ""));
    for (index, client_nat) in KINDS.into_iter().enumerate() {
        let client =
            Daemon::start(&world.lab, &near[index], BINARY, &format!("client{index}"), "").unwrap();
        let streams = hosts.each_ref().map(|host| open(&client, &address(host)));
        for ((host, host_nat), stream) in hosts.iter().zip(KINDS).zip(streams) {
            let path = match (client_nat, host_nat) {
                (BlocksUdp, _) => "tcp",
                (_, BlocksUdp)
                | (RandomPorts, KeepsPorts | RandomPorts)
                | (KeepsPorts, RandomPorts) => "relay",
                _ => "direct",
            };
            println!("{client_nat:?} to {host_nat:?}");
            expect_path(&client, host, path);
            transfer(&stream, 1 << 20, || {});
        }
    }
}

#[test]
fn neighbours_find_the_lan_and_firewalled_hosts_find_ipv6() {
    let mut world = World::new(Nat::RandomPorts, Nat::RandomPorts);
    let (relay, neighbour) = (world.relay(""), world.far.add_host(1).unwrap());
    world.near.route_ipv6(&world.lab.client).unwrap();
    world.far.route_ipv6(&world.lab.server).unwrap();
    let host = world.hidden(&world.lab.server, "host", &relay, &Datapath::Xdp.config());
    let neighbour = Daemon::start(&world.lab, &neighbour, BINARY, "neighbour", "").unwrap();
    for (client, peer) in
        [(neighbour, "192.168.1.2:7400"), (world.client(""), "[2001:db8:3::2]:7400")]
    {
        let stream = open(&client, &address(&host));
        expect_path(&client, &host, "direct");
        assert_eq!(tunnel(&client, &host)["peer"], peer);
        transfer(&stream, 1 << 20, || {});
    }
}

#[test]
fn nats_that_track_unasked_packets_are_punched_too() {
    let world = World::new(Nat::KeepsPorts, Nat::KeepsPorts);
    for site in [&world.near, &world.far] {
        site.gateway.run("nft flush chain inet site input").unwrap();
    }
    let (relay, client) = (world.relay(""), world.client(""));
    let host = world.hidden(&world.lab.server, "host", &relay, "");
    let _stream = open(&client, &address(&host));
    expect_path(&client, &host, "direct");
}

#[test]
fn ssh_login_outlasts_a_relay_tcp_and_a_move_of_its_server() {
    let world = World::new(Nat::KeepsPorts, Nat::KeepsPorts);
    let (relay, _sshd) = (world.relay(""), sshd(&world.lab));
    let config = format!("{}workers = 2\n", Datapath::Xdp.config());
    let host = world.hidden(
        &world.lab.server,
        "host",
        &relay,
        &(config.clone() + &service("ssh", "tcp:127.0.0.1:22")),
    );
    let client = world.client(&config);
    let mut ssh = ssh_from(
        &world.lab,
        &format!("ProxyCommand={BINARY} connect {} ssh", address(&host)),
        "cat",
    );
    ssh.env("MINIMALT_SOCKET", &client.socket).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut ssh = ssh.spawn().unwrap();
    let (mut input, mut output) = (ssh.stdin.take().unwrap(), ssh.stdout.take().unwrap());
    let mut echo_during = |change: &dyn Fn(), path: &str| {
        let (sent, mut back) = (random_bytes(4 << 20), vec![0; 4 << 20]);
        std::thread::scope(|scope| {
            scope.spawn(|| input.write_all(&sent).unwrap());
            output.read_exact(&mut back[..1 << 16]).unwrap();
            change();
            output.read_exact(&mut back[1 << 16..]).unwrap();
        });
        assert!(back == sent, "the bytes differ");
        expect_path(&client, &host, path);
    };
    echo_during(&|| {}, "direct");
    echo_during(&|| world.near.block("ip daddr 198.18.3.0/24").unwrap(), "relay");
    echo_during(&|| world.near.block("meta l4proto udp").unwrap(), "tcp");
    echo_during(&|| world.near.unblock().unwrap(), "direct");
    let renumber = || {
        world.far.gateway.run("nft insert rule inet site nat meta nfproto ipv4 oifname wan snat ip to 198.18.3.77").unwrap();
        let moved = "ip addr del 192.168.1.2/25 dev lab0; ip addr add 192.168.1.50/25 dev lab0";
        world.lab.server.run(&format!("{moved}; ip route add default via 192.168.1.1")).unwrap();
    };
    echo_during(&renumber, "direct");
    assert_eq!(tunnel(&client, &host)["peer"], "198.18.3.77:7400");
    drop(input);
    assert!(ssh.wait().unwrap().success());
}
