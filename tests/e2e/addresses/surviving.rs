//! Loss, restarts, firewalls and floods.

use super::*;
use minimalt_lab::{Signal, shaped_packet, udp_frame};
use minimalt_proto::wire::header::{Header, Kind};
use std::net::SocketAddr;

#[test]
fn tunnels_outlive_restarts_and_take_overs_of_routers_and_hosts_and_show_no_own_address() {
    let mut world = World::hidden(1);
    let (sniffer, contact) = (world.sniff(), world.hosts[1][0].address());
    let connect = |world: &World| {
        [open(&world.hosts[0][0], &world.hosts[1][0]), open(&world.hosts[1][0], &world.hosts[0][0])]
    };
    let changes: [fn(&mut World); 5] = [
        |world| world.routers[0].as_mut().unwrap().restart().unwrap(),
        |world| world.routers[1].as_mut().unwrap().restart().unwrap(),
        |world| {
            world.routers.iter_mut().flatten().for_each(|it| it.process.signal(Signal::SIGTERM));
            world.routers.iter_mut().flatten().for_each(|it| drop(it.process.wait()));
            world.routers.iter_mut().flatten().for_each(|it| it.restart().unwrap());
        },
        |world| world.routers[0].as_mut().unwrap().take_over().unwrap(),
        |world| world.hosts[1][0].take_over().unwrap(),
    ];
    for change in changes {
        let [busy, idle] = connect(&world);
        transfer(&busy, 8 << 20, || change(&mut world));
        check_still_echoes(&idle);
    }
    assert_eq!((world.hosts[1][0].address(), world.echo.callers()), (contact, 10));
    let frames = sniffer.stop();
    check_no_own_address(&frames, &[1, 2]);
    assert!(check_no_repeat(&frames) > 100_000);
}

#[test]
fn transfer_is_whole_with_several_queues_loss_and_offloaded_checksums() {
    let sites = Sites::new(2, 4).unwrap();
    sites.core.run("nft 'table inet lossy { chain forward { type filter hook forward priority 0; numgen random mod 100 < 5 drop; }; }'").unwrap();
    let site = &sites.sites[0];
    site.router.run("nft 'table inet lossy { chain output { type filter hook output priority 0; udp sport 7400 numgen random mod 100 < 10 drop; }; }'").unwrap();
    // The second host's checksums reach the router unfinished.
    site.hosts[1].run("ethtool -K lab0 tx on").unwrap();
    site.switch.run("ethtool -K uplink tx on").unwrap();
    let world = World::start(sites, [true; 2], "workers = 2");
    let sniffer = world.sniff();
    (0..2).for_each(|index| {
        transfer(&open(&world.hosts[0][index], &world.hosts[1][index]), 8 << 20, || {})
    });
    let frames = sniffer.stop();
    check_no_own_address(&frames, &[1, 2]);
    assert!(check_no_repeat(&frames) > 40_000);
}

#[test]
fn forged_and_misused_addresses_reach_no_host_and_cost_the_router_no_memory() {
    const FLOOD: u64 = 100_000;
    let world = World::hidden(2);
    let (sniffer, stream) = (world.sniff(), open(&world.hosts[1][0], &world.hosts[0][0]));
    let seen = sniffer.stop();
    let is_inward = |frame: &&Vec<u8>| addresses(frame)[1].segments()[2] == 1;
    let [inward, outward] = [true, false].map(|way| {
        seen.iter().filter(|it| has_token(it)).rfind(|it| is_inward(it) == way).unwrap()
    });
    let endpoint = |frame: &[u8], end: usize| {
        SocketAddr::from((
            addresses(frame)[end],
            u16::from_be_bytes([frame[54 + 2 * end], frame[55 + 2 * end]]),
        ))
    };
    let (granted, source, from) = (endpoint(inward, 1), endpoint(outward, 0), endpoint(inward, 0));
    let id =
        Header::parse(&seen.iter().find(|it| carries(it, UDP)).unwrap()[62..].repeat(20)[..1200])
            .unwrap()
            .id;

    let (site, router) = (&world.sites.sites[0], world.router(0));
    let (socket, mac) = (
        world.sites.core.frame_socket("site1").unwrap(),
        site.router.link_address("wan0").unwrap(),
    );
    let (mut sent, inside) = (0, Sniffer::start(&site.switch, "uplink").unwrap());
    let mut send = |to, payload: &[u8]| {
        let mut frame = udp_frame(from, to, payload);
        frame[..6].copy_from_slice(&mac.addr().unwrap());
        while socket.send(&frame).is_err() {}
        sent += 1;
        if sent % 200 == 0 {
            wait_for("the router", || world.routed(0, "dropped_invalid") + 100 >= sent).unwrap();
        }
        sent
    };
    // Nothing else on the link is this long.
    let marked = |start: &[u8]| [start, &[0; 777][start.len()..]].concat();
    let memory = router.process.memory();
    for _ in 0..FLOOD {
        let address = Ipv6Addr::from_bits(0x2001_0db8_0001 << 80 | u128::from(fastrand::u64(..)));
        let port = if fastrand::u8(..) < 32 { 7400 } else { fastrand::u16(1..) };
        send((address, port).into(), &marked(&random_bytes(16)));
    }
    // Each bit of a real address and of its port, and then its token, changed.
    let (token, SocketAddr::V6(real)) = (&inward[62..78], granted) else { panic!("it is IPv6") };
    (0..64).for_each(|bit| {
        _ = send(
            (Ipv6Addr::from_bits(real.ip().to_bits() ^ 1 << bit), real.port()).into(),
            &marked(token),
        )
    });
    (0..16).for_each(|bit| _ = send((*real.ip(), real.port() ^ 1 << bit).into(), &marked(token)));
    send(granted, &marked(&outward[62..78]));
    // A caller that could reach a captured address would learn whose it is.
    for kind in [Kind::First, Kind::ToServer, Kind::ToClient] {
        [granted, source].iter().for_each(|to| _ = send(*to, &shaped_packet(kind, id, 777)));
    }
    let total = send(source, &marked(token));
    wait_for("every drop to be counted", || world.routed(0, "dropped_invalid") >= total).unwrap();

    check_still_echoes(&stream);
    let has_passed = |frame: &Vec<u8>| carries(frame, UDP) && frame[58..60] == 785u16.to_be_bytes();
    assert!(!inside.stop().iter().any(has_passed));
    assert!(router.process.memory() < memory + (2 << 20));
    assert_eq!(super::operating::entries(&world, "mlt_hosts"), 2);
}
