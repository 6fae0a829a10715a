use super::*;
use minimalt_lab::{Process, Signal};
use std::fs;

fn stress(lab: &Lab, seconds: &str) -> std::process::Command {
    let mut command = lab.client.command(BINARY);
    command
        .args(["stress", "--json", "--seconds", seconds, "--config"])
        .arg(lab.path("server.toml"));
    command.env("PATH", "/usr/bin:/bin").current_dir("/");
    command
}

fn children(pid: u32) -> Vec<u32> {
    let listed = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    listed.split_whitespace().map(|child| child.parse().unwrap()).collect()
}

#[test]
fn floods_a_copy_of_the_daemon_and_touches_nothing_else() {
    let pair = Pair::start(direct(), Datapath::Xdp, "", "puzzle.bits = 5");
    let traffic = || {
        pair.lab.client.run("cat /proc/net/snmp | grep ^Udp:; ip -br link; ip -br addr").unwrap()
    };
    let before = traffic();
    let report: Value =
        serde_json::from_str(&output(&mut stress(&pair.lab, "5")).unwrap()).unwrap();
    let floods = report["floods"].as_array().unwrap();
    assert_eq!((floods.len(), &report["datapath"]), (9, &"xdp".into()));
    for flood in floods {
        let [packets, tried, served] = ["packets", "honest_tried", "honest_served"]
            .map(|field| flood[field].as_u64().unwrap());
        assert!(
            packets > 0 && served <= tried && tried > 0 && flood["at_gate"].as_u64() > Some(0),
            "{flood}"
        );
    }
    assert!(floods.iter().any(|flood| flood["honest_served"].as_u64() > Some(0)));
    assert_eq!(
        (pair.server.count("counters/packets_received"), pair.echo.callers(), traffic()),
        (0, 0, before)
    );

    let mut running =
        Process::spawn(&mut stress(&pair.lab, "60"), &pair.lab.path("stress.log")).unwrap();
    let mut family = Vec::new();
    wait_for("the copy and its helper", || {
        family = children(running.id());
        family.extend(family.clone().into_iter().flat_map(children));
        family.len() == 2
    })
    .unwrap();
    running.signal(Signal::SIGKILL);
    let is_gone = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "))
    };
    wait_for("them to end", || family.iter().all(is_gone)).unwrap();
}
