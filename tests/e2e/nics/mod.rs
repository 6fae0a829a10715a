//! What real NICs and hosts bring. `cargo xtask drivers` does the same on emulated drivers.

mod host;
mod jumbo;
mod puzzles;
mod queues;
mod sharing;

use crate::support::*;
use minimalt_lab::{Daemon, Lab, output};

/// A client on plain UDP, whose port decides its queue.
fn client_at(lab: &Lab, port: u16) -> Daemon {
    let config = format!("listen = '[::]:{port}'");
    Daemon::start(lab, &lab.client, BINARY, &format!("client-{port}"), &config).unwrap()
}

fn check_server(lab: &Lab) -> String {
    output(lab.server.command(BINARY).args(["check", "--config"]).arg(lab.path("server.toml")))
        .unwrap()
}

/// Runs each command that `check` gives as a fix, and returns how many there were.
fn apply_fixes(lab: &Lab) -> usize {
    let report = check_server(lab);
    let commands =
        report.lines().filter_map(|line| line.strip_prefix("  fix: run `")?.split('`').next());
    commands.inspect(|command| drop(lab.server.run(command).unwrap())).count()
}
