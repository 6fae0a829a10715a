//! What the package ships: the unit's privileges, the example configuration and the dissector.

use crate::support::{BINARY, NO_OWN_REKEYS, Pair, check_echo, direct, expect_ok, transfer};
use minimalt_lab::{Captured, Daemon, Datapath, Echo, Lab, output, udp_frame};
use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::PathBuf;
use std::process::Command;

const UNIT: &str = include_str!("../../packaging/minimalt.service");
const EXAMPLE: &str = include_str!("../../packaging/minimalt.toml");
const DISSECTOR: &str = include_str!("../../packaging/minimalt.lua");
const NOBODY: u32 = 65_534;
/// systemd's default, which the unit leaves as it is.
const MEMLOCK_LIMIT: u64 = 8 << 20;

fn unit_setting(name: &str) -> Vec<&'static str> {
    let value = UNIT.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
    value.unwrap().split(' ').collect()
}

/// A script that runs the binary as nobody, with just these capabilities. The lab's folder becomes
/// nobody's, and the binary is copied there, since the checkout may be closed to others.
fn as_nobody(lab: &Lab, capabilities: &[&str]) -> PathBuf {
    let caps: String = capabilities.iter().map(|cap| cap.replace("CAP_", ",+")).collect();
    let caps = format!("-all{}", caps.to_lowercase());
    let script = format!(
        "#!/bin/sh\nexec prlimit --memlock={MEMLOCK_LIMIT} setpriv --reuid {NOBODY} --regid {NOBODY} \
         --clear-groups --no-new-privs --bounding-set {caps} --inh-caps {caps} --ambient-caps {caps} \
         --pdeathsig KILL {} \"$@\"\n",
        lab.path("minimalt").display()
    );
    // Written by another process, or a child that another test forks could hold them open and busy.
    let write = "cp -n \"$0\" minimalt || test -e minimalt; printf %s \"$1\" > nobody; chmod 755 minimalt nobody";
    output(Command::new("sh").args(["-ec", write, BINARY, &script]).current_dir(lab.path("")))
        .unwrap();
    chown(lab.path(""), Some(NOBODY), Some(NOBODY)).unwrap();
    lab.path("nobody")
}

fn pair_of_nobody(datapath: Datapath, capabilities: &[&str]) -> Pair {
    let (lab, config) = (direct(), datapath.config());
    let (binary, echo) =
        (as_nobody(&lab, capabilities), Echo::start(lab.path("echo.sock")).unwrap());
    fs::set_permissions(lab.path("echo.sock"), fs::Permissions::from_mode(0o666)).unwrap();
    let server = Daemon::server(&lab, &binary, &format!("{config}{}", echo.config())).unwrap();
    let client = Daemon::client(&lab, &binary, &config).unwrap();
    for daemon in [&client, &server] {
        let status = fs::read_to_string(format!("/proc/{}/status", daemon.process.id())).unwrap();
        assert!(status.contains(&format!("Uid:\t{NOBODY}\t{NOBODY}\t{NOBODY}")), "{status}");
    }
    Pair { client, server, echo, lab }
}

#[test]
fn xdp_works_without_root_given_the_units_capabilities() {
    let granted = unit_setting("AmbientCapabilities");
    assert_eq!(granted, unit_setting("CapabilityBoundingSet"));
    let pair = pair_of_nobody(Datapath::XdpBothWays, &granted);
    pair.transfer(1 << 20);
    assert!(pair.server.count("gate/steered") > pair.server.count("gate_in_daemon/steered"));
    assert_eq!(pair.server.status()["secrets_locked"], true);
}

#[test]
fn unit_grants_no_capability_that_xdp_can_do_without() {
    let granted = unit_setting("AmbientCapabilities");
    let needless = granted.iter().filter(|withheld| {
        let (lab, rest) = (direct(), granted.iter().copied().filter(|cap| cap != *withheld));
        let binary = as_nobody(&lab, &rest.collect::<Vec<_>>());
        let failure = Daemon::server(&lab, binary, &Datapath::Xdp.config()).err();
        !failure.is_some_and(|failure| failure.to_string().contains(*withheld))
    });
    assert_eq!(needless.collect::<Vec<_>>(), [&""; 0], "it starts, or does not name what it lacks");
}

#[test]
fn user_with_no_privileges_runs_both_ends_over_udp() {
    let pair = pair_of_nobody(Datapath::Udp, &[]);
    let mut stream = pair.connect("echo", b"");
    expect_ok(&mut stream);
    transfer(&stream, 1 << 20, || {});
    assert_eq!(pair.server.status()["datapath"], "udp");
}

#[test]
fn example_configuration_starts_a_client() {
    let pair = Pair::direct(Datapath::Udp);
    let example = Daemon::start(&pair.lab, &pair.lab.client, BINARY, "example", EXAMPLE).unwrap();
    check_echo(&example, &pair.server.host(), "");
    assert!(example.status()["key"].is_null());
}

