use super::*;
use minimalt_lab::{Captured, Datapath, Faults, PORT};
use std::time::Duration;

/// Flights of packets from the client before the first that goes to `port`. Each is answered
/// before the next leaves, so each is a round trip.
fn round_trips_before(port: u16, capture: &[Captured], delay: Duration) -> usize {
    let sent: Vec<_> = capture.iter().filter(|packet| packet.to_server).collect();
    let request = sent.iter().position(|packet| packet.to.port() == port).unwrap();
    let slot = minimalt_proto::wire::header::FirstFields::read(&sent[request].payload).slot;
    assert_ne!(slot, minimalt_proto::wire::header::LONG_TERM_SLOT, "it is only a probe");
    sent[..=request].windows(2).filter(|pair| pair[1].time - pair[0].time > delay).count()
}

#[test]
fn unknown_name_costs_one_round_trip_and_a_known_one_none() {
    let (world, delay) = (World::new(Lab::routed(1).unwrap()), Duration::from_millis(50));
    world.lab.hop().set(Faults { delay, ..Faults::default() });
    let (directory, using) = (world.directory(0, NO_DNS), world.using(&[0]));
    let (web, client) = (world.host("web", PORT, &using), world.client(&using));
    wait_until_registered(&directory, 1);
    wait_for("the lookup tunnel", || {
        client.status()["names"]["directories"][0]["problem"].is_null()
    })
    .unwrap();
    for (name, round_trips) in [(WEB, 1), ("WEB.Example.ORG.", 0)] {
        let quiet = || {
            world.lab.hop().start_capture();
            std::thread::sleep(8 * delay);
            world.lab.hop().captured().is_empty()
        };
        wait_for("silence", quiet).unwrap();
        check_echo(&client, name, "tunnel=own");
        assert_eq!(
            round_trips_before(PORT, &world.lab.hop().captured(), delay),
            round_trips,
            "{name}"
        );
    }
    assert_eq!((client.count("names/lookups"), web.count("counters/probes_answered")), (1, 0));
    let shown = output(&mut client.cli(&["lookup", WEB])).unwrap();
    assert!(shown.contains(&web.key) && shown.contains("10.77.0.1:7500"), "{shown}");
}

#[test]
fn directory_may_be_down_at_boot_die_and_restart_empty() {
    let world = World::new(direct());
    let using = world.using(&[0]);
    let (web, client) = (
        world.host("web", PORT, &format!("{using}ephemeral_interval = '2s'")),
        world.client(&using),
    );
    let _mail = world.host("mail", PORT + 1, &using);
    let answer = answer_to(&client, &format!("CONNECT {WEB} echo"));
    assert!(answer.starts_with("ERR timeout") && answer.contains("10.77.0.1:7500"), "{answer}");

    let mut directory = world.directory(0, NO_DNS);
    let reaches = |name| answer_to(&client, &format!("CONNECT {name} echo")).starts_with("OK");
    wait_for("the name to work", || reaches(WEB)).unwrap();

    directory.process.kill();
    let mut keys = std::collections::HashSet::new();
    wait_for("every key in the cached record to be erased", || {
        check_echo(&client, WEB, "tunnel=own");
        keys.insert(
            field(&answer_to(&client, &format!("LOOKUP {}", web.host())), "ephemeral").to_owned(),
        );
        keys.len() > 3
    })
    .unwrap();

    directory.restart().unwrap();
    wait_until_registered(&directory, 2);
    wait_for("a new name to work", || reaches("mail.example.org")).unwrap();
    check_echo(&client, WEB, "tunnel=own");
}

#[test]
fn dead_directory_and_dead_address_are_passed_over() {
    let world = World::new(direct());
    let (second, using) = (world.directory(1, NO_DNS), world.using(&[0, 1]));
    let advertise =
        format!("advertise = ['{SERVER}:9', '{SERVER}:{PORT}']\n{}", Datapath::Xdp.config());
    let (_web, client) =
        (world.host("web", PORT, &format!("{using}{advertise}")), world.client(&using));
    wait_until_registered(&second, 1);
    check_echo(&client, WEB, "");
    assert_eq!(world.echo.callers(), 1);
}

