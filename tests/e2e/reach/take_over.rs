use super::*;

#[test]
fn relayed_and_tcp_connections_outlive_a_take_over_of_each_daemon() {
    for (nat, path) in [(Nat::RandomPorts, "relay"), (Nat::BlocksUdp, "tcp")] {
        let world = World::new(nat, nat);
        let mut relay = world.relay("");
        let (mut host, mut client) =
            (world.hidden(&world.lab.server, "host", &relay, ""), world.client(""));
        let (lent, quiet) = (address(&host), open(&client, &address(&host)));
        let tcp_connections = || {
            world.relay_host.run("ss -Htn state established | awk '{ print $4 }' | sort").unwrap()
        };
        let (busy, before) = (open(&client, &lent), tcp_connections());
        transfer(&busy, 2 << 20, || {
            [&mut relay, &mut host, &mut client]
                .into_iter()
                .for_each(|daemon| daemon.take_over().unwrap());
        });
        check_still_echoes(&quiet);
        check_echo(&client, &lent, "tunnel=own");
        expect_path(&client, &host, path);
        assert_eq!(address(&host), lent);
        assert!(path != "tcp" || before.lines().all(|peer| tcp_connections().contains(peer)));
    }
}
