use crate::context::Context;
use crate::handles::Owner;
use crate::wire::header::TunnelId;
use crate::wire::puzzle::{Puzzle, Solution};
use crate::{Event, PuzzleJob};
use serde::{Deserialize, Serialize};

/// The puzzle that a gate has posed for one ID.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct GatePuzzle {
    pub solution: Option<Solution>,
    /// The difficulty of the last puzzle, if that was above the limit.
    pub too_hard: Option<u8>,
    pub(super) solving: bool,
}

impl GatePuzzle {
    /// Anyone on the path can forge a puzzle, so one neither stops the sending nor fails a request.
    pub fn on_posed(&mut self, cx: &mut Context, owner: Owner, id: TunnelId, packet: &[u8]) {
        let puzzle = Puzzle::from_packet(packet);
        self.too_hard = Some(puzzle.bits).filter(|bits| *bits > cx.config.max_puzzle_bits);
        if self.too_hard.is_none() && !std::mem::replace(&mut self.solving, true) {
            cx.events.push_back(Event::Solve(PuzzleJob { puzzle, owner, posed_for: Some(id) }));
        }
    }

    /// True if there is a new solution to send.
    pub fn on_solved(&mut self, solution: Option<Solution>) -> bool {
        self.solving = false;
        self.solution = solution.or(self.solution);
        solution.is_some()
    }
}
