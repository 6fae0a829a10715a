//! Running many hosts: take-overs, configured proxies, what an operator sees, and `stress`.

mod failing;
mod load;
mod stress;
mod tables;
mod take_over;
mod watching;

use crate::support::*;
use minimalt_lab::{Daemon, Datapath, Lab, Namespace, Offloads, PATIENCE, output, wait_for};
use serde_json::Value;
use std::io::{Read, Write};
use std::net::TcpStream;

fn call_port(namespace: &Namespace, port: u16) -> std::io::Result<TcpStream> {
    let stream = namespace.enter(|| TcpStream::connect(("127.0.0.1", port)))?;
    stream.set_read_timeout(Some(PATIENCE)).map(|()| stream)
}

#[track_caller]
fn check_echoes(mut stream: impl Read + Write) {
    let mut answer = [0; 5];
    stream.write_all(b"again").and_then(|()| stream.read_exact(&mut answer)).unwrap();
    assert_eq!(&answer, b"again");
}

pub fn connections(daemon: &Daemon) -> Vec<Value> {
    let list = output(&mut daemon.cli(&["connections", "--json"])).unwrap();
    serde_json::from_str::<Value>(&list).unwrap()["connections"].as_array().unwrap().clone()
}
