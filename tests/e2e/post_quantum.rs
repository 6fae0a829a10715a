//! `post_quantum`, between real daemons.

use crate::support::*;
use minimalt_lab::{Daemon, Datapath, output, wait_for};

const REQUIRE: &str = "post_quantum = 'Require'\n";
const OFF: &str = "post_quantum = 'off'\n";

fn is_mixed(daemon: &Daemon) -> bool {
    daemon.status()["tunnels"][0]["post_quantum"] == true
}

fn exchanges(daemon: &Daemon) -> u64 {
    daemon.count("counters/post_quantum_exchanges")
}

fn keys_are_mixed_by_default_and_again_after_each_rekey_and_take_over(datapath: Datapath) {
    let mut pair = Pair::start(direct(), datapath, "", "");
    let stream = pair.open("");
    wait_for("the mix", || is_mixed(&pair.client) && is_mixed(&pair.server)).unwrap();
    assert!(output(&mut pair.client.cli(&["status"])).unwrap().contains("post-quantum: yes"));
    output(&mut pair.server.cli(&["rekey"])).unwrap();
    wait_for("a second exchange", || exchanges(&pair.client) >= 2).unwrap();
    let before = exchanges(&pair.client);
    pair.server.take_over().unwrap();
    wait_for("a third", || exchanges(&pair.client) > before).unwrap();
    check_still_echoes(&stream);
    assert!(is_mixed(&pair.server) && pair.server.count("tunnel_count") == 1);
}

on_both_datapaths!(keys_are_mixed_by_default_and_again_after_each_rekey_and_take_over);

#[test]
fn either_end_can_require_the_mix_from_the_first_byte() {
    let puzzles = format!("{REQUIRE}puzzle.mode = 'always'\n");
    for (client, server) in [(REQUIRE, ""), ("", &puzzles[..])] {
        let pair = Pair::start(direct(), Datapath::Xdp, client, server);
        let _stream = pair.open("");
        assert!(is_mixed(&pair.client) && is_mixed(&pair.server));
        pair.check_echo();
    }
}

#[test]
fn off_takes_no_exchange_and_an_end_that_requires_one_says_so() {
    for (client, server) in [(OFF, ""), ("", OFF)] {
        let pair = Pair::start(direct(), Datapath::Udp, client, server);
        pair.check_echo();
        output(&mut pair.client.cli(&["rekey"])).unwrap();
        wait_for("a rekey", || pair.server.count("rekeys") > 0).unwrap();
        assert!(!is_mixed(&pair.client) && exchanges(&pair.server) == 0);
    }
    for (client, server, complaint) in
        [(REQUIRE, OFF, "does not offer post-quantum"), (OFF, REQUIRE, "requires post-quantum")]
    {
        let pair = Pair::start(direct(), Datapath::Udp, client, server);
        expect_error(
            &mut pair.client.cli(&["connect", &pair.server.host(), "echo"]),
            &["refused", complaint],
        );
        assert_eq!(pair.server.count("counters/tunnels_opened"), 0);
        let mode = pair.server.status()["post_quantum"].as_str().unwrap().to_owned();
        let record = output(&mut pair.client.cli(&["lookup", &pair.server.host()])).unwrap();
        assert!(
            server.to_lowercase().contains(&mode)
                && record.contains(&format!("post-quantum:  {mode}"))
        );
    }
}
