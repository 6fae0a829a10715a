//! `minimalt-runtime` in this process, with a daemon as its peer.

use crate::support::*;
use minimalt_client::Client;
use minimalt_lab::{Datapath, SERVER};
use minimalt_runtime::rpc::{Caller, Function, Service};
use minimalt_runtime::{Allow, Connection, Dial, Endpoint, keyfile};
use std::sync::Arc;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

pub async fn check_stream(connection: Connection, len: usize) {
    let Connection { mut sender, mut receiver } = connection;
    let (sent, mut received) = (random_bytes(len), Vec::new());
    let send = async { sender.write_all(&sent).await.and(sender.shutdown().await) };
    tokio::try_join!(send, receiver.read_to_end(&mut received)).unwrap();
    assert!(received == sent);
}

#[tokio::test]
async fn library_and_client_crate_both_stream_to_a_daemon_that_demands_puzzles() {
    let pair = Pair::start(direct(), Datapath::Xdp, "", "puzzle.mode = 'always'");
    pair.lab.client.join();
    let dial = Dial::new(pair.server.host(), "echo");
    check_stream(Endpoint::client().unwrap().connect(&dial).await.unwrap(), 8 << 20).await;
    assert!(pair.server.count("gate/puzzles_solved") > 0);
    check_stream(Client::new(&pair.client.socket).connect(&dial).await.unwrap(), 8 << 20).await;
}

#[tokio::test]
async fn daemon_makes_typed_calls_to_a_library() {
    const WHO: Function<(), String> = Function::new(1);
    let pair = Pair::direct(Datapath::Udp);
    pair.lab.server.join();
    let server = Endpoint::builder().key(keyfile::generate()).bind((SERVER, 0).into()).unwrap();
    let listener = server.listen("who", Allow::Anyone).unwrap();
    let who = Service::new().handle(WHO, async |caller, ()| Ok(caller.get("user").unwrap().into()));
    tokio::spawn(async move { Arc::new(who).serve(&listener).await });
    let caller =
        Caller::dial(Client::new(&pair.client.socket), Dial::new(server.address().unwrap(), "who"));
    assert_eq!(caller.call(WHO, &(), minimalt_lab::PATIENCE).await.unwrap(), "-");
}

#[tokio::test]
async fn library_connection_survives_a_change_of_address() {
    let pair = Pair::routed(Datapath::Udp);
    pair.lab.client.join();
    let client = Endpoint::client().unwrap();
    let mut connection = client.connect(&Dial::new(pair.server.host(), "echo")).await.unwrap();
    connection.receiver.accepted().await.unwrap();
    let change = "ip addr flush dev lab0; ip addr add 10.78.0.50/24 dev lab0";
    pair.lab.client.run(&format!("{change}; ip route replace 10.0.0.0/8 via 10.78.0.9")).unwrap();
    check_stream(connection, 1 << 20).await;
}
