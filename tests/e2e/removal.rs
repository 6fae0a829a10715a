//! A key that has been taken off a list, or revoked with a slip, is not admitted.

use crate::support::*;
use minimalt_lab::{Datapath, output, wait_for};
use std::fs;
use std::io::Read;
use std::os::unix::net::UnixStream;

const USERS: &str =
    "user.ann = { key = 'ann.key', uids = 'root' }\nuser.bob = { key = 'bob.key', uids = 0 }";

/// With the keys of ann and bob.
fn start(server: &str) -> (Pair, [String; 2]) {
    let lab = direct();
    let keys = ["ann.key", "bob.key"].map(|name| keygen(&lab, name));
    fs::write(lab.path("list"), "").unwrap();
    (Pair::start(lab, Datapath::Udp, USERS, server), keys)
}

fn is_ended(mut stream: UnixStream) -> bool {
    stream
        .read(&mut [0])
        .map_or_else(|error| error.kind() != std::io::ErrorKind::WouldBlock, |len| len == 0)
}

#[test]
fn key_that_runs_into_a_label_or_shares_a_line_is_revoked_all_the_same() {
    let (pair, [ann, bob]) = start("revoked = 'list'");
    for joint in [" old laptop", " ", "\t# lost\u{feff}"] {
        fs::write(pair.lab.path("list"), format!("{ann}{joint}{bob}\n")).unwrap();
        let report = pair.server.reload().unwrap();
        assert!(report.contains("list line 1: it holds a second key"), "{report}");
        assert!(read_line(&mut pair.connect("echo user=bob", b"")).contains("revoked"));
    }
    fs::write(pair.lab.path("list"), format!("\u{feff}{ann} a\r\n\u{feff}{bob} b\r\n")).unwrap();
    assert!(!pair.server.reload().unwrap().contains("warning"));
    assert!(read_line(&mut pair.connect("echo user=bob", b"")).contains("revoked"));
}

#[test]
fn key_that_runs_into_a_comment_is_revoked_and_one_commented_out_is_not() {
    let (pair, [ann, bob]) = start("revoked = 'list'");
    fs::write(pair.lab.path("list"), format!("#{ann}\n# {ann} found\n# the end{bob}\n")).unwrap();
    let report = pair.server.reload().unwrap();
    assert!(report.contains("list line 3: a key runs into its comment"), "{report}");
    assert!(read_line(&mut pair.connect("echo user=bob", b"")).contains("revoked"));
    expect_ok(&mut pair.connect("echo user=ann", b""));
}

#[test]
fn mistyped_key_is_named_by_reload_check_and_the_log() {
    let (pair, _) = start("revoked = 'list'");
    // The key of RFC 8032's first vector, with each of three characters changed in turn.
    let key = "25njqamcweflpvkl73j4szahhihoc4xt3ktcgjnpaingr5yhkena";
    let mistyped = [0, 1, 2].map(|at| format!("{}b{}\n", &key[..at], &key[at + 1..]));
    fs::write(pair.lab.path("list"), format!("{key}\n{}", mistyped.concat())).unwrap();
    let checked = output(pair.server.cli(&["check", "--config"]).arg(pair.lab.path("server.toml")));
    for said in [pair.server.reload().unwrap(), checked.unwrap()] {
        assert!(said.contains("its key is mistyped") && !said.contains("line 1"), "{said}");
    }
    wait_for("the log", || pair.server.process.log().contains("mistyped")).unwrap();
}

#[test]
fn serve_follows_its_file_and_resets_only_those_taken_off_it() {
    let (pair, [ann, bob]) = start("");
    let (list, target) =
        (pair.lab.path("list"), format!("unix:{}", pair.lab.path("echo.sock").display()));
    fs::write(&list, format!("{ann}\n{bob}\n")).unwrap();
    let allow = format!("file:{}", list.display());
    let serve = pair
        .server
        .background(&["serve", "own", "--to", &target, "--allow", &allow], "serving")
        .unwrap();
    let call = |user| pair.connect(&format!("own user={user}"), b"");
    let [staying, leaving] = ["ann", "bob"].map(|user| {
        let mut stream = call(user);
        expect_ok(&mut stream);
        check_still_echoes(&stream);
        stream
    });
    fs::write(&list, format!("{ann}\nnot-a-key\n")).unwrap();
    assert!(is_ended(leaving));
    wait_for("the warning", || serve.log().contains("list line 2")).unwrap();
    assert_eq!(serve.log().matches("list line 2").count(), 1, "{}", serve.log());
    check_still_echoes(&staying);
    wait_for("the new list", || read_line(&mut call("ann")).starts_with("OK")).unwrap();
    assert!(read_line(&mut call("bob")).starts_with("ERR refused"));

    fs::remove_file(&list).unwrap();
    assert!(is_ended(staying));
    fs::write(&list, format!("{bob}\n")).unwrap();
    wait_for("the list after a missing one", || read_line(&mut call("bob")).starts_with("OK"))
        .unwrap();
}

#[test]
fn reload_reads_the_file_of_a_listen_again() {
    let (pair, [ann, bob]) = start("");
    fs::write(pair.lab.path("list"), format!("{bob}\n")).unwrap();
    let mut listen = pair.server.api("LISTEN own allow=file:list\n").unwrap();
    expect_ok(&mut listen);
    let (mut accepted, mut leaving) =
        (pair.server.api("ACCEPT own\n").unwrap(), pair.connect("own user=bob", b""));
    expect_ok(&mut accepted);
    expect_ok(&mut leaving);
    fs::write(pair.lab.path("list"), format!("{ann}\nnot-a-key\n")).unwrap();
    let report = pair.server.reload().unwrap();
    assert!(report.contains("reset: 1") && report.contains("list line 2"), "{report}");
    assert!(is_ended(leaving));
    fs::remove_file(pair.lab.path("list")).unwrap();
    assert!(pair.server.reload().unwrap().contains("admits nobody"));
    assert!(read_line(&mut pair.connect("own user=ann", b"")).starts_with("ERR refused"));
}
