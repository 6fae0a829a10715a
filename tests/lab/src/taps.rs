//! A wire between two taps. A tap reports its queues as a real NIC does, which veth does not.

use crate::{INTERFACE, Namespace};
use anyhow::Result;
use etherparse::{SlicedPacket, TransportSlice};
use nix::poll::{PollFd, PollFlags, poll};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use tun_rs::{DeviceBuilder, Layer, SyncDevice};

const STOP_CHECK_MS: u16 = 50;
/// More than any window, so that the copying thread's pauses lose nothing.
const QUEUE_LEN: u32 = 10_000;

#[derive(Default)]
struct State {
    /// The client's queues, and the server's.
    ends: Mutex<[Vec<Arc<SyncDevice>>; 2]>,
    stopped: AtomicBool,
}

/// A UDP datagram arrives on the queue of the sum of its ports, modulo the number of queues.
pub struct Taps(Arc<State>);

fn queue_of(frame: &[u8], queues: usize) -> usize {
    match SlicedPacket::from_ethernet(frame).map(|packet| packet.transport) {
        Ok(Some(TransportSlice::Udp(udp))) => {
            (usize::from(udp.source_port()) + usize::from(udp.destination_port())) % queues
        }
        _ => 0,
    }
}

impl Taps {
    pub(crate) fn start(namespaces: [&Namespace; 2], queues: usize) -> Result<Self> {
        let state = Arc::<State>::default();
        for (namespace, end) in namespaces.iter().zip(&mut *state.ends.lock().expect("it is new")) {
            let tap = || DeviceBuilder::new().name(INTERFACE).layer(Layer::L2).multi_queue(true);
            for _ in 0..queues {
                end.push(Arc::new(
                    namespace.enter(|| tap().mtu(1500).tx_queue_len(QUEUE_LEN).build_sync())?,
                ));
            }
        }
        let taps = Self(state.clone());
        std::thread::spawn(move || carry(&state));
        Ok(taps)
    }

    /// As `ethtool -L` would on a NIC. A tap has as many queues as it has descriptors.
    pub fn add_server_queue(&self, server: &Namespace) -> Result<()> {
        let [_, queues] = &mut *self.0.ends.lock().expect("no thread panics");
        queues.push(Arc::new(server.enter(|| queues[0].try_clone())?));
        Ok(())
    }
}

impl Drop for Taps {
    fn drop(&mut self) {
        self.0.stopped.store(true, Relaxed);
    }
}

fn carry(state: &State) {
    let mut buffer = vec![0; 65_536];
    while !state.stopped.load(Relaxed) {
        let ends = state.ends.lock().expect("no thread panics").clone();
        let all: Vec<_> =
            (0..2).flat_map(|side| ends[side].iter().map(move |queue| (side, queue))).collect();
        let mut waits: Vec<_> =
            all.iter().map(|(_, queue)| PollFd::new(queue.as_fd(), PollFlags::POLLIN)).collect();
        let _ = poll(&mut waits, STOP_CHECK_MS);
        for ((side, queue), wait) in all.iter().zip(&waits) {
            if wait.revents().is_some_and(|events| events.contains(PollFlags::POLLIN))
                && let Ok(len) = queue.recv(&mut buffer)
            {
                let (far, frame) = (&ends[1 - side], &buffer[..len]);
                let _ = far[queue_of(frame, far.len())].send(frame);
            }
        }
    }
}
