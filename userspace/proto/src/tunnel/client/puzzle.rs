//! A client's answers to puzzles inside its tunnel (§5.7).

use crate::context::Context;
use crate::tunnel::Core;
use crate::wire::puzzle::{Puzzle, Solution};
use crate::{Event, PuzzleJob, Time};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The solution that first validates an address waits this long to share a packet.
const VALIDATION_DELAY: Duration = Duration::from_micros(500);
/// Solving an easier puzzle here costs less than handing it to another thread.
const MAX_INLINE_BITS: u8 = 4;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Solver {
    /// An [`Event::Solve`] is outstanding.
    pub solving: bool,
    /// The latest solution is kept, since the server repeats its puzzle until that arrives.
    solution: Option<Solution>,
    pub solution_due: bool,
    delayed_until: Time,
}

impl Solver {
    /// False if the puzzle is too hard.
    pub fn on_puzzle(&mut self, core: &Core, cx: &mut Context, puzzle: Puzzle) -> bool {
        // Do not delay if the server is waiting for work, or has used half of its credit.
        if puzzle.bits > 0 || core.bytes_received > core.bytes_sent / 2 {
            self.delayed_until = Time::ZERO;
        } else if self.solution.is_none() {
            self.delayed_until = cx.now + VALIDATION_DELAY;
        }
        if self.has_solved(puzzle) {
            self.solution_due = true;
        } else if puzzle.bits <= MAX_INLINE_BITS {
            self.queue(puzzle.solve());
        } else if puzzle.bits > cx.config.max_puzzle_bits {
            return false;
        } else if !std::mem::replace(&mut self.solving, true) {
            let job = PuzzleJob { puzzle, owner: core.owner(), posed_for: None };
            cx.events.push_back(Event::Solve(job));
        }
        true
    }

    pub fn has_solved(&self, puzzle: Puzzle) -> bool {
        self.solution.is_some_and(|solution| solution.puzzle() == puzzle)
    }

    pub fn queue(&mut self, solution: Option<Solution>) {
        if solution.is_some() {
            (self.solution, self.solution_due) = (solution, true);
        }
    }

    pub fn send_at(&self) -> Option<Time> {
        self.solution_due.then_some(self.delayed_until)
    }

    pub fn take_due(&mut self) -> Option<Solution> {
        self.solution.filter(|_| std::mem::take(&mut self.solution_due))
    }
}
