//! The real protocol core in the simulator, under every schedule of up to so many faults.
//!
//! A state is a schedule, and is judged by running one story under it: a request that begins in the
//! first packet and ends after the first post-quantum exchange, and then a second request.

use crate::{AT_MOST_ONCE, PROGRESS, SAME_KEY};
use minimalt_proto::{Config, PostQuantum};
use minimalt_sim::{Fate, Host, Outcome, Plan, Sim};
use stateright::{Model, Property};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

/// The round trip is 20 ms.
const OVERTAKEN: Duration = Duration::from_millis(30);
/// Past a timeout, a probe and a restart.
const LONG: Duration = Duration::from_millis(700);
const PAUSE: Duration = Duration::from_millis(400);
const PATIENCE: Duration = Duration::from_secs(10);
/// Every other promise that the simulator checks, such as that no nonce repeats.
const OTHERS: &str = "the other promises";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Fault {
    Packet(Fate),
    /// These come just after the packet has left.
    ServerRestarts,
    ServerIsTakenOver,
    ClientIsTakenOver,
    ClientMoves,
}

const FAULTS: [Fault; 9] = [
    Fault::Packet(Fate::Lost),
    Fault::Packet(Fate::Late(OVERTAKEN)),
    Fault::Packet(Fate::Late(LONG)),
    Fault::Packet(Fate::Repeated(OVERTAKEN)),
    Fault::Packet(Fate::Repeated(LONG)),
    Fault::ServerRestarts,
    Fault::ServerIsTakenOver,
    Fault::ClientIsTakenOver,
    Fault::ClientMoves,
];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Sabotage {
    RestartKeepsEphemeralKey,
    TakeOverAltersWaitingMix,
}

/// Each fault, with the index of its packet.
type Schedule = Vec<(usize, Fault)>;

#[derive(Debug, Clone, PartialEq, Hash)]
pub struct Run {
    schedule: Schedule,
    /// Until the first request had its outcome. Each can take a further fault.
    packets: usize,
    broken: Option<&'static str>,
}

#[derive(Debug, Clone, Copy)]
pub struct Schedules {
    post_quantum: PostQuantum,
    one_time_ids: bool,
    max_faults: usize,
    sabotage: Option<Sabotage>,
}

fn alter_waiting_mix([endpoint, _]: &mut [Vec<u8>; 2]) {
    let field = b"waiting\xc4\x20";
    let at = endpoint.windows(field.len()).position(|bytes| bytes == field);
    at.into_iter().for_each(|at| endpoint[at + field.len()] ^= 1);
}

fn have_same_mixed_keys(sim: &Sim) -> bool {
    let busy = |host: &Host| {
        let tunnel = host.endpoint.tunnels().find(|it| it.connections > 0 && it.post_quantum)?;
        Some((tunnel.id?, tunnel.generation))
    };
    busy(&sim.client).is_some() && busy(&sim.client) == busy(&sim.server)
}

impl Schedules {
    pub fn all(max_faults: usize) -> [Self; 5] {
        let plain = Self {
            post_quantum: PostQuantum::Auto,
            one_time_ids: false,
            max_faults,
            sabotage: None,
        };
        let sabotaged = |sabotage| Self { max_faults: 2, sabotage: Some(sabotage), ..plain };
        [
            plain,
            Self { post_quantum: PostQuantum::Require, ..plain },
            Self { one_time_ids: true, ..plain },
            sabotaged(Sabotage::RestartKeepsEphemeralKey),
            sabotaged(Sabotage::TakeOverAltersWaitingMix),
        ]
    }

