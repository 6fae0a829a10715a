//! The rules by which a generation gets its mix, under any loss, duplication and reordering.
//!
//! A packet that has been sent may arrive at any later step, any number of times, or never. A mix is
//! the list of the encapsulations that went into it, so two are equal only if their secrets are.

use crate::{PROGRESS, SAME_KEY};
use stateright::{Model, Property};
use std::collections::BTreeSet;

const GENERATIONS: u8 = 4;
const EXCHANGES: usize = 3;
/// One more than an honest server makes.
const ENCAPSULATIONS: u8 = EXCHANGES as u8 + 1;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Rule {
    /// A server answers each exchange once.
    IgnoreRepeatedKey,
    /// A client takes only the ciphertext of the exchange that it is running.
    IgnoreOldCiphertext,
    /// A client starts no exchange until it has used the last.
    OneWaitingMix,
    /// A server keeps the older mix until a packet has the newer.
    TryBothMixes,
}

impl Rule {
    pub const ALL: [Self; 4] = [
        Self::IgnoreRepeatedKey,
        Self::IgnoreOldCiphertext,
        Self::OneWaitingMix,
        Self::TryBothMixes,
    ];
}

type Mix = Vec<u8>;

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Keys {
    generation: u8,
    mix: Mix,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Packet {
    /// With the number of the exchange whose public key it carries.
    ToServer(Keys, Option<usize>),
    ToClient {
        keys: Keys,
        exchange: usize,
        ciphertext: u8,
    },
}

#[derive(Debug, Clone, PartialEq)]
pub enum Step {
    Arrives(Packet),
    ClientRekeys,
    ClientSendsKey,
    ServerSendsCiphertext,
}

#[derive(Debug, Clone, Default, PartialEq, Hash)]
struct End {
    keys: Keys,
    /// The same as that of `keys`, unless one is waiting.
    newest: Mix,
}

#[derive(Debug, Clone, Default, PartialEq, Hash)]
pub struct State {
    sent: BTreeSet<Packet>,
    client: End,
    previous: Keys,
    is_running: bool,
    server: End,
    encapsulations: u8,
}

pub struct Mixes {
    pub without: Option<Rule>,
}

impl Mixes {
    fn has(&self, rule: Rule) -> bool {
        self.without != Some(rule)
    }

    fn opens(&self, server: &End, keys: &Keys) -> bool {
        let by_older = keys.mix == server.keys.mix && self.has(Rule::TryBothMixes);
        *keys == server.keys
            || (keys.generation > server.keys.generation && (keys.mix == server.newest || by_older))
    }

    fn receive(&self, state: &mut State, packet: Packet) {
        let State { client, server, .. } = state;
        match packet {
            Packet::ToServer(keys, exchange) if self.opens(server, &keys) => {
                server.keys = keys;
                let is_new = |number: &usize| {
                    *number > server.newest.len() || !self.has(Rule::IgnoreRepeatedKey)
                };
                if let Some(number) =
                    exchange.filter(is_new).filter(|_| state.encapsulations < ENCAPSULATIONS)
                {
                    state.encapsulations += 1;
                    server.newest.truncate(number - 1);
                    server.newest.push(state.encapsulations);
                }
            }
            Packet::ToClient { keys, exchange, ciphertext }
                if state.is_running
                    && [&client.keys, &state.previous].contains(&&keys)
                    && (exchange > client.newest.len() || !self.has(Rule::IgnoreOldCiphertext)) =>
            {
                client.newest.push(ciphertext);
                state.is_running = false;
            }
            _ => {}
        }
    }
}

impl Model for Mixes {
    type State = State;
    type Action = Step;

    fn init_states(&self) -> Vec<State> {
        vec![State::default()]
    }

    fn actions(&self, state: &State, steps: &mut Vec<Step>) {
        let End { keys, newest } = &state.client;
        let may_start =
            newest.len() < EXCHANGES && (*newest == keys.mix || !self.has(Rule::OneWaitingMix));
        steps.extend(
            state.sent.iter().cloned().map(Step::Arrives).chain([Step::ServerSendsCiphertext]),
        );
        steps.extend((keys.generation < GENERATIONS).then_some(Step::ClientRekeys));
        steps.extend(may_start.then_some(Step::ClientSendsKey));
    }

    fn next_state(&self, before: &State, step: Step) -> Option<State> {
        let (mut state, State { client, server, .. }) = (before.clone(), before);
        match step {
            Step::Arrives(packet) => self.receive(&mut state, packet),
            Step::ClientRekeys => {
                let keys =
                    Keys { generation: client.keys.generation + 1, mix: client.newest.clone() };
                state.previous = std::mem::replace(&mut state.client.keys, keys.clone());
                state.sent.insert(Packet::ToServer(keys, None));
            }
            Step::ClientSendsKey => {
                state.is_running = true;
                state
                    .sent
                    .insert(Packet::ToServer(client.keys.clone(), Some(client.newest.len() + 1)));
            }
            Step::ServerSendsCiphertext => {
                let (exchange, ciphertext) = (server.newest.len(), *server.newest.last()?);
                state.sent.insert(Packet::ToClient {
                    keys: server.keys.clone(),
                    exchange,
                    ciphertext,
                });
            }
        }
        Some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(SAME_KEY, |model: &Self, state: &State| {
                model.opens(&state.server, &state.client.keys)
            }),
            Property::sometimes(PROGRESS, |_, state: &State| {
                state.server.keys.mix.len() == EXCHANGES
            }),
        ]
    }
}
