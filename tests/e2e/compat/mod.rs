//! This build against the last release, which `scripts/build-released` builds.

mod client_program;

use crate::support::*;
use minimalt_lab::{Daemon, Datapath, Echo, INTERFACE, Lab, SERVER, Sites, output, wait_for};
use serde_json::Value;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

pub fn released(program: &str) -> PathBuf {
    let path =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/released/debug").join(program);
    assert!(path.exists(), "{} is missing; run scripts/build-released", path.display());
    path
}

/// The released binary and this one.
fn builds() -> [PathBuf; 2] {
    [released("minimalt"), BINARY.into()]
}

fn start(lab: Lab, [client, server]: [&Path; 2], client_keys: &str, server_keys: &str) -> Pair {
    let echo = Echo::start(lab.path("echo.sock")).unwrap();
    let server =
        Daemon::server(&lab, server, &format!("{server_keys}\n{}", echo.config())).unwrap();
    let client = Daemon::client(&lab, client, client_keys).unwrap();
    Pair { client, server, echo, lab }
}

fn run_in(lab: &Lab, binary: &Path, arguments: &[&str]) -> String {
    output(Command::new(binary).current_dir(lab.path("")).args(arguments)).unwrap().trim().into()
}

#[test]
fn either_build_talks_to_the_other_with_users_puzzles_rekeys_and_one_time_ids() {
    let [old, new] = builds();
    for ends in [[&*old, &new], [&new, &old]] {
        for keys in ["versions = [0]", "one_time_ids = true\npad_packets = true"] {
            let lab = direct();
            run_in(&lab, &old, &["keygen", "user.key"]);
            let both = format!("{}{keys}\n", Datapath::Xdp.config());
            let client = format!("{both}user.me = {{ key = 'user.key', uids = [0] }}");
            let pair = start(lab, ends, &client, &format!("{both}puzzle.mode = 'always'"));
            transfer(&pair.open("user=me"), 4 << 20, || {
                for daemon in [&pair.client, &pair.server] {
                    output(&mut daemon.cli(&["rekey"])).unwrap();
                }
            });
            for daemon in [&pair.client, &pair.server] {
                wait_for("a rekey", || daemon.count("rekeys") > 0).unwrap();
                assert_eq!(daemon.count("counters/protocol_violations"), 0);
                assert_eq!(daemon.count("counters/tokens_used") > 0, keys.contains("one_time"));
            }
            assert!(pair.server.count("gate/puzzles_solved") > 0);
        }
    }
}

#[test]
fn released_peer_calls_a_host_behind_an_access_router_and_is_called_by_it() {
    let ([old, new], sites) = (builds(), Sites::new(1, 1).unwrap());
    let (router, echo) =
        (sites.start_router(&new, 0).unwrap(), Echo::start(sites.lab.path("echo.sock")).unwrap());
    let config = format!("{}one_time_ids = true\n{}", Datapath::Xdp.config(), echo.config());
    let hidden = sites.start_host(&new, (0, 0), Some(&router), &config).unwrap();
    let peer = sites.daemon(&old, &sites.lab.server, "old", &config).unwrap();
    for (client, host) in
        [(&peer, hidden.address()), (&hidden, sites.sites[1].own_address(0, &peer.key))]
    {
        let mut stream = client.api(format!("CONNECT {host} echo\n")).unwrap();
        expect_ok(&mut stream);
        transfer(&stream, 4 << 20, || _ = output(&mut client.cli(&["rekey"])).unwrap());
    }
    assert_eq!([&hidden, &peer].map(|it| it.count("counters/tokens_used")), [0; 2]);
    assert!(router.count("router/counters/translated_out") > 1000);
}

