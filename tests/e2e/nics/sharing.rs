//! The gate beside stock xdp-filter, by libxdp's dispatcher protocol.

use crate::gate::attached_program;
use crate::support::*;
use minimalt_lab::{
    CLIENT, Daemon, Datapath, Echo, INTERFACE, Lab, Process, SERVER, Signal, wait_for,
};

/// The server's host, with a BPF file system of its own.
struct Host {
    client: Daemon,
    echo: Echo,
    mounts: Process,
    lab: Lab,
}

impl Host {
    fn new() -> Self {
        let lab = direct();
        let script = "mount -t bpf bpf /sys/fs/bpf; echo mounted; exec sleep infinity";
        let mut holder = lab.server.command("unshare");
        let mounts =
            Process::spawn(holder.args(["--mount", "sh", "-ec", script]), &lab.path("mounts.log"))
                .unwrap();
        wait_for("the mount", || mounts.log().contains("mounted")).unwrap();
        let echo = Echo::start(lab.path("echo.sock")).unwrap();
        Self { client: Daemon::client(&lab, BINARY, "").unwrap(), echo, mounts, lab }
    }

    fn prefix(&self) -> String {
        format!("nsenter --mount=/proc/{}/ns/mnt env -u LIBXDP_BPFFS", self.mounts.id())
    }

    fn run(&self, line: &str) -> String {
        self.lab.server.run(&format!("{} {line}", self.prefix())).unwrap()
    }

    fn start_daemon(&self) -> Daemon {
        let config =
            format!("{}puzzle.mode = 'always'\n{}", Datapath::Xdp.config(), self.echo.config());
        let daemon =
            Daemon::server(&self.lab, wrapped_binary(&self.lab, &self.prefix()), &config).unwrap();
        assert_eq!(daemon.status()["xdp"]["shared"], true);
        daemon
    }

    /// It drops TCP to port 9, which the kernel would refuse.
    fn load_filter(&self) {
        self.run(&format!("xdp-filter load {INTERFACE} -f tcp"));
        self.run("xdp-filter port 9");
    }

    fn filter_drops(&self) -> bool {
        let connect = || {
            std::net::TcpStream::connect_timeout(
                &(SERVER, 9).into(),
                std::time::Duration::from_secs(1),
            )
        };
        self.lab.client.enter(connect).unwrap_err().kind() == std::io::ErrorKind::TimedOut
    }

    fn check_gate_works(&self, server: &Daemon) {
        let solved = server.count("gate/puzzles_solved");
        check_echo(&self.client, &server.host(), "tunnel=own");
        assert!(server.count("gate/puzzles_solved") > solved);
        assert_eq!(server.count("counters/received_udp"), 0);
    }

    fn check_nothing_is_left(&self) {
        wait_for("the last program to go", || attached_program(&self.lab.server).is_none())
            .unwrap();
        wait_for("its pins to go", || self.run("find /sys/fs/bpf -name 'prog*'").is_empty())
            .unwrap();
    }
}

#[test]
fn filter_joins_the_gate_and_leaves_it() {
    let host = Host::new();
    let mut server = host.start_daemon();
    host.load_filter();
    host.check_gate_works(&server);
    assert!(host.filter_drops());

    host.run(&format!("xdp-filter unload {INTERFACE}"));
    host.check_gate_works(&server);
    assert!(!host.filter_drops());
    server.process.kill();
    host.check_nothing_is_left();
}

#[test]
fn gate_joins_the_filter_and_leaves_it() {
    let host = Host::new();
    host.load_filter();
    let mut server = host.start_daemon();
    for _ in 0..2 {
        host.check_gate_works(&server);
        assert!(host.filter_drops());
        server.restart().unwrap();
    }
    let gates = || host.run("xdp-loader status").matches("mlt_gate").count();
    wait_for("only the living gate to remain", || gates() == 1).unwrap();

    server.process.signal(Signal::SIGTERM);
    assert!(server.process.wait().unwrap().success());
    assert!(gates() == 0 && host.filter_drops());
    host.run(&format!("xdp-filter unload {INTERFACE}"));
    host.check_nothing_is_left();
}

#[test]
fn gate_comes_back_after_another_tool_clears_the_interface() {
    let host = Host::new();
    let server = host.start_daemon();
    host.run(&format!("xdp-loader unload --all {INTERFACE}"));
    wait_for("the gate", || attached_program(&host.lab.server).is_some()).unwrap();
    wait_for("its sockets", || {
        let steered = || server.count("gate/steered") - server.count("gate_in_daemon/steered");
        check_echo(&host.client, &server.host(), "");
        steered() > 0
    })
    .unwrap();
    host.lab.server.run(&format!("ping -c 1 -w 20 {CLIENT}")).unwrap();
}

#[test]
fn documented_bpftool_commands_find_the_gate_in_a_dispatcher() {
    let host = Host::new();
    let _server = host.start_daemon();
    host.load_filter();
    std::fs::write(host.lab.path("commands"), crate::flood::bpftool_commands()).unwrap();
    let shown = host.run(&format!("sh -e {}", host.lab.path("commands").display()));
    assert!(
        shown.contains("name mlt_gate_shared") && shown.contains("\"puzzles_posed\""),
        "{shown}"
    );
}
