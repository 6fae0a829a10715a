//! Stock programs, and every way that packets can travel.

use crate::stock;
use crate::support::*;
use minimalt_lab::{
    CLIENT, Daemon, Datapath, Echo, Lab, Offloads, PORT, Process, SERVER_V6, output, wait_for,
};
use std::io::Write;

on_both_datapaths!(
    curl_fetches_a_gigabyte_from_nginx,
    ssh_logs_in_through_connect,
    python_is_a_client_and_a_service,
    both_box_versions_carry_data,
    ipv6_carries_data,
);

fn curl_fetches_a_gigabyte_from_nginx(datapath: Datapath) {
    let pair = Pair::start(
        direct(),
        datapath,
        "",
        "[service.web]\nto = 'tcp:127.0.0.1:80'\nallow = ['anyone']",
    );
    let mut file = std::fs::File::create(pair.lab.path("large")).unwrap();
    (0..1024).for_each(|_| file.write_all(&random_bytes(1 << 20)).unwrap());
    let _nginx = stock::nginx(&pair.lab);
    let _forward = pair
        .client
        .background(&["forward", "tcp:127.0.0.1:8080", &pair.server.host(), "web"], "forwarding")
        .unwrap();

    let fetched = pair
        .lab
        .client
        .run("curl -sS --noproxy '*' -m 300 http://127.0.0.1:8080/large | sha256sum")
        .unwrap();
    assert_eq!(
        fetched,
        pair.lab.server.run(&format!("sha256sum < {}", pair.lab.path("large").display())).unwrap()
    );
    let by_xdp = pair.client.count("counters/received_xdp");
    assert_eq!(by_xdp > 700_000, datapath == Datapath::Xdp, "{by_xdp} packets came by AF_XDP");
}

fn ssh_logs_in_through_connect(datapath: Datapath) {
    let pair = Pair::start(direct(), datapath, "", stock::SSH_SERVICE);
    let _sshd = stock::sshd(&pair.lab);
    assert_eq!(output(&mut stock::ssh(&pair, "echo $((6 * 7))")).unwrap(), "42\n");
    wait_for("the connection to end", || pair.server.count("connections") == 0).unwrap();
}