    pub fn breaks(&self) -> Option<&'static str> {
        self.sabotage.map(|sabotage| match sabotage {
            Sabotage::RestartKeepsEphemeralKey => AT_MOST_ONCE,
            Sabotage::TakeOverAltersWaitingMix => SAME_KEY,
        })
    }

    /// A few are enough to show a sabotage.
    fn faults(&self) -> &'static [Fault] {
        match self.sabotage {
            None => &FAULTS,
            Some(Sabotage::RestartKeepsEphemeralKey) => {
                &[Fault::Packet(Fate::Repeated(LONG)), Fault::ServerRestarts]
            }
            Some(Sabotage::TakeOverAltersWaitingMix) => &[Fault::ServerIsTakenOver],
        }
    }

    fn inflict(&self, sim: &mut Sim, fault: Fault, at_start: &[Vec<u8>; 2]) {
        let now = sim.now();
        match (fault, self.sabotage) {
            (Fault::Packet(_), _) => {}
            (Fault::ServerRestarts, Some(Sabotage::RestartKeepsEphemeralKey)) => {
                sim.roll_back_server(at_start)
            }
            (Fault::ServerRestarts, _) => sim.crash_server(Duration::from_millis(1)),
            (Fault::ServerIsTakenOver, Some(Sabotage::TakeOverAltersWaitingMix)) => {
                let mut snapshot = sim.server.save();
                alter_waiting_mix(&mut snapshot);
                sim.server.restore(&snapshot, now);
            }
            (Fault::ServerIsTakenOver, _) => sim.server.take_over(now),
            (Fault::ClientIsTakenOver, _) => sim.client.take_over(now),
            (Fault::ClientMoves, _) => sim.move_client(false),
        }
    }

    /// The number of packets, and whether both ends agreed. It panics if a promise is broken.
    fn tell_story(&self, schedule: &Schedule) -> (usize, bool) {
        let Self { post_quantum, one_time_ids, .. } = *self;
        let mut sim = Sim::with(Config { post_quantum, one_time_ids, ..Config::default() });
        sim.run_for(Duration::ZERO);
        let at_start = sim.server.save();
        for (index, fault) in schedule {
            if let Fault::Packet(fate) = fault {
                sim.network.fates.insert(*index, *fate);
            }
        }
        let first =
            sim.start(Plan { pause: (14, PAUSE), answers_after_end: true, ..Plan::exchange() });
        for (index, fault) in schedule {
            sim.run_until(PATIENCE, |sim| sim.network.capture.len() > *index);
            self.inflict(&mut sim, *fault, &at_start);
        }
        sim.run_until(PATIENCE, |sim| sim.flows[first].outcome.is_some());
        let (packets, has_restarted) = (
            sim.network.capture.len(),
            schedule.iter().any(|(_, it)| *it == Fault::ServerRestarts),
        );
        let has_survived =
            sim.flows[first].outcome.is_some_and(|it| it == Outcome::Clean || has_restarted);
        sim.run_for(2 * LONG);
        let second = sim.start(Plan { linger: 4 * LONG, ..Plan::exchange() });
        if !(has_survived && sim.run_until(4 * LONG, have_same_mixed_keys)) {
            return (packets, false);
        }
        let is_served = sim.finish(second).outcome == Some(Outcome::Clean);
        sim.check_nothing_is_left();
        (packets, is_served)
    }

    fn run(&self, schedule: Schedule) -> Run {
        let (packets, broken) = match catch_unwind(AssertUnwindSafe(|| self.tell_story(&schedule)))
        {
            Ok((packets, agree)) => (packets, (!agree).then_some(SAME_KEY)),
            Err(panic) => {
                let is_twice =
                    panic.downcast_ref::<String>().is_some_and(|it| it.contains("service twice"));
                (0, Some(if is_twice { AT_MOST_ONCE } else { OTHERS }))
            }
        };
        Run { schedule, packets, broken }
    }
}

impl Model for Schedules {
    type State = Run;
    type Action = (usize, Fault);

    fn init_states(&self) -> Vec<Run> {
        vec![self.run(Vec::new())]
    }

    fn actions(&self, run: &Run, faults: &mut Vec<(usize, Fault)>) {
        let last = run.schedule.last().copied();
        let indexes = last.map_or(0, |(index, _)| index)..run.packets;
        // A packet has one fate, which comes before whatever follows it.
        let is_free = |(index, fault): &(usize, Fault)| {
            last.is_none_or(|(taken, _)| taken < *index || !matches!(fault, Fault::Packet(_)))
        };
        if run.schedule.len() < self.max_faults {
            faults.extend(
                indexes
                    .flat_map(|index| self.faults().iter().map(move |fault| (index, *fault)))
                    .filter(is_free),
            );
        }
    }

    fn next_state(&self, run: &Run, fault: (usize, Fault)) -> Option<Run> {
        Some(self.run([&run.schedule[..], &[fault]].concat()))
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(AT_MOST_ONCE, |_, run: &Run| run.broken != Some(AT_MOST_ONCE)),
            Property::always(SAME_KEY, |_, run: &Run| run.broken != Some(SAME_KEY)),
            Property::always(OTHERS, |_, run: &Run| run.broken != Some(OTHERS)),
            Property::sometimes(PROGRESS, |model: &Self, run: &Run| {
                run.schedule.len() == model.max_faults
            }),
        ]
    }
}
