//! Finds out whether ECN works on a path, as RFC 9000 §13.4.2 does. No packet is marked until the
//! peer has sent counts, so a peer that does not know them never gets one.

use crate::wire::frame::EcnCounts;
use serde::{Deserialize, Serialize};

/// Few, since a path may drop every marked packet.
const TEST_PACKETS: u8 = 4;
/// A path that marks every packet through this many reductions does so whatever its load.
const MAX_ALL_CE_EPISODES: u8 = 8;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
enum State {
    #[default]
    Unknown,
    /// It stays here if the test packets are all lost.
    Testing {
        left: u8,
        has_worked: bool,
    },
    Capable,
    Failed,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct EcnValidator {
    state: State,
    /// The peer's last.
    counts: EcnCounts,
    /// Marked packets that the peer has counted, less those that it has acknowledged.
    surplus: i32,
    all_ce_episodes: u8,
}

impl EcnValidator {
    /// A timeout alone does not change this.
    pub fn is_working(&self) -> bool {
        matches!(self.state, State::Capable | State::Testing { left: 1.., has_worked: true })
    }

    fn is_capable(&self) -> bool {
        self.state == State::Capable
    }

    /// Whether to mark the next packet.
    pub fn poll_mark(&mut self) -> bool {
        if let State::Testing { left: left @ 1.., .. } = &mut self.state {
            *left -= 1;
            return true;
        }
        self.is_capable()
    }

    /// The route may have changed to one that drops marked packets.
    pub fn on_timeout(&mut self) {
        if self.is_capable() {
            self.state = State::Testing { left: TEST_PACKETS, has_worked: true };
        }
    }

    /// Marks have started a congestion episode.
    pub fn on_episode(&mut self) {
        self.all_ce_episodes += 1;
        if self.all_ce_episodes == MAX_ALL_CE_EPISODES {
            self.state = State::Failed;
        }
    }

    pub fn on_marked_acknowledged(&mut self) {
        self.surplus = self.surplus.saturating_sub(1);
    }

    /// Takes counts that are newer than any acknowledgment so far. Returns how many more packets
    /// have met congestion.
    pub fn on_counts(&mut self, counts: EcnCounts) -> u32 {
        let before = std::mem::replace(&mut self.counts, counts);
        if self.state == State::Unknown {
            self.state = State::Testing { left: TEST_PACKETS, has_worked: false };
            return 0;
        }
        let (ect0, ce) = (counts.ect0.wrapping_sub(before.ect0), counts.ce.wrapping_sub(before.ce));
        self.surplus = self.surplus.saturating_add_unsigned(ect0).saturating_add_unsigned(ce);
        if self.surplus < 0 {
            self.state = State::Failed;
        } else if (ect0 > 0 || ce > 0) && self.state != State::Failed {
            self.state = State::Capable;
        }
        if ect0 > 0 {
            self.all_ce_episodes = 0;
        }
        if self.is_capable() { ce } else { 0 }
    }
}
