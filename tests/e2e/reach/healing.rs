//! Names and addresses that change or come late, and what a failure says.

use super::*;
use minimalt_lab::{PORT, SERVER, output};
use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;

/// The binary, with the lab's `hosts` file for /etc/hosts, and no other source of names.
fn with_hosts_file(lab: &Lab, hosts: &str) -> PathBuf {
    fs::write(lab.path("hosts"), hosts).unwrap();
    fs::write(lab.path("nsswitch"), "hosts: files\n").unwrap();
    let [hosts, nsswitch] = ["hosts", "nsswitch"].map(|name| lab.path(name).display().to_string());
    let mount =
        format!("mount --bind {hosts} /etc/hosts; mount --bind {nsswitch} /etc/nsswitch.conf");
    wrapped_binary(lab, &format!("unshare --mount sh -ec '{mount}; exec \"$@\"' sh"))
}

fn renumber_server(lab: &Lab) {
    let moved = format!("ip addr del {SERVER}/24 dev lab0; ip addr add 10.77.0.50/24 dev lab0");
    lab.server.run(&format!("{moved}; ip route replace 10.0.0.0/8 dev lab0")).unwrap();
}

/// A directory in the client's namespace, and the keys that use it.
fn directory(lab: &Lab, hosts: &[&str]) -> (Daemon, String) {
    let run = |arguments: &[&str]| {
        output(std::process::Command::new(BINARY).current_dir(lab.path("")).args(arguments))
            .unwrap()
    };
    run(&["ca", "init", "ca"]);
    for host in hosts {
        let key = keygen(lab, &format!("{host}.key"));
        fs::write(lab.path(&format!("{host}.cert")), run(&["ca", "sign", "ca", "web.test", &key]))
            .unwrap();
    }
    let (key, trust) = (keygen(lab, "directory.key"), "trust = 'ca/ca.pem'\n");
    let config = format!("key = 'directory.key'\nroles = 'directory'\ndns.resolvers = []\n{trust}");
    let daemon = Daemon::start(lab, &lab.client, BINARY, "directory", &config).unwrap();
    (daemon, format!("{trust}directory = '{key}@10.78.0.2'\n"))
}

fn start_named(lab: &Lab, binary: impl AsRef<std::path::Path>, name: &str, config: &str) -> Daemon {
    let config = format!("key = '{name}.key'\ncertificate = '{name}.cert'\n{config}");
    let host = Daemon::start(lab, &lab.server, binary, name, &config).unwrap();
    let is_registered =
        || host.status()["names"]["directories"][0].get("problem") == Some(&Value::Null);
    wait_for("registration", is_registered).unwrap();
    host
}

#[test]
fn open_connection_follows_a_dns_name() {
    let pair = Pair::direct(Datapath::Xdp);
    let binary = with_hosts_file(&pair.lab, &format!("{SERVER} vm.test\n"));
    let client = Daemon::start(&pair.lab, &pair.lab.client, binary, "named", "").unwrap();
    transfer(&open(&client, &format!("{}@vm.test", pair.server.key)), 4 << 20, || {
        renumber_server(&pair.lab);
        fs::write(pair.lab.path("hosts"), "10.77.0.50 vm.test\n").unwrap();
    });
}

#[test]
fn open_connection_follows_a_record_of_own_addresses_or_of_an_advertised_name() {
    for advertise in ["", "advertise = 'vm.test'\n"] {
        let lab = direct();
        let (echo, (_directory, names)) =
            (Echo::start(lab.path("echo.sock")).unwrap(), directory(&lab, &["web"]));
        lab.server.run("ip -6 addr flush dev lab0").unwrap();
        let binary = with_hosts_file(&lab, &format!("{SERVER} vm.test\n"));
        let _host =
            start_named(&lab, binary, "web", &format!("{names}{advertise}{}", echo.config()));
        let client = Daemon::client(&lab, BINARY, &names).unwrap();
        transfer(&open(&client, "web.test"), 4 << 20, || {
            renumber_server(&lab);
            fs::write(lab.path("hosts"), "10.77.0.50 vm.test\n").unwrap();
        });
    }
}

