//! What works with no interface, no root and no configuration.

use crate::support::*;
use minimalt_lab::{Daemon, Echo, Lab};

#[test]
fn daemon_with_an_empty_configuration_is_a_client() {
    let lab = Lab::loopback().unwrap();
    let echo = Echo::start(lab.path("echo.sock")).unwrap();
    let server =
        Daemon::server(&lab, BINARY, &format!("listen = '127.0.0.1:0'\n{}", echo.config()))
            .unwrap();
    let client = Daemon::client(&lab, BINARY, "").unwrap();
    assert!(client.status()["key"].is_null() && client.status()["datapath"] == "udp");
    check_echo(
        &client,
        &format!("{}@{}", server.key, server.status()["listen"].as_str().unwrap()),
        "",
    );
}

#[test]
fn second_daemon_takes_neither_the_socket_nor_the_port() {
    let lab = Lab::loopback().unwrap();
    let first = Daemon::server(&lab, BINARY, "listen = '127.0.0.1:0'\nworkers = 2").unwrap();
    let config = lab.path("server.toml").display().to_string();
    expect_error(
        &mut first.cli(&["daemon", "--config", &config]),
        &["something already listens", "fix:"],
    );
    let same_port = format!("listen = {}\nworkers = 2", first.status()["listen"]);
    let error = Daemon::client(&lab, BINARY, &same_port).err().unwrap().to_string();
    assert!(error.contains("cannot listen on 127.0.0.1:") && error.contains("fix:"), "{error}");
}
