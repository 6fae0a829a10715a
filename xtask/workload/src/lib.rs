//! The benchmark's load and service. Every transport that is a byte stream runs this same code.

pub mod load;
mod polling;
mod sample;
pub mod server;

pub use load::Way;
pub use polling::Polling;
pub use sample::{Sample, Stopwatch};

use socket2::Socket;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::time::Duration;

/// The paper's exchange.
pub const REQUEST: [u8; 28] = [b'Q'; 28];
pub const REPLY: [u8; 58] = [b'A'; 58];
/// Bytes of a bulk transfer, which get no reply.
pub const BULK: u8 = b'B';
/// Ends a bulk transfer. The service answers with the number of bytes before it.
pub const BULK_END: u8 = b'E';
pub const BLOCK: usize = 256 * 1024;
pub const AT_ONCE: usize = 32;
pub const PEERS: usize = 64;
/// A server that polls does so for this long after its last work, so that it leaves its core to the
/// next transport.
pub const POLL_FOR: Duration = Duration::from_millis(1);
/// A load that waits this long for a reply fails.
pub const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Workload {
    /// A new tunnel or handshake, and one exchange, serially.
    Tunnels,
    /// A new connection and one exchange, serially; on an open tunnel where there are tunnels.
    Connections,
    /// The same, [`AT_ONCE`] at a time.
    Parallel,
    /// Exchanges on one connection.
    Exchanges,
    /// Exchanges by [`PEERS`] callers at once, each with a tunnel or connection of its own.
    Peers,
    Bulk,
}

impl Workload {
    pub const ALL: [Self; 6] = [
        Self::Tunnels,
        Self::Connections,
        Self::Parallel,
        Self::Exchanges,
        Self::Peers,
        Self::Bulk,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Tunnels => "tunnels",
            Self::Connections => "connections",
            Self::Parallel => "parallel",
            Self::Exchanges => "exchanges",
            Self::Peers => "peers",
            Self::Bulk => "bulk",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|workload| workload.name() == name)
    }
}

/// How long to run untimed before a measurement of this length.
pub fn warm_up(span: Duration) -> Duration {
    (span / 8).min(Duration::from_millis(200))
}

/// What the application puts on top of its socket.
pub trait Layer {
    type Stream: Read + Write + AsRawFd;
    /// It never sleeps in the kernel.
    const POLLS: bool = false;

    fn wrap(&self, socket: Socket) -> io::Result<Self::Stream>;
}

pub struct Plain;

impl Layer for Plain {
    type Stream = Socket;

    fn wrap(&self, socket: Socket) -> io::Result<Socket> {
        Ok(socket)
    }
}