#[test]
fn callers_of_a_shared_name_fail_over_and_new_ones_skip_the_dead_host() {
    let lab = direct();
    let (echo, (_directory, names)) =
        (Echo::start(lab.path("echo.sock")).unwrap(), directory(&lab, &["a", "b"]));
    let mut hosts = [("a", 1), ("b", 2)].map(|(name, port)| {
        start_named(&lab, BINARY, name, &format!("listen = ':740{port}'\n{names}{}", echo.config()))
    });
    let client = Daemon::client(&lab, BINARY, &format!("connect_timeout = '1h'\n{names}")).unwrap();
    let call = |client: &Daemon| read_line(&mut client.api("CONNECT web.test echo\n").unwrap());
    let first = call(&client);
    hosts.sort_by_key(|host| host.status()["key"] != field(&first, "server"));
    hosts[0].process.kill();
    // The request that has left for the dead host cannot be sent again.
    assert!(call(&client).starts_with("ERR unknown-outcome"));
    assert_eq!(hosts[1].status()["key"], field(&call(&client), "server"));
    for index in 0..4 {
        let fresh =
            Daemon::start(&lab, &lab.client, BINARY, &format!("fresh{index}"), &names).unwrap();
        assert_eq!(hosts[1].status()["key"], field(&call(&fresh), "server"));
    }
}

#[test]
fn client_takes_a_new_port_when_its_own_is_stuck() {
    let pair = Pair::routed(Datapath::Udp);
    transfer(&pair.open(""), 4 << 20, || {
        let port =
            pair.client.status()["listen"].as_str().unwrap().rsplit(':').next().unwrap().to_owned();
        let chain =
            format!("chain c {{ type filter hook forward priority 0; udp sport {port} drop; }}");
        pair.lab.router().run(&format!("nft 'table inet stuck {{ {chain}; }}'")).unwrap();
    });
}

#[test]
fn daemon_starts_before_its_addresses_and_names_exist_and_follows_a_target_that_moves() {
    let lab = direct();
    let binary = with_hosts_file(&lab, "");
    let late = "listen = '10.77.0.50'\nlisten_tcp = '10.77.0.50'\nmetrics = 'own.test'\n";
    keygen(&lab, "late.key");
    let config = format!("key = 'late.key'\n{late}{}", service("db", "tcp:db.test:5432"));
    let host = Daemon::start(&lab, &lab.server, binary, "late", &config).unwrap();
    lab.server.run("ip addr add 10.77.0.50/24 dev lab0").unwrap();
    let client = Daemon::client(&lab, BINARY, "").unwrap();
    let call = || read_line(&mut client.api(format!("CONNECT {} db\n", address(&host))).unwrap());
    assert!(call().contains("could not reach the service"));
    for ip in ["127.0.0.2", "127.0.0.3"] {
        let _target = lab.server.enter(|| TcpListener::bind((ip, 5432))).unwrap();
        fs::write(lab.path("hosts"), format!("{ip} db.test\n127.0.0.1 own.test\n")).unwrap();
        wait_for("the target", || call().starts_with("OK")).unwrap();
    }
    wait_for("the metrics", || {
        lab.server.enter(|| std::net::TcpStream::connect("127.0.0.1:9740")).is_ok()
    })
    .unwrap();
}

#[test]
fn failure_names_each_address_and_what_was_seen_there() {
    let lab = direct();
    let (_directory, names) = directory(&lab, &["web"]);
    let _host = start_named(
        &lab,
        BINARY,
        "web",
        &format!("advertise = ['{SERVER}:9', '10.77.0.99']\n{names}"),
    );
    let client = Daemon::client(&lab, BINARY, &format!("connect_timeout = '3s'\n{names}")).unwrap();
    let tried = [
        "10.77.0.1:9 (UDP: port closed; TCP: port closed)",
        "10.77.0.99:7400 (UDP: no answer; TCP: no answer)",
    ];
    expect_error(&mut client.cli(&["connect", "web.test", "echo"]), &tried);
    let error = expect_error(&mut client.cli(&["lookup", "web.test"]), &tried);
    assert!(error.contains("the directory 10.78.0.2:7400 has web.test as"), "{error}");

    lab.client.run("ip link set lab0 mtu 1124").unwrap();
    let host = format!("{}@{SERVER}:{PORT}", keygen(&lab, "other.key"));
    expect_error(&mut client.cli(&["ping", &host]), &["the MTU is 1124, and must be 1228"]);
}
