//! A caller that takes all it can leaves others served.

use crate::support::*;
use minimalt_lab::{CLIENT, Daemon, Datapath, Lab, Process, output, wait_for};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use std::io::Write;
use std::os::unix::net::UnixStream;

const HUNG: &str = "service.hung = { to = 'unix:hung.sock', allow = 'anyone' }";
/// Holds sockets on the API as another uid: its path, how many, and what each is sent.
const LOCAL_HOG: &str = "
import resource, socket, sys, time
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
held = []
for _ in range(int(sys.argv[2])):
    held.append(socket.socket(socket.AF_UNIX))
    held[-1].connect(sys.argv[1])
    try: held[-1].send(sys.argv[3].encode()); sys.argv[3].startswith('CONNECT') and held[-1].recv(999)
    except OSError: pass
print('holding', flush=True)
time.sleep(120)
";

fn raise_descriptor_limit() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
}

/// A backend that takes connections, and never reads or closes them.
fn hang(lab: &Lab) -> Process {
    raise_descriptor_limit();
    let script = "import socket, sys; s = socket.create_server(sys.argv[1], family=socket.AF_UNIX, backlog=4096); [s.accept() for _ in range(9999)]";
    let mut command = lab.server.command("/usr/bin/python3");
    let backend = Process::spawn(
        command.args(["-c", script]).arg(lab.path("hung.sock")),
        &lab.path("hung.log"),
    );
    wait_for("the backend", || lab.path("hung.sock").exists()).unwrap();
    backend.unwrap()
}

fn local_hog(lab: &Lab, daemon: &Daemon, sockets: usize, line: &str) -> Process {
    let mut command = lab.client.command("setpriv");
    command.args([
        "--reuid=60001",
        "--regid=60001",
        "--clear-groups",
        "--pdeathsig=KILL",
        "/usr/bin/python3",
        "-c",
        LOCAL_HOG,
    ]);
    command.arg(&daemon.socket).args([&sockets.to_string(), line]);
    let mut hog =
        Process::spawn(&mut command, &lab.path(&format!("hog-{}.log", fastrand::u32(..)))).unwrap();
    wait_for("the hog", || hog.has_exited() || hog.log().contains("holding")).unwrap();
    assert!(!hog.has_exited());
    hog
}

/// Connects until it is refused.
fn fill(pair: &Pair, rest: &str) -> Vec<UnixStream> {
    let mut next = || {
        let mut stream = pair.connect(rest, b"");
        read_line(&mut stream).starts_with("OK").then_some(stream)
    };
    std::iter::from_fn(&mut next).take(2000).collect()
}

/// On the server's own host, so from another address than the client.
fn neighbour(pair: &Pair) -> (Daemon, String) {
    let daemon = Daemon::start(&pair.lab, &pair.lab.server, BINARY, "neighbour", "").unwrap();
    (daemon, format!("{}@127.0.0.1", pair.server.key))
}

fn hold_several(daemon: &Daemon, host: &str, options: &str) -> Vec<UnixStream> {
    let open = |_| {
        let mut stream = daemon.api(format!("CONNECT {host} echo {options}\n")).unwrap();
        expect_ok(&mut stream);
        stream
    };
    (0..20).map(open).collect()
}

#[test]
fn one_address_may_take_nearly_all_gives_way_to_another_and_loses_the_rest_to_a_block() {
    for (limit, counter) in
        [("max_memory_mib = 16", "connections_evicted"), ("max_tunnels = 256", "tunnels_evicted")]
    {
        let pair = Pair::start(direct(), Datapath::Xdp, "", limit);
        let hog = fill(&pair, "echo tunnel=own");
        assert!((248..=256).contains(&hog.len()), "{}", hog.len());
        let (other, host) = neighbour(&pair);
        let honest = hold_several(&other, &host, "tunnel=own");
        assert!(pair.server.count(&format!("counters/{counter}")) >= 10);
        fill(&pair, "echo tunnel=own");
        output(&mut pair.server.cli(&["block", &CLIENT.to_string()])).unwrap();
        wait_for("the block to free them", || pair.server.count("connections") == 20).unwrap();
        honest.iter().for_each(check_still_echoes);
    }
}

#[test]
fn honest_client_and_admin_are_served_beside_a_remote_hog_a_local_one_and_a_hung_backend() {
    let lab = direct();
    let _backend = hang(&lab);
    let pair = Pair::start(
        lab,
        Datapath::Xdp,
        "socket_group = '60001'",
        &format!("max_memory_mib = 32\n{HUNG}"),
    );
    pair.lab
        .client
        .run(&format!("prlimit --pid {} --nofile=200:", pair.client.process.id()))
        .unwrap();
    // Its workers look at the limit once a second.
    std::thread::sleep(std::time::Duration::from_millis(1100));
    let (early, host) = (pair.open(""), pair.server.host());
    let (remote, near) = neighbour(&pair);
    let _remote: Vec<_> =
        (0..600).map(|_| remote.api(format!("CONNECT {near} hung\n")).unwrap()).collect();
    let mut hogs = Vec::new();
    for line in [&format!("CONNECT {host} hung\n"), "", "STATUS\n"] {
        hogs.push(local_hog(&pair.lab, &pair.client, 600, line));
        hold_several(&pair.client, &host, "").iter().for_each(check_still_echoes);
        for daemon in [&pair.client, &pair.server] {
            for order in [&["status"][..], &["block", "10.99.0.0/16"], &["reload"]] {
                output(&mut daemon.cli(order)).unwrap();
            }
        }
        check_still_echoes(&early);
    }
    assert!(
        [&pair.client, &pair.server]
            .iter()
            .all(|daemon| daemon.count("counters/connections_evicted") > 0)
    );
}

