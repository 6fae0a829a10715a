//! The example programs, between two namespaces.

use minimalt_lab::{INTERFACE, Lab, Offloads, Process, output, wait_for};
use minimalt_runtime::{Connection, Dial, Endpoint};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// Returns it with its address.
fn start(lab: &Lab, program: &str, place: &str) -> (Process, String) {
    let mut command = lab.server.command(program);
    let server = Process::spawn(command.arg(lab.path("key")).arg(place), &lab.path("log")).unwrap();
    wait_for("its address", || server.log().ends_with('\n')).unwrap();
    let address = server.log().trim().into();
    (server, address)
}

#[test]
fn hyper_fetches_a_page() {
    let lab = Lab::direct(Offloads::Wire, 1).unwrap();
    let (_server, address) = start(&lab, env!("CARGO_BIN_EXE_http-server"), "[::]:7400");
    let mut client = lab.client.command(env!("CARGO_BIN_EXE_http-client"));
    assert_eq!(output(client.args([&address, "/page"])).unwrap(), "hello from /page\n");
}

#[tokio::test]
async fn one_endpoint_serves_four_queues_behind_the_gate() {
    let lab = Lab::direct(Offloads::Wire, 4).unwrap();
    let (_server, address) = start(&lab, env!("CARGO_BIN_EXE_xdp-echo"), INTERFACE);
    assert!(lab.server.run(&format!("ip link show {INTERFACE}")).unwrap().contains("prog/xdp"));
    // So that only what the gate redirects arrives.
    let chain = "chain input { type filter hook input priority 0; udp dport 7400 drop; }";
    lab.server.run(&format!("nft 'table inet filter {{ {chain}; }}'")).unwrap();
    lab.client.join();
    for _ in 0..8 {
        let connection = Endpoint::client().unwrap().connect(&Dial::new(&address, "echo")).await;
        let Connection { mut sender, mut receiver } = connection.unwrap();
        let (sent, mut received) = (vec![7; 1 << 20], Vec::new());
        let send = async { sender.write_all(&sent).await.and(sender.shutdown().await) };
        tokio::try_join!(send, receiver.read_to_end(&mut received)).unwrap();
        assert!(received == sent);
    }
}