#[test]
fn released_peer_is_refused_where_post_quantum_keys_are_required() {
    let ([old, new], required) = (builds(), "post_quantum = 'require'");
    let pair = start(direct(), [&new, &old], required, "");
    let call = |pair: &Pair| pair.client.cli(&["connect", &pair.server.host(), "echo"]);
    expect_error(&mut call(&pair), &["refused", "does not offer post-quantum"]);
    assert_eq!(pair.server.count("counters/tunnels_opened"), 0);
    let pair = start(direct(), [&old, &new], "", required);
    expect_error(&mut call(&pair), &["refused"]);
    expect_log(&pair.server, &["refused", "release has no post-quantum keys"]);
    assert_eq!(pair.echo.callers(), 0);
}

#[test]
fn program_for_the_released_client_crate_builds_with_either_and_runs_on_either_daemon() {
    let [old, new] = builds();
    let pair = start(direct(), [&new, &new], "", "");
    let mut program = Command::new(released("examples/counter"));
    program.env("MINIMALT_SOCKET", &pair.client.socket).arg(&pair.server.socket);
    output(program.arg(pair.server.host())).unwrap();

    for ends in [[&*old, &new], [&new, &old]] {
        let pair = start(direct(), ends, "", "");
        let (client, host) =
            (minimalt_client::Client::new(&pair.client.socket), pair.server.host());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(client_program::run(client, &pair.server.socket, &host)).unwrap();
    }
}

#[test]
fn stored_keys_certificates_and_ca_folders_serve_a_site_of_mixed_builds() {
    let [old, new] = builds();
    for [directory, host, client] in [[&new, &new, &old], [&old, &new, &new], [&new, &old, &new]] {
        let lab = direct();
        let echo = Echo::start(lab.path("echo.sock")).unwrap();
        run_in(&lab, &old, &["ca", "init", "ca"]);
        let [key, host_key] =
            ["directory.key", "web.key"].map(|file| run_in(&lab, &old, &["keygen", file]));
        assert_eq!(run_in(&lab, &new, &["pubkey", "web.key"]), host_key);
        // Each build reads what the other has signed.
        let signer = if *host == new { &old } else { &new };
        let certificate = run_in(&lab, signer, &["ca", "sign", "ca", "web.example.org", &host_key]);
        std::fs::write(lab.path("web.cert"), certificate).unwrap();

        let trust = "trust = ['ca/ca.pem']\n";
        let using = format!("{trust}directory = ['{key}@{SERVER}:7500']\n");
        let roles = "key = 'directory.key'\nlisten = '0.0.0.0:7500'\nroles = ['directory']\ndns.resolvers = []";
        let directory =
            Daemon::start(&lab, &lab.server, directory, "directory", &format!("{trust}{roles}"))
                .unwrap();
        let web = format!("{using}key = 'web.key'\ncertificate = 'web.cert'\n{}", echo.config());
        let _web = Daemon::start(&lab, &lab.server, host, "web", &web).unwrap();
        wait_for("registration", || directory.count("names/directory/registered") == 1).unwrap();
        check_echo(&Daemon::client(&lab, client, &using).unwrap(), "web.example.org", "");
    }
}

#[test]
fn every_setting_of_the_released_example_is_understood() {
    let example = released("../e375d83/packaging/minimalt.toml");
    let text = std::fs::read_to_string(example).unwrap();
    let settings: Vec<_> = text
        .lines()
        .filter_map(|line| line.strip_prefix('#'))
        .filter(|line| !line.starts_with(' '))
        .collect();
    let key = minimalt_proto::Identity([1; 32]).to_string();
    assert!(settings.len() > 10);
    minimalt_daemon::config::parse(&settings.join("\n").replace("KEY", &key)).unwrap();
}

/// Every place in a document, with the type of what is there.
fn shape(value: &Value, place: &str, found: &mut BTreeSet<String>) {
    match value {
        Value::Object(fields) => {
            fields.iter().for_each(|(name, value)| shape(value, &format!("{place}/{name}"), found))
        }
        Value::Array(items) => {
            items.iter().for_each(|item| shape(item, &format!("{place}/*"), found))
        }
        scalar => _ = found.insert(format!("{place} {:?}", std::mem::discriminant(scalar))),
    }
}

