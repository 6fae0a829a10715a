//! Solves servers' puzzles on one thread of its own, within a share of one CPU.

use minimalt_io::now;
use minimalt_proto::wire::puzzle::Solution;
use minimalt_proto::{PuzzleJob, Time};
use std::sync::mpsc::Receiver;
use std::time::Duration;

pub const MAX_JOBS: usize = 1024;
/// About a millisecond of work.
const SLICE: u64 = 1 << 16;
/// A gate has stopped taking the solution by then.
const TIMEOUT: Duration = Duration::from_secs(4);
/// After a burst of this much work, the thread rests as long as it works.
const BURST: Duration = Duration::from_secs(2);

struct Task {
    worker: usize,
    job: PuzzleJob,
    tried: u64,
    expires: Time,
}

/// Each job comes with its worker's number. It returns once no more can come.
pub fn run(jobs: &Receiver<(usize, PuzzleJob)>, done: impl Fn(usize, PuzzleJob, Option<Solution>)) {
    let (mut tasks, mut rested_at) = (Vec::<Task>::new(), Time::ZERO);
    loop {
        let first = tasks.is_empty().then(|| jobs.recv().ok()).flatten();
        let arrivals = first.into_iter().chain(jobs.try_iter()).take(MAX_JOBS - tasks.len());
        tasks.extend(arrivals.map(|(worker, job)| Task {
            worker,
            job,
            tried: 0,
            expires: now() + TIMEOUT,
        }));
        // The easiest goes first, so that one hostile server cannot hold up the others.
        let Some(index) = (0..tasks.len()).min_by_key(|index| tasks[*index].job.puzzle.bits) else {
            return;
        };
        let (task, started) = (&mut tasks[index], now());
        let end = task.job.puzzle.guesses().end;
        let guesses = task.tried..end.min(task.tried + SLICE);
        task.tried = if started < task.expires { guesses.end } else { end };
        let solution = task.job.puzzle.search(guesses);
        if solution.is_some() || task.tried == end {
            let task = tasks.remove(index);
            done(task.worker, task.job, solution);
        }
        rested_at = rested_at.max(started) + 2 * (now() - started);
        std::thread::sleep((rested_at - now()).saturating_sub(BURST));
    }
}
