//! Runs the shell blocks of the guides, in order. All hosts share one folder.

use crate::reach::World;
use crate::stock::{nginx, sshd};
use crate::support::*;
use minimalt_lab::{
    INTERFACE, Lab, Namespace, Nat, Process, SERVER, Sites, Sniffer, output, wait_for,
};
use std::net::Ipv6Addr;
use std::path::Path;
use std::process::Command;

/// Gives ssh the lab's key, and none of this machine's settings.
const PRELUDE: &str = "ssh() { command ssh -F none -i ssh_user -l root -oBatchMode=yes \
                       -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null \"$@\"; }\n";

#[test]
fn every_command_in_the_guides_does_what_it_says() {
    let lab = direct();
    let (_servers, guides) = ([nginx(&lab), sshd(&lab)], include_str!("../../docs/guides.md"));
    follow(&lab, &guides.replace("192.0.2.7", &SERVER.to_string()), |host| {
        if ["laptop", "desk"].contains(&host) { &lab.client } else { &lab.server }
    });
}

#[test]
fn guide_leads_from_two_nats_and_a_relay_to_a_login() {
    let world = World::new(Nat::KeepsPorts, Nat::KeepsPorts);
    let (_sshd, guide) = (sshd(&world.lab), include_str!("../../docs/reach.md"));
    follow(&world.lab, &guide.replace("192.0.2.7", "198.18.1.2"), |host| match host {
        "server" => &world.relay_host,
        "home" => &world.lab.server,
        _ => &world.lab.client,
    });
}

#[test]
fn guide_hides_a_host_behind_a_router_with_a_bridge_a_firewall_and_nat() {
    let sites = Sites::new(1, 1).unwrap();
    let [site, elsewhere] = &sites.sites;
    let bridge = "ip addr flush dev lan0; ip link set lan0 down; ip link set lan0 name port
                  ip link add lan0 type bridge mcast_snooping 0; ip link set port master lan0 up
                  ip link set lan0 up; ip addr add fd01::1/64 dev lan0";
    site.router.run(bridge).unwrap();
    let lab = Lab::between(elsewhere.hosts[0].clone(), site.hosts[0].clone()).unwrap();
    let (_sshd, guide) = (sshd(&lab), include_str!("../../docs/one-time-addresses.md"));
    let namespace_of = |host: &str| match host {
        "router" => &site.router,
        "host" => &lab.server,
        _ => &lab.client,
    };
    let firewall = "nft 'table inet site {
        chain forward { type filter hook forward priority 0; policy drop; ct state { established, related, untracked } accept; }
        chain nat { type nat hook postrouting priority 100; oifname wan0 masquerade; }
    }'";
    let again = format!("# on router\n{firewall}\n```\n```sh\n# on laptop
        ssh -o ProxyCommand=\"minimalt connect $(cat host.address) ssh\" host echo again    # prints: again
        minimalt status | grep path:    # prints: the peer's in 2001:db8:1::/64");
    let sniffer = Sniffer::start(&sites.core, "site1").unwrap();
    follow(&lab, &format!("{guide}```sh\n{again}\n```"), namespace_of);
    let routers_own = "2001:db8:f1::2".parse::<Ipv6Addr>().unwrap().octets();
    let is_masqueraded = |frame: &Vec<u8>| frame[20] == 17 && frame[22..38] == routers_own;
    assert!(!sniffer.stop().iter().any(is_masqueraded));
}

fn follow<'a>(lab: &Lab, guide: &str, namespace_of: impl Fn(&str) -> &'a Namespace) {
    let (mut running, mut checked) = (Vec::new(), 0);
    let path = format!("{}:/usr/sbin:/usr/bin:/bin", Path::new(BINARY).parent().unwrap().display());
    for block in guide.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap()) {
        let block = block.replace("eth0", INTERFACE);
        let host = block.lines().next().unwrap().strip_prefix("# on ").unwrap();
        let namespace = namespace_of(host);
        let shell = |script: &str| -> Command {
            let mut shell = namespace.command("sh");
            shell
                .args(["-ec", &format!("{PRELUDE}{script}")])
                .current_dir(lab.path(""))
                .env_clear();
            shell.env("STATE_DIRECTORY", lab.path(&format!("{host}.state")));
            shell.env("PATH", &path).env("MINIMALT_SOCKET", lab.path(&format!("{host}.sock")));
            shell
        };
        let (background, foreground): (Vec<_>, Vec<_>) =
            block.lines().partition(|line| line.ends_with(" &"));
        let printed = output(&mut shell(&foreground.join("\n"))).unwrap();
        for (_, expected) in block.lines().filter_map(|line| line.split_once("# prints: ")) {
            assert!(printed.contains(expected), "{expected:?} is not in {printed:?}");
            checked += 1;
        }
        for line in background {
            let (line, log) =
                (line.trim_end_matches('&'), lab.path(&format!("{}.log", running.len())));
            let mut process = Process::spawn(&mut shell(&format!("exec {line}")), &log).unwrap();
            let ready = if line.contains("daemon") && block.contains("directory = ") {
                "answers"
            } else if line.contains("daemon") && block.contains("relay = ") {
                "lends"
            } else if line.contains("daemon") && block.contains("access_router = ") {
                "gives addresses"
            } else {
                "\n"
            };
            wait_for(line, || process.has_exited() || process.log().contains(ready)).unwrap();
            assert!(!process.has_exited(), "{}", process.log());
            running.push(process);
        }
    }
    assert_eq!(checked, guide.matches("# prints").count());
}