/// The subcommands and options that a help text lists, and theirs.
fn usage(binary: &Path, command: &[&str], found: &mut BTreeSet<String>) {
    let help = output(Command::new(binary).args(command).arg("--help")).unwrap();
    let options = help.split_whitespace().filter(|word| word.starts_with("--"));
    found.extend(options.map(|option| format!("{command:?} {option}")));
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    for name in
        listed.map_while(|line| line.split_whitespace().next()).filter(|name| *name != "help")
    {
        usage(binary, &[command, &[name]].concat(), found);
    }
}

#[test]
fn status_fields_metrics_maps_and_commands_of_the_release_are_all_there() {
    let [old, new] = builds().map(|binary| {
        // In a dispatcher, the program on the interface would not be the gate.
        let alone = if binary == Path::new(BINARY) { "xdp.share = false" } else { "" };
        let keys = format!("interface = '{INTERFACE}'\nmetrics = '127.0.0.1:9740'\n{alone}");
        let pair = start(direct(), [&binary, &binary], "", &keys);
        let (_open, mut found) = (pair.open(""), BTreeSet::new());
        output(&mut pair.server.cli(&["block", "10.99.0.0/16", "--for", "1h"])).unwrap();
        shape(&pair.server.status(), "server", &mut found);
        shape(&pair.client.status(), "client", &mut found);
        let run = |script: &str| pair.lab.server.run(script).unwrap();
        let metrics = run("curl -s --noproxy '*' http://127.0.0.1:9740/metrics");
        found.extend(
            metrics
                .lines()
                .filter(|line| !line.starts_with('#'))
                .filter_map(|line| Some(line.split_once(' ')?.0.into())),
        );
        let json = |script: &str| serde_json::from_str::<Value>(&run(script)).unwrap();
        let program = &json(&format!("ip -j link show {INTERFACE}"))[0]["xdp"]["prog"]["id"];
        for map in
            json(&format!("bpftool -j prog show id {program}"))["map_ids"].as_array().unwrap()
        {
            found.insert(json(&format!("bpftool -j map show id {map}"))["name"].to_string());
        }
        let lookup =
            read_line(&mut pair.client.api(format!("LOOKUP {}\n", pair.server.host())).unwrap());
        found.extend(
            lookup
                .split(' ')
                .filter_map(|word| Some(format!("lookup {}", word.split_once('=')?.0))),
        );
        usage(&binary, &[], &mut found);
        found
    });
    assert!(old.len() > 300, "{old:?}");
    assert_eq!(Vec::from_iter(old.difference(&new)), [""; 0]);
}

#[test]
fn commands_of_either_build_work_with_the_daemon_of_the_other() {
    let [old, new] = builds();
    for (daemon, commands) in [(&old, &new), (&new, &old)] {
        let pair = start(direct(), [daemon, daemon], "", "");
        let host = pair.server.host();
        for (arguments, expected) in [
            (&["connect", &host, "echo"][..], "hello"),
            (&["ping", &host, "-c", "1"], "answer from"),
            (&["lookup", &host], "ephemeral key"),
            (&["status"], "tunnel to"),
            (&["status", "--json"], "\"tunnel_count\":1"),
            (&["reload"], "reloaded"),
            (&["rekey"], "tunnels rekeying: 1"),
            (&["puzzle", "always", "--bits", "3"], ""),
            (&["block", "10.99.0.1", "--for", "1m"], ""),
            (&["unblock", "10.99.0.1"], ""),
        ] {
            let mut command = pair.lab.client.command(commands);
            command.args(arguments).env("MINIMALT_SOCKET", &pair.client.socket);
            let done = run_with_input(&mut command, b"hello");
            assert!(
                done.status.success() && String::from_utf8_lossy(&done.stdout).contains(expected),
                "{done:?}"
            );
        }
    }
}
