//! The rules for sending one request again, under any loss, duplication and reordering.
//!
//! A packet that has been sent may arrive at any later step, any number of times, or never. Time is
//! the count of the server's restarts and ended tunnels, which is all that *quiet* tells apart.

use crate::{AT_MOST_ONCE, PROGRESS};
use stateright::{Model, Property};
use std::collections::{BTreeMap, BTreeSet};

const TUNNELS: u8 = 3;
const EVENTS: u8 = 3;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Rule {
    /// A first packet opens one tunnel.
    ReplaySet,
    /// The replay set is lost in a restart, so the ephemeral key is too.
    NewKeyAtRestart,
    /// A server that calls an unopened tunnel gone never opens it.
    Abandon,
    /// A client sends again only what left within the quiet.
    Quiet,
}

impl Rule {
    pub const ALL: [Self; 4] = [Self::ReplaySet, Self::NewKeyAtRestart, Self::Abandon, Self::Quiet];
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Packet {
    First { tunnel: u8, key: u8 },
    Question { tunnel: u8, key: u8 },
    Gone { tunnel: u8, quiet_since: u8, key: u8 },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Step {
    Arrives(Packet),
    ClientSends,
    ServerEnds(u8),
    ServerRestarts,
}

#[derive(Debug, Clone, Default, PartialEq, Hash)]
pub struct State {
    now: u8,
    sent: BTreeSet<Packet>,
    tunnel: u8,
    client_key: u8,
    first_sent: Option<u8>,
    server_key: u8,
    started: u8,
    replay_set: BTreeSet<u8>,
    open: BTreeSet<u8>,
    ended: BTreeMap<u8, u8>,
    deliveries: u8,
}

pub struct Delivery {
    pub without: Option<Rule>,
}

impl Delivery {
    fn has(&self, rule: Rule) -> bool {
        self.without != Some(rule)
    }

    fn receive(&self, state: &mut State, packet: Packet) {
        let can_open = |state: &State, tunnel, key| {
            key == state.server_key
                && !(self.has(Rule::ReplaySet) && state.replay_set.contains(&tunnel))
        };
        match packet {
            Packet::First { tunnel, key } if can_open(state, tunnel, key) => {
                state.replay_set.insert(tunnel);
                state.deliveries += u8::from(state.open.insert(tunnel));
            }
            Packet::Question { tunnel, key } if !state.open.contains(&tunnel) => {
                let quiet_since = match can_open(state, tunnel, key) {
                    true => 0,
                    false => *state.ended.get(&tunnel).unwrap_or(&state.started),
                };
                state.replay_set.extend(Some(tunnel).filter(|_| self.has(Rule::Abandon)));
                state.sent.insert(Packet::Gone { tunnel, quiet_since, key: state.server_key });
            }
            Packet::Gone { tunnel, quiet_since, key } if tunnel == state.tunnel => {
                let is_safe = state.first_sent >= Some(quiet_since) || !self.has(Rule::Quiet);
                // Otherwise the request fails, and the client has no more to send.
                state.tunnel = if is_safe { tunnel + 1 } else { TUNNELS };
                (state.client_key, state.first_sent) = (key, None);
            }
            _ => {}
        }
    }
}

impl Model for Delivery {
    type State = State;
    type Action = Step;

    fn init_states(&self) -> Vec<State> {
        vec![State::default()]
    }

    fn actions(&self, state: &State, steps: &mut Vec<Step>) {
        steps.extend(state.sent.iter().copied().map(Step::Arrives));
        steps.extend((state.tunnel < TUNNELS).then_some(Step::ClientSends));
        if state.now < EVENTS {
            steps.extend(
                state.open.iter().copied().map(Step::ServerEnds).chain([Step::ServerRestarts]),
            );
        }
    }

    fn next_state(&self, before: &State, step: Step) -> Option<State> {
        let (mut state, tunnel, key) = (before.clone(), before.tunnel, before.client_key);
        match step {
            Step::Arrives(packet) => self.receive(&mut state, packet),
            Step::ClientSends => {
                state.first_sent.get_or_insert(state.now);
                state
                    .sent
                    .extend([Packet::First { tunnel, key }, Packet::Question { tunnel, key }]);
            }
            Step::ServerEnds(tunnel) => {
                state.now += 1;
                state.open.remove(&tunnel);
                state.ended.insert(tunnel, state.now);
            }
            Step::ServerRestarts => {
                state.now += 1;
                state.started = state.now;
                state.server_key += u8::from(self.has(Rule::NewKeyAtRestart));
                (state.replay_set, state.open, state.ended) = Default::default();
            }
        }
        Some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(AT_MOST_ONCE, |_, state: &State| state.deliveries <= 1),
            Property::sometimes(PROGRESS, |_, state: &State| {
                state.started > 0 && state.open.contains(&(TUNNELS - 1))
            }),
        ]
    }
}
