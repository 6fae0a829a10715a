//! Streams the workers' packets as a pcap file, since tcpdump misses what the gate redirects.

use super::exchange::Exchange;
use crate::caller::has_hung_up;
use crate::server::Node;
use etherparse::PacketBuilder;
use minimalt_runtime::engine::{Captured, WorkerCommand};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, SystemTime};
use tokio::sync::mpsc;

const QUEUE_LEN: usize = 8192;
const HANG_UP_CHECK: Duration = Duration::from_millis(100);
const TIME_TO_LIVE: u8 = 64;
/// The magic number of microsecond times, version 2.4, no time zone or accuracy, the longest
/// packet, and LINKTYPE_RAW.
const FILE_HEADER: [u32; 6] = [0xa1b2_c3d4, 0x0004_0002, 0, 0, 65_535, 101];

/// Workers see only the payload, so the IP and UDP headers are made up again.
fn append(out: &mut Vec<u8>, packet: &Captured, port: u16) {
    let (mut from, mut to) = (packet.path.remote, SocketAddr::new(packet.path.local, port));
    if packet.outgoing {
        std::mem::swap(&mut from, &mut to);
    }
    let builder = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            PacketBuilder::ipv4(from.octets(), to.octets(), TIME_TO_LIVE)
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            PacketBuilder::ipv6(from.octets(), to.octets(), TIME_TO_LIVE)
        }
        _ => return,
    };
    let builder = builder.udp(from.port(), to.port());
    let len = builder.size(packet.bytes.len()) as u32;
    let time = packet.at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    out.extend(
        [time.as_secs() as u32, time.subsec_micros(), len, len]
            .map(u32::to_le_bytes)
            .as_flattened(),
    );
    builder.write(out, &packet.bytes).expect("a packet fits a UDP datagram");
}

/// Runs until the application closes its socket.
pub(super) async fn capture(node: &Node, exchange: &Exchange) {
    let ((sender, mut packets), mut batch) = (mpsc::channel(QUEUE_LEN), Vec::new());
    node.broadcast(|| WorkerCommand::Capture(sender.clone()));
    if !exchange.is_answered() {
        exchange.answer([b"OK\n", FILE_HEADER.map(u32::to_le_bytes).as_flattened()].concat());
    }
    while exchange.flush().await.is_ok() && !has_hung_up(&exchange.socket) {
        let _ = tokio::time::timeout(HANG_UP_CHECK, packets.recv_many(&mut batch, 256)).await;
        let mut out = Vec::new();
        batch.drain(..).for_each(|packet| append(&mut out, &packet, node.steering.port()));
        exchange.answer(out);
    }
}