#[test]
fn every_setting_that_the_example_suggests_is_understood() {
    // Prose has a space after its hash.
    let settings = EXAMPLE.lines().filter_map(|line| line.strip_prefix('#'));
    let settings: Vec<_> = settings.filter(|line| !line.starts_with(' ')).collect();
    let file = minimalt_daemon::config::parse(&settings.join("\n")).unwrap();
    assert!(file.key.is_some() && file.service.contains_key("ssh") && file.host.contains_key("vm"));
}

fn pcap(packets: &[Captured]) -> Vec<u8> {
    // The magic number, version 2.4, no time zone or accuracy, the longest frame, and Ethernet.
    let mut file = [0xa1b2_c3d4, 0x0004_0002, 0, 0, 65_535, 1].map(u32::to_le_bytes).concat();
    for packet in packets {
        let frame = udp_frame(packet.from, packet.to, &packet.payload);
        file.extend([0, 0, frame.len() as u32, frame.len() as u32].map(u32::to_le_bytes).concat());
        file.extend(frame);
    }
    file
}

/// For each packet, the values of `fields`.
fn dissect(lab: &Lab, packets: &[Captured], fields: &[&str]) -> Vec<Vec<String>> {
    for (name, contents) in [("lab.pcap", &pcap(packets)[..]), ("ours.lua", DISSECTOR.as_bytes())] {
        fs::write(lab.path(name), contents).unwrap();
        chown(lab.path(name), Some(NOBODY), None).unwrap();
    }
    // tshark runs no Lua for root. An installed copy of the dissector must not load beside this one.
    let mut tshark = lab.client.command("setpriv");
    tshark.args([format!("--reuid={NOBODY}"), format!("--regid={NOBODY}")]);
    tshark.args("--clear-groups tshark -n -r lab.pcap -X lua_script:ours.lua -T fields".split(' '));
    tshark.args(fields.iter().flat_map(|field| ["-e", field])).current_dir(lab.path(""));
    tshark.env("HOME", lab.path("none")).env("WIRESHARK_PLUGIN_DIR", lab.path("none"));
    let printed = output(&mut tshark).unwrap();
    printed.lines().map(|line| line.split('\t').map(String::from).collect()).collect()
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn tshark_dissects_every_kind_of_packet() {
    let puzzles = "puzzle = { mode = 'always', bits = 7 }";
    let pair = Pair::start(Lab::routed(1).unwrap(), Datapath::Xdp, NO_OWN_REKEYS, puzzles);
    pair.lab.hop().start_capture();
    pair.transfer(10_000);
    let status = pair.client.status();
    let mut packets = pair.lab.hop().captured();
    let real = packets.len();
    let junk = [vec![], vec![0x40; 100], vec![0xa0; 100]];
    packets.extend(junk.map(|payload| Captured { payload, ..packets[0].clone() }).to_vec());

    let fields = [
        "_ws.col.Info",
        "minimalt.id",
        "minimalt.puzzle.bits",
        "minimalt.client_key",
        "minimalt.authenticator",
        "_ws.expert.message",
    ];
    let rows = dissect(&pair.lab, &packets, &fields);
    assert_eq!(rows.len(), packets.len());
    for (row, Captured { payload, .. }) in rows.iter().zip(&packets[..real]) {
        let [info, id, bits, key, authenticator, complaint] = &row[..] else { panic!("{row:?}") };
        assert_eq!(*id, format!("0x{:02x}{}", payload[0] & 0x1f, hex(&payload[1..8])));
        assert_eq!(complaint, "");
        if info.starts_with("Puzzle") || info.contains("solved") {
            assert_eq!(bits, "7");
        }
        if !info.starts_with("Puzzle") {
            assert_eq!(*authenticator, hex(&payload[16..32]));
        }
        if info.starts_with("First") {
            assert_eq!(*key, hex(&payload[40..72]));
        }
    }
    let id = status["tunnels"][0]["id"].as_str().unwrap();
    let summaries = ["First", "Puzzle", "First, solved", "Short, to client", "Short, to server"];
    let summaries = summaries.map(|kind| format!("{kind}, ID {id}"));
    for start in summaries.iter().map(String::as_str).chain(["Probe, ID", "Answer to a probe"]) {
        assert!(rows.iter().any(|row| row[0].starts_with(start)), "no {start:?} in {rows:?}");
    }
    assert!(
        rows[real..].iter().all(|row| row[1].is_empty() && !row[5].contains("Lua")),
        "{rows:?}"
    );
}

#[test]
fn tshark_shows_a_one_time_token_and_no_id() {
    let tokens = "one_time_ids = true";
    let pair = Pair::start(Lab::routed(1).unwrap(), Datapath::Xdp, tokens, tokens);
    pair.lab.hop().start_capture();
    pair.transfer(10_000);
    let mut packets = pair.lab.hop().captured();
    packets.retain(|packet| packet.payload[0] >> 6 == 3);
    assert!(!packets.is_empty());
    let fields = |Captured { payload, .. }: &Captured| {
        vec![hex(&payload[..16]), String::new(), hex(&payload[16..32])]
    };
    assert_eq!(
        dissect(&pair.lab, &packets, &["minimalt.token", "minimalt.id", "minimalt.authenticator"]),
        packets.iter().map(fields).collect::<Vec<_>>()
    );
}
