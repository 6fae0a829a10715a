//! The interface between a worker's port and each way of moving packets.

use crate::gate::Mark;
use minimalt_proto::{Ecn, Path, Time};
use mio::{Registry, Token};
use std::io;

/// Moves batches of packets for one worker. No method may block.
pub trait Carrier: Send {
    /// Registers all its sockets under `token`. It may clone the registry for later ones.
    fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()>;

    /// Called when one of its sockets may have become ready.
    fn on_ready(&mut self) {}

    /// Passes a bounded number of packets to `deliver`, on every turn. True if more may be waiting.
    fn receive(&mut self, deliver: &mut dyn FnMut(Received)) -> bool;

    /// Sends or queues the whole batch, or returns false to leave it to the next carrier. The UDP
    /// carrier is the last.
    fn send(&mut self, now: Time, batch: &Batch) -> bool;

    /// Sends what is queued.
    fn flush(&mut self) {}

    /// Whether queued packets need another [`Self::flush`], for which no event will come.
    fn is_stalled(&self) -> bool {
        false
    }

    /// False if it takes no batches for UDP paths, so that the port need not offer it those.
    fn can_send(&self) -> bool {
        true
    }

    /// False if it cannot work while the UDP socket has the kernel merge datagrams.
    fn allows_gro(&self) -> bool {
        true
    }

    fn counters(&self) -> PortCounters;
}

/// The device and queue on which a packet arrived, if it bypassed the kernel's network stack.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ingress {
    pub device: u32,
    pub queue: u16,
}

/// A packet in a carrier's buffer, where the worker decrypts it.
pub struct Received<'a> {
    pub path: Path,
    pub ecn: Ecn,
    pub bytes: &'a mut [u8],
    /// The owner and mark, if the kernel's gate has admitted it. Otherwise the Rust gate decides.
    pub admitted: Option<(u8, Mark)>,
    pub ingress: Option<Ingress>,
    /// Every worker reads a share of this carrier's traffic, so a tunnel can live where it is read.
    pub is_spread: bool,
}

/// Packets for one path, end to end. All have the same length, except that the last may be shorter.
pub struct Batch<'a> {
    pub path: Path,
    pub source_port: u16,
    pub ecn: Ecn,
    /// How the last packet on this path arrived.
    pub ingress: Option<Ingress>,
    pub segment_len: usize,
    pub bytes: &'a [u8],
    /// Whether packets of the UDP socket are still queued, which this batch would overtake.
    pub udp_is_busy: &'a dyn Fn() -> bool,
}

impl Batch<'_> {
    pub fn packets(&self) -> std::slice::Chunks<'_, u8> {
        self.bytes.chunks(self.segment_len)
    }
}

macro_rules! port_counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Debug, Clone, Copy, Default)]
        pub struct PortCounters { $($(#[$doc])* pub $name: u64,)* }

        impl PortCounters {
            pub fn named(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($name), self.$name)),*].into_iter()
            }
        }

        impl std::ops::AddAssign for PortCounters {
            fn add_assign(&mut self, other: Self) {
                $(self.$name += other.$name;)*
            }
        }
    };
}

port_counters! {
    received_xdp,
    received_udp,
    sent_xdp,
    sent_udp,
    /// Passed to the worker that owns their tunnel.
    handed_over,
    /// Admitted by the gate, but a ring was full.
    dropped_overflow,
    /// Frames in an AF_XDP socket that lack the gate's mark or valid headers.
    dropped_unreadable,
    received_tcp,
    sent_tcp,
    /// Through this host's relays.
    received_relayed,
    sent_relayed,
    send_errors,
    /// Those of the send errors that the firewall caused.
    send_refused,
}