#[test]
fn holder_of_all_descriptors_gives_way_to_callers_on_other_workers() {
    let lab = direct();
    let _backend = hang(&lab);
    let pair = Pair::start(lab, Datapath::Udp, "socket_group = '60001'\nworkers = 4", HUNG);
    let limit = format!("prlimit --pid {} --nofile=400:", pair.client.process.id());
    pair.lab.client.run(&limit).unwrap();
    // Its workers look at the limit once a second.
    std::thread::sleep(std::time::Duration::from_millis(1100));
    // The hog's sockets are all on one worker, and tunnels of their own go to each in turn.
    for line in [&format!("CONNECT {} hung\n", pair.server.host()), ""] {
        let _hog = local_hog(&pair.lab, &pair.client, 600, line);
        let honest = Vec::from_iter((0..100).map(|_| pair.open("tunnel=own")));
        honest.iter().for_each(check_still_echoes);
    }
}

#[test]
fn full_tunnel_and_silent_sockets_keep_no_other_uid_out() {
    let lab = direct();
    let _backend = hang(&lab);
    let pair = Pair::start(lab, Datapath::Udp, "socket_group = '60001'", HUNG);
    let line = format!("CONNECT {} hung\n", pair.server.host());
    let _hogs = [&line, ""].map(|line| local_hog(&pair.lab, &pair.client, 4200, line));
    let mut slow = pair.client.api("CONNECT ").unwrap();
    assert!(pair.client.count("connections") >= 4200);
    slow.write_all(format!("{} echo\n", pair.server.host()).as_bytes()).unwrap();
    expect_ok(&mut slow);
}

#[test]
fn connection_that_its_caller_has_closed_does_not_wait_for_ever_on_a_hung_backend() {
    let lab = direct();
    let _backend = hang(&lab);
    let pair = Pair::start(lab, Datapath::Udp, "", HUNG);
    let [mut closed, mut waiting] = [(); 2].map(|()| pair.connect("hung", b"request"));
    [&mut closed, &mut waiting].into_iter().for_each(|stream| drop(expect_ok(stream)));
    waiting.shutdown(std::net::Shutdown::Write).unwrap();
    drop(closed);
    std::thread::sleep(std::time::Duration::from_secs(15));
    assert_eq!(pair.client.count("connections"), 2);
    wait_for("the closed one to go", || pair.server.count("connections") == 1).unwrap();
    assert_eq!(pair.client.count("connections"), 1);
}

#[test]
fn memory_goes_back_to_the_system_after_a_burst() {
    raise_descriptor_limit();
    let pair = Pair::direct(Datapath::Udp);
    let (before, block) = (pair.server.process.memory(), vec![0; 30_000]);
    let mut listen = pair.server.api("LISTEN slow allow=anyone\n").unwrap();
    expect_ok(&mut listen);
    // They wait in the backlog with their requests. The later connection pins the top of the heap.
    let burst: Vec<_> = (0..2000).map(|_| pair.connect("slow", &block)).collect();
    wait_for("the burst", || pair.server.count("buffered_bytes") > 40 << 20).unwrap();
    let (_later, peak) = (pair.open("tunnel=own"), pair.server.process.memory());
    drop((listen, burst));
    wait_for("memory to fall", || pair.server.process.memory() < before + (peak - before) / 3)
        .unwrap();
}

#[test]
fn local_uid_that_holds_every_tunnel_gives_way() {
    let lab = direct();
    let _backend = hang(&lab);
    let pair = Pair::start(lab, Datapath::Udp, "socket_group = '60001'\nmax_tunnels = 256", HUNG);
    let line = format!("CONNECT {} hung tunnel=own\n", pair.server.host());
    let _hog = local_hog(&pair.lab, &pair.client, 300, &line);
    assert!(pair.client.count("tunnel_count") >= 248);
    let open = |_| {
        // The tunnel that gave way takes a few round trips to end.
        wait_for("the reserve", || pair.client.count("tunnel_count") < 256).unwrap();
        pair.open("tunnel=own")
    };
    Vec::from_iter((0..20).map(open)).iter().for_each(check_still_echoes);
}

#[test]
fn backend_learns_that_a_client_was_killed() {
    let mut pair = Pair::start(direct(), Datapath::Xdp, "", "workers = 4");
    let held = [(); 8].map(|()| pair.open("tunnel=own"));
    held.iter().for_each(check_still_echoes);
    pair.client.restart().unwrap();
    std::thread::sleep(std::time::Duration::from_secs(45));
    assert_eq!(pair.server.count("connections"), 8);
    wait_for("the connections to end", || pair.server.count("connections") == 0).unwrap();
}
