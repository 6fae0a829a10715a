//! What an observer of the outside link sees.

use super::*;
use crate::classifier::{Labelled, naive_bayes, nearest_neighbour, number};
use crate::stock::{SSH_SERVICE, curl, nginx, service, ssh_from, sshd};
use minimalt_lab::output;
use std::fs;
use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const HOSTS: usize = 3;

fn exchange(stream: &UnixStream, sent: &[u8]) {
    let mut received = vec![0; sent.len()];
    std::thread::scope(|scope| {
        scope.spawn(move || { stream }.write_all(sent).unwrap());
        { stream }.read_exact(&mut received).unwrap();
    });
    assert!(received == sent);
}

#[test]
fn capture_shows_no_address_twice_and_none_that_is_a_hosts_own() {
    let packets = std::env::var("CAPTURE_PACKETS").map_or(100_000, |count| count.parse().unwrap());
    let services = format!("{SSH_SERVICE}{}", service("web", "tcp:127.0.0.1:80"));
    let world = World::start(Sites::new(HOSTS, 1).unwrap(), [true; 2], &services);
    let (lab, [near, far]) = (&world.sites.lab, &world.hosts);
    let (_servers, file) = ([sshd(lab), nginx(lab)], random_bytes(8 << 20));
    fs::write(lab.path("file"), &file).unwrap();
    let server = far[0].address();
    let _forward =
        near[1].background(&["forward", "tcp:127.0.0.1:80", &server, "web"], "forwarding").unwrap();
    let pairs =
        [(&near[0], &far[0]), (&near[1], &far[0]), (&near[2], &far[1]), (&far[2], &near[2])];
    let streams = pairs.map(|(client, server)| open(client, server));

    let (sniffer, is_done) = (world.sniff(), AtomicBool::new(false));
    let by_ssh = || {
        let proxy = format!("ProxyCommand={BINARY} connect {server} ssh");
        let mut ssh = ssh_from(lab, &proxy, &format!("cat {}", lab.path("file").display()));
        assert!(ssh.env("MINIMALT_SOCKET", &near[0].socket).output().unwrap().stdout == file);
    };
    let by_curl = || {
        let mut curl = curl(&world.sites.sites[0].hosts[1], &["http://127.0.0.1/file"]);
        assert!(curl.output().unwrap().stdout == file);
    };
    let loads: [&(dyn Fn() + Sync); 4] =
        [&by_ssh, &by_curl, &|| exchange(&streams[2], &file), &|| exchange(&streams[3], &file)];
    std::thread::scope(|scope| {
        let repeat = |load: &(dyn Fn() + Sync)| {
            while !is_done.load(Relaxed) {
                load()
            }
        };
        let threads = loads.map(|load| scope.spawn(move || repeat(load)));
        let mut rekeyed = false;
        while sniffer.count() < packets && !threads.iter().any(|it| it.is_finished()) {
            if sniffer.count() > packets / 2 && !std::mem::replace(&mut rekeyed, true) {
                near.iter().for_each(|host| drop(output(&mut host.cli(&["rekey"]))));
            }
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
        is_done.store(true, Relaxed);
    });

    let frames = sniffer.stop();
    check_no_own_address(&frames, &[1, 2]);
    assert!(check_no_repeat(&frames) > 2 * packets * 98 / 100);
    // Only a stall of a second, as a busy machine can have, makes a tunnel set itself up again.
    let shown = frames.iter().filter(|frame| carries(frame, UDP) && !has_token(frame)).count();
    println!("{} packets, of which {shown} show an ID", frames.len());
    assert!(shown < packets / 100);
    assert!(shown > 0 || [0, 1].map(|site| world.routed(site, "dropped_invalid")) == [0; 2]);
}

/// Each field of the IPv6, UDP and MinimaLT headers except the lengths, an address's sum, and the
/// two addresses' last bytes together.
fn fields(frame: &[u8]) -> Vec<u64> {
    let ranges =
        [14..18, 21..22, 22..30, 30..38, 38..46, 46..54, 54..56, 56..58, 60..62, 62..70, 70..78];
    let sums = addresses(frame).map(|it| it.segments().map(u64::from).iter().sum::<u64>() % 0xffff);
    let pair = number(&[&frame[34..38], &frame[50..54]].concat());
    ranges.into_iter().map(|range| number(&frame[range])).chain(sums).chain([pair]).collect()
}

/// The same number of outward packets from each of nine flows, in no order. A flow's class is
/// three times its sender's number and its receiver's.
fn observe(has_routers: bool) -> Vec<Labelled> {
    const EACH: usize = 200;
    let world = World::start(
        Sites::new(HOSTS, 1).unwrap(),
        [has_routers; 2],
        "one_time_ids = true\npad_packets = true",
    );
    let [near, far] = &world.hosts;
    let streams = Vec::from_iter(
        near.iter().flat_map(|client| far.iter().map(|server| open(client, server))),
    );
    let insides =
        world.sites.sites.each_ref().map(|site| Sniffer::start(&site.switch, "uplink").unwrap());
    let outside = world.sniff();
    (0..EACH).for_each(|_| streams.iter().for_each(check_still_echoes));

    // The truth is on the inside links, where the same token has a host's own address.
    let [near, far] = insides.map(Sniffer::stop);
    let [senders, receivers] = [(near, 0, 0xfd01), (far, 1, 0xfd02)].map(|(frames, end, site)| {
        let own = frames
            .into_iter()
            .filter(|it| has_token(it) && addresses(it)[end].segments()[0] == site);
        HashMap::<_, _>::from_iter(
            own.map(|it| (it[62..78].to_vec(), usize::from(addresses(&it)[end].segments()[7]))),
        )
    });
    let mut flows = vec![Vec::new(); HOSTS * HOSTS];
    for frame in outside.stop().iter().filter(|frame| has_token(frame)) {
        if let Some((sender, receiver)) =
            senders.get(&frame[62..78]).zip(receivers.get(&frame[62..78]))
        {
            let flow = (sender - 2) * HOSTS + receiver - 2;
            flows[flow].push((flow, fields(frame)));
        }
    }
    let mut packets = Vec::from_iter(flows.iter().flat_map(|flow| flow[..EACH].to_vec()));
    fastrand::shuffle(&mut packets);
    packets
}

#[test]
fn classifiers_sort_by_flow_and_host_only_without_the_routers() {
    for has_routers in [false, true] {
        let packets = observe(has_routers);
        let questions =
            [("flow", HOSTS * HOSTS, 1), ("sender", HOSTS, HOSTS), ("receiver", HOSTS, 1)];
        for (name, classes, divisor) in questions {
            let packets = Vec::from_iter(
                packets.iter().map(|(flow, fields)| (flow / divisor % classes, fields.clone())),
            );
            let (best, chance) = (
                naive_bayes(&packets, classes).max(nearest_neighbour(&packets)),
                1.0 / classes as f64,
            );
            println!("routers: {has_routers}, by {name}: {best:.3}, where chance is {chance:.3}");
            // A standard deviation is at most 0.016.
            assert!(
                if has_routers { best < chance + 0.075 } else { best > 0.85 },
                "{name}: {best}"
            );
        }
    }
}

#[test]
fn one_side_alone_hides_its_hosts_as_caller_and_as_server() {
    let world = World::start(Sites::new(2, 1).unwrap(), [true, false], "one_time_ids = true");
    let [near, far] = &world.hosts;
    let streams =
        [0, 1].map(|index| [open(&near[index], &far[index]), open(&far[index], &near[index])]);
    let sniffer = world.sniff();
    streams.as_flattened().iter().for_each(|stream| transfer(stream, 1 << 20, || {}));
    let frames = sniffer.stop();
    check_no_own_address(&frames, &[1]);
    assert!(check_no_repeat(&frames) > 5000);
    let tunnel = &far[0].status()["tunnels"][0];
    assert!(tunnel["one_time_addresses"] == true && tunnel["peer_prefix"] == "2001:db8:1::/64");
    assert!(far[0].count("gate/steered_stray") < 100, "the gate does not know the prefix");
}

#[test]
fn peer_without_one_time_ids_sees_an_address_for_each_tunnel_and_never_the_hosts_own() {
    let world = World::start(
        Sites::new(1, 1).unwrap(),
        [true, false],
        "puzzle = { mode = 'always', bits = 4 }",
    );
    let (sniffer, [hidden, plain]) = (world.sniff(), world.hosts.each_ref().map(|site| &site[0]));
    let streams = [open(hidden, plain), open(plain, hidden)];
    let rekey = || [hidden, plain].iter().for_each(|host| drop(output(&mut host.cli(&["rekey"]))));
    streams.iter().for_each(|stream| transfer(stream, 4 << 20, rekey));
    let frames = sniffer.stop();
    check_no_own_address(&frames, &[1]);
    assert!(!frames.iter().any(|frame| has_token(frame)));
    assert!([hidden, plain].iter().all(|host| host.count("gate/puzzles_solved") > 0));
    assert_eq!(plain.status()["tunnels"][0]["one_time_addresses"], false);
}
