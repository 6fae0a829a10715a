//! First packets wait here, so that key agreements never hold up established tunnels for long.

use minimalt_io::Arrival;
use minimalt_proto::limits::MAX_PACKET;
use std::collections::VecDeque;

const CAPACITY: usize = 1024;
const PER_TURN: usize = 8;
/// With this many waiting, another worker would answer sooner.
const BACKLOG: usize = 128;

pub(super) struct Handshakes {
    waiting: VecDeque<(Arrival, usize, [u8; MAX_PACKET])>,
    pub shed: u64,
}

impl Handshakes {
    pub fn new() -> Self {
        Self { waiting: VecDeque::with_capacity(CAPACITY), shed: 0 }
    }

    pub fn defer(&mut self, arrival: Arrival, packet: &[u8]) {
        if self.waiting.len() == CAPACITY {
            return self.shed += 1;
        }
        let (.., bytes) = self.waiting.push_back_mut((arrival, packet.len(), [0; MAX_PACKET]));
        bytes[..packet.len()].copy_from_slice(packet);
    }

    pub fn has_backlog(&self) -> bool {
        self.waiting.len() >= BACKLOG
    }

    /// True if more are waiting.
    pub fn run_some(&mut self, mut run: impl FnMut(Arrival, &mut [u8])) -> bool {
        for _ in 0..PER_TURN {
            let Some((arrival, len, bytes)) = self.waiting.front_mut() else { break };
            run(*arrival, &mut bytes[..*len]);
            self.waiting.pop_front();
        }
        if self.waiting.is_empty() {
            // Starts at the front again, so that a quiet worker touches only the first entries.
            self.waiting.clear();
        }
        !self.waiting.is_empty()
    }
}
