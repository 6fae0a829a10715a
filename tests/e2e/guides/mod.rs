//! Runs the commands of the README, of the guides, and at the start of each other page.

mod terminal;

use crate::reach::World;
use crate::stock::{nginx, sshd};
use crate::support::*;
use minimalt_lab::{Lab, Namespace, Nat, SERVER, Sites, Sniffer};
use std::fs;
use std::net::Ipv6Addr;
use terminal::{Terminals, blocks};

const DOCS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs");
/// Other tests follow the first three. The rest start with cargo, or with a program.
const NOT_REPLAYED: [&str; 8] = [
    "guides",
    "one-time-addresses",
    "reach",
    "architecture",
    "install",
    "library",
    "performance",
    "proofs",
];

fn in_lab(page: &str) -> String {
    page.replace("192.0.2.7", &SERVER.to_string())
}

fn two_hosts(lab: &Lab) -> Terminals<'_> {
    Terminals::new(
        lab,
        |host| if ["laptop", "desk"].contains(&host) { &lab.client } else { &lab.server },
    )
}

fn follow<'a>(lab: &'a Lab, guide: &str, namespace_of: impl Fn(&str) -> &'a Namespace + 'a) {
    Terminals::new(lab, namespace_of).follow(guide);
}

#[test]
fn readme_reaches_a_host_in_two_commands() {
    let (lab, readme) = (direct(), in_lab(include_str!("../../../README.md")));
    let (_sshd, mut terminals) = (sshd(&lab), two_hosts(&lab));
    terminals.has_daemons = false;
    terminals.replay(blocks(&readme, "console").next().unwrap());
}

#[test]
fn each_page_starts_with_commands_that_print_what_it_shows() {
    let guides = in_lab(include_str!("../../../docs/guides.md"));
    let first_guide = guides.split("\n## ").nth(1).unwrap();
    for file in fs::read_dir(DOCS).unwrap().map(|file| file.unwrap().path()) {
        let name = file.file_name().unwrap().to_str().unwrap().strip_suffix(".md");
        let Some(name) = name.filter(|name| !NOT_REPLAYED.contains(name)) else { continue };
        let (lab, page) = (direct(), in_lab(&fs::read_to_string(&file).unwrap()));
        let opening = page.split("\n## ").next().unwrap();
        // An opening may give lines to add to both hosts' configuration.
        let added = String::from_iter(blocks(opening, "toml"));
        let (_sshd, mut terminals) = (sshd(&lab), two_hosts(&lab));
        terminals.follow(&first_guide.replace("<<END\n", &format!("<<END\n{added}")));
        terminals.replay(blocks(opening, "console").next().expect(name));
    }
}

#[test]
fn every_command_in_the_guides_does_what_it_says() {
    let lab = direct();
    let (_servers, guides) = ([nginx(&lab), sshd(&lab)], include_str!("../../../docs/guides.md"));
    two_hosts(&lab).follow(&in_lab(guides));
}

#[test]
fn guide_leads_from_two_nats_and_a_relay_to_a_login() {
    let world = World::new(Nat::KeepsPorts, Nat::KeepsPorts);
    let (_sshd, guide) = (sshd(&world.lab), include_str!("../../../docs/reach.md"));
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
    let (_sshd, guide) = (sshd(&lab), include_str!("../../../docs/one-time-addresses.md"));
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