#[test]
fn lookups_are_merged_and_misses_remembered() {
    let world = World::new(Lab::routed(1).unwrap());
    let (directory, using) = (world.directory(0, NO_DNS), world.using(&[0]));
    let _web = world.host("web", PORT, &using);
    let client = world.client(&format!("{using}[host.site]\naddress = '{WEB}'"));
    wait_until_registered(&directory, 1);
    world.lab.hop().set(Faults { delay: Duration::from_millis(50), ..Faults::default() });
    for (name, verdict) in [("site", "OK"), ("nobody.example.org", "ERR not-found")] {
        let before = directory.count("names/directory/requests");
        let callers = [(); 20].map(|()| client.api(format!("CONNECT {name} echo\n")).unwrap());
        for mut caller in callers {
            assert!(read_line(&mut caller).starts_with(verdict));
        }
        assert!(answer_to(&client, &format!("CONNECT {name} echo")).starts_with(verdict));
        assert_eq!(directory.count("names/directory/requests"), before + 1);
    }
}

#[test]
fn absence_is_certain_only_when_every_directory_has_settled_and_says_so() {
    let world = World::new(direct());
    let (directory, client) = (world.directory(0, NO_DNS), world.client(&world.using(&[0])));
    let resolve = |name: &str| answer_to(&client, &format!("RESOLVE {name}"));
    wait_for("certainty", || resolve("nobody.example.org") == "OK known=no").unwrap();
    assert_eq!(resolve("10.1.2.3"), "OK known=no");

    directory.edit_config(|text| text.replace("'1s'", "'60s'")).unwrap();
    directory.reload().unwrap();
    assert!(resolve("other.example.org").contains("only just started"));
}

#[test]
fn host_with_a_new_key_replaces_its_record_and_a_directory_can_name_itself() {
    let world = World::new(direct());
    let (directory, using) = (world.directory(0, NO_DNS), world.using(&[0]));
    let old = world.host("web", PORT, &using);
    wait_until_registered(&directory, 1);
    drop(old);
    world.write("new.cert", world.run(&["ca", "sign", "ca", WEB, &world.key("new")]));
    let new = world.host("new", PORT + 1, &using);
    wait_for("the new record", || new.status()["names"]["directories"][0]["problem"].is_null())
        .unwrap();
    assert_eq!(field(&answer_to(&directory, &format!("CONNECT {WEB} echo")), "server"), new.key);

    let alone = world.host("alone", PORT + 2, &format!("roles = ['directory']\n{NO_DNS}"));
    wait_until_registered(&alone, 1);
    check_echo(&alone, "alone.example.org", "");
}

#[test]
fn no_spelling_of_an_aliased_address_is_called_unknown() {
    let world = World::new(direct());
    let alias = |name| format!("[host.'{name}']\naddress = '{}@{SERVER}'\n", world.key("web"));
    let client = world.client(&(alias("fd77:0::1") + &alias("10.0.0.5")));
    for name in
        ["fd77::1", "[FD77::1]", "::ffff:10.0.0.5", "10.5", "167772165", "012.0.0.5", "0xa000005"]
    {
        assert_ne!(answer_to(&client, &format!("RESOLVE {name}")), "OK known=no", "{name}");
    }
}

#[test]
fn directory_made_by_a_reload_is_unsure_at_first_and_its_allow_list_is_for_registering() {
    let world = World::new(direct());
    let config = format!(
        "register_interval = '2s'\n{NO_DNS}[service.'minimalt.directory']\nallow = ['{}']",
        world.key("web")
    );
    let directory = world.keyed(&world.lab.server, "directory0", DIRECTORY_PORT, &config);
    let using = world.using(&[0]);
    let (_web, mail) = (world.host("web", PORT, &using), world.host("mail", PORT + 1, &using));
    wait_for("it to have run a while", || directory.count("uptime_s") > 4).unwrap();
    directory.edit_config(|text| format!("roles = ['directory']\n{text}")).unwrap();
    directory.reload().unwrap();
    assert!(answer_to(&directory, "RESOLVE nobody.example.org").contains("only just started"));
    wait_until_registered(&directory, 1);
    expect_log(&mail, &["does not allow"]);
    check_echo(&world.client(&using), WEB, "");
}

#[test]
fn directory_without_a_route_is_reported() {
    let world = World::new(direct());
    world.lab.client.run("ip route del 10.0.0.0/8").unwrap();
    let client = world.client(&world.using(&[0]));
    wait_for("the first attempt", || client.process.log().contains("the directory")).unwrap();
    assert!(client.status()["names"]["directories"][0]["problem"].to_string().contains("no route"));
}
