//! Ports on loopback, as a runtime uses them.

use minimalt_io::*;
use minimalt_lab::{PATIENCE, shaped_packet};
use minimalt_proto::wire::header::{Kind, Role, TunnelId};
use minimalt_proto::{Config, Ecn, PacketSink, Path};
use std::time::Instant;

#[test]
fn packets_cause_no_allocations_even_when_another_worker_owns_them() {
    let options = Options::new(([127, 0, 0, 1], 0).into(), &Config::default(), None);
    let mut client = Datapath::bind(&options).unwrap();
    let mut server = Datapath::bind(&Options { workers: Some(2), ..options }).unwrap();
    let path = Path::udp(client.address.ip(), server.address);
    // One socket reads both IDs, so one of them is handed over.
    let packets = [0, 1].map(|worker| {
        let id = TunnelId::from_bits(worker as u64);
        assert!(server.workers[worker].table.claim(id.at(Role::Server), client.address));
        shaped_packet(Kind::ToServer, id, 1200)
    });
    let mut exchange = || {
        let sender = &mut client.workers[0].port;
        for packet in packets.iter().cycle().take(20) {
            sender.reserve(path, packet.len()).copy_from_slice(packet);
            sender.commit(packet.len(), Ecn::Ect0);
        }
        sender.flush();
        let (mut received, deadline) = ([0, 0], Instant::now() + PATIENCE);
        while received != [10, 10] {
            assert!(Instant::now() < deadline, "received {received:?}");
            for (index, WorkerIo { port, .. }) in server.workers.iter_mut().enumerate() {
                (0..Port::FIRST_FREE_TOKEN).for_each(|token| port.on_ready(mio::Token(token)));
                port.receive(now(), |arrival, packet| {
                    assert_eq!(arrival.origin.ecn, Ecn::Ect0);
                    assert_eq!(packet, packets[index]);
                    received[index] += 1;
                });
            }
        }
    };
    exchange();
    let allocations = allocation_counter::measure(|| (0..999).for_each(|_| exchange()));
    assert_eq!(allocations.count_total, 0);
    let handed_over = server.workers.iter().map(|worker| worker.port.counters().handed_over);
    assert_eq!(handed_over.sum::<u64>(), 10_000);
}

#[test]
fn datapath_and_watcher_can_move_between_threads() {
    fn is_send<T: Send>() {}
    is_send::<(Datapath, NetworkWatcher, PortHandle)>();
}