fn python_is_a_client_and_a_service(datapath: Datapath) {
    let pair = Pair::direct(datapath);
    let python = |daemon: &Daemon| {
        let mut command = pair.lab.client.command("python3");
        command.args(["-I", "-S", concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/upper.py")]);
        command.env("MINIMALT_SOCKET", &daemon.socket);
        command
    };
    let service =
        Process::spawn(python(&pair.server).arg("serve"), &pair.lab.path("python.log")).unwrap();
    wait_for("the service", || service.log().contains("serving")).unwrap();
    for _ in 0..2 {
        assert_eq!(
            output(python(&pair.client).args(["call", &pair.server.host(), "hello"])).unwrap(),
            "HELLO\n"
        );
    }
    assert!(service.log().contains("OK user=- session="), "{}", service.log());
    assert!(service.log().contains(&format!("peer={CLIENT}:")));
}

fn both_box_versions_carry_data(datapath: Datapath) {
    for version in [0, 1] {
        let pair = Pair::start(direct(), datapath, "", &format!("versions = [{version}]"));
        pair.transfer(5 << 20);
        assert_eq!(pair.client.count("tunnels/0/box_version"), version);
    }
}

fn ipv6_carries_data(datapath: Datapath) {
    let pair = Pair::direct(datapath);
    let mut stream = pair
        .client
        .api(format!("CONNECT {}@[{SERVER_V6}]:{PORT} echo\n", pair.server.key))
        .unwrap();
    expect_ok(&mut stream);
    transfer(&stream, 5 << 20, || {});
    assert_eq!(pair.server.count("tunnels/0/mtu"), 1452);
    assert_eq!(pair.server.count("counters/received_udp") == 0, datapath == Datapath::Xdp);
}

#[test]
fn af_xdp_sends_through_a_router_with_whole_checksums() {
    // The client's kernel checks the checksums, since its datapath is UDP.
    let lab = Lab::routed(1).unwrap();
    let echo = Echo::start(lab.path("echo.sock")).unwrap();
    let server =
        Daemon::server(&lab, BINARY, &(Datapath::XdpBothWays.config() + &echo.config())).unwrap();
    let client = Daemon::client(&lab, BINARY, "").unwrap();
    for host in [server.host(), format!("{}@[{SERVER_V6}]:{PORT}", server.key)] {
        let before = server.count("counters/sent_xdp");
        let mut stream = client.api(format!("CONNECT {host} echo\n")).unwrap();
        expect_ok(&mut stream);
        transfer(&stream, 10 << 20, || {});
        assert!(server.count("counters/sent_xdp") - before > 5000);
    }
}

#[test]
fn af_xdp_follows_a_router_that_changes_its_mac_address() {
    let pair = Pair::start(Lab::routed(1).unwrap(), Datapath::XdpBothWays, "", "");
    transfer(&pair.open(""), 20 << 20, || {
        pair.lab.router().run("echo 1 > /proc/sys/net/ipv4/conf/far/arp_notify; ip link set far address 02:00:00:00:00:99").unwrap();
    });
}

#[test]
fn generic_xdp_carries_data_that_arrives_merged() {
    for offloads in [Offloads::Veth, Offloads::Wire] {
        let pair = Pair::start(Lab::direct(offloads, 1).unwrap(), Datapath::GenericXdp, "", "");
        pair.transfer(20 << 20);
        assert_eq!(pair.server.status()["xdp"]["mode"], "generic");
        assert!(pair.server.count("counters/received_xdp") > 0);
        assert_eq!(pair.server.count("counters/dropped_forged"), 0);
    }
}

#[test]
fn two_workers_share_tunnels_whichever_queue_they_arrive_on() {
    for datapath in [Datapath::Xdp, Datapath::XdpBothWays, Datapath::Udp] {
        let pair = Pair::start(
            Lab::direct(Offloads::Wire, 2).unwrap(),
            datapath,
            "workers = 2",
            "workers = 2",
        );
        let streams: Vec<_> = (0..40).map(|_| pair.open("tunnel=own")).collect();
        // They share one port at each end, so half of the client's packets come to the wrong worker.
        assert!(
            [0, 1].iter().all(|worker| pair.client.count(&format!("workers/{worker}/tunnels")) > 0)
        );
        assert!(pair.client.count("counters/handed_over") > 0);
        streams.iter().for_each(|stream| transfer(stream, 500_000, || {}));
    }
}

#[test]
fn every_queue_has_a_socket() {
    let pair = Pair::start(Lab::direct(Offloads::Wire, 4).unwrap(), Datapath::Xdp, "", "");
    assert_eq!(pair.server.count("xdp/queues"), 4);
    // Each client has a port of its own, and the ports hash over the queues.
    for index in 0..12 {
        let client =
            Daemon::start(&pair.lab, &pair.lab.client, BINARY, &format!("client{index}"), "")
                .unwrap();
        check_echo(&client, &pair.server.host(), "");
    }
    assert_eq!(pair.server.count("counters/received_udp"), 0);
}

#[test]
fn daemon_connects_to_itself() {
    let pair = Pair::direct(Datapath::Xdp);
    check_echo(&pair.server, &pair.server.host(), "");
    check_echo(&pair.server, &format!("{}@localhost:{PORT}", pair.server.key), "");
}

#[test]
fn nginx_learns_the_callers_address_by_proxy_protocol() {
    let service =
        "[service.web]\nto = 'tcp:127.0.0.1:81'\nallow = ['anyone']\nproxy_protocol = true";
    let pair = Pair::start(direct(), Datapath::Xdp, "", service);
    let _nginx = stock::nginx(&pair.lab);
    let response = read_rest(pair.connect("web", b"GET / HTTP/1.0\r\n\r\n"));
    assert!(
        response.ends_with(CLIENT.to_string().as_bytes()),
        "{}",
        String::from_utf8_lossy(&response)
    );
}

#[test]
fn forward_hands_its_listener_to_the_daemon_if_it_may_and_behaves_the_same_either_way() {
    use std::io::{ErrorKind, Read, Write};
    for (config, hands_over) in [("", true), ("admin_uids = [1]", false)] {
        let pair = Pair::start(direct(), minimalt_lab::Datapath::Xdp, config, "");
        let start = |port: u16, service| {
            let listen = format!("tcp:127.0.0.1:{port}");
            pair.client
                .background(&["forward", &listen, &pair.server.host(), service], "forwarding")
                .unwrap()
        };
        let call = |port: u16| {
            let mut stream = pair
                .lab
                .client
                .enter(|| std::net::TcpStream::connect(("127.0.0.1", port)))
                .unwrap();
            stream.write_all(b"hello\n").unwrap();
            stream
        };
        let is_reset = |mut stream: std::net::TcpStream| {
            stream.read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::ConnectionReset)
        };
        let (mut forward, wrong) = (start(91, "echo"), start(92, "nothing"));
        let mut held = [(); 50].map(|()| call(91));
        held.iter_mut().for_each(|stream| assert_eq!(read_line(stream), "hello"));
        assert_eq!(forward.descriptors() < held.len(), hands_over);

        // The reset may come before `connect` has returned.
        let refused = pair.lab.client.enter(|| std::net::TcpStream::connect("127.0.0.1:92"));
        assert!(refused.map_or_else(|error| error.kind() == ErrorKind::ConnectionReset, is_reset));
        minimalt_lab::wait_for("the report", || {
            wrong.log().contains("refused: the server offers no such service")
        })
        .unwrap();
        forward.kill();
        assert!(held.into_iter().all(is_reset));
        let _again = start(91, "echo");
        assert_eq!(read_line(&mut call(91)), "hello");
    }
}

#[test]
fn forward_without_a_listener_is_told_so() {
    use std::io::Write;
    let pair = Pair::direct(minimalt_lab::Datapath::Udp);
    let mut stream = pair.client.api(format!("FORWARD {} echo\n", pair.server.host())).unwrap();
    expect_ok(&mut stream);
    stream.write_all(b"\n").unwrap();
    assert!(read_line(&mut stream).contains("no descriptor came"));
    pair.check_echo();
}
