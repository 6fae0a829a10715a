//! Packets grow to what both links and the path between them carry.

use crate::support::*;
use minimalt_lab::{Datapath, Faults, INTERFACE, Lab, wait_for};

on_both_datapaths!(packets_use_a_jumbo_link_and_shrink_with_it, path_between_jumbo_links_is_probed);

fn set_mtu(lab: &Lab, mtu: u32) {
    for end in [&lab.client, &lab.server] {
        end.run(&format!("ip link set {INTERFACE} mtu {mtu}")).unwrap();
    }
}

fn transfer_until(pair: &Pair, suits: impl Fn(u64) -> bool) {
    wait_for("both ends' packet size", || {
        pair.transfer(2 << 20);
        [&pair.client, &pair.server].iter().all(|daemon| suits(daemon.count("tunnels/0/mtu")))
    })
    .unwrap();
}

fn packets_use_a_jumbo_link_and_shrink_with_it(datapath: Datapath) {
    let lab = direct();
    set_mtu(&lab, 9001);
    let pair = Pair::start(lab, datapath, "", "");
    transfer_until(&pair, |size| size > 8900);
    assert_eq!(pair.server.count("counters/received_udp") == 0, datapath == Datapath::Xdp);
    transfer(&pair.open(""), 4 << 20, || set_mtu(&pair.lab, 1500));
    transfer_until(&pair, |size| size <= 1472);
    set_mtu(&pair.lab, 9000);
    transfer_until(&pair, |size| size > 8900);
}

fn path_between_jumbo_links_is_probed(datapath: Datapath) {
    let lab = Lab::routed(1).unwrap();
    set_mtu(&lab, 9000);
    lab.hop().set(Faults { mtu: Some(1500), ..Faults::default() });
    let pair = Pair::start(lab, datapath, "", "");
    transfer_until(&pair, |size| (1400..=1472).contains(&size));
    pair.transfer(4 << 20);
}

#[test]
fn probe_that_a_router_drops_takes_no_data_with_it() {
    let lab = Lab::routed(1).unwrap();
    set_mtu(&lab, 9000);
    // As from a container or a guest, the router gets each GSO batch whole, and drops it whole.
    lab.router().run("ip link set near0 mtu 9000").unwrap();
    lab.client.run(&format!("ethtool -K {INTERFACE} tx on gso on tx-udp-segmentation on")).unwrap();
    let pair = Pair::start(lab, Datapath::Udp, "", "");
    (0..100).for_each(|_| pair.transfer(20_000));
    assert_eq!(pair.client.count("tunnels/0/mtu"), 1472);
    // A busy host may time a few out. Each probe that took one along would restart the search.
    assert!(pair.client.count("counters/data_frames_lost") < 200);
}
