//! The second chain, of what the post-quantum exchanges have given.
//!
//! The server has each mix before the client does, and the client starts no exchange until it has
//! used the last. So a new generation has one of two mixes, and the server tries both.

use crate::wire::schedule::{Mix, Transcript};
use minimalt_sodium::Secret;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Mixes {
    /// That of the newest generation.
    pub(super) in_use: Option<Mix>,
    /// The one after it, which no generation has yet.
    pub(super) waiting: Option<Mix>,
    exchanges: u64,
}

impl Mixes {
    /// How many exchanges this end has finished.
    pub fn count(&self) -> u64 {
        self.exchanges
    }

    pub fn is_in_use(&self) -> bool {
        self.in_use.is_some()
    }

    pub fn has_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    pub fn add(&mut self, shared: &Secret, transcript: &Transcript) {
        self.waiting = Some(Mix::after(self.in_use.as_ref(), shared, transcript));
        self.exchanges = transcript.number;
    }

    /// Erases the older mix, if there is a newer.
    pub(super) fn use_newest(&mut self) {
        self.in_use = self.waiting.take().or(self.in_use.take());
    }
}
